#include "backends/cuda/library_kernel.hpp"

#include <algorithm>
#include <utility>

#include "fuse/program.hpp"
#include "plan/arena.hpp"

namespace cupola::cuda {
namespace {

using Code = Instruction::Code;

bool is_aligned(const Expr& offset, DType dtype) {
  return exact_div(offset * static_cast<int64_t>(size_of(dtype)), kLibraryAlignment).has_value();
}

class EpilogueMatcher {
 public:
  EpilogueMatcher(const Group& group, DType dtype) : group_(group), code_(group.program.code), dtype_(dtype) {}

  std::optional<SimpleEpilogue> match() {
    const Instruction* store = only_store(group_.program);
    if (store == nullptr) return std::nullopt;
    const std::optional<Operand> output = matrix(*store);
    if (!output || !has_distinct_rows(*output)) return std::nullopt;
    found_.output = *output;

    const Instruction* sum = &at(store->args[0]);
    if (sum->code == Code::Apply && sum->op == Op::Max) {
      const int zero = is_zero(at(sum->args[0])) ? 0 : 1;
      if (!is_zero(at(sum->args[zero]))) return std::nullopt;
      found_.relu = true;
      sum = &at(sum->args[1 - zero]);
    }
    return add_terms(*sum) && has_product_ ? std::optional(found_) : std::nullopt;
  }

 private:
  // Looks through rounding to the operands' own type: leaving that out only makes the result more exact.
  const Instruction& at(int position) const {
    const Instruction& step = code_[position];
    return step.code == Code::Cast && step.narrow == dtype_ ? at(step.args[0]) : step;
  }

  static bool is_zero(const Instruction& step) { return step.code == Code::Constant && as_double(step.value) == 0; }

  static bool has_distinct_rows(const Operand& matrix) {
    return matrix.shape[0] == 1 || provably_less_equal(matrix.shape[1], matrix.strides[0]);
  }

  std::optional<Operand> matrix(const Instruction& access) const {
    const Slot& slot = group_.slots[access.slot];
    if (slot.dtype != dtype_ || slot.external || depends_on(access.index, Atom::Kind::Value)) return std::nullopt;
    const Shape& loops = group_.program.loops;
    const std::optional<Expr> row_stride = stride_along(access.index, 0);
    const std::optional<Expr> column_stride = stride_along(access.index, 1);
    if (!row_stride || !column_stride || (loops[1] != 1 && *column_stride != 1)) return std::nullopt;
    const Expr offset = substitute_axes(access.index, std::vector<Expr>(2));
    if (!is_aligned(offset, dtype_)) return std::nullopt;
    return Operand{access.slot, offset, loops, {*row_stride, *column_stride}};
  }

  bool add_terms(const Instruction& term) {
    if (term.code == Code::Accumulator) return !std::exchange(has_product_, true);
    if (term.code == Code::Apply && term.op == Op::Add)
      return add_terms(at(term.args[0])) && add_terms(at(term.args[1]));
    const std::optional<Operand> loaded = term.code == Code::Load ? matrix(term) : std::nullopt;
    if (!loaded) return false;
    if (!found_.bias && loaded->strides[0] == 0) {
      found_.bias = loaded;
    } else if (!found_.residual && has_distinct_rows(*loaded)) {
      found_.residual = loaded;
    } else {
      return false;
    }
    return true;
  }

  const Group& group_;
  const std::vector<Instruction>& code_;
  DType dtype_;
  SimpleEpilogue found_;
  bool has_product_ = false;
};

}  // namespace

std::optional<SimpleEpilogue> match_simple_epilogue(const Group& group) {
  const std::optional<DType> dtype = library_dtype(group);
  const bool is_plain = dtype && !is_narrow(group) && pair_distance(group.core) == 0;
  return is_plain ? EpilogueMatcher(group, *dtype).match() : std::nullopt;
}

std::optional<DType> library_dtype(const Group& group) {
  const std::vector<const Operand*> operands = operands_of(group.core);
  if (operands.size() < 2) return std::nullopt;
  const DType dtype = group.slots[operands[0]->slot].dtype;
  const bool has_it = is_narrow(group) ? dtype != DType::U8 : is_half(dtype) || dtype == DType::F32;
  return has_it && group.slots[operands[1]->slot].dtype == dtype ? std::optional(dtype) : std::nullopt;
}

bool is_static(const Operand& operand) {
  return std::ranges::all_of(operand.shape, &Expr::is_constant) &&
         std::ranges::all_of(operand.strides, &Expr::is_constant);
}

LibraryKernel::LibraryKernel(const Problem& problem)
    : gpu_(problem.gpu),
      dtype_(library_dtype(problem.group).value()),
      slots_(problem.group.slots),
      group_slots_(slots_.size()) {}

Operand LibraryKernel::add_slot(DType dtype, const Shape& shape) {
  slots_.push_back({dtype, element_count(shape)});
  Operand dense{static_cast<int>(slots_.size()) - 1, 0, shape, dense_strides(shape)};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) dense.strides[axis] = 0;
  }
  return dense;
}

