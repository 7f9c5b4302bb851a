// Calibrators for INT8 and FP8, under Torch-TensorRT's names. See docs/precision.md.
#pragma once

#include <cupola/torch.hpp>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

// Programs choose an algorithm by these names. Only the names are needed.
namespace nvinfer1 {
class IInt8MinMaxCalibrator;
class IInt8EntropyCalibrator;
class IInt8EntropyCalibrator2;
class IInt8LegacyCalibrator;
}  // namespace nvinfer1

namespace cupola::ptq {

using MinMax = nvinfer1::IInt8MinMaxCalibrator;
using Entropy = nvinfer1::IInt8EntropyCalibrator2;
using Percentile = nvinfer1::IInt8LegacyCalibrator;

namespace detail {

template <class Algorithm>
const char* name_of() {
  constexpr bool kIsEntropy =
      std::is_same_v<Algorithm, Entropy> || std::is_same_v<Algorithm, nvinfer1::IInt8EntropyCalibrator>;
  static_assert(kIsEntropy || std::is_same_v<Algorithm, MinMax> || std::is_same_v<Algorithm, Percentile>,
                "the algorithm is MinMax, Entropy or Percentile");
  return kIsEntropy ? "entropy" : std::is_same_v<Algorithm, MinMax> ? "min_max" : "percentile";
}

inline void give(const at::Tensor& input, const Calibrator::Take& take) { take({input}); }
inline void give(const std::vector<at::Tensor>& inputs, const Calibrator::Take& take) { take(inputs); }
// A torch::data::Example, and a batch of them that has not been stacked.
template <class Example>
auto give(const Example& example, const Calibrator::Take& take) -> decltype(give(example.data, take)) {
  give(example.data, take);
}
template <class Example>
void give(const std::vector<Example>& examples, const Calibrator::Take& take) {
  for (const Example& example : examples) give(example, take);
}

template <class Loader>
std::shared_ptr<Loader> shared(std::unique_ptr<Loader> loader) {
  return loader;
}
template <class Loader>
std::shared_ptr<Loader> shared(std::shared_ptr<Loader> loader) {
  return loader;
}
template <class Loader>
std::shared_ptr<Loader> shared(Loader loader) {
  return std::make_shared<Loader>(std::move(loader));
}

}  // namespace detail

// `loader` is what torch::data::make_data_loader gives, or any range of tensors or of vectors of them. What calibration
// finds is written to `cache_path`, unless that is empty. With `use_cache`, a cache that exists is read instead.
template <class Algorithm = MinMax, class Loader>
std::shared_ptr<const Calibrator> make_int8_calibrator(Loader loader, const std::string& cache_path = "",
                                                       bool use_cache = false) {
  const auto read = [batches = detail::shared(std::move(loader))](const Calibrator::Take& take) {
    for (const auto& batch : *batches) detail::give(batch, take);
  };
  return std::make_shared<Calibrator>(Calibrator{read, cache_path, use_cache, detail::name_of<Algorithm>()});
}

template <class Algorithm = MinMax>
std::shared_ptr<const Calibrator> make_int8_cache_calibrator(const std::string& cache_path) {
  return std::make_shared<Calibrator>(Calibrator{nullptr, cache_path, true, detail::name_of<Algorithm>()});
}

}  // namespace cupola::ptq
