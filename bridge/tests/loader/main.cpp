// Runs a compiled module without naming anything of Cupola's.
#include <ATen/ops/ones.h>
#include <torch/csrc/jit/serialization/import.h>

int main(int count, char** arguments) {
  if (count != 2) return 2;
  const at::Tensor result = torch::jit::load(arguments[1]).forward({at::ones({3, 3})}).toTensor();
  return result.equal(at::ones({3, 3}).mul(4)) ? 0 : 1;
}
