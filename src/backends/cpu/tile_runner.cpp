// Runs the steps of a TileProgram, and with them any loop nest.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "backends/cpu/tile_program.hpp"
#include "fuse/program.hpp"

namespace cupola::cpu {
namespace {

using Kind = Step::Kind;

constexpr int64_t kCacheLine = 64, kCacheWay = 4096;  // addresses that are a way apart compete for one set

template <class T>
T element(const Block& block, int64_t row, int64_t column) {
  return block.row<T>(row)[column * block.column_stride];
}

// True where a block can stand for a value that varies along both axes of the tile.
bool fills(const Block& block, int64_t rows) {
  return block.column_stride == 1 && (rows == 1 || block.row_stride != 0);
}

// Moves one row between a tile and scattered places in memory.
template <class T>
void move_scattered(bool loading, void* tile, int64_t tile_stride, void* memory, int64_t stride, const int64_t* offsets,
                    int64_t columns) {
  for (int64_t c = 0; c < columns; ++c) {
    T *here = static_cast<T*>(tile) + c * tile_stride, *there = static_cast<T*>(memory) + (c * stride + offsets[c]);
    std::memcpy(loading ? here : there, loading ? there : here, sizeof(T));
  }
}

using RunEnds = std::array<int64_t, 1024>;

// Cuts a row into runs that are contiguous in memory, and returns their number, or 0 where they are too short to repay.
int64_t find_runs(const int64_t* offsets, int64_t stride, int64_t columns, RunEnds& ends) {
  const int64_t most = std::min<int64_t>(columns / 8, std::ssize(ends));
  int64_t runs = 0;
  for (int64_t c = 1; c <= columns; ++c) {
    if (c < columns && offsets[c] - offsets[c - 1] + stride == 1) continue;
    if (runs == most) return 0;
    ends[runs++] = c;
  }
  return runs;
}

class LoopJob final : public Job {
 public:
  LoopJob(const Program& program, const std::vector<Slot>& slots)
      : program_(compile_tiles(program, slots, choose_tiling(program))),
        in_order_(writes_may_collide(program)),
        tiles_(program_.tiles_over(0, program.outer)),
        tile_cost_(program_.tiles_over(program.outer, program.rank()) * static_cast<int64_t>(program.code.size()) *
                   (program_.tiling.rows * program_.tiling.columns + 256)) {}

  size_t scratch_bytes() const override { return program_.scratch_bytes; }

  void run(const Call& call) const override {
    const auto body = [&](int64_t first, int64_t last, int thread) {
      TileRunner(program_, call, call.scratch_of(thread)).run_tiles(first, last);
    };
    if (!in_order_) return parallel_runs(tiles_, tile_cost_, body);
    if (tiles_ > 0) body(0, tiles_, 0);
  }

 private:
  TileProgram program_;
  bool in_order_;
  int64_t tiles_, tile_cost_;
};

class LoopKernel final : public CpuKernel {
 public:
  explicit LoopKernel(Group group) : group_(std::move(group)) {}

  std::unique_ptr<Job> bind(Sizes sizes) const override { return make_loop_job(group_, sizes); }

  // Where each iteration ends by storing what it computed from that same element, and no other iteration has it.
  bool may_overwrite(int written_slot, int read_slot) const override {
    const Program& program = group_.program;
    const Instruction* store = only_store(program);
    return program.outer == program.rank() && store != nullptr && group_.slots[written_slot].dtype == DType::F32 &&
           program.code[store->args[0]].code == Instruction::Code::Apply &&
           updates_in_place(group_, written_slot, read_slot);
  }

