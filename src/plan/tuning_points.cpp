#include "plan/tuning_points.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <random>
#include <set>
#include <tuple>

namespace cupola {
namespace {

constexpr size_t kMostSamples = 4096;
// A range with no upper end is followed to this many times its hint.
constexpr int64_t kReach = 256;
// Past this much input and output, a group fills any GPU many times over, and the best kernel no longer changes.
constexpr double kMostBytes = 256 << 20;
// Points nearer than this, in doublings, are not worth telling apart.
constexpr double kNearest = 0.3;

double doublings(int64_t size) { return std::log2(static_cast<double>(std::max<int64_t>(size, 1))); }

Shape every_size_of(const Group& group) {
  Shape sizes = group.program.loops;
  for (const Operand* operand : operands_of(group.core)) {
    sizes.insert(sizes.end(), operand->shape.begin(), operand->shape.end());
  }
  for (const Slot& slot : group.slots) sizes.push_back(slot.count);
  return sizes;
}

double moved_bytes(const Group& group, Sizes sizes) {
  double bytes = 0;
  for (const Slot& slot : group.slots) {
    if (!slot.constant) bytes += static_cast<double>(evaluate(slot.count, sizes) * size_of(slot.dtype));
  }
  return bytes;
}

// Symbols that have one range are most often one size, as those of tokens and their mask are, so they move together.
struct Ladder {
  std::vector<int> symbols;
  std::vector<std::pair<int64_t, bool>> rungs;  // each size, the largest first, and whether it is a round one
};

Ladder ladder_for(const Symbol& symbol, int64_t hint) {
  const int64_t low = std::max<int64_t>(symbol.min, 1), high = std::min(symbol.max, std::max(hint, low) * kReach);
  std::set<int64_t, std::greater<>> sizes = {low, hint, high};
  for (int64_t power = 1; power <= high; power *= 2) sizes.insert({power, power + power / 2});
  Ladder ladder;
  for (const int64_t size : sizes) {
    const bool is_round = std::has_single_bit(static_cast<uint64_t>(size)) || size == low || size == high;
    if (size == hint || (size >= low && size <= high)) ladder.rungs.emplace_back(size, is_round || size == hint);
  }
  return ladder;
}

}  // namespace

Shape extents_of(const Group& group) {
  const std::span<const Expr> loops = group.program.loops;
  const std::vector<const Operand*> operands = operands_of(group.core);
  Shape all;
  if (operands.empty()) {
    all = {element_count(loops.first(group.program.outer)), element_count(loops.subspan(group.program.outer))};
  } else if (const auto* attention = std::get_if<AttentionCore>(&group.core)) {
    all = {attention->q.shape[0] * attention->q.shape[2], attention->q.shape[1], attention->k.shape[1]};
  } else if (std::holds_alternative<ConvCore>(group.core)) {
    all = group.program.loops;
  } else {
    for (const Operand* operand : operands) all.insert(all.end(), operand->shape.begin(), operand->shape.end());
  }
  Shape extents;
  for (const Expr& size : all) {
    if (!size.is_constant() && std::ranges::count(extents, size) == 0) extents.push_back(size);
  }
  return extents;
}

double distance(std::span<const int64_t> a, std::span<const int64_t> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::abs(doublings(a[i]) - doublings(b[i]));
  return sum;
}

double misfit(std::span<const int64_t> tuned, std::span<const int64_t> called) {
  double sum = 0;
  for (size_t i = 0; i < tuned.size(); ++i) {
    const double spare = doublings(tuned[i]) - doublings(called[i]);
    sum += spare >= 0 ? spare : 1.5 - 2 * spare;
  }
  return sum;
}

bool SizeSpace::uses_a_count(const Expr& size) const {
  return std::ranges::any_of(schedule_.counts,
                             [&](const Count& count) { return depends_on(size, Atom::Kind::Symbol, count.symbol); });
}

bool SizeSpace::uses_a_count(const Group& group) const {
  return std::ranges::any_of(every_size_of(group), [&](const Expr& size) { return uses_a_count(size); });
}

bool SizeSpace::allows(Sizes sizes) const {
  if (std::ranges::equal(sizes, hints_)) return true;
  for (size_t id = 0; id < sizes.size(); ++id) {
    if (sizes[id] < options_.symbols[id].min || sizes[id] > options_.symbols[id].max) return false;
  }
  const auto holds = [&](const Guard& guard) {
    return evaluate(guard.must_be_zero, sizes) == 0 || uses_a_count(guard.must_be_zero);
  };
  const auto has_shapes = [&](const Group* group) {
    const auto is_size = [&](const Expr& size) { return evaluate(size, sizes) >= 0 || uses_a_count(size); };
    return std::ranges::all_of(every_size_of(*group), is_size);
  };
  return std::ranges::all_of(options_.guards, holds) && std::ranges::all_of(groups_, has_shapes);
}

std::vector<std::vector<int64_t>> SizeSpace::profiles() const {
  std::vector<std::vector<int64_t>> all;
  for (size_t id = 0; id < hints_.size(); ++id) {
    const std::vector<int64_t>& own = options_.symbols[id].profiles;
    all.resize(std::max(all.size(), own.size()), {hints_.begin(), hints_.end()});
    for (size_t n = 0; n < own.size(); ++n) all[n][id] = own[n];
  }
  std::erase_if(all, [&](Sizes sizes) { return !allows(sizes); });
  return all;
}

std::vector<SizeSpace::Sample> SizeSpace::draw_samples() const {
  std::vector<Ladder> ladders;
  const auto range_of = [&](int id) {
    return std::tuple(options_.symbols[id].min, options_.symbols[id].max, hints_[id]);
  };
  double combinations = 1;
  for (int id = 0; id < std::ssize(hints_); ++id) {
    if (std::ranges::count(schedule_.counts, id, &Count::symbol) > 0) continue;
    auto ladder =
        std::ranges::find(ladders, range_of(id), [&](const Ladder& known) { return range_of(known.symbols[0]); });
    if (ladder == ladders.end()) {
      ladder = ladders.insert(ladder, ladder_for(options_.symbols[id], hints_[id]));
      combinations *= static_cast<double>(ladder->rungs.size());
    }
    ladder->symbols.push_back(id);
  }

  const bool takes_all = combinations <= kMostSamples;
  std::mt19937_64 random(hints_.size());
  std::vector<Sample> samples;
  for (size_t n = 0; n < (takes_all ? static_cast<size_t>(combinations) : kMostSamples); ++n) {
    Sample sample{{hints_.begin(), hints_.end()}, true};
    size_t rest = n;
    for (const Ladder& ladder : ladders) {
      const auto [size, is_round] = ladder.rungs[(takes_all ? rest : random()) % ladder.rungs.size()];
      rest /= ladder.rungs.size();
      for (const int id : ladder.symbols) sample.sizes[id] = size;
      sample.is_round = sample.is_round && is_round;
    }
    if (allows(sample.sizes)) samples.push_back(std::move(sample));
  }
  return samples;
}

std::vector<TuningPoint> SizeSpace::points_for(const Group& group, size_t more) {
  const Shape extents = extents_of(group);
  std::vector<TuningPoint> points = {{{hints_.begin(), hints_.end()}, evaluate(extents, hints_), true}};
  for (const std::vector<int64_t>& sizes : profiles()) {
    TuningPoint point{sizes, evaluate(extents, sizes), true};
    if (is_empty(group, sizes) || std::ranges::count(points, point.extents, &TuningPoint::extents) > 0) continue;
    points.push_back(std::move(point));
  }

  if (!samples_) samples_ = draw_samples();
  const size_t most = points.size() + more;
  const double most_bytes = std::max(kMostBytes, moved_bytes(group, hints_));
  // Round sizes are the ones that callers most often pad to, so they come first.
  for (const bool round : {true, false}) {
    std::vector<TuningPoint> offered;
    for (const auto& [sizes, is_round] : *samples_) {
      if (is_round != round || is_empty(group, sizes) || moved_bytes(group, sizes) > most_bytes) continue;
      offered.push_back({sizes, evaluate(extents, sizes)});
    }
    std::vector<double> gaps(offered.size(), std::numeric_limits<double>::infinity());
    for (size_t measured = 0; !offered.empty() && points.size() < most;) {
      for (; measured < points.size(); ++measured) {
        for (size_t i = 0; i < gaps.size(); ++i) {
          // Rounded, so that equal gaps are equal, and the larger size wins.
          gaps[i] = std::min(gaps[i], std::round(distance(offered[i].extents, points[measured].extents) * 64) / 64);
        }
      }
      const auto widest = std::ranges::max_element(gaps);
      if (*widest < kNearest) break;
      points.push_back(offered[widest - gaps.begin()]);
    }
  }
  return points;
}

}  // namespace cupola
