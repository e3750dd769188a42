// What the runtime needs from a CPU or a GPU.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "kernel/kernel.h"
#include "schedule/machine.h"

namespace millpond {

enum class Target : uint8_t { Cpu, Cuda, OpenCl, Metal };
constexpr std::string_view kTargetNames[] = {"cpu", "cuda", "opencl", "metal"};

constexpr int kMaxKernelBuffers = 256;

/// The numbers of one launch, worked out from the sizes of a call.
struct Grid {
  int64_t groups = 0;
  int64_t scratch_bytes = 0;
  /// The estimated operations of one group.
  double group_cost = 0;
  std::vector<int64_t> scalars;
  std::vector<int64_t> buffer_bytes;
};

class Executable {
 public:
  virtual ~Executable() = default;
  virtual void launch(const Grid& grid, void* const* buffers, void* stream) const = 0;
};

/// A kernel as text or bitcode, and the way from there to something that runs.
struct Source {
  std::string text;
  /// Makes the binary, which can be kept on disk. Null where the driver takes only text.
  std::function<std::string()> compile;
  std::function<std::shared_ptr<Executable>(const std::string& binary)> load;
};

class Device {
 public:
  virtual ~Device() = default;

  Target target() const { return target_; }
  const Machine& machine() const { return machine_; }
  /// With the processors that a launch from this thread would get.
  virtual Machine machine_at_hand() const { return machine_; }
  /// Everything beside a kernel's text that its binary depends on.
  const std::string& description() const { return description_; }
  bool has_float64() const { return has_float64_; }

  virtual Source translate(const Kernel& kernel) const = 0;
  /// The text for people to read.
  virtual std::string listing(const Kernel& kernel) const { return translate(kernel).text; }

  /// Memory for callers that have no allocator of their own. It is freed in the stream's order.
  virtual std::shared_ptr<void> allocate(int64_t bytes, void* /*stream*/) const {
    constexpr std::align_val_t line{64};
    return {::operator new(bytes, line), [](void* memory) { ::operator delete(memory, line); }};
  }
  virtual void synchronize(void* /*stream*/) const {}

  /// False while the stream's work is being recorded rather than run.
  virtual bool can_wait(void* /*stream*/) const { return true; }
  /// A fault buffer is one int64. Reading it waits for the stream.
  virtual void clear_fault(void* buffer, void* /*stream*/) const { *static_cast<int64_t*>(buffer) = 0; }
  virtual int64_t read_fault(void* buffer, void* /*stream*/) const { return *static_cast<int64_t*>(buffer); }

 protected:
  explicit Device(Target target) : target_(target) {}

  Target target_;
  Machine machine_;
  std::string description_;
  bool has_float64_ = true;
};

/// Devices are opened on first use, and live as long as the process.
const Device& cpu_device();
const Device& cuda_device(int index);
const Device& opencl_device(int index);
int cuda_device_count();
int opencl_device_count();

/// A typical GPU of this kind, which needs no driver, and whose kernels can be read but not run.
class ModelGpu : public Device {
 public:
  explicit ModelGpu(Target target);
  Source translate(const Kernel& kernel) const override;
};

/// Runs `body` over parts of `[begin, end)` of at least `grain`. This is the signature of torch_parallel_for.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void* context);
/// CPU kernels use OpenMP until the host program lends its own threads.
void use_threads(ParallelFor parallel_for);

/// The CUDA binary for a compute capability such as 90. Needs NVRTC, but no GPU.
std::string compile_cuda(const std::string& source, int capability);

}  // namespace millpond
