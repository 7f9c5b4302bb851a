// The ATen graph: what every front end produces and the lowering consumes. It needs shapes for its inputs alone.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.hpp"

namespace cupola::aten {

// The value that an input, a weight or an earlier node of the same body gave this name.
struct Ref {
  std::string name;
};

// Devices and layouts are dropped on import (they become None): the target device overrides them.
enum class MemoryFormat : uint8_t { Contiguous, ChannelsLast, ChannelsLast3d, Preserve };

// An argument that cannot be represented, such as a complex number. A node that has one is unsupported.
struct Opaque {
  std::string what;
};

struct Body;

struct Argument {
  using None = std::monostate;
  using List = std::vector<Argument>;
  using Subgraph = std::shared_ptr<const Body>;
  std::variant<None, Ref, bool, int64_t, double, std::string, DType, MemoryFormat, List, Subgraph, Opaque> value;
};

// Arguments are matched by name where they have one, and otherwise by position. Defaults may be left out.
struct NamedArgument {
  std::string name;
  Argument argument;
};

struct Node {
  std::string name;      // unique in its body
  std::string op;        // "aten::add_", "operator::floordiv", "higher_order::cond", "torchvision::nms"
  std::string overload;  // "Tensor"; empty for the default one
  std::vector<NamedArgument> arguments;
  std::vector<Argument> results;          // each a Ref, a List of them, or None where it is unused
  std::string module;                     // such as "layer1.0.conv2"; empty for the root
  std::vector<std::string> module_types;  // the classes of that module and of those around it, with their packages
};

// A dynamic size as the front end traced it. Equal formulas are equal sizes.
struct TracedSize {
  std::string formula;          // in sympy's notation
  std::optional<int64_t> hint;  // absent where it depends on the contents of a tensor
};

// What a front end saw of a tensor. The lowering infers types and shapes itself, and only checks them against this.
struct TensorType {
  DType dtype;
  std::vector<std::optional<int64_t>> shape;  // empty where a size is dynamic
  // Its axes in eager's memory, outermost first, which decides what aliases what. Absent unless it is dense.
  std::optional<std::vector<int>> order;
  bool on_gpu = false;
  std::map<size_t, TracedSize> traced;  // by axis, for the dynamic sizes
};

struct Body {
  std::vector<std::string> parameters;  // of a subgraph; the main body sees the program's inputs and weights
  std::vector<Node> nodes;
  std::vector<Argument> results;
  std::map<std::string, TensorType> recorded_types;  // by value; any may be missing
};

// One leaf of the flattened (args, kwargs).
struct Input {
  std::string name;
  // Set for a leaf that is not a tensor. The program is specialised to this value, and the engine does not take it.
  std::optional<Argument> constant;
  DType dtype = DType::F32;
  Shape shape;                        // over Program::symbols
  std::vector<int> order;             // as GraphInput::order
  std::optional<DType> converted_to;  // the type that the body expects, where it is not `dtype`
};

struct ByteRange {
  uintptr_t begin = 0, end = 0;
};

struct Weight {
  enum class Kind : uint8_t { Parameter, Buffer, Constant };
  Kind kind;
  std::string value;  // its name in the body
  std::string name;   // its name in the state_dict
  Tensor tensor;      // tied weights share their bytes
  ByteRange source;   // where it was read from. Weights whose ranges overlap are views of one storage in eager
};

// One leaf of the flattened result.
struct Output {
  // Tensors and sizes become the outputs of the primitive graph, in order; a size is a 0-d I64 tensor there.
  enum class Kind : uint8_t { Tensor, Size, Constant };
  Kind kind = Kind::Tensor;
  std::string name;  // its path in the result, such as "logits" or "hidden_states.2"; "output_<i>" in a plain tuple
  Argument value;    // a Ref, or the constant
};

// A functionalised graph lists its writes: when the call ends, the input or buffer `target` holds `value`.
struct Mutation {
  Ref target, value;
};

struct Program {
  Body body;
  std::vector<Input> inputs;  // those that are tensors become the inputs of the primitive graph, in order
  std::vector<Weight> weights;
  std::vector<Output> outputs;
  std::vector<Mutation> mutations;
  std::vector<Symbol> symbols;
  std::vector<Guard> guards;
  std::string in_spec, out_spec;           // PyTorch's serialised pytrees; opaque to the core
  std::string device = "cpu";              // where it was captured, which decides the autocast regions that apply
  std::vector<Program> alternatives = {};  // as Graph::alternatives
};

// "aten.add_.Tensor", as PyTorch prints it.
std::string display_name(const Node& node);

// What the user asks of one tensor input. Whatever is left empty stays as it was exported.
struct InputSpec {
  std::vector<int64_t> min, opt, max;  // all three or none; equal for a static input
  std::optional<DType> dtype;
  std::vector<int> order;
};

// One spec for each tensor input, in order. A range may narrow the exported one, down to a single size, and `opt`
// becomes the hint. Throws InvalidArgument where a spec asks for a size that the export does not cover. An input of
// another dtype is converted, on entry, to the one that the model was exported with.
void apply_input_specs(Program& program, const std::vector<InputSpec>& specs);

}  // namespace cupola::aten
