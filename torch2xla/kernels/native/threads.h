// Shares a kernel's jobs among the threads of XLA's pool.
#pragma once

#include <sched.h>
#include <stdlib.h>

#include <new>

#include "vectors.h"

struct Pool {
  Index threads;
  void* context;
  void (*schedule)(void* context, void (*task)(void*), void* data);

  // Work is counted in multiply-adds. Less than this does not repay waking a thread.
  Index threads_for(double work) const {
    constexpr double kLeastWork = 2e5;
    return work < kLeastWork * threads ? most(1, work / kLeastWork) : threads;
  }
};

// One thread's temporary floats. They are kept between calls, since fresh pages are slow.
class Scratch {
 public:
  ~Scratch() { free(data_); }

  // Gives each pointer that many floats, in place of all earlier ones.
  template <int kCount>
  static void divide(const std::pair<float**, Index> (&wanted)[kCount]) {
    Index count = 0;
    for (auto [pointer, size] : wanted) count += round_up(size, kLine);
    float* next = reserve(count);
    for (auto [pointer, size] : wanted) *pointer = next, next += round_up(size, kLine);
  }

 private:
  static constexpr Index kLine = kCacheLine / 4;

  static APART float* reserve(Index count) {
    thread_local Scratch own;
    if (count > own.count_) {
      float* more = (float*)aligned_alloc(kCacheLine, 4 * count);
      if (!more) throw std::bad_alloc();
      free(own.data_);
      own.data_ = more, own.count_ = count;
    }
    return own.data_;
  }

  float* data_ = nullptr;
  Index count_ = 0;
};

class Jobs;

// The jobs of one call. Each thread has a stretch of them, so that it reads memory in order. When
// that is done, it takes jobs from the ends of the others'.
class Team {
 public:
  using Work = void (*)(const void* body, Jobs& jobs);

  // The caller works too, and never waits for a thread that has not started.
  static void run(const Pool& pool, Index threads, Index count, Work work, const void* body);

 private:
  friend class Jobs;
  static constexpr Index kMostThreads = 128;

  struct alignas(kCacheLine) Stretch {
    // The first job that is left in the low half, and the end in the high one.
    uint64_t ends;
  };

  Index take(Index seat) {
    for (Index i = 0; i < threads_; i++) {
      uint64_t* ends = &stretches_[(seat + i) % threads_].ends;
      uint64_t seen = __atomic_load_n(ends, __ATOMIC_RELAXED);
      while (uint32_t(seen) < seen >> 32) {
        uint64_t rest = i ? seen - (uint64_t{1} << 32) : seen + 1;
        if (__atomic_compare_exchange_n(ends, &seen, rest, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
          return i ? rest >> 32 : uint32_t(seen);
      }
    }
    return -1;
  }

  void join(Index seat);

  // A thread may start after the call has returned, so the last to leave frees the team.
  void leave() {
    if (__atomic_sub_fetch(&members_, 1, __ATOMIC_ACQ_REL) == 0) delete this;
  }

  Work work_;
  const void* body_;
  Index threads_, members_, seats_ = 0, finished_ = 0;
  bool has_failed_ = false;
  Stretch stretches_[kMostThreads];
};

// One thread's part: `for (; jobs.current >= 0; jobs.next())`.
class Jobs {
 public:
  Jobs(Team& team, Index seat) : team_(team), seat_(seat) { next(); }
  void next() { current = team_.take(seat_), taken += current >= 0; }

  Index current = -1, taken = 0;

 private:
  Team& team_;
  Index seat_;
};

inline void Team::join(Index seat) {
  Jobs jobs(*this, seat);
  if (jobs.current < 0) return;  // and `body_` may be gone
  try {
    work_(body_, jobs);
  } catch (const std::bad_alloc&) {
    __atomic_store_n(&has_failed_, true, __ATOMIC_RELAXED);
    while (jobs.current >= 0) jobs.next();
  }
  __atomic_add_fetch(&finished_, jobs.taken, __ATOMIC_RELEASE);
}

APART void Team::run(const Pool& pool, Index threads, Index count, Work work, const void* body) {
  threads = most(1, least(least(threads, count), kMostThreads));
  Team* team = new Team;
  team->work_ = work, team->body_ = body, team->threads_ = team->members_ = threads;
  for (Index i = 0; i < threads; i++)
    team->stretches_[i].ends = uint64_t(count * (i + 1) / threads) << 32 | count * i / threads;
  auto help = [](void* data) {
    Team* team = (Team*)data;
    team->join(__atomic_add_fetch(&team->seats_, 1, __ATOMIC_RELAXED));
    team->leave();
  };
  for (Index i = 1; i < threads; i++) pool.schedule(pool.context, help, team);
  team->join(0);
  // What is left is under way, and short. On a busy machine, its thread may need this core.
  while (__atomic_load_n(&team->finished_, __ATOMIC_ACQUIRE) < count) sched_yield();
  bool has_failed = team->has_failed_;
  team->leave();
  if (has_failed) throw std::bad_alloc();
}

// Calls `body(jobs)` on each thread. No result may depend on which thread takes which job.
template <class Body>
void parallel(const Pool& pool, Index threads, Index count, const Body& body) {
  auto work = [](const void* body, Jobs& jobs) { (*(const Body*)body)(jobs); };
  Team::run(pool, threads, count, work, &body);
}