bool LibraryKernel::is_usable(const Operand& operand) const {
  return !slots_[operand.slot].external && is_aligned(operand.offset, dtype_);
}

Operand LibraryKernel::stage_input(const Operand& operand, bool fit) {
  if (fit && is_usable(operand)) return operand;
  if (!copy_) copy_.emplace(gpu_);
  return before_.emplace_back(Transfer{add_slot(dtype_, operand.shape), operand}).to;
}

Operand LibraryKernel::stage_result(const Operand& operand) {
  if (is_usable(operand)) return operand;
  if (!copy_) copy_.emplace(gpu_);
  return after_.emplace_back(Transfer{operand, add_slot(dtype_, operand.shape)}).from;
}

SimpleEpilogue LibraryKernel::stage_product(const Problem& problem) {
  const DType sums = is_integer(dtype_) ? DType::I32 : is_quantised(dtype_) ? DType::F32 : dtype_;
  const Group rest = epilogue_of(problem.group, sums);
  epilogue_ = build_loop_kernel({problem.gpu, rest, problem.hints});
  const Operand product = add_slot(sums, product_shape(problem.group));
  product_slot_ = product.slot;
  return {product};
}

void* LibraryKernel::address(const Operand& operand, const Call& call) const {
  return static_cast<std::byte*>(call.slots[operand.slot]) +
         evaluate(operand.offset, call.sizes) * size_of(dtype_of(operand));
}

size_t LibraryKernel::extra_slot_bytes(size_t slot, Sizes sizes) const {
  return align_for_device(evaluate(slots_[slot].count, sizes) * size_of(slots_[slot].dtype));
}

size_t LibraryKernel::workspace_bytes(Sizes sizes) const {
  size_t bytes = std::max(scratch_bytes(sizes), epilogue_ ? epilogue_->workspace_bytes(sizes) : 0);
  for (size_t slot = group_slots_; slot < slots_.size(); ++slot) bytes += extra_slot_bytes(slot, sizes);
  return bytes;
}

void LibraryKernel::transfer(Launcher& launcher, const Transfer& transfer, const Call& call) const {
  copy_->enqueue(launcher, {address(transfer.to, call), evaluate(transfer.to.strides, call.sizes)},
                 {address(transfer.from, call), evaluate(transfer.from.strides, call.sizes)},
                 evaluate(transfer.to.shape, call.sizes), size_of(dtype_));
}

void LibraryKernel::enqueue(Launcher& launcher, const Call& call) const {
  std::vector<void*> slots(call.slots.begin(), call.slots.end());
  auto* unused = static_cast<std::byte*>(call.workspace);
  for (size_t slot = group_slots_; slot < slots_.size(); ++slot) {
    slots.push_back(unused);
    unused += extra_slot_bytes(slot, call.sizes);
  }
  const Call staged{slots, call.sizes, unused, call.upcoming, !call.backwards};
  for (const Transfer& copy : before_) transfer(launcher, copy, staged);
  launcher.call_library([&](CUstream stream) { run(staged, stream); });
  for (const Transfer& copy : after_) transfer(launcher, copy, staged);
  if (epilogue_) {
    slots[group_slots_] = slots[product_slot_];  // where epilogue_of expects it
    epilogue_->enqueue(launcher, {std::span(slots).first(group_slots_ + 1), call.sizes, unused, call.upcoming});
  }
}

}  // namespace cupola::cuda
