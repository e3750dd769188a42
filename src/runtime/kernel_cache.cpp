#include "runtime/kernel_cache.h"

#include <map>
#include <mutex>

#include "runtime/disk_cache.h"
#include "runtime/stats.h"
#include "support/check.h"

namespace millpond {
namespace {

std::shared_ptr<Executable> build(const Source& source, const std::string& key) {
  MILLPOND_CHECK(source.load != nullptr);
  const DiskCache disk;
  std::optional<std::string> binary = source.compile ? disk.read(key) : std::nullopt;
  if (!binary) {
    binary = source.compile ? source.compile() : source.text;
    ++counters.compiled;
    if (source.compile) disk.write(key, *binary);
  }
  return source.load(*binary);
}

}  // namespace

std::shared_ptr<Executable> executable_for(const Source& source, const Device& device, std::string_view version) {
  using Key = std::pair<const Device*, std::string>;
  static std::mutex mutex;
  static auto& in_use = *new std::map<Key, std::weak_ptr<Executable>>;
  // CUDA's modules cannot be unloaded, so they are at least never loaded twice.
  static auto& permanent = *new std::vector<std::shared_ptr<Executable>>;

  const Key key{&device, digest_of(fmt::format("{}\n{}\n{}", version, device.description(), source.text))};
  std::unique_lock lock(mutex);
  std::erase_if(in_use, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Executable> executable = in_use[key].lock();
  if (executable) return executable;
  lock.unlock();
  executable = build(source, key.second);
  lock.lock();
  in_use[key] = executable;
  if (device.target() == Target::Cuda) permanent.push_back(executable);
  return executable;
}

}  // namespace millpond
