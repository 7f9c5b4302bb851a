/* Explains an engine: where its time goes, and what it is made of. See docs/profiling.md. */
#ifndef CUPOLA_REPORT_H
#define CUPOLA_REPORT_H

#include <cupola/cupola.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this header is C. */

/* Times each fused group inside whole calls, and writes its time, bytes and share of the roofline, as JSON.
 *
 * It works on copies of the inputs, made on `stream`, and on a fresh state, so it changes neither. With no inputs it
 * makes some up, at the tuned sizes. It returns when it is done, which takes a few thousand calls on a GPU. */
CUPOLA_API cupola_status cupola_engine_profile(const cupola_engine* engine, const cupola_tensor* inputs,
                                               size_t input_count, void* stream, cupola_write_fn write, void* user);

/* Compiles whatever it can of a program, and writes a report of the kind "partition": what
 * cupola_partition_describe writes, with the report of each engine in "engines". Where the program compiles whole,
 * it writes that engine's report. */
CUPOLA_API cupola_status cupola_program_inspect_engines(const cupola_program* program,
                                                        const cupola_compile_options* options, cupola_write_fn write,
                                                        void* user);

/* Writes a report in another `format`:
 *   "text":  a profile, as tables.
 *   "trace": a profile, as the JSON that Perfetto opens.
 *   "html":  the report of an engine or a partition, as one page that needs no other file. */
CUPOLA_API cupola_status cupola_render(const char* json, size_t size, const char* format, cupola_write_fn write,
                                       void* user);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif
