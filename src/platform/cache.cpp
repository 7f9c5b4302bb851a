#include "platform/cache.hpp"

#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <map>
#include <mutex>
#include <ostream>
#include <utility>
#include <vector>

#include "ir/error.hpp"
#include "platform/files.hpp"
#include "platform/log.hpp"
#include "platform/windows.hpp"

namespace cupola {
namespace {

namespace fs = std::filesystem;

constexpr size_t kHashDigits = 32;
constexpr uint64_t kDefaultLimit = uint64_t{1} << 30;
// Only files with this ending are ever removed, in case the folder holds something else too.
constexpr std::string_view kExtension = ".cupola-cache";

fs::path entry_path(const fs::path& root, std::string_view section, const std::string& key_hash) {
  return root / path_from_utf8(section) / (key_hash + std::string(kExtension));
}

// An entry is this seal and then its value. The seal covers the key, so a renamed entry reads as damaged.
std::string seal_of(const std::string& key_hash, std::string_view value) {
  return hash_text(key_hash + hash_text(value));
}

// What write_atomically leaves when its process is killed. A write that is still going on is not this old.
bool is_abandoned(const fs::directory_entry& file) {
  std::error_code error;
  return file.path().extension() == ".tmp" && to_utf8(file.path().filename()).starts_with(".cupola-") &&
         file.last_write_time(error) < fs::file_time_type::clock::now() - std::chrono::hours(24) && !error;
}

void trim(const fs::path& root, uint64_t target) {
  struct Entry {
    fs::file_time_type used;
    uint64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  uint64_t total = 0;
  // Another process may remove a file at any moment.
  std::error_code error;
  for (const auto& section : fs::directory_iterator(root, error)) {
    for (const auto& file : fs::directory_iterator(section, error)) {
      if (is_abandoned(file)) fs::remove(file.path(), error);
      if (file.path().extension() != kExtension) continue;
      const uint64_t bytes = file.file_size(error);
      if (error) continue;
      entries.push_back({file.last_write_time(error), bytes, file.path()});
      total += bytes;
    }
  }
  std::ranges::sort(entries, {}, &Entry::used);
  for (const Entry& entry : entries) {
    if (total <= target) break;
    fs::remove(entry.path, error);
    total -= entry.bytes;
  }
}

// Makes an entry the last to be trimmed.
void touch(const fs::path& path) {
#ifdef _WIN32
  // The standard library may open the file for writing, which its readers forbid.
  HANDLE file = CreateFileW(path.c_str(), FILE_WRITE_ATTRIBUTES, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                            nullptr, OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr);
  if (file == INVALID_HANDLE_VALUE) return;
  FILETIME now{};
  GetSystemTimeAsFileTime(&now);
  SetFileTime(file, nullptr, nullptr, &now);
  CloseHandle(file);
#else
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
#endif
}

// Listing the folder is slow, so each trim leaves room for the writes that come before the next.
void make_room(const fs::path& root, uint64_t limit, uint64_t bytes) {
  static auto& mutex = *new std::mutex;
  static auto& written = *new std::map<std::pair<fs::path, uint64_t>, uint64_t>;
  const uint64_t slack = limit / 8 + 1;
  const std::scoped_lock lock(mutex);
  uint64_t& total = written[{root, limit}];
  const uint64_t before = std::exchange(total, total + bytes);
  if (before == 0 || before / slack != total / slack) trim(root, limit - std::min(limit, slack + bytes));
}

thread_local const CachePolicy* scoped_policy = nullptr;

CachePolicy present_policy() {
  CachePolicy policy = scoped_policy != nullptr ? *scoped_policy : CachePolicy{};
  if (policy.directory.empty()) policy.directory = cache_directory();
  return policy;
}

}  // namespace

std::string hash_text(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

uint64_t hash_number(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

fs::path cache_directory() {
  if (auto chosen = environment_variable("CUPOLA_CACHE_DIR")) return path_from_utf8(*chosen);
#ifdef _WIN32
  if (auto local = environment_variable("LOCALAPPDATA")) return path_from_utf8(*local) / "cupola";
#else
  if (auto caches = environment_variable("XDG_CACHE_HOME")) return path_from_utf8(*caches) / "cupola";
  if (auto home = environment_variable("HOME")) return path_from_utf8(*home) / ".cache" / "cupola";
#endif
  return {};
}

uint64_t cache_limit() {
  const auto text = environment_variable("CUPOLA_CACHE_SIZE");
  if (!text) return kDefaultLimit;
  uint64_t limit = 0;
  const char* end = text->data() + text->size();
  const auto parsed = std::from_chars(text->data(), end, limit);
  if (parsed.ec == std::errc() && parsed.ptr == end) return limit;
  static std::atomic_flag warned;
  if (!warned.test_and_set()) {
    log(LogLevel::Warning, fmt::format("CUPOLA_CACHE_SIZE is '{}', not a number of bytes; using 1 GiB", *text));
  }
  return kDefaultLimit;
}

CacheScope::CacheScope(CachePolicy policy)
    : policy_(std::move(policy)), outer_(std::exchange(scoped_policy, &policy_)) {}

CacheScope::~CacheScope() { scoped_policy = outer_; }

std::optional<std::string> read_cache(std::string_view section, std::string_view key) {
  const CachePolicy policy = present_policy();
  const fs::path& root = policy.directory;
  const std::string key_hash = hash_text(key);
  const fs::path path = entry_path(root, section, key_hash);
  std::error_code error;
  if (!policy.read || root.empty() || !fs::exists(path, error)) return std::nullopt;
  try {
    const MappedFile file = map_file(path);
    const std::string_view value = file.text().substr(std::min(kHashDigits, file.size));
    if (file.text().starts_with(seal_of(key_hash, value))) {
      touch(path);
      return std::string(value);
    }
    log(LogLevel::Info, fmt::format("the cache entry '{}' is damaged and will be rebuilt", to_utf8(path)));
  } catch (const Error& failure) {
    log(LogLevel::Info, failure.what());
  }
  return std::nullopt;
}

void write_cache(std::string_view section, std::string_view key, std::string_view value) {
  const CachePolicy policy = present_policy();
  const fs::path& root = policy.directory;
  const uint64_t bytes = kHashDigits + value.size(), limit = policy.limit.value_or(cache_limit());
  if (!policy.write || root.empty() || bytes > limit) return;
  const std::string key_hash = hash_text(key);
  const fs::path path = entry_path(root, section, key_hash);
  try {
    // Entries hold GPU code, so a folder that we make is the user's alone.
    if (fs::create_directories(root)) fs::permissions(root, fs::perms::owner_all);
    fs::create_directories(path.parent_path());
    make_room(root, limit, bytes);
    write_atomically(
        path, [&](std::ostream& out) { out << seal_of(key_hash, value) << value; }, Durability::Unflushed);
  } catch (const std::runtime_error& failure) {
    static std::atomic_flag warned;
    log(warned.test_and_set() ? LogLevel::Debug : LogLevel::Warning,
        fmt::format("results are not being cached ({}); set CUPOLA_CACHE_DIR or engine_cache_dir to a writable folder",
                    failure.what()));
  }
}

}  // namespace cupola
