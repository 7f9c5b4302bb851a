// Results that are slow to make, kept in the user's cache folder. Safe between threads and processes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace cupola {

// 32 hexadecimal digits of a 128-bit hash.
std::string hash_text(std::string_view bytes);
uint64_t hash_number(std::span<const std::byte> bytes);

// CUPOLA_CACHE_DIR, or "cupola" in the user's cache folder. Empty where the user has none, and nothing is then kept.
std::filesystem::path cache_directory();
// CUPOLA_CACHE_SIZE, in bytes, or 1 GiB. Past it, the entries that were used longest ago are removed.
uint64_t cache_limit();

struct CachePolicy {
  bool read = true, write = true;
  std::filesystem::path directory = {};  // empty is cache_directory()
  std::optional<uint64_t> limit = {};    // none is cache_limit()
};

// While it lives, this thread's reads and writes follow the policy. So a compile's settings reach its kernels.
class CacheScope {
 public:
  explicit CacheScope(CachePolicy policy);
  ~CacheScope();
  CacheScope(const CacheScope&) = delete;
  CacheScope& operator=(const CacheScope&) = delete;

 private:
  CachePolicy policy_;
  const CachePolicy* outer_;
};

// `section` is a folder name; `key` is any text that names everything the value depends on.
// A missing or damaged entry reads as none, and a failed write is only logged.
std::optional<std::string> read_cache(std::string_view section, std::string_view key);
void write_cache(std::string_view section, std::string_view key, std::string_view value);

}  // namespace cupola
