// Hashes memory on the device, about as fast as it can be read.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backends/cuda/driver.hpp"

namespace cupola::cuda {

class Digester {
 public:
  explicit Digester(const Gpu& gpu);

  // As Backend::hash_pieces. Thread-safe.
  std::vector<uint64_t> hash(CUcontext context, std::span<const Bytes> pieces, CUstream stream,
                             const std::function<void()>& meanwhile) const;

 private:
  // What one call shares with its kernel.
  struct Exchange {
    size_t capacity = 0;
    MappedMemory pieces, hashes;
    Owned<CUevent> done;
  };
  Exchange take_exchange(CUcontext context, size_t count) const;

  std::shared_ptr<const Function> function_;
  struct Spares {
    std::mutex mutex;
    std::vector<Exchange> list;
  };
  std::unique_ptr<Spares> spares_ = std::make_unique<Spares>();
};

}  // namespace cupola::cuda
