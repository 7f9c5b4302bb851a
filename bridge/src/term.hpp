// What is known of a TorchScript value at compile time, and the graph that computes the rest.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "engine.hpp"

namespace cupola::bridge {

// What a number, or the size of an axis, may change with. Each includes those before it.
enum class Varies : uint8_t { Never, WithSizes, WithData };

struct Term;
using TermRef = std::shared_ptr<Term>;  // names for one list share one Term
using Terms = std::vector<TermRef>;

// A constant has an example alone, a container has items, and a variable has a value in the specialised graph.
struct Term {
  c10::TypePtr type;
  std::optional<c10::IValue> example;  // a tensor has one only where its rank and dtype are certain
  std::optional<Terms> items;          // a dict's keys and values alternate
  jit::Value* value = nullptr;
  Varies varies = Varies::Never;  // of a number
  std::vector<Varies> axes;       // of a tensor
  TermRef number;                 // what a tensor without axes holds; traced graphs compute sizes in those
  bool is_argument = false;       // a list that the caller owns

  bool is_constant() const { return !value && !items; }
  bool is_tensor() const { return example && example->isTensor() && example->toTensor().defined(); }
  const at::Tensor& tensor() const { return example->toTensor(); }
};

TermRef constant(const c10::IValue& value);
TermRef container(const c10::TypePtr& type, Terms items);
// Its value on the example inputs, if all its parts have one.
std::optional<c10::IValue> example_of(const Term& term);
// Never only for a constant. Otherwise, what the sizes and numbers in it may change with.
Varies variation_of(const Term& term);
bool is_all_constant(const Term& term);

// A tensor in the specialised graph, as it was on the example inputs.
struct TensorFacts {
  c10::ScalarType dtype;
  bool on_gpu;
  std::vector<int64_t> sizes, strides;
  int64_t offset;
  std::vector<Varies> axes;
  std::vector<int64_t> min, max;  // of an input of the module
};

TensorFacts facts_of(const at::Tensor& tensor, std::vector<Varies> axes);

// A method with all that is known at compile time folded away. It takes the module and the flattened tensors.
// Containers are built anew for each use, except the `shared` ones, which something may change.
struct Specialised {
  std::shared_ptr<jit::Graph> graph = std::make_shared<jit::Graph>();
  std::unordered_map<size_t, TensorFacts> tensors;  // these two go by Value::unique
  std::unordered_set<size_t> shared;
  std::vector<std::vector<std::vector<int64_t>>> profiles;  // shapes of the inputs to tune for, beside the examples'

  TermRef variable(jit::Value* value, std::optional<c10::IValue> example, Varies varies);
  TermRef variable(jit::Value* value, const at::Tensor& example, std::vector<Varies> axes);
  jit::Value* value_of(const Term& term);
  // Turns the lists and dicts in `term` into variables.
  void share(Term& term);

  const TensorFacts* facts(const jit::Value* value) const;
  // Whether the node only spells out an argument: a constant, or a container that is not shared.
  bool is_literal(const jit::Node* node) const;
};

// Inserts a branch that raises `message` unless `holds`.
jit::Node* insert_check(jit::Graph& graph, jit::Value* holds, const std::string& message);

// Visits what the node reads, with what its blocks read from outside it.
void for_each_read(jit::Node* node, const std::function<void(jit::Value*)>& visit);

}  // namespace cupola::bridge
