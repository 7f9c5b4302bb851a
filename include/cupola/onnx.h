/* Models for TensorRT's own tools: ONNX files, and TensorRT's plans. See docs/tensorrt.md. */
#ifndef CUPOLA_ONNX_H
#define CUPOLA_ONNX_H

#include <cupola/cupola.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this header is C. */

typedef struct cupola_onnx_options {
  size_t struct_size;
  /* For the first so many inputs and outputs. An empty name keeps the model's. */
  const char* const* input_names;
  size_t input_name_count;
  const char* const* output_names;
  size_t output_name_count;
  /* Nonzero puts the weights in a second file, the path with ".data" added, even where they would fit in the first. */
  int32_t external_data;
} cupola_onnx_options;

/* Writes the optimised graph, in the precision that the settings ask for. It needs no GPU and no TensorRT. Fails with
 * CUPOLA_UNSUPPORTED, and names the cause, for what TensorRT's parser does not read. Both options may be null. */
CUPOLA_API cupola_status cupola_program_export_onnx(const cupola_program* program,
                                                    const cupola_compile_options* options, const char* path,
                                                    const cupola_onnx_options* onnx_options);
/* The same, for the graph that an engine was compiled from. */
CUPOLA_API cupola_status cupola_engine_export_onnx(const cupola_engine* engine, const char* path,
                                                   const cupola_onnx_options* onnx_options);

/* The engine in its backend's own format: TensorRT's plan, or else what cupola_engine_serialize gives.
 * cupola_engine_load and cupola_engine_deserialize read both. */
CUPOLA_API cupola_status cupola_engine_serialize_native(const cupola_engine* engine, cupola_write_fn write, void* user);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif
