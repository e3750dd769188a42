#include <omp.h>

#include <atomic>

#include "codegen/llvm_backend.h"
#include "runtime/device.h"
#include "support/check.h"

namespace millpond {
namespace {

/// Waking a thread costs about as much as this many operations.
constexpr double kLeastWorkPerThread = 4e4;
constexpr int64_t kLargestKeptScratch = 4 << 20;

int32_t openmp_for(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*), void* context) {
  const int threads = static_cast<int>(std::min<int64_t>(omp_get_max_threads(), ceil_divide(end - begin, grain)));
#pragma omp parallel for num_threads(threads)
  for (int i = 0; i < threads; ++i) body(begin + ((end - begin) * i / threads), begin + ((end - begin) * (i + 1) / threads), context);
  return 0;
}

std::atomic<ParallelFor> threads = openmp_for;

struct alignas(64) CacheLine {
  char bytes[64];
};

class CpuExecutable : public Executable {
 public:
  explicit CpuExecutable(const std::string& object) : linked_(object) {}

  void launch(const Grid& grid, void* const* buffers, void* /*stream*/) const override {
    Job job{linked_.function(), grid, buffers};
    const auto grain = static_cast<int64_t>(kLeastWorkPerThread / std::max(grid.group_cost, 1.0)) + 1;
    if (grid.groups < 2 * grain) {
      run_part(0, grid.groups, &job);
    } else {
      MILLPOND_CHECK(threads.load()(0, grid.groups, grain, run_part, &job) == 0);
    }
    if (job.is_out_of_memory) throw std::bad_alloc();
  }

 private:
  struct Job {
    CpuFunction* function;
    const Grid& grid;
    void* const* buffers;
    std::atomic<bool> is_out_of_memory = false;
  };

  static void run_part(int64_t first, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    thread_local std::vector<CacheLine> scratch;
    try {
      scratch.resize(std::max<size_t>(scratch.size(), ceil_divide(job.grid.scratch_bytes, sizeof(CacheLine))));
    } catch (const std::bad_alloc&) {
      job.is_out_of_memory = true;
      return;
    }
    job.function(job.buffers, job.grid.scalars.data(), reinterpret_cast<char*>(scratch.data()), first, end);
    if (job.grid.scratch_bytes > kLargestKeptScratch) scratch = std::vector<CacheLine>();
  }

  LinkedObject linked_;
};

class CpuDevice : public Device {
 public:
  CpuDevice() : Device(Target::Cpu), cpu_(host_cpu()) {
    machine_ = {.lanes = cpu_.lanes, .registers = cpu_.registers};
    description_ = fmt::format("{} for {}, {} lanes", cpu_.cpu, cpu_.triple, cpu_.lanes);
  }

  Source translate(const Kernel& kernel) const override {
    const auto module = std::make_shared<CpuModule>(kernel, cpu_);
    return {module->text(), [=] { return module->object(); }, [](const std::string& object) { return std::make_shared<CpuExecutable>(object); }};
  }

  std::string listing(const Kernel& kernel) const override { return CpuModule(kernel, cpu_).assembly(); }

 private:
  CpuTarget cpu_;
};

}  // namespace

const Device& cpu_device() {
  static const Device& device = *new CpuDevice;
  return device;
}

void use_threads(ParallelFor parallel_for) { threads = parallel_for; }

}  // namespace millpond
