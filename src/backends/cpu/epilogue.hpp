// What follows a product. The common endings take one pass over its sums, and the tile interpreter runs the others.
#pragma once

#include "backends/cpu/layer_kernels.hpp"
#include "backends/cpu/tile_program.hpp"

namespace cupola::cpu {

class Epilogue {
 public:
  Epilogue() = default;
  // For tiles of at most this size.
  Epilogue(const Group& group, Sizes sizes, int64_t rows, int64_t columns);

  size_t scratch_bytes() const { return program_.scratch_bytes; }
  // It then costs little to start, so the smallest tiles suit it best: their stores overlap the next one's sums.
  bool takes_one_pass() const { return finish_ != nullptr; }

  // On one thread.
  class Runner {
   public:
    Runner(const Epilogue& epilogue, const Call& call, std::byte* scratch);
    // `sums` has room for whole vectors.
    void run(const Block& sums, int64_t row, int64_t rows, int64_t column, int64_t columns);

   private:
    const Epilogue& epilogue_;
    TileRunner interpreter_;
    Block result_, addends_[2];
  };

 private:
  bool match(const Program& program, const std::vector<Slot>& slots);

  TileProgram program_;
  LayerKernels::Finish finish_ = nullptr;
  Window result_;
  std::vector<Window> addends_;
  float low_ = 0, high_ = 0;
};

inline void Epilogue::Runner::run(const Block& sums, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  if (!epilogue_.takes_one_pass()) return interpreter_.run_epilogue(sums, row, rows, column, columns);
  const auto at = [&](const Block& block) { return Block{block.row<float>(row) + column, block.row_stride}; };
  epilogue_.finish_(
      {at(result_), sums, {at(addends_[0]), at(addends_[1])}, epilogue_.low_, epilogue_.high_, rows, columns});
}

}  // namespace cupola::cpu
