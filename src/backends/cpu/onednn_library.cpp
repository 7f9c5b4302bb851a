#include "backends/cpu/onednn_library.hpp"

#ifdef CUPOLA_HAS_ONEDNN
#include <fmt/format.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>

#include "platform/system.hpp"

namespace cupola::cpu::onednn {
namespace {

#define CUPOLA_ONEDNN_FUNCTIONS(X)                  \
  X(dnnl_version)                                   \
  X(dnnl_engine_create)                             \
  X(dnnl_stream_create)                             \
  X(dnnl_stream_destroy)                            \
  X(dnnl_memory_desc_create_with_strides)           \
  X(dnnl_memory_desc_create_with_tag)               \
  X(dnnl_memory_desc_destroy)                       \
  X(dnnl_memory_desc_get_size)                      \
  X(dnnl_memory_desc_query)                         \
  X(dnnl_memory_create)                             \
  X(dnnl_memory_destroy)                            \
  X(dnnl_primitive_attr_create)                     \
  X(dnnl_primitive_attr_set_fpmath_mode)            \
  X(dnnl_primitive_attr_set_scratchpad_mode)        \
  X(dnnl_convolution_forward_primitive_desc_create) \
  X(dnnl_matmul_primitive_desc_create)              \
  X(dnnl_reorder_primitive_desc_create)             \
  X(dnnl_primitive_desc_query)                      \
  X(dnnl_primitive_desc_query_md)                   \
  X(dnnl_primitive_desc_destroy)                    \
  X(dnnl_primitive_create)                          \
  X(dnnl_primitive_execute)                         \
  X(dnnl_primitive_destroy)

struct Library {
  CUPOLA_ONEDNN_FUNCTIONS(CUPOLA_DECLARE_FUNCTION)
  int (*get_threads)() = nullptr;  // OpenMP's, for the calling thread; null in a sequential build
  void (*set_threads)(int) = nullptr;
  dnnl_engine_t engine = nullptr;
  dnnl_primitive_attr_t attributes = nullptr;
  LibraryInfo info;
};

void check(dnnl_status_t status, const char* what) {
  if (status == dnnl_success) return;
  fail(status == dnnl_unimplemented   ? ErrorKind::Unsupported
       : status == dnnl_out_of_memory ? ErrorKind::OutOfMemory
                                      : ErrorKind::Internal,
       "{} failed with status {}", what, static_cast<int>(status));
}
#define CUPOLA_ONEDNN(api, name, ...) check((api).name(__VA_ARGS__), #name)

Folders search_folders() {
  Folders folders;
  const auto add_root = [&](const char* variable) {
    const auto root = environment_variable(variable);
    if (!root) return;
    for (const char* below : {"", "lib", "lib64"}) add_matches(path_from_utf8(*root), below, folders);
  };
  add_root("ONEDNN_ROOT");
  // pip puts the library in an environment's `lib`, and packages in `lib/python*/site-packages`.
  for (auto above = own_binary_path(); above.has_relative_path(); above = above.parent_path()) {
    if (to_utf8(above.filename()).ends_with("-packages")) add_matches(above.parent_path().parent_path(), "", folders);
  }
  add_root("VIRTUAL_ENV");
  add_root("CONDA_PREFIX");
  return folders;
}

Library open_onednn() {
  const LibrarySpec spec{
      "oneDNN",
      {"libdnnl.so.3"},
      "Run `pip install onednn-cpu-gomp`, or set ONEDNN_ROOT to a oneDNN 3 that is built for OpenMP."};
  const SharedLibrary library = open_library(spec, search_folders());
  Library api;
  CUPOLA_ONEDNN_FUNCTIONS(CUPOLA_FIND_FUNCTION)
  const dnnl_version_t& version = *api.dnnl_version();
  api.info = {fmt::format("{}.{}.{}", version.major, version.minor, version.patch), to_utf8(library.path())};
  if (version.cpu_runtime == DNNL_RUNTIME_OMP) {
    api.get_threads = reinterpret_cast<int (*)()>(library.imported_symbol("omp_get_max_threads"));
    api.set_threads = reinterpret_cast<void (*)(int)>(library.imported_symbol("omp_set_num_threads"));
  }
  if (version.cpu_runtime != DNNL_RUNTIME_SEQ && (api.get_threads == nullptr || api.set_threads == nullptr)) {
    fail(ErrorKind::Unavailable, "{} runs threads of its own, as builds for SYCL and TBB do. {}", api.info.path,
         spec.remedy);
  }
  CUPOLA_ONEDNN(api, dnnl_engine_create, &api.engine, dnnl_cpu, 0);
  CUPOLA_ONEDNN(api, dnnl_primitive_attr_create, &api.attributes);
  // Otherwise the environment could let it round F32 operands.
  CUPOLA_ONEDNN(api, dnnl_primitive_attr_set_fpmath_mode, api.attributes, dnnl_fpmath_mode_strict);
  CUPOLA_ONEDNN(api, dnnl_primitive_attr_set_scratchpad_mode, api.attributes, dnnl_scratchpad_mode_user);
  return api;
}

const Opened<Library>& opened() {
  static const auto& once = *new Opened<Library>(open_onednn);
  return once;
}
const Library& api() { return opened().get(); }

// Keeps oneDNN on this thread, and then gives the thread its own limit back, which PyTorch uses too.
class OneThread {
 public:
  OneThread() : before_(api().get_threads != nullptr ? api().get_threads() : 1) { set(1); }
  OneThread(const OneThread&) = delete;
  ~OneThread() { set(before_); }

