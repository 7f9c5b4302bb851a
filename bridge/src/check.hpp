// Compares a compiled method with libtorch's own run of it.
#pragma once

#include <ATen/core/Generator.h>

#include "signature.hpp"
#include "spec.hpp"

namespace cupola::bridge {

// Puts libtorch's generators back as they were, so that compiling does not change what a program draws next.
class KeptGenerators {
 public:
  explicit KeptGenerators(c10::Device device);
  ~KeptGenerators();
  KeptGenerators(const KeptGenerators&) = delete;
  KeptGenerators& operator=(const KeptGenerators&) = delete;

  bool have_drawn() const;

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

// `source` is the frozen graph that `compiled`'s forward was made from. Throws AccuracyError.
void check_accuracy(const jit::Module& compiled, const std::shared_ptr<jit::Graph>& source, const Signature& signature,
                    const Settings& settings, const Tolerance& tolerance, c10::Device device);

}  // namespace cupola::bridge
