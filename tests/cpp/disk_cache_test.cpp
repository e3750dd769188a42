#include "runtime/disk_cache.h"

#include <gtest/gtest.h>

#include <fstream>

namespace millpond {
namespace {

namespace fs = std::filesystem;

class Cache : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(directory_); }

  std::vector<fs::path> files() const {
    std::vector<fs::path> found;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(directory_)) {
      if (entry.is_regular_file()) found.push_back(entry.path());
    }
    return found;
  }

  fs::path directory_ = fs::path(testing::TempDir()) / ("millpond-" + std::to_string(getpid()));
  std::string key_ = digest_of("kernel");
};

TEST_F(Cache, ReturnsWhatWasWrittenAndKeepsItPrivate) {
  DiskCache(directory_).write(key_, "code");
  EXPECT_EQ(DiskCache(directory_).read(key_), "code");
  EXPECT_EQ(fs::status(directory_).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(files().at(0)).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Cache, MissesADamagedEntry) {
  const DiskCache cache(directory_);
  cache.write(key_, "code");
  std::fstream(files().at(0)).seekp(-1, std::ios::end) << 'd';
  EXPECT_EQ(cache.read(key_), std::nullopt);
  cache.write(key_, "code");
  fs::resize_file(files().at(0), 7);
  EXPECT_EQ(cache.read(key_), std::nullopt);
}

TEST_F(Cache, DistrustsADirectoryThatOthersCanWrite) {
  DiskCache(directory_).write(key_, "code");
  fs::permissions(directory_, fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(DiskCache(directory_).read(key_), std::nullopt);
}

TEST_F(Cache, StaysWithinItsCapacity) {
  const DiskCache cache(directory_, 32'000);
  for (int i = 0; i < 300; ++i) cache.write(digest_of(std::to_string(i)), std::string(968, 'x'));
  EXPECT_EQ(files().size(), 32);
}

}  // namespace
}  // namespace millpond
