#include "platform/log.hpp"
#include "runtime/fixtures.hpp"

namespace cupola::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

auto setting(const char* name, const char* value) {
  return [=] { Settings().set(name, value); };
}

TEST(Settings, TakeJsonOrBareText) {
  Settings settings;
  settings.set("backend", "cpu");
  settings.set("device", "1");
  settings.set("enabled_precisions", R"(["torch.half", "FP32"])");
  settings.set("optimization_level", "0");
  EXPECT_EQ(settings.text("backend"), "cpu");
  EXPECT_EQ(settings.text("device"), "cuda:1");
  EXPECT_THAT(settings.list("enabled_precisions"), ElementsAre("float16", "float32"));
  EXPECT_EQ(settings.count("optimization_level"), 0);
  settings.set("optimization_level", "null");
  EXPECT_EQ(settings.count("optimization_level"), 3);
}

TEST(Settings, WrongOnesAreExplained) {
  constexpr ErrorKind kWrong = ErrorKind::InvalidArgument;
  EXPECT_THAT(setting("disabel_tf32", "true"), FailsWith(kWrong, "did you mean 'disable_tf32'?"));
  EXPECT_THAT(setting("workspace", "1"), FailsWith(kWrong, "did you mean 'workspace_size'?"));
  EXPECT_THAT(setting("debug", "yes"), FailsWith(kWrong, "'debug': expected true or false, got yes"));
  EXPECT_THAT(setting("workspace_size", "-1"), FailsWith(kWrong, "not negative"));
  EXPECT_THAT(setting("optimization_level", "6"), FailsWith(kWrong, "from 0 to 5"));
  EXPECT_THAT(setting("backend", "vulkan"), FailsWith(kWrong, "unknown backend 'vulkan'"));
  EXPECT_THAT(setting("device", "cuda:x"), FailsWith(kWrong, "unknown device"));
  EXPECT_THAT(setting("enabled_precisions", "fp12"), FailsWith(kWrong, "unknown precision"));
  EXPECT_THAT([] { choose_device("cpu", "cuda:0"); }, FailsWith(kWrong, "cannot run on device cuda:0"));
}

TEST(Settings, WhatDoesNotExistIsAnErrorOnlyWhenSwitchedOn) {
  constexpr ErrorKind kMissing = ErrorKind::Unsupported;
  EXPECT_NO_THROW(setting("enable_weight_streaming", "false")());
  EXPECT_NO_THROW(setting("engine_capability", "EngineCapability.STANDARD")());
  EXPECT_THAT(setting("enable_weight_streaming", "true"), FailsWith(kMissing, "not available"));
  EXPECT_THAT(setting("engine_capability", "safety"), FailsWith(kMissing, "only standard"));
}

TEST(Settings, OneWithoutEffectIsLoggedOnce) {
  std::vector<std::string> lines;
  set_log_sink([&](LogLevel /*level*/, std::string_view line) { lines.emplace_back(line); });
  for (int i = 0; i < 2; ++i) setting("sparse_weights", "true")();
  set_log_sink(nullptr);
  EXPECT_THAT(lines, ElementsAre(HasSubstr("'sparse_weights' has no effect")));
}

TEST(Settings, Tf32FollowsPyTorchUntilDisabled) {
  Settings settings;
  const auto tf32 = [&] {
    const FuseOptions precision = make_blueprint({}, settings).precision;
    return std::pair(precision.tf32_conv, precision.tf32_matmul);
  };
  EXPECT_EQ(tf32(), std::pair(true, false));
  settings.set("allow_tf32_matmul", "true");
  EXPECT_EQ(tf32(), std::pair(true, true));
  settings.set("disable_tf32", "true");
  EXPECT_EQ(tf32(), std::pair(false, false));
}

}  // namespace
}  // namespace cupola::test
