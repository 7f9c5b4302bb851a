// A backend whose tactics, faults and times are scripted. Its kernels multiply an F32 slot by a constant one.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <set>

#include "ir/error.hpp"
#include "plan/backend.hpp"

namespace cupola {

struct Script {
  std::string name;
  double seconds = 1;
  double seconds_in_plan = seconds;  // where it is timed among other launches
  std::function<void(std::span<float> result, const Launch&)> spoil;
  bool throws = false, applies = true, reference_only = false;
  bool skips_last = false;
  bool packs = false;  // it wants its constant negated
  size_t workspace = 0;
  // Where it is set, the tactic is offered only for sizes near this, and is the slower the further a size is from it.
  int64_t best_size = 0;
  bool prepares_each_size = false;

  double octaves_from(Sizes sizes) const {
    return best_size == 0 ? 0 : std::abs(std::log2(static_cast<double>(sizes[0]) / static_cast<double>(best_size)));
  }
};

class FakeKernel : public Kernel {
 public:
  FakeKernel(Script script, Group group) : script(std::move(script)), group_(std::move(group)) {}
  size_t workspace_bytes(Sizes /*sizes*/) const override { return script.workspace; }

  std::optional<Packing> packing(int slot) const override {
    if (!script.packs) return std::nullopt;
    const auto count = static_cast<size_t>(group_.slots[slot].count.constant());
    return Packing{"negated", count * sizeof(float), [count](const std::byte* from, std::byte* to) {
                     const auto* values = reinterpret_cast<const float*>(from);
                     std::transform(values, values + count, reinterpret_cast<float*>(to), std::negate());
                   }};
  }

  // The slots are the operand, the constant and the result.
  void run(const Launch& launch, Sizes sizes) const {
    const auto slot = [&](int id) {
      return std::span(static_cast<float*>(launch.slots[id]),
                       static_cast<size_t>(evaluate(group_.slots[id].count, sizes)));
    };
    const std::span<float> x = slot(0), weight = slot(1), result = slot(2);
    const float sign = script.packs ? -1 : 1;
    for (size_t i = 0; i + 1 < result.size(); ++i) result[i] = x[i] * weight[i % weight.size()] * sign;
    if (!script.skips_last) result.back() = x.back() * weight[(result.size() - 1) % weight.size()] * sign;
    if (script.spoil) script.spoil(result, launch);
  }

  const Script script;

 private:
  Group group_;
};

class FakeBackend : public Backend {
 public:
  std::vector<Script> scripts;
  std::string device = "one";
  std::atomic<int> builds = 0;
  int timings = 0;
  std::set<int64_t> timed_sizes;
  size_t allocated = 0;

  std::string name() const override { return "fake"; }
  std::string fingerprint() const override { return device; }
  Target target() const override { return {}; }
  bool is_asynchronous() const override { return true; }

  std::vector<Tactic> tactics(const Group& group, Sizes hints) override {
    std::vector<Tactic> tactics;
    for (const Script& script : scripts) {
      if (script.octaves_from(hints) > 2) continue;
      const auto build = [this, &script, &group]() -> std::shared_ptr<const Kernel> {
        ++builds;
        if (script.throws) fail(ErrorKind::Internal, "it does not compile");
        return script.applies ? std::make_shared<FakeKernel>(script, group) : nullptr;
      };
      tactics.push_back({script.name, build, script.reference_only, false,
                         static_cast<int>(2 * script.octaves_from(hints)), script.prepares_each_size});
    }
    return tactics;
  }

  std::unique_ptr<Queue> make_queue() override { return std::make_unique<FakeQueue>(); }

  double time(std::span<const Launch> launches, Sizes sizes) override {
    ++timings;
    if (!sizes.empty()) timed_sizes.insert(sizes[0]);
    double seconds = 0;
    for (const Launch& launch : launches) {
      const Script& script = kernel_of(launch).script;
      seconds += (launches.size() == 1 ? script.seconds : script.seconds_in_plan) * (1 + script.octaves_from(sizes));
    }
    return seconds;
  }

  Memory allocate(size_t bytes) override {
    const Tensor memory = Tensor::allocate(DType::U8, {static_cast<int64_t>(bytes)});
    std::memset(memory.data.get(), 0, bytes);
    allocated += bytes;
    return {memory.data.get(), [this, memory](void* /*address*/) { allocated -= memory.bytes(); }};
  }
  void upload(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  // Only of matrices with dense rows.
  void copy(StridedMemory to, StridedMemory from, std::span<const int64_t> shape, size_t element_bytes,
            Stream /*stream*/) override {
    for (int64_t row = 0; row < shape[0]; ++row) {
      const auto start = [&](StridedMemory of) {
        return static_cast<std::byte*>(of.data) + row * of.strides[0] * element_bytes;
      };
      std::memcpy(start(to), start(from), shape[1] * element_bytes);
    }
  }
  void synchronize(Stream /*stream*/) override {}
  std::vector<uint64_t> hash_pieces(std::span<const Bytes> /*pieces*/, Stream /*stream*/,
                                    const std::function<void()>& /*meanwhile*/) override {
    throw std::logic_error("the planner hashes nothing");
  }

  static const FakeKernel& kernel_of(const Launch& launch) { return static_cast<const FakeKernel&>(*launch.kernel); }

 private:
  struct FakeSequence : Sequence {
    Sizes sizes;
    explicit FakeSequence(Sizes sizes) : sizes(sizes) {}
    void run(std::span<const Launch> launches, Stream /*stream*/) override {
      for (const Launch& launch : launches) kernel_of(launch).run(launch, sizes);
    }
  };

  struct FakeQueue : Queue {
    bool begin(Stream /*stream*/) override { return true; }
    void end(Stream /*stream*/) override {}
    std::unique_ptr<Sequence> prepare(std::span<const Launch> /*launches*/, Sizes sizes) override {
      return std::make_unique<FakeSequence>(sizes);
    }
    bool take_index_error() override { return false; }
  };
};

}  // namespace cupola
