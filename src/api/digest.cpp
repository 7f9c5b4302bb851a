// The C interface to a hash of tensors.
#include "cupola/digest.h"

#include "api/support.hpp"
#include "platform/cache.hpp"
#include "runtime/backends.hpp"

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

cupola_status cupola_digest(const cupola_tensor* tensors, size_t count, void* stream, void (*meanwhile)(void*),
                            void* meanwhile_user, cupola_write_fn write, void* user) {
  return guarded([&] {
    constexpr size_t kPieceBytes = 256 << 10;
    const auto given = required(tensors, count, "tensors");
    const Device device = given.empty() ? kHost : given[0].device;
    std::vector<Bytes> pieces;
    for (const cupola_tensor& tensor : given) {
      if (!same_device(tensor.device, device))
        fail(ErrorKind::InvalidArgument, "the tensors of a digest must share a device");
      const Footprint span = footprint_of(tensor, {});
      const auto* first = reinterpret_cast<const std::byte*>(address_of(tensor));
      const Bytes bytes(first - (reinterpret_cast<uintptr_t>(first) - span.begin), span.end - span.begin);
      for (size_t at = 0; at < bytes.size(); at += kPieceBytes) {
        pieces.push_back(bytes.subspan(at, std::min(kPieceBytes, bytes.size() - at)));
      }
    }
    const std::vector<uint64_t> hashes = backend_for(device).hash_pieces(pieces, stream, [&] {
      if (meanwhile != nullptr) meanwhile(meanwhile_user);
    });
    deliver(hash_text({reinterpret_cast<const char*>(hashes.data()), hashes.size() * sizeof(uint64_t)}), write, user);
  });
}
