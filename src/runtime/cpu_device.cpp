#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <mutex>

#include "codegen/llvm_backend.h"
#include "kernel/passes.h"
#include "runtime/kernel_cache.h"
#include "support/check.h"

namespace millpond {
namespace {

/// Waking a thread costs about as much as this many operations.
constexpr double kLeastWorkPerThread = 6e4;
/// Calls that needed care are likely to again.
constexpr int kCarefulLaunches = 32;
constexpr int64_t kLargestKeptScratch = 4 << 20;

int32_t openmp_for(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*), void* context) {
  const int threads = static_cast<int>(std::min<int64_t>(omp_get_max_threads(), ceil_divide(end - begin, grain)));
#pragma omp parallel for num_threads(threads)
  for (int i = 0; i < threads; ++i)
    body(begin + ((end - begin) * i / threads), begin + ((end - begin) * (i + 1) / threads), context);
  return 0;
}

int32_t serial_for(int64_t begin, int64_t end, int64_t /*grain*/, void (*body)(int64_t, int64_t, void*),
                   void* context) {
  body(begin, end, context);
  return 0;
}

std::atomic<ParallelFor> threads = openmp_for;

struct alignas(64) CacheLine {
  char bytes[64];
};

class CpuExecutable : public Executable {
 public:
  /// `careful` is the same kernel without its assumptions about NaN and alignment. It is compiled when first needed.
  CpuExecutable(const std::string& object, Source careful) : linked_(object), careful_source_(std::move(careful)) {}

  void launch(const Grid& grid, void* const* buffers, void* /*stream*/) const override {
    if (careful_launches_left_ > 0) {
      --careful_launches_left_;
      return careful_->launch(grid, buffers, nullptr);
    }
    Job job{linked_.function(), grid, buffers};
    const auto grain = static_cast<int64_t>(kLeastWorkPerThread / std::max(grid.group_cost, 1.0)) + 1;
    if (grid.groups < 2 * grain) {
      run_part(0, grid.groups, &job);
    } else {
      MILLPOND_CHECK(threads.load()(0, grid.groups, grain, run_part, &job) == 0);
    }
    if (job.is_out_of_memory) throw std::bad_alloc();
    if (!job.needs_care) return;
    std::call_once(careful_compiled_, [&] { careful_ = executable_for(careful_source_, cpu_device()); });
    careful_->launch(grid, buffers, nullptr);
    careful_launches_left_ = kCarefulLaunches;
  }

 private:
  struct Job {
    CpuFunction* function;
    const Grid& grid;
    void* const* buffers;
    std::atomic<bool> is_out_of_memory = false;
    std::atomic<bool> needs_care = false;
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
    if (!job.function(job.buffers, job.grid.scalars.data(), reinterpret_cast<char*>(scratch.data()), first, end))
      job.needs_care = true;
    if (job.grid.scratch_bytes > kLargestKeptScratch) scratch = std::vector<CacheLine>();
  }

  LinkedObject linked_;
  Source careful_source_;
  mutable std::once_flag careful_compiled_;
  mutable std::shared_ptr<Executable> careful_;
  mutable std::atomic<int> careful_launches_left_ = 0;
};

class CpuDevice : public Device {
 public:
  CpuDevice() : Device(Target::Cpu), cpu_(host_cpu()) {
    // OpenMP's threads do not survive a fork, and the child would wait for them forever.
    pthread_atfork(nullptr, nullptr, [] { threads = serial_for; });
    machine_ = {.lanes = cpu_.lanes, .registers = cpu_.registers, .maskable_bytes = cpu_.maskable_bytes};
    description_ = fmt::format("{} for {}, {} lanes", cpu_.cpu, cpu_.triple, cpu_.lanes);
  }

  Machine machine_at_hand() const override {
    Machine machine = machine_;
    std::atomic<int> parts = 0;
    threads.load()(0, INT32_MAX, 1, [](int64_t, int64_t, void* n) { ++*static_cast<std::atomic<int>*>(n); }, &parts);
    machine.processors = parts;
    return machine;
  }

  Source translate(const Kernel& kernel) const override {
    const std::unordered_set<Expr> assumed_numbers = nan_sources(kernel);
    Kernel plain = kernel;
    for (Memory& memory : plain.memories) memory.streamed = false;
    Source careful = source_of(to_bitcode(plain, cpu_, {}), {});
    if (assumed_numbers.empty() && std::ranges::none_of(kernel.memories, &Memory::streamed)) return careful;
    return source_of(to_bitcode(kernel, cpu_, assumed_numbers), careful);
  }

  std::string listing(const Kernel& kernel) const override { return to_assembly(translate(kernel).text, cpu_); }

 private:
  Source source_of(const std::string& bitcode, const Source& careful) const {
    return {bitcode, [this, bitcode] { return to_object(bitcode, cpu_); },
            [careful](const std::string& object) { return std::make_shared<CpuExecutable>(object, careful); }};
  }

  CpuTarget cpu_;
};

}  // namespace

const Device& cpu_device() {
  static const Device& device = *new CpuDevice;
  return device;
}

void use_threads(ParallelFor parallel_for) { threads = parallel_for; }

}  // namespace millpond
