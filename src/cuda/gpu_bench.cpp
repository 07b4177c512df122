#include "src/cuda/gpu_bench.h"

#include <map>
#include <numeric>

#include "src/cuda/gpu_queue.h"
#include "src/cuda/steps.h"
#include "src/support/log.h"
#include "src/tune/gemm_workload.h"
#include "src/tune/wgrad_workload.h"

namespace moiety::cuda {
namespace {

// Empties L2 by reading twice its size. Writing would leave dirty lines, for the timed launch to write back.
// The reader is the combine kernel, which writes one row for every kMaxTopK that it reads. It is the
// scalar variant, since the other's loads are marked to be evicted first and would only evict each other.
class CacheFlush {
 public:
  CacheFlush(const Device& device, const GpuQueue& queue) {
    const DeviceProfile& profile = device.profile();
    const auto tokens = static_cast<i32>(2 * i64{profile.l2_bytes} / (kMaxTopK * kRowBytes) + 1);
    combine_ = make_combine(device, {{kType, kType, kType, /*vectorized=*/false}, tokens, kColumns});
    std::vector<i32> rows(static_cast<size_t>(tokens) * kMaxTopK);
    std::iota(rows.begin(), rows.end(), 0);
    const auto row_numbers = std::as_bytes(std::span(rows));
    const size_t read_bytes = rows.size() * kRowBytes;
    passes_ += static_cast<int>(kBusySeconds * profile.memory_bytes_per_second / read_bytes);

    y_.reserve(read_bytes);
    out_.reserve(tokens * kRowBytes);
    rows_.reserve(row_numbers.size());
    queue.set(y_.data(), read_bytes, 0);
    queue.fill(rows_.data(), row_numbers.size(), row_numbers);
    params_ = {.y = {y_.data(), kColumns, 1},
               .weights = {y_.data(), 0, 0},
               .out = {out_.data(), kColumns, 1},
               .rows = {rows_.data(), kMaxTopK, 1, DType::int32},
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
  GpuMemory y_, out_, rows_;
  CombineParams params_{};
  int passes_ = 1;
};

// One problem's operands, and a step for each of its tactics.
class Contenders {
 public:
  virtual ~Contenders() = default;

  virtual const tune::Operands& operands() const = 0;
  virtual void add(const Device& device, const std::string& tactic) = 0;
  // Loads the tactic's kernels, and returns how much scratch memory it needs.
  virtual size_t load(const std::string& tactic) = 0;
  // The first word of `scratch` is 0.
  virtual void run(const std::string& tactic, int draw, std::byte* base, std::byte* scratch,
                   Stream stream) const = 0;
};

class Gemms final : public Contenders {
 public:
  explicit Gemms(const GemmProblem& problem) : problem_(problem), workload_(problem) {}

  const tune::Operands& operands() const override { return workload_; }
  void add(const Device& device, const std::string& tactic) override {
    steps_[tactic] = make_gemm(device, problem_, tactic, Chooser::caller);
  }
  size_t load(const std::string& tactic) override {
    steps_.at(tactic)->load();
    return sizeof(u32);
  }
  void run(const std::string& tactic, int draw, std::byte* base, std::byte* scratch,
           Stream stream) const override {
    const GemmStep& step = *steps_.at(tactic);
    GemmParams params = workload_.params(base, draw);
    if (step.wants_tile_counter()) params.tile_counter = reinterpret_cast<u32*>(scratch);
    step.run(params, stream);
  }

 private:
  GemmProblem problem_;
  tune::GemmWorkload workload_;
  std::map<std::string, std::unique_ptr<GemmStep>> steps_;
};

class Wgrads final : public Contenders {
 public:
  explicit Wgrads(const WgradProblem& problem) : problem_(problem), workload_(problem) {}

  const tune::Operands& operands() const override { return workload_; }
  void add(const Device& device, const std::string& tactic) override {
    steps_[tactic] = make_wgrad(device, problem_, tactic, Chooser::caller);
  }
  size_t load(const std::string& tactic) override {
    steps_.at(tactic)->load();
    return steps_.at(tactic)->scratch_bytes();
  }
  void run(const std::string& tactic, int draw, std::byte* base, std::byte* scratch,
           Stream stream) const override {
    WgradParams params = workload_.params(base, draw);
    params.scratch = scratch;
    steps_.at(tactic)->run(params, stream);
  }

 private:
  WgradProblem problem_;
  tune::WgradWorkload workload_;
  std::map<std::string, std::unique_ptr<WgradStep>> steps_;
};

std::unique_ptr<Contenders> contenders_for(const GemmProblem& problem) {
  return std::make_unique<Gemms>(problem);
}
std::unique_ptr<Contenders> contenders_for(const WgradProblem& problem) {
  return std::make_unique<Wgrads>(problem);
}

class GpuBench final : public tune::Bench {
 public:
  explicit GpuBench(const Device& device) : device_(device) {}

  ~GpuBench() override {
    try {
      const Access access(device_);
      gear_ = nullptr;
    } catch (const Failure& failure) {
      debug("the tuner's memory went with its context: ", failure.what());
    }
  }

  void set_up(const tune::Problem& problem) override {
    const Access access(device_);
    if (gear_ == nullptr) gear_ = std::make_unique<Gear>(device_);
    contenders_ = std::visit([](const auto& p) { return contenders_for(p); }, problem);
    const tune::Operands& operands = contenders_->operands();
    gear_->operands.reserve(operands.bytes());
    for (const auto& [span, pattern] : operands.inputs()) gear_->queue.fill(at(span), span.bytes, pattern);
  }

  void start_compiling(const std::string& tactic) override { contenders_->add(device_, tactic); }

  std::vector<float> sample_output(const std::string& tactic) override {
    const Access access(device_);
    const GpuQueue& queue = gear_->queue;
    const tune::Operands& operands = contenders_->operands();
    gear_->scratch.reserve(contenders_->load(tactic));
    queue.set(at(operands.output()), operands.output().bytes, operands.poison());
    timed_launch(tactic, 0);
    return operands.sample(
        [&](std::span<std::byte> to, size_t offset) { queue.read(to, gear_->operands.data() + offset); });
  }

  double seconds(const std::string& tactic, int draw) override {
    const Access access(device_);
    gear_->flush.run(gear_->queue.stream());
    return timed_launch(tactic, draw);
  }

 private:
  // Planning may happen inside the caller's capture, which allocating or waiting would otherwise end.
  struct Access {
    explicit Access(const Device& device) : scope(device) {}

    Device::Scope scope;
    RelaxedCapture relaxed;
  };

  struct Gear {
    explicit Gear(const Device& device) : flush(device, queue) {}

    GpuQueue queue;
    CacheFlush flush;
    GpuMemory operands, scratch;
  };

  std::byte* at(const tune::Operands::Span& span) const { return gear_->operands.data() + span.offset; }

  double timed_launch(const std::string& tactic, int draw) const {
    const GpuQueue& queue = gear_->queue;
    // For every tactic alike: coming between them, it also keeps the launch from overlapping the flush.
    queue.set(gear_->scratch.data(), sizeof(u32), 0);
    queue.start_timing();
    contenders_->run(tactic, draw, gear_->operands.data(), gear_->scratch.data(), queue.stream());
    return queue.stop_timing();
  }

  const Device& device_;
  std::unique_ptr<Gear> gear_;  // made and destroyed with access to the device
  std::unique_ptr<Contenders> contenders_;
};

}  // namespace

std::unique_ptr<tune::Bench> make_gpu_bench(const Device& device) {
  return std::make_unique<GpuBench>(device);
}

}  // namespace moiety::cuda
