// The fuzzer's inputs, cut short and changed in a fixed order. No reader may crash, hang or throw anything but a
// refusal.
#include "fuzz/readers.hpp"

#include <gtest/gtest.h>

#include <filesystem>
#include <map>

#include "platform/log.hpp"
#include "temporary_folder.hpp"

namespace cupola::test {
namespace {

constexpr size_t kChanges = 60;

class Readers : public testing::TestWithParam<Reader> {
 protected:
  Readers() {
    set_log_level(LogLevel::Error);
    for (const auto& file : std::filesystem::directory_iterator(path_from_utf8(SEED_FOLDER) / GetParam().name)) {
      seeds_[to_utf8(file.path().filename())] = read_text(file.path());
    }
    // What the fuzzer has found, and has been mended, is kept under such a name.
    findings_ = seeds_;
    std::erase_if(seeds_, [](const auto& seed) { return seed.first.starts_with("found-"); });
  }

  std::string flipped(std::string bytes) {
    if (bytes.empty()) return "?";
    char& byte = bytes[random_() % bytes.size()];
    byte = static_cast<char>(byte ^ (1 << random_() % 8));
    return bytes;
  }

  std::map<std::string, std::string> seeds_, findings_;
  std::mt19937 random_{1};
};

TEST_P(Readers, AcceptTheirSeedsAndSurviveWhatOnceBrokeThem) {
  ASSERT_FALSE(seeds_.empty());
  for (const auto& [name, bytes] : findings_) EXPECT_TRUE(GetParam().accepts(bytes) || !seeds_.contains(name)) << name;
}

TEST_P(Readers, RefuseATruncatedFile) {
  // These have no length or end mark, so what is left of one may be whole.
  const bool may_be_whole = GetParam().name == std::string("spec") || GetParam().name == std::string("cache");
  for (const auto& [name, bytes] : seeds_) {
    // A ZIP file's last record holds nothing that cannot be done without.
    const size_t end = bytes.size() - (GetParam().name == std::string("zip") ? 22 : 0);
    for (size_t length = 0; length < end; length += 1 + random_() % (1 + 2 * bytes.size() / kChanges)) {
      EXPECT_TRUE(!GetParam().accepts(bytes.substr(0, length)) || may_be_whole) << name << " cut to " << length;
    }
  }
}

TEST_P(Readers, SurviveChangedBitsAndValues) {
  const auto flip = [this](std::string text) { return flipped(std::move(text)); };
  for (const auto& [name, bytes] : seeds_) {
    size_t accepted = 0;
    for (size_t round = 0; round < kChanges; ++round) {
      accepted += GetParam().accepts(GetParam().takes_json ? mutate_json(bytes, random_, flip) : flip(bytes)) ? 1 : 0;
    }
    // Only an engine file has every bit under a checksum.
    EXPECT_LE(accepted, GetParam().name == std::string("engine") ? 0 : kChanges - 1) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Readers, testing::ValuesIn(readers().begin(), readers().end()),
                         [](const auto& test) { return std::string(test.param.name); });

}  // namespace
}  // namespace cupola::test
