// The generated part of a kernel: its operands, sizes and fused expressions, as CUDA source.
#pragma once

#include <string>

#include "backends/cuda/launch.hpp"

namespace cupola::cuda {

// The type of an element in memory, as kernels/common.cuh names it: f16, bf16, float, i64, bool...
std::string type_name(DType dtype);

// Includes common.cuh, math.cuh and reduce.cuh, and defines `Offset` (int, or i64 where a slot may be large) and
//   struct Operands { T0* b0; T1* b1; ...; i64 s0, s1, ...; int* index_error; i64 backwards; };
// with a pointer for each slot and a member for each symbol that the group uses. It is 8-byte aligned.
// `in_order(p, n, count)` is n, or count - 1 - n where the call runs backwards. `any_address(p)` depends on every
// pointer, for wait_for_previous_after.
std::string operands_source(const Group& group);
// Appends an Operands to a kernel's arguments.
void add_operands(Arguments& arguments, const Group& group, const Launcher& launcher, const Call& call);

// An expression of symbols, for code that has `const Operands& p` in scope. A static size is a literal.
std::string size_source(const Expr& size);

// For a MatMul or Conv group. Defines the program for `width` columns of one row, starting at a multiple of `width`:
//   struct Epilogue {
//     static constexpr int kWidth;
//     // What the program reads from memory, by what it varies with. Ask for it early to hide the wait.
//     struct Loaded { Column column; Row row; Element element; };
//     static Loaded load(p, row, column);  // or load_column(p, column), load_row(p, row), load_element(p, row, column)
//     static Vector<float, kWidth> finish(p, row, column, const Loaded&, const float (&sums)[kWidth], bool inside);
//     static Offset source_column(column);
//   };
// `finish` writes nothing unless `inside`, and gives what it stores in the slots `returned`, one after another.
// It does not write those of them that the group says are not written.
// Row and column must be in range. `width` is a power of two up to 16, and need not divide the number of columns.
// Where the group has pairs, the columns are so counted that the two of a pair are neighbours; `source_column` gives
// the product's own. In the same way a program with more accumulators takes `together` sums for each of its columns.
std::string epilogue_source(const Group& group, int width, std::string_view name = "Epilogue",
                            const std::vector<int>& returned = {}, int together = 1);

}  // namespace cupola::cuda
