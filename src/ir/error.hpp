// The one exception type of the core. The C ABI turns it into a status code and a message.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace cupola {

enum class ErrorKind {
  InvalidArgument,  // a wrong input, setting or call
  Unsupported,      // a valid model that uses something we cannot compile
  BadFile,          // unreadable, truncated or damaged
  Unavailable,      // a library or device is missing
  OutOfMemory,
  IndexOutOfRange,  // the model indexed past the end of a tensor
  Device,           // the driver or a vendor library failed
  Internal,         // our own fault
};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace cupola
