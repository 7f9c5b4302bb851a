#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/custom_class.h>
#include <torch/data/example.h>
#include <torch_tensorrt/logging.h>
#include <torch_tensorrt/ptq.h>
#include <torch_tensorrt/torch_tensorrt.h>

#include <thread>

// From docs/torch-tensorrt.md.
#include <example.cpp>  // NOLINT(bugprone-suspicious-include)

#include "helpers.hpp"

namespace bridge_tests {
namespace {

class ImageClassifier : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Models, ImageClassifier,
                         testing::Values("resnet_scripted", "resnet_traced", "efficientnet_scripted",
                                         "efficientnet_traced"));

TEST_P(ImageClassifier, CompilesWhole) {
  const Input fixed({2, 3, 64, 64}), ranged({1, 3, 64, 64}, {2, 3, 64, 64}, {4, 3, 96, 96});
  const Module model = torch::jit::load(kFolder + GetParam() + ".pt");
  expect_matches(torchtrt::ts::compile(model, spec_of({fixed}, true)), model, {{at::randn({2, 3, 64, 64})}});
  expect_matches(torchtrt::ts::compile(model, spec_of({ranged}, true)), model,
                 {{at::randn({1, 3, 64, 64})}, {at::randn({3, 3, 72, 96})}});
}

TEST(Models, LstmCompilesWhole) {
  for (const char* name : {"lstm_scripted.pt", "lstm_traced.pt"}) {
    const Module model = torch::jit::load(kFolder + name);
    expect_matches(compiled(model, spec_of({Input({2, 5, 8})}, true)), model, {{at::randn({2, 5, 8})}});
    expect_matches(compiled(model, spec_of({Input({1, 5, 8}, {2, 5, 8}, {6, 5, 8})}, true)), model,
                   {{at::randn({1, 5, 8})}, {at::randn({6, 5, 8})}});
    expect_matches(torchtrt::ts::compile(kFolder + "lstm.pt2", spec_of({}, true)), model, {{at::randn({2, 5, 8})}});
  }
}

TEST(Models, TheExampleOfTheDocsRuns) {
  at::globalContext().setAllowTF32CuDNN(false);
  compile_file(kFolder + "lstm_scripted.pt", kFolder + "example.pt");
  expect_matches(torch::jit::load(kFolder + "example.pt"), torch::jit::load(kFolder + "lstm_scripted.pt"),
                 {{at::randn({6, 5, 8})}});
}

TEST(Models, TracedAttentionCompilesWhole) {
  const Module model = torch::jit::load(kFolder + "attention_traced.pt");
  expect_matches(compiled(model, spec_of({Input({1, 2, 8}, {2, 5, 8}, {6, 9, 8})}, true)), model,
                 {{at::randn({1, 9, 8})}, {at::randn({6, 2, 8})}});
}

TEST(Models, TracedBertCompilesWhole) {
  const Module model = torch::jit::load(kFolder + "bert_traced.pt");
  const auto call = [](int64_t batch, int64_t length) -> Arguments {
    const at::Tensor mask = at::ones({batch, length}, at::kLong);
    mask[0][-1] = 0;
    return {at::randint(100, {batch, length}, at::kLong), mask};
  };
  const Input fixed({2, 6}, at::kLong), ranged({1, 2}, {2, 6}, {4, 32}, torchtrt::DataType::kLong);
  expect_matches(compiled(model, spec_of({fixed, fixed}, true)), model, {call(2, 6)});
  expect_matches(compiled(model, spec_of({ranged, ranged}, true)), model, {call(1, 3), call(4, 32)});
}

TEST(Models, CanBeLeftToTorchScriptByOperatorOrModule) {
  const Module model = torch::jit::load(kFolder + "lstm_scripted.pt");
  CompileSpec by_operator = spec_of({Input({2, 5, 8})}, false), by_module = by_operator;
  by_operator.torch_executed_ops = {"aten::linear"};
  by_module.torch_executed_modules = {"torch.nn.modules.linear.Linear"};
  for (const CompileSpec& spec : {by_operator, by_module}) {
    const Module fast = compiled(model, spec);
    EXPECT_EQ(count_in_graph(fast, "aten::linear"), 1);
    EXPECT_EQ(count_in_graph(fast, "aten::lstm"), 0);
    expect_matches(fast, model, {{at::randn({2, 5, 8})}});
  }
}

TEST(Folding, ListsSizesBranchesAndLoops) {
  const Module fast = expect_compiles(R"(
def forward(self, x, scale: float = 2.0, bias: Optional[Tensor] = None):
    assert x.size(0) < 100
    parts = [x]
    same = parts
    for i in range(x.size(1)):
        if i % 2 == 0 and x.dim() == 2:
            same.append(parts[-1] @ self.w * scale)
    n = 1
    while n < 5:
        n *= 2
    if bias is not None:
        x = x + bias
    a, b, c = x.unbind(1)
    y = torch.zeros(x.size(0) * 3, dtype=7, device=x.device)
    y += torch.cat(parts[1:], 1).view(-1)[::2] / x.numel()
    return y, [a * n, c], len(parts)
)",
                                      true);
  EXPECT_EQ(count_in_graph(fast, "execute_engine"), 1);
}

