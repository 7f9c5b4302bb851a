#include "lower/partition_survey.hpp"

#include <algorithm>
#include <set>

#include "import/size_parser.hpp"
#include "lower/interpreter.hpp"

namespace cupola::lowering {
namespace {

using Role = SurveyedNode::Role;

constexpr int64_t kUnknownSizeHint = 64;
constexpr Name kDependsOnData = "the size of its result depends on the contents of a tensor";
constexpr Name kReshapingOperators[] = {"aten::as_strided_", "aten::resize_",   "aten::resize_as_", "aten::set_",
                                        "aten::squeeze_",    "aten::swapaxes_", "aten::swapdims_",  "aten::t_",
                                        "aten::transpose_",  "aten::unsqueeze_"};

bool has_body(const aten::NamedArgument& named) {
  return std::holds_alternative<aten::Argument::Subgraph>(named.argument.value);
}

int count_operators(const aten::Node& node) {
  if (node.op.starts_with("operator::") || node.op.starts_with("aten::sym_") || node.op.starts_with("aten::_assert")) {
    return 0;
  }
  int count = 0;
  for (const aten::NamedArgument& named : node.arguments) {
    if (!has_body(named)) continue;
    for (const aten::Node& inner : std::get<aten::Argument::Subgraph>(named.argument.value)->nodes) {
      count += count_operators(inner);
    }
  }
  return std::max(count, 1);
}

// The tensor that an operator's name or its `out` argument says it writes.
const aten::Ref* target_of(const aten::Node& node) {
  const auto out = std::ranges::find(node.arguments, "out", &aten::NamedArgument::name);
  if (out != node.arguments.end()) return std::get_if<aten::Ref>(&out->argument.value);
  if (node.op == "aten::detach_") return nullptr;
  const bool in_place = node.op.ends_with('_') && (!node.op.ends_with("__") || node.op.starts_with("aten::__i"));
  return in_place && !node.arguments.empty() ? std::get_if<aten::Ref>(&node.arguments[0].argument.value) : nullptr;
}

// Values that may share memory in eager.
class Families {
 public:
  struct Family {
    bool is_tangled = false;   // some of them pass between steps as separate tensors
    bool is_exposed = false;   // an operator that we do not know has seen one, and may write it
    bool is_written = false;   // by an operator that we know
    bool is_reshaped = false;  // one changes its shape in place, so a view of it cannot be taken later
    std::string parent;
  };

  Family& of(const std::string& value) { return families_[head_of(value)]; }

  void join(const std::string& a, const std::string& b, bool tangles) {
    const std::string head = head_of(a), other = head_of(b);
    Family &kept = families_[head], &merged = families_[other];
    kept.is_tangled |= tangles || merged.is_tangled;
    kept.is_exposed |= merged.is_exposed;
    kept.is_written |= merged.is_written;
    kept.is_reshaped |= merged.is_reshaped;
    if (head != other) merged.parent = head;
  }

 private:
  std::string head_of(const std::string& value) {
    std::string head = value;
    while (!families_[head].parent.empty()) head = families_[head].parent;
    if (head != value) families_[value].parent = head;
    return head;
  }

  std::map<std::string, Family> families_;
};

class Surveyor {
 public:
  Surveyor(const aten::Program& program, const std::function<std::string(const aten::Node&, bool)>& requested,
           std::string (*backend_obstacle)(const Graph&, NodeId))
      : program_(program),
        requested_(requested),
        backend_obstacle_(backend_obstacle),
        builder_(graph_),
        scope_{program.body} {
    graph_.symbols = program.symbols;
    survey_.guards = program.guards;
    const auto use = [this](const std::string& value) { used_.insert(value); };
    for (const aten::Node& node : program.body.nodes) {
      for (const aten::NamedArgument& named : node.arguments) for_each_ref(named.argument, use);
    }
    for (const aten::Output& output : program.outputs) for_each_ref(output.value, use);
    for (const aten::Mutation& mutation : program.mutations) use(mutation.value.name);
  }

  Survey run() {
    for (const aten::Input& input : program_.inputs) declare(input);
    declare_weights();
    for (const aten::Node& node : program_.body.nodes) examine(node);
    for (const aten::Mutation& mutation : program_.mutations) families_.of(mutation.target.name).is_written = true;
    hold_back_reshaped();
    for (auto& [name, value] : survey_.values) {
      const Families::Family& family = families_.of(name);
      value.may_change = family.is_written || family.is_exposed;
      if (value.producer < 0 && family.is_written) survey_.written.push_back(name);
    }
    survey_.symbols = graph_.symbols;
    return std::move(survey_);
  }

