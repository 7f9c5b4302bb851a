// One call of an operator, as its lowering sees it, and the tables that operators sit in.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ir/error.hpp"
#include "lower/item.hpp"
#include "lower/sizes.hpp"
#include "lower/values.hpp"

namespace cupola::lowering {

using Name = std::string_view;

// Arguments go by the first of the names that their operator's table gives them. One that was left out is None.
// A getter with no default throws where its argument is None or of another kind.
class Call {
 public:
  struct Argument {
    Name name;
    Item item;
  };

  Call(Builder& builder, Name op, bool in_place, std::vector<Argument> arguments,
       std::function<Value()> next_random_key);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  Builder& builder() const { return builder_; }
  Name op() const { return op_; }  // "add" for aten::add_
  bool in_place() const { return in_place_; }
  // A 0-d I64 tensor that differs for every use, and on every call of the engine.
  Value random_key() const { return next_random_key_(); }

  std::span<Argument> arguments() { return arguments_; }
  const Item& operator[](Name name) const;
  bool has(Name name) const { return !(*this)[name].is_none(); }
  std::span<const Item> list(Name name) const;  // anything else is a list of one, and None of none

  const TensorRef& alias(Name name = "self") const;
  Value self() const { return tensor("self"); }
  Value tensor(Name name) const { return (*this)[name].read(); }
  Value optional_tensor(Name name) const { return has(name) ? tensor(name) : Value{}; }
  std::vector<Value> tensors(Name name) const;  // an empty Value for each None

  Expr size(Name name, const std::optional<Expr>& otherwise = {}) const;
  Shape sizes(Name name) const;
  Shape shape(Name name) const;  // sizes that are not negative
  int64_t integer(Name name, std::optional<int64_t> otherwise = {}) const;
  std::vector<int64_t> integers(Name name) const;
  // One for each of `count` axes. A single value serves for all.
  std::vector<int64_t> integers(Name name, int count, int64_t otherwise) const;
  double real(Name name, std::optional<double> otherwise = {}) const;
  bool flag(Name name, bool otherwise = false) const { return integer(name, otherwise ? 1 : 0) != 0; }
  std::string text(Name name, Name otherwise) const;
  DType dtype(DType otherwise, Name name = "dtype") const;
  int axis(int rank, std::optional<int64_t> otherwise = {}, Name name = "dim") const;
  std::vector<int> axes(int rank, Name name = "dim") const;  // in the order given; none for a 0-d tensor
  // Whether the argument is this constant. One that was left out counts too.
  bool is_default(Name name, double value) const;

  DType promoted_type(std::initializer_list<Name> names) const;
  // A tensor or a number, in this type. `operand` keeps the precision of a number, as arithmetic does. `element`
  // rounds it, as storing it in a tensor does.
  Value operand(Name name, DType dtype) const;
  Value element(Name name, DType dtype) const;

 private:
  const Item& present(Name name) const;

  Builder& builder_;
  Name op_;
  bool in_place_;
  std::vector<Argument> arguments_;
  std::function<Value()> next_random_key_;
};

// What surrounds a lowering that maps one value to another.
enum class Form : uint8_t {
  Float,  // gets `self` widened; the result is rounded to self's float type
  View,   // gets a stand-in for `self`; the result is a view that aliases it
};

// `names` lists synonyms, with spaces between them. `parameters` lists those of all overloads, in their positional
// order, with | between the names that one has in different overloads. A call with any other argument is refused.
// In-place and out= forms follow from the functional one.
struct Operator {
  constexpr Operator(Name names, Name parameters, Item (*lower)(Call&))
      : names(names), parameters(parameters), to_item(lower) {}
  constexpr Operator(Name names, Name parameters, Value (*lower)(Call&))
      : names(names), parameters(parameters), to_value(lower) {}
  constexpr Operator(Name names, Name parameters, Form form, Value (*lower)(Call&, Value))
      : names(names), parameters(parameters), form(form), on_value(lower) {}

  Item lower(Call& call) const;

  Name names, parameters;
  Item (*to_item)(Call&) = nullptr;
  Value (*to_value)(Call&) = nullptr;
  Form form = Form::Float;
  Value (*on_value)(Call&, Value) = nullptr;
};

using Operators = std::span<const Operator>;

std::vector<Name> split(Name text, char separator);
[[noreturn]] void refuse_training();

}  // namespace cupola::lowering
