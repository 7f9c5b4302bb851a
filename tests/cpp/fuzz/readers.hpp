// Each reader of files as a function of bytes, for the fuzzer and for the seeded tests.
#pragma once

#include <functional>
#include <random>
#include <span>
#include <string>
#include <string_view>

namespace cupola::test {

struct Reader {
  const char* name;  // also that of its folder in seeds/
  // False where it refuses the bytes as it should. Any exception is a fault.
  bool (*accepts)(std::string_view bytes);
  bool takes_json = false;
};

std::span<const Reader> readers();

bool accepts_tensors(std::string_view bytes);
bool accepts_spec(std::string_view bytes);
bool accepts_cache_entry(std::string_view bytes);

// Changes one value of a JSON document, which most changes to its bytes would only make unreadable.
// `change_text` is for the strings in it. Text that is not JSON goes to it whole.
std::string mutate_json(std::string_view text, std::mt19937& random,
                        const std::function<std::string(std::string)>& change_text);

}  // namespace cupola::test
