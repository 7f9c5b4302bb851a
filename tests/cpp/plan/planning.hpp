// The fixture of the planner's tests: a scripted backend, an empty cache, and a chain of equal steps.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <random>

#include "fake_backend.hpp"
#include "plan/plan.hpp"
#include "plan/stage.hpp"
#include "platform/log.hpp"
#include "platform/system.hpp"

namespace cupola {

class Planning : public testing::Test {
 protected:
  static constexpr int64_t kWeights = 64;

  Planning() {
    set_environment_variable("CUPOLA_CACHE_DIR", to_utf8(cache_));
    set_log_level(LogLevel::Warning);
    set_log_sink([this](LogLevel /*level*/, std::string_view message) { warnings_.emplace_back(message); });
  }
  ~Planning() override {
    set_log_sink({});
    std::filesystem::remove_all(cache_);
  }

  static Tensor weight(double value) {
    const Tensor tensor = Tensor::allocate(DType::F32, {kWeights});
    for (int64_t i = 0; i < kWeights; ++i) tensor.set(i, value);
    return tensor;
  }

  // Multiplies the input by each weight in turn.
  static Schedule chain(const Expr& count, const std::vector<Tensor>& weights) {
    using Code = Instruction::Code;
    const Expr i = Expr::axis(0, count);
    const Program program{{count},
                          1,
                          {{.code = Code::Load, .slot = 0, .index = i},
                           {.code = Code::Load, .slot = 1, .index = mod(i, kWeights)},
                           {.code = Code::Apply, .args = {0, 1, -1}, .op = Op::Mul},
                           {.code = Code::Store, .args = {2, -1, -1}, .slot = 2, .index = i}}};
    const Group group{
        {}, program, {{DType::F32, count}, {DType::F32, kWeights, true}, {DType::F32, count, false, false, true}}};
    Schedule schedule{{{Buffer::Kind::Input, DType::F32, count, 0}}};
    for (const Tensor& tensor : weights) {
      const int last = static_cast<int>(schedule.buffers.size()) - 1;
      schedule.buffers.push_back({Buffer::Kind::Constant, DType::F32, kWeights, -1, tensor});
      schedule.buffers.push_back({Buffer::Kind::Temporary, DType::F32, count});
      schedule.steps.push_back({group, {last, last + 1, last + 2}, {"layer"}});
    }
    schedule.buffers.back() = {Buffer::Kind::Output, DType::F32, count, 0};
    return schedule;
  }

  Plan plan(const PlanOptions& options = {}, int64_t count = 1000) {
    backend_.builds = backend_.timings = 0;
    return {chain(count, {weight(2), weight(3), weight(5)}), backend_, {}, options};
  }

  // The last element of the result, for an input of ones.
  float run(const Plan& plan, Sizes sizes = {}) {
    Stage stage(plan.schedule(), backend_, sizes);
    const Buffer& input = plan.schedule().buffers.front();
    const int64_t count = evaluate(input.count, sizes);
    std::fill_n(reinterpret_cast<float*>(stage.address(input)), count, 1.0F);
    stage.load(plan.steps());
    stage.run(*backend_.make_queue());
    return reinterpret_cast<float*>(stage.address(plan.schedule().buffers.back()))[count - 1];
  }

  const std::filesystem::path cache_ =
      std::filesystem::temp_directory_path() / ("cupola-plan-test-" + std::to_string(std::random_device()()));
  FakeBackend backend_;
  std::vector<std::string> warnings_;
};

}  // namespace cupola
