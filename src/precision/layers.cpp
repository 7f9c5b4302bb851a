#include "precision/layers.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "passes/narrow_weights.hpp"
#include "passes/rewriter.hpp"
#include "precision/trial.hpp"

namespace cupola::precision {
namespace {

// The one axis of the view's source that its axis `axis` runs along, whole.
std::optional<int> source_axis(NodeRef view, int axis) {
  const IndexMap index = view.index();
  const auto uses = [&](const Expr& position) { return depends_on(position, Atom::Kind::Axis, axis); };
  const auto found = static_cast<int>(std::ranges::find_if(index, uses) - index.begin());
  const bool whole = std::ranges::count_if(index, uses) == 1 && index[found] == Expr::axis(axis, view->shape[axis]) &&
                     view.source()->shape[found] == view->shape[axis];
  return whole ? std::optional(found) : std::nullopt;
}

bool has_weights(NodeRef product, const std::vector<bool>& constant, WeightFormat format, bool weights_only) {
  if (!product.is(Prim::MatMul) && (weights_only || !product.is(Prim::Conv))) return false;
  if (!is_half(product->dtype) && product->dtype != DType::F32) return false;
  const NodeRef weight = product.input(1);
  const bool shared = product.is(Prim::Conv) || weight->shape[0] == 1 || !depends_on_axis(weight.index(), 0);
  return shared && constant[weight.source().id()] && !constant[product->inputs[0]] && suits_format(product, format);
}

// Attention that is written by hand ends in a product of two activations.
bool is_attention(NodeRef x, const std::vector<bool>& constant) {
  while (x.is(Prim::View) || x.is(Prim::Cast)) x = x.input(0);
  return x.is(Prim::Attention) || (x.is(Prim::MatMul) && !constant[x.input(1).source().id()]);
}

QuantiseAttr rounding_of(const Layer& layer, const Marking& marking, size_t number) {
  QuantiseAttr attr{.weights = marking.format};
  if (marking.scales.empty()) return attr;
  const float low = std::min(marking.scales[number].low, 0.0F), high = std::max(marking.scales[number].high, 0.0F);
  const float largest = std::max({-low, high, 1e-30F});
  if (marking.format == WeightFormat::Fp8) {
    // A float loses nothing by leaving room for values twice as large as any that calibration saw.
    attr.values = DType::F8E4M3;
    attr.scale = largest / 224;
    return attr;
  }
  const bool is_symmetric = marking.symmetric || layer.follows_attention;
  attr.values = low == 0 && !is_symmetric ? DType::U8 : DType::I8;
  attr.scale = largest / (attr.values == DType::U8 ? 255 : 127);
  // A zero point costs a matmul nothing, but a convolution would have to pad with it.
  if (low < 0 && std::min(-low, high) < largest / 2 && !layer.convolves && !is_symmetric) {
    attr.scale = (std::min(-low, high) + largest) / 255;
    attr.zero_point = std::clamp(static_cast<int>(std::lround(-low / attr.scale)), 0, 255) - 128;
  }
  return attr;
}

constexpr std::string_view kSwitch = "\nswitch";  // no weight has such a name

class Marker {
 public:
  Marker(const Graph& graph, std::span<const Layer> layers, const Marking& marking, const std::vector<bool>& narrow,
         bool switches)
      : graph_(graph),
        layers_(layers),
        marking_(marking),
        has_switches_(switches),
        users_(users_of(graph)),
        made_(layers.size()) {
    for (size_t number = 0; number < layers.size(); ++number) {
      if (!narrow[number]) continue;
      for (const NodeId product : layers[number].products) layer_of_[product] = number;
      made_[number].is_sole_copy = layers[number].convolves && is_only_stored_narrow(number, layers[number].site);
    }
  }

