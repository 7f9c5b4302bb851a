#include "precision/batches.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "backends/cpu/routines.hpp"
#include "ir/error.hpp"
#include "runtime/signature.hpp"

namespace cupola::precision {
namespace {

Tensor converted(const Tensor& tensor, DType dtype) {
  if (tensor.dtype == dtype) return tensor;
  const DType wide = compute_type(tensor.dtype);
  if (tensor.dtype != wide && dtype != wide) return converted(converted(tensor, wide), dtype);
  Tensor result = Tensor::allocate(dtype, tensor.shape);
  if (tensor.count() > 0) {
    cpu::run_routine(cpu::convert_routine(tensor.dtype, dtype), 1, tensor.count(), {result.data.get()},
                     cpu::Block{tensor.data.get()});
  }
  return result;
}

int64_t samples_in(const Batch& batch) { return batch.empty() || batch[0].shape.empty() ? 1 : batch[0].shape[0]; }

Tensor fit_tensor(Tensor tensor, const Port& port) {
  if (is_float(tensor.dtype) != is_float(port.dtype)) {
    fail(ErrorKind::InvalidArgument, "{} is {}, but the model takes {}", port.label, name_of(tensor.dtype),
         name_of(port.dtype));
  }
  // A data set gives one sample at a time.
  if (tensor.shape.size() + 1 == port.shape.size()) tensor.shape.insert(tensor.shape.begin(), 1);
  // An infinity may be a mask. Where it is not, the ranges show it.
  if (is_float(tensor.dtype) && std::ranges::any_of(as_floats(tensor), [](float x) { return std::isnan(x); })) {
    fail(ErrorKind::InvalidArgument, "{} holds a NaN", port.label);
  }
  return converted(tensor, port.dtype);
}

// Cuts runs of batches into ones of the first input's usual size. The last of a run is filled by starting over.
class Regrouper {
 public:
  explicit Regrouper(std::span<const Port> ports) : ports_(ports) {}

  void add(Batch batch) {
    if (!needs_regrouping(batch)) return done_.push_back(std::move(batch));
    if (!run_.empty() && !are_alike(run_[0], batch)) end_run();
    run_.push_back(std::move(batch));
  }

  std::vector<Batch> finish() {
    end_run();
    return std::move(done_);
  }

 private:
  // An export may give a mask's batch a symbol of its own, so the same range will do.
  bool is_batched(size_t input) const {
    const auto range = [](const Port& port) { return std::array{port.min[0], port.opt[0], port.max[0]}; };
    return !ports_[input].shape.empty() && range(ports_[input]) == range(ports_[0]);
  }

  bool needs_regrouping(const Batch& batch) const {
    if (ports_.empty() || ports_[0].shape.empty() || ports_[0].opt[0] < 1) return false;
    const int64_t samples = samples_in(batch);
    for (size_t i = 0; i < batch.size(); ++i) {
      if (is_batched(i) && (batch[i].shape.empty() || batch[i].shape[0] != samples)) return false;
    }
    return samples < ports_[0].min[0] || (ports_[0].max[0] >= 0 && samples > ports_[0].max[0]);
  }

  bool are_alike(const Batch& a, const Batch& b) const {
    for (size_t i = 0; i < a.size(); ++i) {
      if (!is_batched(i) || !std::ranges::equal(std::span(a[i].shape).subspan(1), std::span(b[i].shape).subspan(1))) {
        return false;
      }
    }
    return true;
  }

  void end_run() {
    std::vector<std::pair<const Batch*, int64_t>> samples;
    for (const Batch& batch : run_) {
      for (int64_t row = 0; row < samples_in(batch); ++row) samples.emplace_back(&batch, row);
    }
    for (size_t first = 0; first < samples.size(); first += ports_[0].opt[0]) {
      Batch& batch = done_.emplace_back(run_[0]);
      for (size_t i = 0; i < batch.size(); ++i) {
        if (!is_batched(i)) continue;
        const int64_t size = batch[i].shape[0] = ports_[0].opt[0];
        batch[i] = Tensor::allocate(batch[i].dtype, batch[i].shape);
        const size_t bytes = batch[i].bytes() / size;
        for (int64_t row = 0; row < size; ++row) {
          const auto [from, position] = samples[(first + row) % samples.size()];
          std::copy_n((*from)[i].data.get() + position * bytes, bytes, batch[i].data.get() + row * bytes);
        }
      }
    }
    run_.clear();
  }

  std::span<const Port> ports_;
  std::vector<Batch> run_, done_;
};

}  // namespace

std::vector<Batch> fit_batches(const Graph& graph, std::span<const Batch> batches, std::string_view what) {
  const Signature signature(graph, kHost);
  const std::span<const Port> ports = signature.inputs();
  Regrouper regrouper(ports);
  for (size_t number = 0; number < batches.size(); ++number) {
    try {
      if (batches[number].size() < ports.size()) {
        fail(ErrorKind::InvalidArgument, "it has {} tensors, but the model takes {}", batches[number].size(),
             ports.size());
      }
      Batch batch;
      for (size_t i = 0; i < ports.size(); ++i) batch.push_back(fit_tensor(batches[number][i], ports[i]));
      if (samples_in(batch) > 0) regrouper.add(std::move(batch));
    } catch (const Error& error) {
      fail(error.kind(), "{} {}: {}", what, number, error.what());
    }
  }
  std::vector<Batch> fitted = regrouper.finish();
  for (Batch& batch : fitted) {
    std::vector<TensorRef> inputs;
    for (Tensor& tensor : batch) {
      inputs.push_back({tensor.data.get(), kHost, static_cast<int32_t>(tensor.shape.size()),
                        external_dtype(tensor.dtype), tensor.shape.data()});
    }
    try {
      signature.check_inputs(inputs);
    } catch (const Error& error) {
      fail(error.kind(), "a {} does not fit the model: {}", what, error.what());
    }
  }
  return fitted;
}

std::vector<Batch> some_of(std::span<const Batch> batches, int64_t samples) {
  if (batches.empty()) return {};
  const size_t count = std::min<size_t>(divide_up(samples, samples_in(batches[0])), batches.size());
  std::vector<Batch> chosen;
  for (size_t i = 0; i < count; ++i) chosen.push_back(batches[i * batches.size() / count]);
  return chosen;
}

Split split_for_judging(std::span<const Batch> batches) {
  Split split;
  for (size_t i = 0; i < batches.size(); ++i) {
    ((batches.size() - i) % 4 == 1 ? split.judging : split.setting).push_back(batches[i]);
  }
  return split;
}

std::vector<float> as_floats(const Tensor& tensor) {
  const Tensor floats = converted(tensor, DType::F32);
  std::vector<float> values(floats.count());
  if (!values.empty()) std::memcpy(values.data(), floats.data.get(), floats.bytes());
  return values;
}

}  // namespace cupola::precision
