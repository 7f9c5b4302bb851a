// Writes a group's program as straight-line CUDA, for the elements that one thread holds.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "fuse/group.hpp"

namespace cupola::cuda {

// An expression as CUDA source of type `type`. `variable` names its axes and values.
std::string expr_source(const Expr& expr, const std::string& type,
                        const std::function<std::string(const Atom&)>& variable = {});
std::string literal(DType type, Scalar value);
// A function object for an operation on two operands.
std::string combiner(Op op);

// A thread holds `width` lanes along `vector_axis`, and one or more copies at other positions on the inner axes.
// The surrounding code defines axis_name(axis, copy) for each axis; for the vector axis it counts whole vectors.
// Code is written on demand, once for each lane and copy along which an instruction varies.
class ScalarCode {
 public:
  ScalarCode(const Group& group, int vector_axis, int width);

  std::string axis_name(int axis, int copy) const;
  bool varies_with_lane(int instruction) const;
  bool is_inner(int instruction) const { return (placements_[instruction].axes >> group_.program.outer) != 0; }

  // The name of an instruction's result.
  std::string value(int instruction, int copy, int lane);
  // Writes a Store, Combine or Check, for all lanes. It takes effect only where `guard` holds.
  void effect(int instruction, int copy, const std::string& guard);
  // Gives an instruction's result a name from outside: the accumulator, or a finished reduction.
  void define(int instruction, int lane, std::string name);

  // A variable that holds memory as it was read, not yet widened.
  struct Fetched {
    std::string type, name;
  };
  // Reads the memory of a Load now, so that its latency passes before its first use.
  std::vector<Fetched> fetch(int instruction, int copy);
  // Forgets what was written inside a loop that has just closed.
  void forget_inner();

  void line(const std::string& text) { text_ += "  " + text + "\n"; }
  std::string take_text() { return std::exchange(text_, {}); }

 private:
  using Key = std::tuple<int, int, int>;
  Key key(int instruction, int copy, int lane) const;
  Expr at_lane(const Expr& index, int lane) const;
  // How far apart the lanes of an access lie, where that is 0, or 1 with the first aligned.
  std::optional<int> lane_step(int instruction) const;
  bool is_same_in_each_lane(int instruction) const;
  std::string index_source(const Expr& index, int copy, int lane);
  std::string address(int instruction, int copy, int lane);
  std::string compute(int instruction, int copy, int lane);
  bool saturates(const Instruction& store) const;
  std::string function_name(const Instruction& instruction) const;

  const Group& group_;
  const std::vector<Instruction>& code_;
  std::vector<Placement> placements_;
  int vector_axis_, width_;
  bool stores_only_halves_, stores_only_bytes_;
  std::map<Key, std::string> values_, elements_;
  std::string text_;
};

}  // namespace cupola::cuda
