#include "src/tune/gpu_bench.h"

#include <map>
#include <numeric>

#include "src/cuda/steps.h"
#include "src/support/log.h"
#include "src/tune/gpu_queue.h"
#include "src/tune/workload.h"

namespace moiety::tune {
namespace {

// Empties L2 by reading twice its size. Writing would leave dirty lines, for the timed launch to write back.
// The reader is the combine kernel, which writes one row for every kMaxTopK that it reads. It is the
// scalar variant, since the other's loads are marked to be evicted first and would only evict each other.
class CacheFlush {
 public:
  CacheFlush(const cuda::Device& device, const GpuQueue& queue) {
    const DeviceProfile& profile = device.profile();
    const auto tokens = static_cast<i32>(2 * i64{profile.l2_bytes} / (kMaxTopK * kRowBytes) + 1);
    combine_ = cuda::make_combine(device, {{kType, kType, kType, /*vectorized=*/false}, tokens, kColumns});
    std::vector<i32> rows(static_cast<size_t>(tokens) * kMaxTopK);
    std::iota(rows.begin(), rows.end(), 0);
    const auto row_numbers = std::as_bytes(std::span(rows));
    const size_t read_bytes = rows.size() * kRowBytes;
    passes_ += static_cast<int>(kBusySeconds * profile.memory_bytes_per_second / read_bytes);

    ops::WorkspaceLayout layout;
    const auto y = layout.reserve<std::byte>(read_bytes);
    const auto out = layout.reserve<std::byte>(tokens * kRowBytes);
    const auto indices = layout.reserve<std::byte>(row_numbers.size());
    memory_.reserve(layout.bytes());
    std::byte* const base = memory_.data();
    queue.set(y.in(base), read_bytes, 0);
    queue.fill(indices.in(base), row_numbers.size(), row_numbers);
    params_ = {.y = {y.in(base), kColumns, 1},
               .weights = {y.in(base), 0, 0},
               .out = {out.in(base), kColumns, 1},
               .rows = {indices.in(base), kMaxTopK, 1, DType::int32},
               .tokens = tokens,
               .top_k = kMaxTopK,
               .columns = kColumns,
               .y_rows = tokens * kMaxTopK};
    combine_->load();
  }

  void run(Stream stream) const {
    for (int pass = 0; pass < passes_; ++pass) combine_->run(params_, stream);
  }

 private:
  static constexpr DType kType = DType::fp32;
  static constexpr i32 kColumns = 1024;
  static constexpr size_t kRowBytes = kColumns * bytes_of(kType);
  // The GPU stays busy until the host has queued the timed launch, so none of the host's time is counted.
  static constexpr double kBusySeconds = 150e-6;

  std::unique_ptr<Step<CombineParams>> combine_;
  GpuMemory memory_;
  CombineParams params_{};
  int passes_ = 1;
};

class GpuBench final : public Bench {
 public:
  explicit GpuBench(const cuda::Device& device) : device_(device) {}

  ~GpuBench() override {
    try {
      const Access access(device_);
      gear_ = nullptr;
    } catch (const Failure& failure) {
      debug("the tuner's memory went with its context: ", failure.what());
    }
  }

  void set_up(const GemmProblem& problem) override {
    const Access access(device_);
    if (gear_ == nullptr) gear_ = std::make_unique<Gear>(device_);
    steps_.clear();
    problem_ = problem;
    workload_ = std::make_unique<Workload>(problem);
    gear_->operands.reserve(workload_->bytes());
    for (const auto& [span, pattern] : workload_->inputs()) gear_->queue.fill(at(span), span.bytes, pattern);
  }

  void start_compiling(const std::string& tactic) override {
    steps_[tactic] = cuda::make_gemm(device_, problem_, tactic);
  }

  std::vector<float> sample_output(const std::string& tactic) override {
    const Access access(device_);
    const GpuQueue& queue = gear_->queue;
    GemmStep& step = *steps_.at(tactic);
    step.load();
    queue.set(at(workload_->output()), workload_->output().bytes, workload_->poison());
    timed_launch(step, 0);
    return workload_->sample(
        [&](std::span<std::byte> to, size_t offset) { queue.read(to, gear_->operands.data() + offset); });
  }

  double seconds(const std::string& tactic, int draw) override {
    const Access access(device_);
    gear_->flush.run(gear_->queue.stream());
    return timed_launch(*steps_.at(tactic), draw);
  }

 private:
  // Planning may happen inside the caller's capture, which allocating or waiting would otherwise end.
  struct Access {
    explicit Access(const cuda::Device& device) : scope(device) {}

    cuda::Device::Scope scope;
    cuda::RelaxedCapture relaxed;
  };

  struct Gear {
    explicit Gear(const cuda::Device& device) : flush(device, queue) { tile_counter.reserve(sizeof(u32)); }

    GpuQueue queue;
    CacheFlush flush;
    GpuMemory operands, tile_counter;
  };

  std::byte* at(const Workload::Span& span) const { return gear_->operands.data() + span.offset; }

  double timed_launch(const GemmStep& step, int draw) const {
    const GpuQueue& queue = gear_->queue;
    GemmParams params = workload_->params(gear_->operands.data(), draw);
    if (step.wants_tile_counter()) params.tile_counter = reinterpret_cast<u32*>(gear_->tile_counter.data());
    // For every tactic alike: coming between them, it also keeps the GEMM from overlapping the flush.
    queue.set(gear_->tile_counter.data(), sizeof(u32), 0);
    queue.start_timing();
    step.run(params, queue.stream());
    return queue.stop_timing();
  }

  const cuda::Device& device_;
  std::unique_ptr<Gear> gear_;  // made and destroyed with access to the device
  GemmProblem problem_{};
  std::unique_ptr<Workload> workload_;
  std::map<std::string, std::unique_ptr<GemmStep>> steps_;
};

}  // namespace

std::unique_ptr<Bench> make_gpu_bench(const cuda::Device& device) {
  return std::make_unique<GpuBench>(device);
}

}  // namespace moiety::tune
