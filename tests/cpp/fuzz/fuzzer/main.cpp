// libFuzzer's entry points, for the reader that CUPOLA_READER names.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "fuzz/readers.hpp"
#include "platform/log.hpp"
#include "platform/system.hpp"

namespace {

const cupola::test::Reader* reader = nullptr;

}  // namespace

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  cupola::set_log_level(cupola::LogLevel::Error);
  for (const cupola::test::Reader& each : cupola::test::readers()) {
    if (cupola::environment_variable("CUPOLA_READER") == each.name) reader = &each;
  }
  if (reader != nullptr) return 0;
  std::fputs("set CUPOLA_READER to the name of a folder in tests/cpp/fuzz/seeds\n", stderr);
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  reader->accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  if (!reader->takes_json) return LLVMFuzzerMutate(data, size, room);
  std::mt19937 random(seed);
  const auto change_text = [](std::string text) {
    const size_t length = text.size();
    text.resize(length + 32);
    text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), length, text.size()));
    return text;
  };
  const std::string changed = cupola::test::mutate_json({reinterpret_cast<char*>(data), size}, random, change_text);
  if (changed.size() > room) return size;
  std::ranges::copy(changed, data);
  return changed.size();
}
