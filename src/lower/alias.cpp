#include "lower/alias.hpp"

#include <algorithm>

#include "ir/error.hpp"
#include "lower/sizes.hpp"
#include "lower/values.hpp"

namespace cupola::lowering {
namespace {

std::optional<std::vector<Expr>> strides_of(const Expr& position, const Shape& shape) {
  std::vector<Expr> strides;
  for (int axis = 0; axis < static_cast<int>(shape.size()); ++axis) {
    const auto stride = stride_along(position, axis);
    if (!stride) return std::nullopt;
    strides.push_back(*stride);
  }
  return strides;
}

Expr at_origin(const Expr& position, const Shape& shape) { return substitute_axes(position, Shape(shape.size(), 0)); }

std::optional<std::vector<int>> order_of(const Shape& shape, const std::vector<Expr>& strides) {
  std::vector<int> order = axis_range(0, static_cast<int>(shape.size()));
  Expr expected = 1;
  for (auto place = order.rbegin(); place != order.rend(); ++place) {
    if (shape[*place] == 1) continue;
    const auto next =
        std::find_if(place, order.rend(), [&](int axis) { return shape[axis] != 1 && strides[axis] == expected; });
    if (next == order.rend()) return std::nullopt;
    std::iter_swap(place, next);
    expected = expected * shape[*place];
  }
  return order;
}

Shape permuted(const Shape& shape, const std::vector<int>& order) {
  Shape result;
  for (const int axis : order) result.push_back(shape[axis]);
  return result;
}

std::vector<int> inverse(const std::vector<int>& order) {
  std::vector<int> result(order.size());
  for (size_t place = 0; place < order.size(); ++place) result[order[place]] = static_cast<int>(place);
  return result;
}

IndexMap index_map_of(Value view_of_stand_in) {
  const Node& node = view_of_stand_in.node();
  return node.prim == Prim::View ? node.as<IndexMap>() : axes_of(node.shape);
}

}  // namespace

Alias::Alias(Value contents, const std::optional<std::vector<int>>& order)
    : storage_(std::make_shared<Storage>(Storage{contents, order.value_or(std::vector<int>{}), order.has_value()})),
      shape_(contents.shape()),
      index_(axes_of(shape_)) {
  if (storage_->order.size() != shape_.size()) storage_->order = axis_range(0, contents.rank());
  strides_ = dense_strides(shape_, storage_->order);
}

Alias Alias::read_only(Value contents) {
  Alias result(contents, std::nullopt);
  result.storage_->is_read_only = true;
  return result;
}

bool Alias::is_dense_in(std::span<const int> order) const {
  const std::vector<Expr> dense = dense_strides(shape_, order);
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    if (shape_[axis] != 1 && strides_[axis] != dense[axis]) return false;
  }
  return storage_->is_dense;
}

std::optional<std::vector<int>> Alias::dense_order() const { return order_of(shape_, strides_); }

Value Alias::read() const {
  const Value contents = storage_->contents;
  for (const Expr& distance : storage_->stale) require_at_most(*contents.builder, 1, distance);
  return shape_ == contents.node().shape && index_ == axes_of(shape_) ? contents : view(contents, shape_, index_);
}

void Alias::write(Value contents) {
  if (storage_->is_read_only)
    fail(ErrorKind::Unsupported, "it writes to an operand of cond, or to a view whose position comes from a tensor");
  for (const auto& [twin, distance] : storage_->twins) {
    if (const std::shared_ptr<Storage> other = twin.lock()) other->stale.push_back(distance);
  }
  Value& whole = storage_->contents;
  const Shape whole_shape = whole.shape();
  if (shape_ == whole_shape && index_ == axes_of(shape_)) {
    whole = contents;
    return;
  }
  // A view that covers the storage exactly once can be undone, which costs nothing at run time.
  const Expr position = dot(index_, dense_strides(whole_shape, storage_->order));
  const auto strides =
      element_count(shape_) == element_count(whole_shape) ? strides_of(position, shape_) : std::nullopt;
  if (const auto order = strides ? order_of(shape_, *strides) : std::nullopt) {
    const Value in_memory = reshape(permute(contents, *order), permuted(whole_shape, storage_->order));
    whole = permute(in_memory, inverse(storage_->order));
  } else if (element_count(shape_) != 0) {
    whole = scatter(whole, contents, index_, {});
  }
}

Value Alias::stand_in() const { return storage_->contents.builder->add(Prim::Input, dtype(), shape_, {}); }

