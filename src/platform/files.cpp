#include "platform/files.hpp"

#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>

#include "ir/error.hpp"
#include "platform/windows.hpp"

#ifndef _WIN32
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace cupola {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to(std::string_view action, const fs::path& path, const std::string& reason) {
  fail(ErrorKind::BadFile, "cannot {} '{}': {}", action, to_utf8(path), reason);
}

// An open file. Each operation reports failure through last_system_error().
class SystemFile {
 public:
  SystemFile(const SystemFile&) = delete;
  SystemFile& operator=(const SystemFile&) = delete;

#ifdef _WIN32
  SystemFile(const fs::path& path, bool writable)
      : handle_(CreateFileW(path.c_str(), writable ? GENERIC_WRITE : GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE,
                            nullptr, OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr)) {}
  ~SystemFile() {
    if (is_open()) CloseHandle(handle_);
  }
  bool is_open() const { return handle_ != INVALID_HANDLE_VALUE; }
  bool flush() const { return FlushFileBuffers(handle_) != 0; }
  size_t size() const {
    LARGE_INTEGER size{};
    GetFileSizeEx(handle_, &size);
    return static_cast<size_t>(size.QuadPart);
  }
  // Nobody else can write to it while it is open.
  static int64_t modified() { return 0; }
  void* map(size_t size) const {
    HANDLE mapping = CreateFileMappingW(handle_, nullptr, PAGE_READONLY, 0, 0, nullptr);
    if (mapping == nullptr) return nullptr;
    void* view = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, size);
    CloseHandle(mapping);
    return view;
  }
  static void unmap(void* view, size_t /*size*/) { UnmapViewOfFile(view); }

 private:
  HANDLE handle_;
#else
  SystemFile(const fs::path& path, bool writable)
      : handle_(::open(path.c_str(), (writable ? O_WRONLY : O_RDONLY) | O_CLOEXEC)) {}
  ~SystemFile() {
    if (is_open()) ::close(handle_);
  }
  bool is_open() const { return handle_ >= 0; }
  // Some file systems cannot flush at all, which is no reason to refuse them.
  bool flush() const { return ::fsync(handle_) == 0 || errno == EINVAL || errno == ENOTSUP; }
  size_t size() const { return static_cast<size_t>(status().st_size); }
  int64_t modified() const {
    const timespec time = status().st_mtim;
    return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
  }
  void* map(size_t size) const {
    void* view = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, handle_, 0);
    return view != MAP_FAILED ? view : nullptr;
  }
  static void unmap(void* view, size_t size) { ::munmap(view, size); }

 private:
  struct stat status() const {
    struct stat result = {};
    ::fstat(handle_, &result);
    return result;
  }

  int handle_;
#endif
};

// The deleter of a mapping. Every alias of the mapping leads back to it.
struct Mapping {
  fs::path path;
  std::shared_ptr<const SystemFile> file;
  size_t size;
  int64_t modified;

  void operator()(std::byte* data) const { SystemFile::unmap(data, size); }
};

fs::path temporary_beside(const fs::path& path) {
  std::random_device random;
  return path.parent_path() / fmt::format(".cupola-{:08x}{:08x}.tmp", random(), random());
}

std::error_code replace_file(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
#ifdef _WIN32
  // Windows does not replace a file that is open, as a loaded engine's is, but lets it move aside until it is closed.
  const fs::path aside = temporary_beside(to);
  if (!error || !MoveFileW(to.c_str(), aside.c_str())) return error;
  fs::rename(from, to, error);
  // The old file is removed only once something has taken its place.
  if (error && (MoveFileW(aside.c_str(), to.c_str()) || GetLastError() != ERROR_ALREADY_EXISTS)) return error;
  HANDLE old = CreateFileW(aside.c_str(), DELETE, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr,
                           OPEN_EXISTING, FILE_FLAG_DELETE_ON_CLOSE, nullptr);
  if (old != INVALID_HANDLE_VALUE) CloseHandle(old);
#endif
  return error;
}

// Streams report through errno on every system.
std::string stream_error() { return errno != 0 ? std::generic_category().message(errno) : "the write failed"; }

}  // namespace

MappedFile map_file(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error) fail_to("read", path, error.message());
  if (!fs::is_regular_file(status)) {
    fail_to("read", path, fs::is_directory(status) ? "it is a folder" : "it is not a regular file");
  }
  const auto file = std::make_shared<const SystemFile>(path, /*writable=*/false);
  if (!file->is_open()) fail_to("read", path, last_system_error());
  const Mapping mapping{path, file, file->size(), file->modified()};
  if (mapping.size == 0) return {};
  void* data = file->map(mapping.size);
  if (data == nullptr) fail_to("map", path, last_system_error());
  return {{static_cast<std::byte*>(data), mapping}, mapping.size};
}

void require_unchanged(const std::shared_ptr<std::byte>& data) {
  const auto* mapping = std::get_deleter<Mapping>(data);
  if (mapping == nullptr ||
      (mapping->file->size() == mapping->size && mapping->file->modified() == mapping->modified)) {
    return;
  }
  fail_to("read the weights in", mapping->path, "the file has been overwritten since it was loaded");
}

void write_atomically(const fs::path& path, const std::function<void(std::ostream&)>& write, Durability durability) {
  std::error_code error;
  // A link keeps pointing at the file, and a device or a pipe is never replaced.
  const fs::path target = fs::is_symlink(path, error) ? fs::weakly_canonical(path, error) : path;
  const fs::file_status old = fs::status(target, error);
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    fail_to("write", path, fs::is_directory(old) ? "it is a folder" : "it is not a regular file");
  }
  const fs::path temporary = temporary_beside(target);
  try {
    errno = 0;
    std::ofstream stream(temporary, std::ios::binary);
    if (stream) write(stream);
    if (stream) stream.close();
    if (!stream) fail_to("write", path, stream_error());
    if (durability == Durability::Flushed) {
      const SystemFile file(temporary, /*writable=*/true);
      if (!file.is_open() || !file.flush()) fail_to("write", path, last_system_error());
    }
    if (fs::exists(old)) fs::permissions(temporary, old.permissions(), error);
    error = replace_file(temporary, target);
    if (error) fail_to("write", path, error.message());
  } catch (...) {
    fs::remove(temporary, error);
    throw;
  }
}

}  // namespace cupola
