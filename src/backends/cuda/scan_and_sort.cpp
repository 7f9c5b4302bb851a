#include <algorithm>
#include <bit>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/scalar_code.hpp"
#include "backends/cuda/tactics.hpp"
#include "backends/cuda/template_kernel.hpp"
#include "ir/error.hpp"

namespace cupola::cuda {
namespace {

// The power of two in [least, most] that is nearest above `size`.
int power_of_two_for(int64_t size, int least, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(size, least, most))));
}

class ScanKernel : public TemplateKernel {
 public:
  ScanKernel(const Gpu& gpu, const Group& group, const std::string& source, const Geometry& geometry, Expr segments)
      : TemplateKernel(gpu, group, source, "scan", geometry),
        blocks_(geometry.blocks),
        segments_(std::move(segments)) {}

  size_t workspace_bytes(Sizes sizes) const override {
    return is_segmented(sizes) ? evaluate(blocks_, sizes) * sizeof(int64_t) : 0;
  }

  void enqueue(Launcher& launcher, const Call& call) const override {
    for (bool totals_only : {true, false}) {
      if (totals_only && !is_segmented(call.sizes)) continue;
      Arguments arguments;
      add_operands(arguments, group(), launcher, call);
      arguments.add(call.workspace);
      arguments.add(totals_only);
      launch(launcher, call.sizes, arguments);
    }
  }

 private:
  bool is_segmented(Sizes sizes) const { return evaluate(segments_, sizes) > 1; }

  Expr blocks_, segments_;
};

Tactic scan_tactic(const Problem& problem, const ScanCore& core) {
  constexpr int kItems = 4, kShortestSegment = 8192;
  const Expr &rows = core.x.shape[0], &length = core.x.shape[1];
  const int threads = power_of_two_for(evaluate(ceil_div(length, kItems), problem.hints), 32, 256);
  // Long rows are split until there are blocks enough for the GPU.
  const Expr wanted = min(ceil_div(8 * problem.gpu.multiprocessors, max(rows, 1)), threads);
  const Expr segments = max(min(wanted, floor_div(length, kShortestSegment)), 1);

  const auto build = [gpu = problem.gpu, &group = problem.group, &core, threads, segments] {
    const DType dtype = group.slots[core.result.slot].dtype;
    const DType value_type = dtype == DType::Bool ? DType::I64 : compute_type(dtype);
    const std::string definitions = fmt::format(
        "INLINE {0} identity() {{ return {1}; }}\nINLINE {0} combine({0} a, {0} b) {{ return ({2})(a, b); }}\n",
        type_name(value_type), literal(value_type, identity_of(core.op, value_type)), combiner(core.op));
    TemplateConfig config;
    config.type("T", dtype)
        .type("Value", value_type)
        .constant("kThreads", threads)
        .size("length", core.x.shape[1])
        .size("segments", segments)
        .size("segment_length", ceil_div(core.x.shape[1], segments))
        .operand("x", core.x)
        .operand("result", core.result);
    return std::make_shared<ScanKernel>(gpu, group, config.source(group, "scan.cuh", definitions),
                                        TemplateKernel::Geometry{core.x.shape[0] * segments, threads}, segments);
  };
  return {fmt::format("scan threads{}", threads), build};
}

class SortKernel : public TemplateKernel {
 public:
  SortKernel(const Gpu& gpu, const Group& group, const std::string& source, const Shape& shape, int tile)
      : TemplateKernel(gpu, group, source, "sort", {shape[0] * ceil_div(shape[1], tile), tile / 2}),
        length_(shape[1]),
        count_(element_count(shape)),
        tile_(tile) {}

  // Two lists of entries, which the merges read and write in turn.
  size_t workspace_bytes(Sizes sizes) const override {
    return evaluate(length_, sizes) > tile_ ? 2 * kEntryBytes * evaluate(count_, sizes) : 0;
  }

  void enqueue(Launcher& launcher, const Call& call) const override {
    const int64_t length = evaluate(length_, call.sizes);
    auto* const lists = static_cast<std::byte*>(call.workspace);
    std::byte* from = nullptr;
    for (int64_t run = tile_;; run *= 2) {
      std::byte* to = run >= length ? nullptr : from == lists ? lists + workspace_bytes(call.sizes) / 2 : lists;
      Arguments arguments;
      add_operands(arguments, group(), launcher, call);
      arguments.add(from);
      arguments.add(to);
      arguments.add(run / 2);
      launch(launcher, call.sizes, arguments);
      if (run >= length) return;
      from = to;
    }
  }

 private:
  static constexpr size_t kEntryBytes = 16;
  Expr length_, count_;
  int tile_;
};

Tactic sort_tactic(const Problem& problem, const SortCore& core) {
  const int tile = power_of_two_for(evaluate(core.x.shape[1], problem.hints), 64, 1024);
  const auto build = [gpu = problem.gpu, &group = problem.group, &core, tile] {
    TemplateConfig config;
    config.constant("kTile", tile)
        .constant("kIsFloat", is_float(group.slots[core.x.slot].dtype))
        .constant("kDescending", core.descending)
        .size("length", core.x.shape[1])
        .operand("x", core.x)
        .operand("result", core.result);
    return std::make_shared<SortKernel>(gpu, group, config.source(group, "sort.cuh"), core.x.shape, tile);
  };
  return {fmt::format("sort tile{}", tile), build};
}

}  // namespace

void add_scan_and_sort_tactics(const Problem& problem, std::vector<Tactic>& tactics) {
  if (const auto* core = std::get_if<ScanCore>(&problem.group.core)) tactics.push_back(scan_tactic(problem, *core));
  if (const auto* core = std::get_if<SortCore>(&problem.group.core)) tactics.push_back(sort_tactic(problem, *core));
}

}  // namespace cupola::cuda
