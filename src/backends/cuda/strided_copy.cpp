#include "backends/cuda/strided_copy.hpp"

#include <algorithm>
#include <cstdlib>

#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

constexpr size_t kMaxRank = 26;  // PyTorch's limit on a GPU, and the bytes of an element
constexpr int64_t kWidestUnit = 16;
constexpr unsigned kThreads = 256;
constexpr int64_t kBlocksPerMultiprocessor = 16;

struct Axis {
  int64_t extent, to_stride, from_stride;  // strides in bytes
};

// As few axes as possible, in the order of the destination, innermost first. The first is a run of bytes.
std::vector<Axis> merged_axes(StridedMemory to, StridedMemory from, std::span<const int64_t> shape, int64_t element) {
  std::vector<Axis> axes;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] > 1) axes.push_back({shape[i], to.strides[i] * element, from.strides[i] * element});
  }
  std::ranges::stable_sort(axes, {}, [](const Axis& axis) { return std::abs(axis.to_stride); });
  std::vector<Axis> merged = {{element, 1, 1}};
  for (const Axis& axis : axes) {
    Axis& inner = merged.back();
    if (axis.to_stride == inner.extent * inner.to_stride && axis.from_stride == inner.extent * inner.from_stride) {
      inner.extent *= axis.extent;
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

}  // namespace

StridedCopy::StridedCopy(const Gpu& gpu)
    : multiprocessors_(gpu.multiprocessors),
      function_(compile(gpu, fmt::format("constexpr int kMaxRank = {};\n#include \"strided_copy.cuh\"\n", kMaxRank),
                        "strided_copy")) {}

void StridedCopy::enqueue(Launcher& launcher, StridedMemory to, StridedMemory from, std::span<const int64_t> shape,
                          size_t element_bytes) const {
  if (std::ranges::find(shape, 0) != shape.end()) return;
  std::vector<Axis> axes = merged_axes(to, from, shape, static_cast<int64_t>(element_bytes));
  if (axes.size() > kMaxRank) fail(ErrorKind::Unsupported, "Cannot copy a strided tensor of {} axes", shape.size());

  // The unit is the largest power of two that divides every address.
  int64_t bits =
      kWidestUnit | axes[0].extent | reinterpret_cast<intptr_t>(to.data) | reinterpret_cast<intptr_t>(from.data);
  for (size_t i = 1; i < axes.size(); ++i) bits |= axes[i].to_stride | axes[i].from_stride;
  const int64_t unit = bits & -bits;
  axes[0] = {axes[0].extent / unit, unit, unit};
  if (axes[0].extent == 1) axes.erase(axes.begin());
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.extent;

  Arguments arguments;
  arguments.add(to.data);
  arguments.add(from.data);
  arguments.add(count);
  arguments.add(static_cast<int>(unit));
  arguments.add(static_cast<int>(axes.size()));
  std::array<Axis, kMaxRank> padded{};
  std::ranges::copy(axes, padded.begin());
  arguments.add(padded);
  const int64_t blocks = std::min((count + kThreads - 1) / kThreads, multiprocessors_ * kBlocksPerMultiprocessor);
  launcher.launch(*function_, {.blocks = {static_cast<unsigned>(blocks), 1, 1}, .threads = kThreads}, arguments);
}

}  // namespace cupola::cuda