 private:
  Group group_;
};

}  // namespace

std::shared_ptr<const CpuKernel> make_loop_kernel(const Group& group) {
  if (auto kernel = make_grouped_channels_kernel(group)) return kernel;
  if (auto kernel = make_column_sum_kernel(group)) return kernel;
  return std::make_shared<LoopKernel>(group);
}

std::unique_ptr<Job> make_loop_job(const Group& group, Sizes sizes) {
  Program program = with_sizes(group.program, sizes);
  if (auto pooling = make_pooling_job(program, group.slots)) return pooling;
  merge_axes(program);
  return std::make_unique<LoopJob>(program, group.slots);
}

void TileRunner::run_tiles(int64_t first, int64_t last) {
  const int outer = program_.outer, rank = program_.rank();
  int64_t rest = first;
  for (int axis = outer - 1; axis >= 0; --axis) {
    position_[axis] = rest % program_.tiles_along(axis) * program_.block(axis);
    rest /= program_.tiles_along(axis);
  }
  const int64_t inner_tiles = program_.tiles_over(outer, rank);
  const uint32_t inner_axes = (1U << rank) - (1U << outer);
  uint32_t changed = ~0U;
  for (int64_t tile = first; tile < last; ++tile, changed = advance(0, outer)) {
    for (const Stage& stage : program_.stages) {
      run_steps(stage.once, changed);
      if (stage.repeated.empty()) continue;
      uint32_t moved = changed | inner_axes;
      for (int64_t i = 0; i < inner_tiles; ++i, moved = advance(outer, rank)) run_steps(stage.repeated, moved);
    }
  }
}

void TileRunner::run_epilogue(const Block& accumulator, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  uint32_t changed = std::exchange(started_, true) ? kEveryTile : ~0U;
  if (row != position_[0] || rows != rows_) changed |= program_.row_bit();
  if (column != position_[1] || columns != columns_) changed |= program_.column_bit();
  accumulator_ = accumulator;
  position_[0] = row;
  position_[1] = column;
  rows_ = rows;
  columns_ = columns;
  run_steps(program_.stages[0].once, changed);
}

// Moves to the next tile, or from the last to the first, and returns what has changed.
uint32_t TileRunner::advance(int first_axis, int last_axis) {
  uint32_t changed = kEveryTile;
  for (int axis = last_axis - 1; axis >= first_axis; --axis) {
    const int64_t block = program_.block(axis), extent = program_.extents[axis];
    if (extent <= block) continue;
    changed |= 1U << axis;
    if ((position_[axis] += block) < extent) break;
    position_[axis] = 0;
  }
  return changed;
}

void TileRunner::run_steps(const std::vector<Step>& steps, uint32_t changed) {
  if (!accumulator_.data) {
    const auto span = [&](int axis) {
      return axis < 0 ? 1 : std::min(program_.block(axis), program_.extents[axis] - position_[axis]);
    };
    rows_ = span(program_.tiling.row_axis);
    columns_ = span(program_.tiling.column_axis);
  }
  const uint32_t row_bit = program_.row_bit(), column_bit = program_.column_bit();
  for (const Step& step : steps) {
    if (step.trigger & changed) run_step(step, step.axes & row_bit ? rows_ : 1, step.axes & column_bit ? columns_ : 1);
  }
}

Block TileRunner::room_for(int result, int64_t columns) const {
  const Register& value = program_.registers[result];
  return {scratch_ + value.offset, value.axes & program_.row_bit() ? columns : 0,
          value.axes & program_.column_bit() ? 1 : 0};
}

int64_t TileRunner::start_of(const Address& address) const {
  int64_t start = address.offset;
  for (const auto& [axis, stride] : address.strides) start += position_[axis] * stride;
  return start;
}

Block TileRunner::memory_of(const Step& step) const {
  const int64_t bytes = start_of(step.address) * static_cast<int64_t>(step.element_bytes);
  return {static_cast<std::byte*>(call_.slots[step.slot]) + bytes, step.address.row_stride, step.address.column_stride};
}

void TileRunner::run_step(const Step& step, int64_t rows, int64_t columns) {
  switch (step.kind) {
    case Kind::Constant:
      values_[step.result] = room_for(step.result, 1);
      std::memcpy(values_[step.result].data, &step.bits, sizeof step.bits);
      return;
    case Kind::Position: {
      const Block out = values_[step.result] = room_for(step.result, columns);
      const int64_t start = start_of(step.address), down = step.address.row_stride, across = step.address.column_stride;
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < columns; ++c) out.row<int64_t>(r)[c] = start + r * down + c * across;
      }
      return;
    }
    case Kind::Accumulator: values_[step.result] = accumulator_; return;
    case Kind::Load: return load(step, rows, columns);
    case Kind::Select:
      if (select_whole(step, rows)) return;
      [[fallthrough]];
    case Kind::Map: return map(step, rows, columns);
    case Kind::FoldColumns:
      values_[step.result] = room_for(step.result, 1);
      return run_routine(step.routine, rows, columns, values_[step.result], values_[step.args[0]]);
    case Kind::FoldRows: {
      const Block total = values_[step.result] = room_for(step.result, columns), x = values_[step.args[0]];
      const size_t bytes = size_of(program_.registers[step.result].dtype);
      run_routine(step.second, 1, columns, total, x);
      return run_routine(step.routine, rows - 1, columns, total, total, x.from(1, 0, bytes));
    }
    case Kind::Check:
      for (int64_t r = 0; r < rows; ++r) {
        if (std::memchr(values_[step.args[0]].row<uint8_t>(r), 0, columns)) *call_.index_error = true;
      }
      return;
    case Kind::Store:
      if (step.args[1] < 0) return transfer(step, values_[step.args[0]], rows, columns);
      [[fallthrough]];
    case Kind::Combine: return write_elements(step, rows, columns);
  }
}

