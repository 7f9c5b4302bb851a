#include "import/size_math.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/error.hpp"

namespace cupola::aten {
namespace {

bool is_power_of_two(const Expr& size) {
  return size.is_constant() && std::has_single_bit(static_cast<uint64_t>(size.offset()));
}

Ratio reduced(const Expr& numerator, const Expr& denominator) {
  if (const auto whole = exact_div(numerator, denominator)) return {*whole};
  return {numerator, denominator, !is_power_of_two(denominator)};
}

std::optional<Ratio> unary(std::string_view name, const Ratio& x) {
  const auto& [top, bottom, rounded] = x;
  if (name == "pos" || name == "float") return x;
  if (name == "neg") return Ratio{-top, bottom, rounded};
  if (name == "abs") return Ratio{max(top, -top), bottom, rounded};
  if (name == "not") return Ratio{is_equal(top, 0)};
  if (name == "floor") return Ratio{floor_div(top, bottom)};
  if (name == "ceil") return Ratio{ceil_div(top, bottom)};
  if (name != "trunc" && name != "int") return std::nullopt;
  return bottom == 1 ? x : Ratio{floor_div(max(top, 0), bottom) - floor_div(max(-top, 0), bottom)};
}

std::optional<Ratio> comparison(std::string_view name, const Expr& a, const Expr& b) {
  if (name == "eq") return Ratio{is_equal(a, b)};
  if (name == "ne") return Ratio{1 - is_equal(a, b)};
  if (name == "le") return Ratio{is_at_most(a, b)};
  if (name == "ge") return Ratio{is_at_most(b, a)};
  if (name == "lt") return Ratio{1 - is_at_most(b, a)};
  if (name == "gt") return Ratio{1 - is_at_most(a, b)};
  return std::nullopt;
}

std::optional<Ratio> division(std::string_view name, const Expr& a, const Expr& b, const Expr& unit) {
  const int64_t sign = b.range().max < 0 ? -1 : 1;
  if (b == 0 || !provably_less_equal(0, b * sign)) return std::nullopt;
  if (name == "truediv") return reduced(a * sign, b * sign);
  if (name == "floordiv") return Ratio{floor_div(a * sign, b * sign)};
  return reduced(mod(a * sign, b * sign) * sign, unit);
}

std::optional<Ratio> on_integers(std::string_view name, const Expr& a, const Expr& b) {
  const auto is_bit = [](const Expr& x) { return x.range().min >= 0 && x.range().max <= 1; };
  if (is_bit(a) && is_bit(b) && name == "and") return Ratio{min(a, b)};
  if (is_bit(a) && is_bit(b) && name == "or") return Ratio{max(a, b)};
  if (!b.is_constant() || b.offset() < 0 || b.offset() > 32) return std::nullopt;
  if (name == "lshift") return Ratio{a * (int64_t{1} << b.offset())};
  if (name == "rshift") return Ratio{floor_div(a, int64_t{1} << b.offset())};
  if (name != "pow") return std::nullopt;
  return Ratio{element_count(Shape(static_cast<size_t>(b.offset()), a))};
}

std::optional<Ratio> binary(std::string_view name, const Ratio& x, const Ratio& y) {
  const Expr a = x.numerator * y.denominator, b = y.numerator * x.denominator, unit = x.denominator * y.denominator;
  if (auto holds = comparison(name, a, b)) return holds;
  if (x.rounded || y.rounded) return std::nullopt;
  if (name == "add") return reduced(a + b, unit);
  if (name == "sub") return reduced(a - b, unit);
  if (name == "mul") return reduced(x.numerator * y.numerator, unit);
  if (name == "min") return reduced(min(a, b), unit);
  if (name == "max") return reduced(max(a, b), unit);
  if (name == "truediv" || name == "floordiv" || name == "mod") return division(name, a, b, unit);
  return unit == 1 ? on_integers(name, a, b) : std::nullopt;
}

}  // namespace

Expr is_at_most(const Expr& a, const Expr& b) {
  if (provably_less_equal(a, b)) return 1;
  if (provably_less_equal(b + 1, a)) return 0;
  return min(max(b - a + 1, 0), 1);
}

Expr is_equal(const Expr& a, const Expr& b) { return a == b ? 1 : min(is_at_most(a, b), is_at_most(b, a)); }

void add_guard(std::vector<Guard>& guards, const Expr& condition, const std::string& text) {
  if (condition == 0) fail(ErrorKind::InvalidArgument, "the model needs {}, which does not hold", text);
  const Expr broken = 1 - condition;
  const auto same = [&](const Guard& guard) { return guard.must_be_zero == broken; };
  if (broken != 0 && std::none_of(guards.begin(), guards.end(), same)) guards.push_back({broken, text});
}

std::optional<Ratio> ratio_of(double value) {
  for (int64_t denominator = 1; denominator <= 1024; denominator *= 2) {
    const double numerator = value * static_cast<double>(denominator);
    if (std::abs(numerator) < 0x1p31 && numerator == std::floor(numerator)) {
      return Ratio{static_cast<int64_t>(numerator), denominator};
    }
  }
  return std::nullopt;
}

std::optional<Ratio> apply_size_operator(std::string_view name, std::span<const Ratio> operands) {
  if (operands.empty()) return std::nullopt;
  if (operands.size() == 1) return unary(name, operands[0]);
  if (name == "ite") {
    if (operands.size() != 3 || operands[1].denominator != 1 || operands[2].denominator != 1) return std::nullopt;
    return Ratio{operands[2].numerator + operands[0].numerator * (operands[1].numerator - operands[2].numerator)};
  }
  std::optional<Ratio> result = operands[0];
  for (size_t i = 1; result && i < operands.size(); ++i) result = binary(name, *result, operands[i]);
  return result;
}

}  // namespace cupola::aten
