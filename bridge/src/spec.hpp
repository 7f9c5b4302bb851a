// What a CompileSpec asks of the core.
#pragma once

#include "engine.hpp"

namespace cupola::bridge {

// `weights` is where the module's weights are, if it has any.
c10::Device choose_device(const Device& asked, std::optional<c10::Device> weights = {});
Settings settings_of(const ts::CompileSpec& spec, c10::Device device);
void check_input(const Input& input);

}  // namespace cupola::bridge
