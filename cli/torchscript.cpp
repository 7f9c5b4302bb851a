#include "torchscript.hpp"

#include <cupola/process.h>
#include <cupola/torch_entry.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "input_spec.hpp"
#include "platform/files.hpp"
#include "platform/shared_library.hpp"
#include "terminal.hpp"

namespace cupola::cli {
namespace {

using Json = nlohmann::json;

class Bridge {
 public:
  explicit Bridge(const Arguments& arguments) : settings_(arguments.settings), library_(open()) {
    for (const std::string& path : arguments.torch_libraries) {
      std::string why;
      const std::filesystem::path file = std::filesystem::absolute(path_from_utf8(path));
      if (!SharedLibrary::open(file, &why)) fail("--custom-torch-ops: cannot load '{}': {}", path, why);
    }
  }

  std::string perform(Json request, std::string_view bytes) const {
    struct Call {
      std::string result;
      ProgressLine line;
    } call;
    const cupola_progress_fn progress = [](void* user, const char* phase, int32_t done, int32_t total) {
      static_cast<Call*>(user)->line.show(phase, done, total);
      return 0;
    };
    const cupola_write_fn write = [](void* user, const char* piece, size_t size) {
      return detail::append(&static_cast<Call*>(user)->result, piece, size);
    };
    request["files"] = true;
    const int32_t status = function<decltype(cupola_torch_perform)>("cupola_torch_perform")(
        request.dump().c_str(), settings_.handle(), bytes.data(), bytes.size(), progress, write, &call);
    if (status == CUPOLA_OK) return std::move(call.result);
    fail("{}{}", function<decltype(cupola_torch_last_error)>("cupola_torch_last_error")(),
         status == CUPOLA_TORCH_INACCURATE ? ". Nothing was written; see --atol, --rtol and --no-threshold-check" : "");
  }

 private:
  static SharedLibrary open() {
    const auto named = environment_variable("CUPOLA_BRIDGE");
    if (!named && environment_variable("CUPOLA_HAS_LAUNCHER")) throw BridgeWanted();
    std::filesystem::path path = path_from_utf8(detail::collect(cupola_library_path));
    path.replace_filename(path.extension() == ".dll" ? "cupola_torch.dll" : "libcupola_torch.so");
    if (named) path = std::filesystem::absolute(path_from_utf8(*named));
    const char* remedy =
        "Build Cupola with -DCUPOLA_BUILD_TORCH=ON for your libtorch, or use the command that pip installs";
    if (!std::filesystem::exists(path))
      fail("TorchScript needs the bridge '{}', which is missing. {}", to_utf8(path), remedy);
    std::string why;
    if (auto library = SharedLibrary::open(path, &why)) return *library;
    const std::filesystem::path note = path.parent_path() / "cupola_torch.version";
    const std::string version(std::filesystem::exists(note) ? map_file(note).text() : "of an unknown version");
    fail("the bridge '{}' was built for libtorch {}, and cannot be opened: {}. {}", to_utf8(path), version, why,
         remedy);
  }

  template <class Function>
  Function* function(const char* name) const {
    void* address = library_.symbol(name);
    if (address == nullptr) fail("'{}' is not the bridge of this version of Cupola", to_utf8(library_.path()));
    return reinterpret_cast<Function*>(address);
  }

  const Settings& settings_;
  SharedLibrary library_;
};

Json request_for(const char* action, const Arguments& arguments) {
  if (arguments.specs.empty()) fail("a TorchScript module needs a spec for each input, such as \"(1,3,224,224)\"");
  Json request = {{"action", action}};
  for (const InputSpec& spec : parse_input_specs(arguments.specs)) {
    if (!spec.name.empty()) fail("the specs of a TorchScript module go by position, so leave out '{}='", spec.name);
    const bool is_range = !spec.min_shape.empty() || !spec.max_shape.empty();
    Json entry = {{"min", is_range ? spec.min_shape : spec.opt_shape},
                  {"opt", spec.opt_shape},
                  {"max", is_range ? spec.max_shape : spec.opt_shape},
                  {"channels_last", spec.channels_last}};
    if (spec.dtype.bits != 0) entry["dtype"] = cupola_dtype_name(spec.dtype);
    request["inputs"].push_back(std::move(entry));
  }
  if (arguments.atol) request["atol"] = *arguments.atol;
  if (arguments.rtol) request["rtol"] = *arguments.rtol;
  return request;
}

std::string perform_on_file(const Json& request, const Arguments& arguments) {
  return Bridge(arguments).perform(request, map_file(path_from_utf8(arguments.file)).text());
}

}  // namespace

bool is_torchscript(const std::string& path) {
  // The list of an archive's members ends the file, and this one is among the last.
  constexpr size_t kTail = 1 << 16;
  const MappedFile file = map_file(path_from_utf8(path));
  const std::string_view tail = file.text().substr(file.size - std::min(file.size, kTail));
  return file.text().starts_with("PK") && tail.find("/constants.pkl") != std::string_view::npos;
}

bool writes_engine(const Arguments& arguments) {
  const std::filesystem::path extension = path_from_utf8(arguments.output).extension();
  if (arguments.save_engine || extension == ".cupola") return true;
  if (arguments.embed_engine || is_torchscript(arguments.file)) return false;
  return std::ranges::none_of(std::array{".ts", ".jit", ".pt", ".pth", ".torchscript"},
                              [&](const char* known) { return extension == known; });
}

bool involves_torchscript(const Arguments& arguments) {
  return arguments.embed_engine || is_torchscript(arguments.file) || !writes_engine(arguments);
}

std::string compile_with_libtorch(const Arguments& arguments) {
  if (arguments.embed_engine) {
    if (writes_engine(arguments))
      fail("--embed-engine writes a TorchScript module, so its output cannot be an engine file");
    return perform_on_file({{"action", "embed"}}, arguments);
  }
  if (is_torchscript(arguments.file)) {
    return perform_on_file(request_for(writes_engine(arguments) ? "convert" : "compile", arguments), arguments);
  }
  const Bridge bridge(arguments);
  return bridge.perform({{"action", "embed"}}, compile_program(arguments).serialize());
}

std::string inspect_torchscript(const Arguments& arguments) {
  return perform_on_file(request_for("inspect", arguments), arguments);
}

void check_method_support(const Arguments& arguments) {
  if (!is_torchscript(arguments.file))
    fail("--check-method-support takes a TorchScript module; inspect a .pt2 file instead");
  if (perform_on_file({{"action", "supports"}, {"method", arguments.method}}, arguments) != "true") {
    fail("the method '{}' cannot be compiled whole", arguments.method);
  }
  if (arguments.json) return print_json({{"method", arguments.method}, {"supported", true}});
  fmt::print("every operator of the method '{}' is supported\n", printable(arguments.method));
}

}  // namespace cupola::cli
