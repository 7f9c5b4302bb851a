// Joins two small products over many rows, so that what the first makes is not read back from memory.
#include <algorithm>

#include "fuse/program.hpp"
#include "fuse/stages.hpp"
#include "ir/rounding.hpp"

namespace cupola {
namespace {

// With fewer rows the values between the two stay in cache.
constexpr int64_t kLeastRows = 1 << 15;
// A thread's registers hold its part of a row at both ends, and shared memory holds both weights.
constexpr int64_t kMostAtAnEnd = 128;
constexpr int64_t kMostWeights = 96 << 10;  // with each end padded to 64

const MatMulCore* plain_product(const Draft& step, const std::vector<Buffer>& buffers) {
  const auto* core = std::get_if<MatMulCore>(&step.core);
  if (core == nullptr || core->pair_distance != 0 || step.statistics || step.pinned || step.loop >= 0) return nullptr;
  const Buffer &rows = buffers[core->a.slot], &weights = buffers[core->b.slot];
  const bool fits = weights.kind == Buffer::Kind::Constant && weights.count != 0 && is_half(weights.dtype) &&
                    weights.dtype == rows.dtype && core->a.shape[0] == 1 && core->a.is_dense() && core->a.offset == 0;
  return fits ? core : nullptr;
}

bool is_a_chain(const Draft& first, const Draft& second, const std::vector<Buffer>& buffers, Sizes hints) {
  const MatMulCore *from = plain_product(first, buffers), *to = plain_product(second, buffers);
  if (from == nullptr || to == nullptr || first.phase != second.phase || only_result(first) != to->a.slot) return false;
  const auto is_an_end = [](const Expr& width) {
    return width.constant() % 32 == 0 && width.constant() <= kMostAtAnEnd;
  };
  const auto is_from_first = [written = buffers_written(first)](int id) { return std::ranges::count(written, id) > 0; };
  const int64_t ends = round_up(from->b.shape[2].constant(), 64) + round_up(to->b.shape[1].constant(), 64);
  const Shape& between = first.program.loops;
  return between == Shape{to->a.shape[1], to->a.shape[2]} && between[1].constant() % 64 == 0 &&
         evaluate(between[0], hints) >= kLeastRows && is_an_end(from->b.shape[2]) && is_an_end(to->b.shape[1]) &&
         buffers[from->b.slot].dtype == buffers[to->b.slot].dtype && between[1].constant() * ends <= kMostWeights &&
         std::ranges::count_if(buffers_read(second), is_from_first) == 1;
}

}  // namespace

void join_chains(Drafts& drafts, Sizes hints) {
  join_neighbours(drafts, Join::Chain, [&](const Draft& first, const Draft& second) {
    return is_a_chain(first, second, drafts.buffers, hints) ? std::optional(second) : std::nullopt;
  });
}

}  // namespace cupola
