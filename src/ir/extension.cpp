#include "ir/extension.hpp"

#include <map>
#include <mutex>

namespace cupola {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<const Extension>, std::less<>> by_name;
};

// Never destroyed: at exit an extension's own code may be gone.
Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

}  // namespace

// Here and below, the old extension is let go after the lock, since that calls its owner.
void register_extension(std::shared_ptr<const Extension> extension) {
  const std::scoped_lock lock(registry().mutex);
  registry().by_name[extension->name].swap(extension);
}

bool unregister_extension(std::string_view name) {
  std::unique_lock lock(registry().mutex);
  const auto entry = registry().by_name.extract(std::string(name));
  lock.unlock();
  return !entry.empty();
}

std::shared_ptr<const Extension> find_extension(std::string_view name) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().by_name.find(name);
  return found != registry().by_name.end() ? found->second : nullptr;
}

bool is_extended(std::string_view op) {
  const std::string overloads = std::string(op) + ".";
  const std::scoped_lock lock(registry().mutex);
  const auto next = registry().by_name.lower_bound(overloads);
  return registry().by_name.contains(op) || (next != registry().by_name.end() && next->first.starts_with(overloads));
}

}  // namespace cupola
