#include "runtime/disk_cache.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <vector>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace millpond {
namespace {

namespace fs = std::filesystem;

/// Entries are spread over a folder for each first digit of their key, so that trimming one is quick.
constexpr int kShards = 16;

bool is_private(const fs::path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

bool make_private_directory(const fs::path& path) {
  mkdir(path.c_str(), S_IRWXU);
  return is_private(path);
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

std::string digest_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

fs::path DiskCache::default_directory() {
  if (!variable("MILLPOND_CACHE_DIR").empty()) return variable("MILLPOND_CACHE_DIR");
  return (variable("XDG_CACHE_HOME").empty() ? fs::path(variable("HOME")) / ".cache"
                                             : fs::path(variable("XDG_CACHE_HOME"))) /
         "millpond";
}

DiskCache::DiskCache(fs::path directory, uintmax_t capacity) : directory_(std::move(directory)), capacity_(capacity) {
  std::error_code ignored;
  if (!directory_.has_filename()) directory_ = directory_.parent_path();
  fs::create_directories(directory_.parent_path(), ignored);
  is_usable_ = make_private_directory(directory_);
}

fs::path DiskCache::path_of(const std::string& key) const {
  return directory_ / fmt::format("kernels-{}", key[0]) / key;
}

std::optional<std::string> DiskCache::read(const std::string& key) const {
  const fs::path path = path_of(key);
  if (!is_usable_ || !is_private(path.parent_path()) || !is_private(path)) return std::nullopt;
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string entry = content.str();
  std::string bytes = entry.substr(std::min(entry.size(), key.size()));
  if (!entry.starts_with(digest_of(key + bytes))) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return bytes;
}

void DiskCache::write(const std::string& key, const std::string& bytes) const {
  const fs::path path = path_of(key);
  if (!is_usable_ || !make_private_directory(path.parent_path())) return;
  std::string partial = path.string() + ".XXXXXX";
  FILE* file = fdopen(mkstemp(partial.data()), "wb");
  if (file == nullptr) return;
  const std::string entry = digest_of(key + bytes) + bytes;
  const bool is_whole = fwrite(entry.data(), entry.size(), 1, file) == 1;
  if (fclose(file) != 0 || !is_whole || rename(partial.c_str(), path.c_str()) != 0) unlink(partial.c_str());
  trim(path.parent_path());
}

void DiskCache::trim(const fs::path& shard) const {
  std::error_code error;
  std::vector<std::pair<fs::file_time_type, fs::path>> entries;
  for (fs::directory_iterator entry(shard, error); entry != fs::directory_iterator(); entry.increment(error)) {
    entries.emplace_back(entry->last_write_time(error), entry->path());
  }
  std::ranges::sort(entries, std::greater());
  uintmax_t kept = 0;
  for (const auto& [used, path] : entries) {
    const uintmax_t size = fs::file_size(path, error);
    kept += error ? 0 : size;
    if (kept > capacity_ / kShards) fs::remove(path, error);
  }
}

}  // namespace millpond
