#include <array>
#include <cmath>
#include <random>

#include "cpu/random_graphs.hpp"

namespace cupola::testing {

// The NaN must reach only the results whose window and group hold it.
void define_random_convolution(Model& model, uint32_t seed) {
  std::mt19937 random(seed);
  const auto pick = [&](const std::vector<int64_t>& from) { return from[random() % from.size()]; };
  const int64_t axes = pick({2, 2, 2, 3}), groups = pick({1, 1, 3, 19, 37});
  const bool depthwise = groups > 1 && pick({0, 1}) == 1;
  const int64_t inputs = depthwise ? 1 : pick({1, 2, 3, 4, groups > 3 ? 8 : 17});
  const int64_t outputs = depthwise ? 1 : pick({1, 2, 4, 8, groups > 3 ? 3 : 21});
  Shape image = {pick({1, 2})};
  std::vector<int64_t> filter = {groups * outputs};
  ConvAttr attr{.groups = groups};
  for (int64_t axis = 0; axis < axes; ++axis) {
    filter.push_back(axis + 1 < axes ? pick({1, 2, 3}) : pick({1, 2, 3, 3, 5, 7, 9}));
    attr.stride.push_back(pick({1, 1, 2, 3}));
    attr.dilation.push_back(pick({1, 1, 1, 3}));
    attr.pad_before.push_back(pick({0, 1, axis + 1 < axes ? 2 : 8}));
    attr.pad_after.push_back(pick({0, 1, 3}));
    const int64_t least =
        (filter.back() - 1) * attr.dilation.back() + 1 - attr.pad_before.back() - attr.pad_after.back();
    image.emplace_back(std::max<int64_t>(least, 1) +
                       (axis + 1 < axes ? pick({0, 2, 5, axes == 2 ? 17 : 1}) : pick({0, 6, 15, 29})));
  }
  image.emplace_back(groups * inputs);
  filter.push_back(inputs);
  Value y = conv(model.input(DType::F32, image, {-1, 1, {double{NAN}}}), model.weight(DType::F32, filter), attr);
  y = y + model.constant(DType::F32, {groups * outputs});
  if (pick({0, 1}) == 1) y = y + model.input(DType::F32, y.shape());
  model.output(std::array{y, -y, apply(Op::Max, {y, fill_like(y, 0.0)}), y * apply(Op::Sigmoid, {y})}[random() % 4]);
}

}  // namespace cupola::testing