  Graph run() {
    Graph marked = Rewriter::run(graph_, [this](Rewriter& rewriter, NodeRef old) {
      if (old.is(Op::Add)) return shortcut(rewriter, old);
      const auto found = layer_of_.find(old.id());
      return found != layer_of_.end() ? product(rewriter, old, found->second) : Value{};
    });
    marked.assertions = graph_.assertions;
    marked.alternatives = graph_.alternatives;
    return marked;
  }

 private:
  struct Made {
    bool is_sole_copy = false;  // shortcuts read the rounded activation too, so that no wide one is stored
    Value rounded, factors, on;
  };

  bool is_only_stored_narrow(size_t number, NodeId id) const {
    return std::ranges::all_of(users_[id], [&](NodeId user) {
      if (user == kNoNode) return false;
      if (graph_[user].prim == Prim::View) return is_only_stored_narrow(number, user);
      return NodeRef(graph_, user).is(Op::Add) || std::ranges::count(layers_[number].products, user) > 0;
    });
  }

  static Value along(Value vector, Value like, int axis) {
    return view(vector, like.shape(), {Expr::axis(axis, like.size(axis))});
  }

  const Made& make(Rewriter& rewriter, size_t number) {
    Made& made = made_[number];
    if (made.rounded) return made;
    Builder& builder = rewriter.builder();
    const Layer& layer = layers_[number];
    const NodeRef site(graph_, layer.site);
    if (has_switches_) {
      made.on = builder.constant(Tensor::allocate(DType::Bool, {1}), fmt::format("{}{}", kSwitch, number));
    }
    if (!marking_.scales.empty() && !marking_.scales[number].factors.empty()) {
      const std::vector<float>& factors = marking_.scales[number].factors;
      const Tensor tensor = Tensor::allocate(site->dtype, {std::ssize(factors)});
      for (int64_t i = 0; i < tensor.count(); ++i) tensor.set(i, double{factors[i]});
      made.factors = builder.constant(tensor);
    }
    const QuantiseAttr attr = rounding_of(layer, marking_, number);
    const auto round = [&](NodeRef x, std::optional<int> axis) {
      return quantise(made.factors ? rewriter[x] * along(made.factors, rewriter[x], *axis) : rewriter[x], attr);
    };
    // Rounding keeps the order of values, so it can come before a max pool, whose input is then narrow too.
    const std::optional<int> pooled_axis =
        attr.values && layer.channels && made.is_sole_copy ? axis_before_pool(layer) : std::nullopt;
    if (pooled_axis) {
      const NodeRef windows = site.input(0);
      const Value narrow_windows = view(round(windows.source(), pooled_axis), windows->shape, windows.index());
      made.rounded = quantise(reduce(Op::Max, narrow_windows, site->as<ReduceAttr>().axes), attr);
    } else {
      made.rounded = round(site, layer.channels);
    }
    return made;
  }

  std::optional<int> axis_before_pool(const Layer& layer) const {
    const NodeRef site(graph_, layer.site);
    if (!site.is(Prim::Reduce) || site->as<ReduceAttr>().op != Op::Max) return std::nullopt;
    const NodeRef windows = site.input(0);
    return users_[windows.source().id()].size() == 1 ? source_axis(windows, *layer.channels) : std::nullopt;
  }

  static Value seen_as(NodeRef old, NodeId site, Value replacement) {
    return old.id() == site ? replacement : view(replacement, old->shape, old.index());
  }

  static Value either(const Made& made, Value narrow, Value wide) {
    return made.on ? select(reshape(made.on, {}), narrow, wide) : narrow;
  }

  Value product(Rewriter& rewriter, NodeRef old, size_t number) {
    const Made& made = make(rewriter, number);
    const auto multiply = [&](Value x, Value weight) {
      return rewriter.builder().add(old->prim, old->dtype, old->shape, std::vector{x, weight}, old->attr);
    };
    const Value weight = rewriter[old.input(1)];
    Value scaled = weight;
    if (made.factors) {
      const Value factors = along(cast(made.factors, DType::F32), weight, weight.rank() - 1);
      scaled = cast(cast(weight, DType::F32) / factors, old->dtype);
    }
    const Value narrow = multiply(seen_as(old.input(0), layers_[number].site, made.rounded), scaled);
    return either(made, narrow, multiply(rewriter[old.input(0)], weight));
  }

