// A program translated into steps that each work on a whole tile, so that interpreting it costs little per element.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "backends/cpu/kernel.hpp"
#include "backends/cpu/tiling.hpp"

namespace cupola::cpu {

// Sets of axes are bit masks. The top bits stand for events, and count as changed when they happen.
constexpr int kMostAxes = 30;
constexpr uint32_t kFirstTile = 1U << 30, kEveryTile = 1U << 31;

// An index: its affine part, and registers that hold the rest.
struct Address {
  int64_t offset = 0;
  std::vector<std::pair<int, int64_t>> strides;  // by axis
  int64_t row_stride = 0, column_stride = 0;     // those along the tile's axes, again
  int by_row = -1;                               // the same for each column
  int by_column = -1;                            // may vary by row too
  bool in_order = false;                         // several iterations may write one element
};

// Holds one value for a tile: an element, a row, a column or all of it, as its axes require.
struct Register {
  uint32_t axes = 0;
  DType dtype = DType::F32;
  size_t offset = 0;  // in the thread's scratch memory
};

struct Step {
  enum class Kind : uint8_t {
    Constant,     // `bits`
    Position,     // the affine part of `address`
    Accumulator,  // the tile of the core's result
    Load,         // `routine` copies
    Map,          // routine(args...); straight into `slot`, if there is one
    Select,       // as Map, but its result may be args[1] or args[2] itself
    FoldColumns,  // routine(args[0])
    FoldRows,     // `routine` combines two rows, and `second` copies one
    Check,
    Store,    // `routine` copies; args[1] is the predicate
    Combine,  // `routine` combines, `second` widens and `third` narrows; `result` is room to work in
  };

  Kind kind;
  uint32_t axes = 0;     // the part of the tile that it runs over
  uint32_t trigger = 0;  // it runs again only when one of these has changed
  int result = -1;
  std::array<int, 3> args = {-1, -1, -1};
  Routine routine = nullptr, second = nullptr, third = nullptr;
  int slot = -1;
  size_t element_bytes = 0;  // of the slot
  Address address;
  uint64_t bits = 0;
};

// For each outer tile, `once` runs, and then `repeated` runs for each inner tile.
struct Stage {
  std::vector<Step> once, repeated;
};

struct TileProgram {
  Tiling tiling;
  std::vector<int64_t> extents;
  int outer = 0;
  std::vector<Register> registers;
  std::vector<Stage> stages;
  size_t scratch_bytes = 0;  // it starts with one Block for each register

  int rank() const { return static_cast<int>(extents.size()); }
  uint32_t row_bit() const { return tiling.row_axis < 0 ? 0 : 1U << tiling.row_axis; }
  uint32_t column_bit() const { return tiling.column_axis < 0 ? 0 : 1U << tiling.column_axis; }
  int64_t block(int axis) const {
    return axis == tiling.row_axis ? tiling.rows : axis == tiling.column_axis ? tiling.columns : 1;
  }
  int64_t tiles_along(int axis) const { return divide_up(extents[axis], block(axis)); }
  int64_t tiles_over(int first_axis, int last_axis) const {
    int64_t tiles = 1;
    for (int axis = first_axis; axis < last_axis; ++axis) tiles *= tiles_along(axis);
    return tiles;
  }
};

// `program` has no symbols.
TileProgram compile_tiles(const Program& program, const std::vector<Slot>& slots, const Tiling& tiling);
// Sets the offsets of the registers, and `scratch_bytes`.
void allocate_registers(TileProgram& program);

// Runs tiles on one thread.
class TileRunner {
 public:
  TileRunner(const TileProgram& program, const Call& call, std::byte* scratch)
      : program_(program), call_(call), scratch_(scratch), values_(reinterpret_cast<Block*>(scratch)) {}

  // Outer tiles are numbered in the order of the axes.
  void run_tiles(int64_t first, int64_t last);
  // For a program whose tiles span axes 0 and 1, with the core's result for this tile.
  void run_epilogue(const Block& accumulator, int64_t row, int64_t rows, int64_t column, int64_t columns);

 private:
  uint32_t advance(int first_axis, int last_axis);
  void run_steps(const std::vector<Step>& steps, uint32_t changed);
  void run_step(const Step& step, int64_t rows, int64_t columns);
  Block room_for(int result, int64_t columns) const;
  int64_t start_of(const Address& address) const;
  Block memory_of(const Step& step) const;
  void map(const Step& step, int64_t rows, int64_t columns);
  bool select_whole(const Step& step, int64_t rows);
  void load(const Step& step, int64_t rows, int64_t columns);
  void transfer(const Step& step, const Block& tile, int64_t rows, int64_t columns) const;
  void write_elements(const Step& step, int64_t rows, int64_t columns) const;

  const TileProgram& program_;
  const Call& call_;
  std::byte* scratch_;
  Block* values_;  // where each register's value is now, which may be in a slot
  std::array<int64_t, kMostAxes> position_ = {};
  int64_t rows_ = 1, columns_ = 1;
  Block accumulator_;
  bool started_ = false;
};

}  // namespace cupola::cpu
