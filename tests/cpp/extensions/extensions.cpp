// Extensions that use the rest of extend.hpp, and that misuse it. The argument `how` chooses.
#include <algorithm>
#include <array>
#include <cupola/extend.hpp>
#include <stdexcept>

namespace {

using cupola::Call;
using cupola::Value;

Value convert(const Call& call) {
  static cupola_value kept;
  const Value x = call["x"];
  const std::string how = call["how"].to_string();
  if (how == "arithmetic") return (2 - x) / x.size(0) + 3 * x % 2 + 1 / (x * x + 1);
  if (how == "named") return x - call("aten::mean.dim", x, Value::list({0}), Value(true).named("keepdim"));
  if (how == "several") return x * call("aten::sort", x, 0).items().at(0);
  if (how == "nested") return call("example::moving_median", x, 1) + x;
  if (how == "constant") {
    std::array<float, 4> table = {1, 2, 3, 4};
    int64_t size = table.size();
    return x * call.constant({table.data(), cupola::kCpu, 1, x.dtype(), &size, nullptr, 0});
  }
  if (how == "keeps") return Value(nullptr, kept = x.raw());
  if (how == "stale") return Value(nullptr, kept);
  if (how == "declines") throw cupola::Error(CUPOLA_UNSUPPORTED, "not today");
  if (how == "dynamic") return x * x.size(0).to_int();
  if (how == "unknown") return call("aten::no_such_operator", x);
  if (how == "recurses") return call("native::converted", x, how);
  if (how == "nothing") return {};
  if (how == "misnames") return call["y"];
  if (how == "throws int") throw 3;  // NOLINT(bugprone-std-exception-baseclass)
  throw std::runtime_error("it broke");
}

void run(const Call& call) {
  const std::string how = call["how"].to_string();
  if (how == "mistypes") call["x"].data<int32_t>();
  if (how == "converts") call("aten::neg", 1);
  const float* x = call["x"].data<float>();
  if (x[0] < 0) throw std::domain_error("the first element is negative");
  std::copy_n(x, call["x"].numel(), call.result(0).data<float>());
  *call.result(1).data<int64_t>() = call["x"].numel();
}

void register_all() {
  cupola::register_converter("native::converted", "x, how", convert);
  const auto outputs = [](const Call& call) {
    return Value::list({call["x"], call.empty({}, cupola::dtype("int64"))});
  };
  cupola::register_plugin("native::plugged", "x, how", {outputs, run});
}

}  // namespace

CUPOLA_EXTENSIONS(register_all)
