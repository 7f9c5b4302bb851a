// What a CompileSpec asks of the core.
#pragma once

#include <cupola/precision.h>

#include "engine.hpp"

namespace cupola::bridge {

struct Tolerance {
  std::optional<double> atol, rtol;
};

// One compile.
struct Job {
  GraphInputs inputs;
  Device device;
  std::function<Settings(c10::Device)> settings;  // for the device that is chosen
  Tolerance tolerance;
  cupola_progress_fn progress = nullptr;
  void* user = nullptr;
};

// It refers to `spec`.
Job job_of(const ts::CompileSpec& spec);
// Null gives the defaults.
Settings copy_of(const cupola_settings* settings);
bool is_set(const Settings& settings, const char* flag);
// The lowest precision that the settings let an engine choose for itself, or Char for one that is quantised.
std::optional<c10::ScalarType> lowered_precision(const Settings& settings);

// `weights` is where the module's weights are, if it has any.
c10::Device choose_device(const Device& asked, std::optional<c10::Device> weights = {});
Settings settings_of(const ts::CompileSpec& spec, c10::Device device);
void add_batch(const Settings& settings, cupola_batch_use use, const std::vector<at::Tensor>& inputs);
void check_input(const Input& input);

}  // namespace cupola::bridge