 private:
  // A tensor argument as it was before its node ran.
  struct Operand {
    std::string name;
    TensorRef tensor;
    Alias before;
    NodeId contents;
    bool is_target;  // a write counts even where it changes nothing here, as that of a clone does

    bool was_reshaped() const {
      return !tensor->shares_storage_with(before) || tensor->shape() != before.shape() ||
             tensor->strides() != before.strides() || tensor->offset() != before.offset();
    }
    bool was_written() const { return is_target || was_reshaped() || before.whole_storage().id != contents; }
  };

  const aten::TensorType* recorded(const std::string& value) const {
    const auto found = program_.body.recorded_types.find(value);
    return found != program_.body.recorded_types.end() ? &found->second : nullptr;
  }

  void define(const std::string& name, Value contents, const std::optional<std::vector<int>>& order) {
    scope_.items[name] = Alias(contents, order);
    survey_.values[name].type = {contents.dtype(), contents.shape(), order};
    if (!order) sparse_.insert(name);
  }

  void declare(const aten::Input& input) {
    if (input.constant) {
      scope_.items[input.name] = scope_.evaluate(*input.constant);
      return;
    }
    const Value value = builder_.add(Prim::Input, input.converted_to.value_or(input.dtype), input.shape, {});
    define(input.name, value, scope_.order_of(input.name, input.order));
    const aten::TensorType* type = recorded(input.name);
    if (!type) return;
    for (const auto& [axis, traced] : type->traced) {
      if (!traced.formula.starts_with("Symbol(")) continue;
      const Expr& size = input.shape.at(axis);
      aten::parse_size(traced.formula, {.symbol = [&](const std::string& name) { return sizes_[name] = size; }});
    }
  }

  void declare_weights() {
    std::multimap<uintptr_t, const aten::Weight*> by_address;
    for (const aten::Weight& weight : program_.weights) {
      define(weight.value, builder_.constant(weight.tensor, ""), scope_.order_of(weight.value));
      by_address.emplace(weight.source.begin, &weight);
    }
    const aten::Weight* furthest = nullptr;
    for (const auto& [begin, weight] : by_address) {
      if (furthest && begin < furthest->source.end) families_.join(furthest->value, weight->value, true);
      if (!furthest || weight->source.end > furthest->source.end) furthest = weight;
    }
  }

  Expr size_named(const std::string& name, int64_t hint) {
    const auto [place, is_new] = sizes_.try_emplace(name, Expr::symbol(static_cast<int>(graph_.symbols.size())));
    if (is_new) graph_.symbols.push_back({fmt::format("size_{}", graph_.symbols.size()), 0, kUnbounded, hint});
    return place->second;
  }

  Shape traced_shape(const std::string& value, const aten::TensorType& type) {
    Shape shape;
    for (const std::optional<int64_t>& size : type.shape) {
      const auto traced = type.traced.find(shape.size());
      if (size || traced == type.traced.end()) {
        shape.push_back(size ? Expr(*size) : size_named(fmt::format("{}[{}]", value, shape.size()), kUnknownSizeHint));
        continue;
      }
      // A hint of 1 would let the lowering assume that the size is always 1.
      const int64_t hint = std::max<int64_t>(traced->second.hint.value_or(kUnknownSizeHint), 2);
      try {
        const auto symbol = [&](const std::string& name) { return size_named(name, hint); };
        shape.push_back(aten::parse_size(traced->second.formula, {.symbol = symbol}));
      } catch (const Error&) {
        shape.push_back(size_named(traced->second.formula, hint));
      }
    }
    return shape;
  }

