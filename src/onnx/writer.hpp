// Builds an ONNX model. Asking twice for the same value gives one, and what no output needs is left out.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/graph.hpp"
#include "onnx/model.hpp"
#include "passes/optimise.hpp"

namespace cupola::onnx {

// Axis i of a result is axis order[i] of its source.
using Order = std::vector<int>;
Order in_order(int rank);
Shape permuted(const Shape& shape, const Order& order);
bool is_fixed(const Shape& shape);

// TensorRT has uint8 only in a cast of the model's input, or to its output.
constexpr DType carrier_of(DType dtype) { return dtype == DType::U8 ? DType::F32 : dtype; }

// The positions start, start + step, ... along one axis.
struct Cut {
  Expr start, count;
  int64_t step = 1;
};

class Writer {
 public:
  Writer(const Graph& graph, Evaluator evaluator);

  Sizes hints() const { return hints_; }
  void set_module(std::string path) { module_ = std::move(path); }
  // One for each of the graph's inputs.
  const std::vector<Wire>& inputs() const { return model_.main.inputs; }
  // `names` are those of the inputs and then the outputs, and must differ.
  Model finish(const std::vector<Wire>& outputs, const std::vector<std::string>& names);

  Wire add(const std::string& type, const std::vector<Wire>& inputs, DType dtype, Shape shape,
           Attributes attributes = {});
  // `results` give only types and shapes.
  std::vector<Wire> add_several(const std::string& type, const std::vector<Wire>& inputs, std::vector<Wire> results,
                                Attributes attributes);
  // Broadcasts. The result has the type of the last input.
  Wire apply(const std::string& type, const std::vector<Wire>& inputs, Attributes attributes = {});
  Wire compare(const std::string& type, const Wire& a, const Wire& b);
  // `fill` gets inputs of these types and shapes, and gives the outputs. It may use any value made before.
  std::shared_ptr<Body> subgraph(std::vector<Wire> inputs,
                                 const std::function<std::vector<Wire>(const std::vector<Wire>&)>& fill);

  Wire constant(const Tensor& tensor, const std::string& name = {});
  Wire scalar(DType dtype, Scalar value) { return list(dtype, {value}, {}); }
  Wire list(DType dtype, const std::vector<Scalar>& values, std::vector<int64_t> shape);
  bool is_weight(const Wire& x) const { return model_.weights.contains(x.id); }
  // A view of a weight, as a weight of its own.
  Wire folded_view(const Wire& weight, const Shape& shape, const IndexMap& index);

  // These add nothing where nothing changes.
  Wire cast(const Wire& x, DType dtype);
  Wire reshape(const Wire& x, const Shape& shape);
  Wire transpose(const Wire& x, const Order& order);
  Wire expand(const Wire& x, const Shape& shape);
  Wire slice(const Wire& x, const std::vector<Cut>& cuts);
  Wire concat(const std::vector<Wire>& parts, int axis);
  // The axes stay, with size 1.
  Wire reduce(const std::string& type, const Wire& x, const std::vector<int>& axes);

  // I64 [sizes.size()].
  Wire sizes(const Shape& sizes);
  // The I64 value of `element` at each position of `shape`, with size 1 on the axes that it does not depend on.
  // Expr::value(j) is values[j], which has the same rank.
  Wire positions(const Expr& element, const Shape& shape, const std::vector<Wire>& values = {});

 private:
  Wire fresh(DType dtype, Shape shape) { return {next_id_++, dtype, std::move(shape)}; }
  Wire weight(const std::string& key, Weight described, const std::string& name);
  void find_symbols();
  // A size has the shape [1].
  Wire compute(const Expr& expr, const Shape& shape, const std::vector<Wire>& values);
  Wire compute(const Atom& atom, const Shape& shape, const std::vector<Wire>& values);

  const Graph& graph_;
  Evaluator evaluator_;
  std::vector<int64_t> hints_;
  Model model_;
  Body* body_ = &model_.main;
  int next_id_ = 0;
  std::string module_;
  std::map<std::string, std::vector<Wire>> operations_;  // those in scope
  std::map<std::string, Wire> weights_;
  std::map<int, std::string> weight_names_;
  std::map<int, Wire> reshaped_from_;
  std::map<int, Wire> symbols_;
};

}  // namespace cupola::onnx