  Value shortcut(Rewriter& rewriter, NodeRef sum) {
    std::vector<Value> operands;
    for (const int side : {0, 1}) {
      const NodeRef term = sum.input(side), site = term.source();
      operands.push_back(rewriter[term]);
      const auto found = std::ranges::find(layers_, site.id(), &Layer::site);
      const auto number = static_cast<size_t>(found - layers_.begin());
      if (found == layers_.end() || !made_[number].is_sole_copy) continue;
      const Made& made = make(rewriter, number);
      const Value restored =
          made.factors ? made.rounded / along(made.factors, made.rounded, *found->channels) : made.rounded;
      operands.back() = either(made, seen_as(term, site.id(), restored), operands.back());
    }
    return apply(Op::Add, operands);
  }

  const Graph& graph_;
  std::span<const Layer> layers_;
  const Marking& marking_;
  bool has_switches_;
  std::vector<std::vector<NodeId>> users_;
  std::vector<Made> made_;
  std::map<NodeId, size_t> layer_of_;  // by product
};

}  // namespace

std::vector<Layer> find_layers(const Graph& graph, WeightFormat format, bool weights_only) {
  const std::vector<bool> constant = constant_nodes(graph);
  std::vector<Layer> layers;
  std::map<NodeId, size_t> numbers;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeRef product(graph, id);
    if (!has_weights(product, constant, format, weights_only)) continue;
    const NodeRef left = product.input(0), source = left.source();
    // Of a tensor that is read only in part, only that part is measured and rounded.
    const bool is_whole = provably_less_equal(element_count(source->shape), element_count(left->shape));
    const NodeRef site = is_whole || source.is(Prim::Quantise) ? source : left;
    const int last = left->rank() - 1;
    const bool follows_attention = is_attention(site, constant);
    std::optional<int> channels = site.id() == left.id() ? last : source_axis(left, last);
    if (follows_attention) channels.reset();

    const auto [entry, is_new] = numbers.try_emplace(site.id(), layers.size());
    if (is_new) layers.push_back({site.id(), {}, {}, channels, false, follows_attention, site.is(Prim::Quantise)});
    Layer& layer = layers[entry->second];
    layer.products.push_back(id);
    if (std::ranges::count(layer.modules, product->module) == 0) layer.modules.push_back(product->module);
    if (layer.channels != channels) layer.channels.reset();
    layer.convolves = layer.convolves || product.is(Prim::Conv);
  }
  return layers;
}

Graph mark_layers(const Graph& graph, std::span<const Layer> layers, const Marking& marking,
                  const std::vector<bool>& narrow) {
  return Marker(graph, layers, marking, narrow, false).run();
}

Graph with_switches(const Graph& graph, std::span<const Layer> layers, const Marking& marking) {
  // A rewrite cannot add inputs, so constants stand in for them until it ends.
  Graph marked = Marker(graph, layers, marking, std::vector(layers.size(), true), true).run();
  marked.inputs.insert(marked.inputs.begin(), layers.size(), {});
  for (Update& update : marked.updates) update.input += static_cast<int>(layers.size());
  for (NodeId id = 0; id < marked.size(); ++id) {
    const ConstantAttr* constant = NodeRef(marked, id).constant();
    if (constant == nullptr || !constant->name.starts_with(kSwitch)) continue;
    marked.inputs[std::stoul(constant->name.substr(kSwitch.size()))] = {"switch", id};
    marked.nodes[id] = {Prim::Input, DType::Bool, {1}};
  }
  return marked;
}

}  // namespace cupola::precision
