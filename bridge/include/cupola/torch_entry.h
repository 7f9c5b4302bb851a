/* How Cupola's own command and Python package reach the bridge, which they open at run time. It is not for other
 * programs, and may change with any release. */
#ifndef CUPOLA_TORCH_ENTRY_H
#define CUPOLA_TORCH_ENTRY_H

#include <cupola/cupola.h>
#include <cupola/torch_export.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*, performance-enum-size): this header is C. */

enum { CUPOLA_TORCH_INACCURATE = 100 };

/* Returns a cupola_status, or CUPOLA_TORCH_INACCURATE. `request` is a JSON object whose "action" is one of:
 *
 *   "register": only makes the engine's class and operator known to libtorch.
 *   "compile":  gives the compiled module.
 *   "convert":  writes the engine of "method".
 *   "inspect":  writes what cupola_program_inspect says of forward.
 *   "supports": writes true or false for "method".
 *   "embed":    gives a module for the engine in `bytes`, with "input_names" and "output_names".
 *   "engine":   gives the engine in `bytes` as an object.
 *
 * A spec is a flat list of "inputs", or a "signature" with an entry for each argument, and optionally "atol" and
 * "rtol". An entry is {"items": [...]}, {"constant": value}, or an input: "min", "opt", "max", "channels_last", and
 * optionally "name", "profiles", "dtype", "domain" and "example", which is the index of a tensor.
 *
 * With "files", the module is read from `bytes`, and one that is given is written. Otherwise this thread passes the
 * module and the example tensors before the call, and takes what is given after it, by the operator cupola::_exchange.
 */
CUPOLA_TORCH_API int32_t cupola_torch_perform(const char* request, const cupola_settings* settings, const char* bytes,
                                              size_t size, cupola_progress_fn progress, cupola_write_fn write,
                                              void* user);
/* The message of this thread's latest failure. */
CUPOLA_TORCH_API const char* cupola_torch_last_error(void);

/* NOLINTEND(modernize-*, performance-enum-size) */

#ifdef __cplusplus
}
#endif

#endif
