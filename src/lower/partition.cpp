#include "lower/partition.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>
#include <utility>

#include "lower/interpreter.hpp"
#include "lower/names.hpp"
#include "lower/partition_survey.hpp"

namespace cupola {
namespace lowering {
namespace {

using Role = SurveyedNode::Role;
using Kind = PartitionStep::Kind;

// What passing a tensor to or from an engine costs the host, as a share of one call of an eager operator.
constexpr double kInputCost = 0.25, kOutputCost = 0.5;
constexpr int kEnd = std::numeric_limits<int>::max();

// The settings that keep nodes in PyTorch.
class Requests {
 public:
  explicit Requests(const PartitionOptions& options) : options_(options) {}

  // A module's views and sizes cost nothing, so they may go wherever they are needed.
  std::string reason_for(const aten::Node& node, bool works) {
    std::string reason;
    for (const std::string& entry : options_.torch_executed_ops) {
      if (names_operator(entry, node)) reason = match("torch_executed_ops", entry);
    }
    for (const std::string& entry : options_.torch_executed_modules) {
      if (works && names_module(entry, node)) reason = match("torch_executed_modules", entry);
    }
    for (const aten::NamedArgument& named : node.arguments) {
      const auto* body = std::get_if<aten::Argument::Subgraph>(&named.argument.value);
      if (!body) continue;
      for (const aten::Node& inner : (*body)->nodes) {
        if (std::string found = reason_for(inner, works); !found.empty()) reason = std::move(found);
      }
    }
    return reason;
  }

  std::vector<UnsupportedNode> nodes_of(const aten::Program& program) {
    std::vector<UnsupportedNode> nodes;
    for (const aten::Node& node : program.body.nodes) {
      std::string reason = reason_for(node, true);
      if (!reason.empty()) nodes.push_back({node.name, display_name(node), node.module, std::move(reason)});
    }
    return nodes;
  }

  std::vector<std::string> unmatched() const {
    std::vector<std::string> entries = options_.torch_executed_ops;
    entries.insert(entries.end(), options_.torch_executed_modules.begin(), options_.torch_executed_modules.end());
    std::erase_if(entries, [&](const std::string& entry) { return matched_.contains(entry); });
    return entries;
  }

 private:
  std::string match(std::string_view setting, const std::string& entry) {
    matched_.insert(entry);
    return fmt::format("{} has '{}'", setting, entry);
  }

  const PartitionOptions& options_;
  std::set<std::string> matched_;
};

void resolve_refs(aten::Argument& argument, const Survey& survey) {
  if (auto* ref = std::get_if<aten::Ref>(&argument.value)) ref->name = survey.resolve(ref->name);
  if (auto* list = std::get_if<aten::Argument::List>(&argument.value)) {
    for (aten::Argument& element : *list) resolve_refs(element, survey);
  }
}

class Cutter {
 public:
  Cutter(const aten::Program& program, Survey survey, int64_t min_block_size)
      : program_(program), survey_(std::move(survey)), min_block_size_(min_block_size) {
    for (const aten::Weight& weight : program.weights) weights_[weight.value] = &weight;
    const auto add_result = [&](const std::string& value) { results_.push_back(survey_.resolve(value)); };
    for (const aten::Output& output : program.outputs) for_each_ref(output.value, add_result);
    for (const aten::Mutation& mutation : program.mutations) add_result(mutation.value.name);
    find_last_uses();
  }

  Partition run() {
    partition_.steps.push_back({Kind::Check});
    std::vector<int> run, deferred;
    const auto end_run = [&] {
      place(std::exchange(run, {}));
      for (const int node : std::exchange(deferred, {})) leave(node);
    };
    for (int node = 0; node < std::ssize(survey_.nodes); ++node) {
      const Role role = survey_.nodes[node].role;
      if (role == Role::Compiled) run.push_back(node);
      if (role == Role::Deferred) deferred.push_back(node);
      if (role != Role::PyTorch) continue;
      end_run();
      leave(node);
    }
    end_run();
    for (const std::string& value : results_) repeat_in_pytorch(value);

    PartitionStep& check = partition_.steps.front();
    check.program = {.inputs = program_.inputs, .symbols = program_.symbols, .guards = survey_.guards};
    for (const aten::Input& input : program_.inputs) {
      if (!input.constant) check.inputs.push_back(input.name);
    }
    partition_.aliases = survey_.aliases;
    partition_.written = survey_.written;
    partition_.is_only_small = std::ranges::count(survey_.nodes, Role::PyTorch, &SurveyedNode::role) == 0;
    return std::move(partition_);
  }

 private:
  int producer_of(const std::string& value) const {
    const auto found = survey_.values.find(value);
    return found != survey_.values.end() ? found->second.producer : -1;
  }

  bool is_repeated(int node) const { return node >= 0 && survey_.nodes[node].role == Role::Repeated; }

  // A view's operands are needed for as long as the view is.
  void find_last_uses() {
    for (const std::string& value : results_) last_use_[value] = kEnd;
    for (int index = static_cast<int>(survey_.nodes.size()); index-- > 0;) {
      const SurveyedNode& node = survey_.nodes[index];
      int until = node.role == Role::Deferred ? kEnd : node.role == Role::Dropped || is_repeated(index) ? 0 : index;
      if (is_repeated(index)) {
        for (const std::string& value : node.results) until = std::max(until, last_use_[value]);
      }
      for (const std::string& value : node.reads) last_use_[value] = std::max(last_use_[value], until);
    }
  }

  // The views and sizes that `values` need, in the program's order, apart from those that are `done`.
  std::set<int> repeats_for(std::vector<std::string> values, const std::set<int>& done) const {
    std::set<int> nodes;
    while (!values.empty()) {
      const int node = producer_of(values.back());
      values.pop_back();
      if (!is_repeated(node) || done.contains(node) || !nodes.insert(node).second) continue;
      values.insert(values.end(), survey_.nodes[node].reads.begin(), survey_.nodes[node].reads.end());
    }
    return nodes;
  }

  void run_in_pytorch(int node) {
    if (partition_.steps.back().kind != Kind::PyTorch) partition_.steps.push_back({Kind::PyTorch});
    partition_.steps.back().nodes.push_back(program_.body.nodes[node].name);
    in_pytorch_.insert(node);
  }

  void repeat_in_pytorch(const std::string& value) {
    for (const int node : repeats_for({value}, in_pytorch_)) run_in_pytorch(node);
  }

  void leave(int index, const std::string& reason = "") {
    const SurveyedNode& facts = survey_.nodes[index];
    const aten::Node& node = program_.body.nodes[index];
    for (const std::string& value : facts.reads) repeat_in_pytorch(value);
    run_in_pytorch(index);
    if (facts.operators == 0) return;
    partition_.left_operators += facts.operators;
    partition_.left.push_back({node.name, display_name(node), node.module, reason.empty() ? facts.reason : reason});
  }

  // Makes an engine of neighbours that can all be compiled, unless PyTorch would run them faster.
  void place(const std::vector<int>& run) {
    if (run.empty()) return;
    int operators = 0;
    for (const int node : run) operators += survey_.nodes[node].operators;
    PartitionStep step = engine_for(run);
    const double crossing =
        kInputCost * static_cast<double>(step.inputs.size()) + kOutputCost * static_cast<double>(step.outputs.size());
    const std::string reason =
        operators < min_block_size_
            ? fmt::format("its block has fewer operators than min_block_size, {}", min_block_size_)
        : crossing > operators ? "its block would spend longer passing tensors than an engine would save"
                               : adopt_guards(step.program);
    if (reason.empty()) {
      partition_.compiled_operators += operators;
      partition_.steps.push_back(std::move(step));
      return;
    }
    for (const int node : run) leave(node, reason);
  }

  // The check takes over an engine's conditions on the inputs' sizes, so that a call fails before any step has run.
  // Gives the reason where the engine cannot be lowered.
  std::string adopt_guards(const aten::Program& piece) {
    try {
      for (const Guard& guard : lower(piece).guards) {
        if (uses_later_symbol(guard.must_be_zero, program_.symbols.size())) continue;
        aten::add_guard(survey_.guards, is_equal(guard.must_be_zero, 0), guard.text);
      }
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  }

  PartitionStep engine_for(const std::vector<int>& run) {
    PartitionStep step{Kind::Engine};
    aten::Program& piece = step.program;
    piece.symbols = survey_.symbols;
    piece.guards = program_.guards;
    piece.device = program_.device;

    std::vector<std::string> reads;
    for (const int node : run)
      reads.insert(reads.end(), survey_.nodes[node].reads.begin(), survey_.nodes[node].reads.end());
    std::set<int> nodes = repeats_for(std::move(reads), {});
    nodes.insert(run.begin(), run.end());

    std::set<std::string> known;
    std::map<Expr, Expr, ExprLess> renamed;
    const auto declare = [&](const std::string& value) {
      if (known.insert(value).second) add_operand(step, value, renamed);
    };
    for (const int index : nodes) {
      for (const std::string& value : survey_.nodes[index].reads) declare(value);
      aten::Node& node = piece.body.nodes.emplace_back(program_.body.nodes[index]);
      for (aten::NamedArgument& named : node.arguments) resolve_refs(named.argument, survey_);
      known.insert(survey_.nodes[index].results.begin(), survey_.nodes[index].results.end());
    }
    // A size such as (height - 1) / 2 does not give the height back, so pass the model's inputs that do.
    std::set<int> carried;
    const auto carries_new_symbol = [&](const Shape& shape, bool plain_only) {
      const size_t before = carried.size();
      for (const Expr& size : shape) {
        if (plain_only && !is_plain_symbol(size)) continue;
        for_each_atom(size, [&](const Atom& atom) {
          if (atom.kind == Atom::Kind::Symbol) carried.insert(atom.id);
        });
      }
      return carried.size() > before;
    };
    for (const aten::Input& input : piece.inputs) carries_new_symbol(input.shape, true);
    for (const aten::Input& input : program_.inputs) {
      if (carries_new_symbol(input.shape, false)) declare(input.name);
    }

    for (const std::string& value : known) {
      const auto type = program_.body.recorded_types.find(value);
      if (type != program_.body.recorded_types.end()) piece.body.recorded_types.insert(*type);
    }
    for (const int node : run) {
      for (const std::string& value : survey_.nodes[node].results) {
        if (last_use_[value] > run.back()) add_output(step, value);
      }
    }
    return step;
  }

  static bool is_plain_symbol(const Expr& size) {
    if (size.offset() != 0 || size.terms().size() != 1) return false;
    const Expr::Term& term = size.terms()[0];
    return term.coefficient == 1 && term.factors.size() == 1 && term.factors[0]->kind == Atom::Kind::Symbol;
  }

  void add_operand(PartitionStep& step, const std::string& name, std::map<Expr, Expr, ExprLess>& renamed) const {
    aten::Program& piece = step.program;
    const auto found = survey_.values.find(name);
    if (found == survey_.values.end() || !found->second.type) {
      const auto constant = std::ranges::find(program_.inputs, name, &aten::Input::name);
      if (constant != program_.inputs.end()) piece.inputs.push_back(*constant);
      return;
    }
    if (const auto weight = weights_.find(name); weight != weights_.end() && !found->second.may_change) {
      piece.weights.push_back(*weight->second);
      return;
    }
    auto [dtype, shape, order] = *found->second.type;
    // The parts of a sum of sizes that depend on data may be gone, so the sum is a size of its own here.
    for (Expr& size : shape) {
      if (is_plain_symbol(size) || !uses_later_symbol(size, program_.symbols.size())) continue;
      const int id = static_cast<int>(piece.symbols.size());
      const auto [place, is_new] = renamed.try_emplace(size, Expr::symbol(id));
      if (is_new) {
        const int64_t hint = evaluate(size, Graph{.symbols = piece.symbols}.size_hints());
        piece.symbols.push_back({fmt::format("size_{}", id), 0, kUnbounded, std::max<int64_t>(hint, 0)});
      }
      size = place->second;
    }
    if (order && std::ranges::is_sorted(*order)) order.reset();
    piece.inputs.push_back({name, std::nullopt, dtype, std::move(shape), order.value_or(std::vector<int>{})});
    step.inputs.push_back(name);
  }

  // PyTorch's views depend on a tensor's layout, so the engine writes it as eager would.
  void add_output(PartitionStep& step, const std::string& value) const {
    const auto& type = survey_.values.at(value).type;
    std::vector<int> order = type ? type->order.value_or(std::vector<int>{}) : std::vector<int>{};
    std::string result = value;
    if (std::ranges::is_sorted(order)) {
      order.resize(type ? type->shape.size() : 0);
      std::iota(order.begin(), order.end(), 0);
    } else {
      aten::Argument::List axes;
      for (const int axis : order) axes.push_back({int64_t{axis}});
      result += " as stored";
      step.program.body.nodes.push_back({.name = result,
                                         .op = "aten::permute",
                                         .arguments = {{"self", {aten::Ref{value}}}, {"dims", {std::move(axes)}}},
                                         .results = {{aten::Ref{result}}}});
    }
    step.program.outputs.push_back({aten::Output::Kind::Tensor, value, {aten::Ref{result}}});
    step.outputs.push_back({value, std::move(order)});
  }

  const aten::Program& program_;
  Survey survey_;
  int64_t min_block_size_;
  std::map<std::string, const aten::Weight*> weights_;
  std::vector<std::string> results_;
  std::map<std::string, int> last_use_;
  std::set<int> in_pytorch_;
  Partition partition_;
};

bool lowers_whole(const aten::Program& program, const PartitionOptions& options) {
  try {
    const Graph graph = lower(program);
    return options.obstacle == nullptr || options.require_full_compilation || options.obstacle(graph, 0).empty();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Unsupported) throw;
    return false;
  }
}

// PyTorch could run such a node, but a model that was exported without eval() is a mistake.
bool trains(const std::vector<UnsupportedNode>& nodes) {
  try {
    refuse_training();
  } catch (const Error& refusal) {
    return std::ranges::any_of(nodes,
                               [&](const UnsupportedNode& node) { return node.reason.ends_with(refusal.what()); });
  }
}

}  // namespace
}  // namespace lowering

void refuse_torch_executed(const aten::Program& program, const PartitionOptions& options) {
  const std::vector<UnsupportedNode> requested = lowering::Requests(options).nodes_of(program);
  if (!requested.empty()) fail(ErrorKind::Unsupported, "cannot compile the model whole:{}", describe(requested));
}

Partition partition(const aten::Program& program, const PartitionOptions& options) {
  if (options.require_full_compilation) {
    refuse_torch_executed(program, options);
    lower(program);
  }
  lowering::Requests requests(options);
  const bool is_requested = !requests.nodes_of(program).empty();
  Partition result;
  if (options.is_fragment || is_requested || !lowering::lowers_whole(program, options)) {
    const auto requested = [&](const aten::Node& node, bool works) { return requests.reason_for(node, works); };
    const int64_t least = options.require_full_compilation ? 1 : options.min_block_size;
    result = lowering::Cutter(program, lowering::survey(program, requested, options.obstacle), least).run();
  }
  if (!options.is_fragment && lowering::trains(result.left)) lower(program);
  result.unmatched = requests.unmatched();
  return result;
}

std::string summarise(const Partition& partition) {
  if (partition.left.empty()) return "";
  const auto engines = std::ranges::count(partition.steps, PartitionStep::Kind::Engine, &PartitionStep::kind);
  // What caused a cut comes before the small blocks that the cuts left.
  std::vector<UnsupportedNode> left = partition.left;
  std::ranges::stable_partition(left,
                                [](const UnsupportedNode& node) { return !node.reason.starts_with("its block"); });
  if (engines == 0) return fmt::format("PyTorch runs every operator:{}", describe(left));
  return fmt::format("PyTorch runs {} of {} operators, and {} the rest:{}", partition.left_operators,
                     partition.left_operators + partition.compiled_operators,
                     engines == 1 ? "1 engine runs" : fmt::format("{} engines run", engines), describe(left));
}

}  // namespace cupola
