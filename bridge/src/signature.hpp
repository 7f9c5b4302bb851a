// A method's arguments, matched with the spec's inputs.
#pragma once

#include "term.hpp"

namespace cupola::bridge {

class Signature {
 public:
  using Corner = std::vector<int64_t> Input::*;  // min_shape, opt_shape or max_shape

  // Adds an input to `out` for each tensor. `usual` has the device, and the dtype of an Input that names none.
  // With `converts`, floating-point inputs of other types are converted to that one on entry.
  Signature(const c10::FunctionSchema& schema, const GraphInputs& given, at::TensorOptions usual, bool converts,
            Specialised& out);

  // One for each of the method's arguments, from `self` on.
  const Terms& arguments() const { return arguments_; }
  // Makes the graph take the nested arguments in place of their tensors, and returns its schema.
  c10::FunctionSchema restore_nesting() const;

  // New arguments for the compiled method, with `convert` applied to each tensor.
  jit::Stack example_call(Corner shape, int seed, const std::function<at::Tensor(at::Tensor)>& convert) const;
  size_t leaf_count() const { return leaf_count_; }  // of such a call
  // Completes a call, with `self` before it, for the original method.
  void add_defaults(jit::Stack& stack) const { schema_.checkAndNormalizeInputs(stack); }
  bool differs_from_opt(Corner shape) const;
  c10::ScalarType usual_type() const { return c10::typeMetaToScalarType(usual_.dtype()); }
  // What the original method gets for an input.
  at::Tensor on_entry(const at::Tensor& input) const;

 private:
  TermRef from_flat(const c10::TypePtr& type, const std::string& name, const std::vector<Input>& inputs);
  TermRef from_nested(const c10::TypePtr& type, const std::string& name, const c10::IValue& given);
  TermRef add_tensor(const c10::TypePtr& type, const std::string& name, const Input& input);
  TermRef add_constant(const c10::TypePtr& declared, const std::string& name, const c10::IValue& given);
  void add_profiles() const;
  at::Tensor example_tensor(size_t index, const std::vector<int64_t>& shape, int seed) const;

  c10::FunctionSchema schema_;
  at::TensorOptions usual_;
  bool converts_;
  Specialised& out_;
  Terms arguments_;
  size_t given_count_ = 0;  // of arguments; the rest keep their defaults
  size_t leaf_count_ = 0;
  std::vector<Input> inputs_;  // one for each tensor
};

}  // namespace cupola::bridge
