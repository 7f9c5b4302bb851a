#include "api/extension_call.hpp"

#include <atomic>
#include <utility>

#include "api/support.hpp"

namespace cupola::api {
namespace {

using lowering::Item;
using lowering::Number;

constexpr int kDeepestList = 16;

std::atomic<uint64_t> compilations;
// No two calls share a handle, so a value that was kept from an earlier one is caught.
std::atomic<uint64_t> handles;

// Tracing at a size of 0 or 1 would record conditions that hold for that size alone.
int64_t typical_value(const Expr& size, const Graph& graph) {
  std::vector<int64_t> sizes;
  for (const Symbol& symbol : graph.symbols) sizes.push_back(std::max(symbol.hint, std::min<int64_t>(2, symbol.max)));
  return evaluate(size, sizes);
}

ErrorKind kind_of(cupola_status status) {
  switch (status) {
    case CUPOLA_UNSUPPORTED: return ErrorKind::Unsupported;
    case CUPOLA_BAD_FILE: return ErrorKind::BadFile;
    case CUPOLA_UNAVAILABLE: return ErrorKind::Unavailable;
    case CUPOLA_OUT_OF_MEMORY: return ErrorKind::OutOfMemory;
    case CUPOLA_INDEX_OUT_OF_RANGE: return ErrorKind::IndexOutOfRange;
    case CUPOLA_DEVICE_ERROR: return ErrorKind::Device;
    default: return ErrorKind::InvalidArgument;
  }
}

}  // namespace

void begin_compilation() { ++compilations; }

ExtensionCall::ExtensionCall(const Extension& extension, const lowering::Conversion& conversion,
                             lowering::ExtensionArguments given)
    : ExtensionCall() {
  conversion_ = &conversion;
  device = {conversion.on_gpu() ? CUPOLA_DEVICE_CUDA : CUPOLA_DEVICE_CPU, 0};
  compilation = compilations;
  std::vector<cupola_value> values;
  for (const std::optional<Item>& item : given) values.push_back(item ? to_c(*item) : cupola_value{});
  set_arguments(extension, std::move(values));
}

ExtensionCall::ExtensionCall(const PluginLaunch& launch) : ExtensionCall() {
  device = launch.gpu < 0 ? kHost : Device{CUPOLA_DEVICE_CUDA, launch.gpu};
  workspace = launch.workspace;
  workspace_size = launch.workspace_bytes;
  stream = launch.stream;
  std::span<const PluginTensor> tensors = launch.tensors;
  std::vector<cupola_value> values;
  for (const PluginArgument& argument : launch.call.arguments) values.push_back(to_c(argument, launch.sizes, tensors));
  set_arguments(*launch.call.plugin, std::exchange(values, {}));
  for (const PluginTensor& tensor : tensors) values.push_back(to_c(tensor));
  result_count = values.size();
  results = lists_.emplace_back(std::move(values)).data();
}

void ExtensionCall::set_arguments(const Extension& extension, std::vector<cupola_value> values) {
  for (size_t i = 0; i < values.size(); ++i) values[i].name = extension.parameters[i].c_str();
  argument_count = values.size();
  arguments = lists_.emplace_back(std::move(values)).data();
}

void ExtensionCall::invoke(cupola_callback callback, void* user, std::string_view role, std::string_view name) {
  cupola_status status = CUPOLA_INVALID_ARGUMENT;
  try {
    status = callback(user, this);
  } catch (const std::exception& error) {
    failure = error.what();
  }
  if (status == CUPOLA_OK) return;
  if (inner_failure) std::rethrow_exception(inner_failure);
  if (failure.empty()) failure = fmt::format("it returned the status {} and no message", static_cast<int>(status));
  if (status == CUPOLA_UNSUPPORTED && conversion_ != nullptr)
    fail(ErrorKind::Unsupported, "its extension declines: {}", failure);
  throw ExtensionError(kind_of(status), fmt::format("the {} {} failed: {}", role, name, failure));
}

const lowering::Conversion& ExtensionCall::conversion() const {
  if (conversion_ == nullptr) fail(ErrorKind::InvalidArgument, "operators can be applied only while converting");
  return *conversion_;
}

cupola_value ExtensionCall::holding(cupola_value parent, std::vector<cupola_value> items) {
  parent.count = items.size();
  parent.items = lists_.emplace_back(std::move(items)).data();
  return parent;
}

cupola_value ExtensionCall::with_handle(cupola_value value, const Item& item) {
  value.handle = ++handles;
  items_.emplace(value.handle, item);
  return value;
}

cupola_value ExtensionCall::to_c(const Item& item) {
  std::vector<cupola_value> items;
  if (item.is_none()) return {CUPOLA_VALUE_NONE};
  if (const auto* dtype = item.get<DType>()) return {CUPOLA_VALUE_DTYPE, external_dtype(*dtype)};
  if (const auto* text = item.get<std::string>()) {
    return {.kind = CUPOLA_VALUE_TEXT, .text = texts_.emplace_back(*text).c_str()};
  }
  if (const auto* list = item.get<Item::List>()) {
    for (const Item& each : *list) items.push_back(to_c(each));
    return holding({CUPOLA_VALUE_LIST}, std::move(items));
  }
  if (item.is_tensor()) {
    for (const Expr& size : item.tensor()->shape()) items.push_back(to_c(Number::of(size)));
    return with_handle(holding({CUPOLA_VALUE_TENSOR, external_dtype(item.tensor()->dtype())}, std::move(items)), item);
  }
  const auto* number = item.get<Number>();
  if (number != nullptr && number->constant) {
    if (number->dtype == DType::F64) return {.kind = CUPOLA_VALUE_FLOAT, .real = as_double(*number->constant)};
    return {.kind = number->dtype == DType::Bool ? CUPOLA_VALUE_BOOL : CUPOLA_VALUE_INT,
            .integer = as_int(*number->constant)};
  }
  if (number == nullptr || number->dtype != DType::I64 || !number->exact)
    return with_handle({CUPOLA_VALUE_OPAQUE}, item);
  const Expr size = number->to_size();
  return with_handle({.kind = CUPOLA_VALUE_SIZE,
                      .integer = typical_value(size, conversion().builder().graph()),
                      .min = size.range().min,
                      .max = size.range().max},
                     item);
}

Item ExtensionCall::from_c(const cupola_value& value, int depth) const {
  Item item;
  switch (value.kind) {
    case CUPOLA_VALUE_DEFAULT:
    case CUPOLA_VALUE_NONE: break;
    case CUPOLA_VALUE_BOOL: return Number::of(Expr(value.integer != 0 ? 1 : 0), DType::Bool);
    case CUPOLA_VALUE_INT: return Number::of(Expr(value.integer));
    case CUPOLA_VALUE_FLOAT: return Number::of(value.real);
    case CUPOLA_VALUE_TEXT: item.value = std::string(required(value.text, "text")); break;
    case CUPOLA_VALUE_DTYPE: item.value = require_dtype(value.dtype); break;
    case CUPOLA_VALUE_LIST: {
      if (depth == kDeepestList) fail(ErrorKind::InvalidArgument, "lists are nested too deeply");
      auto& list = item.value.emplace<Item::List>();
      for (const cupola_value& each : required(value.items, value.count, "items"))
        list.push_back(from_c(each, depth + 1));
      break;
    }
    default:
      if (!items_.contains(value.handle)) fail(ErrorKind::InvalidArgument, "a value does not come from this call");
      return items_.at(value.handle);
  }
  return item;
}

cupola_value ExtensionCall::to_c(const PluginTensor& tensor) {
  std::vector<cupola_value> sizes;
  for (const int64_t size : tensor.shape) sizes.push_back({.kind = CUPOLA_VALUE_INT, .integer = size});
  return holding({.kind = CUPOLA_VALUE_TENSOR, .dtype = external_dtype(tensor.dtype), .data = tensor.data},
                 std::move(sizes));
}

cupola_value ExtensionCall::to_c(const PluginArgument& argument, Sizes sizes, std::span<const PluginTensor>& tensors) {
  using Kind = PluginArgument::Kind;
  switch (argument.kind) {
    case Kind::Absent: return {CUPOLA_VALUE_DEFAULT};
    case Kind::None: return {CUPOLA_VALUE_NONE};
    case Kind::Tensor: return to_c(std::exchange(tensors, tensors.subspan(1)).front());
    case Kind::Bool: return {.kind = CUPOLA_VALUE_BOOL, .integer = evaluate(argument.integer, sizes)};
    case Kind::Integer: return {.kind = CUPOLA_VALUE_INT, .integer = evaluate(argument.integer, sizes)};
    case Kind::Float: return {.kind = CUPOLA_VALUE_FLOAT, .real = argument.real};
    case Kind::Text: return {.kind = CUPOLA_VALUE_TEXT, .text = argument.text.c_str()};
    case Kind::Type: return {CUPOLA_VALUE_DTYPE, external_dtype(argument.dtype)};
    case Kind::List: break;
  }
  std::vector<cupola_value> items;
  for (const PluginArgument& each : argument.items) items.push_back(to_c(each, sizes, tensors));
  return holding({CUPOLA_VALUE_LIST}, std::move(items));
}

}  // namespace cupola::api
