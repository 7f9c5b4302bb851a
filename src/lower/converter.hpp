// The lowering of an operator that a user has added.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/plugin.hpp"
#include "lower/interpreter.hpp"

namespace cupola::lowering {

// For each of an extension's parameters; none where it was left at its default.
using ExtensionArguments = std::span<const std::optional<Item>>;

// What a converter builds with. Each method throws Unsupported where something cannot be lowered.
class Conversion {
 public:
  // `run` lowers the nodes of a scope's body.
  Conversion(Builder& builder, bool on_gpu, std::string module, std::function<void(Scope&)> run)
      : builder_(builder), on_gpu_(on_gpu), module_(std::move(module)), run_(std::move(run)) {}

  Builder& builder() const { return builder_; }
  bool on_gpu() const { return on_gpu_; }

  // `op` is named as an extension is. An argument with no name goes by position.
  Item apply(Name op, std::span<const Call::Argument> arguments) const;
  Item apply(const aten::Program& program, std::span<const Item> inputs) const;
  // One use of a plugin, whose results are nested, typed and shaped as the tensors in `like`.
  Item apply(std::shared_ptr<const Plugin> plugin, ExtensionArguments arguments, const Item& like) const;

 private:
  Builder& builder_;
  bool on_gpu_;
  std::string module_;
  std::function<void(Scope&)> run_;
};

struct Converter : virtual Extension {
  virtual Item convert(const Conversion& conversion, ExtensionArguments arguments) const = 0;
};

std::shared_ptr<const Converter> find_converter(const aten::Node& node);  // null where there is none

}  // namespace cupola::lowering
