// Translates a legalised graph, node by node. A view adds no operator until something reads it, and pointwise work is
// done in the layout that its operands have, so a network of convolutions stays in NCHW throughout.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "onnx/patterns.hpp"
#include "onnx/writer.hpp"

namespace cupola::onnx {

class Translator {
 public:
  // `inputs` has one value for each of the graph's.
  Translator(Writer& writer, const Graph& graph, const std::vector<Wire>& inputs, const Evaluator& evaluator);

  // The graph's outputs, and then the new values of what it updates. Uint8 is still float32.
  std::vector<Wire> results();

 private:
  // A node's elements are those of `base` at `index`. Uint8 is held as float32.
  struct Held {
    Wire base;
    IndexMap index;
  };

  // `x` has the node's axes in this order, and size 1 along those where nothing changes.
  static Held hold(NodeRef node, const Wire& x, const Order& order);
  static Held hold(NodeRef node, const Wire& x) { return hold(node, x, in_order(node->rank())); }
  Held hold_reshaped(NodeRef node, const Wire& x) const;
  Wire compact(NodeRef x, const Order& order);
  Wire whole(NodeRef x, const Order& order) { return writer_.expand(compact(x, order), permuted(x->shape, order)); }
  Wire whole(NodeRef x) { return whole(x, in_order(x->rank())); }
  Wire whole_view(NodeRef x, const Shape& shape, const IndexMap& index);
  // The order in which these nodes, of one rank, are cheapest to read.
  Order best_order(const std::vector<NodeId>& nodes) const;
  std::vector<Wire> operands(NodeRef node, int first, const Order& order);

  Held translate(NodeRef node);
  Held cast(NodeRef node);
  Held reduce(NodeRef node, bool is_mean);
  Held sort(NodeRef node);
  Held loop(NodeRef node);
  // In pointwise.cpp.
  Held pointwise(NodeRef node);
  std::optional<Held> activation(NodeRef node);
  Held normalise(NodeRef node, const Norm& norm);
  Held pad(NodeRef node, const Padding& padding);
  // In products.cpp. A bias is of the node that adds it.
  Held quantise(NodeRef node);
  Wire weights(NodeRef product, const Shape& shape, const IndexMap& index, int column_axis);
  std::optional<Held> product_with_bias(NodeRef sum);
  Shape rows_of(NodeRef product) const;
  Held matmul(NodeRef node, const Wire& bias);
  Held conv(NodeRef node, const Wire& bias);
  Held attention(NodeRef node);
  Held pool(NodeRef reduce, const Pooling& pooling, bool is_mean);

  Writer& writer_;
  const Graph& graph_;
  const Evaluator& evaluator_;
  std::vector<std::vector<NodeId>> users_;
  std::vector<Held> held_;
  std::map<NodeId, std::vector<Tensor>> narrow_;  // by product
};

inline int place_of(int axis, const Order& order) {
  return static_cast<int>(std::find(order.begin(), order.end(), axis) - order.begin());
}

}  // namespace cupola::onnx
