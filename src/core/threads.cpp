#include "core/threads.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace instride {
namespace {

constexpr long kMaxThreads = 256;
constexpr std::chrono::milliseconds kBetweenQuestions{100};

thread_local Interruption* interruption = nullptr;
/// A signal's handler runs inside the call that it interrupts, which holds the pool.
thread_local bool holds_pool = false;

long wanted_threads() {
  if (const char* text = std::getenv("INSTRIDE_NUM_THREADS")) {
    char* end = nullptr;
    const long count = std::strtol(text, &end, 10);
    if (count > 0 && *end == '\0') return count;
  }
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::thread::hardware_concurrency();
}

/// Never destroyed: its threads sleep until the process ends, so no order of exit can hang.
class Pool {
 public:
  using Work = void (*)(const void*, int);

  void run(int threads, Work work, const void* context) {
    std::unique_lock turn(turn_, std::defer_lock);
    while (!turn.try_lock_for(kBetweenQuestions)) stop_if_interrupted();
    const int helpers = start_helpers(threads - 1);
    {
      const std::lock_guard lock(mutex_);
      work_ = work;
      context_ = context;
      interruption_ = interruption;
      vacancies_ = helpers;
    }
    if (helpers == started_) {
      posted_.notify_all();
    } else {
      for (int i = 0; i < helpers; ++i) posted_.notify_one();
    }
    holds_pool = true;
    work_until_interrupted(0);
    std::unique_lock lock(mutex_);
    vacancies_ = 0;
    while (!finished_.wait_for(lock, kBetweenQuestions, [this] { return working_ == 0; })) {
      lock.unlock();
      if (interruption != nullptr) interruption->is_requested();
      lock.lock();
    }
    holds_pool = false;
  }

 private:
  /// `share_work` throws again, once every thread has stopped.
  void work_until_interrupted(int worker) const {
    try {
      work_(context_, worker);
    } catch (const Interrupted&) {
      return;
    }
  }

  /// Returns how many of `wanted` there are. If the system refuses a thread, fewer do the work.
  int start_helpers(int wanted) {
    try {
      for (; started_ < wanted; ++started_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      return started_;
    }
    return wanted;
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      posted_.wait(lock, [this] { return vacancies_ > 0; });
      const int worker = vacancies_--;
      ++working_;
      lock.unlock();
      interruption = interruption_;
      work_until_interrupted(worker);
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  std::timed_mutex turn_;  // Held for a whole run; guards started_.
  int started_ = 0;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable posted_, finished_;
  Work work_ = nullptr;
  const void* context_ = nullptr;
  Interruption* interruption_ = nullptr;
  int vacancies_ = 0;
  int working_ = 0;
};

std::atomic<Pool*> current_pool = nullptr;

Pool& pool() {
  // A forked child has none of the threads and may inherit a held mutex, so it abandons the pool.
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

int thread_count() {
  static const int count = static_cast<int>(std::clamp(wanted_threads(), 1L, kMaxThreads));
  return count;
}

void share_work(int threads, void (*work)(const void* context, int worker), const void* context) {
  if (threads <= 1 || holds_pool) {
    work(context, 0);
  } else {
    pool().run(threads, work, context);
    stop_if_interrupted();
  }
}

Interruption::Interruption(bool (*requested)())
    : requested_(requested), outer_(std::exchange(interruption, this)) {}

Interruption::~Interruption() { interruption = outer_; }

bool Interruption::is_requested() {
  if (stopping_ || std::this_thread::get_id() != owner_) return stopping_;
  const auto now = std::chrono::steady_clock::now();
  if (next_question_ && now < *next_question_) return false;
  if (next_question_) stopping_ = requested_();
  next_question_ = now + kBetweenQuestions;
  return stopping_;
}

void stop_if_interrupted() {
  if (interruption != nullptr && interruption->is_requested()) throw Interrupted{};
}

}  // namespace instride
