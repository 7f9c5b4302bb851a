// The commands that call an engine: run, bench and profile.
#include <algorithm>
#include <cupola/report.hpp>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <random>

#include "commands.hpp"
#include "input_spec.hpp"
#include "platform/stopwatch.hpp"
#include "platform/system.hpp"
#include "tensor_files.hpp"
#include "terminal.hpp"

namespace cupola::cli {
namespace {

using Json = nlohmann::json;

// The tensors of one call, on the engine's device.
class Inputs {
 public:
  explicit Inputs(const Engine& engine) : device_(engine.device()), ports_(engine.inputs()), slots_(ports_.size()) {}

  // Each argument is a file, or "name=file". Tensors with no name fill the inputs that are left, in order.
  void read(const std::vector<std::string>& arguments) {
    std::vector<Unnamed> unnamed;
    for (const std::string& argument : arguments) {
      const size_t equals = argument.find('=');
      std::error_code ignored;
      const bool named = equals != std::string::npos && !std::filesystem::exists(path_from_utf8(argument), ignored);
      std::vector<HostTensor> tensors = read_tensors(path_from_utf8(named ? argument.substr(equals + 1) : argument));
      if (named && tensors.size() != 1) fail("'{}' names one input, but holds {} tensors", argument, tensors.size());
      for (HostTensor& tensor : tensors) {
        if (named) tensor.name = argument.substr(0, equals);
        if (!named && tensors.size() == 1 && !find(tensor.name)) {
          unnamed.push_back({argument, std::move(tensor)});
        } else {
          put(index_of(tensor.name), tensor);
        }
      }
    }
    put_in_order(unnamed);
  }

  // Floats are normally distributed. Integers are 0 or 1, which suits both indices and masks.
  void invent(const InputSpec& spec) {
    const size_t index = index_of(spec.name);
    const cupola_port& port = ports_[index];
    if (!spec.min_shape.empty() || spec.channels_last) fail("a shape to run at has no range and no format");
    const Tensor tensor(device_, spec.dtype.bits != 0 ? spec.dtype : port.dtype, spec.opt_shape);
    const bool whole = port.dtype.code == CUPOLA_TYPE_INT || port.dtype.code == CUPOLA_TYPE_UINT ||
                       port.dtype.code == CUPOLA_TYPE_BOOL;
    std::vector<float> values(tensor.count());
    std::normal_distribution<float> normal;
    for (float& value : values) value = whole ? static_cast<float>(random_() % 2) : normal(random_);
    tensor.assign(values);
    std::vector<int32_t> order(port.axis_order, port.axis_order + port.ndim);
    slots_[index].emplace(tensor, order.size() == spec.opt_shape.size() ? order : std::vector<int32_t>());
  }

  // Takes the files and the shapes, and makes up the other inputs at their tuned sizes.
  void complete(const Arguments& arguments) {
    read(arguments.inputs);
    for (const InputSpec& spec : parse_input_specs(arguments.specs)) invent(spec);
    for (size_t i = 0; i < slots_.size(); ++i) {
      if (!slots_[i]) invent({.opt_shape = {ports_[i].opt_shape, ports_[i].opt_shape + ports_[i].ndim}});
    }
  }

  std::vector<cupola_tensor> views() {
    std::vector<cupola_tensor> result;
    for (size_t i = 0; i < slots_.size(); ++i) {
      std::optional<Slot>& slot = slots_[i];
      if (!slot) fail("input '{}' is missing; the engine takes ({})", ports_[i].name, names());
      result.push_back(slot->tensor.view());
      if (!slot->strides.empty()) result.back().strides = slot->strides.data();
    }
    return result;
  }

 private:
  struct Slot {
    // `order` has the axes as they lie in memory, outermost first; empty is row-major.
    Slot(Tensor given, const std::vector<int32_t>& order) : tensor(std::move(given)), strides(order.size()) {
      int64_t stride = 1;
      for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
        strides[*axis] = std::exchange(stride, stride * tensor.shape()[*axis]);
      }
    }
    Tensor tensor;
    std::vector<int64_t> strides;
  };

