// Cupola for C++17 and later: owning types and exceptions over cupola.h. It is all in this header, so it works with
// any compiler and standard library.
#pragma once

#include <cupola/cupola.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace cupola {
inline namespace v1 {

class Error : public std::runtime_error {
 public:
  Error(cupola_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  cupola_status status() const { return status_; }

 private:
  cupola_status status_;
};

inline void check(cupola_status status) {
  if (status != CUPOLA_OK) throw Error(status, cupola_last_error());
}

namespace detail {

template <class T, void (*Destroy)(T*)>
struct Deleter {
  void operator()(T* handle) const { Destroy(handle); }
};
template <class T, void (*Destroy)(T*)>
using Owner = std::unique_ptr<T, Deleter<T, Destroy>>;

// A cupola_write_fn whose pointer is a std::string.
inline int append(void* user, const char* bytes, size_t size) {
  try {
    static_cast<std::string*>(user)->append(bytes, size);
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}

// Calls a function whose last two arguments are a cupola_write_fn and its pointer.
template <class Function, class... Arguments>
std::string collect(Function function, Arguments... arguments) {
  std::string text;
  check(function(arguments..., append, &text));
  return text;
}

}  // namespace detail

inline constexpr cupola_device kCpu = {CUPOLA_DEVICE_CPU, 0};

inline cupola_dtype dtype(const std::string& name) {
  cupola_dtype result{};
  check(cupola_dtype_from_name(name.c_str(), &result));
  return result;
}

inline std::string doctor() { return detail::collect(cupola_doctor); }

class Settings {
 public:
  Settings() {
    cupola_settings* made = nullptr;
    check(cupola_settings_create(&made));
    handle_.reset(made);
  }

  // `value` is JSON; a lone string needs no quotes.
  Settings& set(const std::string& name, const std::string& value) {
    check(cupola_settings_set(handle_.get(), name.c_str(), value.c_str()));
    return *this;
  }
  std::string get(const std::string& name) const {
    return detail::collect(cupola_settings_get, handle(), name.c_str());
  }
  const cupola_settings* handle() const { return handle_.get(); }

 private:
  detail::Owner<cupola_settings, cupola_settings_destroy> handle_;
};

// A dense, row-major tensor in memory of its own. Copies share that memory.
class Tensor {
 public:
  Tensor(cupola_device device, cupola_dtype dtype, std::vector<int64_t> shape)
      : device_(device), dtype_(dtype), shape_(std::move(shape)) {
    for (const int64_t size : shape_) {
      if (size < 0 || (size > 0 && count_ > SIZE_MAX / sizeof(int64_t) / static_cast<size_t>(size))) {
        throw Error(CUPOLA_INVALID_ARGUMENT, "a tensor cannot have the size " + std::to_string(size));
      }
      count_ *= static_cast<size_t>(size);
    }
    void* data = nullptr;
    check(cupola_allocate(device, bytes(), &data));
    data_.reset(data, cupola_free);
  }

  void* data() const { return data_.get(); }
  cupola_device device() const { return device_; }
  cupola_dtype dtype() const { return dtype_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  size_t count() const { return count_; }
  size_t bytes() const { return count_ * (dtype_.bits / 8); }

  // Each copies bytes() bytes. Synchronise the engine before downloading what it wrote.
  void upload(const void* from) const { check(cupola_copy_to_device(device_, data(), from, bytes())); }
  void download(void* to) const { check(cupola_copy_to_host(device_, to, data(), bytes())); }

  // The same, converting from and to float.
  void assign(const std::vector<float>& values) const {
    if (values.size() != count_) {
      throw Error(CUPOLA_INVALID_ARGUMENT,
                  "expected " + std::to_string(count_) + " values, got " + std::to_string(values.size()));
    }
    std::vector<char> raw(bytes());
    check(cupola_convert(raw.data(), dtype_, values.data(), kFloat, count_));
    upload(raw.data());
  }
  std::vector<float> to_floats() const {
    std::vector<char> raw(bytes());
    download(raw.data());
    std::vector<float> values(count_);
    check(cupola_convert(values.data(), kFloat, raw.data(), dtype_, count_));
    return values;
  }

  // It points into this object.
  cupola_tensor view() const {
    return {data(),  device_, static_cast<int32_t>(shape_.size()), dtype_, const_cast<int64_t*>(shape_.data()),
            nullptr, 0};
  }

 private:
  static constexpr cupola_dtype kFloat = {CUPOLA_TYPE_FLOAT, 32, 1};

  cupola_device device_;
  cupola_dtype dtype_;
  std::vector<int64_t> shape_;
  size_t count_ = 1;
  std::shared_ptr<void> data_;
};

inline std::vector<cupola_tensor> views(const std::vector<Tensor>& tensors) {
  std::vector<cupola_tensor> result;
  result.reserve(tensors.size());
  for (const Tensor& tensor : tensors) result.push_back(tensor.view());
  return result;
}

// Threads may share one.
class Engine {
 public:
  explicit Engine(cupola_engine* handle) : handle_(handle) {}

  static Engine load(const std::string& path, const Settings& settings = {}) {
    cupola_engine* made = nullptr;
    check(cupola_engine_load(path.c_str(), settings.handle(), &made));
    return Engine(made);
  }
  static Engine deserialize(std::string_view bytes, const Settings& settings = {}) {
    cupola_engine* made = nullptr;
    check(cupola_engine_deserialize(bytes.data(), bytes.size(), settings.handle(), &made));
    return Engine(made);
  }
  void save(const std::string& path) const { check(cupola_engine_save(handle(), path.c_str())); }
  std::string serialize() const { return detail::collect(cupola_engine_serialize, handle()); }

  cupola_device device() const { return cupola_engine_device(handle()); }
  std::string backend() const { return cupola_engine_backend(handle()); }
  std::string_view metadata() const {
    size_t size = 0;
    const char* bytes = cupola_engine_metadata(handle(), &size);
    return {bytes, size};
  }
  std::vector<cupola_port> inputs() const { return ports(cupola_engine_input_count(handle()), cupola_engine_input); }
  std::vector<cupola_port> outputs() const { return ports(cupola_engine_output_count(handle()), cupola_engine_output); }
  std::string inspect() const { return detail::collect(cupola_engine_inspect, handle()); }

  // Uninitialised tensors of the shapes that these inputs give. Where those depend on the data, use run_allocating.
  std::vector<Tensor> allocate_outputs(const std::vector<cupola_tensor>& inputs) const {
    std::vector<std::vector<int64_t>> shapes;
    for (const cupola_port& port : outputs()) shapes.emplace_back(static_cast<size_t>(port.ndim));
    std::vector<cupola_tensor> described(shapes.size());
    for (size_t i = 0; i < shapes.size(); ++i) described[i].shape = shapes[i].data();
    check(cupola_engine_output_shapes(handle(), inputs.data(), inputs.size(), described.data(), described.size()));
    std::vector<Tensor> tensors;
    tensors.reserve(shapes.size());
    for (size_t i = 0; i < shapes.size(); ++i) tensors.emplace_back(described[i].device, described[i].dtype, shapes[i]);
    return tensors;
  }

  // Queues the work on `stream`, a cudaStream_t, and allocates nothing.
  void run(const std::vector<cupola_tensor>& inputs, const std::vector<cupola_tensor>& outputs,
           void* stream = nullptr) const {
    check(cupola_engine_run(handle(), inputs.data(), inputs.size(), outputs.data(), outputs.size(), stream));
  }
  // Queues the work, and returns the tensors that it writes.
  std::vector<Tensor> run_allocating(const std::vector<cupola_tensor>& inputs, void* stream = nullptr) const {
    struct Results {
      std::vector<Tensor> tensors;
      std::exception_ptr thrown;
    } results;
    const cupola_output_fn allocate = [](void* user, size_t /*index*/, cupola_tensor* output) {
      auto& made = *static_cast<Results*>(user);
      try {
        const std::vector<int64_t> shape(output->shape, output->shape + output->ndim);
        output->data = made.tensors.emplace_back(output->device, output->dtype, shape).data();
        return 0;
      } catch (...) {
        made.thrown = std::current_exception();
        return 1;
      }
    };
    const cupola_status status =
        cupola_engine_run_allocating(handle(), inputs.data(), inputs.size(), allocate, &results, stream);
    if (results.thrown) std::rethrow_exception(results.thrown);
    check(status);
    return std::move(results.tensors);
  }
  void synchronize(void* stream = nullptr) const { check(cupola_engine_synchronize(handle(), stream)); }
  void reset_state() const { check(cupola_engine_reset_state(handle())); }

  // Allocates the outputs, runs and waits.
  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs, void* stream = nullptr) const {
    std::vector<Tensor> results = run_allocating(views(inputs), stream);
    synchronize(stream);
    return results;
  }

  const cupola_engine* handle() const { return handle_.get(); }

 private:
  std::vector<cupola_port> ports(size_t count, decltype(&cupola_engine_input) describe) const {
    std::vector<cupola_port> result(count);
    for (size_t i = 0; i < count; ++i) {
      result[i].struct_size = sizeof(cupola_port);
      check(describe(handle(), i, &result[i]));
    }
    return result;
  }

  detail::Owner<cupola_engine, cupola_engine_destroy> handle_;
};

// Whatever is left empty stays as it was exported.
struct InputSpec {
  std::string name;                                      // empty names the input at this spec's position
  std::vector<int64_t> min_shape, opt_shape, max_shape;  // opt_shape alone fixes the shape
  cupola_dtype dtype = {};
  bool channels_last = false;
};

struct CompileOptions {
  Settings settings;
  std::vector<InputSpec> inputs;
  std::string metadata;
  // An exception from it stops the compile, and reaches the caller.
  std::function<void(std::string_view phase, int done, int total)> progress;
};

class Program {
 public:
  explicit Program(cupola_program* handle) : handle_(handle) {}

  static Program load(const std::string& pt2_path) {
    cupola_program* made = nullptr;
    check(cupola_program_load(pt2_path.c_str(), &made));
    return Program(made);
  }

  Engine compile(const CompileOptions& options = {}) const {
    Request request(options);
    cupola_engine* made = nullptr;
    request.finish(cupola_compile(handle(), &request.raw, &made));
    return Engine(made);
  }
  std::string inspect(const CompileOptions& options = {}) const {
    const Request request(options);
    return detail::collect(cupola_program_inspect, handle(), &request.raw);
  }
  size_t compile_cuda_kernels(const std::string& architecture, const CompileOptions& options = {}) const {
    Request request(options);
    size_t count = 0;
    request.finish(cupola_program_compile_cuda_kernels(handle(), &request.raw, architecture.c_str(), &count));
    return count;
  }

  // For the other C functions that take a program and options: `function` gets those two, and returns the status.
  template <class Function>
  void call(const CompileOptions& options, const Function& function) const {
    Request request(options);
    request.finish(function(handle(), &request.raw));
  }

  const cupola_program* handle() const { return handle_.get(); }

 private:
  // The options as C sees them.
  struct Request {
    explicit Request(const CompileOptions& given) : options(given) {
      for (const InputSpec& spec : options.inputs) {
        const auto sizes = [&](const std::vector<int64_t>& shape) {
          if (shape.empty() || shape.size() == spec.opt_shape.size()) return shape.empty() ? nullptr : shape.data();
          throw Error(CUPOLA_INVALID_ARGUMENT, "an input spec's min, opt and max shapes have different ranks");
        };
        specs.push_back({sizeof(cupola_input_spec), spec.name.empty() ? nullptr : spec.name.c_str(),
                         spec.opt_shape.empty() ? -1 : static_cast<int32_t>(spec.opt_shape.size()),
                         sizes(spec.min_shape), sizes(spec.opt_shape), sizes(spec.max_shape), spec.dtype,
                         spec.channels_last ? 1 : 0});
      }
      raw = {sizeof(raw),
             options.settings.handle(),
             specs.data(),
             specs.size(),
             options.metadata.data(),
             options.metadata.size(),
             options.progress ? report : nullptr,
             this};
    }
    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;

    static int report(void* user, const char* phase, int32_t done, int32_t total) {
      auto& request = *static_cast<Request*>(user);
      try {
        request.options.progress(phase, done, total);
        return 0;
      } catch (...) {
        request.thrown = std::current_exception();
        return 1;
      }
    }

    void finish(cupola_status status) const {
      if (status != CUPOLA_OK && thrown) std::rethrow_exception(thrown);
      check(status);
    }

    const CompileOptions& options;
    std::vector<cupola_input_spec> specs;
    cupola_compile_options raw = {};
    std::exception_ptr thrown;
  };

  detail::Owner<cupola_program, cupola_program_destroy> handle_;
};

}  // namespace v1
}  // namespace cupola
