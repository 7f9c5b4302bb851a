// An engine as a TorchScript object.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <cupola/torch.hpp>

namespace cupola::bridge {

namespace jit = torch::jit;

class ScriptEngine : public torch::CustomClassHolder {
 public:
  explicit ScriptEngine(Engine engine);

  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs) const;
  const Engine& engine() const { return engine_; }
  c10::Device device() const { return device_; }

 private:
  Engine engine_;
  c10::Device device_;
  std::vector<cupola_port> inputs_, outputs_;
};

cupola_dtype to_cupola(c10::ScalarType type);
c10::ScalarType to_torch(cupola_dtype dtype);
// It points into `tensor`.
cupola_tensor view_of(const at::Tensor& tensor);
Settings settings_on(c10::Device device);
// As register_with_torch, but a bridge for another libtorch throws.
void require_registration();
// Without the C++ stack that libtorch adds to its own.
std::string message_of(const std::exception& error);

// Gives `module` the engine, and inserts a call to it in a graph whose first input is that module.
std::vector<jit::Value*> insert_engine(jit::Module& module, jit::Graph& graph, Engine engine,
                                       const std::vector<jit::Value*>& inputs);

}  // namespace cupola::bridge
