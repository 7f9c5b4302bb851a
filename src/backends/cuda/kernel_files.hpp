// The files of kernels/, which the build embeds in the library.
#pragma once

#include <vector>

namespace cupola::cuda {

struct KernelFile {
  const char* name;
  const char* text;
};

std::vector<KernelFile> kernel_files();

}  // namespace cupola::cuda