 private:
  void set(int threads) const {
    if (before_ != 1) api().set_threads(threads);
  }
  int before_;
};

template <class T>
using Owned = std::unique_ptr<T, dnnl_status_t (*)(T*)>;

template <class T, class Create, class... Arguments>
Owned<T> create(const char* name, dnnl_status_t (*destroy)(T*), Create function, Arguments... arguments) {
  T* made = nullptr;
  check(function(&made, arguments...), name);
  return {made, destroy};
}
#define CUPOLA_CREATE(kind, name, ...) create(#name, api().dnnl_##kind##_destroy, api().name, __VA_ARGS__)

using Dims = std::array<dnnl_dim_t, DNNL_MAX_NDIMS>;

Dims dims_of(const std::vector<int64_t>& values, int64_t less = 0) {
  Dims dims{};
  std::ranges::transform(values, dims.begin(), [less](int64_t value) { return value - less; });
  return dims;
}

Owned<dnnl_memory_desc> describe(const Window& window, bool any_layout = false) {
  const dnnl_data_type_t type = window.dtype == DType::F32    ? dnnl_f32
                                : window.dtype == DType::BF16 ? dnnl_bf16
                                : window.dtype == DType::I8   ? dnnl_s8
                                                              : dnnl_u8;
  const auto rank = static_cast<int>(window.shape.size());
  const Dims shape = dims_of(window.shape), strides = dims_of(window.strides);
  if (any_layout)
    return CUPOLA_CREATE(memory_desc, dnnl_memory_desc_create_with_tag, rank, shape.data(), type, dnnl_format_tag_any);
  return CUPOLA_CREATE(memory_desc, dnnl_memory_desc_create_with_strides, rank, shape.data(), type, strides.data());
}

Owned<dnnl_primitive_desc> plan_product(const Primitive::Shapes& shapes, const_dnnl_memory_desc_t weights) {
  const auto input = describe(shapes.input), sums = describe(shapes.sums), any = describe(shapes.weights, true);
  if (weights == nullptr) weights = any.get();
  const ConvAttr& attr = shapes.attr;
  if (attr.stride.empty()) {
    return CUPOLA_CREATE(primitive_desc, dnnl_matmul_primitive_desc_create, api().engine, input.get(), weights, nullptr,
                         sums.get(), api().attributes);
  }
  return CUPOLA_CREATE(primitive_desc, dnnl_convolution_forward_primitive_desc_create, api().engine,
                       dnnl_forward_inference, dnnl_convolution_direct, input.get(), weights, nullptr, sums.get(),
                       dims_of(attr.stride).data(), dims_of(attr.dilation, 1).data(), dims_of(attr.pad_before).data(),
                       dims_of(attr.pad_after).data(), api().attributes);
}

struct Argument {
  int role;
  const_dnnl_memory_desc_t layout;
  const void* data;
};

void execute(const_dnnl_primitive_t primitive, std::initializer_list<Argument> arguments) {
  std::vector<Owned<dnnl_memory>> memories;
  std::vector<dnnl_exec_arg_t> given;
  memories.reserve(arguments.size());
  given.reserve(arguments.size());
  for (const auto& [role, layout, data] : arguments) {
    memories.push_back(CUPOLA_CREATE(memory, dnnl_memory_create, layout, api().engine, const_cast<void*>(data)));
    given.push_back({role, memories.back().get()});
  }
  // On these builds the work is done when this returns.
  const auto stream = CUPOLA_CREATE(stream, dnnl_stream_create, api().engine, dnnl_stream_default_flags);
  CUPOLA_ONEDNN(api(), dnnl_primitive_execute, primitive, stream.get(), static_cast<int>(given.size()), given.data());
}

class Product final : public Primitive {
 public:
  Product(const Shapes& shapes, const Product* like)
      : weights_(shapes.weights),
        input_type_(shapes.input.dtype),
        plan_(plan_product(shapes, like != nullptr ? like->layout(dnnl_query_weights_md) : nullptr)) {
    const char* name = nullptr;
    CUPOLA_ONEDNN(api(), dnnl_primitive_desc_query, plan_.get(), dnnl_query_impl_info_str, 0,
                  static_cast<void*>(&name));
    const auto is = [method = std::string_view(name)](const char* part) { return method.find(part) != method.npos; };
    // Without these instructions its sums of bytes saturate.
    const bool is_exact = is_float(input_type_) || is("vnni") || is("amx") || is("avx10");
    if (is("ref") || !is_exact) fail(ErrorKind::Unsupported, "oneDNN has only {}", name);
    primitive_ = CUPOLA_CREATE(primitive, dnnl_primitive_create, plan_.get());
  }

