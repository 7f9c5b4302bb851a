#include "lower/interpreter.hpp"

#include <algorithm>
#include <utility>

#include "lower/autocast.hpp"
#include "lower/converter.hpp"

namespace cupola::lowering {
namespace {

constexpr Name kAutocastRegion = "higher_order::wrap_with_autocast";
constexpr Name kGradRegion = "higher_order::wrap_with_set_grad_enabled";
constexpr Name kBranches = "higher_order::cond";
constexpr Name kDivisions[] = {"div", "divide", "floor_divide", "remainder", "fmod"};

// Every operator may have these. Only `out` and `memory_format` have any effect here.
constexpr Name kCommonParameters[] = {"out", "memory_format", "layout", "device", "pin_memory", "non_blocking"};

bool uses_lost_value(const aten::Node& node, const Scope& scope) {
  bool lost = false;
  for (const auto& [name, argument] : node.arguments) {
    for_each_ref(argument, [&](const std::string& value) { lost = lost || scope.lost.contains(value); });
  }
  return lost;
}

void lose_results(const aten::Node& node, Scope& scope) {
  for (const aten::Argument& result : node.results) {
    for_each_ref(result, [&](const std::string& value) { scope.lost.insert(value); });
  }
}

std::vector<Call::Argument> match_arguments(const aten::Node& node, const Operator& op, const Scope& scope) {
  const std::vector<Name> parameters = split(op.parameters, ',');
  std::vector<Call::Argument> arguments;
  for (const auto& [name, argument] : node.arguments) {
    const auto has_name = [&name = name](Name names) { return std::ranges::count(split(names, '|'), name) > 0; };
    const size_t position =
        name.empty() ? arguments.size() : std::ranges::find_if(parameters, has_name) - parameters.begin();
    Item item = scope.evaluate(argument);
    if (position < parameters.size()) {
      arguments.push_back({split(parameters[position], '|')[0], std::move(item)});
    } else if (item.is_none() || std::ranges::count(kCommonParameters, name) > 0) {
      arguments.push_back({name, std::move(item)});
    } else {
      fail(ErrorKind::Unsupported, "its argument '{}' is not supported", name);
    }
  }
  return arguments;
}

std::vector<int> order_of_result(Call& call, bool keeps_layout) {
  const auto* format = call["memory_format"].get<aten::MemoryFormat>();
  if (format && *format != aten::MemoryFormat::Preserve) return order_of(*format);
  const auto* first = call.arguments().empty() ? nullptr : call.arguments()[0].item.get<TensorRef>();
  return keeps_layout && first ? (*first)->dense_order().value_or(std::vector<int>{}) : std::vector<int>{};
}

// An engine has one device, but what eager moves to another is a copy, which later writes do not reach.
bool changes_device(const aten::Node& node, const aten::Body& body) {
  const auto type_of = [&](const aten::Argument& argument) {
    const auto* ref = std::get_if<aten::Ref>(&argument.value);
    return ref ? body.recorded_types.find(ref->name) : body.recorded_types.end();
  };
  if (node.arguments.empty() || node.results.empty()) return false;
  const auto from = type_of(node.arguments[0].argument), to = type_of(node.results[0]);
  return from != body.recorded_types.end() && to != body.recorded_types.end() &&
         from->second.on_gpu != to->second.on_gpu;
}

Item copied(const Item& views) {
  const auto* list = views.get<Item::List>();
  if (!list) return views.read();
  Item::List copies;
  for (const Item& view : *list) copies.emplace_back(view.read());
  return copies;
}

// Eager raises for an integer divisor of 0, though only on the CPU. The range check of a gather does so here.
Item with_divisor_checked(Call& call, Item result) {
  const Value* quotient = result.get<Value>();
  if (std::ranges::count(kDivisions, call.op()) == 0 || !quotient || !is_integer(quotient->dtype())) return result;
  const Value divisor = call.operand("other", quotient->dtype());
  if (divisor.node().prim == Prim::Fill && as_int(divisor.node().as<Scalar>()) != 0) return result;
  Shape longer = quotient->shape();
  IndexMap index = axes_of(longer);
  longer.emplace_back(1);
  index.push_back(Expr::value(0, 1));
  return gather(reshape(*quotient, longer), quotient->shape(), index, {cast(equals(divisor, 0), DType::I64)});
}

// An operator that returns a view changes the target's shape (t_, squeeze_), not its contents.
void write_result(const TensorRef& target, const Item& result, bool may_resize) {
  if (const auto* view = result.get<TensorRef>(); view && (*view)->shares_storage_with(*target)) {
    *target = Alias(**view);
    return;
  }
  const Value contents = cast(result.read(), target->dtype());
  if (may_resize && contents.shape() != target->shape()) {
    *target = Alias(contents, std::vector<int>{});
  } else {
    target->write(conform(contents, target->shape()));
  }
}

void check_type(const Alias& tensor, const aten::TensorType& recorded) {
  const auto agrees = [](const Expr& size, const std::optional<int64_t>& seen) {
    return !seen || !size.is_constant() || size == *seen;
  };
  if (tensor.dtype() == recorded.dtype && std::ranges::equal(tensor.shape(), recorded.shape, agrees)) return;
  std::string sizes;
  for (const auto& size : recorded.shape) sizes += (sizes.empty() ? "" : ", ") + (size ? std::to_string(*size) : "?");
  fail(ErrorKind::Unsupported, "PyTorch gives it the type {}[{}], but its lowering gives {}{}", name_of(recorded.dtype),
       sizes, name_of(tensor.dtype()), to_string(std::span(tensor.shape())));
}

void bind(const aten::Argument& pattern, Item item, const std::vector<int>& order, Scope& scope);

// A lowering may leave out the last results, which only training needs.
void bind_each(const std::vector<aten::Argument>& patterns, const Item& item, const std::vector<int>& order,
               Scope& scope) {
  const auto* list = item.get<Item::List>();
  const std::span<const Item> items = list ? *list : std::span(&item, 1);
  if (items.size() > patterns.size()) fail(ErrorKind::Unsupported, "it has fewer results than its lowering");
  for (size_t i = 0; i < items.size(); ++i) bind(patterns[i], items[i], order, scope);
}

void bind(const aten::Argument& pattern, Item item, const std::vector<int>& order, Scope& scope) {
  if (const auto* list = std::get_if<aten::Argument::List>(&pattern.value)) return bind_each(*list, item, order, scope);
  const auto* ref = std::get_if<aten::Ref>(&pattern.value);
  if (!ref) return;
  const auto recorded = scope.body.recorded_types.find(ref->name);
  const bool is_recorded = recorded != scope.body.recorded_types.end();
  if (is_recorded && item.get<Item::List>() && item.get<Item::List>()->size() == 1) {
    item = Item(item.get<Item::List>()->front());
  }
  if (const auto* contents = item.get<Value>()) item = Alias(*contents, scope.order_of(ref->name, order));
  if (is_recorded && item.is_tensor()) check_type(**item.get<TensorRef>(), recorded->second);
  scope.items[ref->name] = std::move(item);
}

void bind_results(const aten::Node& node, const Item& item, const std::vector<int>& order, Scope& scope) {
  if (node.results.size() == 1) bind(node.results[0], item, order, scope);
  if (node.results.size() > 1) bind_each(node.results, item, order, scope);
}

}  // namespace

void for_each_ref(const aten::Argument& argument, const std::function<void(const std::string&)>& visit) {
  if (const auto* ref = std::get_if<aten::Ref>(&argument.value)) visit(ref->name);
  if (const auto* list = std::get_if<aten::Argument::List>(&argument.value)) {
    for (const aten::Argument& element : *list) for_each_ref(element, visit);
  }
}

std::optional<std::vector<int>> Scope::order_of(const std::string& name, std::vector<int> otherwise) const {
  const auto recorded = body.recorded_types.find(name);
  if (recorded == body.recorded_types.end()) return otherwise;
  return recorded->second.order;
}

Item Scope::evaluate(const aten::Argument& argument) const {
  Item item;
  const auto convert = [&]<class T>(const T& value) {
    if constexpr (std::is_same_v<T, aten::Ref>) {
      const auto found = items.find(value.name);
      if (found == items.end())
        fail(ErrorKind::Unsupported, "'{}' is a result that Cupola does not compute", value.name);
      item = found->second;
    } else if constexpr (std::is_same_v<T, aten::Opaque>) {
      fail(ErrorKind::Unsupported, "it uses {}", value.what);
    } else if constexpr (std::is_same_v<T, aten::Argument::List>) {
      auto& list = item.value.emplace<Item::List>();
      for (const aten::Argument& element : value) list.push_back(evaluate(element));
    } else if constexpr (std::is_integral_v<T>) {
      item = Number::of(Expr(value), std::is_same_v<T, bool> ? DType::Bool : DType::I64);
    } else if constexpr (std::is_same_v<T, double>) {
      item = Number::of(value);
    } else {
      item.value = value;
    }
  };
  std::visit(convert, argument.value);
  return item;
}

void Interpreter::run(Scope& scope) {
  for (const aten::Node& node : scope.body.nodes) {
    const auto note = [&](std::string reason) {
      failures_.push_back({node.name, aten::display_name(node), node.module, std::move(reason)});
      lose_results(node, scope);
    };
    builder_.set_module(node.module);
    try {
      node.op == kAutocastRegion || node.op == kGradRegion ? run_region(node, scope) : run_operator(node, scope);
    } catch (const ExtensionError&) {
      throw;
    } catch (const Error& error) {
      note(error.what());
    } catch (const std::out_of_range&) {
      note("its arguments do not fit its tensors' axes");
    }
  }
}

void Interpreter::run_operator(const aten::Node& node, Scope& scope) {
  if (node.op == kBranches) {
    const std::optional<Item> results = uses_lost_value(node, scope) ? std::nullopt : run_branches(node, scope);
    return results ? bind_results(node, *results, {}, scope) : lose_results(node, scope);
  }
  if (const std::shared_ptr<const Converter> converter = find_converter(node)) {
    if (uses_lost_value(node, scope)) return lose_results(node, scope);
    return bind_results(node, run_converter(*converter, node, scope), {}, scope);
  }
  const Match match = find_operator(node.op);
  if (uses_lost_value(node, scope)) return lose_results(node, scope);
  Call call(builder_, match.name, match.in_place, match_arguments(node, *match.op, scope),
            [this] { return next_random_key(); });
  const TensorRef target = call.has("out") ? call.alias("out") : match.in_place ? call.alias() : nullptr;
  if (autocast_ && !target) apply_autocast(call, *autocast_, device_);
  Item result = match.op->lower(call);
  if (match.name.starts_with("_assert") && result.get<Value>()) assertions_.push_back(*result.get<Value>());
  if (device_ == "cpu") result = with_divisor_checked(call, std::move(result));
  if (match.copies || changes_device(node, scope.body)) result = copied(result);
  if (target) write_result(target, result, call.has("out") || match.name.starts_with("resize"));
  bind_results(node, target ? Item(target) : result, order_of_result(call, match.keeps_layout), scope);
}

// A region's arguments are its settings, then its body, then the body's operands.
void Interpreter::run_region(const aten::Node& node, Scope& scope) {
  if (uses_lost_value(node, scope)) return lose_results(node, scope);
  Item::List arguments;
  for (const auto& [name, argument] : node.arguments) arguments.push_back(scope.evaluate(argument));
  const size_t settings = node.op == kAutocastRegion ? 4 : 1;
  const auto* body = arguments.at(settings).get<aten::Argument::Subgraph>();
  if (!body) fail(ErrorKind::InvalidArgument, "it has no body");
  Scope inner{**body};
  for (size_t i = 0; i < inner.body.parameters.size(); ++i) {
    inner.items[inner.body.parameters[i]] = arguments.at(settings + 1 + i);
  }
  const std::optional<DType> outer_autocast = autocast_;
  if (const auto* device = arguments[0].get<std::string>(); device && *device == device_) {
    const DType* low = arguments[1].get<DType>();
    const bool enabled = arguments.at(2).is_none() || arguments[2].number().to_size() != 0;
    const DType usual = outer_autocast.value_or(device_ == "cuda" ? DType::F16 : DType::BF16);
    autocast_ = enabled ? std::optional(low ? *low : usual) : std::nullopt;
  }
  run(inner);
  autocast_ = outer_autocast;
  if (!inner.lost.empty()) return lose_results(node, scope);
  bind_results(node, inner.evaluate({inner.body.results}), {}, scope);
}

Value Interpreter::next_random_key() {
  constexpr int64_t kUsesPerCall = int64_t{1} << 24;
  if (!random_state_) random_state_ = builder_.add(Prim::Input, DType::I64, {}, {});
  return random_state_ * kUsesPerCall + random_uses_++;
}

}  // namespace cupola::lowering
