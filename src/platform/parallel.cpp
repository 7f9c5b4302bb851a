#include "platform/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "ir/error.hpp"
#include "platform/system.hpp"

#ifdef _WIN32
#include "platform/windows.hpp"
#else
#include <pthread.h>
#include <sched.h>
#endif

namespace cupola {
namespace {

using Body = std::function<void(int64_t, int)>;

constexpr int kMostThreads = 1024;
// Long enough to bridge the gap between two kernels, short enough not to hold a core that others want.
constexpr std::chrono::microseconds kSpinTime{100};

void relax() {
#if defined(_WIN32)
  YieldProcessor();
#elif defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_until(Condition met) {
  if (met()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 32; ++i) {
      relax();
      if (met()) return true;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

int usable_processors() {
#if defined(_WIN32)
  DWORD_PTR process = 0, system = 0;
  if (GetProcessAffinityMask(GetCurrentProcess(), &process, &system) && process != system) {
    return std::popcount(process);
  }
#elif defined(__linux__)
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

int choose_thread_count() {
  const auto text = environment_variable("CUPOLA_THREADS");
  if (!text) return std::clamp(usable_processors(), 1, kMostThreads);
  int count = 0;
  const char* end = text->data() + text->size();
  if (std::from_chars(text->data(), end, count).ptr != end || count < 1 || count > kMostThreads) {
    fail(ErrorKind::InvalidArgument, "CUPOLA_THREADS must be a number from 1 to {}, but is '{}'", kMostThreads, *text);
  }
  return count;
}

// Each thread starts on its own run of consecutive tasks, so that it meets the same data in one kernel after another,
// and then helps the others. The caller waits only for workers that have joined in: one that is asleep delays nobody.
class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) std::thread([this, thread] { serve(thread); }).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): those that started take the others' shares
    }
  }

  void run(int64_t tasks, const Body& body) {
    const auto threads = static_cast<int64_t>(shares_.size());
    for (int64_t thread = 0; thread < threads; ++thread) {
      shares_[thread].next.store((tasks * thread + threads - 1) / threads, std::memory_order_relaxed);
      shares_[thread].end = (tasks * (thread + 1) + threads - 1) / threads;
    }
    body_ = &body;
    ++round_;
    if (sleepers_ > 0) wake(started_);
    work(0);
    ++round_;
    wait(finished_, caller_asleep_, [this] { return helpers_ == 0; });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  template <class Condition>
  void wait(std::condition_variable& signal, std::atomic<int>& asleep, Condition met) {
    if (spin_until(met)) return;
    std::unique_lock lock(mutex_);
    ++asleep;
    signal.wait(lock, met);
    --asleep;
  }

  void wake(std::condition_variable& signal) {
    // Whoever has just found its condition false holds the lock until it is asleep.
    { const std::lock_guard lock(mutex_); }
    signal.notify_all();
  }

  void serve(int thread) {
    for (uint64_t seen = 0;;) {
      wait(started_, sleepers_, [&] { return round_ != seen; });
      seen = round_;
      if (seen % 2 == 0) continue;
      ++helpers_;
      if (round_ == seen) work(thread);
      if (--helpers_ == 0 && caller_asleep_ > 0) wake(finished_);
    }
  }

  void work(int thread) {
    try {
      for (size_t i = 0; i < shares_.size(); ++i) {
        Share& share = shares_[(thread + i) % shares_.size()];
        while (share.next.load(std::memory_order_relaxed) < share.end) {
          const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
          if (task < share.end) (*body_)(task, thread);
        }
      }
    } catch (...) {
      for (Share& share : shares_) share.next = share.end;
      const std::lock_guard lock(mutex_);
      if (!error_) error_ = std::current_exception();
    }
  }

  std::vector<Share> shares_;
  const Body* body_ = nullptr;
  std::atomic<uint64_t> round_{0};  // odd while workers may join in
  alignas(64) std::atomic<int> helpers_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<int> caller_asleep_{0};
  std::mutex mutex_;
  std::condition_variable started_, finished_;
  std::exception_ptr error_;
};

// Never destroyed: its workers outlive static destructors. Only the holder of `pool_taken` touches it.
Pool* pool = nullptr;
std::atomic<bool> pool_taken{false};

Pool& the_pool() {
#ifdef _WIN32
  // The workers outlive a FreeLibrary, so their code must too.
  HMODULE module = nullptr;
  [[maybe_unused]] static const BOOL pinned =
      GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                         reinterpret_cast<LPCWSTR>(&pool), &module);
#else
  // A forked child has none of the workers, so it starts its own.
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    pool = nullptr;
    pool_taken = false;
  });
#endif
  if (!pool) pool = new Pool(thread_count());
  return *pool;
}

}  // namespace

int thread_count() {
  static const int count = choose_thread_count();
  return count;
}

void parallel_for(int64_t tasks, const Body& body) {
  if (tasks <= 1 || thread_count() == 1 || pool_taken.exchange(true, std::memory_order_acquire)) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  struct Release {
    ~Release() { pool_taken.store(false, std::memory_order_release); }
  } const release;
  the_pool().run(tasks, body);
}

}  // namespace cupola