  void examine(const aten::Node& node) {
    const int index = static_cast<int>(survey_.nodes.size());
    SurveyedNode& facts = survey_.nodes.emplace_back();
    facts.operators = count_operators(node);
    aten::Body alone{.nodes = {node}};
    Scope scope{alone};
    std::vector<Operand> operands;
    const aten::Ref* target = target_of(node);
    const auto take_type = [&](const std::string& name) {
      if (const aten::TensorType* type = recorded(name)) alone.recorded_types.emplace(name, *type);
    };
    for (const aten::NamedArgument& named : node.arguments) {
      for_each_ref(named.argument, [&](const std::string& name) {
        const std::string& resolved = facts.reads.emplace_back(survey_.resolve(name));
        take_type(name);
        const auto found = scope_.items.find(resolved);
        if (found == scope_.items.end()) return static_cast<void>(scope.lost.insert(name));
        scope.items[name] = found->second;
        if (const TensorRef* tensor = found->second.get<TensorRef>()) {
          operands.push_back(
              {resolved, *tensor, **tensor, (*tensor)->whole_storage().id, target && target->name == name});
        }
      });
    }
    for (const aten::Argument& result : node.results) {
      for_each_ref(result, [&](const std::string& name) {
        facts.results.push_back(name);
        survey_.values[name].producer = index;
        take_type(name);
      });
    }
    // It compares devices too, and would make a tensor leave its engine for that alone.
    if (node.op == "aten::_assert_tensor_metadata") {
      facts.role = Role::Dropped;
      return;
    }

    const size_t symbols = graph_.symbols.size();
    const NodeId first = graph_.size();
    Interpreter interpreter(builder_, program_.device);
    interpreter.run(scope);
    const std::vector<Guard> guards = std::exchange(graph_.guards, {});
    facts.reason = graph_.symbols.size() > symbols ? std::string(kDependsOnData) : obstacle(interpreter, scope, facts);
    if (!facts.reason.empty()) return note_unknown(node, facts);

    const bool needs_data = !interpreter.assertions().empty() || std::ranges::any_of(guards, [&](const Guard& guard) {
      return uses_later_symbol(guard.must_be_zero, program_.symbols.size());
    });
    facts.writes = std::ranges::any_of(operands, &Operand::was_written);
    if (facts.results.empty() && !facts.writes && facts.operators == 0) {
      facts.role = needs_data ? Role::Deferred : Role::Dropped;
      if (!needs_data) survey_.guards.insert(survey_.guards.end(), guards.begin(), guards.end());
      return;
    }
    // A guard is what eager demands too, except that of squeeze, which only chooses one of its two meanings.
    const auto fails = [&](const Guard& guard) { return evaluate(guard.must_be_zero, graph_.size_hints()) != 0; };
    if (needs_data && (node.op.starts_with("aten::squeeze") || std::ranges::any_of(guards, fails))) {
      facts.reason = "it has a condition on a size that only PyTorch computes";
    }
    // An engine of a few nodes may have no result to check it with.
    if (!interpreter.assertions().empty()) facts.reason = "it holds an assertion on the contents of a tensor";
    // Engines that each began their own sequence would draw the same numbers.
    if (interpreter.random_state()) facts.reason = "it draws random numbers, which the steps must share a source of";
    if (facts.reason.empty() && backend_obstacle_ != nullptr) facts.reason = backend_obstacle_(graph_, first);
    note_known(node, facts, scope, operands);
  }

  // Why the lowering did not give all that the node does, if so.
  std::string obstacle(const Interpreter& interpreter, const Scope& scope, const SurveyedNode& facts) const {
    if (!interpreter.failures().empty()) {
      const UnsupportedNode& first = interpreter.failures().front();
      return first.node == scope.body.nodes[0].name ? first.reason
                                                    : fmt::format("it holds {}: {}", first.op, first.reason);
    }
    if (!scope.lost.empty()) return "it uses a value that an engine cannot take, such as a complex tensor or an item()";
    for (const std::string& name : facts.results) {
      const auto found = scope.items.find(name);
      if (found == scope.items.end()) {
        if (used_.contains(name)) return "one of its results is one that Cupola does not compute";
      } else if (const auto* number = found->second.get<Number>()) {
        if (!number->exact && !number->constant) return "it gives a Python number, which cannot leave an engine";
      } else if (!found->second.get<TensorRef>()) {
        return "its result is not a tensor or a number";
      } else if (found->second.tensor()->is_read_only()) {
        return "it is a view whose position comes from a tensor";
      }
    }
    return "";
  }

  // An export has no schemas, so each result may be a view of any argument, and any argument may be written.
  void note_unknown(const aten::Node& node, SurveyedNode& facts) {
    facts.role = Role::PyTorch;
    std::vector<std::string> tensors;
    for (const std::string& name : facts.reads) {
      const auto found = scope_.items.find(name);
      if (found == scope_.items.end() || found->second.is_tensor()) tensors.push_back(name);
    }
    const bool gives_number = node.op == "aten::item" || node.op == "aten::_local_scalar_dense";
    if (gives_number || facts.operators == 0) return;
    for (const std::string& name : facts.results) {
      tensors.push_back(name);
      if (const aten::TensorType* type = recorded(name)) {
        define(name, builder_.add(Prim::Input, type->dtype, traced_shape(name, *type), {}), type->order);
      }
    }
    for (const std::string& name : tensors) {
      families_.join(tensors[0], name, name != tensors[0]);
      families_.of(name).is_exposed = true;
    }
    const aten::Ref* target = target_of(node);
    if (!target) return;
    Families::Family& family = families_.of(survey_.resolve(target->name));
    family.is_written = true;
    // An `out` argument is resized to fit.
    family.is_reshaped |= !node.op.ends_with('_') || std::ranges::count(kReshapingOperators, node.op) > 0;
  }

  void note_known(const aten::Node& node, SurveyedNode& facts, const Scope& scope, std::span<const Operand> operands) {
    const auto hold_back = [&](std::string_view reason) {
      if (facts.reason.empty()) facts.reason = reason;
    };
    for (const Operand& operand : operands) {
      if (!operand.was_written()) continue;
      Families::Family& family = families_.of(operand.name);
      family.is_written = true;
      family.is_reshaped |= operand.was_reshaped();
      if (family.is_tangled) hold_back("it writes to a tensor that may share memory with another");
      const aten::TensorType* type = recorded(operand.name);
      if (type && type->on_gpu != (program_.device == "cuda")) hold_back("it writes to a tensor on another device");
    }

    std::vector<Operand> bases(operands.begin(), operands.end());
    std::vector<std::pair<std::string, std::string>> views;  // each with its base
    bool works = facts.writes || std::ranges::any_of(node.arguments, has_body), gives_number = false;
    for (const std::string& name : facts.results) {
      const auto found = scope.items.find(name);
      if (found == scope.items.end()) continue;
      scope_.items[name] = found->second;
      gives_number |= !found->second.is_tensor();
      if (!found->second.is_tensor()) continue;
      const TensorRef& tensor = found->second.tensor();
      const auto same = std::ranges::find(operands, tensor, &Operand::tensor);
      if (same != operands.end() && facts.writes) {
        survey_.aliases[name] = same->name;
        continue;
      }
      const auto order = recorded(name) ? recorded(name)->order : tensor->dense_order();
      survey_.values[name].type = {tensor->dtype(), tensor->shape(), order};
      const auto shares = [&](const Operand& base) { return base.tensor->shares_storage_with(*tensor); };
      if (const auto base = std::ranges::find_if(bases, shares); base != bases.end()) {
        views.emplace_back(name, base->name);
        if (sparse_.contains(base->name)) hold_back("it is a view of a tensor that is not dense");
        continue;
      }
      works = true;
      bases.push_back({name, tensor, *tensor, 0, false});
      if (!order) hold_back("its result is not dense");
    }
    if (works && (gives_number || !views.empty())) hold_back("it gives a view or a number as well as doing work");
    if (std::string reason = requested_(node, works); !reason.empty()) facts.reason = std::move(reason);

    facts.role = !facts.reason.empty() ? Role::PyTorch : works ? Role::Compiled : Role::Repeated;
    for (const auto& [view, base] : views) families_.join(base, view, facts.role == Role::PyTorch);
    if (facts.role != Role::PyTorch) return;
    for (const std::string& name : facts.results) {
      const auto& type = survey_.values[name].type;
      if (!type) scope_.items.erase(name);
      if (type && !type->order) sparse_.insert(name);
    }
  }

  void hold_back_reshaped() {
    std::set<std::string> stuck;  // numbers that only PyTorch has
    for (SurveyedNode& node : survey_.nodes) {
      const auto is_stuck = [&](const std::string& name) {
        return stuck.contains(name) || families_.of(name).is_reshaped;
      };
      if (node.role == Role::Dropped) continue;
      if (std::ranges::none_of(node.reads, is_stuck) && std::ranges::none_of(node.results, is_stuck)) continue;
      if (node.role != Role::PyTorch) node.reason = "it uses a tensor whose shape is changed in place";
      // Its views would now pass between steps as separate tensors, which later writes were not checked for.
      if (node.role == Role::Repeated) stuck.insert(node.results.begin(), node.results.end());
      node.role = Role::PyTorch;
    }
  }

  const aten::Program& program_;
  const std::function<std::string(const aten::Node&, bool)>& requested_;
  std::string (*backend_obstacle_)(const Graph&, NodeId);
  Graph graph_;
  Builder builder_;
  Scope scope_;
  Survey survey_;
  Families families_;
  std::map<std::string, Expr> sizes_;  // by the export's name for them
  std::set<std::string> used_;
  std::set<std::string> sparse_;  // whole tensors whose strides we do not know, nor so which reshapes of them copy
};

}  // namespace

const std::string& Survey::resolve(const std::string& value) const {
  const auto found = aliases.find(value);
  return found != aliases.end() ? found->second : value;
}

Survey survey(const aten::Program& program, const std::function<std::string(const aten::Node&, bool)>& requested,
              std::string (*obstacle)(const Graph&, NodeId)) {
  return Surveyor(program, requested, obstacle).run();
}

bool uses_later_symbol(const Expr& size, size_t count) {
  bool uses = false;
  for_each_atom(size, [&](const Atom& atom) {
    uses = uses || (atom.kind == Atom::Kind::Symbol && static_cast<size_t>(atom.id) >= count);
  });
  return uses;
}

}  // namespace cupola::lowering
