/* What an engine file leaves out of a handle: where its sequence has got to, and which method it is. With these, a
 * handle can be made again in another process or on another device. */
#ifndef CUPOLA_SNAPSHOT_H
#define CUPOLA_SNAPSHOT_H

#include <cupola/cupola.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this header is C. */

/* Writes the buffers that the model updates, as the calls made so far leave them: each is row-major, in the order of
 * "state" in cupola_engine_inspect. `write` must not call the engine. */
CUPOLA_API cupola_status cupola_engine_get_state(const cupola_engine* engine, cupola_write_fn write, void* user);
/* Takes what that wrote for the same model, on any device. */
CUPOLA_API cupola_status cupola_engine_set_state(const cupola_engine* engine, const void* bytes, size_t size);
/* For cupola_engine_method_name. */
CUPOLA_API size_t cupola_engine_method_index(const cupola_engine* engine);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif
