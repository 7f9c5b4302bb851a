#include "passes/linear.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "ir/rounding.hpp"
#include "passes/narrow_weights.hpp"
#include "platform/parallel.hpp"

namespace cupola {
namespace {

constexpr int64_t kElementsPerTask = 1 << 16;

// Without their sign bits, floats are ordered as integers are.
template <class Bits>
double largest_by_bits(const Tensor& tensor, int64_t first, int64_t count) {
  const std::byte* data = tensor.data.get() + first * sizeof(Bits);
  Bits largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, data + i * sizeof(Bits), sizeof(Bits));
    largest = std::max<Bits>(largest, bits & std::numeric_limits<Bits>::max());
  }
  return as_double(load_scalar(tensor.dtype, &largest));
}

}  // namespace

double largest_magnitude(const Tensor& tensor) {
  double largest = 0;
  for (const double each : largest_magnitudes(tensor, kElementsPerTask)) {
    if (each > largest || std::isnan(each)) largest = each;
  }
  return largest;
}

std::vector<double> largest_magnitudes(const Tensor& tensor, int64_t run) {
  const auto largest_in = is_half(tensor.dtype)        ? largest_by_bits<int16_t>
                          : tensor.dtype == DType::F32 ? largest_by_bits<int32_t>
                                                       : largest_by_bits<int64_t>;
  const int64_t count = tensor.count(), runs = divide_up(count, run), runs_per_task = divide_up(kElementsPerTask, run);
  std::vector<double> largest(runs);
  parallel_for(divide_up(runs, runs_per_task), [&](int64_t task, int /*thread*/) {
    for (int64_t i = task * runs_per_task; i < std::min(runs, (task + 1) * runs_per_task); ++i) {
      largest[i] = largest_in(tensor, i * run, std::min(run, count - i * run));
    }
  });
  return largest;
}

std::map<const std::byte*, int> constant_uses(const Graph& graph) {
  const std::vector<int> counts = graph.use_counts();
  std::map<const std::byte*, int> uses;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (const ConstantAttr* constant = NodeRef(graph, id).constant()) uses[constant->tensor.data.get()] += counts[id];
  }
  return uses;
}

bool has_constant_weight(NodeRef x) {
  const bool is_linear = x.is(Prim::Conv) || x.is(Prim::NormMatMul) || (x.is(Prim::MatMul) && x->shape[0] == 1);
  const ConstantAttr* weight = is_linear ? x.input(1).constant() : nullptr;
  return weight && weight->tensor.count() > 0 && is_float(x->dtype) && x->dtype != DType::F8E4M3;
}

bool can_become_matmul(NodeRef conv, const Target& target) {
  return conv->dtype != DType::F32 || target.depth_alignment_bytes == 0 || narrow_mark(conv);
}

Value conv_as_matmul(Value x, const Target& target) {
  if (x.node().prim != Prim::Conv || !can_become_matmul(x, target)) return {};
  const ConvAttr attr = x.node().as<ConvAttr>();
  const Value image = operand(x, 0), weight = operand(x, 1);
  for (size_t axis = 0; axis < attr.stride.size(); ++axis) {
    const bool padded = attr.pad_before[axis] != 0 || attr.pad_after[axis] != 0;
    if (padded || attr.stride[axis] != 1 || weight.size(static_cast<int>(axis) + 1) != 1) return {};
  }
  if (attr.groups != 1) return {};
  const Shape shape = x.shape();
  const Expr rows = element_count(std::span(shape).first(shape.size() - 1)), depth = image.size(-1);
  const Value a = reshape(image, {1, rows, depth});
  return reshape(matmul(a, reshape(weight, {1, shape.back(), depth})), shape);
}

}  // namespace cupola