Alias Alias::viewed(Value view_of_stand_in) const {
  const IndexMap map = index_map_of(view_of_stand_in);
  Alias result = *this;
  result.shape_ = view_of_stand_in.shape();
  for (Expr& position : result.index_) position = substitute_axes(position, map);
  const Expr position = dot(map, strides_);
  auto strides = strides_of(position, result.shape_);
  if (!strides) strides = strides_for(result.shape_);
  result.strides_ = strides.value_or(dense_strides(result.shape_));
  result.offset_ = offset_ + at_origin(position, result.shape_);
  return result;
}

// Axes that follow each other in memory form a run. A view may divide each run anew, but not join two.
std::optional<std::vector<Expr>> Alias::strides_for(const Shape& shape) const {
  if (element_count(shape_) == 0) return dense_strides(shape);
  struct Run {
    Expr count, stride;
  };
  std::vector<Run> runs;
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    if (shape_[axis] == 1) continue;
    const bool follows = !runs.empty() && runs.back().stride == strides_[axis] * shape_[axis];
    if (!follows) runs.push_back({1, 0});
    runs.back() = {runs.back().count * shape_[axis], strides_[axis]};
  }
  std::vector<Expr> strides(shape.size());
  Expr covered = 1;
  for (size_t axis = shape.size(); axis-- > 0 && !runs.empty();) {
    strides[axis] = runs.back().stride * covered;
    covered = covered * shape[axis];
    if (runs.size() == 1 || covered != runs.back().count) continue;
    runs.pop_back();
    covered = 1;
  }
  return runs.size() <= 1 ? std::optional(strides) : std::nullopt;
}

Alias Alias::reshaped(const Shape& shape) const {
  if (shape == shape_) return *this;
  if (strides_for(shape)) return viewed(reshape(stand_in(), shape));
  return copied_as(Alias(reshape(read(), shape), std::vector<int>{}),
                   [](const Alias& source, const Alias& copy) { return source.strides_for(copy.shape_).has_value(); });
}

Alias Alias::at_sizes_of_one(const std::vector<Expr>& symbols) const {
  Alias result = *this;
  for (std::vector<Expr>* sizes : {&result.shape_, &result.strides_}) {
    for (Expr& size : *sizes) {
      size = substitute(size, [&](const Atom& atom) {
        const auto is_it = [&](const Expr& symbol) { return depends_on(symbol, atom.kind, atom.id); };
        return std::ranges::any_of(symbols, is_it) ? std::optional(Expr(1)) : std::nullopt;
      });
    }
  }
  return result;
}

Alias Alias::copied_as(Alias copy, const std::function<bool(const Alias&, const Alias&)>& is_view) const {
  constexpr size_t kMostSymbols = 6;  // each set of them is tried
  std::vector<Expr> symbols;
  for_each_atom(element_count(shape_), [&](const Atom& atom) {
    if (atom.kind != Atom::Kind::Symbol || atom.range.min > 1 || symbols.size() == kMostSymbols) return;
    const Expr symbol = Expr::symbol(atom.id, atom.range.min, atom.range.max);
    if (std::ranges::count(symbols, symbol) == 0) symbols.push_back(symbol);
  });
  for (unsigned set = 1; set < 1U << symbols.size(); ++set) {
    std::vector<Expr> ones;
    Expr distance = 0;
    for (size_t i = 0; i < symbols.size(); ++i) {
      if ((set >> i & 1U) == 0) continue;
      ones.push_back(symbols[i]);
      distance = distance + max(symbols[i] - 1, 1 - symbols[i]);
    }
    if (!is_view(at_sizes_of_one(ones), copy.at_sizes_of_one(ones))) continue;
    storage_->twins.emplace_back(copy.storage_, distance);
    copy.storage_->twins.emplace_back(storage_, distance);
  }
  return copy;
}

Alias Alias::restrided(const Shape& shape, const std::vector<Expr>& strides, const Expr& offset) const {
  if (!storage_->is_dense) fail(ErrorKind::Unsupported, "it reads the memory behind a tensor that is not dense");
  if (strides.size() != shape.size()) fail(ErrorKind::InvalidArgument, "it needs one stride for each axis");
  Builder& builder = *storage_->contents.builder;
  const Shape whole = storage_->contents.shape();
  Expr last = offset;
  require_at_most(builder, 0, offset);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    require_at_most(builder, 0, strides[axis]);
    last = last + (shape[axis] - 1) * strides[axis];
  }
  if (element_count(shape) != 0) require_at_most(builder, last + 1, element_count(whole));
  Alias result = *this;
  result.shape_ = shape;
  result.strides_ = strides;
  result.offset_ = offset;
  result.index_ = permuted(unflatten(offset + dot(axes_of(shape), strides), permuted(whole, storage_->order)),
                           inverse(storage_->order));
  return result;
}

}  // namespace cupola::lowering