TEST(Folding, WritesReachTheCaller) {
  expect_compiles("def forward(self, x):\n  x[0].mul_(2)\n  return x @ self.w\n", true);
}

TEST(Fallback, EnginesSurroundAnUnsupportedOperator) {
  const std::string source =
      "def forward(self, x):\n  return (torch.special_i1((x @ self.w).tanh()) @ self.w).t(), x.size(0)\n";
  const Module fast = expect_compiles(source, false);
  EXPECT_EQ(count_in_graph(fast, "aten::special_i1"), 1);
  EXPECT_EQ(count_in_graph(fast, "aten::matmul"), 0);
  EXPECT_FALSE(torchtrt::ts::check_method_operator_support(script(source), "forward"));
  expect_error([&] { compiled(script(source), spec_of({kMatrix}, true)); }, "special_i1");
}

TEST(Fallback, EnginesRunInsideBranchesAndLoops) {
  const Module fast = expect_compiles(R"(
def forward(self, x):
    y = x @ self.w
    if bool(x.sum() > 0):
        y = (y @ self.w).sin()
    else:
        y.mul_(3)
    while bool(y.abs().max() < 50):
        y = (y @ self.w).abs() + y.abs() * 2 + 1
    return y @ self.w
)",
                                      false);
  EXPECT_EQ(count_in_graph(fast, "prim::Loop"), 1);
  EXPECT_EQ(count_in_graph(fast, "aten::matmul"), 0);
}

TEST(Fallback, ShapesAndListsMayFollowTheData) {
  expect_compiles(R"(
def forward(self, x):
    found = [x.sum()]
    y = x
    for i in range(int((x > 0).sum()) % 4):
        found.append(x.max() * i)
        y = y.unsqueeze(0)
    z = x
    if x.size(0) > 2:
        z = torch.cat([x, x])
    return torch.stack(found), y.dim(), len(found), x[x > 0].size(0), z * z.size(0)
)",
                  false);
}

TEST(Fallback, FollowsEarlyReturns) {
  const Module fast = expect_compiles(R"(
def forward(self, x):
    y = x @ self.w
    if bool(x.sum() > 0):
        if bool(x.max() > 2):
            return y
        z = y * 2
    else:
        return y + 1
    return z.sin()
)",
                                      false);
  EXPECT_EQ(count_in_graph(fast, "aten::matmul"), 0);
}

TEST(Fallback, KeepsAssertionsOnData) {
  const Module module = script("def forward(self, x):\n  assert bool(x.min() > 0), 'negative'\n  return x @ self.w\n");
  Module fast = compiled(module, spec_of({kMatrix}, false));
  expect_matches(fast, module, {{at::ones({3, 3})}});
  expect_error([&] { fast.forward(on_device({-at::ones({3, 3})})); }, "negative");
}

TEST(Interface, TakesTuplesAndListsAndKeepsOtherMethods) {
  const Module module = script(R"(
def forward(self, pair: Tuple[Tensor, Tensor], rest: List[Tensor]):
    return pair[0] @ self.w - pair[1] * torch.stack(rest).sum(0)
def weight(self):
    return self.w
)");
  const at::Tensor a = at::randn({3, 3}), b = at::randn({3, 3});
  torchtrt::register_with_torch();
  const c10::IValue input(c10::make_intrusive<Input>(kMatrix)), list(std::vector{a, b, a});
  CompileSpec spec = spec_of({}, true);
  spec.graph_inputs.input_signature = std::tuple(c10::IValue(std::tuple(input, input)), list);
  Module fast = compiled(module, spec);
  expect_matches(fast, module, {{std::tuple(b, a), list}});
  expect_same(fast.run_method("weight"), module.attr("w"));
  EXPECT_EQ(count_in_graph(module, "execute_engine"), 0);
}

TEST(Interface, ConvertsAndEmbedsEngines) {
  const Module module = script("def forward(self, a, b):\n  return a @ self.w - b\n");
  EXPECT_TRUE(torchtrt::ts::check_method_operator_support(module, "forward"));
  const CompileSpec spec = spec_of({kMatrix, kMatrix}, true);
  const std::string engine = torchtrt::ts::convert_method_to_trt_engine(module, "forward", spec);
  const at::Tensor a = at::randn({3, 3}), b = at::randn({3, 3});
  expect_matches(torchtrt::ts::embed_engine_in_new_module(engine, spec.device), module, {{a, b}});
  expect_same(torchtrt::ts::embed_engine_in_new_module(engine, spec.device, {"b", "a"}).forward(on_device({b, a})),
              Module(module).forward(on_device({a, b})));
  expect_error([&] { torchtrt::ts::embed_engine_in_new_module(engine, spec.device, {"a", "c"}); }, "(a, b)");
}

