#include "cpu/threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tercet::kda::cpu {
namespace {

/// Decayed values pass through the denormals on their way to zero, where x86 arithmetic is a hundred times slower.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(saved_ | kFlush); }
  ~FlushDenormals() { write(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals(FlushDenormals&&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  FlushDenormals& operator=(FlushDenormals&&) = delete;

 private:
#ifdef __x86_64__
  static constexpr std::uint64_t kFlush = 0x8040;  // MXCSR's FTZ and DAZ
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlush = 1U << 24U;  // FPCR's FZ
  static std::uint64_t read() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr std::uint64_t kFlush = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t /*mode*/) {}
#endif

  std::uint64_t saved_;
};

struct Job {
  int workers;
  Index items;
  ItemFunction function;
  const void* context;
  std::atomic<int> next_worker = 0;
  std::atomic<Index> next_item = 0;
};

/// Any number of threads may join a job, and one is enough to finish it.
void join_job(void* opaque) {
  Job& job = *static_cast<Job*>(opaque);
  const int worker = job.next_worker++;
  if (worker >= job.workers) {
    return;
  }
  const FlushDenormals flush;
  for (Index item = job.next_item++; item < job.items; item = job.next_item++) {
    job.function(job.context, worker, item);
  }
}

/// Starts `count` more threads, each of which starts its share of the rest. If the system has none to spare, those
/// that exist do all the work.
struct Helpers {
  Job* job;
  int count;

  // NOLINTNEXTLINE(misc-no-recursion): the depth is log2(count)
  static void* run(void* opaque) {
    const auto [job, count] = *static_cast<const Helpers*>(opaque);
    if (count == 0) {
      join_job(job);
      return nullptr;
    }
    Helpers theirs{job, (count - 1) / 2};
    Helpers ours{job, count / 2};
    pthread_t thread{};
    const bool started = pthread_create(&thread, nullptr, run, &theirs) == 0;
    run(&ours);
    if (started) {
      pthread_join(thread, nullptr);
    }
    return nullptr;
  }
};

/// The entry point of a parallel region, which GCC's, LLVM's and Intel's OpenMP runtimes all export.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

std::atomic<bool>& forked() {
  static std::atomic<bool> flag = false;
  return flag;
}

void note_fork() noexcept { forked() = true; }

// Registered on loading, since the runtime's threads may predate our first call.
const bool kWatchesForks = pthread_atfork(nullptr, nullptr, note_fork) == 0;

/// The process's OpenMP runtime, if it has one. PyTorch's threads spin for milliseconds after each operator, and would
/// take the cores from any threads of ours. After a fork they are gone, and GCC's runtime would wait for them for ever.
OpenMpParallel host_openmp() {
  if (!kWatchesForks || forked()) {
    return nullptr;
  }
  static const auto parallel = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return parallel;
}

}  // namespace

void run_items(Team team, Index items, ItemFunction function, const void* context) {
  const auto workers = static_cast<int>(std::min<Index>(team.workers, items));
  Job job{.workers = workers, .items = items, .function = function, .context = context};
  if (workers <= 1) {
    join_job(&job);
  } else if (const OpenMpParallel parallel = host_openmp()) {
    // A team smaller than the host's last would make the runtime end threads, and start them again for its next.
    static const auto cores = static_cast<int>(std::thread::hardware_concurrency());
    parallel(join_job, &job, static_cast<unsigned>(std::max(workers, std::min(team.threads, cores))), 0);
  } else {
    Helpers helpers{&job, workers - 1};
    Helpers::run(&helpers);
  }
}

}  // namespace tercet::kda::cpu
