// The view's axes are divided into digits until the position that it reads is linear in them. The source's axes are
// then divided until each is a slice.
#include "onnx/rearrangement.hpp"

#include <algorithm>

#include "ir/polynomial.hpp"
#include "passes/match.hpp"

namespace cupola::onnx {
namespace {

using Kind = Atom::Kind;

constexpr int kMostRounds = 16;
constexpr size_t kMostDigits = 8;

struct Term {
  int digit;
  Expr stride;
};

struct Linear {
  Expr offset;
  std::vector<Term> terms;  // the longest stride first
};

class Search {
 public:
  Search(const Shape& source, const Shape& shape, IndexMap index, Sizes hints) : source_(source), hints_(hints) {
    IndexMap axes;
    for (const Expr& size : shape) {
      axes.push_back(Expr::axis(static_cast<int>(found_.digits.size()), size));
      if (size != 1) found_.digits.push_back(size);
    }
    index_ = compose(std::move(index), axes);
  }

  std::optional<Rearrangement> run() {
    for (int round = 0; round < kMostRounds && found_.digits.size() <= kMostDigits; ++round) {
      const Expr flat = position(0, source_.size());
      if (linear(flat)) return cut_source(false) || cut_source(true) ? std::optional(found_) : std::nullopt;
      if (!refine(flat)) break;
    }
    return std::nullopt;
  }

 private:
  int digit_count() const { return static_cast<int>(found_.digits.size()); }
  Expr digit(int id) const { return Expr::axis(id, found_.digits[id]); }
  Expr magnitude(const Expr& stride) const { return evaluate(stride, hints_) < 0 ? -stride : stride; }

  // Row-major, among these axes of the source.
  Expr position(size_t first, size_t end) const {
    return dot(std::span(index_).subspan(first, end - first),
               dense_strides(std::span(source_).subspan(first, end - first)));
  }

  std::optional<Linear> linear(const Expr& expr) const {
    Linear result{expr, {}};
    for (int id = 0; id < digit_count(); ++id) {
      const std::optional<Expr> stride = stride_along(expr, id);
      if (!stride) return std::nullopt;
      if (*stride != 0) result.terms.push_back({id, *stride});
      result.offset = result.offset - *stride * digit(id);
    }
    std::ranges::stable_sort(result.terms, std::greater(),
                             [&](const Term& term) { return std::abs(evaluate(term.stride, hints_)); });
    return is_size(result.offset) ? std::optional(result) : std::nullopt;
  }

  // Makes two digits of one, which then reads high * low_extent + low - shift.
  void split(int id, const Expr& high_extent, const Expr& low_extent, const Expr& shift = 0) {
    found_.digits[id] = high_extent;
    found_.digits.insert(found_.digits.begin() + id + 1, low_extent);
    IndexMap old_digits = axes_of(found_.digits);
    old_digits[id] = old_digits[id] * low_extent + old_digits[id + 1] - shift;
    old_digits.erase(old_digits.begin() + id + 1);
    index_ = compose(index_, old_digits);
  }

  // Makes one digit of two neighbours, where they occur only as one number.
  bool merge(int id) {
    Shape merged = found_.digits;
    merged[id] = merged[id] * merged[id + 1];
    merged.erase(merged.begin() + id + 1);
    IndexMap there = axes_of(merged), back = axes_of(found_.digits);
    there.insert(there.begin() + id, 0);
    back[id] = back[id] * found_.digits[id + 1] + back[id + 1];
    back.erase(back.begin() + id + 1);
    const IndexMap simpler = compose(index_, there);
    if (compose(simpler, back) != index_) return false;
    index_ = simpler;
    found_.digits = merged;
    return true;
  }

