#include "lower/item.hpp"

#include <algorithm>
#include <array>

#include "ir/error.hpp"

namespace cupola::lowering {
namespace {

int category(DType dtype) { return is_float(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

}  // namespace

Item::Item() = default;
Item::Item(Value tensor) : value(tensor) {}
Item::Item(TensorRef tensor) : value(std::move(tensor)) {}
Item::Item(const Alias& tensor) : value(std::make_shared<Alias>(tensor)) {}
Item::Item(Number number) : value(std::move(number)) {}
Item::Item(List items) : value(std::move(items)) {}
Item::Item(const Item&) = default;
Item::Item(Item&&) noexcept = default;
Item& Item::operator=(const Item&) = default;
Item& Item::operator=(Item&&) noexcept = default;
Item::~Item() = default;

Value Item::read() const { return get<Value>() ? *get<Value>() : tensor()->read(); }

const TensorRef& Item::tensor() const {
  if (!get<TensorRef>()) fail(ErrorKind::Unsupported, "it has another kind of argument where a tensor is supported");
  return *get<TensorRef>();
}

const Number& Item::number() const {
  if (!get<Number>()) fail(ErrorKind::Unsupported, "it has another kind of argument where a number is supported");
  return *get<Number>();
}

Value element_of(Builder& builder, const Item& item, DType dtype) {
  if (item.is_tensor()) return cast(item.read(), dtype);
  const Number& number = item.number();
  return number.constant ? builder.fill(dtype, {}, round_to(dtype, *number.constant)) : number.to_value(builder, dtype);
}

Item tuple(std::initializer_list<Value> tensors) { return Item::List(tensors.begin(), tensors.end()); }

std::vector<int> order_of(aten::MemoryFormat format) {
  if (format == aten::MemoryFormat::ChannelsLast) return {0, 2, 3, 1};
  if (format == aten::MemoryFormat::ChannelsLast3d) return {0, 2, 3, 4, 1};
  return {};
}

DType promote(DType a, DType b) {
  if (a > b) std::swap(a, b);
  if (a == DType::U8 && b == DType::I8) return DType::I16;
  return a == DType::F16 && b == DType::BF16 ? DType::F32 : b;
}

DType result_type(const std::vector<const Item*>& operands) {
  std::array<std::optional<DType>, 3> by_rank;
  const auto include = [&](size_t rank, DType dtype) { by_rank[rank] = promote(by_rank[rank].value_or(dtype), dtype); };
  for (const Item* operand : operands) {
    if (const auto* tensor = operand->get<TensorRef>()) {
      include((*tensor)->shape().empty() ? 1 : 0, (*tensor)->dtype());
    } else if (const auto* value = operand->get<Value>()) {
      include(value->rank() == 0 ? 1 : 0, value->dtype());
    } else if (!operand->is_none()) {
      include(2, std::min(operand->number().dtype, DType::F32));
    }
  }
  std::optional<DType> result;
  for (const auto& dtype : by_rank) {
    if (dtype && (!result || category(*dtype) > category(*result))) result = dtype;
  }
  return result.value_or(DType::F32);
}

}  // namespace cupola::lowering
