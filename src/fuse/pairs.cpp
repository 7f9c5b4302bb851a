// Moves into a matmul's program what combines two of its columns: a gated layer, or a rotary embedding.
#include <algorithm>
#include <set>

#include "fuse/program.hpp"
#include "fuse/stages.hpp"

namespace cupola {
namespace {

using Code = Instruction::Code;

// Below this, a pair's loads and stores would not be vectors.
constexpr int64_t kLeastDistance = 4;

// The same work in half the iterations: each does two positions of the last axis, `distance` apart.
Program doubled(const Program& program, int64_t distance) {
  Program result{program.loops, program.outer, {}};
  result.loops.back() = floor_div(result.loops.back(), 2);
  for (const int which : {0, 1}) {
    std::vector<Expr> axes = axes_of(result.loops);
    axes.back() = paired_column(distance, axes.back(), which);
    Program half = program;
    change_axes(half, result.loops, result.outer, axes);
    for (Instruction& instruction : half.code) {
      if (instruction.code == Code::Accumulator) instruction.index = which;
    }
    ProgramWriter(result).append(half.code);
  }
  return result;
}

// An inlined concatenation of two halves splits its axis, which this undoes.
Program with_halves_joined(Program program) {
  const Expr half = program.loops.back();
  Shape loops(program.loops.begin(), program.loops.end() - 1);
  loops.back() = 2 * half;
  std::vector<Expr> axes = axes_of(loops);
  axes.push_back(mod(axes.back(), half));
  axes[loops.size() - 1] = floor_div(axes[loops.size() - 1], half);
  change_axes(program, loops, program.outer - 1, axes);
  return program;
}

// Drops the side of each choice that the bounds of the loops rule out, as in an inlined concatenation.
Program settled(const Program& program) {
  Program result{program.loops, program.outer, {}};
  ProgramWriter writer(result);
  const auto position = [&](int value) -> std::optional<Expr> {
    if (writer[value].code == Code::Index) return writer[value].index;
    if (writer[value].code != Code::Constant || writer[value].type != DType::I64) return std::nullopt;
    return as_int(writer[value].value);
  };
  writer.append(program.code, [&](const Instruction& choice) -> std::optional<int> {
    if (choice.code != Code::Apply || choice.op != Op::Select) return std::nullopt;
    const Instruction& condition = writer[choice.args[0]];
    if (condition.code != Code::Apply || condition.op != Op::LessEqual) return std::nullopt;
    const std::optional<Expr> low = position(condition.args[0]), high = position(condition.args[1]);
    if (!low || !high) return std::nullopt;
    if (provably_less_equal(*low, *high)) return choice.args[1];
    return provably_less_equal(*high + 1, *low) ? std::optional(choice.args[2]) : std::nullopt;
  });
  remove_dead_code(result);
  return result;
}

// A program that reads a buffer only at `first`, and at the length of its last axis further on.
struct PairReader {
  Program program;
  Expr first;

