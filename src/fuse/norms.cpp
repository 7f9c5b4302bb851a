// Norms that are spread over the products on either side of them.
#include <algorithm>
#include <map>
#include <numeric>

#include "fuse/program.hpp"
#include "fuse/stages.hpp"

namespace cupola {
namespace {

// With fewer rows than this, matrix-vector kernels win, and they would need another kernel for statistics.
constexpr int64_t kFewRows = 16;
// Longer runs are less for the reader to load, but need wider tiles of the writer, which only many rows can fill.
// The run is fixed, so it must suit the low end of a range too.
constexpr int64_t kManyRows = 2048, kLongRun = 128;

// Averages over the one inner axis of a program.
class RowMeans {
 public:
  explicit RowMeans(Program& program)
      : writer(program), count_(writer.constant(DType::F32, program.loops[1].constant())) {}
  int of(int value) { return writer.apply(Op::Div, writer.reduce(Op::Add, value), count_); }
  int square(int value) { return writer.apply(Op::Mul, value, value); }
  void store_pair(int slot, const Expr& row, int first, int second) {
    writer.store(slot, row * 2, first);
    writer.store(slot, row * 2 + 1, second);
  }

  ProgramWriter writer;

 private:
  int count_;
};

bool can_measure(const Draft& step, const Operand& rows, const std::vector<Buffer>& buffers) {
  const auto* conv = std::get_if<ConvCore>(&step.core);
  if (conv != nullptr ? conv->attr.groups != 1 : !std::holds_alternative<MatMulCore>(step.core)) return false;
  if (pair_distance(step.core) != 0) return false;
  const Buffer& weight = buffers[operands_of(step.core)[1]->slot];
  const Shape& loops = step.program.loops;
  if (weight.kind != Buffer::Kind::Constant || !is_half(weight.dtype) || loops[0].range().max <= kFewRows) return false;
  if (loops != Shape{rows.shape[1], rows.shape[2]} || !exact_div(loops[1], Statistics::kShortestRun) ||
      !rows.is_dense())
    return false;
  return std::any_of(step.program.code.begin(), step.program.code.end(), [&](const Instruction& store) {
    return store.writes() && store.slot == rows.slot && store.index == dot(axes_of(loops), dense_strides(loops));
  });
}

}  // namespace

Program norm_program(const NormMatMulCore& core, DType dtype, int rows_slot) {
  const Operand& x = core.product.a;
  Program program{{x.shape[1], x.shape[2]}, 1, {}};
  const std::vector<Expr> axes = axes_of(program.loops);
  const Expr position = dot(axes, dense_strides(program.loops));
  RowMeans means(program);
  ProgramWriter& writer = means.writer;
  const int value = writer.load(x.slot, dtype, x.offset + dot(axes, std::span(x.strides).subspan(1)));
  const auto of_run = [&](int which) {
    return writer.load(core.statistics->slot, DType::F32,
                       floor_div(position, floor_div(x.shape[2], core.statistics->shape[1])) * 2 + which);
  };
  const int sample = core.statistics ? of_run(0) : value;
  const int mean = core.norm.centred ? means.of(sample) : writer.constant(DType::F32, 0.0);
  int squares = means.square(writer.apply(Op::Sub, sample, mean));
  if (core.statistics) squares = writer.apply(Op::Add, squares, means.square(of_run(1)));
  const int variance = means.of(squares);
  const int factor =
      writer.apply(Op::Rsqrt, writer.apply(Op::Add, variance, writer.constant(DType::F32, core.norm.epsilon)));
  if (rows_slot >= 0)
    writer.store(rows_slot, position, writer.apply(Op::Mul, writer.apply(Op::Sub, value, mean), factor));
  if (core.moments) means.store_pair(core.moments->slot, axes[0], mean, factor);
  remove_dead_code(program);
  normalise_loops(program);
  return program;
}

std::pair<Group, Group> split_norm(const Group& group) {
  const auto& core = std::get<NormMatMulCore>(group.core);
  const Operand& a = core.product.a;
  const DType dtype = group.slots[a.slot].dtype;
  const auto rows_slot = static_cast<int>(group.slots.size());
  Group first{{}, norm_program(core, dtype, rows_slot), group.slots};
  Group second{core.product, group.program, group.slots};
  matmul_of(second.core)->a = Operand::whole(rows_slot, a.shape);
  first.slots.push_back({.dtype = dtype, .count = element_count(a.shape), .written = true});
  second.slots.push_back({.dtype = dtype, .count = element_count(a.shape)});
  if (core.moments) second.slots[core.moments->slot].written = false;
  return {std::move(first), std::move(second)};
}

std::pair<Group, Group> split_statistics(const Group& group) {
  const auto [source, slot, run] = group.statistics.value();
  Group first{group.core, group.program, group.slots};
  first.slots[slot].written = false;
  const Expr runs = floor_div(element_count(group.program.loops), run);
  Group second{{}, {{runs, run}, 1, {}}, group.slots};
  second.slots[source].written = false;
  const std::vector<Expr> axes = axes_of(second.program.loops);
  RowMeans means(second.program);
  const int value = means.writer.load(source, group.slots[source].dtype, axes[0] * run + axes[1]);
  const int mean = means.of(value), variance = means.of(means.square(means.writer.apply(Op::Sub, value, mean)));
  means.store_pair(slot, axes[0], mean, means.writer.apply(Op::Sqrt, variance));
  return {std::move(first), std::move(second)};
}

void share_statistics(Drafts& drafts, Sizes hints) {
  std::map<int, Draft*> last_writer;
  for (Draft& step : drafts.steps) {
    auto* core = std::get_if<NormMatMulCore>(&step.core);
    Draft* producer = core != nullptr ? last_writer[core->product.a.slot] : nullptr;
    for (const int buffer : buffers_written(step)) last_writer[buffer] = &step;
    if (producer == nullptr || core->product.a.offset != 0 || !can_measure(*producer, core->product.a, drafts.buffers))
      continue;
    const Operand& rows = core->product.a;
    const bool is_tall = evaluate(rows.shape[1], hints) >= kManyRows && rows.shape[1].range().min >= kManyRows / 4;
    const int64_t run = std::gcd(rows.shape[2].constant(), is_tall ? kLongRun : Statistics::kShortestRun);
    const Shape shape = {rows.shape[1], floor_div(rows.shape[2], run), 2};
    if (!producer->statistics) {
      producer->statistics = {rows.slot, static_cast<int>(drafts.buffers.size()), run};
      drafts.buffers.push_back({Buffer::Kind::Temporary, DType::F32, element_count(shape)});
    }
    if (producer->statistics->source == rows.slot) core->statistics = Operand::whole(producer->statistics->slot, shape);
  }
}

}  // namespace cupola
