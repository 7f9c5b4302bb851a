// Reductions in chunks, which the GPU runs, give what the whole ones do.
#include "fuse/long_reductions.hpp"

#include <gtest/gtest.h>

#include "backends/cpu/backend.hpp"
#include "cases/cases.hpp"
#include "cases/step_runner.hpp"

namespace cupola::testing {
namespace {

using enum DType;

// Returns how many of the model's steps could be split.
int check_chunks(const Model& m, const Chunking& chunking) {
  const Schedule schedule = fuse(m.graph);
  const auto backend = cpu::make_backend();
  int split = 0;
  for (const Step& step : schedule.steps) {
    const auto parts = split_reductions(step.group, chunking);
    if (!parts) continue;
    ++split;
    for (const std::vector<int64_t>& sizes : m.runs) {
      const auto run = [&](const Schedule& owner, const Step& part, const SlotContents& contents) {
        const auto kernel = backend->tactics(part.group, sizes).front().build();
        return StepRunner(owner, part, *backend, *backend->make_queue(), sizes).run(kernel, contents);
      };
      SlotContents before;
      for (const Slot& slot : step.group.slots)
        before.push_back(make_tensor(slot.dtype, {evaluate(slot.count, sizes)}, {390, 410}, 1));
      const SlotContents expected = run(schedule, step, before);
      const SlotContents actual = run_in_parts(*parts, schedule, step, sizes, before, run);
      for (size_t slot = 0; slot < before.size(); ++slot) {
        if (!step.group.slots[slot].written) continue;
        EXPECT_EQ(difference(expected[slot], actual[slot], 5e-5), std::nullopt);
      }
    }
  }
  return split;
}

TEST(LongReductions, AGroupNormKeepsItsDigitsInRaggedChunks) {
  Model m;
  m.output(group_norm(m, m.input(F32, {2, m.size({99, 0, 32}) + 1, 3, 10})));
  EXPECT_EQ(check_chunks(m, {16, true}), 1);
  EXPECT_EQ(check_chunks(m, {16, true, true}), 1);
  EXPECT_EQ(check_chunks(m, {64, false}), 1);
}

TEST(LongReductions, PlainOnesNeedNoLastPart) {
  Model m;
  m.output(reduce(Op::Add, m.input(I64, {3, 1001}), {1}));
  m.output(reduce(Op::Min, m.input(F32, {640, 7}), {0}));
  EXPECT_EQ(check_chunks(m, {64}), 2);
}

TEST(LongReductions, OthersThatWaitForOneAreRefused) {
  Model m;
  const Value x = m.input(F32, {2, 300});
  m.output(reduce(Op::Add, apply(Op::Exp, {x - reduce(Op::Max, x, {1})}), {1}));
  EXPECT_EQ(check_chunks(m, {64}), 0);
}

}  // namespace
}  // namespace cupola::testing
