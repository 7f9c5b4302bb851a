// The C interface for converters and plugins.
#include <cctype>
#include <filesystem>

#include "api/extension_call.hpp"
#include "api/support.hpp"
#include "api/tensor_import.hpp"
#include "platform/shared_library.hpp"
#include "platform/system.hpp"

namespace cupola::api {
namespace {

using lowering::Item;

constexpr const char* kEntry = "cupola_extensions";

class UserConverter : public lowering::Converter {
 public:
  UserConverter(const cupola_extension& callbacks, std::shared_ptr<void> user)
      : callbacks_(callbacks), user_(std::move(user)) {}

  Item convert(const lowering::Conversion& conversion, lowering::ExtensionArguments arguments) const override {
    return convert_as("converter for", conversion, arguments);
  }

 protected:
  Item convert_as(std::string_view role, const lowering::Conversion& conversion,
                  lowering::ExtensionArguments arguments) const {
    ExtensionCall call(*this, conversion, arguments);
    call.invoke(callbacks_.convert, callbacks_.user, role, name);
    return call.returned.value_or(Item());
  }
  const cupola_extension& callbacks() const { return callbacks_; }

 private:
  cupola_extension callbacks_;
  std::shared_ptr<void> user_;
};

class UserPlugin final : public UserConverter, public Plugin, public std::enable_shared_from_this<UserPlugin> {
 public:
  UserPlugin(const cupola_extension& callbacks, std::shared_ptr<void> user)
      : UserConverter(callbacks, std::move(user)) {
    version = callbacks.version;
    runs_on_cpu = callbacks.cpu != nullptr;
    runs_on_cuda = callbacks.cuda != nullptr;
    capturable = callbacks.capturable != 0;
  }

  Item convert(const lowering::Conversion& conversion, lowering::ExtensionArguments arguments) const override {
    return conversion.apply(shared_from_this(), arguments, convert_as("outputs function of", conversion, arguments));
  }

  size_t workspace_bytes(const PluginLaunch& launch) const override {
    constexpr size_t kMostBytes = size_t{1} << 48;
    if (callbacks().workspace == nullptr) return 0;
    ExtensionCall call(launch);
    call.invoke(callbacks().workspace, callbacks().user, "workspace function of", name);
    if (call.workspace_size <= kMostBytes) return call.workspace_size;
    throw ExtensionError(ErrorKind::OutOfMemory,
                         fmt::format("the plugin for {} asks for {} bytes of workspace", name, call.workspace_size));
  }

