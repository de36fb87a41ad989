// Threads that work through a series of phases, each a set of independent tasks.
// A phase ends when its tasks are done, not when every thread has arrived, and idle threads take
// over the tasks of slow ones: the HTTP loop and the client share our cores.
#pragma once
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>
#if defined(_OPENMP)
#include <omp.h>
#endif

namespace manymodal {

struct alignas(64) Counter {
  std::atomic<int> value{0};
};

class Worker {
 public:
  Worker(int index, int threads, Counter* counters) : index(index), threads_(threads), counters_(counters) {}

  // Runs one phase. Each thread starts on a contiguous share, so that its reads form one stream.
  template <class Task>
  void share(int tasks, Task task) {
    std::atomic<int>& finished = counters_[threads_].value;
    int done = 0;
    for (int turn = 0; turn < threads_; turn++) {
      const int owner = (index + turn) % threads_;
      const int begin = (int64_t)tasks * owner / threads_, size = (int64_t)tasks * (owner + 1) / threads_ - begin;
      std::atomic<int>& taken = counters_[owner].value;
      while (taken.load(std::memory_order_relaxed) < size) {
        const int next = taken.fetch_add(1, std::memory_order_relaxed);
        if (next < size) task(begin + next), done++;
      }
    }
    if (done) finished.fetch_add(done, std::memory_order_release);
    for (int spins = 0; finished.load(std::memory_order_acquire) < tasks; spins++) wait(spins);
    counters_ += threads_ + 1;
  }

  const int index;

 private:
  static void wait(int spins) {
    if (spins > 1000) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  int threads_;
  Counter* counters_;
};

// Every thread runs body(worker), which must not throw and may call share() up to `phases` times.
template <class Body>
void run_team(int threads, size_t phases, Body body) {
  std::vector<Counter> counters(phases * (threads + 1));
  const auto work = [&](int index) {
    Worker worker(index, threads, counters.data());
    body(worker);
  };
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
#else
  std::vector<std::thread> helpers;
  for (int index = 1; index < threads; index++) helpers.emplace_back(work, index);
  work(0);
  for (std::thread& helper : helpers) helper.join();
#endif
}

}  // namespace manymodal
