// Matrix products and convolutions, described as one kind of work.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "backends/cpu/kernel.hpp"
#include "backends/cpu/microkernels.hpp"

namespace cupola::cpu {

// One of the axes that a product's rows are counted over: the batch, or a direction in which a filter slides.
struct SlidingAxis {
  int64_t outputs = 1, inputs = 1;
  int64_t memory_stride = 0;
  int64_t taps = 1, stride = 1, dilation = 1, pad = 0;
  int64_t joined = 1;  // the neighbouring inputs that make up the run of each tap

  // Results as far apart as a dilated filter's taps share inputs as neighbours otherwise do. Each such set is a
  // "phase". This counts those of one phase, from result `first` on.
  int64_t outputs_in_phase(int64_t first = 0) const { return (outputs - first + dilation - 1) / dilation; }
};

// `parts` independent products (the batches of a matmul, or the groups of a convolution) of one shape.
// A row of the left operand is one run of `depth` contiguous floats for each tap of the filter.
struct Product {
  int64_t parts = 1, columns = 0, depth = 0;
  std::array<SlidingAxis, 4> axes;
  // Unless this is 0, one part holds all the groups of a convolution, which have so few columns each, and a run has
  // `depth` floats for each group.
  int64_t group_columns = 0;
  bool parts_lie_side_by_side = false;  // within each run, as the groups of a convolution do
  // How far each part lies from the one before.
  int64_t part_input_step = 0, part_row_step = 0, part_column_step = 0;

  Window input;
  // Where the input cannot be read in place, it is first copied to this window on the workspace.
  std::optional<Window> staged;
  int64_t staged_count = 0;
  Window weights;  // [parts, columns, taps * depth]

  bool is_depthwise() const { return group_columns == 1; }
  int64_t rows() const { return axes[0].outputs * axes[1].outputs * axes[2].outputs * axes[3].outputs; }
  int64_t taps() const { return axes[1].taps * axes[2].taps * axes[3].taps; }
  // A filter slides over two axes of an input that is read in place.
  bool is_plain_image() const {
    return !staged && axes[3].joined == 1 && axes[1].taps == 1 && axes[1].inputs == 1 && axes[1].outputs == 1 &&
           axes[1].pad == 0;
  }
};

Product describe_product(const Group& group, Sizes sizes);
// The shape of the weights alone, which needs no sizes where they are constant.
Window weights_of(const Group& group, Sizes sizes);
// Whether the weights are constant and have no other use, so that a kernel may have them rearranged.
bool has_packable_weights(const Group& group);
void pack_weights(const Microkernels& kernels, const Window& weights, const void* slot, float* packed);

// Fills pixels[lines][width] with inputs as far apart as the taps are, from the first tap of the result at (y, x).
// `plane` is the inputs' place along the axis before those. Padding gets `zeros`.
void find_patch(const Product& product, const Call& call, const float* zeros, int64_t image, int64_t plane, int64_t y,
                int64_t x, int64_t lines, int64_t width, const float** pixels);
// For packed weights. Null unless it is a depthwise filter of a common width, on an input that is read in place.
std::unique_ptr<Job> make_depthwise_job(const Group& group, Sizes sizes);

// Finds the runs that make up rows of a product.
class RunFinder {
 public:
  explicit RunFinder(const Product& product);
  // Fills runs[row][tap]. Taps that fall in the padding get `zeros`, and joined ones that partly do a copy in `edges`.
  void find(const float* input, const float* zeros, int64_t first_row, int64_t rows, const float** runs,
            float* edges = nullptr) const;
  int64_t edge_count(int64_t rows) const;  // the most floats of `edges` that so many rows fill

 private:
  void clip(int64_t output, const float* zeros, const float** runs, float*& edges) const;

  std::array<SlidingAxis, 4> axes_;
  std::vector<int64_t> tap_offsets_;
};

}  // namespace cupola::cpu
