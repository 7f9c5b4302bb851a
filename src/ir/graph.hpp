// The primitive graph: pure, single-result nodes in dependency order. Build one with ir/builder.hpp.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/dtype.hpp"
#include "ir/expr.hpp"
#include "ir/op.hpp"
#include "ir/tensor.hpp"

namespace cupola {

using NodeId = int;

// Tensors have no layout here: fusion chooses one for each value that it stores.
enum class Prim : uint8_t {
  Input,      // listed in Graph::inputs
  Constant,   // ConstantAttr
  Fill,       // Scalar, in every element
  Index,      // Expr over the result's axes and the symbols; I64
  Pointwise,  // Op; the operands have the result's shape
  Cast,       // rounds or wraps to the result's type; floats truncate to integers
  Quantise,   // QuantiseAttr; a float in, and the same type out. The passes replace it
  Saturate,   // F32 to I8, U8 or F8E4M3: the nearest finite value, ties to even. NaN gives 0, or NaN in F8E4M3
  View,       // IndexMap over the result's axes
  Gather,     // (data, indices...) IndexMap; Expr::value(j) is the element of indices[j], which has the result's shape
  Scatter,    // (base, updates, indices...) ScatterAttr
  Concat,     // AxisAttr
  Reduce,     // ReduceAttr
  Scan,       // ScanAttr; inclusive
  Sort,       // SortAttr; gives the I64 positions that would sort, stably, with NaN as the greatest
  MatMul,     // a[B, M, K], b[B, N, K] -> [B, M, N]
  Conv,       // x[N, spatial..., C], weight[O, kernel..., C / groups] -> [N, spatial..., O]; ConvAttr
  Attention,  // q[B, Sq, H, D], k[B, Sk, Hk, D], v[B, Sk, Hk, Dv], mask[B, H, Sq, Sk]? -> [B, Sq, H, Dv]; AttentionAttr
  Loop,       // (first states..., sequences..., shared values...) LoopAttr
  Plugin,     // (the tensors among its arguments...) PluginAttr
  // Passes make these two, for targets that can normalise rows as they multiply them. Both have a NormAttr.
  Moments,     // x[1, M, K] -> F32 [1, M, 2]: each row's mean, and the factor that gives it unit variance
  NormMatMul,  // as MatMul with B = 1, on (a - mean) * factor
};

// Passes also make narrow products: a MatMul or Conv with an F32 result, the plain sums, whose operands are
//   I8 or U8 by I8, or F8E4M3 by F8E4M3; or, for a MatMul of one batch,
//   F16, BF16 or F32 by I8; or
//   the same by U8 [1, N, K / 2], with a third operand of a's type, scales[1, N, K / kWeightGroup]. Weight k is
//   (nibble - 8) * scales[k / kWeightGroup], where an even k has the low nibble of byte k / 2.
// And for a target that can, an Attention with an 8-bit result: Saturate(attention * factor), where the factor is one
// more operand, the last, F32 [1].
constexpr int64_t kWeightGroup = 32;

std::string_view name_of(Prim prim);
std::optional<Prim> prim_named(std::string_view name);

struct ConstantAttr {
  Tensor tensor;
  // The state_dict name of a parameter or buffer, or of one that it was folded from. Empty for literals.
  std::string name;
};

// For each axis of the source, the position to read. It is always in range.
using IndexMap = std::vector<Expr>;

// The result is `base`, with each element of `updates` put at `index`, which is over the axes of `updates`.
struct ScatterAttr {
  IndexMap index;
  std::optional<Op> combine;  // Add, Mul, Min or Max with what is there; none overwrites
};

struct AxisAttr {
  int axis;
};

// Reduced axes stay in the shape, with size 1. Floats narrower than F32 accumulate in F32.
struct ReduceAttr {
  Op op;                  // Add, Mul, Min or Max
  std::vector<int> axes;  // ascending
};

struct ScanAttr {
  Op op;  // Add, Mul, Min or Max
  int axis;
};

struct SortAttr {
  int axis;
  bool descending;
};

// Two or three spatial axes. Padding is zeros and is not negative.
struct ConvAttr {
  std::vector<int64_t> stride, dilation, pad_before, pad_after;
  int64_t groups = 1;
};

// softmax(q k^T * scale + mask) v, in F16, BF16 or F32. Hk divides H. A mask is Bool (true attends), F32 or of
// q's type. A row whose every score is masked out or -inf gives zeros.
struct AttentionAttr {
  double scale = 1;
  bool causal = false;  // query i sees keys 0 to i
};

struct NormAttr {
  double epsilon = 0;
  bool centred = true;  // otherwise the mean counts as 0, as in an RMS norm
  bool operator==(const NormAttr&) const = default;
};

// Int8 and Fp8 weights have one scale for each column of the product; Int4 has one for each kWeightGroup weights.
// All are symmetric, and are found by the passes from the float weights (passes/narrow_weights.hpp).
enum class WeightFormat : uint8_t { Float, Int8, Fp8, Int4 };
std::string_view name_of(WeightFormat format);  // "float", "int8", "fp8" or "int4"
std::optional<WeightFormat> weight_format_named(std::string_view name);

// The result is (q - zero_point) * scale, where q = Saturate(x * (1 / scale) + zero_point) has the type `values`, and
// the arithmetic is F32. With no `values` the result is x.
// It also marks products: a MatMul or Conv with constant weights whose first operand is this node, or a view of it, has
// its weights in the format `weights`, and multiplies q itself. Int8 goes with I8, U8 or no values, Fp8 with F8E4M3,
// and Int4 with none.
struct QuantiseAttr {
  std::optional<DType> values;  // I8, U8 or F8E4M3
  float scale = 1;              // positive
  int zero_point = 0;           // in the range of `values`; 0 for F8E4M3
  WeightFormat weights = WeightFormat::Float;
  // The model's own operator. It rounds before adding the zero point, as PyTorch does. Its weights are already whole
  // multiples of a scale, which they keep; a product whose weights are not stays float.
  bool from_model = false;
  bool operator==(const QuantiseAttr&) const = default;
};

struct Graph;

// Runs `body` once for each position on the first axis of the sequences. The body's inputs are the present states, one
// slice of each sequence, and the shared values; its outputs are the next states. It uses the enclosing graph's
// symbols, and holds no constant, update or loop. The states share a type, and differ in shape only along their last
// axis. The result is [length + 1, ...]: the states before each trip and after the last, joined along that axis.
struct LoopAttr {
  std::shared_ptr<const Graph> body;
  int sequences;  // at least one
};

struct PluginCall;  // in ir/plugin.hpp

// One result of a user's kernel. Nodes with the same `use` and operands come from one run of it.
struct PluginAttr {
  std::shared_ptr<const PluginCall> call;
  int use, result;
};

using Attr = std::variant<std::monostate, ConstantAttr, Scalar, Expr, Op, IndexMap, ScatterAttr, AxisAttr, ReduceAttr,
                          ScanAttr, SortAttr, ConvAttr, AttentionAttr, NormAttr, QuantiseAttr, LoopAttr, PluginAttr>;

struct Node {
  Prim prim;
  DType dtype;
  Shape shape;
  std::vector<NodeId> inputs;
  Attr attr;
  std::string module;  // the path of the PyTorch module that it came from, such as "layer1.0.conv2"

