/* For a front end that has PyTorch at hand: divides a program between engines and PyTorch. See docs/fallback.md. */
#ifndef CUPOLA_PARTITION_H
#define CUPOLA_PARTITION_H

#include <cupola/cupola.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this header is C. */

/* Nonzero where Cupola knows the operator, such as "aten::add_". It may still refuse some of its arguments. */
CUPOLA_API int32_t cupola_has_lowering(const char* name);

/* Makes `to` a copy of `from`, or the defaults where that is NULL. */
CUPOLA_API cupola_status cupola_settings_assign(cupola_settings* to, const cupola_settings* from);

typedef struct cupola_partition cupola_partition;

/* Follows the settings min_block_size, torch_executed_ops and torch_executed_modules, and fails under
 * require_full_compilation where anything would be left to PyTorch. It needs the types that the export records for
 * the results of nodes that Cupola cannot lower; what uses a result with none stays in PyTorch too. It logs a warning
 * that says what stays.
 *
 * Set `is_fragment` where the program is one part of a model that goes on in PyTorch. Its results then keep eager's
 * layout and aliasing, and min_block_size applies even where every operator is supported. */
CUPOLA_API cupola_status cupola_partition_create(const cupola_program* program, const cupola_compile_options* options,
                                                 int32_t is_fragment, cupola_partition** partition);
CUPOLA_API void cupola_partition_destroy(cupola_partition* partition);

/* Writes a JSON object. Nodes and values go by their names in the export.
 *
 *   "steps": none where cupola_compile takes the program whole. Otherwise what to do, in order, after which each of
 *   the program's results exists or is in "aliases". Each step has a "kind":
 *     "check":   an engine that takes the program's tensor inputs and computes nothing. It refuses wrong ones.
 *     "engine":  an engine with these "inputs" and "outputs". Inputs may be weights, which the caller then owns,
 *                and may be written. Axis i of an output is axis "order"[i] of the value: permute it back.
 *     "pytorch": run these "nodes". A view or a size may have been computed inside an engine too.
 *   "aliases": for the result of an in-place operator, the value that it is.
 *   "written": the inputs and weights that some step is known to change.
 *   "left": for each operator that stays in PyTorch, its "node", "op", "module" and "reason".
 *   "summary": the same as text, or "" where nothing stays. */
CUPOLA_API cupola_status cupola_partition_describe(const cupola_partition* partition, cupola_write_fn write,
                                                   void* user);

/* Builds the engine of a "check" or "engine" step. The input specs in `options` are not used again. */
CUPOLA_API cupola_status cupola_partition_compile(const cupola_partition* partition, size_t step,
                                                  const cupola_compile_options* options, cupola_engine** engine);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif
