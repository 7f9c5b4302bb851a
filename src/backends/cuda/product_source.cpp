#include "backends/cuda/product_source.hpp"

#include "backends/cuda/codegen.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {

ProductSource::ProductSource(const Group& group, const Weights& weights, int weight_slot, int width,
                             const ConvCore* conv, const std::vector<int>& returned)
    : text(operands_source(group) +
           epilogue_source(group, width, "Epilogue",
                           group.statistics ? std::vector{group.statistics->source} : returned)) {
  size("rows", group.program.loops[0]);
  constant("kColumns", weights.columns);
  constant("kPackedColumns", weights.packed_columns());
  text +=
      fmt::format("INLINE const char* weights(const Operands& p) {{ return reinterpret_cast<const char*>(p.b{}); }}\n",
                  weight_slot);

  const ConvAttr attr = conv != nullptr ? conv->attr : ConvAttr{{1, 1}, {1, 1}, {0, 0}, {0, 0}};
  for (const size_t axis : {0, 1}) {
    const char letter = "YX"[axis];
    constant(fmt::format("kStride{}", letter), attr.stride[axis]);
    constant(fmt::format("kDilation{}", letter), attr.dilation[axis]);
    constant(fmt::format("kPad{}", letter), attr.pad_before[axis]);
    constant(axis == 0 ? "kKernelHeight" : "kKernelWidth",
             conv != nullptr ? conv->weight.shape[axis + 1].constant() : 1);
    size(axis == 0 ? "output_height" : "output_width", conv != nullptr ? conv->output[axis + 1] : 1);
  }
}

void ProductSource::constant(std::string_view name, int64_t value) {
  text += fmt::format("constexpr int {} = {};\n", name, value);
}

void ProductSource::size(std::string_view name, const Expr& value) {
  text += fmt::format("INLINE int {}(const Operands& p) {{ return {}; }}\n", name, size_source(value));
}

int64_t checked_rows(const Expr& count, Sizes sizes) {
  const int64_t rows = evaluate(count, sizes);
  if (rows > INT32_MAX / 2) fail(ErrorKind::Unsupported, "a product of {} rows is too large for one call", rows);
  return rows;
}

}  // namespace cupola::cuda