  size_t scratch_bytes() const override { return api().dnnl_memory_desc_get_size(layout(dnnl_query_scratchpad_md)); }
  size_t packed_bytes() const override { return api().dnnl_memory_desc_get_size(layout(dnnl_query_weights_md)); }

  std::string packing_name() const override {
    const const_dnnl_memory_desc_t packed = layout(dnnl_query_weights_md);
    int blocks = 0;
    CUPOLA_ONEDNN(api(), dnnl_memory_desc_query, packed, dnnl_query_inner_nblks_s32, &blocks);
    const auto list = [&](dnnl_query_t what, size_t count) {
      const dnnl_dims_t* dims = nullptr;
      CUPOLA_ONEDNN(api(), dnnl_memory_desc_query, packed, what, static_cast<void*>(&dims));
      return fmt::to_string(fmt::join(*dims, *dims + count, ","));
    };
    // For signed bytes, sums of the weights may follow them.
    return fmt::format("{} by {} as {} in blocks {} of {}, {} bytes for {}", fmt::join(weights_.shape, "x"),
                       fmt::join(weights_.strides, ","), list(dnnl_query_strides, weights_.shape.size()),
                       list(dnnl_query_inner_blks, blocks), list(dnnl_query_inner_idxs, blocks), packed_bytes(),
                       name_of(input_type_));
  }

  void pack(const void* weights, void* packed) const override {
    const OneThread alone;
    const auto from = describe(weights_);
    const const_dnnl_memory_desc_t to = layout(dnnl_query_weights_md);
    const auto plan = CUPOLA_CREATE(primitive_desc, dnnl_reorder_primitive_desc_create, from.get(), api().engine, to,
                                    api().engine, nullptr);
    execute(CUPOLA_CREATE(primitive, dnnl_primitive_create, plan.get()).get(),
            {{DNNL_ARG_FROM, from.get(), weights}, {DNNL_ARG_TO, to, packed}});
  }

  void run(const void* input, const void* packed, void* sums, void* scratch) const override {
    const OneThread alone;
    execute(primitive_.get(), {{DNNL_ARG_SRC, layout(dnnl_query_src_md), input},
                               {DNNL_ARG_WEIGHTS, layout(dnnl_query_weights_md), packed},
                               {DNNL_ARG_DST, layout(dnnl_query_dst_md), sums},
                               {DNNL_ARG_SCRATCHPAD, layout(dnnl_query_scratchpad_md), scratch}});
  }

 private:
  const_dnnl_memory_desc_t layout(dnnl_query_t which) const {
    return api().dnnl_primitive_desc_query_md(plan_.get(), which, 0);
  }

  Window weights_;
  DType input_type_;
  Owned<dnnl_primitive_desc> plan_;
  Owned<dnnl_primitive> primitive_{nullptr, nullptr};
};

}  // namespace

LibraryInfo library_info() { return api().info; }

const LibraryInfo* find_library() { return opened().find() != nullptr ? &api().info : nullptr; }

std::shared_ptr<const Primitive> make_primitive(const Primitive::Shapes& shapes, const Primitive* like) {
  const OneThread alone;
  return std::make_shared<Product>(shapes, static_cast<const Product*>(like));
}

}  // namespace cupola::cpu::onednn

#else

namespace cupola::cpu::onednn {

LibraryInfo library_info() {
  fail(ErrorKind::Unavailable,
       "This build of Cupola cannot use oneDNN, since it had no headers of oneDNN 3. On Linux, run `pip install "
       "onednn-devel-cpu-gomp` or set ONEDNN_ROOT, and build Cupola again.");
}

const LibraryInfo* find_library() { return nullptr; }

std::shared_ptr<const Primitive> make_primitive(const Primitive::Shapes& /*shapes*/, const Primitive* /*like*/) {
  fail(ErrorKind::Unavailable, "this build has no oneDNN");
}

}  // namespace cupola::cpu::onednn

#endif
