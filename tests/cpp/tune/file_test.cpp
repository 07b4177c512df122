// Keys, and the file that holds them.
#include "src/tune/file.h"

#include <set>
#include <thread>

#include "src/support/error.h"
#include "src/tune/key.h"
#include "tests/cpp/tune/fixture.h"

namespace moiety::tune {
namespace {

namespace fs = std::filesystem;

// Users have files like this one, so it must never change.
const char* const kFormat1 = MOIETY_TUNING_FIXTURE;

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
  return text;
}

TEST(TuningKeys, RoundRowsUpToPowersOfTwoAndOneStepBetween) {
  std::set<i32> buckets;
  for (i32 rows = 1; rows <= 100; ++rows) {
    buckets.insert(bucket_of(rows));
    EXPECT_GE(bucket_of(rows), rows);
    EXPECT_LT(bucket_of(rows), 1.5 * rows);
  }
  EXPECT_EQ(buckets, (std::set{1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128}));
  EXPECT_EQ(bucket_of(kMaxExtent), kMaxExtent);
}

TEST(TuningKeys, ChangeWithEveryFieldOfTheProblemAndTheCard) {
  GemmProblem problem = up_gemm();
  DeviceProfile device = card();
  std::string sources = "0";
  std::set keys{key_of(problem, device, sources)};
  const auto change = [&](auto& field, auto value) {
    const auto before = std::exchange(field, value);
    const std::string key = key_of(problem, device, sources);
    EXPECT_TRUE(keys.insert(key).second) << key;
    field = before;
  };
  auto& [input, output, alpha, bias, row_bias, row_scale, activation, layout, gather, accumulate, x, w, out,
         x_scale, expert_activation, codes, form, x_scales, fast_accumulation, requantizes, preactivation,
         gradient, up_from_counts, joins_shared, lora, transposed, x_zipped] =
      problem.spec;  // only the plain part is tuned
  for (DType* type :
       {&input, &output, &alpha, &bias, &row_bias, &row_scale, &x_scale, &expert_activation, &codes})
    change(*type, DType::fp16);
  change(activation, Activation::geglu);
  change(layout, GateLayout::interleaved);
  for (bool* flag : {&gather, &accumulate, &up_from_counts}) change(*flag, !*flag);
  for (Storage* storage : {&x, &w, &out}) {
    change(*storage, Storage::column_major);
    change(*storage, Storage::strided);
  }
  for (int* number : {&problem.rows, &problem.groups, &problem.n, &problem.k, &problem.max_sms,
                      &device.architecture, &device.sms}) {
    change(*number, *number + 1);
  }
  change(device.name, "Some H200");
  change(sources, "1");
}

TEST(TuningKeys, CountOnlyTheRowsThatAreExpected) {
  GemmProblem roomy = up_gemm();
  roomy.expected_rows = roomy.rows;
  roomy.rows *= 100;
  EXPECT_EQ(key_of(roomy, card(), "0"), key_of(up_gemm(), card(), "0"));
}

TEST(TuningKeys, ChangeWithEveryFieldOfAWgrad) {
  WgradProblem problem = up_wgrad();
  std::set keys{key_of(problem, card(), "0")};
  const auto change = [&](auto& field, auto value) {
    const auto before = std::exchange(field, value);
    EXPECT_TRUE(keys.insert(key_of(problem, card(), "0")).second);
    field = before;
  };
  auto& [input, output, gathered, accumulate, dy, x, out, x_codes, in_bands] =
      problem.spec;  // block-scaled ones are not tuned
  for (DType* type : {&input, &output}) change(*type, DType::fp16);
  for (const Gathered other : {Gathered::neither, Gathered::dy}) change(gathered, other);
  change(accumulate, true);
  for (Storage* storage : {&dy, &x, &out}) change(*storage, Storage::strided);
  for (int* number : {&problem.rows, &problem.groups, &problem.n, &problem.k, &problem.max_sms})
    change(*number, *number + 1);
}

using TuningFiles = WithFolder;

TEST_F(TuningFiles, OfFormat1StayReadable) {
  const FileContents file = read_tuning_file(kFormat1);
  EXPECT_EQ(file.complaint, "");
  ASSERT_EQ(file.winners.size(), 2);
  EXPECT_EQ(file.winners.begin()->second, "wgmma_128x32");
  EXPECT_TRUE(file.winners.begin()->first.ends_with(" n=512 k=256 rows=32 sources=0123456789abcdef"));
  EXPECT_EQ(file.winners.rbegin()->second, "simt_128x16");
}

TEST_F(TuningFiles, SurviveEditors) {
  const std::string text = text_of(kFormat1);
  const std::string marked = "\xEF\xBB\xBF" + text;
  for (const std::string& variant :
       {marked, replaced(text, "\n", "\r\n"), replaced(text, "\n", "\r"), text.substr(0, text.size() - 1),
        "\n" + replaced(text, "\n", " \n\n\t"), replaced(text, " ", "\t "), text + text, text + marked}) {
    put(path, variant);
    const FileContents file = read_tuning_file(path);
    EXPECT_EQ(file.complaint, "") << variant;
    EXPECT_EQ(file.winners, read_tuning_file(kFormat1).winners) << variant;
  }
}

TEST_F(TuningFiles, InUtf16AreRefusedForTheirEncodingAndLeftAlone) {
  std::string utf16 = "\xFF\xFE";
  for (const char character : text_of(kFormat1)) utf16 += {character, '\0'};
  put(path, utf16);
  EXPECT_TRUE(read_tuning_file(path).complaint.ends_with("in ASCII or UTF-8"));
  EXPECT_THROW(add_to_tuning_file(path, {{"a=1", "a"}}), Failure);
  EXPECT_EQ(text_of(path), utf16);
}

TEST_F(TuningFiles, KeepTheKeysOfFormat1) {
  DeviceProfile h100 = card();
  h100.name = "NVIDIA H100 80GB HBM3";
  EXPECT_TRUE(read_tuning_file(kFormat1).winners.contains(key_of(up_gemm(), h100, "0123456789abcdef")));
}

TEST_F(TuningFiles, CutAnywhereAreNoticedAndKeepTheirWholeLines) {
  const std::string text = text_of(kFormat1);
  const Winners all = read_tuning_file(kFormat1).winners;
  for (size_t size = 0; size + 1 < text.size(); ++size) {
    put(path, text.substr(0, size));
    const FileContents file = read_tuning_file(path);
    EXPECT_NE(file.complaint, "") << size;
    EXPECT_FALSE(file.foreign) << size;
    EXPECT_TRUE(std::ranges::includes(all, file.winners)) << size;
    const auto whole_lines = std::ranges::count(text.substr(0, size + 1), '\n');
    EXPECT_EQ(std::ssize(file.winners), std::max<i64>(whole_lines - 1, 0)) << size;
  }
}

TEST_F(TuningFiles, LoseAnEditedLineOnly) {
  put(path, replaced(text_of(kFormat1), "wgmma_128x32", "wgmma_128x64"));
  const FileContents file = read_tuning_file(path);
  EXPECT_EQ(file.complaint, "has 1 damaged or edited line");
  EXPECT_EQ(file.winners.size(), 1);
}

TEST_F(TuningFiles, KeepWhatOtherCardsAndReleasesWrote) {
  fs::copy(kFormat1, path);
  Winners expected = read_tuning_file(path).winners;
  add_to_tuning_file(path, {{"a=1", "old"}});
  add_to_tuning_file(path, {{"a=1", "new"}});
  expected["a=1"] = "new";
  EXPECT_EQ(read_tuning_file(path).winners, expected);
}

TEST_F(TuningFiles, LoseNothingToWritersThatRace) {
  path = folder / "new" / "tuning.txt";
  {
    std::vector<std::jthread> writers(4);
    for (int writer = 0; writer < 4; ++writer) {
      writers[writer] = std::jthread([this, writer] {
        for (int entry = 0; entry < 10; ++entry) {
          add_to_tuning_file(path, {{concat("writer=", writer, " entry=", entry), "a"}});
          EXPECT_EQ(read_tuning_file(path).complaint, "");
        }
      });
    }
  }
  EXPECT_EQ(read_tuning_file(path).winners.size(), 40);
  EXPECT_EQ(std::distance(fs::directory_iterator(path.parent_path()), {}), 1) << "a draft was left";
}

TEST_F(TuningFiles, ThatAreForeignOrNewerAreNeverReplaced) {
  for (const std::string& text : {std::string("{\"hidden_size\": 4096}"), std::string(100, '\0'),
                                  replaced(text_of(kFormat1), "format 1", "format 12")}) {
    put(path, text);
    EXPECT_TRUE(read_tuning_file(path).winners.empty());
    EXPECT_THROW(add_to_tuning_file(path, {{"a=1", "a"}}), Failure);
    EXPECT_EQ(text_of(path), text);
  }
  EXPECT_TRUE(read_tuning_file(folder).foreign);
}

}  // namespace
}  // namespace moiety::tune
