#include <cstdint>

// An element is the median where few enough of the others are below it, and few enough above.
__global__ void moving_median(const float* x, float* y, int64_t count, int64_t length, int64_t window) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const float* values = x + i + i / length * (window - 1);
  float median = values[0];
  for (int64_t j = 0; j < window; ++j) {
    int64_t below = 0, above = 0;
    for (int64_t k = 0; k < window; ++k) {
      below += values[k] < values[j];
      above += values[k] > values[j];
    }
    if (below <= (window - 1) / 2 && above <= window / 2) median = values[j];
  }
  y[i] = median;
}

const char* launch_moving_median(const float* x, float* y, int64_t count, int64_t length, int64_t window,
                                 void* stream) {
  constexpr unsigned kThreads = 128;
  const auto blocks = static_cast<unsigned>((count + kThreads - 1) / kThreads);
  moving_median<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(x, y, count, length, window);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
