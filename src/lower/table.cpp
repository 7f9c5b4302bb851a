#include "lower/table.hpp"

#include <algorithm>
#include <map>

#include "lower/lower.hpp"

namespace cupola {
namespace lowering {
namespace {

struct Family {
  Name name;
  Operators (*operators)();
  bool keeps_layout = false;
};

constexpr Family kFamilies[] = {
    {"Arithmetic", arithmetic_operators, true},
    {"Comparison and logic", logic_operators, true},
    {"Activations", activation_operators, true},
    {"Creation and conversion", creation_operators, true},
    {"Views", view_operators},
    {"Joining, padding and repeating", rearranging_operators},
    {"Indexing", indexing_operators},
    {"Sizes that depend on data", counting_operators},
    {"Detection", detection_operators},
    {"Reductions and scans", reduction_operators},
    {"Sorting and searching", sorting_operators},
    {"Matrix products", matrix_operators},
    {"Mixtures of experts", grouped_operators},
    {"Attention", attention_operators},
    {"Convolution", convolution_operators, true},
    {"Normalisation", normalisation_operators},
    {"Pooling", pooling_operators, true},
    {"Resampling", resampling_operators},
    {"Recurrent layers and cells", recurrent_operators},
    {"Distances and losses", loss_operators},
    {"Quantisation", quantisation_operators, true},
    {"Random numbers", random_operators},
    {"Sizes and assertions", size_operators},
};

struct Refusal {
  Name names, reason;
};

constexpr Refusal kRefusals[] = {
    {"_unique _unique2 unique_dim unique_consecutive bincount",
     "the size of its result depends on the contents of a tensor"},
    {"higher_order::while_loop higher_order::map_impl higher_order::scan",
     "of PyTorch's control flow operators only cond is supported"},
    {"mkldnn_rnn_layer _cudnn_rnn", "it is a decomposed recurrent layer; compile the model before it is decomposed"},
};

constexpr Name kAten = "aten::";

const std::map<Name, Match>& matches_by_name() {
  static const auto matches = [] {
    std::map<Name, Match> all;
    for (const Family& family : kFamilies) {
      for (const Operator& op : family.operators()) {
        for (const Name name : split(op.names, ' ')) {
          const bool is_new = all.emplace(name, Match{&op, name, false, false, family.keeps_layout}).second;
          if (!is_new) fail(ErrorKind::Internal, "operator {} is in two tables", name);
        }
      }
    }
    return all;
  }();
  return matches;
}

// add_ is the in-place form of add, and __iand__ that of __and__.
std::string functional_name(Name name) {
  if (name.starts_with("__i")) return "__" + std::string(name.substr(3));
  return std::string(name.substr(0, name.size() - (name.ends_with('_') ? 1 : 0)));
}

}  // namespace

Match find_operator(const std::string& qualified_name) {
  const Name name = Name(qualified_name).substr(qualified_name.starts_with(kAten) ? kAten.size() : 0);
  const auto& matches = matches_by_name();
  if (const auto found = matches.find(name); found != matches.end()) return found->second;
  if (const auto found = matches.find(functional_name(name)); found != matches.end()) {
    return {found->second.op, found->second.name, true, false, found->second.keeps_layout};
  }
  if (const auto found = matches.find(name.substr(0, name.rfind('_')));
      found != matches.end() && name.ends_with("_copy")) {
    return {found->second.op, found->second.name, false, true, false};
  }
  for (const Refusal& refusal : kRefusals) {
    if (std::ranges::count(split(refusal.names, ' '), name) > 0) fail(ErrorKind::Unsupported, "{}", refusal.reason);
  }
  fail(ErrorKind::Unsupported, "Cupola has no lowering for this operator");
}

}  // namespace lowering

std::vector<OperatorFamily> supported_operators() {
  std::vector<OperatorFamily> families;
  for (const lowering::Family& family : lowering::kFamilies) {
    std::vector<std::string> names;
    for (const lowering::Operator& op : family.operators()) {
      for (const lowering::Name name : lowering::split(op.names, ' ')) {
        names.push_back(fmt::format("{}{}", name.find("::") == name.npos ? lowering::kAten : "", name));
      }
    }
    std::sort(names.begin(), names.end());
    families.push_back({std::string(family.name), std::move(names)});
  }
  return families;
}

}  // namespace cupola
