// What a backend prefers, told to the passes without naming it.
#pragma once

#include <cstdint>

namespace cupola {

struct Target {
  // Matrix units read channels in runs of this many bytes. Convolutions and matmuls with a narrower or ragged
  // depth are rearranged and padded to suit. Zero leaves them alone.
  int64_t depth_alignment_bytes = 0;
  // Its fast convolutions, apart from depthwise ones, may need equal padding at both ends of an axis.
  bool prefers_even_padding = false;
  // It runs NormMatMul as one kernel.
  bool normalises_in_matmul = false;
  // It has a kernel for 2-D convolutions of up to four channels, so an image needs no padding.
  bool convolves_images = false;
  // A matmul's kernel can combine two of its columns, so the halves of a gated layer are worth merging.
  bool pairs_columns = false;
  // It has one kernel for a squeeze-and-excite, for an image's convolution and pooling, and for two small products.
  bool fuses_stages = false;
  // It has one kernel for all the steps of a recurrent layer.
  bool fuses_recurrences = false;
  // Independent kernels can run at the same time.
  bool runs_side_by_side = false;
  // The narrow products (ir/graph.hpp) that it runs. A graph that has others is refused.
  bool multiplies_int8 = true, multiplies_fp8 = true;
  // Its attention kernels can write an 8-bit result.
  bool saturates_attention = false;
  // It takes Quantise nodes and float weights as they are, and makes its own narrow products.
  bool keeps_quantise = false;
};

}  // namespace cupola
