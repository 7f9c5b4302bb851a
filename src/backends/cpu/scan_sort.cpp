// The cores that walk along whole rows: Scan and Sort.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/kernel.hpp"

namespace cupola::cpu {
namespace {

// Floats scan in F64, as they do in PyTorch on the CPU.
template <class T>
void scan_row(Op op, void* row, int64_t length) {
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
  T* x = static_cast<T*>(row);
  auto total = static_cast<Total>(x[0]);
  for (int64_t i = 1; i < length; ++i) {
    if (op == Op::Add || op == Op::Mul) {
      total = op == Op::Add ? total + static_cast<Total>(x[i]) : total * static_cast<Total>(x[i]);
      x[i] = std::is_same_v<T, uint8_t> ? total != 0 : static_cast<T>(total);
    } else if (std::isnan(x[i - 1]) || (op == Op::Min ? x[i - 1] < x[i] : x[i - 1] > x[i])) {
      x[i] = x[i - 1];
    }
  }
}

template <class T>
void sort_row(bool descending, const void* row, int64_t length, int64_t* order) {
  const T* x = static_cast<const T*>(row);
  std::iota(order, order + length, 0);
  const auto less = [](T a, T b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
  std::stable_sort(order, order + length,
                   [&](int64_t a, int64_t b) { return descending ? less(x[b], x[a]) : less(x[a], x[b]); });
}

// Hands each row of x, widened to its compute type, to `finish` with its row of the result.
class RowJob final : public Job {
 public:
  using Finish = std::function<void(void* row, int64_t length, void* result)>;

  RowJob(Window x, Window result, Finish finish)
      : x_(std::move(x)),
        result_(std::move(result)),
        widen_(convert_routine(x_.dtype, compute_type(x_.dtype))),
        finish_(std::move(finish)) {}

  size_t scratch_bytes() const override { return x_.shape[1] * size_of(compute_type(x_.dtype)); }

  void run(const Call& call) const override {
    const int64_t length = x_.shape[1];
    if (length == 0) return;
    parallel_runs(x_.shape[0], 32 * length, [&](int64_t first, int64_t last, int thread) {
      for (int64_t row = first; row < last; ++row) {
        const Block wide{call.scratch_of(thread)};
        run_routine(widen_, 1, length, wide, x_.block(call, row * length, 0, 1));
        finish_(wide.data, length, result_.block(call, row * length, 0, 1).data);
      }
    });
  }

 private:
  Window x_, result_;
  Routine widen_;
  Finish finish_;
};

}  // namespace

std::unique_ptr<Job> make_scan_job(const Group& group, Sizes sizes) {
  const auto& core = std::get<ScanCore>(group.core);
  const Window x = Window::of(core.x, group, sizes), result = Window::of(core.result, group, sizes);
  const DType type = compute_type(x.dtype);
  const auto scan = type == DType::Bool  ? scan_row<uint8_t>
                    : type == DType::I64 ? scan_row<int64_t>
                    : type == DType::F32 ? scan_row<float>
                                         : scan_row<double>;
  const Routine narrow = convert_routine(type, result.dtype);
  return std::make_unique<RowJob>(x, result, [=, op = core.op](void* row, int64_t length, void* out) {
    scan(op, row, length);
    run_routine(narrow, 1, length, Block{out}, Block{row});
  });
}

std::unique_ptr<Job> make_sort_job(const Group& group, Sizes sizes) {
  const auto& core = std::get<SortCore>(group.core);
  const Window x = Window::of(core.x, group, sizes), result = Window::of(core.result, group, sizes);
  const DType type = compute_type(x.dtype);
  const auto sort = type == DType::Bool  ? sort_row<uint8_t>
                    : type == DType::I64 ? sort_row<int64_t>
                    : type == DType::F32 ? sort_row<float>
                                         : sort_row<double>;
  return std::make_unique<RowJob>(x, result,
                                  [sort, descending = core.descending](void* row, int64_t length, void* out) {
                                    sort(descending, row, length, static_cast<int64_t*>(out));
                                  });
}

}  // namespace cupola::cpu
