// What the bridge needs of the parts of libtorch that change between its versions.
#pragma once

#include <c10/core/Device.h>

#include <string>

namespace cupola::bridge {

// The version whose headers the bridge was compiled with.
std::string libtorch_version();
// Where the process holds another version, a message that says so; otherwise nothing.
std::string libtorch_mismatch();

bool libtorch_allows_tf32_conv();
bool libtorch_allows_tf32_matmul();
// A cudaStream_t; null on the CPU.
void* current_stream(c10::Device device);

}  // namespace cupola::bridge
