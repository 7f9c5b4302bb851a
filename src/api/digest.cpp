// The C interface to a hash of tensors.
#include "cupola/digest.h"

#include <string>

#include "api/support.hpp"
#include "platform/cache.hpp"
#include "platform/parallel.hpp"
#include "runtime/boundary.hpp"

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

cupola_status cupola_digest(const cupola_tensor* tensors, size_t count, cupola_write_fn write, void* user) {
  return guarded([&] {
    constexpr size_t kPieceBytes = 512 << 10;
    std::vector<std::string_view> pieces;
    for (const cupola_tensor& tensor : required(tensors, count, "tensors")) {
      if (tensor.device.type != CUPOLA_DEVICE_CPU) fail(ErrorKind::InvalidArgument, "a digest is of host memory");
      const Footprint span = footprint_of(tensor, {});
      const char* first = reinterpret_cast<const char*>(address_of(tensor));
      const std::string_view bytes(first - (reinterpret_cast<uintptr_t>(first) - span.begin), span.end - span.begin);
      for (size_t at = 0; at < bytes.size(); at += kPieceBytes) pieces.push_back(bytes.substr(at, kPieceBytes));
    }
    std::vector<std::string> hashes(pieces.size());
    parallel_for(std::ssize(pieces), [&](int64_t piece, int /*thread*/) { hashes[piece] = hash_text(pieces[piece]); });
    std::string all;
    for (const std::string& hash : hashes) all += hash;
    deliver(hash_text(all), write, user);
  });
}