void TileRunner::map(const Step& step, int64_t rows, int64_t columns) {
  std::array<Block, 4> blocks;
  blocks[0] = values_[step.result] = step.slot < 0 ? room_for(step.result, columns) : memory_of(step);
  size_t count = 1;
  for (; count < 4 && step.args[count - 1] >= 0; ++count) blocks[count] = values_[step.args[count - 1]];
  // Where the rows follow one another, or there is one column, the tile is one long row.
  const auto used = std::span(blocks).first(count);
  const auto joins = [&](const Block& block) {
    return columns == 1 ? block.row_stride == 0 || block.row_stride == 1
                        : block.row_stride == columns * block.column_stride;
  };
  if (rows > 1 && std::ranges::all_of(used, joins)) {
    for (Block& block : used) block.column_stride = block.row_stride != 0;
    columns *= std::exchange(rows, 1);
  }
  step.routine(blocks.data(), rows, columns);
}

// The conditions of padding and of index checks are mostly the same for a whole tile.
bool TileRunner::select_whole(const Step& step, int64_t rows) {
  const Block& condition = values_[step.args[0]];
  if (step.slot >= 0 || condition.column_stride != 0) return false;
  const auto first = element<uint8_t>(condition, 0, 0);
  for (int64_t r = 1; r < rows; ++r) {
    if (element<uint8_t>(condition, r, 0) != first) return false;
  }
  values_[step.result] = values_[step.args[first != 0 ? 1 : 2]];
  return fills(values_[step.result], rows);
}

void TileRunner::load(const Step& step, int64_t rows, int64_t columns) {
  const Address& address = step.address;
  // Rows that are contiguous and evenly spaced, as a window's are away from the edge, are used where they lie.
  if (address.by_column < 0 && address.column_stride == 1) {
    Block& in_place = values_[step.result] = memory_of(step);
    if (address.by_row < 0) return;
    const auto offset = [&](int64_t row) { return element<int64_t>(values_[address.by_row], row, 0); };
    const int64_t spacing = rows > 1 ? offset(1) - offset(0) : 0;
    int64_t even = 1;
    while (even < rows && offset(even) == offset(0) + even * spacing) ++even;
    in_place = in_place.from(0, offset(0), step.element_bytes);
    in_place.row_stride += spacing;
    if (even == rows && fills(in_place, rows)) return;
  }
  values_[step.result] = room_for(step.result, columns);
  transfer(step, values_[step.result], rows, columns);
}

