#include <algorithm>

#include "kernels/common/steps/moe_launch.h"
#include "moiety/tools.h"
#include "src/cuda/embedded.h"
#include "src/cuda/kernel_store.h"
#include "src/plan/planner.h"
#include "src/plan/profiles.h"
#include "tests/cpp/cuda/with_nvrtc.h"
#include "tests/cpp/support/mentions.h"

namespace moiety::cuda {
namespace {

using test::failure_of;
using test::stderr_of;

class BundleFiles : public test::Sandbox {
 protected:
  // What two searches for `kernel` print, once it is checked that they miss.
  std::string warnings_of_misses(int driver_major) {
    Bundles bundles(path);
    return stderr_of([&] {
      for (int time = 0; time < 2; ++time) EXPECT_EQ(bundles.find(kernel, driver_major), std::nullopt);
    });
  }

  const std::string path = folder / "model.bundle";
  const std::string kernel = kernel_key(sort_source(), {89});
  const BundleEntry entry{embedded_digest(), kernel, "13.0", {"12\n\0image", 9}};
};

TEST_F(BundleFiles, ServeTheirKernelsWithNoNvrtc) {
  hide_nvrtc();
  write_bundle(path, {entry});
  Bundles bundles(path);
  KernelStore store(13, folder / "cache", bundles);
  EXPECT_EQ(store.request(sort_source(), {89}).get(), entry.image);
  EXPECT_MENTIONS(failure_of([&] { store.request(sort_source(), {86}).get(); }, MOIETY_UNAVAILABLE), "NVRTC");
}

// The fixture must never change: it stands for the files that users have.
TEST_F(BundleFiles, OfFormat1StayReadable) {
  const std::vector<BundleEntry> expected = {
      {"an earlier digest", "sm_89\nkernels/moe/sort.cu\n", "12.4", "first image"},
      {"an earlier digest", "sm_75\nkernels/moe/upload.cu\nconstexpr int kWords{4};\n", "13.0",
       "second\nimage"}};
  EXPECT_EQ(read_bundle(MOIETY_TEST_FOLDER "/cuda/format1.bundle"), expected);
}

TEST_F(BundleFiles, AreRefusedIfTruncatedOrAlteredAnywhere) {
  write_bundle(path, {entry});
  const std::string whole = contents(path);
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string altered = whole;
    altered[at] ^= 1;
    for (const std::string& damaged : {whole.substr(0, at), altered}) {
      overwrite(path, damaged);
      ASSERT_EQ(moiety_add_bundle(path.c_str()), MOIETY_BAD_VALUE) << at;
      EXPECT_MENTIONS(moiety_last_error(), path);
    }
  }
}

TEST_F(BundleFiles, CanBeWrittenOnlyByTheirOwnerWhateverTheUmask) {
  umask(0);
  overwrite(path, "");
  for (const std::string& bundle : {path, path + ".new"}) {
    write_bundle(bundle, {entry});
    EXPECT_EQ(std::filesystem::status(bundle).permissions(), std::filesystem::perms{0644});
  }
}

TEST_F(BundleFiles, AreNotExtendedIfOthersCouldWriteThemNorUsedIfAnyoneCould) {
  write_bundle(path, {entry});
  EXPECT_EQ(entries_so_far(path), std::vector{entry});
  std::filesystem::permissions(path, std::filesystem::perms{0664});
  EXPECT_EQ(read_bundle(path), std::vector{entry});
  EXPECT_MENTIONS(failure_of([&] { entries_so_far(path); }), "other users could have written");
  std::filesystem::permissions(path, std::filesystem::perms{0666});
  EXPECT_MENTIONS(failure_of([&] { read_bundle(path); }), "chmod o-w");
}

TEST_F(BundleFiles, FollowATilde) {
  set("HOME", folder);
  write_bundle("~/model.bundle", {entry});
  EXPECT_EQ(read_bundle(path), std::vector{entry});
  EXPECT_EQ(entries_so_far("~/model.bundle"), std::vector{entry});
  EXPECT_EQ(Bundles(":~/model.bundle").find(kernel, 13), entry.image);
}

TEST_F(BundleFiles, SayWhatIsWrongWithThem) {
  const auto refusal = [&](const std::string& bytes) {
    overwrite(path, bytes);
    return failure_of([&] { read_bundle(path); });
  };
  const auto sealed = [](const std::string& bytes) { return bytes + checksum(bytes) + '\n'; };
  EXPECT_MENTIONS(failure_of([&] { read_bundle(path); }), "cannot be read");
  EXPECT_MENTIONS(refusal("{\"experts\": 8}"), "is not a bundle");
  EXPECT_MENTIONS(refusal(sealed("moiety bundle, format 2\n")), "does not know");
  EXPECT_MENTIONS(refusal(sealed("moiety bundle, format 1\n18446744073709551615\nx\n")), "damaged");
  EXPECT_MENTIONS(refusal(sealed("moiety bundle, format 1\n1\nx\n")), "damaged");
}

TEST_F(BundleFiles, AreWrittenThroughALink) {
  write_bundle(path, {});
  std::filesystem::create_symlink(path, folder / "link");
  write_bundle(folder / "link", {entry});
  EXPECT_TRUE(std::filesystem::is_symlink(folder / "link"));
  EXPECT_EQ(read_bundle(path), std::vector{entry});
}

TEST_F(BundleFiles, InAListCostAWarningEachIfTheyCannotBeUsed) {
  write_bundle(path, {entry});
  std::optional<std::string> image;
  const std::string warnings = stderr_of([&] {
    Bundles bundles(concat(path, ".missing::", path));
    image = bundles.find(kernel, 13);
    EXPECT_MENTIONS(bundles.to_json(), R"("kernels": 1, "stale": 0, "error": null)");
  });
  EXPECT_EQ(image, entry.image);
  EXPECT_MENTIONS(warnings, "MOIETY_BUNDLE");
  EXPECT_EQ(std::ranges::count(warnings, '\n'), 1);
}

TEST_F(BundleFiles, FromOtherSourcesAreAMissWithOneWarning) {
  write_bundle(path, {{"another digest", kernel, "13.0", "old"}});
  const std::string warnings = warnings_of_misses(13);
  EXPECT_MENTIONS(warnings, "run `moiety warm` again");
  EXPECT_EQ(std::ranges::count(warnings, '\n'), 1);
}

TEST_F(BundleFiles, FromANewerCudaThanTheDriversAreAMissWithOneWarning) {
  write_bundle(path, {entry});
  const std::string warnings = warnings_of_misses(12);
  EXPECT_MENTIONS(warnings, "NVRTC 13.0, but the driver is for CUDA 12");
  EXPECT_EQ(std::ranges::count(warnings, '\n'), 1);
}

class Warms : public WithNvrtc {
 protected:
  moiety_status warm(moiety_progress progress = {}) const {
    return moiety_warm(&model, "T4", 4096, path.c_str(), progress);
  }

