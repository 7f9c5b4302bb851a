#include "lower/converter.hpp"

#include <algorithm>
#include <map>

namespace cupola::lowering {
namespace {

constexpr int kDeepestConverter = 32;

// Stops a converter that, directly or not, calls its own operator.
class Nesting {
 public:
  explicit Nesting(const std::string& name) {
    if (depth_ == kDeepestConverter) {
      throw ExtensionError(ErrorKind::InvalidArgument, fmt::format("the converter for {} calls itself", name));
    }
    ++depth_;
  }
  ~Nesting() { --depth_; }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;

 private:
  static inline thread_local int depth_ = 0;
};

Item map_tensors(const Item& item, const std::function<Item(const Item&)>& change) {
  const auto* list = item.get<Item::List>();
  if (!list) return item.is_tensor() ? change(item) : item;
  Item::List changed;
  for (const Item& each : *list) changed.push_back(map_tensors(each, change));
  return changed;
}

Item with_storage(const Item& item) {
  return map_tensors(item, [](const Item& tensor) {
    return tensor.get<Value>() ? Item(Alias(tensor.read(), std::vector<int>{})) : tensor;
  });
}

std::vector<std::optional<Item>> match_arguments(const Extension& extension, const aten::Node& node,
                                                 const Scope& scope) {
  const std::vector<std::string>& parameters = extension.parameters;
  std::vector<std::optional<Item>> arguments(parameters.size());
  for (size_t i = 0; i < node.arguments.size(); ++i) {
    const auto& [name, argument] = node.arguments[i];
    const size_t position = name.empty() ? i : std::ranges::find(parameters, name) - parameters.begin();
    if (position >= parameters.size()) {
      fail(ErrorKind::Unsupported, "its argument '{}' is not among the parameters that were registered for it",
           name.empty() ? std::to_string(i + 1) : name);
    }
    arguments[position] = with_storage(scope.evaluate(argument));
  }
  return arguments;
}

// Whether a result has the lists and the tensors that the graph expects.
bool fits(const Item& item, std::span<const aten::Argument> patterns, const aten::Body& body) {
  const auto* list = item.get<Item::List>();
  if (patterns.size() != 1) {
    const auto each_fits = [&](const Item& a, const aten::Argument& b) { return fits(a, {&b, 1}, body); };
    return patterns.empty() || (list && std::ranges::equal(*list, patterns, each_fits));
  }
  if (const auto* inner = std::get_if<aten::Argument::List>(&patterns[0].value)) {
    return list && list->size() == inner->size() && fits(inner->size() == 1 ? list->front() : item, *inner, body);
  }
  const auto* ref = std::get_if<aten::Ref>(&patterns[0].value);
  if (!ref || !body.recorded_types.contains(ref->name)) return true;
  return list && list->size() == 1 ? list->front().is_tensor() : item.is_tensor();
}

// Requires of the shapes of `given` all that the program does of its inputs'.
void require_sizes(Builder& builder, const aten::Program& program, std::span<const Shape* const> declared,
                   std::span<const Item> given) {
  std::map<int, Expr> values;
  std::vector<std::pair<Expr, Expr>> sizes;  // the program's, and ours
  for (size_t i = 0; i < given.size(); ++i) {
    for (size_t axis = 0; axis < declared[i]->size(); ++axis) {
      const auto& [theirs, ours] = sizes.emplace_back((*declared[i])[axis], given[i].tensor()->shape()[axis]);
      if (theirs.terms().size() != 1) continue;
      const auto& [scale, factors] = theirs.terms()[0];
      if (scale <= 0 || factors.size() != 1 || factors[0]->kind != Atom::Kind::Symbol) continue;
      values.try_emplace(factors[0]->id, floor_div(ours - theirs.offset(), scale));
    }
  }
  const auto in_our_sizes = [&](const Expr& expr) {
    return substitute(expr, [&](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind != Atom::Kind::Symbol) return std::nullopt;
      if (!values.contains(atom.id))
        fail(ErrorKind::Unsupported, "a size in its converter does not follow from its inputs");
      return values.at(atom.id);
    });
  };
  for (const auto& [theirs, ours] : sizes) require_equal(builder, in_our_sizes(theirs), ours);
  for (const auto& [id, value] : values) {
    const Symbol& symbol = program.symbols.at(id);
    if (symbol.min > 0) require_at_most(builder, symbol.min, value);
    if (symbol.max < kUnbounded) require_at_most(builder, value, symbol.max);
  }
  for (const Guard& guard : program.guards) {
    aten::add_guard(builder.graph().guards, is_equal(in_our_sizes(guard.must_be_zero), 0),
                    "in a converter, " + guard.text);
  }
}

PluginArgument plugin_argument(const Item& item, const std::string& name, std::vector<Value>& operands) {
  using Kind = PluginArgument::Kind;
  if (item.is_none()) return {Kind::None};
  if (item.is_tensor()) {
    operands.push_back(item.read());
    return {Kind::Tensor};
  }
  if (const auto* text = item.get<std::string>()) return {.kind = Kind::Text, .text = *text};
  if (const auto* dtype = item.get<DType>()) return {.kind = Kind::Type, .dtype = *dtype};
  if (const auto* list = item.get<Item::List>()) {
    PluginArgument argument{Kind::List};
    for (const Item& each : *list) argument.items.push_back(plugin_argument(each, name, operands));
    return argument;
  }
  const auto* number = item.get<Number>();
  if (number && number->dtype == DType::F64 && number->constant) {
    return {.kind = Kind::Float, .real = as_double(*number->constant)};
  }
  if (number && number->dtype != DType::F64 && number->exact) {
    return {number->dtype == DType::Bool ? Kind::Bool : Kind::Integer, number->to_size()};
  }
  fail(ErrorKind::Unsupported, "a plugin takes tensors, constants and sizes, which its argument '{}' is not", name);
}

}  // namespace

