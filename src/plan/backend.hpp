// The contract between the planner and a backend.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fuse/group.hpp"
#include "passes/target.hpp"

namespace cupola {

using Memory = std::shared_ptr<void>;  // on the backend's device, 256-byte aligned
using Stream = void*;                  // a CUstream; the CPU ignores it
using Bytes = std::span<const std::byte>;

// Another arrangement of a constant slot, made on the host before upload.
struct Packing {
  std::string name;  // equal names on one tensor give equal bytes, which are then shared
  size_t bytes;
  std::function<void(const std::byte* from, std::byte* to)> pack;
};

// Runs one group at any sizes. It holds no weights and no mutable state, so steps and threads share it.
// Each backend derives the type that its executor runs.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual size_t workspace_bytes(Sizes /*sizes*/) const { return 0; }
  virtual std::optional<Packing> packing(int /*slot*/) const { return std::nullopt; }
  // Whether the result is right when the two slots have one address, which is then still in cache.
  virtual bool may_overwrite(int /*written_slot*/, int /*read_slot*/) const { return false; }
  // False where it keeps what passes between a group's stages to itself. Scratch slots are then null.
  virtual bool needs_scratch() const { return true; }
};

// One way to run a group.
struct Tactic {
  std::string name;  // unique within the group and the same in every run: tuning results store it
  // Compiles it. Called from several threads at once, while the group is alive. Null where it proves not to apply.
  std::function<std::shared_ptr<const Kernel>()> build;
  // Too slow to be worth timing: it runs once to check the others, and wins only where none of them works.
  bool reference_only = false;
  // Worth building only for a group that is repeated often, or whose time makes up for its rank.
  bool long_shot = false;
  // Its place among the tactics of its kind, which come most promising first.
  int rank = 0;
  // The first run at a size may have to load or plan a kernel, as a vendor's library does.
  bool prepares_each_size = false;
};

// A kernel with its memory.
struct Launch {
  const Kernel* kernel = nullptr;
  std::vector<void*> slots;  // a packed slot points at its packed bytes
  void* workspace = nullptr;
  bool external = false;  // some slot is the caller's memory
  // The constants that it reads, so that earlier launches can bring them into cache.
  std::vector<Bytes> constants;
  // It is independent of the launch before it, and of all that that one is beside.
  bool beside_previous = false;
};

// A list of launches at fixed sizes, ready to run again and again. One thread uses it at a time.
class Sequence {
 public:
  virtual ~Sequence() = default;
  // `launches` is the list that it was prepared from; since then only external slots have changed.
  virtual void run(std::span<const Launch> launches, Stream stream) = 0;
};

// The part of a context that belongs to the backend. One thread uses it at a time.
class Queue {
 public:
  virtual ~Queue() = default;
  // Brackets each call. `begin` orders `stream` after this queue's previous call, whose arena it will reuse.
  // It returns false where the stream is being captured by the caller, whose graph then owns the context for good.
  virtual bool begin(Stream stream) = 0;
  virtual void end(Stream stream) = 0;
  virtual std::unique_ptr<Sequence> prepare(std::span<const Launch> launches, Sizes sizes) = 0;
  // True, once, after a Check instruction has failed in work that has finished.
  virtual bool take_index_error() = 0;
};

// A tensor in the backend's memory. Strides are in elements and may be zero.
struct StridedMemory {
  void* data;
  std::span<const int64_t> strides;
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string name() const = 0;  // "cpu" or "cuda"
  // The device and library versions. Tuning results hold only for the same fingerprint.
  virtual std::string fingerprint() const = 0;
  virtual Target target() const = 0;
  // Work runs after `Sequence::run` returns, so errors and results need `synchronize`.
  virtual bool is_asynchronous() const = 0;
  // The host can read and write its memory, and its kernels any host memory, so copies can be left out.
  virtual bool uses_host_memory() const { return false; }

  // Never empty. The first tactic always applies, and is the one that the others are checked against. The rest come
  // most promising first. `hints` are the sizes to tune for.
  virtual std::vector<Tactic> tactics(const Group& group, Sizes hints) = 0;
  virtual std::unique_ptr<Queue> make_queue() = 0;
  // The time of one run of the launches, in seconds, as they would run in an engine.
  virtual double time(std::span<const Launch> launches, Sizes sizes) = 0;
  // The time of each piece when all run in turn. No piece is empty, and one does not overlap the next.
  virtual std::vector<double> time_pieces(std::span<const std::span<const Launch>> pieces, Sizes sizes) {
    std::vector<double> seconds;
    for (const std::span<const Launch> piece : pieces) seconds.push_back(time(piece, sizes));
    return seconds;
  }

  virtual Memory allocate(size_t bytes) = 0;
  // Both return when the copy is complete.
  virtual void upload(void* to, const void* from, size_t bytes) = 0;
  virtual void download(void* to, const void* from, size_t bytes) = 0;
  // For inputs that are not laid out or aligned as the engine expects. They may start at any byte.
  virtual void copy(StridedMemory to, StridedMemory from, std::span<const int64_t> shape, size_t element_bytes,
                    Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;
  // A hash of each piece of its memory, of up to a GiB. Work that `meanwhile` queues follows the reading, and is not
  // waited for.
  virtual std::vector<uint64_t> hash_pieces(std::span<const Bytes> pieces, Stream stream,
                                            const std::function<void()>& meanwhile) = 0;
};

}  // namespace cupola