// Copies a tile from or to memory, in the largest pieces that the address allows.
void TileRunner::transfer(const Step& step, const Block& tile, int64_t rows, int64_t columns) const {
  const Address& address = step.address;
  const bool loading = step.kind == Kind::Load;
  const auto bytes = static_cast<int64_t>(step.element_bytes);
  const Block memory = memory_of(step);
  const Block row_offsets = address.by_row < 0 ? Block{} : values_[address.by_row];
  const Block column_offsets = address.by_column < 0 ? Block{} : values_[address.by_column];
  const auto memory_at = [&](int64_t r, int64_t shift) {
    if (row_offsets.data) shift += element<int64_t>(row_offsets, r, 0);
    return static_cast<std::byte*>(memory.data) + (r * memory.row_stride + shift) * bytes;
  };
  const auto copy = [&](int64_t r, int64_t height, int64_t c, int64_t width, int64_t shift, int64_t stride) {
    const Block there{memory_at(r, shift), memory.row_stride, stride}, here = tile.from(r, c, bytes);
    run_routine(step.routine, height, width, loading ? here : there, loading ? there : here);
  };

  // Stores through computed offsets may collide, so they keep their order.
  const bool together = row_offsets.row_stride == 0 && column_offsets.row_stride == 0 &&
                        (loading || (!column_offsets.data && memory.row_stride != 0));
  const int64_t height = together ? rows : 1;
  RunEnds ends;
  int64_t runs = 0;
  for (int64_t r = 0; r < rows; r += height) {
    if (!column_offsets.data) {
      copy(r, height, 0, columns, 0, memory.column_stride);
      continue;
    }
    const int64_t* offsets = column_offsets.row<int64_t>(r);
    if (r == 0 || column_offsets.row_stride != 0) runs = find_runs(offsets, memory.column_stride, columns, ends);
    if (runs > 0) {
      for (int64_t run = 0, begin = 0; run < runs; begin = ends[run++])
        copy(r, height, begin, ends[run] - begin, begin * memory.column_stride + offsets[begin], 1);
      continue;
    }
    const auto move = bytes == 1   ? move_scattered<uint8_t>
                      : bytes == 2 ? move_scattered<uint16_t>
                      : bytes == 4 ? move_scattered<uint32_t>
                                   : move_scattered<uint64_t>;
    // After a transposed convolution, rows may share cache lines while each column evicts the others.
    if (rows > 1 && !address.in_order && row_offsets.row_stride == 1 && column_offsets.row_stride == 0 &&
        std::abs(memory_at(1, 0) - memory_at(0, 0)) < kCacheLine && memory.column_stride != 0 &&
        memory.column_stride * bytes % kCacheWay == 0) {
      for (int64_t c = 0; c < columns; ++c) {
        move(loading, tile.from(0, c, bytes).data, tile.row_stride,
             static_cast<std::byte*>(memory.data) + (c * memory.column_stride + offsets[c]) * bytes, memory.row_stride,
             row_offsets.row<int64_t>(0), rows);
      }
      return;
    }
    for (int64_t i = r; i < r + height; ++i) {
      move(loading, tile.from(i, 0, bytes).data, tile.column_stride, memory_at(i, 0), memory.column_stride, offsets,
           columns);
    }
  }
}

// Predicated stores, and all that combine. They go in order, a contiguous run at a time.
void TileRunner::write_elements(const Step& step, int64_t rows, int64_t columns) const {
  const Address& address = step.address;
  const Block memory = memory_of(step), source = values_[step.args[0]];
  const size_t source_bytes = size_of(program_.registers[step.args[0]].dtype);
  const auto wanted = [&](int64_t r, int64_t c) {
    return step.args[1] < 0 || element<uint8_t>(values_[step.args[1]], r, c) != 0;
  };
  const auto offset = [&](int id, int64_t r, int64_t c) { return id < 0 ? 0 : element<int64_t>(values_[id], r, c); };
  const auto place = [&](int64_t r, int64_t c) {
    return r * memory.row_stride + c * memory.column_stride + offset(address.by_row, r, 0) +
           offset(address.by_column, r, c);
  };
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t begin = 0, end = 1; begin < columns; begin = end++) {
      if (!wanted(r, begin)) continue;
      const int64_t start = place(r, begin);
      while (end < columns && wanted(r, end) && place(r, end) == start + (end - begin)) ++end;
      const Block to = Block{memory.data}.from(0, start, step.element_bytes),
                  from = source.from(r, begin, source_bytes);
      if (step.kind == Kind::Store) {
        run_routine(step.routine, 1, end - begin, to, from);
        continue;
      }
      const Block wide{scratch_ + program_.registers[step.result].offset};
      run_routine(step.second, 1, end - begin, wide, to);
      run_routine(step.routine, 1, end - begin, wide, wide, from);
      run_routine(step.third, 1, end - begin, to, wide);
    }
  }
}

}  // namespace cupola::cpu
