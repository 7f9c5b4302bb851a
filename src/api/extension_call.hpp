// One call of a user's callback: its values as C sees them, and its failure.
#pragma once

#include <deque>
#include <exception>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cupola/extend.h"
#include "lower/converter.hpp"

namespace cupola::api {

// Changes cupola_call::compilation.
void begin_compilation();

class ExtensionCall : public cupola_call {
 public:
  ExtensionCall() : cupola_call{sizeof(cupola_call)} {}
  ExtensionCall(const Extension& extension, const lowering::Conversion& conversion, lowering::ExtensionArguments given);
  explicit ExtensionCall(const PluginLaunch& launch);
  ExtensionCall(const ExtensionCall&) = delete;
  ExtensionCall& operator=(const ExtensionCall&) = delete;

  // Throws where the callback fails. The message begins "the <role> <name>".
  void invoke(cupola_callback callback, void* user, std::string_view role, std::string_view name);

  const lowering::Conversion& conversion() const;  // throws outside `convert`
  cupola_value to_c(const lowering::Item& item);
  lowering::Item from_c(const cupola_value& value, int depth = 0) const;

  std::optional<lowering::Item> returned;
  std::string failure;
  std::exception_ptr inner_failure;  // of an extension that this one called; its message needs no adding to

 private:
  cupola_value to_c(const PluginArgument& argument, Sizes sizes, std::span<const PluginTensor>& tensors);
  cupola_value to_c(const PluginTensor& tensor);
  cupola_value holding(cupola_value parent, std::vector<cupola_value> items);
  cupola_value with_handle(cupola_value value, const lowering::Item& item);
  void set_arguments(const Extension& extension, std::vector<cupola_value> values);

  const lowering::Conversion* conversion_ = nullptr;
  std::deque<std::vector<cupola_value>> lists_;
  std::deque<std::string> texts_;
  std::map<uint64_t, lowering::Item> items_;  // by handle
};

}  // namespace cupola::api
