#include "cases/step_runner.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "fuse/program.hpp"
#include "ir/error.hpp"
#include "plan/samples.hpp"

namespace cupola::testing {

StepRunner::StepRunner(const Schedule& schedule, const Step& step, Backend& backend, Queue& queue, Sizes sizes)
    : schedule_(isolate(schedule, step)),
      backend_(backend),
      queue_(queue),
      stage_(schedule_, backend, sizes),
      constants_(backend) {}

SlotContents StepRunner::run(const std::shared_ptr<const Kernel>& kernel, const SlotContents& before) {
  std::array steps{PlannedStep{kernel}};
  constants_.place(schedule_, steps);
  fill_poison(backend_, stage_.load(steps));
  // Poison after an input turns a read past its end into a wrong result.
  for (const Buffer& buffer : schedule_.buffers) {
    if (buffer.kind == Buffer::Kind::Constant) continue;
    const Tensor& contents = before[buffer.index];
    if (contents.bytes() > 0) backend_.upload(stage_.address(buffer), contents.data.get(), contents.bytes());
    fill_poison(backend_, {stage_.address(buffer) + contents.bytes(), Stage::kGuardBytes});
  }
  if (!stage_.run(queue_)) fail(ErrorKind::Internal, "it reports a valid index as out of range");

  SlotContents after(before.size());
  for (const Buffer& buffer : schedule_.buffers) {
    if (buffer.kind != Buffer::Kind::Output) continue;
    const Tensor& result = after[buffer.index] = Tensor::allocate(buffer.dtype, before[buffer.index].shape);
    if (result.bytes() > 0) backend_.download(result.data.get(), stage_.address(buffer), result.bytes());
    std::array<std::byte, Stage::kGuardBytes> guard{};
    backend_.download(guard.data(), stage_.address(buffer) + result.bytes(), guard.size());
    if (std::ranges::count(guard, kPoison) != std::ssize(guard)) {
      fail(ErrorKind::Internal, "it writes past the end of slot {}", buffer.index);
    }
  }
  return after;
}

SlotContents StepRunner::run_in_place(const std::shared_ptr<const Kernel>& kernel, SlotContents before, int written,
                                      int read) {
  before[written] = before[read];
  schedule_.steps[0].buffers[read] = written;
  SlotContents after = run(kernel, before);
  schedule_.steps[0].buffers[read] = read;
  return after;
}

std::vector<Group> without_pairs_or_stages(const Group& group) {
  if (group.before.empty()) return {pair_distance(group.core) > 0 ? as_loops(group) : group};
  std::vector<Group> stages = stages_of(group);
  for (Group& stage : stages) {
    if (std::holds_alternative<std::monostate>(stage.core)) normalise_loops(stage.program);
  }
  return stages;
}

SlotContents run_in_parts(const std::vector<Group>& parts, Schedule schedule, const Step& step, Sizes sizes,
                          SlotContents contents, const RunStep& run) {
  std::vector<int> buffers = step.buffers;
  for (const Slot& extra : std::span(parts[0].slots).subspan(buffers.size())) {
    buffers.push_back(static_cast<int>(schedule.buffers.size()));
    schedule.buffers.push_back({Buffer::Kind::Temporary, extra.dtype, extra.count});
    contents.push_back(Tensor::allocate(extra.dtype, {evaluate(extra.count, sizes)}));
  }
  for (const Group& part : parts) {
    const SlotContents after = run(schedule, {part, buffers}, contents);
    for (size_t slot = 0; slot < after.size(); ++slot) {
      if (part.slots[slot].written) contents[slot] = after[slot];
    }
  }
  contents.resize(step.buffers.size());
  return contents;
}

std::optional<std::string> difference(const Tensor& expected, const Tensor& actual, double tolerance) {
  // One element may be off by this many tolerances, relative to its own size and the RMS together.
  constexpr double kElementSlack = 4;
  const int64_t count = expected.count();
  if (count == 0 || std::memcmp(expected.data.get(), actual.data.get(), expected.bytes()) == 0) return std::nullopt;

  double squares = 0, error_squares = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (const double want = as_double(expected.at(i)); std::isfinite(want)) squares += want * want;
  }
  const double rms = std::sqrt(squares / static_cast<double>(count));
  int64_t bad = 0, first_bad = 0, last_bad = 0, not_numbers = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Scalar wanted = expected.at(i), found = actual.at(i);
    const double want = as_double(wanted), got = as_double(found), error = std::abs(got - want);
    if (wanted == found || (std::isnan(want) && std::isnan(got))) continue;
    if (std::isfinite(error)) {
      error_squares += error * error;
      if (is_float(expected.dtype) && error <= kElementSlack * tolerance * (std::abs(want) + rms)) continue;
    }
    not_numbers += std::isnan(got);
    last_bad = i;
    if (bad++ == 0) first_bad = i;
  }
  const double error = error_squares == 0 ? 0 : std::sqrt(error_squares / squares);
  if (bad == 0 && error <= tolerance) return std::nullopt;
  if (bad == 0) return fmt::format("error {:.2g}, above {:.2g}", error, tolerance);
  const auto percent = [&](int64_t part) { return 100 * static_cast<double>(part) / static_cast<double>(count); };
  return fmt::format("error {:.2g}; {:.3g}% of {} bad ({:.3g}% NaN), from [{}] = {:.6g}, not {:.6g}, to [{}]", error,
                     percent(bad), count, percent(not_numbers), first_bad, as_double(actual.at(first_bad)),
                     as_double(expected.at(first_bad)), last_bad);
}

}  // namespace cupola::testing
