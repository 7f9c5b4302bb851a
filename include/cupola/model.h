/* New weights, more sequences, and several methods. See docs/weights.md and docs/state.md.
 *
 * A cupola_engine is one method of a model, with the state of one sequence. The functions here that give an engine give
 * another handle, which cupola_engine_destroy ends. What handles share lives until the last of them is gone. */
#ifndef CUPOLA_MODEL_H
#define CUPOLA_MODEL_H

#include <cupola/cupola.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this header is C. */

/* ---- Weights. */

CUPOLA_API size_t cupola_engine_weight_count(const cupola_engine* engine);
/* Gives a name that a refit takes, with its dtype and shape, and no data. ndim is -1 for a weight that the engine does
 * not hold, such as one that the model never reads. The pointers live as long as the engine. */
CUPOLA_API cupola_status cupola_engine_weight(const cupola_engine* engine, size_t index, cupola_named_tensor* weight);

/* Replaces the named weights, for all of the model's methods and sequences; the others stay. The tensors may be on the
 * host or, if the work that wrote them has finished, on a GPU, and are copied. Other threads may go on calling: each
 * call has the old weights or the new. A failure changes nothing. */
CUPOLA_API cupola_status cupola_engine_refit(const cupola_engine* engine, const cupola_named_tensor* tensors,
                                             size_t tensor_count);
/* The same, with every weight of another export of the model. */
CUPOLA_API cupola_status cupola_engine_refit_from(const cupola_engine* engine, const cupola_program* program);
/* Leaves `engine` as it is, and makes a model of its own that has these weights, at the start of a sequence. */
CUPOLA_API cupola_status cupola_engine_refit_copy(const cupola_engine* engine, const cupola_named_tensor* tensors,
                                                  size_t tensor_count, cupola_engine** copy);

/* ---- Sequences. */

/* The same method on the same weights, with state of its own, which has its first values. */
CUPOLA_API cupola_status cupola_engine_new_sequence(const cupola_engine* engine, cupola_engine** sequence);

/* Nonzero where the model draws random numbers. They follow from a count of calls, which is part of the state. */
CUPOLA_API int32_t cupola_engine_is_random(const cupola_engine* engine);
/* Makes the numbers of later calls follow from `seed`. It waits for `stream`, and for the sequence's earlier calls. */
CUPOLA_API cupola_status cupola_engine_seed(const cupola_engine* engine, uint64_t seed, void* stream);

/* ---- Methods. */

typedef struct cupola_method {
  size_t struct_size;
  const char* name;
  const cupola_program* program;
  const cupola_compile_options* options; /* may be NULL. The first method's settings say where and how all are built */
} cupola_method;

/* Compiles exports of one model's methods. Weights and buffers of one name are shared, and must be equal. `engine` gets
 * the first method, which also chooses how the weights are laid out: put the one whose speed matters most there. */
CUPOLA_API cupola_status cupola_compile_methods(const cupola_method* methods, size_t method_count,
                                                cupola_engine** engine);
/* As cupola_program_create, but a tensor that `source` leaves out is the one that `sibling` has, and is not copied. */
CUPOLA_API cupola_status cupola_program_create_beside(const cupola_export* source, const cupola_program* sibling,
                                                      cupola_program** program);

CUPOLA_API size_t cupola_engine_method_count(const cupola_engine* engine);
/* NULL past the last. A model with one method calls it "forward". */
CUPOLA_API const char* cupola_engine_method_name(const cupola_engine* engine, size_t index);
/* Another method, on the same weights and the same state. */
CUPOLA_API cupola_status cupola_engine_method(const cupola_engine* engine, const char* name, cupola_engine** method);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif
