#include "runtime/weights.hpp"

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "ir/error.hpp"
#include "runtime/overlaps.hpp"

namespace cupola {
namespace {

using Use = NamedWeight::Use;
using Identity = std::tuple<uintptr_t, DType, std::vector<int64_t>>;

Identity identity_of(const Tensor& tensor) {
  return {reinterpret_cast<uintptr_t>(tensor.data.get()), tensor.dtype, tensor.shape};
}

std::set<Identity> tensors_in(Graph& graph) {
  std::set<Identity> found;
  for_each_tensor(graph, [&](const Tensor& tensor, const std::string& /*name*/) { found.insert(identity_of(tensor)); });
  return found;
}

std::string type_text(const Tensor& tensor) {
  return fmt::format("{} {}", name_of(tensor.dtype), shape_text(tensor.shape));
}

[[noreturn]] void refuse_unknown(std::span<const Blueprint> methods, const std::string& name) {
  // Wrappers such as DataParallel and torch.compile put a prefix on every name.
  for (const Blueprint& method : methods) {
    for (const auto& [known, weight] : method.weights) {
      if (name.ends_with("." + known) || known.ends_with("." + name)) {
        fail(ErrorKind::InvalidArgument, "the model has no weight named '{}'; did you mean '{}'?", name, known);
      }
    }
  }
  fail(ErrorKind::InvalidArgument, "the model has no weight named '{}'", name);
}

// The tensors that have this name in any method. None where the model has the weight, but never reads it.
std::vector<const Tensor*> tensors_named(std::span<const Blueprint> methods, const std::string& name) {
  std::vector<const Tensor*> found;
  bool is_known = false;
  for (const Blueprint& method : methods) {
    const auto entry = method.weights.find(name);
    if (entry == method.weights.end()) continue;
    is_known = true;
    if (entry->second.use == Use::Consumed) {
      fail(ErrorKind::Unsupported, "the engine keeps only what was derived from '{}': compile the model again", name);
    }
    if (entry->second.use == Use::Held) found.push_back(&entry->second.tensor);
  }
  if (!is_known) refuse_unknown(methods, name);
  return found;
}

struct Replacement {
  std::string name;
  Tensor tensor;
};

std::map<Identity, Replacement> match(std::span<const Blueprint> methods, const NamedTensors& tensors) {
  std::map<Identity, Replacement> replacements;
  std::set<const std::byte*> taken;
  for (const auto& [name, tensor] : tensors) {
    for (const Tensor* old : tensors_named(methods, name)) {
      if (old->dtype != tensor.dtype || old->shape != tensor.shape) {
        fail(ErrorKind::InvalidArgument, "weight '{}': expected {}, got {}", name, type_text(*old), type_text(tensor));
      }
      const auto [entry, is_new] = replacements.try_emplace(identity_of(*old), Replacement{name, tensor});
      // One tensor that is given for two weights must not tie them.
      if (is_new && !taken.insert(tensor.data.get()).second) entry->second.tensor = copy_of(tensor);
      if (!is_new && !have_equal_values(entry->second.tensor, tensor)) {
        fail(ErrorKind::InvalidArgument, "'{}' and '{}' are one tied weight in the engine, but their new values differ",
             entry->second.name, name);
      }
    }
  }
  return replacements;
}

// In PyTorch, loading one view of a storage changes the others.
void refuse_stale_views(const Blueprint& method, const NamedTensors& tensors,
                        const std::map<Identity, Replacement>& replacements) {
  const auto is_stale = [&](const std::string& name) {
    const auto entry = method.weights.find(name);
    return entry != method.weights.end() && entry->second.use != Use::Unused &&
           !replacements.contains(identity_of(entry->second.tensor));
  };
  for (const auto& [key, weight] : method.weights) {
    const std::vector<std::string> names = overlapping_names(key);
    const auto given = std::ranges::find_if(names, [&](const std::string& name) { return tensors.contains(name); });
    const auto stale = std::ranges::find_if(names, is_stale);
    if (given == names.end() || stale == names.end()) continue;
    fail(ErrorKind::InvalidArgument, "'{}' and '{}' are different views of one storage: give new values for both",
         *given, *stale);
  }
}

}  // namespace

bool is_same_tensor(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && a.shape == b.shape;
}

bool have_equal_values(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && a.shape == b.shape &&
         (a.data == b.data || a.bytes() == 0 || std::memcmp(a.data.get(), b.data.get(), a.bytes()) == 0);
}

Tensor copy_of(const Tensor& tensor) {
  Tensor copy = Tensor::allocate(tensor.dtype, tensor.shape);
  std::copy_n(tensor.data.get(), copy.bytes(), copy.data.get());
  return copy;
}

void for_each_tensor(Graph& graph, const std::function<void(Tensor&, const std::string&)>& visit) {
  for (Node& node : graph.nodes) {
    if (auto* constant = std::get_if<ConstantAttr>(&node.attr)) visit(constant->tensor, constant->name);
  }
  for (GraphInput& input : graph.inputs) {
    if (input.initial_state) visit(*input.initial_state, input.name);
  }
  for (Graph& alternative : graph.alternatives) for_each_tensor(alternative, visit);
}

std::map<std::string, NamedWeight> find_weights(Graph& graph, const NamedTensors& tensors) {
  const std::set<Identity> held = tensors_in(graph);
  std::map<std::string, NamedWeight> weights;
  for (const auto& [name, tensor] : tensors) {
    weights[name] = held.contains(identity_of(tensor)) ? NamedWeight{Use::Held, tensor} : NamedWeight{};
  }
  return weights;
}

void note_consumed_weights(Blueprint& blueprint) {
  const std::set<Identity> held = tensors_in(blueprint.graph);
  for (auto& [name, weight] : blueprint.weights) {
    if (weight.use == Use::Held && !held.contains(identity_of(weight.tensor))) weight = {Use::Consumed};
  }
}

std::map<std::string, NamedWeight> named_constants(Graph& graph) {
  std::map<std::string, NamedWeight> weights;
  for_each_tensor(graph, [&](const Tensor& tensor, const std::string& name) {
    if (!name.empty()) weights[name] = {Use::Held, tensor};
  });
  return weights;
}

void replace_weights(std::span<Blueprint> methods, const NamedTensors& tensors) {
  const std::map<Identity, Replacement> replacements = match(methods, tensors);
  for (const Blueprint& method : methods) refuse_stale_views(method, tensors, replacements);
  const auto replace = [&](Tensor& tensor) {
    if (const auto found = replacements.find(identity_of(tensor)); found != replacements.end()) {
      tensor = found->second.tensor;
    }
  };
  for (Blueprint& method : methods) {
    for_each_tensor(method.graph, [&](Tensor& tensor, const std::string& /*name*/) { replace(tensor); });
    for (auto& [name, weight] : method.weights) replace(weight.tensor);
  }
}

}  // namespace cupola
