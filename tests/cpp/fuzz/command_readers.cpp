// Apart from the others, since the public C++ header and the core both have a cupola::Error.
#include <stdexcept>

#include "cli/input_spec.hpp"
#include "cli/tensor_files.hpp"
#include "fuzz/readers.hpp"

namespace cupola::test {

bool accepts_tensors(std::string_view bytes) {
  try {
    cli::parse_tensors(bytes, "the file");
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

bool accepts_spec(std::string_view bytes) {
  try {
    cli::parse_input_specs({std::string(bytes)});
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

}  // namespace cupola::test
