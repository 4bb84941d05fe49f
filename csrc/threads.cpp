#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "kernels.h"

void owinca::run_tasks(int threads, Index count, Index scratch_floats, void (*task)(const void*, Index, float*),
                       const void* context) {
  struct alignas(64) Line {
    float values[16];
  };
  const int workers = static_cast<int>(std::min<Index>(threads, count));
  if (workers == 0) return;
  const Index lines = scratch_floats / 16 + 1;
  std::vector<Line> scratch(workers * lines);
  // Runs of neighbouring tasks keep each thread's memory access in order.
  const Index run = std::max<Index>(count / (workers * 8), 1);
  std::atomic<Index> next{0}, started{0};
  auto work = [&] {
    float* own = scratch[started++ * lines].values;
    for (Index first; (first = next.fetch_add(run)) < count;)
      for (Index index = first; index < std::min(first + run, count); ++index) task(context, index, own);
  };
  if (workers == 1) return work();  // a forked worker must stay out of OpenMP
#ifdef _OPENMP
#pragma omp parallel num_threads(workers)
  work();
#else
  std::vector<std::future<void>> others;
  for (int i = 1; i < workers; ++i) others.push_back(std::async(std::launch::async, work));
  work();
#endif
}