TEST(Interface, NamesWhatIsWrong) {
  const Module module = script("def forward(self, x):\n  assert x.size(0) < 5\n  return x @ self.w\n");
  const auto refuses = [&](const CompileSpec& spec, const char* text) {
    expect_error([&] { compiled(module, spec); }, text);
  };
  refuses(spec_of({}, true), "too few");
  refuses(spec_of({kMatrix, kMatrix}, true), "too many");
  refuses(spec_of({Input({3, 4})}, true), "aten::matmul");
  refuses(spec_of({Input({7, 3})}, true), "raises");
  CompileSpec spec = spec_of({kMatrix}, true);
  spec.device.device_type = torchtrt::Device::DeviceType::kDLA;
  refuses(spec, "DLA");
  expect_error([] { Input({4, 3}, {2, 3}, {9, 3}); }, "min <= opt");
  Module fast = compiled(module, spec_of({kRows}, true));
  expect_error([&] { fast.forward(on_device({at::ones({7, 3})})); }, "x.size(0) < 5");
  expect_error([&] { fast.forward(on_device({at::ones({2, 3}, at::kInt)})); }, "int32");
  expect_error(
      [] { compiled(script("def forward(self, x):\n  self.w += x\n  return self.w\n"), spec_of({kMatrix}, false)); },
      "attribute 'w'");
}

TEST(Interface, TakesEachFormOfSpec) {
  const Module module = script("def forward(self, x):\n  return x @ self.w\n");
  const at::Tensor x = at::randn({2, 3});
  const std::vector<std::vector<int64_t>> shapes = {{2, 3}};
  const std::vector<c10::IntArrayRef> sizes = {x.sizes()};
  for (const CompileSpec& spec :
       {CompileSpec(shapes), CompileSpec(sizes), CompileSpec({Input(x)}), CompileSpec({kRows}),
        CompileSpec({Input(shapes[0], at::kFloat, at::MemoryFormat::Contiguous)}),
        CompileSpec({Input(x.sizes(), torchtrt::DataType::kFloat, {-1., 1.})})}) {
    expect_matches(compiled(module, spec), module, {{x}});
  }
}

TEST(Interface, InputsHaveTheTypeOfTheWeights) {
  Module module = script("def forward(self, x):\n  return x * self.w\n");
  CompileSpec spec = spec_of({kMatrix}, true);
  spec.enabled_precisions = {at::kHalf};
  EXPECT_EQ(compiled(module, spec).forward(on_device({at::ones({3, 3})})).toTensor().dtype(), at::kFloat);
  module.to(at::kHalf);
  expect_matches(compiled(module, spec), module, {{at::randn({3, 3}, at::kHalf)}});
}

TEST(Interface, CalibratesOnALoaderOrFromItsCache) {
  namespace ptq = torchtrt::ptq;
  Module module("Model");
  module.register_parameter("w", at::randn({32, 32}).to(kDevice), false);
  module.define("def forward(self, x):\n  return (x @ self.w).relu()\n");
  const at::Tensor x = at::randn({4, 32});
  CompileSpec spec = spec_of({Input({4, 32})}, true);
  spec.enabled_precisions = {at::kChar};
  const auto run = [&] { return compiled(module, spec).forward(on_device({x})).toTensor(); };
  expect_error(run, "neither calibration data");
  spec.ptq_calibrator = ptq::make_int8_calibrator(std::vector<at::Tensor>());
  expect_error(run, "is empty");

  const std::string cache = testing::TempDir() + "bridge.calibration";
  auto loader = std::make_unique<std::vector<torch::data::Example<>>>();
  for (const at::Tensor& batch : {x, at::randn({7, 32})}) loader->emplace_back(batch, at::zeros({1}));
  spec.ptq_calibrator = ptq::make_int8_calibrator<nvinfer1::IInt8MinMaxCalibrator>(std::move(loader), cache, false);
  const at::Tensor calibrated = run(), expected = module.forward(on_device({x})).toTensor();
  EXPECT_THAT(((calibrated - expected).norm() / expected.norm()).item<double>(), testing::DoubleNear(0.015, 0.014));
  spec.ptq_calibrator = ptq::make_int8_cache_calibrator(cache);
  EXPECT_TRUE(run().equal(calibrated));
  std::remove(cache.c_str());
}