  struct Unnamed {
    std::string file;
    HostTensor tensor;
  };

  // The engine has keyword inputs in the order of its examples, which need not be forward's. Two inputs of one type
  // and shape that changed places would give a wrong result and no error.
  void put_in_order(const std::vector<Unnamed>& unnamed) {
    std::vector<size_t> places;
    for (const Unnamed& each : unnamed) put(places.emplace_back(index_of("")), each.tensor);
    std::string told;
    for (size_t i = 0; i < unnamed.size(); ++i) {
      const std::string& file = unnamed[i].file;
      const std::optional<size_t> namesake = find(to_utf8(path_from_utf8(file).stem()));
      if (namesake && *namesake != places[i] && std::ranges::count(places, *namesake) > 0) {
        fail(
            "'{}' is named after input '{}', but its place is that of '{}'; the engine takes ({}). Give it as "
            "name=file",
            file, ports_[*namesake].name, ports_[places[i]].name, names());
      }
      if (namesake != places[i]) told += fmt::format(" {}={}", ports_[places[i]].name, file);
    }
    if (unnamed.size() > 1 && !told.empty())
      cupola_log(CUPOLA_LOG_WARNING, ("files with no name were taken in order, as" + printable(told)).c_str());
  }

  std::string names() const {
    std::string text;
    for (const cupola_port& port : ports_) text += (text.empty() ? "" : ", ") + std::string(port.name);
    return text;
  }

  std::optional<size_t> find(const std::string& name) const {
    const auto port = std::ranges::find(ports_, name, &cupola_port::name);
    return port != ports_.end() ? std::optional<size_t>(port - ports_.begin()) : std::nullopt;
  }

  // An empty name is the first input that has no tensor yet.
  size_t index_of(const std::string& name) const {
    if (name.empty()) {
      const auto free = std::ranges::find_if(slots_, [](const auto& slot) { return !slot; });
      if (free == slots_.end()) fail("there are too many inputs; the engine takes ({})", names());
      return free - slots_.begin();
    }
    const std::optional<size_t> index = find(name);
    if (!index) fail("there is no input '{}'; the engine takes ({})", name, names());
    if (slots_[*index]) fail("input '{}' is given twice", name);
    return *index;
  }

  void put(size_t index, const HostTensor& host) {
    const cupola_dtype wanted = ports_[index].dtype;
    if (!numpy_has(wanted) && std::string_view(cupola_dtype_name(host.dtype)) == "float32") {
      return put(index, converted(host, wanted));
    }
    const Tensor tensor(device_, host.dtype, host.shape);
    tensor.upload(host.bytes.data());
    std::vector<int32_t> order(host.column_major ? host.shape.size() : 0);
    std::iota(order.rbegin(), order.rend(), 0);
    slots_[index].emplace(tensor, order);
  }

  cupola_device device_;
  std::vector<cupola_port> ports_;
  std::vector<std::optional<Slot>> slots_;
  std::mt19937 random_;  // NOLINT(cert-msc32-c, cert-msc51-cpp): every run times the same inputs
};

Json describe(const char* name, const cupola_tensor& tensor) {
  return {{"name", name},
          {"dtype", cupola_dtype_name(tensor.dtype)},
          {"shape", std::vector<int64_t>(tensor.shape, tensor.shape + tensor.ndim)}};
}

template <class Work>
double milliseconds_of(const Work& work) {
  const Stopwatch watch;
  work();
  return 1e3 * watch.seconds();
}

}  // namespace