  int64_t distance() const { return program.loops.back().constant(); }
};

std::optional<PairReader> as_pair_reader(const Program& program, int buffer) {
  std::set<Expr, ExprLess> indices;
  for (const Instruction& load : program.code) {
    if (load.code == Code::Load && load.slot == buffer) indices.insert(load.index);
  }
  const int64_t distance = program.loops.back().constant();
  if (indices.size() != 2 || distance % kLeastDistance != 0) return std::nullopt;
  for (const Expr& first : indices) {
    if (indices.contains(first + distance)) return PairReader{program, first};
  }
  return std::nullopt;
}

// The forms of a program that read the buffer in pairs. Only the product can tell which of them fits its rows.
std::vector<PairReader> pair_readers(const Program& program, int buffer) {
  const auto is_plain = [](const Instruction& here) {
    return here.code != Code::Check && here.code != Code::Combine && (here.code != Code::Store || here.args[1] < 0);
  };
  if (program.rank() == 0 || program.outer < program.rank() || !program.loops.back().is_constant() ||
      !std::ranges::all_of(program.code, is_plain)) {
    return {};
  }
  std::vector<PairReader> readers;
  const auto consider = [&](const Program& form) {
    if (std::optional<PairReader> reader = as_pair_reader(form, buffer)) readers.push_back(std::move(*reader));
  };
  const auto consider_by_halves = [&](const Program& form) {
    const int64_t length = form.loops.back().constant();
    if (length > 0 && length % 2 == 0) consider(settled(doubled(form, length / 2)));
  };
  consider(program);
  consider_by_halves(program);
  if (program.rank() >= 2 && program.loops[program.rank() - 2] == 2) consider_by_halves(with_halves_joined(program));
  return readers;
}

// A row of the product is blocks of two runs of columns, which pair up. A reader takes the same blocks of each row.
struct Coverage {
  int64_t first_block, blocks;
  Expr position;  // of a pair, among those that it takes
};

std::optional<Coverage> coverage_of(const PairReader& reader, const Expr& rows, int64_t blocks_in_row) {
  const Shape& loops = reader.program.loops;
  const std::vector<Expr> axes = axes_of(loops);
  const int64_t distance = reader.distance();
  const std::optional<Expr> block = exact_div(reader.first - axes.back(), 2 * distance);
  const std::optional<Expr> blocks = exact_div(element_count(std::span(loops).first(loops.size() - 1)), rows);
  if (!block || !blocks || !blocks->is_constant()) return std::nullopt;

  Expr row = 0, within_row = 0;
  for (int axis = 0; axis + 1 < std::ssize(axes); ++axis) {
    const std::optional<Expr> stride = stride_along(*block, axis);
    if (!stride) return std::nullopt;
    if (const std::optional<Expr> whole_rows = exact_div(*stride, blocks_in_row)) {
      row = row + *whole_rows * axes[axis];
    } else {
      within_row = within_row + *stride * axes[axis];
    }
  }
  const Expr start = *block - row * blocks_in_row - within_row;
  const int64_t count = blocks->constant();
  if (!start.is_constant() || start.offset() < 0 || count < 1 || start.offset() + count > blocks_in_row)
    return std::nullopt;
  if (count < blocks_in_row && within_row.range().max >= count) return std::nullopt;
  return Coverage{start.offset(), count, (row * count + within_row) * distance + axes.back()};
}

// The one buffer that passes from the first program to the second.
std::optional<int> shared_buffer(const Draft& producer, const Draft& consumer) {
  const std::vector<int> written = buffers_written(producer);
  std::set<int> shared;
  for (const int buffer : buffers_read(consumer)) {
    if (std::ranges::count(written, buffer) > 0) shared.insert(buffer);
  }
  return shared.size() == 1 ? std::optional(*shared.begin()) : std::nullopt;
}

std::optional<Draft> with_reader(const Draft& producer, const PairReader& reader, int buffer) {
  const MatMulCore& core = *matmul_of(producer.core);
  const Expr& rows = core.a.shape[1];
  const int64_t columns = core.b.shape[1].constant(), distance = reader.distance();
  if (distance == 0 || columns % (2 * distance) != 0) return std::nullopt;
  if (core.pair_distance != 0 && core.pair_distance != distance) return std::nullopt;
  const std::optional<Coverage> coverage = coverage_of(reader, rows, columns / (2 * distance));
  if (!coverage) return std::nullopt;

  Draft merged = producer;
  if (core.pair_distance == 0) merged.program = doubled(producer.program, distance);
  matmul_of(merged.core)->pair_distance = distance;
  const std::vector<Expr> axes = axes_of(merged.program.loops);
  // Made as the stores' indices were, so that they are spelt alike.
  const Shape whole = {rows, columns};
  const auto element = [&](int which) {
    const std::vector<Expr> position = {axes[0], paired_column(distance, axes[1], which)};
    return substitute_axes(dot(axes_of(whole), dense_strides(whole)), position);
  };
  for (const int which : {0, 1}) {
    const auto stores_it = [&](const Instruction& store) {
      return store.code == Code::Store && store.slot == buffer && store.args[1] < 0 && store.index == element(which);
    };
    if (std::ranges::none_of(merged.program.code, stores_it)) return std::nullopt;
  }

  // Outside its own blocks the reader repeats the nearest, and stores nothing.
  const Expr block = floor_div(axes[1], distance) - coverage->first_block;
  const Expr nearest = max(min(block, coverage->blocks - 1), 0);
  const Expr position = (axes[0] * coverage->blocks + nearest) * distance + mod(axes[1], distance);
  std::optional<Program> guest =
      adopt(merged.program, position, reader.program, coverage->position, rows * coverage->blocks * distance);
  if (!guest) return std::nullopt;
  for (size_t i = 0; i < guest->code.size(); ++i) {
    const Instruction& original = reader.program.code[i];
    if (original.slot == buffer) guest->code[i].index = element(original.index == reader.first ? 0 : 1);
  }
  ProgramWriter writer(merged.program);
  const int reached = writer.at_most(0, block),
            inside = writer.both(reached, writer.at_most(block, coverage->blocks - 1));
  writer.append(guest->code, [&](const Instruction& store) -> std::optional<int> {
    if (store.code != Code::Store) return std::nullopt;
    return writer.store(store.slot, store.index, store.args[0], inside);
  });
  return merged;
}

}  // namespace

std::optional<Draft> merge_by_pairs(const Draft& producer, const Draft& consumer, const std::vector<Buffer>& buffers) {
  const MatMulCore* core = matmul_of(producer.core);
  if (core == nullptr || core->a.shape[0] != 1 || buffers[core->b.slot].kind != Buffer::Kind::Constant)
    return std::nullopt;
  const std::optional<int> buffer = shared_buffer(producer, consumer);
  if (!buffer || buffers[*buffer].count != core->a.shape[1] * core->b.shape[1]) return std::nullopt;
  for (const PairReader& reader : pair_readers(consumer.program, *buffer)) {
    if (std::optional<Draft> merged = with_reader(producer, reader, *buffer)) return merged;
  }
  return std::nullopt;
}

}  // namespace cupola
