#include <algorithm>
#include <map>
#include <random>

#include "cpu/random_graphs.hpp"

namespace cupola::testing {
namespace {

using enum DType;

// Each layer takes an earlier result of [batch, tokens, channels], and adds its own.
class RandomLayers {
 public:
  RandomLayers(Model& model, uint32_t seed) : model_(model), random_(seed) {
    batch_ = one_in(3) ? model_.size({2, 1, below(4)}) : Expr(1 + below(2));
    tokens_ = one_in(3) ? model_.size({3, below(2), 1}) : Expr(pick({1, 2, 4}));
  }

  void define() {
    results_ = {fresh({batch_, tokens_, 8})};
    for (int layers = 1 + below(5); layers > 0; --layers) results_.push_back(shown(layer(earlier())));
    for (const Value result : std::span(results_).subspan(1)) {
      if (result.id == results_.back().id || one_in(2)) model_.output(result);
    }
  }

 private:
  int below(int64_t limit) { return static_cast<int>(random_() % limit); }
  bool one_in(int count) { return below(count) == 0; }
  int pick(std::initializer_list<int> choices) { return choices.begin()[below(std::ssize(choices))]; }
  Value earlier() { return results_[below(std::ssize(results_))]; }
  Value fresh(const Shape& shape) { return cast(model_.input(I16, shape, {-9, 9}), F32); }
  // Keeps sums within what F32 holds exactly.
  static Value bounded(Value x) { return apply(Op::Rem, {x, fill_like(x, int64_t{23})}); }

  Value shown(Value x) {
    if (one_in(10)) model_.output(x);
    return x;
  }

  Value linear(Value x, int64_t columns) {
    Shape shape = x.shape();
    const int64_t depth = shape.back().constant();
    Value& weights = weights_[{columns, depth}];
    if (!weights || one_in(2)) {
      Tensor tensor = make_tensor(F32, {1, columns, depth}, {-2, 2}, random_());
      for (int64_t i = 0; i < tensor.count(); ++i) tensor.set(i, static_cast<int64_t>(as_double(tensor.at(i)) * 2));
      weights = model_.builder.constant(tensor);
    }
    shape.back() = 1;
    const Value product = matmul(reshape(x, {1, element_count(shape), depth}), weights);
    shape.back() = columns;
    Value result = reshape(product, shape);
    if (one_in(2)) result = result + fresh({columns});
    if (one_in(8)) {
      const Value row = model_.input(I64, {1}, {0, 2});
      result = result + gather(fresh({3, columns}), {columns}, {Expr::value(0, 3), Expr::axis(0, columns)}, {row});
    }
    return shown(bounded(result));
  }

  Value flattened(Value x) const {
    return reshape(x, {batch_, tokens_, element_count(std::span(x.node().shape).subspan(2))});
  }

  Value gate(Value x) {
    const int64_t blocks = 1 + below(3), width = pick({1, 4, 4, 6, 8}), runs = pick({2, 2, 2, 3, 4});
    const Value parts = reshape(linear(x, blocks * runs * width), {batch_, tokens_, blocks, runs, width});
    const int first = below(runs);
    const Value a = shown(bounded(slice(parts, 3, first, 1) * fresh({width})));
    const Value b = slice(parts, 3, (first + pick({1, 1, 2})) % runs, 1);
    return flattened(bounded(a * b - (one_in(3) ? a : b)));
  }

  // Along the last axis of four, whole or in part, by halves or by neighbours.
  Value rotated(Value x, const Shape& angles) {
    const int64_t depth = x.size(3).constant(), turned = one_in(3) ? depth / 2 : depth, half = turned / 2;
    const bool by_halves = !one_in(4);
    const Value head = slice(x, 3, 0, turned);
    const Value a = slice(head, 3, 0, half, by_halves ? 1 : 2);
    const Value b = slice(head, 3, by_halves ? half : 1, half, by_halves ? 1 : 2);
    const bool whole_tables = one_in(2);
    Shape table = angles;
    table.push_back(whole_tables ? turned : half);
    const Value cos = fresh(table), sin = fresh(table);
    const Value result = bounded(whole_tables ? head * cos + concat(std::vector{-b, a}, 3) * sin
                                              : concat(std::vector{a * cos - b * sin, b * cos + a * sin}, 3));
    return turned == depth ? result : concat(std::vector{result, slice(x, 3, turned, depth - turned)}, 3);
  }

  // Writes `x` into a state at a position along `axis`, and reads it back from there.
  Value cached(Value x, int axis) {
    Shape shape = x.shape();
    shape[axis] = shape[axis] + 2;
    const Value state = model_.input(F32, shape, {5, 5});
    const int input = static_cast<int>(model_.graph.inputs.size()) - 1;
    IndexMap index = axes_of(x.shape());
    index[axis] = index[axis] + Expr::value(0, 3);
    const Value updated = scatter(state, x, index, {model_.input(I64, {1, 1, 1, 1}, {0, 2})});
    model_.graph.updates.push_back({input, updated.id});
    if (one_in(4)) x = x + slice(state, axis, 1, x.size(axis));
    if (one_in(2)) model_.output(updated);
    return bounded(x + slice(updated, axis, below(3), x.size(axis)));
  }

  Value rotary(Value x) {
    const int64_t depth = pick({8, 8, 16, 12}), counts[] = {1 + below(3), 1 + below(2), below(3)};
    const Value packed = linear(x, (counts[0] + counts[1] + counts[2]) * depth);
    const bool heads_first = one_in(2);
    std::vector<Value> parts;
    int64_t start = 0;
    for (const int64_t count : counts) {
      if (count == 0) continue;
      Value part = reshape(slice(packed, 2, start, count * depth), {batch_, tokens_, count, depth});
      start += count * depth;
      if (one_in(6)) part = part - reduce(Op::Max, part, {3});
      if (one_in(6)) part = bounded(part * fresh({depth}));
      if (heads_first) part = permute(part, std::vector{0, 2, 1, 3});
      if (parts.size() < 2) part = shown(rotated(part, heads_first ? Shape{tokens_} : Shape{tokens_, 1}));
      if (!parts.empty() && one_in(2)) part = cached(part, heads_first ? 2 : 1);
      part = flattened(heads_first ? permute(part, std::vector{0, 2, 1, 3}) : part);
      parts.push_back(one_in(2) ? linear(part, 8) : part);
    }
    return concat(parts, 2);
  }

  Value excitation(Value x) {
    x = linear(x, pick({8, 12}));
    const Value sums = shown(bounded(reduce(Op::Add, x, {1})));
    const Value hidden = linear(sums, pick({1, 4, 8}));
    const Value gates = linear(hidden, x.size(2).constant());
    if (one_in(6)) return select(apply(Op::Less, {gates, fill_like(gates, 0.0)}), x, -x);
    return bounded(one_in(6) ? x * gates + sums : x * gates);
  }

  Value layer(Value x) {
    switch (below(8)) {
      case 0:
      case 1: return gate(x);
      case 2:
      case 3: return rotary(x);
      case 4:
      case 5: return excitation(x);
      default: {
        const Value first = linear(x, 8), second = linear(earlier(), 8);
        return one_in(2) ? bounded(first * second) : concat(std::vector{first, x, second}, 2);
      }
    }
  }

  Model& model_;
  std::mt19937 random_;
  Expr batch_, tokens_;
  std::vector<Value> results_;
  std::map<std::pair<int64_t, int64_t>, Value> weights_;
};

}  // namespace

void define_random_layers(Model& model, uint32_t seed) { RandomLayers(model, seed).define(); }

}  // namespace cupola::testing
