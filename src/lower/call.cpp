#include "lower/call.hpp"

#include <algorithm>

namespace cupola::lowering {

Call::Call(Builder& builder, Name op, bool in_place, std::vector<Argument> arguments,
           std::function<Value()> next_random_key)
    : builder_(builder),
      op_(op),
      in_place_(in_place),
      arguments_(std::move(arguments)),
      next_random_key_(std::move(next_random_key)) {}

Call::~Call() = default;

const Item& Call::operator[](Name name) const {
  static const Item none;
  const auto found = std::find_if(arguments_.begin(), arguments_.end(),
                                  [&](const Argument& argument) { return argument.name == name; });
  return found == arguments_.end() ? none : found->item;
}

const Item& Call::present(Name name) const {
  if (!has(name)) fail(ErrorKind::Unsupported, "it is supported only with the argument '{}'", name);
  return (*this)[name];
}

std::span<const Item> Call::list(Name name) const {
  const Item& item = (*this)[name];
  if (const auto* items = item.get<Item::List>()) return *items;
  return {&item, item.is_none() ? 0U : 1U};
}

const TensorRef& Call::alias(Name name) const { return present(name).tensor(); }

std::vector<Value> Call::tensors(Name name) const {
  std::vector<Value> values;
  for (const Item& item : list(name)) values.push_back(item.is_none() ? Value{} : item.read());
  return values;
}

Expr Call::size(Name name, const std::optional<Expr>& otherwise) const {
  return otherwise && !has(name) ? *otherwise : present(name).number().to_size();
}

Shape Call::sizes(Name name) const {
  Shape sizes;
  for (const Item& item : list(name)) sizes.push_back(item.number().to_size());
  return sizes;
}

Shape Call::shape(Name name) const {
  Shape shape = sizes(name);
  for (const Expr& size : shape) require_at_most(builder_, 0, size);
  return shape;
}

int64_t Call::integer(Name name, std::optional<int64_t> otherwise) const {
  return otherwise && !has(name) ? *otherwise : size(name).constant();
}

std::vector<int64_t> Call::integers(Name name) const {
  std::vector<int64_t> values;
  for (const Expr& size : sizes(name)) values.push_back(size.constant());
  return values;
}

std::vector<int64_t> Call::integers(Name name, int count, int64_t otherwise) const {
  std::vector<int64_t> values = integers(name);
  if (values.size() <= 1) values.assign(static_cast<size_t>(count), values.empty() ? otherwise : int64_t{values[0]});
  if (std::ssize(values) != count) fail(ErrorKind::InvalidArgument, "'{}' needs 1 or {} values", name, count);
  return values;
}

double Call::real(Name name, std::optional<double> otherwise) const {
  if (otherwise && !has(name)) return *otherwise;
  const auto& constant = present(name).number().constant;
  if (!constant) fail(ErrorKind::Unsupported, "its argument '{}' must be a constant", name);
  return as_double(*constant);
}

std::string Call::text(Name name, Name otherwise) const {
  if (!has(name)) return std::string(otherwise);
  const auto* text = (*this)[name].get<std::string>();
  if (!text) fail(ErrorKind::InvalidArgument, "its argument '{}' is not a string", name);
  return *text;
}

DType Call::dtype(DType otherwise, Name name) const {
  if (!has(name)) return otherwise;
  const auto* dtype = (*this)[name].get<DType>();
  if (!dtype) fail(ErrorKind::InvalidArgument, "its argument '{}' is not a dtype", name);
  return *dtype;
}

int Call::axis(int rank, std::optional<int64_t> otherwise, Name name) const {
  return wrap_axis(integer(name, otherwise), rank);
}

std::vector<int> Call::axes(int rank, Name name) const {
  std::vector<int> axes;
  for (const int64_t given : integers(name)) {
    const int axis = wrap_axis(given, rank);
    if (std::count(axes.begin(), axes.end(), axis) > 0) fail(ErrorKind::InvalidArgument, "axis {} is repeated", axis);
    if (rank > 0) axes.push_back(axis);
  }
  return axes;
}

bool Call::is_default(Name name, double value) const {
  const auto* number = (*this)[name].get<Number>();
  return !has(name) || (number && number->constant && as_double(*number->constant) == value);
}

DType Call::promoted_type(std::initializer_list<Name> names) const {
  std::vector<const Item*> operands;
  for (const Name name : names) {
    for (const Item& item : list(name)) operands.push_back(&item);
  }
  return result_type(operands);
}

Value Call::operand(Name name, DType dtype) const {
  const Item& item = present(name);
  return item.is_tensor() ? cast(item.read(), dtype) : item.number().to_value(builder_, dtype);
}

Value Call::element(Name name, DType dtype) const { return element_of(builder_, present(name), dtype); }

Item Operator::lower(Call& call) const {
  if (to_item) return to_item(call);
  if (to_value) return to_value(call);
  if (form == Form::View) return call.alias()->viewed(on_value(call, call.alias()->stand_in()));
  const Value x = call.self();
  return cast(on_value(call, widen(x)), float_type(x.dtype()));
}

std::vector<Name> split(Name text, char separator) {
  std::vector<Name> parts;
  while (!text.empty()) {
    parts.push_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(parts.back().size() + 1, text.size()));
  }
  return parts;
}

void refuse_training() {
  fail(ErrorKind::Unsupported, "the model is in training mode, which changes its result; call .eval() on it first");
}

}  // namespace cupola::lowering
