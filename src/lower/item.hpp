// What flows along the edges of an ATen graph while it is lowered, and PyTorch's rules for mixing types.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "import/aten_graph.hpp"
#include "lower/alias.hpp"
#include "lower/number.hpp"

namespace cupola::lowering {

// Names that refer to one Python object share one Alias, so that t_() and resize_() show through all of them.
using TensorRef = std::shared_ptr<Alias>;

struct Item {
  using List = std::vector<Item>;
  // A bare Value is a new tensor that an operator returns. It gets a storage once it is named.
  std::variant<std::monostate, TensorRef, Value, Number, std::string, DType, aten::MemoryFormat, List,
               aten::Argument::Subgraph>
      value;

  // NOLINTBEGIN(google-explicit-constructor)
  Item();
  Item(Value tensor);
  Item(TensorRef tensor);
  Item(const Alias& tensor);
  Item(Number number);
  Item(List items);
  // NOLINTEND(google-explicit-constructor)
  Item(const Item&);
  Item(Item&&) noexcept;
  Item& operator=(const Item&);
  Item& operator=(Item&&) noexcept;
  ~Item();

  template <class T>
  const T* get() const {
    return std::get_if<T>(&value);
  }
  bool is_none() const { return value.index() == 0; }
  bool is_tensor() const { return get<TensorRef>() || get<Value>(); }
  Value read() const;  // a tensor's present contents
  const TensorRef& tensor() const;
  const Number& number() const;
};

// A tensor or a number in this type, rounded as storing it in a tensor would.
Value element_of(Builder& builder, const Item& item, DType dtype);

Item tuple(std::initializer_list<Value> tensors);

// The order of the axes in memory, outermost first; empty for row-major.
std::vector<int> order_of(aten::MemoryFormat format);

DType promote(DType a, DType b);
// Within a category (bool, integer, float), tensors with axes outrank 0-d ones, which outrank numbers.
DType result_type(const std::vector<const Item*>& operands);

}  // namespace cupola::lowering
