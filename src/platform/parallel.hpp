// The process's one pool of worker threads.
#pragma once

#include <cstdint>
#include <functional>

namespace cupola {

// How many threads `parallel_for` may use, the caller's among them.
int thread_count();

// Calls body(task, thread) for each task in [0, tasks), and returns when all have finished. `thread` is below
// thread_count(), and no two running tasks of one call share it. The first exception is rethrown. A nested call, or
// one made while another thread has the pool, runs on the calling thread.
void parallel_for(int64_t tasks, const std::function<void(int64_t task, int thread)>& body);

// A std::function allocates to copy a lambda, but not to refer to one.
template <class Body>
void parallel_for(int64_t tasks, const Body& body) {
  parallel_for(tasks, std::function<void(int64_t, int)>(std::cref(body)));
}

}  // namespace cupola
