// Linked into every program that links Cupola::torch. One that only loads a compiled module names nothing in the
// library, so the linker would drop it. This reference keeps it, and runs after libtorch's own initialisers.
#include <cupola/torch_export.h>

namespace cupola {

CUPOLA_TORCH_API void register_with_torch();

namespace {
[[maybe_unused]] const bool kIsRegistered = (register_with_torch(), true);
}  // namespace

}  // namespace cupola
