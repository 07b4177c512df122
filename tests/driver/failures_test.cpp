// Whichever call to the driver runs out of memory, the caller is told, nothing is lost, and the next call
// works.
#include "src/plan/profiles.h"
#include "tests/cpp/support/mentions.h"
#include "tests/driver/calls.h"

namespace moiety::driver_test {
namespace {

class Failures : public OnMock {
 protected:
  // Fails each of the driver calls of `work` in turn, each time on a GPU that nothing has used yet.
  static void fail_each_call(const std::function<void(int gpu)>& work) {
    const int undisturbed = mock::add_gpu(named_profile("H100"));
    work(undisturbed);
    for (int count = 0; !HasFailure(); ++count) {
      const int gpu = mock::add_gpu(named_profile("H100"));
      mock::take_calls();
      mock::run_out_of_memory_after(count);
      try {
        work(gpu);
        mock::run_out_of_memory_after(-1);
        EXPECT_EQ(mock::take_calls().size(), count) << "a failure went unreported";
        EXPECT_GT(count, 0);
        return;
      } catch (const Error& error) {
        SCOPED_TRACE(mock::take_calls().at(count));
        EXPECT_EQ(error.status(), MOIETY_OUT_OF_MEMORY);
        EXPECT_MENTIONS(error.what(), "out of memory");
        EXPECT_EQ(mock::pushed_contexts(), 0);
        EXPECT_NO_THROW(work(gpu));
        EXPECT_EQ(mock::holdings(gpu).bytes, 0);
        EXPECT_EQ(mock::holdings(gpu).libraries, mock::holdings(undisturbed).libraries);
      }
    }
  }

  static void run_all(int gpu, const Model& model) {
    mock::Stream stream;
    Calls calls(gpu, model);
    for (const Call& call : calls.all(700)) call.plan(nullptr).run(stream);
  }
};

TEST_F(Failures, WhilePlanningAndRunning) {
  fail_each_call([](int gpu) { run_all(gpu, {.order = Order::separate, .biases = true}); });
}

TEST_F(Failures, WithQuantizedWeights) {
  for (const char* format : {"fp8_block", "int4"})
    fail_each_call([&](int gpu) { run_all(gpu, {.format = format}); });
}

TEST_F(Failures, WhileMovingWeights) {
  const std::vector<float> values(2 * 16 * 128, 1);
  const Tensor w(values.data(), kFloat32, {2, 16, 128});
  const QuantizedWeights on_host = QuantizedWeights::quantize({.w = w, .format = "nvfp4"});
  fail_each_call([&](int gpu) { on_host.to(("cuda:" + std::to_string(gpu)).c_str()).to("cpu"); });
}

}  // namespace
}  // namespace moiety::driver_test
