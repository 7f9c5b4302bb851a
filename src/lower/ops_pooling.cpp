// Pooling: a view that lays each window out along new axes, and a reduction over those.
#include <algorithm>

#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

// The windows along one axis. Tap t of window o reads start(o) + t * dilation, and counts where that lies in
// [0, limit(o)).
struct Windows {
  Expr count, taps;
  int64_t dilation;
  std::function<Expr(const Expr&)> start, limit;
  std::function<Expr(const Expr&)> divisor;  // of an average
};

int spatial_axes(Call& c) { return c.op()[c.op().find("pool") + 4] - '0'; }

std::vector<Windows> sliding_windows(Call& c) {
  const int spatial = spatial_axes(c);
  const auto kernel = c.integers("kernel_size", spatial, 1), padding = c.integers("padding", spatial, 0);
  const auto strides = c.list("stride").empty() ? kernel : c.integers("stride", spatial, 1);
  const auto dilation = c.integers("dilation", spatial, 1);
  const bool count_padding = c.flag("count_include_pad", true);
  std::vector<Windows> all;
  for (int i = 0; i < spatial; ++i) {
    const Expr size = c.self().size(i - spatial);
    const int64_t stride = strides[i], pad = padding[i], taps = kernel[i];
    if (stride < 1 || taps < 1 || pad < 0)
      fail(ErrorKind::InvalidArgument, "its kernel, stride or padding is out of range");
    const Expr room = size + 2 * pad - dilation[i] * (taps - 1) - 1;
    // In ceil mode the last window may hang over the end, but must start before the padding there.
    const Expr count = c.flag("ceil_mode") ? min(ceil_div(room, stride) + 1, ceil_div(size + pad, stride))
                                           : floor_div(room, stride) + 1;
    require_at_most(c.builder(), 1, size);
    require_at_most(c.builder(), 1, count);
    const auto start = [=](const Expr& window) { return window * stride - pad; };
    const auto divisor = [=, overhangs = c.flag("ceil_mode")](const Expr& window) {
      if (!overhangs && (count_padding || pad == 0)) return Expr(taps);
      if (count_padding) return min(start(window) + taps, size + pad) - start(window);
      return min(start(window) + taps, size) - max(start(window), 0);
    };
    all.push_back({count, taps, dilation[i], start, [=](const Expr&) { return size; }, divisor});
  }
  return all;
}

std::vector<Windows> adaptive_windows(Call& c) {
  const int spatial = spatial_axes(c);
  const Shape counts = c.shape("output_size");
  std::vector<Windows> all;
  for (int i = 0; i < spatial; ++i) {
    const Expr size = c.self().size(i - spatial), count = counts.at(counts.size() == 1 ? 0 : i);
    const auto start = [=](const Expr& window) { return floor_div(window * size, count); };
    const auto limit = [=](const Expr& window) { return ceil_div((window + 1) * size, count); };
    Expr taps = exact_div(size, count).value_or(min(ceil_div(size, count) + 1, size));
    if (size.is_constant() && count.is_constant()) {
      taps = 1;
      for (int64_t window = 0; window < count.constant(); ++window) taps = max(taps, limit(window) - start(window));
    }
    all.push_back({count, taps, 1, start, limit, [=](const Expr& window) { return limit(window) - start(window); }});
  }
  return all;
}

struct Taps {
  Value values;           // [lead..., windows..., taps...]; a tap that does not count reads the nearest one that does
  Value counts;           // Bool; empty where all do
  Expr position;          // row-major among the spatial axes
  std::vector<int> axes;  // of the taps
};

Taps gather_taps(Value x, const std::vector<Windows>& all) {
  const int spatial = static_cast<int>(all.size()), lead = x.rank() - spatial;
  Shape shape = sizes_between(x, 0, lead);
  for (const Windows& windows : all) shape.push_back(windows.count);
  for (const Windows& windows : all) shape.push_back(windows.taps);
  const IndexMap axes = axes_of(shape);
  IndexMap index(axes.begin(), axes.begin() + lead);
  Taps taps{{}, {}, 0, axis_range(x.rank(), x.rank() + spatial)};
  for (int i = 0; i < spatial; ++i) {
    const Expr window = axes[lead + i], wanted = all[i].start(window) + axes[x.rank() + i] * all[i].dilation;
    index.push_back(max(min(wanted, all[i].limit(window) - 1), 0));
    taps.position = taps.position * x.size(lead + i) + index.back();
    if (index.back() == wanted) continue;
    const Value inside = equals(x.builder->index(shape, wanted - index.back()), 0);
    taps.counts = taps.counts ? taps.counts & inside : inside;
  }
  taps.values = view(x, shape, index);
  return taps;
}

template <std::vector<Windows> (*windows_of)(Call&)>
Value average_pool(Call& c) {
  const DType dtype = c.self().dtype(), wide = compute_type(dtype);
  const std::vector<Windows> all = windows_of(c);
  const Taps taps = gather_taps(c.self(), all);
  const Value values = cast(taps.values, wide);
  const Value total = remove_axes(sum(taps.counts ? where(taps.counts, values, 0) : values, taps.axes), taps.axes);
  const IndexMap axes = axes_of(total.shape());
  Expr divisor = 1;
  for (size_t i = 0; i < all.size(); ++i) divisor = divisor * all[i].divisor(axes[axes.size() - all.size() + i]);
  divisor = c.size("divisor_override", divisor);
  if (divisor.is_constant()) return cast(total / divisor.constant(), dtype);
  return cast(total / cast(c.builder().index(total.shape(), divisor), wide), dtype);
}

template <std::vector<Windows> (*windows_of)(Call&)>
Item max_pool(Call& c) {
  const std::vector<Windows> all = windows_of(c);
  const Taps taps = gather_taps(c.self(), all);
  // Without dilation the nearest tap is in the same window, and reading it twice changes no maximum.
  const bool masked = taps.counts && std::ranges::any_of(all, [](const Windows& w) { return w.dilation > 1; });
  const Value values = masked ? where(taps.counts, taps.values, lowest(c.self().dtype())) : taps.values;
  const Value best = reduce(Op::Max, values, taps.axes);
  if (!c.op().starts_with("adaptive") && !c.op().ends_with("indices")) return remove_axes(best, taps.axes);

  // Eager gives the first of equal maxima, but the last NaN.
  const Value wide = cast(values, compute_type(values.dtype())),
              position = c.builder().index(values.shape(), taps.position);
  Value is_best = equals(wide, reduce(Op::Max, wide, taps.axes));
  if (masked) is_best = is_best & taps.counts;
  const Value first = reduce(Op::Min, where(is_best, position, highest(DType::I64)), taps.axes);
  const Value last_nan = reduce(Op::Max, where(is_nan(wide), position, -1), taps.axes);
  return tuple({remove_axes(best, taps.axes), remove_axes(where(less(last_nan, 0), first, last_nan), taps.axes)});
}

Value max_unpool(Call& c) {
  const Value x = c.self();
  const Shape size = c.shape("output_size"), lead = sizes_between(x, 0, x.rank() - spatial_axes(c));
  IndexMap index = axes_of(x.shape());
  index.resize(lead.size());
  index.push_back(Expr::value(0, element_count(size)));
  const Value zeros = c.builder().fill(x.dtype(), joined(lead, {element_count(size)}), int64_t{0});
  return reshape(scatter(zeros, x, index, {conform(c.tensor("indices"), x.shape())}), joined(lead, size));
}

constexpr Operator kOperators[] = {
    {"max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices",
     "self,kernel_size,stride,padding,dilation,ceil_mode", max_pool<sliding_windows>},
    {"avg_pool1d avg_pool2d avg_pool3d", "self,kernel_size,stride,padding,ceil_mode,count_include_pad,divisor_override",
     average_pool<sliding_windows>},
    {"adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", "self,output_size", max_pool<adaptive_windows>},
    {"adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d",
     "self,output_size", average_pool<adaptive_windows>},
    {"max_unpool2d max_unpool3d", "self,indices,output_size,stride,padding", max_unpool},
};

}  // namespace

Operators pooling_operators() { return kOperators; }

}  // namespace cupola::lowering
