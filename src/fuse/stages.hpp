// The stages of fusion. Until the last, a step's slots are the schedule's buffers themselves.
#pragma once

#include <functional>
#include <vector>

#include "fuse/schedule.hpp"

namespace cupola {

struct Draft {
  Core core;
  Program program;
  std::vector<std::string> modules;
  bool pinned = false;  // it overwrites what an earlier step wrote or read, so it neither moves nor merges
  std::optional<Statistics> statistics;
  int loop = -1, phase = 0, wave = -1;
  Join join = Join::None;
  std::vector<Draft> before = {};  // as Group::before
  std::optional<Expr> trips = {};
  int scratch = -1;  // a buffer that only passes between its stages, which a kernel need not write

  bool has_core() const { return !std::holds_alternative<std::monostate>(core); }
};

struct Drafts {
  std::vector<Buffer> buffers;
  std::vector<Draft> steps;
  std::vector<Expr> trips;
  std::vector<Count> counts;

  int phase() const { return counts.empty() ? 0 : counts.back().phase + 1; }
};

enum class Storage : uint8_t { Dead, Inline, Stored };

// Stores whatever would otherwise be computed twice. Merging then takes back the stores that prove needless.
std::vector<Storage> choose_storage(const Graph& graph);
// The scatters that lead from an input to its update, where nothing reads a value once the next has overwritten it.
std::vector<bool> find_scatters_in_place(const Graph& graph, const std::vector<Storage>& storage);
// A step for each stored value, in a layout that follows its operands'.
Drafts draft_steps(const Graph& graph, const std::vector<Storage>& storage, const FuseOptions& options);
// Joins a step with its producer wherever each iteration reads only what the same iteration wrote.
void merge_steps(Drafts& drafts, const FuseOptions& options);
// Moves `guest` into the nest of `host`, so that its access at `guest_index` meets the host's at `host_index`.
// The host's access must visit each of the buffer's `count` elements once, leaving its inner axes aside or not.
std::optional<Program> adopt(const Program& host, const Expr& host_index, Program guest, const Expr& guest_index,
                             const Expr& count);
// The same for a step that only copies some rows of what a product stores at `position`. Its store gets a condition.
std::optional<Program> adopt_sample(const Program& product, const Expr& position, const Program& copy);
// Joins a matmul with a step that reads its columns two at a time.
std::optional<Draft> merge_by_pairs(const Draft& producer, const Draft& consumer, const std::vector<Buffer>& buffers);

// Joins each small write to an input with the independent steps just before it.
void join_writes(Drafts& drafts);

// Has the product that writes a norm's input measure it too, where it can.
void share_statistics(Drafts& drafts, Sizes hints);

// These take steps whose needless stores are gone.
// The step that a squeeze-and-excite becomes loops over images, pixels and channels; its pooling, over images,
// channels and pixels.
void join_excitations(Drafts& drafts, Sizes hints);
// That of a pooled image loops as pooled_images.hpp says.
void join_pooled_images(Drafts& drafts);
void join_chains(Drafts& drafts, Sizes hints);
void join_recurrences(Drafts& drafts, Sizes hints);
void form_waves(Drafts& drafts, Sizes hints);

// The buffer that a product fills in order, where all else that it does is to store a sample.
std::optional<int> only_result(const Draft& product);
// Joins each two neighbours for which `rule` gives the form that the second then takes. The first has an only_result.
using JoinRule = std::function<std::optional<Draft>(Draft& first, const Draft& second)>;
void join_neighbours(Drafts& drafts, Join join, const JoinRule& rule);

// Says how each slot of a step with trips moves.
void describe_trips(Step& step, const std::vector<Buffer>& buffers);

std::vector<int> count_readers(const Drafts& drafts);  // of each buffer
void add_module(Draft& step, const std::string& module);
std::vector<int> buffers_read(const Draft& step);
std::vector<int> buffers_written(const Draft& step);

}  // namespace cupola
