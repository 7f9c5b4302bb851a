#include "input_spec.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "commands.hpp"
#include "platform/formats.hpp"

namespace cupola::cli {
namespace {

// Line ends too, which a spec keeps when it comes from a script or a file of another system.
constexpr std::string_view kSpaces = " \t\r\n";

class SpecParser {
 public:
  explicit SpecParser(const std::string& text) : text_(text), rest_(text) {}

  InputSpec parse() {
    InputSpec spec;
    skip_spaces();
    if (const size_t equals = rest_.find('='); equals != std::string_view::npos) {
      const std::string_view name = rest_.substr(0, equals);
      spec.name = name.substr(0, name.find_last_not_of(kSpaces) + 1);
      rest_.remove_prefix(equals + 1);
    }
    if (accept('[')) {
      spec.min_shape = shape();
      expect(';');
      spec.opt_shape = shape();
      expect(';');
      spec.max_shape = shape();
      expect(']');
    } else {
      spec.opt_shape = shape();
    }
    if (accept('@')) {
      const std::string name = word();
      if (cupola_dtype_from_name(name.c_str(), &spec.dtype) != CUPOLA_OK) refuse(cupola_last_error());
    }
    if (accept('%')) spec.channels_last = is_channels_last(word());
    skip_spaces();
    if (!rest_.empty()) refuse(fmt::format("'{}' was not expected", rest_));
    return spec;
  }

 private:
  [[noreturn]] void refuse(std::string_view fault) const {
    fail("bad input spec '{}': {}. A spec looks like (1,3,224,224)@f16%nhwc or [(1,8);(4,8);(16,8)]", text_, fault);
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(kSpaces), rest_.size())); }

  bool accept(char symbol) {
    skip_spaces();
    if (!rest_.starts_with(symbol)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  void expect(char symbol) {
    if (!accept(symbol)) refuse(fmt::format("expected '{}' at position {}", symbol, text_.size() - rest_.size() + 1));
  }

  std::vector<int64_t> shape() {
    std::vector<int64_t> sizes;
    expect('(');
    while (!accept(')')) {
      int64_t size = 0;
      const auto parsed = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (parsed.ec == std::errc::result_out_of_range) refuse("a size is too large");
      if (parsed.ec != std::errc() || size < 0) refuse("a size must be a whole number that is not negative");
      rest_.remove_prefix(parsed.ptr - rest_.data());
      sizes.push_back(size);
      if (accept(',')) continue;
      expect(')');
      break;
    }
    if (sizes.size() > kMostTensorAxes) refuse(fmt::format("a shape has at most {} axes", kMostTensorAxes));
    return sizes;
  }

  std::string word() {
    skip_spaces();
    std::string letters;
    for (; !rest_.empty() && rest_.front() != '%' && kSpaces.find(rest_.front()) == kSpaces.npos;
         rest_.remove_prefix(1)) {
      letters += static_cast<char>(std::tolower(static_cast<unsigned char>(rest_.front())));
    }
    return letters;
  }

  bool is_channels_last(const std::string& format) const {
    if (format == "nhwc" || format == "hwc" || format == "channels_last") return true;
    if (format == "linear" || format == "nchw" || format == "chw" || format == "contiguous") return false;
    refuse(fmt::format("unknown format '{}'", format));
  }

  std::string_view text_, rest_;
};

}  // namespace

std::vector<InputSpec> parse_input_specs(const std::vector<std::string>& texts) {
  std::vector<InputSpec> specs;
  specs.reserve(texts.size());
  for (const std::string& text : texts) specs.push_back(SpecParser(text).parse());
  return specs;
}

}  // namespace cupola::cli
