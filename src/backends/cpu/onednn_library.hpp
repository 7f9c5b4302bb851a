// oneDNN 3, opened when a tactic first needs it. Its primitives run on the calling thread alone.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/cpu/kernel.hpp"
#include "platform/libraries.hpp"

namespace cupola::cpu::onednn {

// Throws Unavailable, with the cause and the remedy, where it cannot be used.
LibraryInfo library_info();
// None there.
const LibraryInfo* find_library();

// A matmul or a convolution that gives dense F32 sums. Threads may share it. Windows have their axes in oneDNN's order:
// [rows, depth] by [depth, columns], or [1, channels, spatial...] by [groups if several, columns, channels, taps...].
class Primitive {
 public:
  struct Shapes {
    Window input, weights, sums;
    ConvAttr attr = {};  // with no axes for a matmul
  };

  virtual ~Primitive() = default;
  virtual size_t scratch_bytes() const = 0;
  virtual size_t packed_bytes() const = 0;
  virtual std::string packing_name() const = 0;
  virtual void pack(const void* weights, void* packed) const = 0;
  virtual void run(const void* input, const void* packed, void* sums, void* scratch) const = 0;
};

// It reads weights that `like` has packed, if that is given. Throws Unsupported where oneDNN has no fast and exact way.
std::shared_ptr<const Primitive> make_primitive(const Primitive::Shapes& shapes, const Primitive* like);

}  // namespace cupola::cpu::onednn
