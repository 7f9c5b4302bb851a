// Finds the reshapes, slices, transposition and broadcast that an index map stands for.
#pragma once

#include <optional>
#include <vector>

#include "onnx/writer.hpp"

namespace cupola::onnx {

// The steps, in order. The result is then reshaped to the view's shape.
struct Rearrangement {
  struct Crop {
    Shape shape;  // it is reshaped to this, and cut along one axis
    int axis;
    Cut cut;
  };

  Shape split;            // the source is reshaped to this,
  std::vector<Cut> cuts;  // and sliced.
  // What is left has these of the digits, in this order. They are put in their own order, and the others broadcast.
  std::vector<int> kept;
  Shape digits;
  std::vector<Crop> crops;
};

// `index` is over the axes of `shape`, and has no values from data.
std::optional<Rearrangement> find_rearrangement(const Shape& source, const Shape& shape, const IndexMap& index,
                                                Sizes hints);

}  // namespace cupola::onnx
