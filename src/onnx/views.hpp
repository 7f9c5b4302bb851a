// Turns index arithmetic back into ONNX's operators. Gather on computed positions is the last resort.
#pragma once

#include <vector>

#include "onnx/writer.hpp"

namespace cupola::onnx {

// The elements of `source` at `index`, which is over the axes of `shape`. Expr::value(j) is values[j], which broadcasts
// to `shape`. Axes along which nothing changes have size 1.
Wire compact_view(Writer& writer, const Wire& source, Shape shape, const IndexMap& index,
                  const std::vector<Wire>& values = {});

// `base` with `updates` put at `index`, which is over the axes of `updates`. `reduction` is as ScatterElements takes
// it.
Wire scatter(Writer& writer, const Wire& base, const Wire& updates, const IndexMap& index,
             const std::vector<Wire>& values, const std::string& reduction);

}  // namespace cupola::onnx
