// A fused group: the work of one kernel, in the form that every backend consumes.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.hpp"

namespace cupola {

// One step of a scalar program. Its position in the program names its result.
struct Instruction {
  enum class Code : uint8_t {
    Constant,     // `value`
    Index,        // the value of `index`
    Load,         // slot[index], widened to `type`
    Accumulator,  // the result of the group's core at (axis 0, axis 1)
    Apply,        // op(args...)
    Cast,         // args[0] converted to `narrow`, rounding or wrapping as a store would, then widened to `type`
    Saturate,     // args[0], an F32, converted to `narrow` as Prim::Saturate does, then widened to `type`
    Reduce,       // args[0] combined by `op` over all the inner axes
    Check,        // reports an index out of range unless args[0] is true
    Store,        // slot[index] = args[0], narrowed; only where args[1] is true, if there is one
    Combine,      // as Store, but slot[index] = op(slot[index], args[0]); several iterations may hit one element
  };

  Code code;
  DType type = DType::F32;  // a compute type; for Store and Combine, that of args[0]
  std::array<int, 3> args = {-1, -1, -1};
  Op op = Op::Add;
  DType narrow = DType::F32;
  int slot = -1;
  // In elements. Over the loop axes, the symbols, and Expr::value(i) for an earlier I64 instruction i. Always in range.
  Expr index = 0;
  Scalar value = int64_t{0};

  bool writes() const { return code == Code::Store || code == Code::Combine; }
  bool has_effect() const { return writes() || code == Code::Check; }
};

// A loop nest. The first `outer` axes are independent. The rest are the inner axes that Reduce combines.
// A store whose index has no inner axis runs once for each outer position. No slot is both loaded and written.
struct Program {
  Shape loops;  // outermost first, in the order that suits memory within each of the two sets; may be empty
  int outer = 0;
  std::vector<Instruction> code;

  int rank() const { return static_cast<int>(loops.size()); }
};

// What a backend needs to place an instruction in the nest.
struct Placement {
  uint32_t axes = 0;  // bit i is set where the result varies along axis i; a Reduce clears the inner axes
  int stage = 0;      // the longest chain of Reduce instructions that it waits for, itself included
};
std::vector<Placement> place(const Program& program);
// The instructions whose results `instruction` uses, those in its index too.
std::vector<int> operands_of(const Instruction& instruction);
// What a Reduce or Scan starts from.
Scalar identity_of(Op op, DType type);

// A strided window on a slot, in elements. Strides are not negative. An axis of size 1 has stride 0.
struct Operand {
  int slot = -1;
  Expr offset;
  Shape shape;
  std::vector<Expr> strides;

