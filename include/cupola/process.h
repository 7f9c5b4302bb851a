/* What holds for the whole process: where the library and its cache are, and whether engines use CUDA graphs. */
#ifndef CUPOLA_PROCESS_H
#define CUPOLA_PROCESS_H

#include <cupola/cupola.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this header is C. */

/* Writes the path of this library's file. */
CUPOLA_API cupola_status cupola_library_path(cupola_write_fn write, void* user);
/* Writes the path of the user's cache folder, which need not exist yet, or nothing where the user has none. */
CUPOLA_API cupola_status cupola_cache_directory(cupola_write_fn write, void* user);

/* They are on at first. While they are off, a call launches its kernels one by one. */
CUPOLA_API void cupola_set_cuda_graphs(int32_t enabled);
CUPOLA_API int32_t cupola_get_cuda_graphs(void);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif
