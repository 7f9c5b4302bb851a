// A converter and a plugin for the operators that operators.py defines:
//
//   cupola compile model.pt2 model.cupola --custom-converters libexample_extensions.so
#include <algorithm>
#include <cupola/extend.hpp>

#ifdef EXAMPLE_WITH_CUDA
// In moving_median.cu. It returns null, or why the launch failed.
const char* launch_moving_median(const float* x, float* y, int64_t count, int64_t length, int64_t window, void* stream);
#endif

namespace {

cupola::Value swiglu(const cupola::Call& call) {
  const cupola::Value x = call["x"], half = floor_div(x.size(-1), 2);
  const cupola::Value gate = call("aten::narrow", x, -1, 0, half), up = call("aten::narrow", x, -1, half, half);
  return call("aten::silu", gate) * up * call["scale"].or_default(1.0);
}

int64_t window_of(const cupola::Call& call) { return call["window"].or_default(3).to_int(); }

cupola::Value median_outputs(const cupola::Call& call) {
  const cupola::Value x = call["x"];
  if (cupola_dtype_name(x.dtype()) != std::string("float32") || window_of(call) < 1) {
    throw cupola::Error(CUPOLA_UNSUPPORTED, "its kernels need float32, and a window of at least 1");
  }
  std::vector<cupola::Value> sizes = x.sizes();
  sizes.back() = x.size(-1) - window_of(call) + 1;
  return call.empty(sizes, x.dtype());
}

void median_on_cpu(const cupola::Call& call) {
  const int64_t window = window_of(call), length = call.result().size(-1).to_int(), count = call.result().numel();
  const float* x = call["x"].data<float>();
  auto* y = call.result().data<float>();
  auto* sorted = static_cast<float*>(call.workspace());
  for (int64_t i = 0; i < count; ++i) {
    std::copy_n(x + i + i / length * (window - 1), window, sorted);
    std::nth_element(sorted, sorted + (window - 1) / 2, sorted + window);
    y[i] = sorted[(window - 1) / 2];
  }
}

void register_all() {
  cupola::register_converter("example::swiglu", "x, scale", swiglu);

  cupola::Plugin median;
  median.outputs = median_outputs;
  median.cpu = median_on_cpu;
  median.workspace = [](const cupola::Call& call) { return static_cast<size_t>(window_of(call)) * sizeof(float); };
#ifdef EXAMPLE_WITH_CUDA
  median.cuda = [](const cupola::Call& call) {
    const cupola::Value y = call.result();
    const char* failure = launch_moving_median(call["x"].data<float>(), y.data<float>(), y.numel(), y.size(-1).to_int(),
                                               window_of(call), call.stream());
    if (failure != nullptr) throw cupola::Error(CUPOLA_DEVICE_ERROR, failure);
  };
  median.capturable = true;
#endif
  cupola::register_plugin("example::moving_median", "x, window", median);
}

}  // namespace

CUPOLA_EXTENSIONS(register_all)