TEST(Interface, EachFieldOfTheSpecReachesTheCompiler) {
  const Module module = script("def forward(self, x):\n  return torch.special_i1(x @ self.w).sin()\n");
  const auto log_of = [&](const std::function<void(CompileSpec&)>& change) {
    CompileSpec spec = spec_of({kMatrix}, false);
    testing::internal::CaptureStderr();
    try {
      change(spec);
      std::cerr << count_in_graph(torchtrt::ts::compile(module, spec), "aten::") << " left";
    } catch (const torchtrt::Error& error) {
      std::cerr << error.what();
    }
    return testing::internal::GetCapturedStderr();
  };
#define EXPECT_EFFECT(change, text) EXPECT_THAT(log_of([](CompileSpec& spec) { spec.change; }), HasSubstr(text))
  EXPECT_EFFECT(min_block_size = 1, "1 left");
  EXPECT_EFFECT(min_block_size = 2, "3 left");
  EXPECT_EFFECT(debug = true, "debug: ");
  EXPECT_EFFECT(sparse_weights = true, "'sparse_weights' has no effect");
  EXPECT_EFFECT(truncate_long_and_double = true, "'truncate_long_and_double' has no effect");
  EXPECT_EFFECT(allow_shape_tensors = true, "'allow_shape_tensors' has no effect");
  EXPECT_EFFECT(dla_sram_size = 1, "'dla_sram_size' has no effect");
  EXPECT_EFFECT(dla_local_dram_size = 1, "'dla_local_dram_size' has no effect");
  EXPECT_EFFECT(dla_global_dram_size = 1, "'dla_global_dram_size' has no effect");
  EXPECT_EFFECT(capability = torchtrt::EngineCapability::kSAFETY, "'safety'");
  EXPECT_EFFECT(capability = torchtrt::EngineCapability::kDLA_STANDALONE, "'dla_standalone'");
  EXPECT_EFFECT(num_avg_timing_iters = 0, "num_avg_timing_iters is from 1");
  EXPECT_EFFECT(workspace_size = UINT64_MAX, "'workspace_size'");
  EXPECT_EFFECT(device = (torchtrt::Device{torchtrt::Device::DeviceType::kGPU, 99}), "no GPU 99");
  EXPECT_EFFECT(settings["dry_run"] = "true", "did you mean 'dryrun'");
#undef EXPECT_EFFECT
  CompileSpec spec = spec_of({Input({1, 3, 2, 3}, torchtrt::TensorFormat::kChannelsLast)}, true);
  spec.disable_tf32 = true;
  spec.settings["allow_tf32_matmul"] = "true";
  const auto engine = cupola::Engine::deserialize(torchtrt::ts::convert_method_to_trt_engine(
      script("def forward(self, x):\n  return x @ self.w\n"), "forward", spec));
  EXPECT_THAT(engine.inspect(), HasSubstr(R"("tf32_matmul":false)"));
  EXPECT_EQ(engine.inputs()[0].axis_order[3], 1);
}

TEST(Interface, DescribesItself) {
  EXPECT_THAT(torchtrt::get_build_info(), HasSubstr("built for libtorch 2."));
  testing::internal::CaptureStdout();
  torchtrt::dump_build_info();
  std::cout << Input({1, 3}, {2, 3}, {9, 3}, at::kHalf) << std::flush;
  EXPECT_EQ(testing::internal::GetCapturedStdout(),
            torchtrt::get_build_info() + "\nInput([1, 3], [2, 3], [9, 3], float16, contiguous)");
  expect_error([] { torchtrt::set_device(99); }, "no GPU 99");
  if (kDevice.is_cuda()) torchtrt::set_device(0);
}

TEST(Interface, Logs) {
  namespace logging = torchtrt::logging;
  logging::set_logging_prefix("ours ");
  logging::set_reportable_log_level(logging::Level::kWARNING);
  testing::internal::CaptureStderr();
  logging::log(logging::kINFO, "hidden");
  logging::log(logging::kERROR, "shown");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "ours error: shown\n");
  logging::set_is_colored_output_on(true);
  testing::internal::CaptureStderr();
  logging::log(logging::get_reportable_log_level(), logging::get_logging_prefix());
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "ours \033[33mwarning\033[0m: ours \n");
  EXPECT_TRUE(logging::get_is_colored_output_on());
}

// The project in loader/ runs the file.
TEST(Registration, MayBeRepeatedFromThreads) {
  { const std::jthread a(torchtrt::register_with_torch), b(torchtrt::register_with_torch); }
  const Module module =
      script("def forward(self, x):\n  y = x * 3\n  if bool(y.sum() > 0):\n    y = y + 1\n  return y\n");
  const Module fast = compiled(module, spec_of({kMatrix}, false));
  EXPECT_EQ(count_in_graph(fast, "aten::mul"), 0);
  fast.save(kFolder + "compiled.pt");
}

}  // namespace
}  // namespace bridge_tests
