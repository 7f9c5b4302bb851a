// Non-maximum suppression. Boxes go in order of score, a word of 64 at a time, so a loop has one trip for each word.
#include <cmath>

#include "lower/counts.hpp"
#include "lower/table.hpp"

namespace cupola::lowering {
namespace {

constexpr int64_t kWord = 64;

// torchvision compares a float with a double, which is to compare it with the float just below that double.
double threshold_for(DType dtype, double threshold) {
  const auto rounded = static_cast<float>(threshold);
  if (dtype == DType::F64 || rounded <= threshold) return dtype == DType::F64 ? threshold : rounded;
  return std::nextafter(rounded, -std::numeric_limits<float>::infinity());
}

// [words, words * 64]. Bit k of (w, j) is set where box 64w + k comes before box 64w + j, and overlaps it too much.
// The last box stands in for those past the end, which come after every real one and so suppress none.
Value overlap_bits(Value boxes, const Expr& words, double threshold) {
  const Shape shape = {words, words * kWord, kWord};
  const std::vector<Expr> axes = axes_of(shape);
  const auto corners_of = [&](const Expr& offset) {
    std::array<Value, 4> corners;
    const Expr box = min(axes[0] * kWord + offset, boxes.size(0) - 1);
    for (int i = 0; i < 4; ++i) corners[i] = view(boxes, shape, {box, i});
    return corners;
  };
  const std::array<Value, 4> a = corners_of(axes[2]), b = corners_of(axes[1]);
  const auto area = [](const std::array<Value, 4>& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  const auto shared = [&](int axis) {
    return maximum(minimum(a[axis + 2], b[axis + 2]) - maximum(a[axis], b[axis]), 0);
  };
  const Value both = shared(0) * shared(1);
  const Value overlaps = less(threshold_for(boxes.dtype(), threshold), both / (area(a) + area(b) - both));
  const Value bit = positions(*boxes.builder, shape, 2);
  const Value suppresses = overlaps & less(bit, positions(*boxes.builder, shape, 1));
  return remove_axes(sum(binary(Op::ShiftLeft, cast(suppresses, DType::I64), bit), {2}), {2});
}

// Its state marks the suppressed boxes, counting from the first of the word that it has just settled.
std::shared_ptr<Graph> settle_one_word(const Graph& outer, const Expr& width) {
  auto body = std::make_shared<Graph>(Graph{.symbols = outer.symbols});
  Builder builder(*body);
  const Value before = builder.input({}, DType::Bool, {width}), bits = builder.input({}, DType::I64, {width});
  const auto moved_on = [&](const Expr& position) { return min(position + kWord, width - 1); };
  Value kept = builder.fill(DType::I64, {}, int64_t{0});
  for (int64_t box = 0; box < kWord; ++box) {
    const Value is_out = view(before, {}, {moved_on(box)}) | differs(view(bits, {}, {box}) & kept, 0);
    kept = kept | where(is_out, builder.fill(DType::I64, {}, int64_t{0}), static_cast<int64_t>(uint64_t{1} << box));
  }
  builder.output({}, remap_axis(before, 0, width, moved_on) | differs(bits & kept, 0));
  return body;
}

Value nms(Call& c) {
  Builder& builder = c.builder();
  if (c.tensor("dets").rank() != 2 || c.tensor("scores").rank() != 1 || !is_float(c.tensor("dets").dtype())) {
    fail(ErrorKind::InvalidArgument, "it takes float boxes of shape [N, 4] and scores of shape [N]");
  }
  const Expr count = c.tensor("dets").size(0), words = ceil_div(count, kWord), width = words * kWord;
  if (count == 0) return builder.fill(DType::I64, {0}, int64_t{0});
  const Value order = argsort(conform(c.tensor("scores"), {count}), 0, true);
  const Value boxes = index_select(widen(conform(c.tensor("dets"), {count, 4})), 0, order);
  const std::array operands = {builder.fill(DType::Bool, {width}, int64_t{0}),
                               overlap_bits(boxes, words, c.real("iou_threshold"))};
  const Value history = builder.add(Prim::Loop, DType::Bool, {words + 1, width}, operands,
                                    LoopAttr{settle_one_word(builder.graph(), width), 1});
  const Expr box = Expr::axis(0, count);
  const Value suppressed = view(history, {count}, {floor_div(box, kWord) + 1, mod(box, kWord)});
  return index_select(order, 0, true_positions(~suppressed)[0]);
}

constexpr Operator kOperators[] = {
    {"torchvision::nms", "dets,scores,iou_threshold", nms},
};

}  // namespace

Operators detection_operators() { return kOperators; }

}  // namespace cupola::lowering
