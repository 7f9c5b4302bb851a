// Wrap a thread_local variable in this wherever its type has a destructor.
#pragma once

#ifdef __MINGW32__
#include <cxxabi.h>
#endif

namespace cupola {

template <class T>
class PerThread {
 public:
#ifdef __MINGW32__
  // MinGW frees a thread's variables before it runs their destructors, so the value lives on the heap.
  T& get() {
    if (value_ == nullptr) {
      value_ = new T();
      abi::__cxa_thread_atexit([](void* value) { delete static_cast<T*>(value); }, value_, nullptr);
    }
    return *value_;
  }

 private:
  T* value_ = nullptr;
#else
  T& get() { return value_; }

 private:
  T value_{};
#endif
};

}  // namespace cupola
