// Our own graphs on either side of a plan. Nothing here runs TensorRT, or stands for it.
#include "backends/tensorrt/graphs.hpp"

#include <gmock/gmock.h>

#include <algorithm>

#include "error_matcher.hpp"
#include "ir/builder.hpp"
#include "plan/evaluate.hpp"
#include "runtime/tensorrt_engine.hpp"

namespace cupola::test {
namespace {

using tensorrt::PlanTensor;

// A list of tensors, which cannot run.
class Listed final : public tensorrt::Executor {
 public:
  explicit Listed(std::vector<PlanTensor> tensors) : tensors_(std::move(tensors)) {}
  std::span<const PlanTensor> tensors() const override { return tensors_; }
  void infer_shapes(std::span<PluginTensor> /*tensors*/) const override { FAIL(); }
  void enqueue(std::span<const PluginTensor> /*tensors*/, void* /*stream*/) const override { FAIL(); }

 private:
  std::vector<PlanTensor> tensors_;
};

Tensor integers(const std::vector<int64_t>& values) {
  const Tensor tensor = Tensor::allocate(DType::I64, {std::ssize(values)});
  for (int64_t i = 0; i < std::ssize(values); ++i) tensor.set(i, values[i]);
  return tensor;
}

// Looks up two rows, and doubles its table.
Graph lookup() {
  Graph graph;
  Builder builder(graph);
  const Value table = builder.input("table", DType::I64, {3}), rows = builder.input("rows", DType::I64, {2});
  builder.output("found", gather(table, {2}, {Expr::value(0, 3)}, {rows}));
  graph.updates.push_back({0, (table + table).id});
  return graph;
}

int64_t plan_steps(const Schedule& schedule) {
  return std::ranges::count_if(schedule.steps,
                               [](const Step& step) { return std::holds_alternative<PluginCore>(step.group.core); });
}

TEST(IndexFlag, IsSetInPlaceOfAStrayRead) {
  const auto run = [](int64_t row) {
    const std::vector inputs = {integers({10, 11, 12}), integers({2, row})};
    const std::vector<Tensor> results = run_graph(tensorrt::with_index_flag(lookup()), backend_for(kHost), inputs);
    return std::vector{as_int(results.at(0).at(0)), as_int(results.at(0).at(1)), as_int(results.at(1).at(0))};
  };
  EXPECT_THAT(run(1), testing::ElementsAre(12, 11, 0));
  EXPECT_THAT(run(3), testing::ElementsAre(12, 10, 1));
  EXPECT_THAT(run(-1), testing::ElementsAre(12, 10, 1));
}

TEST(GraphAround, RunsThePlanOnceAndChecksItsFlag) {
  std::vector<PlanTensor> tensors = {{"rows", true, DType::I64, {2}},
                                     {"table", true, DType::I64, {3}},
                                     {"index_out_of_range", false, DType::I32, {1}},
                                     {"table_updated", false, DType::I64, {3}},
                                     {"found", false, DType::I64, {2}}};
  const auto around = [&] {
    return tensorrt::graph_around(lookup(), std::make_shared<Listed>(tensors),
                                  {"table", "rows", "found", "table_updated"});
  };
  verify(around());
  const Schedule schedule = fuse(around());
  EXPECT_EQ(plan_steps(schedule), 1);
  EXPECT_TRUE(std::ranges::any_of(schedule.steps, [](const Step& step) {
    return std::ranges::count(step.group.program.code, Instruction::Code::Check, &Instruction::code) > 0;
  }));
  tensors.back().name = "other";
  EXPECT_THAT(around, FailsWith(ErrorKind::BadFile, "'other' is not one of the model's"));
  tensors.pop_back();
  EXPECT_THAT(around, FailsWith(ErrorKind::BadFile, "lacks one"));
}

TEST(Outline, SurvivesAFileAndCountsTheSizesOfItsOutputs) {
  const auto plan = std::make_shared<Listed>(std::vector<PlanTensor>{
      {"x", true, DType::F16, {-1, 4}, {{1, 4}, {2, 4}, {8, 4}}}, {"y", false, DType::F16, {-1, 3, -1}}});
  Blueprint blueprint{tensorrt::outline_of(plan->tensors())};
  blueprint.plans["tensorrt"].binaries = {{"plan", "bytes"}};
  std::string bytes;
  write_engine_file(blueprint, [&](std::string_view part) { bytes += part; });
  const MappedFile file{Tensor::allocate(DType::U8, {std::ssize(bytes)}).data, bytes.size()};
  std::copy_n(reinterpret_cast<const std::byte*>(bytes.data()), bytes.size(), file.data.get());
  Blueprint read = read_engine_file(file, "it");

  const Signature signature(read.graph, kHost);
  EXPECT_THAT(signature.inputs()[0].max, testing::ElementsAre(8, 4));
  const Schedule schedule = fuse(tensorrt::graph_around(read.graph, plan, {"x", "y"}));
  EXPECT_EQ(plan_steps(schedule), 2);
  EXPECT_EQ(schedule.counts.size(), 2);
  EXPECT_THAT([&] { tensorrt_graph(read, {}, kHost, {}); }, FailsWith(ErrorKind::Unsupported, "only a TensorRT plan"));
}

}  // namespace
}  // namespace cupola::test
