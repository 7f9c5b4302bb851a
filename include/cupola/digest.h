/* For a front end whose weights may change without notice: tells whether they have. */
#ifndef CUPOLA_DIGEST_H
#define CUPOLA_DIGEST_H

#include <cupola/cupola.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Writes a 128-bit hash, as text, of the host memory that the tensors span. It reads that on every thread. */
CUPOLA_API cupola_status cupola_digest(const cupola_tensor* tensors, size_t count, cupola_write_fn write, void* user);

#ifdef __cplusplus
}
#endif

#endif
