/* Ranges of sizes that one export does not cover, and more sizes to tune for. See docs/dynamic-sizes.md. */
#ifndef CUPOLA_RANGES_H
#define CUPOLA_RANGES_H

#include <cupola/cupola.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this header is C. */

/* Has engines of the program tuned for these shapes with the same care as for the optimal ones. There is one spec for
 * each tensor input, in order, of which only `ndim` and `opt_shape` count. An `ndim` of -1 gives no shape. */
CUPOLA_API cupola_status cupola_program_add_profile(cupola_program* program, const cupola_input_spec* inputs,
                                                    size_t input_count);

/* An export follows one side of each branch on a size. This looks for shapes within the specs, one for each tensor
 * input in order, that the program does not cover. It writes a JSON list of them, or null where it finds none. */
CUPOLA_API cupola_status cupola_program_find_gap(const cupola_program* program, const cupola_input_spec* inputs,
                                                 size_t input_count, cupola_write_fn write, void* user);

/* Makes the program cover the sizes of `other` too, which is another export of the same model. Both must compile
 * whole. A failure changes nothing. */
CUPOLA_API cupola_status cupola_program_add_export(cupola_program* program, const cupola_program* other);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif
