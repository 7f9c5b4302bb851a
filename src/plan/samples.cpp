#include "plan/samples.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "ir/rounding.hpp"
#include "platform/parallel.hpp"

namespace cupola {
namespace {

// Memory is filled by repeating one tile. Its length in words is a prime, so a kernel with a wrong stride or offset
// reads other values.
constexpr int64_t kWordBytes = 8;
constexpr int64_t kTileWords = 8191;
constexpr size_t kTileBytes = kTileWords * kWordBytes;

constexpr int64_t kWindows = 64;
constexpr int64_t kWindowLength = 8192;

// One element may be off by this many tolerances, relative to its own size and the RMS together.
constexpr double kElementSlack = 16;
// A value near a tie may round to either 8-bit integer. A tolerance of at least this allows for that.
constexpr double kSaturatedTolerance = 2.5e-2;

void repeat_tile(Backend& backend, std::span<std::byte> memory, const std::byte* tile) {
  const size_t tiles = memory.size() / kTileBytes, rest = memory.size() % kTileBytes;
  if (rest > 0) backend.upload(memory.data() + tiles * kTileBytes, tile, rest);
  if (tiles > 0) backend.upload(memory.data(), tile, kTileBytes);
  if (tiles > 1) {
    const std::array<int64_t, 2> shape{static_cast<int64_t>(tiles) - 1, kTileWords}, to{kTileWords, 1}, from{0, 1};
    backend.copy({memory.data() + kTileBytes, to}, {memory.data(), from}, shape, kWordBytes, nullptr);
    backend.synchronize(nullptr);
  }
}

double tolerance_of(DType dtype) {
  switch (dtype) {
    case DType::F8E4M3: return 1e-1;
    case DType::BF16: return 2e-2;
    case DType::F16: return 3e-3;
    case DType::F32: return 5e-5;
    case DType::F64: return 1e-11;
    default: return 0;
  }
}

bool may_use_tf32(const Core& core) {
  if (const auto* matmul = std::get_if<MatMulCore>(&core)) return matmul->allow_tf32;
  if (const auto* conv = std::get_if<ConvCore>(&core)) return conv->allow_tf32;
  return false;
}

// `measure(begin, end)` for each window's worth of elements, in parallel.
template <class Measure>
auto of_each_window(int64_t count, const Measure& measure) {
  std::vector<decltype(measure(0, 0))> parts(divide_up(count, kWindowLength));
  parallel_for(std::ssize(parts), [&](int64_t window, int /*thread*/) {
    parts[window] = measure(window * kWindowLength, std::min(count, (window + 1) * kWindowLength));
  });
  return parts;
}

}  // namespace

void fill_random(Backend& backend, std::span<std::byte> memory, DType dtype, uint32_t seed, int64_t integer_limit) {
  const auto count = static_cast<int64_t>(std::min(kTileBytes, memory.size()) / size_of(dtype));
  const Tensor tile = Tensor::allocate(dtype, {count});
  std::mt19937 random(seed);
  std::uniform_real_distribution<double> real(-1, 1);
  std::uniform_int_distribution<int64_t> integer(0, integer_limit - 1);
  std::bernoulli_distribution truth(0.75);
  for (int64_t i = 0; i < count; ++i) {
    if (is_float(dtype)) {
      tile.set(i, real(random) * (dtype == DType::F8E4M3 ? 32 : 1));
    } else {
      tile.set(i, dtype == DType::Bool ? int64_t{truth(random)} : integer(random));
    }
  }
  repeat_tile(backend, memory, tile.data.get());
}

void fill_poison(Backend& backend, std::span<std::byte> memory) {
  repeat_tile(backend, memory, std::vector<std::byte>(kTileBytes, kPoison).data());
}

Tensor read_sample(Backend& backend, std::span<const std::byte> memory, DType dtype) {
  const auto element = static_cast<int64_t>(size_of(dtype));
  const int64_t count = std::ssize(memory) / element;
  Tensor sample = Tensor::allocate(dtype, {std::min(count, kWindows * kWindowLength)});
  if (sample.count() == count) {
    if (count > 0) backend.download(sample.data.get(), memory.data(), sample.bytes());
    return sample;
  }
  const int64_t window_bytes = kWindowLength * element;
  for (int64_t window = 0; window < kWindows; ++window) {
    const int64_t start = (count - kWindowLength) * window / (kWindows - 1);
    backend.download(sample.data.get() + window * window_bytes, memory.data() + start * element, window_bytes);
  }
  return sample;
}

double tolerance_of(const Group& group) {
  // TF32 has the mantissa of F16.
  double tolerance = may_use_tf32(group.core) ? tolerance_of(DType::F16) : 0;
  for (const Group& earlier : group.before) tolerance = std::max(tolerance, tolerance_of(earlier));
  for (const Slot& slot : group.slots) tolerance = std::max(tolerance, tolerance_of(slot.dtype));
  for (const Instruction& instruction : group.program.code) {
    const bool casts = instruction.code == Instruction::Code::Cast;
    tolerance = std::max(tolerance, tolerance_of(casts ? instruction.narrow : instruction.type));
    if (instruction.code == Instruction::Code::Saturate) tolerance = std::max(tolerance, kSaturatedTolerance);
  }
  if (is_narrow(group) && group.program.code.empty()) tolerance = std::max(tolerance, kSaturatedTolerance);
  return tolerance;
}

ExpectedSample::ExpectedSample(Tensor sample) : sample_(std::move(sample)) {
  if (!is_float(sample_.dtype)) return;
  const auto measure = [&](int64_t begin, int64_t end) {
    double squares = 0, finite = 0;
    for (int64_t i = begin; i < end; ++i) {
      const double value = as_double(sample_.at(i));
      if (!std::isfinite(value)) continue;
      squares += value * value;
      ++finite;
    }
    return std::pair(squares, finite);
  };
  double squares = 0, finite = 0;
  for (const auto& part : of_each_window(sample_.count(), measure)) {
    squares += part.first;
    finite += part.second;
  }
  norm_ = std::sqrt(squares);
  rms_ = std::sqrt(squares / std::max(finite, 1.0));
}

std::optional<std::string> ExpectedSample::difference(const Tensor& actual, double tolerance) const {
  const auto element = static_cast<int64_t>(size_of(sample_.dtype));
  const std::byte* const bytes = sample_.data.get();
  struct Errors {
    double squares = 0;
    std::optional<std::string> outlier;
  };
  const auto compare = [&](int64_t begin, int64_t end) {
    Errors errors;
    for (int64_t i = begin; !errors.outlier; ++i) {
      // Most elements have the same bits, and need no conversion.
      const auto at = std::mismatch(bytes + i * element, bytes + end * element, actual.data.get() + i * element);
      i = (at.first - bytes) / element;
      if (i == end) break;
      const double want = as_double(sample_.at(i)), got = as_double(actual.at(i));
      if (std::isnan(want) && std::isnan(got)) continue;
      const double error = std::abs(got - want);
      if (is_integer(sample_.dtype) && is_quantised(sample_.dtype) && tolerance >= kSaturatedTolerance && error <= 1)
        continue;
      const bool close = is_float(sample_.dtype) && std::isfinite(error) &&
                         error <= kElementSlack * tolerance * (std::abs(want) + rms_);
      if (!close) errors.outlier = fmt::format("sample {} of {} is {}, not {}", i, sample_.count(), got, want);
      errors.squares += error * error;
    }
    return errors;
  };
  double squares = 0;
  for (const Errors& errors : of_each_window(sample_.count(), compare)) {
    if (errors.outlier) return errors.outlier;
    squares += errors.squares;
  }
  if (std::sqrt(squares) <= tolerance * norm_) return std::nullopt;
  return fmt::format("its relative error is {:.2g}, above {:.2g}", std::sqrt(squares) / norm_, tolerance);
}

}  // namespace cupola
