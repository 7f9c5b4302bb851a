/* Cupola's C interface: compile a PyTorch export, save and load the engine, and run it.
 *
 * A call that can fail returns a status, and cupola_last_error() then says why. Text and paths are UTF-8.
 * A struct that begins with `struct_size` may grow: zero it, then set that field to its sizeof.
 * Threads may share any handle that they pass as const. */
#ifndef CUPOLA_CUPOLA_H
#define CUPOLA_CUPOLA_H

#include <cupola/export.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*, performance-enum-size): this header is C. */

typedef enum cupola_status {
  CUPOLA_OK = 0,
  CUPOLA_INVALID_ARGUMENT = 1, /* a wrong input, setting or call */
  CUPOLA_UNSUPPORTED = 2,      /* a valid model or setting that Cupola cannot serve */
  CUPOLA_BAD_FILE = 3,         /* unreadable, unwritable, truncated or damaged */
  CUPOLA_UNAVAILABLE = 4,      /* a library or device is missing */
  CUPOLA_OUT_OF_MEMORY = 5,
  CUPOLA_INDEX_OUT_OF_RANGE = 6, /* the model indexed past the end of a tensor */
  CUPOLA_DEVICE_ERROR = 7,       /* the driver or a vendor library failed */
  CUPOLA_INTERNAL_ERROR = 8,
  CUPOLA_CANCELLED = 9 /* a callback asked to stop */
} cupola_status;

/* The message of this thread's latest failure. It is valid until the thread's next failure. */
CUPOLA_API const char* cupola_last_error(void);
CUPOLA_API const char* cupola_version(void);

/* Receives a result of unknown length, in one or more pieces with no terminator. Return 0, or nonzero to cancel. */
typedef int (*cupola_write_fn)(void* user, const char* bytes, size_t size);

/* ---- Tensors. These three structs have the layout and the codes of DLPack's DLDevice, DLDataType and DLTensor. */

enum { CUPOLA_DEVICE_CPU = 1, CUPOLA_DEVICE_CUDA = 2 };
enum {
  CUPOLA_TYPE_INT = 0,
  CUPOLA_TYPE_UINT = 1,
  CUPOLA_TYPE_FLOAT = 2,
  CUPOLA_TYPE_BFLOAT = 4,
  CUPOLA_TYPE_BOOL = 6,
  CUPOLA_TYPE_FLOAT8_E4M3FN = 10
};

typedef struct cupola_device {
  int32_t type;
  int32_t index;
} cupola_device;

typedef struct cupola_dtype {
  uint8_t code;
  uint8_t bits;   /* 8 for bool */
  uint16_t lanes; /* always 1 */
} cupola_dtype;

typedef struct cupola_tensor {
  void* data;
  cupola_device device;
  int32_t ndim;
  cupola_dtype dtype;
  int64_t* shape;
  int64_t* strides; /* in elements; NULL is row-major */
  uint64_t byte_offset;
} cupola_tensor;

/* PyTorch's name, such as "float16", or NULL for a type that Cupola does not have. */
CUPOLA_API const char* cupola_dtype_name(cupola_dtype dtype);
CUPOLA_API cupola_status cupola_dtype_from_name(const char* name, cupola_dtype* dtype);
/* Converts dense elements in host memory, rounding as PyTorch does. */
CUPOLA_API cupola_status cupola_convert(void* to, cupola_dtype to_type, const void* from, cupola_dtype from_type,
                                        size_t count);

/* ---- Device memory, for programs that include no CUDA header. Copies return when they are complete. */

CUPOLA_API cupola_status cupola_allocate(cupola_device device, size_t bytes, void** data);
CUPOLA_API void cupola_free(void* data);
CUPOLA_API cupola_status cupola_copy_to_device(cupola_device device, void* to, const void* from, size_t bytes);
CUPOLA_API cupola_status cupola_copy_to_host(cupola_device device, void* to, const void* from, size_t bytes);

/* ---- Settings. Wherever one is taken, NULL gives the defaults. */

typedef struct cupola_settings cupola_settings;

CUPOLA_API cupola_status cupola_settings_create(cupola_settings** settings);
CUPOLA_API void cupola_settings_destroy(cupola_settings* settings);
/* `value` is JSON, such as true, 3, "cpu" or ["float16"]; a lone string needs no quotes, and null is the default. */
CUPOLA_API cupola_status cupola_settings_set(cupola_settings* settings, const char* name, const char* value);
/* Writes the setting's value as JSON. */
CUPOLA_API cupola_status cupola_settings_get(const cupola_settings* settings, const char* name, cupola_write_fn write,
                                             void* user);
