// Converters and plugins for C++17 and later: values, lambdas and exceptions over extend.h, which has the rules.
#pragma once

#include <cupola/extend.h>

#include <cupola/cupola.hpp>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace cupola {
inline namespace v1 {

// A tensor, a size, a constant or a list. It is valid until its callback returns.
class Value {
 public:
  Value() { raw_.kind = CUPOLA_VALUE_NONE; }
  Value(cupola_call* call, const cupola_value& raw) : call_(call), raw_(raw) {}
  // NOLINTBEGIN(google-explicit-constructor)
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  Value(T number) {
    if constexpr (std::is_floating_point_v<T>) {
      raw_.kind = CUPOLA_VALUE_FLOAT;
      raw_.real = static_cast<double>(number);
    } else {
      raw_.kind = std::is_same_v<T, bool> ? CUPOLA_VALUE_BOOL : CUPOLA_VALUE_INT;
      raw_.integer = static_cast<int64_t>(number);
    }
  }
  Value(const char* text) : Value(std::string(text)) {}
  Value(std::string text) {
    const auto held = std::make_shared<const std::string>(std::move(text));
    raw_.kind = CUPOLA_VALUE_TEXT;
    raw_.text = held->c_str();
    storage_ = held;
  }
  Value(cupola_dtype dtype) {
    raw_.kind = CUPOLA_VALUE_DTYPE;
    raw_.dtype = dtype;
  }
  // NOLINTEND(google-explicit-constructor)

  static Value list(std::vector<Value> values) {
    const auto held = std::make_shared<std::pair<std::vector<Value>, std::vector<cupola_value>>>();
    Value made;
    for (const Value& value : values) {
      held->second.push_back(value.raw_);
      if (value.call_ != nullptr) made.call_ = value.call_;
    }
    held->first = std::move(values);
    made.raw_.kind = CUPOLA_VALUE_LIST;
    made.raw_.items = held->second.data();
    made.raw_.count = held->second.size();
    made.storage_ = held;
    return made;
  }

  // As an argument that goes by this name, which must outlive it.
  Value named(const char* name) const {
    Value copy = *this;
    copy.raw_.name = name;
    return copy;
  }

  const cupola_value& raw() const { return raw_; }
  bool is_none() const { return raw_.kind == CUPOLA_VALUE_NONE; }
  bool is_tensor() const { return raw_.kind == CUPOLA_VALUE_TENSOR; }
  // An export does not hold an argument that is left at its default, so give that here.
  Value or_default(const Value& value) const { return raw_.kind == CUPOLA_VALUE_DEFAULT ? value : *this; }

  // Each throws unless the value is such a constant. For a dynamic number that declines the operator.
  int64_t to_int() const {
    return as(raw_.kind == CUPOLA_VALUE_BOOL ? raw_.kind : CUPOLA_VALUE_INT, "an integer").integer;
  }
  bool to_bool() const { return to_int() != 0; }
  double to_double() const {
    return raw_.kind == CUPOLA_VALUE_INT ? static_cast<double>(raw_.integer) : as(CUPOLA_VALUE_FLOAT, "a number").real;
  }
  std::string to_string() const { return as(CUPOLA_VALUE_TEXT, "a string").text; }
  std::vector<Value> items() const { return children(as(CUPOLA_VALUE_LIST, "a list")); }

  cupola_dtype dtype() const { return raw_.kind == CUPOLA_VALUE_DTYPE ? raw_.dtype : tensor().dtype; }
  int rank() const { return static_cast<int>(tensor().count); }
  std::vector<Value> sizes() const { return children(tensor()); }
  Value size(int axis) const {
    if (axis < -rank() || axis >= rank()) {
      throw Error(CUPOLA_INVALID_ARGUMENT, label() + " has no axis " + std::to_string(axis));
    }
    return {call_, raw_.items[axis < 0 ? axis + rank() : axis]};
  }

  // In a kernel.
  int64_t numel() const {
    int64_t count = 1;
    for (const Value& each : sizes()) count *= each.to_int();
    return count;
  }
  // An arithmetic T must be the tensor's type. Any other, such as __half, must have its size.
  template <class T>
  T* data() const {
    const cupola_dtype type = tensor().dtype;
    const int code = std::is_same_v<std::remove_const_t<T>, bool> ? CUPOLA_TYPE_BOOL
                     : std::is_floating_point_v<T>                ? CUPOLA_TYPE_FLOAT
                     : std::is_signed_v<T>                        ? CUPOLA_TYPE_INT
                                                                  : CUPOLA_TYPE_UINT;
    if (type.bits != 8 * sizeof(T) || (std::is_arithmetic_v<T> && type.code != code)) {
      throw Error(CUPOLA_INVALID_ARGUMENT, label() + " is read as another type than its " + cupola_dtype_name(type));
    }
    return static_cast<T*>(raw_.data);
  }

  // As in Python, on tensors, sizes and numbers.
  friend Value operator+(const Value& a, const Value& b) { return arithmetic("add", "add", a, b); }
  friend Value operator-(const Value& a, const Value& b) { return arithmetic("sub", "sub", a, b); }
  friend Value operator*(const Value& a, const Value& b) { return arithmetic("mul", "mul", a, b); }
  friend Value operator/(const Value& a, const Value& b) { return arithmetic("div", "truediv", a, b); }
  friend Value operator%(const Value& a, const Value& b) { return arithmetic("remainder", "mod", a, b); }
  friend Value floor_div(const Value& a, const Value& b) { return arithmetic("floor_divide", "floordiv", a, b); }

 private:
  friend class Call;

  static Value apply(cupola_call* call, const std::string& op, std::vector<Value> arguments) {
    const Value all = list(std::move(arguments));
    cupola_value result{};
    check(cupola_call_operator(call, op.c_str(), all.raw_.items, all.raw_.count, &result));
    return {call, result};
  }
  static Value arithmetic(const std::string& on_tensors, const std::string& on_numbers, const Value& a,
                          const Value& b) {
    const std::string op = a.is_tensor() || b.is_tensor() ? "aten::" + on_tensors : "operator::" + on_numbers;
    return apply(a.call_ != nullptr ? a.call_ : b.call_, op, {a, b});
  }

  std::string label() const { return label_ != nullptr ? std::string("the argument '") + label_ + "'" : "a value"; }
  const cupola_value& tensor() const { return as(CUPOLA_VALUE_TENSOR, "a tensor"); }
  const cupola_value& as(int32_t kind, const char* what) const {
    if (raw_.kind == kind) return raw_;
    if (raw_.kind == CUPOLA_VALUE_SIZE || raw_.kind == CUPOLA_VALUE_OPAQUE) {
      throw Error(CUPOLA_UNSUPPORTED, label() + " is dynamic, and must be a constant");
    }
    const bool is_default = raw_.kind == CUPOLA_VALUE_DEFAULT;
    throw Error(CUPOLA_INVALID_ARGUMENT,
                label() + (is_default ? " is left at its default: use or_default" : std::string(" is not ") + what));
  }
  std::vector<Value> children(const cupola_value& parent) const {
    std::vector<Value> values;
    for (size_t i = 0; i < parent.count; ++i) {
      values.emplace_back(call_, parent.items[i]).storage_ = storage_;
    }
    return values;
  }

  cupola_call* call_ = nullptr;
  cupola_value raw_ = {};
  const char* label_ = nullptr;
  std::shared_ptr<const void> storage_;
};

// One use of an operator.
class Call {
 public:
  explicit Call(cupola_call* raw) : raw_(raw) {}

  Value operator[](const std::string& parameter) const {
    for (size_t i = 0; i < raw_->argument_count; ++i) {
      if (parameter != raw_->arguments[i].name) continue;
      Value value(raw_, raw_->arguments[i]);
      value.label_ = std::exchange(value.raw_.name, nullptr);
      return value;
    }
    throw Error(CUPOLA_INVALID_ARGUMENT, "'" + parameter + "' is not one of its parameters");
  }
  cupola_device device() const { return raw_->device; }

  // While converting: call("aten::sum", x, Value::list({-1}), Value(true).named("keepdim")).
  template <class... Arguments>
  Value operator()(const std::string& op, const Arguments&... arguments) const {
    return Value::apply(raw_, op, {Value(arguments)...});
  }
  std::vector<Value> operator()(const Program& program, std::vector<Value> inputs) const {
    const Value all = Value::list(std::move(inputs));
    cupola_value result{};
    check(cupola_call_program(raw_, program.handle(), all.raw_.items, all.raw_.count, &result));
    return Value(raw_, result).items();
  }
  Value constant(const cupola_tensor& tensor) const {
    cupola_value result{};
    check(cupola_call_constant(raw_, &tensor, &result));
    return {raw_, result};
  }
  Value empty(std::vector<Value> sizes, cupola_dtype dtype) const {
    return (*this)("aten::empty", Value::list(std::move(sizes)), Value(dtype).named("dtype"));
  }

  // In a kernel.
  Value result(size_t index = 0) const {
    if (index >= raw_->result_count) throw Error(CUPOLA_INVALID_ARGUMENT, "it has no result " + std::to_string(index));
    return {raw_, raw_->results[index]};
  }
  void* workspace() const { return raw_->workspace; }
  void* stream() const { return raw_->stream; }

 private:
  cupola_call* raw_;
};

// A callback may throw. Error(CUPOLA_UNSUPPORTED, why) from `outputs` or from a converter declines the operator.
struct Plugin {
  std::function<Value(const Call&)> outputs;  // tensors of the results' types and shapes
  std::function<void(const Call&)> cpu, cuda;
  std::function<size_t(const Call&)> workspace;
  bool capturable = false;
  int32_t version = 0;
};

namespace detail {

template <class Body>
cupola_status guard_callback(cupola_call* call, const Body& body) noexcept {
  try {
    body();
    return CUPOLA_OK;
  } catch (const Error& error) {
    return cupola_call_fail(call, error.status(), error.what());
  } catch (const std::exception& error) {
    return cupola_call_fail(call, CUPOLA_INVALID_ARGUMENT, error.what());
  } catch (...) {
    return cupola_call_fail(call, CUPOLA_INVALID_ARGUMENT, "it threw something that is not a std::exception");
  }
}

inline void give(cupola_call* call, const std::function<Value(const Call&)>& convert) {
  const Value result = convert(Call(call));
  check(cupola_call_return(call, &result.raw()));
}
inline void give(cupola_call* call, const std::function<void(const Call&)>& kernel) { kernel(Call(call)); }
inline void give(cupola_call* call, const std::function<size_t(const Call&)>& workspace) {
  call->workspace_size = workspace(Call(call));
}

template <auto Member>
cupola_callback callback_for(const Plugin& plugin) {
  const cupola_callback callback = [](void* user, cupola_call* call) {
    return guard_callback(call, [&] { give(call, static_cast<const Plugin*>(user)->*Member); });
  };
  return plugin.*Member ? callback : nullptr;
}

inline void register_extension(const std::string& name, const std::string& parameters, const Plugin& plugin) {
  const cupola_extension extension = {sizeof(cupola_extension),
                                      name.c_str(),
                                      parameters.c_str(),
                                      callback_for<&Plugin::outputs>(plugin),
                                      callback_for<&Plugin::cpu>(plugin),
                                      callback_for<&Plugin::cuda>(plugin),
                                      callback_for<&Plugin::workspace>(plugin),
                                      plugin.capturable ? 1 : 0,
                                      plugin.version,
                                      [](void* user) { delete static_cast<Plugin*>(user); },
                                      new Plugin(plugin)};
  check(cupola_register(&extension));
}

}  // namespace detail

// `parameters` are the names in the operator's schema: "x, scale".
inline void register_converter(const std::string& name, const std::string& parameters,
                               std::function<Value(const Call&)> convert) {
  Plugin callbacks;
  callbacks.outputs = std::move(convert);
  detail::register_extension(name, parameters, callbacks);
}

inline void register_plugin(const std::string& name, const std::string& parameters, const Plugin& plugin) {
  if (!plugin.cpu && !plugin.cuda) throw Error(CUPOLA_INVALID_ARGUMENT, "the plugin '" + name + "' has no kernel");
  detail::register_extension(name, parameters, plugin);
}

inline void unregister(const std::string& name) { check(cupola_unregister(name.c_str())); }
inline void load_extensions(const std::string& path) { check(cupola_load_extensions(path.c_str())); }

}  // namespace v1
}  // namespace cupola

// Once in a shared library: CUPOLA_EXTENSIONS(register_all), where that function registers its extensions.
#define CUPOLA_EXTENSIONS(function) \
  extern "C" CUPOLA_EXTENSIONS_ENTRY(call) { return ::cupola::detail::guard_callback(call, function); }
