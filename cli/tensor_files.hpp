// Tensors in .npy and safetensors files.
#pragma once

#include <cupola/cupola.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace cupola::cli {

struct HostTensor {
  std::string name;  // empty in a .npy file
  cupola_dtype dtype;
  std::vector<int64_t> shape;
  std::string bytes;  // little-endian
  bool column_major = false;
};

// The kind of file is told from its content.
std::vector<HostTensor> read_tensors(const std::filesystem::path& path);
std::vector<HostTensor> parse_tensors(std::string_view file, std::string_view name);

// NumPy has no bfloat16 and no 8-bit float.
bool numpy_has(cupola_dtype dtype);
HostTensor converted(HostTensor tensor, cupola_dtype dtype);

// A type that NumPy lacks is widened to float32, which is exact.
void write_npy(const std::filesystem::path& path, const HostTensor& tensor);
void write_safetensors(const std::filesystem::path& path, const std::vector<HostTensor>& tensors);

}  // namespace cupola::cli