/* Writes a JSON list of {"name", "type", "default", "effect", "help"}, one for each setting. */
CUPOLA_API cupola_status cupola_settings_describe(cupola_write_fn write, void* user);

/* ---- Programs: what torch.export made. */

typedef struct cupola_program cupola_program;

typedef struct cupola_named_tensor {
  const char* name;     /* the parameter's, buffer's or constant's name in the export's signature: "fc.weight" */
  cupola_tensor tensor; /* in host memory, with any strides */
} cupola_named_tensor;

typedef struct cupola_export {
  size_t struct_size;
  const char* json; /* what a .pt2 file holds as models/model.json */
  size_t json_size;
  const cupola_named_tensor* tensors;
  size_t tensor_count;
  /* Where this is NULL the tensors are copied. Otherwise their data must stay alive and unchanged until Cupola calls
   * it. It is called once, from any thread and also after a failure, when the program and its engines are gone. */
  void (*release)(void* user);
  void* user;
} cupola_export;

CUPOLA_API cupola_status cupola_program_load(const char* pt2_path, cupola_program** program);
CUPOLA_API cupola_status cupola_program_create(const cupola_export* source, cupola_program** program);
CUPOLA_API void cupola_program_destroy(cupola_program* program);

/* ---- Compiling. */

typedef struct cupola_engine cupola_engine;

/* Narrows or confirms what the program says of one input. A size that was exported as static cannot change. */
typedef struct cupola_input_spec {
  size_t struct_size;
  const char* name;         /* NULL names the input at this spec's position */
  int32_t ndim;             /* -1 leaves the shape as exported */
  const int64_t* min_shape; /* NULL is opt_shape */
  const int64_t* opt_shape; /* the sizes to tune for */
  const int64_t* max_shape; /* NULL is opt_shape */
  cupola_dtype dtype;       /* all zeros leaves it as exported */
  int32_t channels_last; /* nonzero where calls will pass it so; any other layout still works, at the cost of a copy */
} cupola_input_spec;

/* Called from any thread, but by one at a time. Return 0, or nonzero to cancel. */
typedef int (*cupola_progress_fn)(void* user, const char* phase, int32_t done, int32_t total);

typedef struct cupola_compile_options {
  size_t struct_size;
  const cupola_settings* settings;
  const cupola_input_spec* inputs;
  size_t input_count;
  const char* metadata; /* any bytes; the engine and its file keep them */
  size_t metadata_size;
  cupola_progress_fn progress;
  void* user;
} cupola_compile_options;

/* `options` may be NULL. The engine does not need the program afterwards. */
CUPOLA_API cupola_status cupola_compile(const cupola_program* program, const cupola_compile_options* options,
                                        cupola_engine** engine);
/* Writes the program's signature, operators and any that are unsupported, as JSON, without building kernels. */
CUPOLA_API cupola_status cupola_program_inspect(const cupola_program* program, const cupola_compile_options* options,
                                                cupola_write_fn write, void* user);
/* Compiles every CUDA kernel that the program could use on `architecture`, such as "sm_90a", and counts them.
 * It needs NVRTC but no GPU. */
CUPOLA_API cupola_status cupola_program_compile_cuda_kernels(const cupola_program* program,
                                                             const cupola_compile_options* options,
                                                             const char* architecture, size_t* kernel_count);

/* ---- Engines. */

/* No call may be running. */
CUPOLA_API void cupola_engine_destroy(cupola_engine* engine);
/* A failed save leaves the old file whole. */
CUPOLA_API cupola_status cupola_engine_save(const cupola_engine* engine, const char* path);
CUPOLA_API cupola_status cupola_engine_serialize(const cupola_engine* engine, cupola_write_fn write, void* user);
/* The settings `backend` and `device` say where it will run, whichever backend made the file. */
CUPOLA_API cupola_status cupola_engine_load(const char* path, const cupola_settings* settings, cupola_engine** engine);
CUPOLA_API cupola_status cupola_engine_deserialize(const void* bytes, size_t size, const cupola_settings* settings,
                                                   cupola_engine** engine);

