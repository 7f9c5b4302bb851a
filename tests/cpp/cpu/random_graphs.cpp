#include "cpu/random_graphs.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

namespace cupola::testing {
namespace {

constexpr int64_t kMostElements = 40000;

class RandomGraph {
 public:
  RandomGraph(Model& model, uint32_t seed)
      : model_(model),
        random_(seed),
        dtype_(pick<DType>({DType::F32, DType::F32, DType::F64, DType::I32, DType::I64})) {}

  void define() {
    Shape shape;
    for (int rank = 1 + below(4); rank > 0; --rank) {
      const int64_t size = pick<int64_t>({1, 2, 3, 4, 7, 12, 16, 33, 70, 300, 2500, 9001});
      if (count(shape) * size > kMostElements) continue;
      shape.push_back(below(5) == 0 ? model_.size({size, 1 + below(size)}) : Expr(size));
    }
    Value x = fresh(shape);
    for (int steps = 2 + below(6); steps > 0; --steps) {
      const Value next = step(x);
      if (count(next.shape()) > 4 * kMostElements) continue;
      if (below(8) == 0) model_.output(x);
      x = next;
    }
    model_.output(x);
  }

 private:
  int below(int64_t limit) { return static_cast<int>(random_() % limit); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }
  int64_t count(const Shape& shape) const { return evaluate(element_count(shape), model_.runs[0]); }
  Value fresh(const Shape& shape) { return cast(model_.input(DType::I16, shape, {-9, 9}), dtype_); }
  // Keeps sums within what F32 holds exactly.
  Value bounded(Value x) { return apply(Op::Rem, {x, fill_like(x, int64_t{23})}); }

  Shape thinned(Shape shape) {
    for (Expr& size : shape) size = below(2) == 0 ? 1 : size;
    return shape;
  }

  Value reduced(Value x) {
    std::vector<int> axes;
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (below(2) == 0 || (axes.empty() && axis == x.rank() - 1)) axes.push_back(axis);
    }
    const Value first = bounded(reduce(pick({Op::Add, Op::Add, Op::Max, Op::Min}), x, axes));
    if (below(3) == 0) return first;
    const Value centred = bounded(x - first);
    return below(2) == 0 ? centred : centred + bounded(reduce(Op::Add, centred, axes));
  }

  Value reshaped(Value x, int axis) {
    Shape shape = x.shape();
    const int64_t factor = pick<int64_t>({2, 3, 4});
    if (const auto rest = exact_div(shape[axis], factor); rest && x.rank() < 5) {
      shape[axis] = factor;
      shape.insert(shape.begin() + axis + below(2), *rest);
    } else if (axis > 0) {
      shape[axis - 1] = shape[axis - 1] * shape[axis];
      shape.erase(shape.begin() + axis);
    }
    return reshape(x, shape);
  }

  Value indexed(Value x, int axis) {
    Shape shape = x.shape();
    shape[axis] = 1 + below(20);
    IndexMap index = axes_of(shape);
    index[axis] = Expr::value(0, x.size(axis));
    const Value raw = model_.input(DType::I64, thinned(shape), {0, 9999});
    const Value indices = apply(Op::Rem, {raw, model_.builder.index({}, x.size(axis))});
    if (below(2) == 0) return gather(x, shape, index, {indices});
    const Value updates = broadcast_to(fresh(thinned(shape)), shape);
    return bounded(scatter(x, updates, index, {indices}, pick({Op::Add, Op::Max})));
  }

  Value multiplied(Value x) {
    const int64_t columns = pick<int64_t>({1, 5, 24, 96});
    if (!x.size(-1).is_constant() || count(x.shape()) * columns > 50 * kMostElements) return x;
    Shape shape = x.shape();
    const int64_t depth = std::exchange(shape.back(), 1).constant();
    const Value weights = cast(model_.constant(DType::I8, {1, columns, depth}, {-2, 2}), dtype_);
    const Value product = matmul(reshape(x, {1, element_count(shape), depth}), weights);
    shape.back() = columns;
    return bounded(reshape(product, shape));
  }

  Value step(Value x) {
    const int axis = below(x.rank());
    switch (below(13)) {
      case 0: return bounded(apply(pick({Op::Add, Op::Mul, Op::Max}), {x, fresh(thinned(x.shape()))}));
      case 1: return select(apply(Op::Less, {fresh(thinned(x.shape())), fresh(thinned(x.shape()))}), x, fresh({}));
      case 2:
      case 3: {
        std::vector<int> order(x.rank());
        std::iota(order.begin(), order.end(), 0);
        for (int i = 1; i < x.rank(); ++i) std::swap(order[i], order[below(i + 1)]);
        return permute(x, order);
      }
      case 4: return reshaped(x, axis);
      case 5:
        return below(2) == 0 ? slice(x, axis, 0, ceil_div(x.size(axis), 2), 2)
                             : slice(x, axis, x.size(axis) - 1, x.size(axis), -1);
      case 6: {
        Shape before(x.rank()), after(x.rank());
        before[axis] = below(3);
        after[below(x.rank())] = below(3);
        return pad(x, before, after, round_to(dtype_, int64_t{5}));
      }
      case 7: return concat(std::vector{x, below(2) == 0 ? -x : fresh(x.shape())}, axis);
      case 8: return indexed(x, axis);
      case 9: return multiplied(x);
      case 10: {
        Shape shape = x.shape();
        if (x.rank() < 5) shape.insert(shape.begin(), 3);
        return broadcast_to(x, shape);
      }
      default: return reduced(x);
    }
  }

  Model& model_;
  std::mt19937 random_;
  DType dtype_;
};

}  // namespace

void define_random_graph(Model& model, uint32_t seed) { RandomGraph(model, seed).define(); }

}  // namespace cupola::testing
