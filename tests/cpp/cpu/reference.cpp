#include "cpu/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

namespace cupola::testing {
namespace {

using Position = std::vector<int64_t>;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

double on_floats(Op op, double a, double b) {
  using Function = double (*)(double);
  static const std::map<Op, Function> kFunctions = {
      {Op::Abs, std::fabs},     {Op::Floor, std::floor}, {Op::Ceil, std::ceil}, {Op::Round, std::rint},
      {Op::Trunc, std::trunc},  {Op::Sqrt, std::sqrt},   {Op::Exp, std::exp},   {Op::Expm1, std::expm1},
      {Op::Log, std::log},      {Op::Log1p, std::log1p}, {Op::Sin, std::sin},   {Op::Cos, std::cos},
      {Op::Tan, std::tan},      {Op::Asin, std::asin},   {Op::Acos, std::acos}, {Op::Atan, std::atan},
      {Op::Sinh, std::sinh},    {Op::Cosh, std::cosh},   {Op::Tanh, std::tanh}, {Op::Asinh, std::asinh},
      {Op::Acosh, std::acosh},  {Op::Atanh, std::atanh}, {Op::Erf, std::erf},   {Op::Erfc, std::erfc},
      {Op::Lgamma, std::lgamma}};
  switch (op) {
    case Op::Neg: return -a;
    case Op::Rsqrt: return 1 / std::sqrt(a);
    case Op::Sigmoid: return 1 / (1 + std::exp(-a));
    case Op::Gelu: return a * (1 + std::erf(a / std::sqrt(2.0))) / 2;
    case Op::Pow: return std::pow(a, b);
    case Op::Atan2: return std::atan2(a, b);
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return a / b;
    case Op::Rem: return std::fmod(a, b);
    case Op::Min: return std::isunordered(a, b) ? a + b : std::min(a, b);
    case Op::Max: return std::isunordered(a, b) ? a + b : std::max(a, b);
    default: return kFunctions.at(op)(a);
  }
}

uint64_t on_integers(Op op, DType dtype, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a), y = static_cast<uint64_t>(b);
  switch (op) {
    case Op::Neg: return ~x + 1;
    case Op::Abs: return a < 0 ? ~x + 1 : x;
    case Op::Add: return x + y;
    case Op::Sub: return x - y;
    case Op::Mul: return x * y;
    case Op::Div: return b == 0 || b == -1 ? x * y : a / b;
    case Op::Rem: return b == 0 || b == -1 ? 0 : a % b;
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::Not: return dtype == DType::Bool ? x ^ 1 : ~x;
    case Op::And: return x & y;
    case Op::Or: return x | y;
    case Op::Xor: return x ^ y;
    case Op::ShiftLeft: return y < 64 ? x << y : 0;
    default: return y < 64 ? a >> y : a < 0 ? -1 : 0;
  }
}

Scalar on_scalars(Op op, DType dtype, Scalar a, Scalar b) {
  if (op == Op::Equal) return int64_t{a == b};
  if (op == Op::NotEqual) return int64_t{a != b};
  if (op == Op::Less) return int64_t{a < b};
  if (op == Op::LessEqual) return int64_t{a <= b};
  if (is_float(dtype)) return on_floats(op, as_double(a), as_double(b));
  return static_cast<int64_t>(on_integers(op, dtype, as_int(a), as_int(b)));
}

Scalar neutral(Op op, DType dtype) {
  if (op == Op::Add || op == Op::Mul) return round_to(dtype, int64_t{op == Op::Mul});
  if (is_float(dtype)) return op == Op::Min ? kInfinity : -kInfinity;
  if (dtype == DType::Bool) return int64_t{op == Op::Min};
  return op == Op::Min ? std::numeric_limits<int64_t>::max() : std::numeric_limits<int64_t>::min();
}

int64_t flatten(const Position& position, const Position& shape) {
  int64_t flat = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) flat = flat * shape[axis] + position[axis];
  return flat;
}

// Calls visit(position, flat) in row-major order.
template <class Visit>
void for_each_position(const Position& shape, Visit visit) {
  Position position(shape.size());
  const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  for (int64_t flat = 0; flat < count; ++flat) {
    visit(position, flat);
    for (size_t axis = shape.size(); axis-- > 0 && ++position[axis] == shape[axis];) position[axis] = 0;
  }
}

std::vector<double> doubles(const Tensor& tensor) {
  std::vector<double> values(tensor.count());
  for (size_t i = 0; i < values.size(); ++i) values[i] = as_double(tensor.at(static_cast<int64_t>(i)));
  return values;
}

double dot_product(const double* a, const double* b, int64_t count) {
  return std::transform_reduce(a, a + count, b, 0.0);
}

class NodeEvaluator {
 public:
  NodeEvaluator(const Node& node, std::vector<Tensor> in, Sizes sizes)
      : node_(node),
        in_(std::move(in)),
        sizes_(sizes),
        out_(Tensor::allocate(node.dtype, evaluate(node.shape, sizes))) {}

  Tensor result() {
    switch (node_.prim) {
      case Prim::Constant: return node_.as<ConstantAttr>().tensor;
      case Prim::Scatter: scatter(); break;
      case Prim::Concat: concat(); break;
      case Prim::Reduce: reduce(); break;
      case Prim::Scan:
      case Prim::Sort: along_lines(); break;
      case Prim::Moments: normalise(true); break;
      case Prim::NormMatMul: normalise(false); [[fallthrough]];
      case Prim::MatMul: matmul(); break;
      case Prim::Conv: conv(); break;
      case Prim::Attention: attention(); break;
      default: for_each_position(out_.shape, [&](const Position& at, int64_t i) { out_.set(i, element(at, i)); });
    }
    return out_;
  }

 private:
  // Where `index` points in the first operand. The operands from `first_index` on hold its data-dependent parts.
  int64_t locate(const IndexMap& index, const Position& at, int64_t flat, size_t first_index) {
    indices_.clear();
    for (size_t i = first_index; i < in_.size(); ++i) indices_.push_back(as_int(in_[i].at(flat)));
    int64_t found = 0;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      found = found * in_[0].shape[axis] + evaluate(index[axis], sizes_, at, indices_);
    }
    return found;
  }

  Scalar element(const Position& at, int64_t i) {
    if (node_.prim == Prim::Fill) return node_.as<Scalar>();
    if (node_.prim == Prim::Index) return evaluate(node_.as<Expr>(), sizes_, at);
    if (node_.prim == Prim::Cast) return in_[0].at(i);
    if (node_.prim == Prim::Saturate) return saturate_to(node_.dtype, static_cast<float>(as_double(in_[0].at(i))));
    if (node_.prim != Prim::Pointwise) return in_[0].at(locate(node_.as<IndexMap>(), at, i, 1));
    if (node_.as<Op>() == Op::Select) return in_[as_int(in_[0].at(i)) != 0 ? 1 : 2].at(i);
    return on_scalars(node_.as<Op>(), in_[0].dtype, in_[0].at(i), in_.back().at(i));
  }

  void scatter() {
    const auto& attr = node_.as<ScatterAttr>();
    std::copy_n(in_[0].data.get(), out_.bytes(), out_.data.get());
    for_each_position(in_[1].shape, [&](const Position& at, int64_t i) {
      const int64_t to = locate(attr.index, at, i, 2);
      out_.set(to, attr.combine ? on_scalars(*attr.combine, out_.dtype, out_.at(to), in_[1].at(i)) : in_[1].at(i));
    });
  }

  void concat() {
    const int axis = node_.as<AxisAttr>().axis;
    int64_t start = 0;
    for (const Tensor& part : in_) {
      for_each_position(part.shape, [&](Position at, int64_t i) {
        at[axis] += start;
        out_.set(flatten(at, out_.shape), part.at(i));
      });
      start += part.shape[axis];
    }
  }

  void reduce() {
    const auto& attr = node_.as<ReduceAttr>();
    std::vector<Scalar> totals(out_.count(), neutral(attr.op, out_.dtype));
    for_each_position(in_[0].shape, [&](Position at, int64_t i) {
      for (const int axis : attr.axes) at[axis] = 0;
      Scalar& total = totals[flatten(at, out_.shape)];
      total = on_scalars(attr.op, out_.dtype, total, in_[0].at(i));
    });
    for (int64_t i = 0; i < out_.count(); ++i) out_.set(i, totals[i]);
  }

  void along_lines() {
    const bool scans = node_.prim == Prim::Scan;
    const int axis = scans ? node_.as<ScanAttr>().axis : node_.as<SortAttr>().axis;
    const int64_t step = std::reduce(out_.shape.begin() + axis + 1, out_.shape.end(), int64_t{1}, std::multiplies());
    for_each_position(out_.shape, [&](const Position& at, int64_t start) {
      if (at[axis] != 0) return;
      std::vector<Scalar> line;
      for (int64_t i = 0; i < out_.shape[axis]; ++i) line.push_back(in_[0].at(start + i * step));
      if (scans) {
        std::partial_sum(line.begin(), line.end(), line.begin(),
                         [&](Scalar a, Scalar b) { return on_scalars(node_.as<ScanAttr>().op, out_.dtype, a, b); });
      } else {
        line = sorted_positions(line);
      }
      for (int64_t i = 0; i < out_.shape[axis]; ++i) out_.set(start + i * step, line[i]);
    });
  }

  std::vector<Scalar> sorted_positions(const std::vector<Scalar>& line) const {
    std::map<std::pair<bool, Scalar>, std::vector<Scalar>> by_value;
    for (int64_t i = 0; i < std::ssize(line); ++i) {
      const bool is_nan = std::isnan(as_double(line[i]));
      by_value[{is_nan, is_nan ? 0.0 : line[i]}].emplace_back(i);
    }
    std::vector<Scalar> order;
    const auto append = [&](const auto& entry) { order.insert(order.end(), entry.second.begin(), entry.second.end()); };
    if (node_.as<SortAttr>().descending) {
      std::for_each(by_value.rbegin(), by_value.rend(), append);
    } else {
      std::for_each(by_value.begin(), by_value.end(), append);
    }
    return order;
  }

  // Replaces the first operand by its normalised rows.
  void normalise(bool gives_moments) {
    const auto [epsilon, centred] = node_.as<NormAttr>();
    const std::vector<double> x = doubles(in_[0]);
    const int64_t length = in_[0].shape[2];
    in_[0] = Tensor::allocate(DType::F64, in_[0].shape);
    for (int64_t row = 0; row < in_[0].shape[1]; ++row) {
      const auto values = std::span(x).subspan(row * length, length);
      const double mean = centred ? std::reduce(values.begin(), values.end()) / static_cast<double>(length) : 0;
      double squares = 0;
      for (const double value : values) squares += (value - mean) * (value - mean);
      const double factor = 1 / std::sqrt(squares / static_cast<double>(length) + epsilon);
      for (int64_t i = 0; i < length; ++i) in_[0].set(row * length + i, (values[i] - mean) * factor);
      for (int i = 0; gives_moments && i < 2; ++i) out_.set(2 * row + i, i == 0 ? mean : factor);
    }
  }

  std::vector<double> four_bit_weights() const {
    std::vector<double> weights(2 * in_[1].count());
    for (int64_t i = 0; i < std::ssize(weights); ++i) {
      const int64_t byte = as_int(in_[1].at(i / 2)), nibble = i % 2 == 0 ? byte % 16 : byte / 16;
      weights[i] = static_cast<double>(nibble - 8) * as_double(in_[2].at(i / kWeightGroup));
    }
    return weights;
  }

  void matmul() {
    const std::vector<double> a = doubles(in_[0]), b = in_.size() == 3 ? four_bit_weights() : doubles(in_[1]);
    const int64_t rows = out_.shape[1], columns = out_.shape[2], depth = in_[0].shape[2];
    for_each_position(out_.shape, [&](const Position& at, int64_t i) {
      out_.set(i, dot_product(a.data() + (at[0] * rows + at[1]) * depth, b.data() + (at[0] * columns + at[2]) * depth,
                              depth));
    });
  }

  void conv() {
    const auto& attr = node_.as<ConvAttr>();
    const std::vector<double> x = doubles(in_[0]), weight = doubles(in_[1]);
    const Position &image = in_[0].shape, filter(in_[1].shape.begin() + 1, in_[1].shape.end() - 1);
    const int64_t outputs = out_.shape.back(), depth = in_[1].shape.back(), filter_size = in_[1].count() / outputs;
    for_each_position({out_.shape.begin(), out_.shape.end() - 1}, [&](const Position& at, int64_t pixel) {
      std::vector<double> totals(outputs);
      for_each_position(filter, [&](const Position& tap, int64_t tap_index) {
        int64_t source = at[0];
        for (size_t i = 0; i < tap.size(); ++i) {
          const int64_t along = at[i + 1] * attr.stride[i] + tap[i] * attr.dilation[i] - attr.pad_before[i];
          if (along < 0 || along >= image[i + 1]) return;
          source = source * image[i + 1] + along;
        }
        for (int64_t o = 0; o < outputs; ++o) {
          totals[o] += dot_product(&x[source * image.back() + o / (outputs / attr.groups) * depth],
                                   &weight[o * filter_size + tap_index * depth], depth);
        }
      });
      for (int64_t o = 0; o < outputs; ++o) out_.set(pixel * outputs + o, totals[o]);
    });
  }

  void attention() {
    const auto& attr = node_.as<AttentionAttr>();
    const std::vector<double> q = doubles(in_[0]), k = doubles(in_[1]), v = doubles(in_[2]);
    const int64_t queries = out_.shape[1], heads = out_.shape[2], width = out_.shape[3];
    const int64_t keys = in_[1].shape[1], key_heads = in_[1].shape[2], depth = in_[1].shape[3];
    for_each_position({out_.shape[0], queries, heads}, [&](const Position& at, int64_t row) {
      const auto key_row = [&](int64_t key) { return (at[0] * keys + key) * key_heads + at[2] / (heads / key_heads); };
      std::vector<double> scores(attr.causal ? std::min(keys, at[1] + 1) : keys), totals(width);
      double greatest = -kInfinity, sum = 0;
      for (int64_t key = 0; key < std::ssize(scores); ++key) {
        scores[key] = dot_product(&q[row * depth], &k[key_row(key) * depth], depth) * attr.scale;
        if (in_.size() > 3) {
          const double mask = as_double(in_[3].at(((at[0] * heads + at[2]) * queries + at[1]) * keys + key));
          if (in_[3].dtype == DType::Bool) {
            scores[key] += mask != 0 ? 0 : -kInfinity;
          } else {
            // PyTorch's sum is a float32, in which a mask such as -1e9 leaves nothing of the score.
            scores[key] = static_cast<float>(scores[key] + mask);
          }
        }
        greatest = std::max(greatest, scores[key]);
      }
      for (int64_t key = 0; key < std::ssize(scores) && greatest > -kInfinity; ++key) {
        const double weight = std::exp(scores[key] - greatest), *value = &v[key_row(key) * width];
        sum += weight;
        for (int64_t c = 0; c < width; ++c) totals[c] += weight * value[c];
      }
      for (int64_t c = 0; c < width; ++c) out_.set(row * width + c, sum == 0 ? 0 : totals[c] / sum);
    });
  }

  const Node& node_;
  std::vector<Tensor> in_;
  Sizes sizes_;
  Tensor out_;
  Position indices_;
};

}  // namespace

std::vector<Tensor> evaluate_plainly(const Graph& graph, const std::vector<Tensor>& inputs, Sizes sizes) {
  std::vector<Tensor> values(graph.nodes.size()), outputs;
  for (size_t i = 0; i < inputs.size(); ++i) values[graph.inputs[i].node] = inputs[i];
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].prim == Prim::Input) continue;
    std::vector<Tensor> operands;
    for (const NodeId input : graph[id].inputs) operands.push_back(values[input]);
    values[id] = NodeEvaluator(graph[id], std::move(operands), sizes).result();
  }
  for (const GraphOutput& output : graph.outputs) outputs.push_back(values[output.node]);
  return outputs;
}

}  // namespace cupola::testing
