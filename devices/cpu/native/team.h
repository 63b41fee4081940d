// Threads and scratch memory.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <thread>

#include "arguments.h"

namespace vlm {

// `fork` is GOMP_parallel of the OpenMP runtime that torch loaded. Borrowing it puts the kernels on torch's own
// threads, with no link against torch or OpenMP.
struct Threads {
  void (*fork)(void (*body)(void*), void* data, unsigned count, unsigned flags);
  int count;
};

// One thread's view of a kernel call. Every thread walks the same list of phases.
class Worker {
 public:
  struct Progress {
    alignas(128) std::atomic<i64> claimed{0};
    alignas(128) std::atomic<i64> done{0};
    alignas(128) std::atomic<int> joined{0};
  };

  Worker(Progress& progress, int team_size) : id(progress.joined++), team_size(team_size), progress_(progress) {}

  // Runs task(0..count) across the team. It waits for the items, not the threads, so a late thread delays nobody.
  template <class Task>
  void share(i64 count, Task task) {
    const i64 first = end_;
    end_ += count;
    i64 finished = 0;
    for (i64 item = progress_.claimed.load(std::memory_order_relaxed); item < end_;) {
      if (!progress_.claimed.compare_exchange_weak(item, item + 1, std::memory_order_relaxed)) continue;
      task(item - first);
      ++finished;
      ++item;
    }
    if (finished) progress_.done.fetch_add(finished, std::memory_order_release);
    for (int spins = 0; progress_.done.load(std::memory_order_acquire) < end_;) {
      if (spins < kSpinsBeforeYield) {
        ++spins;
        pause();
      } else {
        std::this_thread::yield();
      }
    }
  }

  // The same, for many small items of one size.
  template <class Task>
  void share_range(i64 count, Task task) {
    const i64 runs = std::min<i64>(count, 2 * team_size);
    share(runs, [&](i64 run) {
      for (i64 item = run * count / runs; item < (run + 1) * count / runs; ++item) task(item);
    });
  }

  const int id, team_size;

 private:
  static constexpr int kSpinsBeforeYield = 2000;

  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  Progress& progress_;
  i64 end_ = 0;
};

template <class Body>
void run_team(const Threads& threads, Body body) {
  struct Call {
    Worker::Progress progress;
    Body& body;
    int size;
  } call{{}, body, threads.fork ? threads.count : 1};
  auto enter = [](void* data) {
    auto& call = *static_cast<Call*>(data);
    Worker worker(call.progress, call.size);
    call.body(worker);
  };
  if (call.size > 1) {
    threads.fork(enter, &call, call.size, 0);
  } else {
    enter(&call);
  }
}

// One core's L2 cache, where the system tells it. Some report what several cores share.
inline i64 level2_bytes() {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  static const i64 reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return std::clamp<i64>(reported, 256 << 10, 2 << 20);
#endif
  return 512 << 10;
}

constexpr i64 ceil_div(i64 value, i64 step) { return (value + step - 1) / step; }
constexpr i64 round_up(i64 value, i64 step) { return ceil_div(value, step) * step; }

// Memory that outlives a call, so that a steady stream of steps allocates nothing. Reserve before the team starts:
// an exception cannot leave an OpenMP thread.
template <class T>
class Scratch {
 public:
  T* reserve(i64 count) {
    if (count > capacity_) {
      data_.reset();
      capacity_ = 0;
      data_.reset(static_cast<T*>(std::aligned_alloc(64, round_up(count * sizeof(T), 64))));
      if (!data_) throw std::bad_alloc();
      capacity_ = count;
    }
    return data_.get();
  }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
  i64 capacity_ = 0;
};

}  // namespace vlm
