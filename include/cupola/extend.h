/* Adds an operator to Cupola: a converter expresses it in operators that Cupola has, and a plugin brings its own
 * kernels. Either serves every front end. See docs/extending.md, and extend.hpp for C++. */
#ifndef CUPOLA_EXTEND_H
#define CUPOLA_EXTEND_H

#include <cupola/cupola.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*, performance-enum-size): this header is C. */

enum {
  CUPOLA_VALUE_DEFAULT = 0, /* an argument that the model leaves at its default */
  CUPOLA_VALUE_NONE = 1,    /* also a device or a layout */
  CUPOLA_VALUE_BOOL = 2,
  CUPOLA_VALUE_INT = 3,
  CUPOLA_VALUE_FLOAT = 4,
  CUPOLA_VALUE_TEXT = 5,
  CUPOLA_VALUE_DTYPE = 6,
  CUPOLA_VALUE_LIST = 7,
  CUPOLA_VALUE_TENSOR = 8,
  /* A kernel never meets these two. */
  CUPOLA_VALUE_SIZE = 9,   /* an integer that follows from dynamic sizes */
  CUPOLA_VALUE_OPAQUE = 10 /* any other dynamic number, or a memory format; it can only be passed on */
};

/* An argument or a result. To make a constant or a list, zero one and fill it in. Those that Cupola gives are valid
 * until the callback returns. */
typedef struct cupola_value {
  int32_t kind;
  cupola_dtype dtype;               /* DTYPE, TENSOR */
  const char* name;                 /* of the parameter; NULL passes an argument by position */
  int64_t integer;                  /* BOOL, INT; for SIZE, a typical value */
  int64_t min, max;                 /* SIZE */
  double real;                      /* FLOAT */
  const char* text;                 /* TEXT */
  const struct cupola_value* items; /* those of a LIST, or the sizes of a TENSOR */
  size_t count;
  void* data;      /* a TENSOR in a kernel: dense, row-major, and at a multiple of 16 bytes */
  uint64_t handle; /* Cupola's own */
} cupola_value;

/* What a callback gets. Only Cupola makes one. */
typedef struct cupola_call {
  size_t struct_size;
  const cupola_value* arguments; /* one for each registered parameter, in that order */
  size_t argument_count;
  cupola_device device; /* while converting, the kind that the model was captured on */
  uint64_t compilation; /* while converting, it changes with each compile, so that a cache can be dropped */
  /* For kernels. */
  const cupola_value* results;
  size_t result_count;
  void* workspace; /* uninitialised, and at a multiple of 256 bytes */
  size_t workspace_size;
  void* stream; /* a cudaStream_t */
} cupola_call;

/* Called from any thread, and by several at once. On failure, return cupola_call_fail(...), or the status of the
 * cupola_call_* function that failed. While converting, CUPOLA_UNSUPPORTED declines this use of the operator, which
 * then stays in PyTorch; any other failure stops the compile. */
typedef cupola_status (*cupola_callback)(void* user, cupola_call* call);

typedef struct cupola_extension {
  size_t struct_size;
  const char* name;       /* "library::operator", then ".overload" for any but the default one */
  const char* parameters; /* their names in the operator's schema, with commas between */
  /* Ends with cupola_call_return. Results are new tensors, never views of the arguments.
   * In a plugin only their types and shapes count, and no argument may be written. */
  cupola_callback convert;
  /* One of these two makes it a plugin. A kernel reads its arguments and fills its results. The CUDA one queues its
   * work on call->stream, with the device's primary context current. */
  cupola_callback cpu;
  cupola_callback cuda;
  /* Optional. It gets a kernel's call with no data, and sets call->workspace_size, from the arguments alone. */
  cupola_callback workspace;
  /* Set it where `cuda` only queues work on the stream, on the call's memory or on memory that stays allocated. A CUDA
   * graph then records that work and replays it. Otherwise `cuda` is called on every run, between two graphs. */
  int32_t capturable;
  int32_t version; /* an engine file loads only with the version of the plugin that it was built with */
  /* Optional. Called once, also after a failure, when the extension and the engines that use it are gone. */
  void (*release)(void* user);
  void* user;
} cupola_extension;

/* For the whole process. It replaces any extension of that name, though not in engines that exist. An operator that
 * Cupola already has is refused. */
CUPOLA_API cupola_status cupola_register(const cupola_extension* extension);
CUPOLA_API cupola_status cupola_unregister(const char* name);

/* Opens a shared library, and calls the function in it that CUPOLA_EXTENSIONS_ENTRY begins. That should register its
 * extensions. Of the functions below, its call serves only cupola_call_fail. */
CUPOLA_API cupola_status cupola_load_extensions(const char* path);

#ifdef _WIN32
#define CUPOLA_EXTENSIONS_EXPORT __declspec(dllexport)
#else
#define CUPOLA_EXTENSIONS_EXPORT __attribute__((visibility("default")))
#endif
#define CUPOLA_EXTENSIONS_ENTRY(call) CUPOLA_EXTENSIONS_EXPORT cupola_status cupola_extensions(cupola_call* call)

/* Says why the callback fails, and returns `status`. */
CUPOLA_API cupola_status cupola_call_fail(cupola_call* call, cupola_status status, const char* message);

/* ---- For `convert`. */

/* Applies an operator, such as "aten::add_", "operator::floordiv" on numbers, or another extension. Several results
 * come as a list. */
CUPOLA_API cupola_status cupola_call_operator(cupola_call* call, const char* name, const cupola_value* arguments,
                                              size_t count, cupola_value* result);
/* Applies a whole export to one value for each of its tensor inputs. The result is the list of its flattened outputs.
 */
CUPOLA_API cupola_status cupola_call_program(cupola_call* call, const cupola_program* program,
                                             const cupola_value* inputs, size_t count, cupola_value* result);
/* Copies a tensor into the engine. */
CUPOLA_API cupola_status cupola_call_constant(cupola_call* call, const cupola_tensor* tensor, cupola_value* result);
/* Gives the operator's result, or the list of them. */
CUPOLA_API cupola_status cupola_call_return(cupola_call* call, const cupola_value* result);

/* NOLINTEND(modernize-*, performance-enum-size) */

#ifdef __cplusplus
}
#endif

#endif