  template <class T>
  const T& as() const {
    return std::get<T>(attr);
  }
  int rank() const { return static_cast<int>(shape.size()); }
};

// A size that is known only when the engine is called.
struct Symbol {
  std::string name;
  int64_t min = 0, max = kUnbounded;
  int64_t hint = 1;  // the size to tune for
  // More sizes to tune for. The n-th of all symbols go together, and the hint stands in for one that is missing.
  std::vector<int64_t> profiles = {};
};

// A condition on the symbols that every call must meet.
struct Guard {
  Expr must_be_zero;
  std::string text;  // for the error message
};

struct GraphInput {
  std::string name;
  NodeId node;
  std::vector<int> order;  // the expected order of its axes in memory, outermost first; empty is row-major
  // Set for a buffer that the model updates. The engine keeps it between calls; the caller does not pass it.
  std::optional<Tensor> initial_state;
};

struct GraphOutput {
  std::string name;
  NodeId node;
  // Set for a count: a 0-d I64 that the engine reads back during the call, and that is this symbol's value from then
  // on. Only later nodes use the symbol. The caller does not get it.
  std::optional<int> symbol = {};
};

// When the call ends, `Graph::inputs[input]` holds the value of `node`.
struct Update {
  int input;
  NodeId node;
};

struct Graph {
  std::vector<Node> nodes;
  std::vector<Symbol> symbols;
  std::vector<Guard> guards;
  std::vector<GraphInput> inputs;    // the caller's, then the state
  std::vector<GraphOutput> outputs;  // the caller's, then the counts
  std::vector<Update> updates;
  std::vector<std::string> assertions = {};  // the messages of those that fail as a bad index does
  // The model's other branches on sizes. A call that breaks a guard runs the first of these whose guards it meets.
  // They have this graph's symbols, inputs and outputs, and no counts or alternatives. Passes take each by itself.
  std::vector<Graph> alternatives = {};

  const Node& operator[](NodeId id) const { return nodes[static_cast<size_t>(id)]; }
  NodeId size() const { return static_cast<NodeId>(nodes.size()); }
  std::vector<int64_t> size_hints() const;
  // For each node, how many operands, outputs and updates refer to it. Dead nodes count as users.
  std::vector<int> use_counts() const;
  bool depends_on_a_count(const Expr& size) const;
};

bool uses_symbol(const Node& node, int symbol);

Shape conv_shape(const Shape& x, const Shape& weight, const ConvAttr& attr);

// Throws where a node's operands, attributes, type or shape break the rules above.
void verify(const Graph& graph, const Node& node);
void verify(const Graph& graph);
std::string to_string(const Graph& graph);
std::string to_string(const Attr& attr);

}  // namespace cupola
