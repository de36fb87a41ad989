// Threads that work through a series of phases, each a set of independent tasks.
// A phase ends when its tasks are done, not when every thread has arrived, and idle threads take
// over the tasks of slow ones: the HTTP loop and the client share our cores.
#pragma once
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>
#include <vector>
#if defined(_OPENMP)
#include <omp.h>
#endif

#include "ops.h"

namespace manymodal {

static Range even_part(int64_t size, int parts, int index) {
  return {(int)(size * index / parts), (int)(size * (index + 1) / parts)};
}

struct alignas(64) Counter {
  std::atomic<int> value{0};
};

static void spin(unsigned spins) {
  if (spins > 1000) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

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
      const Range part = even_part(tasks, threads_, owner);
      const int size = part.end - part.begin;
      std::atomic<int>& taken = counters_[owner].value;
      while (taken.load(std::memory_order_relaxed) < size) {
        const int next = taken.fetch_add(1, std::memory_order_relaxed);
        if (next < size) task(part.begin + next), done++;
      }
    }
    if (done) finished.fetch_add(done, std::memory_order_release);
    for (int spins = 0; finished.load(std::memory_order_acquire) < tasks; spins++) spin(spins);
    counters_ += threads_ + 1;
  }

  const int index;

 private:
  int threads_;
  Counter* counters_;
};

// Runs work(index) on so many threads, the caller's being 0.
template <class Work>
void fork_and_join(int threads, Work work) {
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

// Tasks that need not be done. Each helper works through its share, as a phase would deal it, while it has no job.
struct Chore {
  int tasks = 0, most_each = 0;
  std::function<void(int)> task;
};

// Helpers that stay awake from one short job to the next. OpenMP's own fall asleep within microseconds
// once several threads of a process have used it, and waking them costs as much as a small product.
class StandingTeam {
 public:
  static inline thread_local StandingTeam* current = nullptr;

  // The jobs that `lead` starts on the calling thread go to one team.
  static void serve(int threads, const std::function<void()>& lead) {
    if (current) return lead();
    StandingTeam team;
    std::exception_ptr failure;
    fork_and_join(threads, [&](int index) {
      if (index) return team.help(index);
      current = &team;
      try {
        lead();
      } catch (...) {
        failure = std::current_exception();
      }
      current = nullptr;
      team.is_dismissed_ = true;
    });
    if (failure) std::rethrow_exception(failure);
  }

  // A helper that comes too late is left out, so `work` must be able to finish on any of the threads.
  void run(int threads, const std::function<void(int)>& work) {
    const Job job{threads, work};
    job_ = &job;
    posted_++;
    work(0);
    job_ = nullptr;
    for (int spins = 0; readers_; spins++) spin(spins);
  }

  // Helpers take it up once they are through the next job.
  void after_next_job(Chore chore) { chore_ = std::move(chore), chores_++; }

 private:
  struct Job {
    int threads;
    const std::function<void(int)>& work;
  };

  void help(int index) {
    Chore chore;
    Range left{};
    for (unsigned seen = 0, chores_seen = 0, spins = 0; !is_dismissed_;) {
      if (seen == posted_) {
        if (left.begin < left.end) chore.task(left.begin++);
        else spin(spins++);
        continue;
      }
      seen = posted_, spins = 0;
      readers_++;
      if (const Job* job = job_; job && index < job->threads) {
        if (chores_seen != chores_) {
          chores_seen = chores_, chore = chore_;
          left = even_part(chore.tasks, job->threads, index);
          left.end = std::min(left.end, left.begin + chore.most_each);
        }
        job->work(index);
      }
      readers_--;
    }
  }

  Chore chore_;  // helpers read it and its count only during a job
  unsigned chores_ = 0;
  std::atomic<const Job*> job_{nullptr};
  std::atomic<unsigned> posted_{0}, readers_{0};
  std::atomic<bool> is_dismissed_{false};
};

// Every thread runs body(worker), which must not throw and may call share() up to `phases` times.
template <class Body>
void run_team(int threads, size_t phases, Body body) {
  std::vector<Counter> counters(phases * (threads + 1));
  const auto work = [&](int index) {
    Worker worker(index, threads, counters.data());
    body(worker);
  };
  if (threads == 1) work(0);
  else if (StandingTeam::current) StandingTeam::current->run(threads, std::cref(work));
  else fork_and_join(threads, work);
}

}  // namespace manymodal
