#include "platform/shared_library.hpp"

#include "platform/system.hpp"
#include "platform/windows.hpp"

#ifndef _WIN32
#include <dlfcn.h>
#include <link.h>
#endif

namespace cupola {
namespace {

const char kInsideThisBinary = 0;

#ifdef _WIN32

void* find_loaded(const std::filesystem::path& name) {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN, name.c_str(), &module);
  return module;
}

// Given a path, the library's own folder is searched for what it needs in turn.
void* load(std::filesystem::path name) {
  return LoadLibraryExW(name.make_preferred().c_str(), nullptr, name.is_absolute() ? LOAD_WITH_ALTERED_SEARCH_PATH : 0);
}

std::string load_error() { return last_system_error(); }

void* find_symbol(void* handle, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(handle), name));
}

void* find_import(void* /*handle*/, const char* /*name*/) { return nullptr; }

std::filesystem::path path_of(void* handle) {
  constexpr DWORD kLongestPath = 32768;
  std::wstring text(kLongestPath, L'\0');
  text.resize(GetModuleFileNameW(static_cast<HMODULE>(handle), text.data(), kLongestPath));
  return text;
}

std::filesystem::path path_holding(const void* address) {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                     static_cast<LPCWSTR>(address), &module);
  return path_of(module);
}

#else

void* find_loaded(const std::filesystem::path& name) { return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD); }

void* load(const std::filesystem::path& name) { return dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL); }

std::string load_error() {
  const char* text = dlerror();
  return text != nullptr ? text : "the loader gave no reason";
}

void* find_symbol(void* handle, const char* name) { return dlsym(handle, name); }

void* find_import(void* handle, const char* name) {
  void* global = dlsym(RTLD_DEFAULT, name);
  return global != nullptr ? global : dlsym(handle, name);
}

std::filesystem::path path_of(void* handle) {
  link_map* map = nullptr;
  return dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

std::filesystem::path path_holding(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 ? info.dli_fname : "";
}

#endif

}  // namespace

std::optional<SharedLibrary> SharedLibrary::already_loaded(const std::filesystem::path& name) {
  if (void* handle = find_loaded(name)) return SharedLibrary(handle);
  return std::nullopt;
}

std::optional<SharedLibrary> SharedLibrary::open(const std::filesystem::path& name, std::string* why_not) {
  if (auto library = already_loaded(name)) return library;
  if (void* handle = load(name)) return SharedLibrary(handle);
  if (why_not != nullptr) *why_not = load_error();
  return std::nullopt;
}

void* SharedLibrary::symbol(const char* name) const { return find_symbol(handle_, name); }

void* SharedLibrary::imported_symbol(const char* name) const { return find_import(handle_, name); }

std::filesystem::path SharedLibrary::path() const { return path_of(handle_).lexically_normal(); }

std::filesystem::path own_binary_path() {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(path_holding(&kInsideThisBinary), ignored);
}

}  // namespace cupola
