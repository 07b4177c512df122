#include "src/cuda/disk_cache.h"

#include <algorithm>
#include <thread>

#include "tests/cpp/support/mentions.h"
#include "tests/cpp/support/sandbox.h"

namespace moiety::cuda {
namespace {

namespace fs = std::filesystem;

class DiskCaches : public test::Sandbox {
 protected:
  std::vector<fs::path> files() const { return {fs::directory_iterator(folder / "cache"), {}}; }

  const std::string image{"an\0image\n", 9};
  const DiskCache cache{folder / "cache"};
};

TEST_F(DiskCaches, ReturnWhatAnotherWrote) {
  EXPECT_EQ(cache.read("key"), std::nullopt);
  DiskCache(folder / "cache").write("key", image);
  EXPECT_EQ(cache.read("key"), image);
  EXPECT_EQ(cache.read("other key"), std::nullopt);
}

TEST_F(DiskCaches, MissAnEntryThatIsTruncatedOrAlteredAnywhere) {
  cache.write("key", image);
  const fs::path file = files().at(0);
  const std::string whole = contents(file);
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string altered = whole;
    altered[at] ^= 1;
    for (const std::string& damaged : {whole.substr(0, at), altered}) {
      overwrite(file, damaged);
      EXPECT_EQ(cache.read("key"), std::nullopt) << at;
    }
  }
  cache.write("key", image);
  EXPECT_EQ(cache.read("key"), image);
}

TEST_F(DiskCaches, MissTheEntryOfAnotherKey) {
  cache.write("a", "first");
  cache.write("b", "second");
  const std::vector<fs::path> both = files();
  const std::string swapped = contents(both.at(0));
  overwrite(both.at(0), contents(both.at(1)));
  overwrite(both.at(1), swapped);
  EXPECT_EQ(cache.read("a"), std::nullopt);
  EXPECT_EQ(cache.read("b"), std::nullopt);
}

// Not even root can make a folder inside a file.
TEST_F(DiskCaches, WarnOnceIfTheyCannotWrite) {
  overwrite(folder / "file", "");
  const DiskCache blocked(folder / "file" / "cache");
  const std::string warnings = test::stderr_of([&] {
    blocked.write("a", image);
    blocked.write("b", image);
  });
  EXPECT_MENTIONS(warnings, "MOIETY_CACHE_DIR");
  EXPECT_EQ(std::ranges::count(warnings, '\n'), 1);
  EXPECT_FALSE(blocked.survey().writable);

  set("MOIETY_LOG", "quiet");
  EXPECT_EQ(test::stderr_of([&] { DiskCache(folder / "file" / "cache").write("a", image); }), "");
}

TEST_F(DiskCaches, NeverShowHalfAnEntryWhileManyWrite) {
  constexpr size_t kBytes = 100000;
  std::vector<std::jthread> threads;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    threads.emplace_back([&, letter] {
      for (int round = 0; round < 20; ++round) {
        cache.write("key", std::string(kBytes, letter));
        const std::string read = cache.read("key").value_or("?");
        EXPECT_TRUE(read == std::string(kBytes, read[0]));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(files().size(), 1);
}

TEST_F(DiskCaches, AreSurveyedWithoutATrace) {
  EXPECT_TRUE(cache.survey().writable);
  EXPECT_FALSE(fs::exists(folder / "cache"));
  cache.write("key", image);
  const size_t bytes = fs::file_size(files().at(0));
  overwrite(folder / "cache" / "notes.txt", "no kernel");
  EXPECT_EQ(cache.survey().entries, 1);
  EXPECT_EQ(cache.survey().bytes, bytes);
}

TEST_F(DiskCaches, KeepFormat1) {
  const std::string entry = std::string("moiety kernel, format 1\nkey") + '\0' + checksum(image) + image;
  overwrite(folder / "cache" / (checksum("key") + ".kernel"), entry);
  EXPECT_EQ(cache.read("key"), image);
}

TEST_F(DiskCaches, FollowATilde) {
  set("HOME", folder);
  set("MOIETY_CACHE_DIR", "~/kernels");
  EXPECT_EQ(default_cache_folder(), folder / "kernels");
  set("MOIETY_CACHE_DIR", "");
  set("XDG_CACHE_HOME", "~/caches");
  EXPECT_EQ(default_cache_folder(), folder / "caches" / "moiety");
}

TEST_F(DiskCaches, ArePrivateWhateverTheUmask) {
  umask(0);
  const fs::path deep = folder / "parent" / "cache";
  DiskCache(deep).write("key", image);
  EXPECT_EQ(fs::status(deep).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(deep.parent_path()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::directory_iterator(deep)->status().permissions(), fs::perms{0644});
}

// What becomes of an entry once its folder or its file is changed.
class CacheTrust : public DiskCaches {
 protected:
  CacheTrust() { cache.write("key", "planted"); }

  void expect_compiled_once() {
    EXPECT_EQ(cache.survey().entries, 0);
    const std::string warnings = test::stderr_of([&] {
      for (int time = 0; time < 2; ++time) EXPECT_EQ(cache.read("key"), std::nullopt);
      cache.write("key", image);
      EXPECT_EQ(DiskCache(folder / "cache").read("key"), image);
    });
    EXPECT_MENTIONS(warnings, "other users could have written");
    EXPECT_EQ(std::ranges::count(warnings, '\n'), 1);
    EXPECT_EQ(cache.survey().entries, 1);
  }

  static constexpr uid_t kOther = 12345, kReader = 12346;
  const fs::path own = folder / "cache" / concat("user-", geteuid());
};

TEST_F(CacheTrust, EndsIfOthersMayWriteTheEntry) {
  for (const int mode : {0664, 0646}) {
    fs::permissions(files().at(0), fs::perms(mode));
    EXPECT_EQ(DiskCache(folder / "cache").survey().entries, 0);
  }
  expect_compiled_once();
}

TEST_F(CacheTrust, EndsIfTheEntryIsALink) {
  const fs::path entry = files().at(0);
  fs::rename(entry, folder / "download");
  fs::create_symlink(folder / "download", entry);
  expect_compiled_once();
  EXPECT_MENTIONS(contents(folder / "download"), "planted");
}

TEST_F(CacheTrust, EndsIfOthersMayWriteTheFolder) {
  fs::permissions(folder / "cache", fs::perms{01777});
  expect_compiled_once();
  EXPECT_EQ(fs::status(own).permissions(), fs::perms::owner_all);
}

TEST_F(CacheTrust, IsNotGivenToALinkInPlaceOfTheUsersFolder) {
  fs::rename(folder / "cache", folder / "download");
  fs::create_directory(folder / "cache");
  fs::permissions(folder / "cache", fs::perms::all);
  fs::create_symlink(folder / "download", own);
  EXPECT_EQ(cache.read("key"), std::nullopt);
  EXPECT_MENTIONS(test::stderr_of([&] { cache.write("key", image); }), "only you or root");
}

TEST_F(CacheTrust, EndsIfAnotherUserOwnsTheEntry) {
  if (chown(files().at(0).c_str(), kOther, kOther) != 0) GTEST_SKIP() << "only root can give a file away";
  expect_compiled_once();
}

TEST_F(CacheTrust, EndsIfAnotherUserOwnsTheFolder) {
  if (chown((folder / "cache").c_str(), kOther, kOther) != 0)
    GTEST_SKIP() << "only root can give a file away";
  expect_compiled_once();
}

TEST_F(CacheTrust, IsGivenToACacheThatRootShares) {
  for (const fs::path& shared : {folder, folder / "cache"}) fs::permissions(shared, fs::perms{0755});
  if (seteuid(kReader) != 0) GTEST_SKIP() << "only root can become another user";
  const std::optional<std::string> found = cache.read("key");
  ASSERT_EQ(seteuid(0), 0);
  EXPECT_EQ(found, "planted");
}

}  // namespace
}  // namespace moiety::cuda
