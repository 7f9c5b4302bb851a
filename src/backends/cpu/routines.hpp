// Operations on two-dimensional blocks of elements, from which every CPU kernel is put together.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ir/dtype.hpp"
#include "ir/op.hpp"
#include "ir/rounding.hpp"

namespace cupola::cpu {

// Strides are in elements. A stride of 0 repeats one row or one column.
struct Block {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  template <class T>
  T* row(int64_t index) const {
    return static_cast<T*>(data) + index * row_stride;
  }
  Block from(int64_t row, int64_t column, size_t element_bytes) const {
    const int64_t offset = (row * row_stride + column * column_stride) * static_cast<int64_t>(element_bytes);
    return {static_cast<std::byte*>(data) + offset, row_stride, column_stride};
  }
};

// Computes blocks[0] from the blocks after it. Columns are contiguous, but an operand of a routine that takes several
// may repeat one column. An element's result does not depend on where in the block it lies.
using Routine = void (*)(const Block* blocks, int64_t rows, int64_t columns);

// These give the fastest routine that this processor has. `type` is the compute type of the operands.
Routine op_routine(Op op, DType type);
// One of the two is a compute type, and where `from` is not, `to` is its compute type; or it has 8 bits, and `to` is
// F32.
Routine convert_routine(DType from, DType to);
// Between F32 and I8, U8 or F8E4M3.
Routine saturate_routine(DType to);
Routine widen_bytes_routine(DType from);
// Combines each row of blocks[1] into one element of blocks[0].
Routine fold_routine(Op op, DType type);
// Takes any strides on both sides.
Routine copy_routine(size_t element_bytes);
// On I64, with the meaning that they have in an Expr.
Routine floor_div_routine();
Routine mod_routine();

template <class... Operands>
void run_routine(Routine routine, int64_t rows, int64_t columns, const Block& result, const Operands&... operands) {
  const Block blocks[] = {result, operands...};
  routine(blocks, rows, columns);
}

// The routines of one instruction set. The functions give null where they have nothing better than a plain loop.
struct VectorRoutines {
  Routine (*op)(Op op);  // on F32
  Routine (*convert)(DType from, DType to);
  Routine (*fold)(Op op);  // on F32
  Routine (*copy)(size_t element_bytes);
  const char* instruction_set;
};
const VectorRoutines& vector_routines();

// What vector code falls back on for strides that it cannot use.
Routine plain_copy_routine(size_t element_bytes);

}  // namespace cupola::cpu
