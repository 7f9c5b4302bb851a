#include "import/size_parser.hpp"

#include <cctype>
#include <charconv>
#include <cmath>
#include <map>

#include "import/size_math.hpp"
#include "ir/error.hpp"

namespace cupola::aten {
namespace {

struct Infix {
  std::string_view token, name;
  int precedence;
};

constexpr int kNotPrecedence = 3, kComparisonPrecedence = 4, kSignPrecedence = 8, kDeepestNesting = 200;

// A token comes before any that it starts with.
constexpr Infix kInfixes[] = {
    {"or", "or", 1},  {"and", "and", 2}, {"<<", "lshift", 5},   {">>", "rshift", 5}, {"==", "eq", 4}, {"!=", "ne", 4},
    {"<=", "le", 4},  {">=", "ge", 4},   {"<", "lt", 4},        {">", "gt", 4},      {"+", "add", 6}, {"-", "sub", 6},
    {"**", "pow", 9}, {"*", "mul", 7},   {"//", "floordiv", 7}, {"/", "truediv", 7}, {"%", "mod", 7}};

std::string_view operator_for(std::string_view function) {
  static const std::map<std::string_view, std::string_view> renamed = {
      {"Integer", "pos"},      {"Add", "add"},           {"Mul", "mul"},         {"Pow", "pow"},
      {"PowByNatural", "pow"}, {"FloorDiv", "floordiv"}, {"Mod", "mod"},         {"PythonMod", "mod"},
      {"Max", "max"},          {"Min", "min"},           {"Rational", "truediv"}};
  function.remove_prefix(function.rfind('.') + 1);
  if (function.starts_with("sym_")) function.remove_prefix(4);
  const auto found = renamed.find(function);
  return found == renamed.end() ? function : found->second;
}

// Operands are shared and multiplied out, so a short text could stand for an expression too large to hold or to walk.
constexpr int64_t kMostParts = 1 << 14, kMostTerms = 1 << 12;

bool fits(const Expr& expr, int depth, int64_t& parts_left) {
  for (const Expr::Term& term : expr.terms()) {
    if (term.coefficient == INT64_MIN) return false;  // it has no negation
    for (const AtomPtr& factor : term.factors) {
      if (--parts_left < 0 || depth > kDeepestNesting) return false;
      if (!fits(factor->a, depth + 1, parts_left) || !fits(factor->b, depth + 1, parts_left)) return false;
    }
  }
  return true;
}

// The most terms that an operator's result can have.
double terms_after(std::string_view name, const std::vector<Ratio>& operands) {
  const auto terms = [](const Expr& expr) { return static_cast<double>(expr.terms().size() + 1); };
  double product = 1;
  for (const Ratio& operand : operands) product *= terms(operand.numerator) * terms(operand.denominator);
  const bool is_power = name == "pow" && operands.size() == 2 && !operands[0].numerator.is_constant();
  return is_power ? std::pow(product, static_cast<double>(operands[1].numerator.offset())) : product;
}

class Parser {
 public:
  Parser(std::string_view text, const SizeNames& names) : text_(text), rest_(text), names_(names) {}

  Expr parse() {
    const Ratio result = conditional();
    if (peek() != '\0' || result.denominator != 1) refuse();
    return result.numerator;
  }

 private:
  [[noreturn]] void refuse() const {
    fail(ErrorKind::Unsupported, "cannot evaluate \"{}\", which the export states about its sizes; use static sizes",
         text_.substr(0, 400));
  }

  char peek() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    return rest_.empty() ? '\0' : rest_[0];
  }

  bool accept(std::string_view token) {
    peek();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse();
  }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view word(std::string_view also = "_") {
    peek();
    size_t end = 0;
    while (end < rest_.size() &&
           (std::isalnum(static_cast<unsigned char>(rest_[end])) != 0 || also.find(rest_[end]) != also.npos)) {
      ++end;
    }
    return take(end);
  }

