#include "plan/constant_store.hpp"

#include "platform/cache.hpp"

namespace cupola {

ConstantStore::Packings& ConstantStore::packings_of(const Tensor& tensor) {
  Packings*& packings = by_address_[{reinterpret_cast<uintptr_t>(tensor.data.get()), tensor.bytes()}];
  if (packings == nullptr) {
    packings = &by_value_[hash_text({reinterpret_cast<const char*>(tensor.data.get()), tensor.bytes()})];
  }
  return *packings;
}

}  // namespace cupola