/* An input or output. Its pointers live as long as the engine. */
typedef struct cupola_port {
  size_t struct_size;
  const char* name;
  cupola_dtype dtype;
  int32_t ndim;
  const int64_t* shape;        /* -1 where a size is dynamic */
  const char* const* symbolic; /* each size as text, such as "3" or "2*batch" */
  const int64_t* min_shape;
  const int64_t* opt_shape;
  const int64_t* max_shape;  /* -1 where a size is unbounded */
  const int32_t* axis_order; /* the layout that needs no copy: its axes in memory, outermost first */
  int32_t written;           /* nonzero for an input that the model changes in place */
} cupola_port;

CUPOLA_API cupola_device cupola_engine_device(const cupola_engine* engine);
CUPOLA_API const char* cupola_engine_backend(const cupola_engine* engine);
CUPOLA_API const char* cupola_engine_metadata(const cupola_engine* engine, size_t* size);
CUPOLA_API size_t cupola_engine_input_count(const cupola_engine* engine);
CUPOLA_API size_t cupola_engine_output_count(const cupola_engine* engine);
CUPOLA_API cupola_status cupola_engine_input(const cupola_engine* engine, size_t index, cupola_port* port);
CUPOLA_API cupola_status cupola_engine_output(const cupola_engine* engine, size_t index, cupola_port* port);
/* Writes the signature, fused groups, tactics, times and memory, as JSON. */
CUPOLA_API cupola_status cupola_engine_inspect(const cupola_engine* engine, cupola_write_fn write, void* user);

/* Checks the inputs, and fills in each output's device, dtype, ndim and sizes. Each `shape` must already point at
 * room for its port's ndim. No data is read, so a size that depends on it, as that of nonzero does, is -1. */
CUPOLA_API cupola_status cupola_engine_output_shapes(const cupola_engine* engine, const cupola_tensor* inputs,
                                                     size_t input_count, cupola_tensor* outputs, size_t output_count);
/* Checks the tensors, which may have any strides, and runs. On a GPU the work is queued on `stream`, a cudaStream_t
 * or NULL for the default stream, and the call may return before it is done. */
CUPOLA_API cupola_status cupola_engine_run(const cupola_engine* engine, const cupola_tensor* inputs, size_t input_count,
                                           const cupola_tensor* outputs, size_t output_count, void* stream);
/* Gets an output's device, dtype and shape, and sets its `data`, and its `strides` unless it is dense. It must not
 * call the same engine. Return 0, or nonzero to cancel. */
typedef int (*cupola_output_fn)(void* user, size_t index, cupola_tensor* output);
/* As cupola_engine_run, but asks for each output in turn, on this thread, once its shape is known. */
CUPOLA_API cupola_status cupola_engine_run_allocating(const cupola_engine* engine, const cupola_tensor* inputs,
                                                      size_t input_count, cupola_output_fn allocate, void* user,
                                                      void* stream);
/* Waits for `stream`, and reports an index that was out of range in work that has finished. */
CUPOLA_API cupola_status cupola_engine_synchronize(const cupola_engine* engine, void* stream);
/* Gives the buffers that the model updates their first values again, after the calls made so far. */
CUPOLA_API cupola_status cupola_engine_reset_state(const cupola_engine* engine);

/* ---- The installation. */

/* Writes each backend, device and library that was found, and how to mend what is missing, as JSON. */
CUPOLA_API cupola_status cupola_doctor(cupola_write_fn write, void* user);

typedef enum cupola_log_level {
  CUPOLA_LOG_INTERNAL_ERROR = 0,
  CUPOLA_LOG_ERROR = 1,
  CUPOLA_LOG_WARNING = 2,
  CUPOLA_LOG_INFO = 3,
  CUPOLA_LOG_DEBUG = 4,
  CUPOLA_LOG_GRAPH = 5
} cupola_log_level;

/* Called from any thread. */
typedef void (*cupola_log_fn)(void* user, cupola_log_level level, const char* message);

CUPOLA_API void cupola_set_log_level(cupola_log_level level);
CUPOLA_API cupola_log_level cupola_get_log_level(void);
/* NULL sends messages to standard error again. */
CUPOLA_API void cupola_set_log_sink(cupola_log_fn sink, void* user);
CUPOLA_API void cupola_log(cupola_log_level level, const char* message);

/* NOLINTEND(modernize-*, performance-enum-size) */

#ifdef __cplusplus
}
#endif

#endif
