#include "src/cpu/threads.h"

#include <cfenv>

#ifdef _OPENMP
#include <dlfcn.h>
#include <pthread.h>

// Declared here because omp.h belongs to the compiler, and clang-tidy does not find GCC's.
extern "C" {
int omp_get_max_threads();
int omp_get_thread_num();
int omp_in_parallel();
}
#endif

namespace moiety::cpu {
namespace {

// A thread that flushes subnormals, as some frameworks ask of theirs, would make bits depend on scheduling.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

#ifdef _OPENMP
// A forked child inherits libgomp's pool without its threads, and would wait for them for ever. So the pool
// is dismissed before every fork, whichever library filled it. Where that fails, the child works alone.
thread_local bool pool_is_dismissed = false;
bool pool_is_dead = false;

// A framework may have loaded a libgomp from before OpenMP 5.0, which lacks this.
const auto pause_resources = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));

void before_fork() {
  constexpr int kSoftPause = 1;
  pool_is_dismissed = !pool_is_dead && pause_resources != nullptr && pause_resources(kSoftPause) == 0;
}

[[maybe_unused]] const int registered =
    pthread_atfork(before_fork, nullptr, [] { pool_is_dead = !pool_is_dismissed; });
#endif

int available_threads() {
#ifdef _OPENMP
  return pool_is_dead || omp_in_parallel() != 0 ? 1 : omp_get_max_threads();
#else
  return 1;
#endif
}

}  // namespace

int threads_for(double elements) {
  constexpr double kWorthWaking = 65536;
  return elements < kWorthWaking || is_checking_for_interrupt() ? 1 : available_threads();
}

void run_team([[maybe_unused]] int threads, void (*body)(const void*, Worker) noexcept, const void* context) {
  Interrupt interrupt;
  const auto run = [&](int thread) {
    const DefaultFloatEnvironment environment;
    body(context, {thread, interrupt});
  };
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    run(omp_get_thread_num());
    return interrupt.finish();
  }
#endif
  run(0);
  interrupt.finish();
}

}  // namespace moiety::cpu