Item Conversion::apply(Name op, std::span<const Call::Argument> arguments) const {
  const size_t dot = std::min(op.find('.'), op.size());
  aten::Body body;
  aten::Node& node = body.nodes.emplace_back(aten::Node{"call", std::string(op.substr(0, dot))});
  if (dot < op.size() && op.substr(dot + 1) != "default") node.overload = op.substr(dot + 1);
  node.module = module_;
  node.results.push_back({aten::Ref{"result"}});
  Scope scope{body};
  for (const auto& [name, item] : arguments) {
    const std::string value = std::to_string(node.arguments.size());
    node.arguments.push_back({std::string(name), {aten::Ref{value}}});
    scope.items[value] = item;
  }
  run_(scope);
  return with_storage(scope.items["result"]);
}

Item Conversion::apply(const aten::Program& program, std::span<const Item> inputs) const {
  aten::Body body = program.body;
  for (aten::Node& node : body.nodes) node.module = module_;
  Scope scope{body};
  std::vector<const Shape*> shapes;
  std::vector<std::tuple<TensorRef, TensorRef, NodeId>> copies;  // an input, its copy, and what that held at first
  const auto tensors = std::ranges::count_if(program.inputs, [](const aten::Input& input) { return !input.constant; });
  if (tensors != std::ssize(inputs)) {
    fail(ErrorKind::InvalidArgument, "the program takes {} tensors, but got {}", tensors, inputs.size());
  }
  for (const aten::Input& input : program.inputs) {
    if (input.constant) {
      scope.items[input.name] = scope.evaluate(*input.constant);
      continue;
    }
    const Item& item = inputs[shapes.size()];
    if (!item.is_tensor() || item.tensor()->dtype() != input.dtype ||
        item.tensor()->shape().size() != input.shape.size()) {
      fail(ErrorKind::InvalidArgument, "the program's input '{}' must be a {} tensor of rank {}", input.name,
           name_of(input.dtype), input.shape.size());
    }
    shapes.push_back(&input.shape);
    scope.items[input.name] = item;
    // The export has taken the strides of its examples for granted.
    if (item.tensor()->is_dense_in(input.order) && item.tensor()->offset() == 0) continue;
    const Item& copy = scope.items[input.name] = Alias(item.read(), input.order);
    copies.emplace_back(item.tensor(), copy.tensor(), copy.tensor()->whole_storage().id);
  }
  require_sizes(builder_, program, shapes, inputs);
  for (const aten::Weight& weight : program.weights) {
    scope.items[weight.value] = Alias::read_only(builder_.constant(weight.tensor));
  }
  if (!program.mutations.empty())
    fail(ErrorKind::Unsupported, "its converter's program lists writes to its inputs or buffers");

  run_(scope);
  for (const auto& [input, copy, before] : copies) {
    if (copy->whole_storage().id != before) input->write(copy->read());
  }
  Item::List results;
  for (const aten::Output& output : program.outputs) results.push_back(with_storage(scope.evaluate(output.value)));
  return results;
}

Item Conversion::apply(std::shared_ptr<const Plugin> plugin, ExtensionArguments arguments, const Item& like) const {
  const auto call = std::make_shared<PluginCall>(PluginCall{std::move(plugin)});
  std::vector<Value> operands;
  for (size_t i = 0; i < arguments.size(); ++i) {
    call->arguments.push_back(arguments[i] ? plugin_argument(*arguments[i], call->plugin->parameters[i], operands)
                                           : PluginArgument{});
  }
  map_tensors(like, [&](const Item& tensor) {
    const Value value = tensor.read();
    call->results.push_back({value.dtype(), value.shape()});
    return tensor;
  });
  if (call->results.empty()) {
    throw ExtensionError(ErrorKind::InvalidArgument,
                         fmt::format("the plugin for {} describes no tensor as its result", call->plugin->name));
  }
  const int use = builder_.graph().size();
  int next = 0;
  return map_tensors(like, [&](const Item& /*tensor*/) {
    const auto& [dtype, shape] = call->results[next];
    return builder_.add(Prim::Plugin, dtype, shape, operands, PluginAttr{call, use, next++});
  });
}

std::shared_ptr<const Converter> find_converter(const aten::Node& node) {
  const std::string name = node.overload.empty() ? node.op : node.op + "." + node.overload;
  return std::dynamic_pointer_cast<const Converter>(find_extension(name));
}

Item Interpreter::run_converter(const Converter& converter, const aten::Node& node, const Scope& scope) {
  const Nesting nesting(converter.name);
  const auto run_inner = [&](Scope& inner) {
    const size_t known = failures_.size();
    run(inner);
    builder_.set_module(node.module);
    if (failures_.size() == known) return;
    const UnsupportedNode first = failures_[known];
    failures_.resize(known);
    fail(ErrorKind::Unsupported, "it calls {}: {}", first.op, first.reason);
  };
  const Item result =
      converter.convert({builder_, device_ == "cuda", node.module, run_inner}, match_arguments(converter, node, scope));
  if (!fits(result, node.results, scope.body)) {
    throw ExtensionError(
        ErrorKind::InvalidArgument,
        fmt::format("the extension for {} does not give the tensors that the operator returns", converter.name));
  }
  return map_tensors(result, [](const Item& tensor) { return tensor.read(); });
}

}  // namespace cupola::lowering