  static Operand whole(int slot, const Shape& shape);  // dense, from the start of the slot
  bool is_dense() const;                               // row-major with no gaps
};

// MatMul and Conv feed the program, which then has exactly two outer axes, rows and columns, no inner ones, and one
// Accumulator in compute_type of the operands, or F32 for a narrow product. Operands are shaped and typed as in
// ir/graph.hpp. A constant `b` or `weight` is dense and fills its slot.
struct MatMulCore {  // rows = B * M, columns = N. Each operand has unit stride (or size 1) along one of its last two
                     // axes
  Operand a, b;
  bool allow_tf32 = false;
  std::optional<Operand> scales = {};  // dense, for four-bit weights; `b` is then [1, N, K / 2]
  // Unless this is 0, the program has N / 2 columns, and Accumulators of index 0 and 1. See paired_column.
  int64_t pair_distance = 0;
};
struct ConvCore {     // rows = N * output positions, columns = O. x's rows may overlap. It has unit stride along C, but
                      // for FuseOptions::images
  Operand x, weight;  // weight is dense
  ConvAttr attr;
  Shape output;  // [N, spatial..., O]
  bool allow_tf32 = false;
};

struct NormMatMulCore {  // a MatMulCore of one batch, whose `a` has contiguous rows, which it normalises first
  MatMulCore product;
  NormAttr norm;
  std::optional<Operand> moments;     // written where later steps need them: dense, as Prim::Moments
  std::optional<Operand> statistics;  // of `a`, from the step that wrote it; the moments are then found from these
};

// These write a dense `result` themselves, and their program is empty.
struct AttentionCore {  // q, k and v have unit stride along their last axis; the mask has any strides
  Operand q, k, v, result;
  std::optional<Operand> mask;
  AttentionAttr attr;
  std::optional<Operand> factor = {};  // one F32, for an 8-bit `result`, which is Saturate(attention * factor)
};
struct ScanCore {  // x is dense, [rows, length]
  Operand x, result;
  Op op;
};
struct SortCore {  // x is dense, [rows, length]
  Operand x, result;
  bool descending;
};
struct PluginCore {  // a user's kernel; each operand is dense, from the start of its slot
  std::shared_ptr<const PluginCall> call;
  std::vector<Operand> operands;  // the last `results` of them are written
  int results;
};

using Core =
    std::variant<std::monostate, MatMulCore, ConvCore, NormMatMulCore, AttentionCore, ScanCore, SortCore, PluginCore>;

// A buffer as one group sees it. Its address is a multiple of 16 bytes, or for the CPU's own kernels, of an element.
struct Slot {
  DType dtype;
  Expr count;
  bool constant = false;  // the same bytes in every call, so a kernel may pack it, or read it early
  bool external = false;  // the caller's memory, at another address in every call
  bool written = false;
  // In a group with trips: the elements that each trip moves on, or else the written slot that this one follows. The
  // first trip reads this slot itself, and each later one what the trip before wrote there.
  Expr stride = 0;
  int follows = -1;
};

// A MatMul or Conv group may also measure a dense [rows, columns] result that its program stores, for a norm that
// follows. `slot` gets F32 [rows, columns / run, 2]: the mean and standard deviation of each run of columns.
struct Statistics {
  static constexpr int kShortestRun = 32;
  int source, slot;
  int64_t run;
};

// What the stages of a group are, the last being the group's own core and program.
enum class Join : uint8_t {
  None,
  Excitation,   // a pooling, two products and a scaling
  PooledImage,  // a convolution and its pooling; see pooled_images.hpp
  Chain,        // a MatMul, and one on its result
  Recurrence,   // a product and the rest of a recurrent layer, unless that is the product's own program
};

// It names no buffer and no module, so the groups of repeated layers are equal, and share kernels and tuning.
struct Group {
  Core core;
  Program program;
  std::vector<Slot> slots;
  std::optional<Statistics> statistics;
  Join join = Join::None;
  // Groups on the same slots that run first, in order. A slot that only passes between two stages is scratch, and does
  // not count as written.
  std::vector<Group> before = {};
  std::optional<Expr> trips = {};  // how often a recurrent layer runs all that
};

// The product of a MatMul or NormMatMul core, else null.
const MatMulCore* matmul_of(const Core& core);
MatMulCore* matmul_of(Core& core);
int64_t pair_distance(const Core& core);  // 0 for any other core
// The column of the product that Accumulator `which` holds in one column of the program.
Expr paired_column(int64_t distance, const Expr& column, const Expr& which);
// The rows and columns of a MatMul or Conv group's product.
Shape product_shape(const Group& group);

// In the order of their members, but with what the core writes last.
std::vector<const Operand*> operands_of(const Core& core);
std::vector<Operand*> operands_of(Core& core);
// A narrow product, or an attention with an 8-bit result. See ir/graph.hpp.
bool is_narrow(const Group& group);
// Beyond it a sum of products of bytes could overflow 32 bits.
constexpr int64_t kLongestByteSum = 1 << 16;
// Equal text means equal work. It is the key of tuning results.
std::string to_string(const Group& group);
// One short line for people, such as "matmul 128x768x3072 + gelu".
std::string describe(const Group& group);
// True where the group writes nothing at these sizes. The runtime skips it, so kernels need not cope.
bool is_empty(const Group& group, Sizes sizes);

// A MatMul or Conv group as a plain loop nest on the same slots: slow, but right for every type and shape.
Group as_loops(const Group& group);
// A NormMatMul group as a loop nest and then a MatMul group. The normalised rows pass through one more slot.
std::pair<Group, Group> split_norm(const Group& group);
// A group with statistics as the same group without, and then a loop nest that finds them.
std::pair<Group, Group> split_statistics(const Group& group);
// The program of a MatMul or Conv group as a plain loop nest. It loads the product from a dense array of `dtype` in
// one more slot, after the others.
Group epilogue_of(const Group& group, DType dtype);
// A narrow product as loop nests that widen its 8- and 4-bit operands, each into one more slot, and then a product of
// floats. All have the same slots.
std::vector<Group> split_widening(const Group& group);

}  // namespace cupola