  void run(const PluginLaunch& launch) const override {
    const bool on_cpu = launch.gpu < 0;
    ExtensionCall(launch).invoke(on_cpu ? callbacks().cpu : callbacks().cuda, callbacks().user,
                                 on_cpu ? "CPU kernel of" : "CUDA kernel of", name);
  }
};

bool is_identifier(std::string_view word) {
  return !word.empty() && std::ranges::all_of(word, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
}

std::string checked_name(std::string_view given) {
  constexpr std::string_view kDefault = ".default";
  const std::string_view name = given.substr(0, given.size() - (given.ends_with(kDefault) ? kDefault.size() : 0));
  const size_t colons = name.find("::"), dot = name.find('.', colons);
  if (colons == name.npos || !is_identifier(name.substr(0, colons)) ||
      !is_identifier(name.substr(0, dot).substr(colons + 2)) ||
      (dot != name.npos && !is_identifier(name.substr(dot + 1)))) {
    fail(ErrorKind::InvalidArgument, "'{}' is not an operator's name, such as 'library::operator'", given);
  }
  return std::string(name);
}

std::vector<std::string> checked_parameters(const std::string& name, std::string list) {
  std::erase(list, ' ');
  std::vector<std::string> parameters;
  for (const std::string_view parameter : lowering::split(list, ',')) {
    if (!is_identifier(parameter) || std::ranges::count(parameters, parameter) > 0) {
      fail(ErrorKind::InvalidArgument, "the parameters of {} must be distinct names with commas between, not '{}'",
           name, list);
    }
    parameters.emplace_back(parameter);
  }
  return parameters;
}

// Cupola's own operators have views, in-place forms and autocast rules, which an extension would lose.
void refuse_if_built_in(const std::string& name) {
  try {
    lowering::find_operator(name.substr(0, name.find('.')));
  } catch (const Error&) {
    return;
  }
  fail(ErrorKind::InvalidArgument, "Cupola already has {}; to replace it, wrap it in a custom operator", name);
}

// Runs one of the cupola_call_* functions, and keeps its failure as the callback's.
template <class Body>
cupola_status within(cupola_call* given, const Body& body) noexcept {
  return guarded([&] {
    auto& call = *static_cast<ExtensionCall*>(required(given, "call"));
    try {
      body(call);
    } catch (const ExtensionError&) {
      call.inner_failure = std::current_exception();
      throw;
    } catch (const std::exception& error) {
      call.failure = error.what();
      throw;
    }
  });
}

}  // namespace
}  // namespace cupola::api

using namespace cupola;       // NOLINT(google-build-using-namespace)
using namespace cupola::api;  // NOLINT(google-build-using-namespace)

cupola_status cupola_register(const cupola_extension* extension) {
  return guarded([&] {
    const cupola_extension& given = sized(extension, "extension");
    const std::shared_ptr<void> user(given.user, [release = given.release](void* held) {
      if (release != nullptr) release(held);
    });
    const std::string name = checked_name(required(given.name, "name"));
    refuse_if_built_in(name);
    if (given.convert == nullptr) fail(ErrorKind::InvalidArgument, "nothing describes the results of {}", name);
    const std::shared_ptr<UserConverter> made = given.cpu != nullptr || given.cuda != nullptr
                                                    ? std::make_shared<UserPlugin>(given, user)
                                                    : std::make_shared<UserConverter>(given, user);
    made->name = name;
    made->parameters = checked_parameters(name, required(given.parameters, "parameters"));
    register_extension(made);
  });
}

cupola_status cupola_unregister(const char* name) {
  return guarded([&] {
    if (!unregister_extension(checked_name(required(name, "name")))) {
      fail(ErrorKind::InvalidArgument, "nothing is registered for {}", name);
    }
  });
}

cupola_status cupola_load_extensions(const char* path) {
  return guarded([&] {
    // A bare name would make the system search its own folders, and not the working one.
    std::error_code error;
    const std::filesystem::path file = std::filesystem::canonical(path_from_utf8(required(path, "path")), error);
    std::string why_not = error.message();
    const std::optional<SharedLibrary> library = error ? std::nullopt : SharedLibrary::open(file, &why_not);
    if (!library) fail(ErrorKind::BadFile, "cannot open '{}' as a shared library: {}", path, why_not);
    void* entry = library->symbol(kEntry);
    if (entry == nullptr) {
      fail(ErrorKind::BadFile, "'{}' has no function {}: define it with CUPOLA_EXTENSIONS, from cupola/extend.hpp",
           path, kEntry);
    }
    const cupola_callback enter = [](void* function, cupola_call* call) {
      return reinterpret_cast<cupola_status (*)(cupola_call*)>(function)(call);
    };
    ExtensionCall().invoke(enter, entry, "library", path);
  });
}

cupola_status cupola_call_fail(cupola_call* call, cupola_status status, const char* message) {
  within(call, [&](ExtensionCall& self) { self.failure = message != nullptr ? message : ""; });
  return status;
}

cupola_status cupola_call_operator(cupola_call* call, const char* name, const cupola_value* arguments, size_t count,
                                   cupola_value* result) {
  return within(call, [&](ExtensionCall& self) {
    std::vector<lowering::Call::Argument> given;
    for (const cupola_value& argument : required(arguments, count, "arguments")) {
      given.push_back({argument.name != nullptr ? argument.name : "", self.from_c(argument)});
    }
    *required(result, "result") = self.to_c(self.conversion().apply(required(name, "name"), given));
  });
}

cupola_status cupola_call_program(cupola_call* call, const cupola_program* program, const cupola_value* inputs,
                                  size_t count, cupola_value* result) {
  return within(call, [&](ExtensionCall& self) {
    Item::List given;
    for (const cupola_value& input : required(inputs, count, "inputs")) given.push_back(self.from_c(input));
    *required(result, "result") = self.to_c(self.conversion().apply(required(program, "program")->program, given));
  });
}

cupola_status cupola_call_constant(cupola_call* call, const cupola_tensor* tensor, cupola_value* result) {
  return within(call, [&](ExtensionCall& self) {
    const cupola_named_tensor named{"constant", *required(tensor, "tensor")};
    const Tensor copy = import_tensors({&named, 1}).tensors.at(named.name);
    const Value constant = self.conversion().builder().constant(copy);
    *required(result, "result") = self.to_c(Item(lowering::Alias(constant, std::vector<int>{})));
  });
}

cupola_status cupola_call_return(cupola_call* call, const cupola_value* result) {
  return within(call, [&](ExtensionCall& self) {
    self.conversion();
    self.returned = self.from_c(*required(result, "result"));
  });
}