void run(Arguments& arguments) {
  const Engine engine = Engine::load(arguments.file, arguments.settings);
  Inputs given(engine);
  given.read(arguments.inputs);
  const std::vector<cupola_tensor> inputs = given.views();
  const std::vector<Tensor> outputs = engine.run_allocating(inputs);
  engine.synchronize();

  const std::filesystem::path target = path_from_utf8(arguments.output);
  const bool one_file = target.extension() == ".safetensors";
  std::error_code error;
  if (!one_file) std::filesystem::create_directories(target, error);
  if (error) fail("cannot make the folder '{}': {}", arguments.output, error.message());
  const std::vector<cupola_port> ports = engine.outputs();
  std::vector<HostTensor> results;
  Json report = {{"backend", engine.backend()}, {"outputs", Json::array()}};
  std::vector<std::vector<std::string>> rows;
  for (size_t i = 0; i < outputs.size(); ++i) {
    results.push_back({ports[i].name, outputs[i].dtype(), outputs[i].shape(), std::string(outputs[i].bytes(), '\0')});
    outputs[i].download(results.back().bytes.data());
    const std::filesystem::path path = one_file ? target : target / fmt::format("{}.npy", i);
    if (!one_file) write_npy(path, results.back());
    Json& entry = report["outputs"].emplace_back(describe(ports[i].name, outputs[i].view()));
    entry["path"] = to_utf8(path);
    rows.push_back({ports[i].name, entry["dtype"], entry["shape"].dump(), entry["path"]});
  }
  if (one_file) write_safetensors(target, results);
  arguments.json ? print_json(report) : print_table(rows);
}

void bench(Arguments& arguments) {
  const Stopwatch loading;
  const Engine engine = Engine::load(arguments.file, arguments.settings);
  const double load_seconds = loading.seconds();
  Inputs given(engine);
  given.complete(arguments);
  const std::vector<cupola_tensor> inputs = given.views();
  std::vector<Tensor> results;
  const double first_call = milliseconds_of([&] {
    results = engine.run_allocating(inputs);
    engine.synchronize();
  });
  const std::vector<cupola_tensor> outputs = views(results);
  const auto call = [&](int times) {
    for (int i = 0; i < times; ++i) engine.run(inputs, outputs);
    engine.synchronize();
  };

  call(arguments.warmup);
  std::vector<double> times(arguments.iterations);
  for (double& time : times) time = milliseconds_of([&] { call(1); });
  const double calls_per_second = 1e3 * arguments.iterations / milliseconds_of([&] { call(arguments.iterations); });
  std::ranges::sort(times);
  const auto percentile = [&](size_t percent) { return times[(times.size() * percent + 99) / 100 - 1]; };
  const double mean = std::accumulate(times.begin(), times.end(), 0.0) / arguments.iterations;

  if (!arguments.json) {
    fmt::print("{} calls on {}\n", arguments.iterations, engine.backend());
    fmt::print("latency     median {:.4f} ms, p90 {:.4f}, p99 {:.4f}, min {:.4f}, max {:.4f}, mean {:.4f}\n",
               percentile(50), percentile(90), percentile(99), times.front(), times.back(), mean);
    fmt::print("throughput  {:.1f} calls/s\n", calls_per_second);
    fmt::print("start       load {:.3f} s, first call {:.4f} ms\n", load_seconds, first_call);
    return;
  }
  Json report = {{"backend", engine.backend()},          {"iterations", arguments.iterations},
                 {"calls_per_second", calls_per_second}, {"load_seconds", load_seconds},
                 {"first_call_ms", first_call},          {"inputs", Json::array()}};
  report["latency_ms"] = {{"min", times.front()},  {"p50", percentile(50)}, {"p90", percentile(90)},
                          {"p99", percentile(99)}, {"max", times.back()},   {"mean", mean}};
  const std::vector<cupola_port> ports = engine.inputs();
  for (size_t i = 0; i < inputs.size(); ++i) report["inputs"].push_back(describe(ports[i].name, inputs[i]));
  print_json(report);
}

void profile(Arguments& arguments) {
  const Engine engine = Engine::load(arguments.file, arguments.settings);
  Inputs given(engine);
  given.complete(arguments);
  const std::string report = cupola::profile(engine, given.views());
  arguments.json ? print_json(Json::parse(report)) : fmt::print("{}", render(report, "text"));
  if (!arguments.trace.empty()) write_rendered(report, "trace", arguments.trace, arguments);
}

}  // namespace cupola::cli
