// A method's arguments, matched with the spec's inputs.
#pragma once

#include "term.hpp"

namespace cupola::bridge {

class Signature {
 public:
  // Adds an input to `out` for each tensor. `usual` has the device, and the dtype of an Input that names none.
  Signature(const c10::FunctionSchema& schema, const GraphInputs& given, at::TensorOptions usual, Specialised& out);

  // One for each of the method's arguments, from `self` on.
  const Terms& arguments() const { return arguments_; }
  // Makes the graph take the nested arguments in place of their tensors, and returns its schema.
  c10::FunctionSchema restore_nesting() const;

 private:
  TermRef from_flat(const c10::TypePtr& type, const std::string& name, const std::vector<Input>& inputs);
  TermRef from_nested(const c10::TypePtr& type, const std::string& name, const c10::IValue& given);
  TermRef add_tensor(const c10::TypePtr& type, const std::string& name, const Input& input);

  c10::FunctionSchema schema_;
  at::TensorOptions usual_;
  Specialised& out_;
  Terms arguments_;
  size_t given_count_ = 0;  // of arguments; the rest keep their defaults
  size_t tensor_count_ = 0;
};

}  // namespace cupola::bridge
