#ifdef __linux__
#include <sys/resource.h>
#endif

#include <chrono>
#include <csignal>
#include <thread>
#include <vector>

#include "error_matcher.hpp"
#include "platform/cache.hpp"
#include "platform/files.hpp"
#include "platform/log.hpp"
#include "platform/per_thread.hpp"
#include "platform/shared_library.hpp"
#include "temporary_folder.hpp"

namespace cupola::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) files.push_back(entry.path());
  }
  return files;
}

TEST(Files, AWriteReplacesAFileThatIsStillMapped) {
  const TemporaryFolder folder;
  write_atomically(folder / "a", [](std::ostream& out) { out << "old"; });
  MappedFile old = map_file(folder / "a");
  write_atomically(folder / "a", [](std::ostream& out) { out << "newer"; });
  EXPECT_EQ(read_text(folder / "a"), "newer");
  EXPECT_EQ(old.text(), "old");
  EXPECT_NO_THROW(require_unchanged(old.data));
  old = {};
  EXPECT_THAT(files_in(folder.path()), ElementsAre(folder / "a"));
}

TEST(Files, AFailedWriteLeavesTheOldFileAndNothingElse) {
  const TemporaryFolder folder;
  overwrite(folder / "a", "old");
  const auto throws = [](std::ostream& out) {
    out << "half";
    fail(ErrorKind::Internal, "stopped");
  };
  const auto breaks = [](std::ostream& out) { (out << "half").setstate(std::ios::badbit); };
  EXPECT_THAT([&] { write_atomically(folder / "a", throws); }, FailsWith(ErrorKind::Internal, "stopped"));
  EXPECT_THAT([&] { write_atomically(folder / "a", breaks); }, FailsWith(ErrorKind::BadFile, "cannot write"));
  EXPECT_EQ(read_text(folder / "a"), "old");
  EXPECT_THAT(files_in(folder.path()), ElementsAre(folder / "a"));
}

TEST(Files, ErrorsNameThePath) {
  const TemporaryFolder folder;
  const auto nothing = [](std::ostream& /*out*/) {};
  EXPECT_THAT([&] { map_file(folder / "absent"); }, FailsWith(ErrorKind::BadFile, to_utf8(folder / "absent")));
  EXPECT_THAT([&] { map_file(folder.path()); }, FailsWith(ErrorKind::BadFile, "it is a folder"));
  EXPECT_THAT([&] { write_atomically(folder.path(), nothing); }, FailsWith(ErrorKind::BadFile, "it is a folder"));
  EXPECT_THAT([&] { write_atomically(folder / "no" / "a", nothing); },
              FailsWith(ErrorKind::BadFile, to_utf8(folder / "no" / "a")));
}

TEST(Files, AMappingIsNeverSilentlyOverwritten) {
  const TemporaryFolder folder;
  overwrite(folder / "a", "first");
  const MappedFile file = map_file(folder / "a");
  const std::shared_ptr<std::byte> alias(file.data, file.data.get() + 1);
  overwrite(folder / "a", "and second");
  if (read_text(folder / "a") == "first") return;  // Windows refuses the write
  EXPECT_THAT([&] { require_unchanged(alias); }, FailsWith(ErrorKind::BadFile, "overwritten"));
}

class Cache : public testing::Test {
 protected:
  Cache() {
    set_environment_variable("CUPOLA_CACHE_DIR", to_utf8(folder_.path()));
    set_environment_variable("CUPOLA_CACHE_SIZE", "");
  }
  TemporaryFolder folder_;
};

TEST_F(Cache, KeepsValuesByKeyAndSection) {
  const std::string binary("a\0\r\nb", 5);
  write_cache("one", "key", binary);
  write_cache("one", "empty", "");
  EXPECT_EQ(read_cache("one", "key"), binary);
  EXPECT_EQ(read_cache("one", "empty"), "");
  EXPECT_EQ(read_cache("one", "other"), std::nullopt);
  EXPECT_EQ(read_cache("two", "key"), std::nullopt);
}

TEST_F(Cache, AScopeChoosesTheFolderTheLimitAndWhatIsDone) {
  write_cache("one", "key", "outer");
  const TemporaryFolder other;
  {
    const CacheScope elsewhere({.directory = other.path(), .limit = 100});
    EXPECT_EQ(read_cache("one", "key"), std::nullopt);
    write_cache("one", "key", "inner");
    write_cache("one", "large", std::string(100, 'x'));
    EXPECT_EQ(read_cache("one", "key"), "inner");
    EXPECT_EQ(files_in(other.path()).size(), 1);
    const CacheScope off({.read = false, .write = false});
    EXPECT_EQ(read_cache("one", "key"), std::nullopt);
    write_cache("one", "key", "lost");
  }
  EXPECT_EQ(read_cache("one", "key"), "outer");
}

TEST_F(Cache, WhatAKilledWriterLeftIsRemovedOnceItIsOld) {
  fs::create_directory(folder_ / "one");
  const fs::path old = folder_ / "one" / ".cupola-1.tmp", recent = folder_ / "one" / ".cupola-2.tmp";
  for (const fs::path& path : {old, recent}) overwrite(path, "half");
  fs::last_write_time(old, fs::last_write_time(old) - std::chrono::hours(48));
  write_cache("one", "key", "value");
  EXPECT_FALSE(fs::exists(old));
  EXPECT_TRUE(fs::exists(recent));
}

#ifdef __linux__
using CacheDeathTest = Cache;

