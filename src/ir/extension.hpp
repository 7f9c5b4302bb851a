// The operators that users have added, by name. lower/converter.hpp and ir/plugin.hpp say what one can do.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ir/error.hpp"

namespace cupola {

struct Extension {
  virtual ~Extension() = default;

  std::string name;  // "library::operator", then ".overload" for any but the default one
  std::vector<std::string> parameters;
};

// A user's callback failed. Unlike an operator that is not supported, it stops the compile.
class ExtensionError : public Error {
 public:
  using Error::Error;
};

// It replaces any of the same name. An engine keeps the one that it was built or loaded with.
void register_extension(std::shared_ptr<const Extension> extension);
bool unregister_extension(std::string_view name);
std::shared_ptr<const Extension> find_extension(std::string_view name);  // null where there is none
// Whether any overload of "library::operator" has one.
bool is_extended(std::string_view op);

}  // namespace cupola
