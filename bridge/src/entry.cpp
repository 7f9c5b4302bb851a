// The bridge as the command line and Python call it.
#include <cupola/torch_entry.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "compile.hpp"

namespace cupola::bridge {
namespace {

struct Exchanged {
  c10::IValue value;
  std::vector<at::Tensor> tensors;
};
thread_local Exchanged exchanged;
thread_local std::string entry_error;

// Python's own binding turns its modules into IValues, so the bridge need not link Python.
void exchange_values(const c10::OperatorHandle& /*op*/, jit::Stack* stack) {
  exchanged.tensors = jit::pop(*stack).toTensorVector();
  std::swap(stack->back(), exchanged.value);
}

void define_exchange() {
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto* made = new torch::Library(torch::Library::FRAGMENT, "cupola", std::nullopt, __FILE__, __LINE__);
    made->def("_exchange(Any value, Tensor[] tensors) -> Any",
              torch::CppFunction::makeFromBoxedFunction<&exchange_values>());
    return made;
  }();
}

// Python runs them around forward, and freezing drops them. C++ never runs them.
void refuse_hooks(const jit::Module& module) {
  if (module.type()->getForwardHooks().empty() && module.type()->getForwardPreHooks().empty()) return;
  throw Error(CUPOLA_UNSUPPORTED,
              "the outermost module has forward hooks, which a compiled TorchScript module would not run. Remove "
              "them, or compile a module that calls this one, such as torch.nn.Sequential(module)");
}

class EntryCall {
 public:
  EntryCall(const char* request, const cupola_settings* settings, std::string_view bytes, cupola_write_fn write,
            void* user)
      : request_(nlohmann::json::parse(request)),
        settings_(copy_of(settings)),
        bytes_(bytes),
        given_(std::exchange(exchanged, {})),
        write_(write),
        user_(user) {}

  void run(cupola_progress_fn progress) {
    const std::string action = request_.at("action"), method = request_.value("method", "forward");
    if (action == "register") return;
    if (action == "engine") return give(c10::make_intrusive<ScriptEngine>(engine()));
    if (action == "embed") return give(module_of(engine(), names("input_names"), names("output_names"))._ivalue());
    if (action == "supports") return write(ts::check_method_operator_support(module(), method) ? "true" : "false");
    const Job job{
        inputs(), device(), [this](c10::Device chosen) { return on(chosen); }, {number("atol"), number("rtol")},
        progress, user_};
    const jit::Module source = module();
    if (method == "forward") refuse_hooks(source);
    if (action == "inspect") return write(inspect_method(source, method, job));
    if (action == "convert") return write(convert_method(source, method, job));
    give(compile_method(source, method, job)._ivalue());
  }

 private:
  bool uses_files() const { return request_.value("files", false); }
  std::vector<std::string> names(const char* key) const { return request_.value(key, std::vector<std::string>()); }
  std::optional<double> number(const char* key) const {
    return request_.contains(key) ? std::optional(request_[key].get<double>()) : std::nullopt;
  }

  Settings on(c10::Device device) const {
    Settings settings = copy_of(settings_.handle());
    settings.set("device", device.str());
    return settings;
  }

  Device device() const {
    const auto name = nlohmann::json::parse(settings_.get("device"));
    const std::string backend = settings_.get("backend");
    if (name.is_null() && backend == R"("auto")") return {};
    const c10::Device asked(name.is_string() ? name.get<std::string>() : backend == R"("cpu")" ? "cpu" : "cuda");
    if (asked.is_cpu()) return {Device::DeviceType::kCPU};
    return {Device::DeviceType::kGPU, std::max<int64_t>(asked.index(), 0)};
  }

  Engine engine() const { return Engine::deserialize(bytes_, on(choose_device(device()))); }

  jit::Module module() const {
    if (!uses_files()) return given_.value.toModule();
    const c10::Device target = choose_device(device());
    std::istringstream file{std::string(bytes_)};
    try {
      return jit::load(file, target);
    } catch (const std::exception& error) {
      throw Error(CUPOLA_BAD_FILE, "libtorch cannot load the module: " + message_of(error));
    }
  }

  Input input(const nlohmann::json& entry) const {
    const auto shape = [&](const char* key) { return entry.at(key).get<std::vector<int64_t>>(); };
    const DataType type = entry.contains("dtype") ? DataType(to_torch(cupola::dtype(entry["dtype"]))) : DataType();
    Input made(shape("min"), shape("opt"), shape("max"), type, entry.value("domain", Input::Domain{0, 2}),
               entry.at("channels_last") ? TensorFormat::kChannelsLast : TensorFormat::kContiguous);
    made.profiles = entry.value("profiles", made.profiles);
    made.name = entry.value("name", "");
    if (entry.contains("example")) made.example = given_.tensors.at(entry["example"]);
    return made;
  }

  c10::IValue nested(const nlohmann::json& entry) const {
    if (entry.contains("items")) {
      std::vector<c10::IValue> items;
      for (const nlohmann::json& item : entry["items"]) items.push_back(nested(item));
      return c10::ivalue::Tuple::create(std::move(items));
    }
    if (!entry.contains("constant")) return c10::make_intrusive<Input>(input(entry));
    const nlohmann::json& value = entry["constant"];
    if (value.is_null()) return {};
    if (value.is_boolean()) return value.get<bool>();
    if (value.is_number_integer()) return value.get<int64_t>();
    return value.is_number() ? c10::IValue(value.get<double>()) : c10::IValue(value.get<std::string>());
  }

  GraphInputs inputs() const {
    if (request_.contains("signature")) return {nested({{"items", request_["signature"]}}), {}};
    GraphInputs flat;
    for (const nlohmann::json& entry : request_.at("inputs")) flat.inputs.push_back(input(entry));
    return flat;
  }

  void write(std::string_view bytes) const {
    if (write_(user_, bytes.data(), bytes.size()) != 0) throw Error(CUPOLA_CANCELLED, "the result was not taken");
  }

  void give(c10::IValue result) const {
    if (!uses_files()) {
      exchanged.value = std::move(result);
      return;
    }
    std::ostringstream file;
    result.toModule().save(file);
    write(file.view());
  }

  nlohmann::json request_;
  Settings settings_;
  std::string_view bytes_;
  Exchanged given_;
  cupola_write_fn write_;
  void* user_;
};

int32_t status_of(const std::exception& error) {
  if (dynamic_cast<const AccuracyError*>(&error)) return CUPOLA_TORCH_INACCURATE;
  if (const auto* ours = dynamic_cast<const Error*>(&error)) return ours->status();
  const bool is_memory =
      dynamic_cast<const std::bad_alloc*>(&error) || dynamic_cast<const c10::OutOfMemoryError*>(&error);
  return is_memory ? CUPOLA_OUT_OF_MEMORY : CUPOLA_INTERNAL_ERROR;
}

}  // namespace
}  // namespace cupola::bridge

int32_t cupola_torch_perform(const char* request, const cupola_settings* settings, const char* bytes, size_t size,
                             cupola_progress_fn progress, cupola_write_fn write, void* user) {
  namespace bridge = cupola::bridge;
  try {
    bridge::require_registration();
    bridge::define_exchange();
    bridge::EntryCall(request, settings, {bytes, size}, write, user).run(progress);
    return CUPOLA_OK;
  } catch (const std::exception& error) {
    bridge::entry_error = bridge::message_of(error);
    return bridge::status_of(error);
  }
}

const char* cupola_torch_last_error() { return cupola::bridge::entry_error.c_str(); }
