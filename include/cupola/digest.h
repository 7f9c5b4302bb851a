/* For a front end whose weights may change without notice: tells whether they have. */
#ifndef CUPOLA_DIGEST_H
#define CUPOLA_DIGEST_H

#include <cupola/cupola.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Writes a hash, as text, of the memory that the tensors span, which is all on one device. A GPU reads it in its turn
 * on `stream`, which must not be capturing. `meanwhile`, unless null, is called before the wait for that: it may queue
 * more work, which is not waited for. */
CUPOLA_API cupola_status cupola_digest(const cupola_tensor* tensors, size_t count, void* stream,
                                       void (*meanwhile)(void*), void* meanwhile_user, cupola_write_fn write,
                                       void* user);

#ifdef __cplusplus
}
#endif

#endif
