// What the bridge's tests share. CUPOLA_BRIDGE_DEVICE=cuda runs them on a GPU, with models that were traced there.
#pragma once

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch_tensorrt/torch_tensorrt.h>

#include <cstdlib>

namespace bridge_tests {

using testing::HasSubstr;
using testing::ThrowsMessage;
using torch::jit::Module;
using torchtrt::Input;
using torchtrt::ts::CompileSpec;
using Arguments = std::vector<c10::IValue>;

inline std::string variable(const char* name, const char* otherwise) {
  return std::getenv(name) ? std::getenv(name) : otherwise;
}

inline const std::string kFolder = variable("CUPOLA_BRIDGE_MODELS", CUPOLA_MODELS) + "/";
inline const c10::Device kDevice(variable("CUPOLA_BRIDGE_DEVICE", "cpu"));
inline const Input kMatrix({3, 3}), kRows({1, 3}, {2, 3}, {9, 3});

inline Module script(const std::string& source) {
  at::manual_seed(0);
  Module module("Model");
  module.register_parameter("w", at::randn({3, 3}).to(kDevice), false);
  module.define(source);
  return module;
}

inline CompileSpec spec_of(std::vector<Input> inputs, bool whole) {
  at::globalContext().setAllowTF32CuDNN(false);
  CompileSpec spec(std::move(inputs));
  spec.device.device_type = kDevice.is_cpu() ? torchtrt::Device::DeviceType::kCPU : torchtrt::Device::DeviceType::kGPU;
  spec.settings["optimization_level"] = "0";
  spec.require_full_compilation = whole;
  spec.min_block_size = 1;
  return spec;
}

inline Module compiled(const Module& module, const CompileSpec& spec) {
  std::stringstream file;
  torchtrt::ts::compile(module, spec).save(file);
  return torch::jit::load(file);
}

inline int count_in_graph(const Module& module, const std::string& text) {
  const std::string graph = module.get_method("forward").graph()->toString(false);
  int count = 0;
  for (size_t at = graph.find(text); at != graph.npos; at = graph.find(text, at + 1)) ++count;
  return count;
}

inline void expect_same(const c10::IValue& got, const c10::IValue& expected) {
  ASSERT_EQ(got.tagKind(), expected.tagKind());
  if (got.isTensor()) {
    const at::Tensor &a = got.toTensor(), &b = expected.toTensor();
    ASSERT_EQ(a.sizes(), b.sizes());
    ASSERT_EQ(a.dtype(), b.dtype());
    EXPECT_LE((a - b).abs().max().item<double>(), 1e-3 * b.abs().max().item<double>());
  } else if (got.isTuple() || got.isList()) {
    const auto items = [](const c10::IValue& x) {
      return x.isList() ? x.toListRef() : x.toTupleRef().elements().asArrayRef();
    };
    ASSERT_EQ(items(got).size(), items(expected).size());
    for (size_t i = 0; i < items(got).size(); ++i) expect_same(items(got)[i], items(expected)[i]);
  } else {
    EXPECT_EQ(got, expected);
  }
}

inline Arguments on_device(const Arguments& call) {
  return c10::fmap(call, [](const c10::IValue& argument) { return argument.deepcopy().deepcopy(kDevice); });
}

// Also compares what the calls leave in their arguments.
inline void expect_matches(Module fast, Module original, const std::vector<Arguments>& calls) {
  const c10::NoGradGuard no_grad;
  for (const Arguments& call : calls) {
    const Arguments ours = on_device(call), theirs = on_device(call);
    expect_same(fast.forward(ours), original.forward(theirs));
    for (size_t i = 0; i < call.size(); ++i) expect_same(ours[i], theirs[i]);
  }
}

// Compiles for one shape and then for a range, and returns the second.
inline Module expect_compiles(const std::string& source, bool whole) {
  const Module module = script(source);
  const at::Tensor x = at::rand({3, 3});
  expect_matches(compiled(module, spec_of({kMatrix}, whole)), module, {{x}, {-x}});
  const Module fast = compiled(module, spec_of({kRows}, whole));
  expect_matches(fast, module, {{x}, {-x}, {at::randn({1, 3})}, {at::randn({9, 3})}});
  return fast;
}

template <class Function>
void expect_error(Function function, const std::string& text) {
  EXPECT_THAT(function, ThrowsMessage<std::exception>(HasSubstr(text)));
}

}  // namespace bridge_tests
