#include "runtime/disk_cache.h"

#include <gtest/gtest.h>

#include <fstream>

#include "runtime/kernel_cache.h"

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

struct NamedGpu : ModelGpu {
  explicit NamedGpu(std::string name) : ModelGpu(Target::Cuda) { description_ = std::move(name); }
};

TEST_F(Cache, ServesOnlyTheGpuAndVersionThatWroteIt) {
  setenv("MILLPOND_CACHE_DIR", directory_.c_str(), 1);
  const auto binary_for = [](const std::string& gpu, const std::string& version, const std::string& if_compiled) {
    std::string loaded;
    const auto load = [&](const std::string& binary) {
      loaded = binary;
      return nullptr;
    };
    executable_for({"kernel", [&] { return if_compiled; }, load}, NamedGpu(gpu), version);
    return loaded;
  };
  EXPECT_EQ(binary_for("sm_90", "1.0", "first"), "first");
  EXPECT_EQ(binary_for("sm_80", "1.0", "another GPU"), "another GPU");
  EXPECT_EQ(binary_for("sm_90", "1.1", "another version"), "another version");
  EXPECT_EQ(binary_for("sm_90", "1.0", "again"), "first");
  unsetenv("MILLPOND_CACHE_DIR");
}

TEST_F(Cache, StaysWithinItsCapacity) {
  const DiskCache cache(directory_, 32'000);
  for (int i = 0; i < 300; ++i) cache.write(digest_of(std::to_string(i)), std::string(968, 'x'));
  EXPECT_EQ(files().size(), 32);
}

}  // namespace
}  // namespace millpond
