// Sharing work between threads. This is the only use of OpenMP; without it there is one thread.
#pragma once

#include <atomic>

#include "kernels/common/base.h"
#include "src/cpu/interrupt.h"

namespace moiety::cpu {

// One thread for a job that touches too few elements to repay waking the others, else all of them. Nothing in
// between, because libgomp ends the threads that a smaller team leaves out.
int threads_for(double elements);

// One thread of a team.
class Worker {
 public:
  Worker(int index, Interrupt& interrupt) : index_(index), interrupt_(interrupt) {}

  int index() const { return index_; }
  // To be asked before each piece of work. Once it is false, the results are not wanted.
  bool goes_on() const { return !interrupt_.stops(index_); }

 private:
  int index_;
  Interrupt& interrupt_;
};

void run_team(int threads, void (*body)(const void* context, Worker worker) noexcept, const void* context);

// Calls `body(worker)` on up to `threads` threads at once, in the default floating-point environment.
template <class Body>
void on_threads(int threads, const Body& body) {
  run_team(
      threads,
      [](const void* context, Worker worker) noexcept { (*static_cast<const Body*>(context))(worker); },
      &body);
}

// Calls `body(row)` for each row of a matrix. One with no columns has no work, however many rows it has, and
// may have no address.
template <class Body>
void for_each_row(i32 rows, i64 columns, const Body& body) {
  constexpr i64 kElementsPerTurn = 16384;
  if (columns == 0) return;
  const i64 rows_per_turn = ceil_div(kElementsPerTurn, columns);
  std::atomic<i64> next = 0;
  on_threads(rows > 1 ? threads_for(static_cast<double>(rows) * static_cast<double>(columns)) : 1,
             [&](Worker worker) {
               for (i64 first = next.fetch_add(rows_per_turn); first < rows && worker.goes_on();
                    first = next.fetch_add(rows_per_turn)) {
                 for (i64 row = first; row < lesser<i64>(first + rows_per_turn, rows); ++row)
                   body(static_cast<i32>(row));
               }
             });
}

}  // namespace moiety::cpu