  // In bfloat16 a T4 has the fewest tactics, and the quickest to compile.
  const moiety_model model{
      .size = sizeof model, .experts = 8, .top_k = 2, .hidden = 256, .intermediate = 128};
  const std::string path = folder / "model.bundle";
};

TEST_F(Warms, ExtendABundleThatThenServesTheLayerWithNoNvrtc) {
  const BundleEntry other{embedded_digest(), kernel_key(sort_source(), {89}), "13.0", "for another card"};
  write_bundle(path, {other, {"another digest", "a stale kernel", "13.0", ""}});
  std::vector<std::pair<int64_t, int64_t>> reports;
  const auto note = [](void* context, int64_t done, int64_t total) {
    static_cast<decltype(reports)*>(context)->emplace_back(done, total);
    return 0;
  };
  ASSERT_EQ(warm({note, &reports}), MOIETY_OK) << moiety_last_error();

  const std::vector<BundleEntry> entries = read_bundle(path);
  const int64_t compiled = std::ssize(entries) - 1;
  EXPECT_EQ(std::ranges::count(entries, other), 1);
  ASSERT_EQ(std::ssize(reports), compiled + 1);
  for (int64_t done = 0; done <= compiled; ++done) EXPECT_EQ(reports[done], std::pair(done, compiled));

  hide_nvrtc();
  std::vector<KernelSource> sources = {route_source(8), sort_source(), upload_source(kMostUploadWords)};
  for (const DType routing : {DType::bf16, DType::fp16, DType::fp32})
    sources.push_back(combine_source({DType::bf16, routing, DType::bf16, true}));
  sources.push_back(combine_source({DType::bf16, DType::fp32, DType::bf16, true, DType::bf16}));
  sources.push_back(sort_source({.router_experts = 8, .gate = {DType::bf16, DType::bf16, true}}));
  const GemmSpec logits{.input = DType::bf16, .output = DType::fp32};
  const GemmSpec down{.input = DType::bf16, .output = DType::bf16};
  const GemmSpec up{
      .input = DType::bf16, .output = DType::bf16, .activation = Activation::swiglu, .gather = true};
  for (const GemmSpec& spec : {logits, up, down}) {
    for (const GemmTactic& tactic : list_tactics(GemmProblem{spec, 77, 8, 256, 256}, named_profile("T4"))) {
      if (!tactic.refused()) sources.push_back(tactic.kernel->source());
    }
  }
  Bundles bundles(path);
  KernelStore store(kNewestKnownMajor, {}, bundles);
  for (const KernelSource& source : sources)
    EXPECT_TRUE(store.request(source, {75}).get().starts_with("\177ELF"));
}

TEST_F(Warms, ServeAdaptersAndTheLayerWithoutThem) {
  moiety_model adapted = model;
  adapted.lora_rank = 8, adapted.lora_stacked = 1;
  ASSERT_EQ(moiety_warm(&adapted, "T4", 16, path.c_str(), {}), MOIETY_OK) << moiety_last_error();

  hide_nvrtc();
  const GemmSpec plain{.input = DType::bf16, .output = DType::bf16};
  GemmSpec down = plain;
  down.lora = {.shrunk = DType::bf16, .factors = {DType::bf16}, .by_row = true};
  std::vector sources = {lora_source({LoraProduct::shrink, {.input = DType::bf16, .lora = down.lora}})};
  for (const GemmSpec& spec : {plain, down})
    sources.push_back(
        choose_tactic(GemmProblem{spec, 32, 8, 256, 128}, named_profile("T4"), {}).tactic.kernel->source());
  Bundles bundles(path);
  KernelStore store(kNewestKnownMajor, {}, bundles);
  for (const KernelSource& source : sources)
    EXPECT_TRUE(store.request(source, {75}).get().starts_with("\177ELF"));
}

TEST_F(Warms, LeaveAFileOfAnotherKindAlone) {
  overwrite(path, "notes");
  EXPECT_EQ(warm(), MOIETY_BAD_VALUE);
  EXPECT_EQ(contents(path), "notes");
}

TEST_F(Warms, WriteNothingIfCancelled) {
  EXPECT_EQ(warm({[](void*, int64_t, int64_t) { return 1; }, nullptr}), MOIETY_FAILED);
  EXPECT_MENTIONS(moiety_last_error(), "cancelled");
  EXPECT_FALSE(std::filesystem::exists(path));
}

}  // namespace
}  // namespace moiety::cuda
