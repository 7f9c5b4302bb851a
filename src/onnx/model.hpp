// An ONNX model in memory. Values go by number, and weights are computed only when they are written.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "ir/expr.hpp"
#include "ir/tensor.hpp"

namespace cupola::onnx {

// One value of the model.
struct Wire {
  int id = -1;
  DType dtype = DType::F32;
  Shape shape;

  explicit operator bool() const { return id >= 0; }
  int rank() const { return static_cast<int>(shape.size()); }
};

struct Body;
using Attribute = std::variant<int64_t, float, std::string, std::vector<int64_t>, std::shared_ptr<Body>>;
using Attributes = std::map<std::string, Attribute>;

struct Operation {
  std::string type;
  std::vector<int> inputs;  // -1 leaves an optional one out
  std::vector<Wire> outputs;
  Attributes attributes;
  std::string module;
};

struct Body {
  std::vector<Wire> inputs, outputs;
  std::vector<Operation> operations;
};

struct Weight {
  DType dtype;
  std::vector<int64_t> shape;
  std::function<Tensor()> make;
};

struct Model {
  // 20 is the newest that TensorRT 10.0 lists, but convolutions and others take bfloat16 only from 22.
  int64_t opset = 20;
  Body main;
  std::map<int, Weight> weights;
  std::map<int, std::string> names;  // of every value; no two are the same
  std::vector<std::string> symbols;
  std::map<std::string, std::string> metadata;
};

// TensorProto.DataType.
int64_t type_code(DType dtype);

// Throws Unavailable, with the remedy, in a build that has no protobuf library.
void require_protobuf();
// Protobuf's limit is 2 GiB, and the rest of a model needs some of that.
constexpr size_t kMostInlineBytes = (size_t{1} << 31) - (size_t{64} << 20);
size_t weight_bytes(const Model& model);
// With every weight inside.
std::string serialise(const Model& model);
// Where the weights exceed `most_inline_bytes`, they go to a file beside it, with ".data" added to its name.
void save(const Model& model, const std::filesystem::path& path, size_t most_inline_bytes = kMostInlineBytes);

}  // namespace cupola::onnx