  std::string quoted() {
    expect("'");
    const std::string_view inside = take(rest_.find('\''));
    expect("'");
    return std::string(inside);
  }

  template <class T>
  T number(std::string_view digits) const {
    T value{};
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc{} || end != digits.data() + digits.size()) refuse();
    return value;
  }

  Ratio checked(const std::optional<Ratio>& result) const {
    int64_t parts_left = kMostParts;
    if (!result || !fits(result->numerator, 0, parts_left) || !fits(result->denominator, 0, parts_left)) refuse();
    return *result;
  }

  Ratio apply(std::string_view name, const std::vector<Ratio>& operands) const {
    if (terms_after(name, operands) > kMostTerms) refuse();
    return checked(apply_size_operator(name, operands));
  }

  Ratio conditional() {
    Ratio value = expression(0);
    if (!accept("if ")) return value;
    const Ratio condition = expression(0);
    expect("else");
    return apply("ite", {condition, value, expression(0)});
  }

  const Infix* next_infix() {
    peek();
    for (const Infix& infix : kInfixes) {
      if (rest_.starts_with(infix.token)) return &infix;
    }
    return nullptr;
  }

  Ratio expression(int least_precedence) {
    if (++depth_ > kDeepestNesting) refuse();
    Ratio left = operand();
    std::optional<Ratio> compared;  // a <= b <= c compares b twice
    for (const Infix* infix = next_infix(); infix && infix->precedence >= least_precedence; infix = next_infix()) {
      accept(infix->token);
      const Ratio right = expression(infix->precedence + (infix->name == "pow" ? 0 : 1));
      const bool comparison = infix->precedence == kComparisonPrecedence;
      left = comparison && compared ? apply("and", {left, apply(infix->name, {*compared, right})})
                                    : apply(infix->name, {left, right});
      compared = comparison ? std::optional(right) : std::nullopt;
    }
    --depth_;
    return left;
  }

  Ratio operand() {
    if (accept("not ") || (rest_.starts_with("not(") && accept("not"))) {
      return apply("not", {expression(kNotPrecedence)});
    }
    if (accept("-")) return apply("neg", {expression(kSignPrecedence)});
    if (accept("(")) {
      Ratio inside = conditional();
      expect(")");
      return inside;
    }
    const std::string_view name = word("_.");
    if (name.empty()) refuse();
    if (std::isdigit(static_cast<unsigned char>(name[0])) != 0) {
      return name.find('.') == name.npos ? Ratio{number<int64_t>(name)} : checked(ratio_of(number<double>(name)));
    }
    if (name == "True" || name == "False") return {name == "True" ? 1 : 0};
    if (name == "L" && names_.input) return {input()};
    expect("(");
    if (name == "Symbol" && names_.symbol) {
      const Expr symbol = names_.symbol(quoted());
      take(rest_.find(')'));
      expect(")");
      return {symbol};
    }
    std::vector<Ratio> operands = {conditional()};
    while (accept(",")) {
      if (operands.size() == 2 && operator_for(name) != "ite") operands = {apply(operator_for(name), operands)};
      operands.push_back(conditional());
    }
    expect(")");
    return apply(operator_for(name), operands);
  }

  Expr input() {
    std::vector<std::string> path;
    while (!accept(".size()[")) {
      if (accept(".")) {
        path.emplace_back(word());
      } else if (accept("[")) {
        path.push_back(peek() == '\'' ? quoted() : std::string(word()));
        expect("]");
      } else {
        return names_.input(path, -1);
      }
    }
    const int axis = number<int>(word());
    expect("]");
    return names_.input(path, axis);
  }

  std::string_view text_, rest_;
  const SizeNames& names_;
  int depth_ = 0;
};

}  // namespace

Expr parse_size(std::string_view text, const SizeNames& names) { return Parser(text, names).parse(); }

}  // namespace cupola::aten
