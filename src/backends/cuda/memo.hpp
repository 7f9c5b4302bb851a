// Values that are slow to make and are wanted by several threads.
#pragma once

#include <map>
#include <memory>
#include <mutex>

namespace cupola::cuda {

// Makes each key's value once. Different keys are made in parallel, and a failure is tried again by the next caller.
template <class Key, class Value>
class Memo {
 public:
  // When it holds `capacity` keys it forgets them all. Values in use stay alive.
  explicit Memo(size_t capacity = SIZE_MAX) : capacity_(capacity) {}

  template <class Make>
  std::shared_ptr<const Value> get(const Key& key, Make&& make) {
    const std::shared_ptr<Entry> entry = find(key);
    const std::lock_guard lock(entry->mutex);
    if (!entry->value) entry->value = std::make_shared<const Value>(make());
    return entry->value;
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::shared_ptr<const Value> value;
  };

  std::shared_ptr<Entry> find(const Key& key) {
    const std::lock_guard lock(mutex_);
    if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
    if (entries_.size() >= capacity_) entries_.clear();
    return entries_[key] = std::make_shared<Entry>();
  }

  size_t capacity_;
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<Entry>> entries_;
};

}  // namespace cupola::cuda