// At a limit on the size of files a process is killed, or if it ignores that signal, finds the disk full.
TEST_F(CacheDeathTest, AWriterThatIsKilledOrOutOfRoomAtAnyByteLeavesTheOldValue) {
  write_cache("section", "key", "old");
  const auto write_with = [](rlim_t room, void (*on_signal)(int)) {
    const rlimit limit{room, room};
    std::signal(SIGXFSZ, on_signal);
    setrlimit(RLIMIT_FSIZE, &limit);
    for (const char* key : {"key", "new"}) write_cache("section", key, std::string(100000, 'x'));
    std::_Exit(0);
  };
  for (const rlim_t room : {0, 1, 20, 4096, 65536, 99999}) {
    EXPECT_EXIT(write_with(room, [](int) { std::raise(SIGKILL); }), testing::KilledBySignal(SIGKILL), "");
    EXPECT_EXIT(write_with(room, SIG_IGN), testing::ExitedWithCode(0), "");
    EXPECT_EQ(read_cache("section", "key"), "old");
    EXPECT_EQ(read_cache("section", "new"), std::nullopt);
  }
}
#endif

TEST_F(Cache, ADamagedEntryReadsAsNoneUntilItIsWrittenAgain) {
  write_cache("section", "key", "value");
  const fs::path entry = files_in(folder_.path()).at(0);
  const std::string whole = read_text(entry);
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string flipped = whole;
    flipped[i] ^= 1;
    for (const std::string& damaged : {flipped, whole.substr(0, i)}) {
      overwrite(entry, damaged);
      EXPECT_EQ(read_cache("section", "key"), std::nullopt);
    }
  }
  write_cache("section", "key", "value");
  EXPECT_EQ(read_cache("section", "key"), "value");
}

TEST_F(Cache, StaysUnderItsLimitAndRemovesOnlyItsOwnFiles) {
  constexpr size_t kLimit = 20000;
  set_environment_variable("CUPOLA_CACHE_SIZE", std::to_string(kLimit));
  fs::create_directory(folder_ / "section");
  overwrite(folder_ / "section" / "notes.txt", "");
  for (int i = 0; i < 100; ++i) {
    write_cache("section", std::to_string(i), std::string(1000, 'x'));
    size_t total = 0;
    for (const fs::path& file : files_in(folder_.path())) total += fs::file_size(file);
    ASSERT_LE(total, kLimit);
    ASSERT_TRUE(read_cache("section", std::to_string(i)));
  }
  EXPECT_GT(files_in(folder_.path()).size(), 10);
  EXPECT_TRUE(fs::exists(folder_ / "section" / "notes.txt"));
}

TEST_F(Cache, ReadersSeeOnlyWholeValues) {
  std::vector<std::jthread> threads;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    threads.emplace_back([letter] {
      for (int i = 0; i < 25; ++i) {
        write_cache("section", "key", std::string(50000, letter));
        const std::optional<std::string> value = read_cache("section", "key");
#ifdef _WIN32
        if (!value) continue;  // an entry that is open is absent for a moment while it is replaced
#endif
        EXPECT_TRUE(value && *value == std::string(50000, value->at(0)));
      }
    });
  }
  threads.clear();
  EXPECT_TRUE(read_cache("section", "key"));
}

TEST_F(Cache, ReadingAnEntryMakesItRecent) {
  write_cache("section", "key", "value");
  const fs::path entry = files_in(folder_.path()).at(0);
  const auto yesterday = fs::last_write_time(entry) - std::chrono::hours(24);
  fs::last_write_time(entry, yesterday);
  ASSERT_TRUE(read_cache("section", "key"));
  EXPECT_TRUE(fs::last_write_time(entry) > yesterday);
}

TEST_F(Cache, AnUnusableFolderIsNoError) {
  overwrite(folder_ / "file", "");
  set_environment_variable("CUPOLA_CACHE_DIR", to_utf8(folder_ / "file"));
  write_cache("section", "key", "value");
  EXPECT_EQ(read_cache("section", "key"), std::nullopt);
}

TEST(Log, TheSinkGetsWhatTheLevelAllows) {
  std::vector<std::string> lines;
  set_log_sink([&](LogLevel /*level*/, std::string_view line) { lines.emplace_back(line); });
  set_log_level(LogLevel::Info);
  log(LogLevel::Info, "shown");
  log(LogLevel::Debug, "hidden");
  set_log_level(LogLevel::Warning);
  set_log_sink(nullptr);
  EXPECT_THAT(lines, ElementsAre("shown"));
}

TEST(PerThread, EachThreadsValueIsWholeWhenItIsDestroyed) {
  const auto shared = std::make_shared<int>();
  for (int i = 0; i < 20; ++i) {
    std::thread([&] {
      thread_local PerThread<std::vector<std::shared_ptr<int>>> copies;
      copies.get().push_back(shared);
      EXPECT_EQ(shared.use_count(), 2);
    }).join();
  }
  EXPECT_EQ(shared.use_count(), 1);
}

TEST(SharedLibraries, FindsALoadedOneAndExplainsAMissingOne) {
#ifdef _WIN32
  const char *name = "kernel32.dll", *function = "GetTickCount";
#else
  const char *name = "libc.so.6", *function = "getpid";
#endif
  const auto library = SharedLibrary::already_loaded(name);
  ASSERT_TRUE(library);
  EXPECT_NE(library->symbol(function), nullptr);
  EXPECT_EQ(library->symbol("no_such_function"), nullptr);
  EXPECT_EQ(SharedLibrary::open(library->path()).value().symbol(function), library->symbol(function));

  std::string reason;
  EXPECT_FALSE(SharedLibrary::open("no-such-library", &reason));
  EXPECT_NE(reason, "");
  EXPECT_EQ(own_binary_path().stem(), "platform_test");
}

}  // namespace
}  // namespace cupola::test
