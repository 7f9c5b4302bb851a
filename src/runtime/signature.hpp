// What an engine takes and gives, and the checks on each call.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fuse/schedule.hpp"
#include "ir/graph.hpp"
#include "runtime/boundary.hpp"

namespace cupola {

struct Port {
  std::string name;
  std::string label;  // "input 'x'", for messages
  DType dtype;
  cupola_dtype external;
  Shape shape;
  std::vector<int32_t> order;  // every axis, outermost first
  bool written = false;

  // For each axis. `fixed` is -1 where the size is dynamic, and `max` where it is unbounded.
  std::vector<int64_t> fixed, min, opt, max;
  std::vector<std::string> symbolic;
};

// The graph must outlive it. Its checks allocate nothing unless they fail.
class Signature {
 public:
  Signature(const Graph& graph, Device device);

  std::span<const Port> inputs() const { return inputs_; }  // the caller's, without the state
  std::span<const Port> outputs() const { return outputs_; }

  // Checks all but the data, and gives each symbol's value. That is valid until this thread's next check.
  Sizes check_inputs(std::span<const TensorRef> inputs) const;
  // Which of the graph's alternatives runs a call that has passed that check, if one does.
  std::optional<size_t> alternative_for(Sizes sizes) const;
  // Sets the symbol of a count, and checks the conditions on it. `pending` are the counts that are still to come.
  void take_count(std::span<int64_t> sizes, int symbol, int64_t value, std::span<const Count> pending) const;
  void check_outputs(std::span<const TensorRef> outputs, Sizes sizes) const;
  // Until the counts are known, a size that depends on one is -1.
  void describe_outputs(std::span<TensorRef> outputs, Sizes sizes, bool counted = false) const;

 private:
  // The size of an input's axis is scale * symbol + offset, where those two hold only symbols that come earlier.
  struct Source {
    int symbol, input, axis;
    Expr scale, offset;
  };

  Port make_port(std::string_view role, const std::string& name, const Node& node, std::span<const int> order) const;
  void find_sources();
  void check_kind(const Port& port, const TensorRef& tensor) const;
  void check_sizes(const Port& port, const TensorRef& tensor, Sizes sizes) const;
  void check_guard(const Guard& guard, Sizes sizes) const;
  std::string text_of(const Expr& expr) const;
  std::string origins_of(const Expr& expr, Sizes sizes) const;

  const Graph& graph_;
  Device device_;
  std::vector<int64_t> hints_;
  std::vector<Port> inputs_, outputs_;
  std::vector<Source> sources_;
};

}  // namespace cupola
