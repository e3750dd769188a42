// Compiled kernels on disk. They are executable code, so only a directory that nobody else can write is used. Any
// failure, from a full disk to a flipped bit, is a miss.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace millpond {

std::string digest_of(std::string_view bytes);

class DiskCache {
 public:
  static constexpr uintmax_t kDefaultCapacity = uintmax_t{256} << 20;

  explicit DiskCache(std::filesystem::path directory = default_directory(), uintmax_t capacity = kDefaultCapacity);
  static std::filesystem::path default_directory();

  bool is_usable() const { return is_usable_; }
  std::optional<std::string> read(const std::string& key) const;
  void write(const std::string& key, const std::string& bytes) const;

 private:
  std::filesystem::path path_of(const std::string& key) const;
  void trim(const std::filesystem::path& shard) const;

  std::filesystem::path directory_;
  uintmax_t capacity_;
  bool is_usable_ = false;
};

}  // namespace millpond
