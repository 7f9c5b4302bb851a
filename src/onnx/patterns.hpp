// Finds the primitives that together are one ONNX operator. Each function is given the last of them.
#pragma once

#include <optional>
#include <vector>

#include "passes/match.hpp"

namespace cupola::onnx {

// The Reduce whose sum `x` divides by the number of terms. `x` is the same view of the mean as its first operand is.
std::optional<NodeRef> match_mean(NodeRef x);

struct Softmax {
  NodeRef x;
  int axis;
  bool is_logarithm;
};
std::optional<Softmax> match_softmax(NodeRef x);

// Over the axes from `first` on. The scale and the shift change along no others.
struct Norm {
  NodeRef x;
  int first;
  float epsilon;
  std::optional<NodeRef> scale = {}, shift = {};
};
std::optional<Norm> match_norm(NodeRef x);

// A Reduce over sliding windows, in which padding counts as nothing.
struct Pooling {
  NodeRef source;
  Shape image;     // [N, C, spatial...]
  IndexMap index;  // of the source, over the image's axes
  Shape result;
  std::vector<int64_t> kernel = {}, strides = {}, before = {}, after = {};
};
std::optional<Pooling> match_pooling(NodeRef reduce);

// A Select that keeps a box of its second operand, and puts its third, a Fill, around that.
struct Padding {
  Shape before, inside;
};
std::optional<Padding> match_padding(NodeRef x);

}  // namespace cupola::onnx