  // One step towards removing the quotient or remainder of a linear expression.
  bool remove_division(const Linear& dividend, const Expr& divisor) {
    const auto& [offset, terms] = dividend;
    if (terms.size() > 1 || offset == 0 || terms[0].stride != 1) {
      for (const auto& [id, stride] : terms) {
        const std::optional<Expr> low = exact_div(divisor, magnitude(stride));
        const std::optional<Expr> high = low && *low != 1 ? exact_div(found_.digits[id], *low) : std::nullopt;
        if (!high || *high == 1) continue;
        split(id, *high, *low);
        return true;
      }
    }
    if (terms.size() > 1) {
      return std::ranges::any_of(terms, [&](const Term& term) {
        const bool has_next = std::ranges::count(terms, term.digit + 1, &Term::digit) > 0;
        return has_next && merge(term.digit);
      });
    }
    // It starts or ends within a run, so whole runs are read and then cropped.
    const int id = terms[0].digit;
    if (terms[0].stride != 1 || !provably_less_equal(0, offset) || !provably_less_equal(1, divisor)) return false;
    const Expr runs = ceil_div(found_.digits[id] + offset, divisor);
    Rearrangement::Crop crop{found_.digits, id, {offset, found_.digits[id]}};
    crop.shape[id] = runs * divisor;
    found_.crops.insert(found_.crops.begin(), crop);
    split(id, runs, divisor, offset);
    return true;
  }

  bool refine(const Expr& flat) {
    std::vector<Atom> divisions;
    bool clamps = false;
    for_each_atom(flat, [&](const Atom& atom) {
      if (atom.is_size || atom.is_variable()) return;
      clamps |= atom.kind == Kind::Min || atom.kind == Kind::Max || !is_size(atom.b);
      divisions.push_back(atom);
    });
    return !clamps && std::ranges::any_of(divisions, [&](const Atom& atom) {
      const std::optional<Linear> dividend = linear(atom.a);
      return dividend && !dividend->terms.empty() && remove_division(*dividend, atom.b);
    });
  }

  // Adds the slices that read `read` from an axis of this length.
  bool cut(const Expr& length, const Linear& read) {
    const auto& [offset, terms] = read;
    // The leading terms that follow each other without gaps count as one.
    size_t joined = 0;
    Expr count = 1;
    for (; joined < terms.size(); ++joined) {
      const Expr& extent = found_.digits[terms[joined].digit];
      if (joined > 0 && terms[joined - 1].stride != terms[joined].stride * extent) break;
      if (std::ranges::count(found_.kept, terms[joined].digit) > 0) return false;
      found_.kept.push_back(terms[joined].digit);
      count = count * extent;
    }
    const Expr step = terms.empty() ? 1 : terms[joined - 1].stride, unit = magnitude(step);
    if (joined == terms.size() && step.is_constant()) {
      found_.split.push_back(length);
      found_.cuts.push_back({offset, count, step.constant()});
      return true;
    }
    const std::optional<Expr> rows = exact_div(length, unit);
    const Expr row = floor_div(offset, unit);
    const Linear rest{offset - row * unit, {terms.begin() + static_cast<ptrdiff_t>(joined), terms.end()}};
    Expr within = rest.offset;
    for (const auto& [id, stride] : rest.terms) within = within + stride * digit(id);
    if (!rows || !is_below(within, unit)) return false;
    found_.split.push_back(*rows);
    found_.cuts.push_back({row, count, step == unit ? 1 : -1});
    return cut(unit, rest);
  }

  static bool is_below(const Expr& position, const Expr& length) {
    return provably_less_equal(0, position) && provably_less_equal(position + 1, length);
  }

  // Takes the source flat, or joins only the axes that are not linear by themselves.
  bool cut_source(bool flat) {
    found_.split.clear();
    found_.cuts.clear();
    found_.kept.clear();
    size_t first = 0;
    for (size_t end = flat ? source_.size() : 1; end <= source_.size(); ++end) {
      const Expr read = position(first, end), length = element_count(std::span(source_).subspan(first, end - first));
      const std::optional<Linear> terms = linear(read);
      if (!terms) continue;
      // What will be cropped must be in range too.
      if (!(found_.crops.empty() || is_below(read, length)) || !cut(length, *terms)) return false;
      first = end;
    }
    return first == source_.size() && found_.split.size() <= kMostDigits;
  }

  const Shape& source_;
  Sizes hints_;
  IndexMap index_;  // over the digits
  Rearrangement found_;
};

}  // namespace

std::optional<Rearrangement> find_rearrangement(const Shape& source, const Shape& shape, const IndexMap& index,
                                                Sizes hints) {
  return Search(source, shape, index, hints).run();
}

}  // namespace cupola::onnx
