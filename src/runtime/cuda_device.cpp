// CUDA through its driver API. The few declarations that this needs stand here, so building takes no toolkit.
#include <array>
#include <map>
#include <mutex>

#include "runtime/device.h"
#include "runtime/shared_library.h"

namespace millpond {
namespace {

enum Attribute : uint8_t {
  kMaxThreadsPerBlock = 1,
  kMultiprocessorCount = 16,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kSharedPerMultiprocessor = 81,
  kSharedPerBlockOptIn = 97,
};
constexpr int kMaxDynamicSharedBytes = 8;

constexpr std::string_view kTrapSource =
    R"(extern "C" __global__ void millpond_check_indices(const long long* fault) { if (*fault != 0) __trap(); })";

const SharedLibrary& driver() {
  static const SharedLibrary library({"libcuda.so.1"}, "Install NVIDIA's GPU driver.");
  return library;
}

template <typename... Args>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name) : name_(name), function_(driver().find<int(Args...)>(name)) {}

  int unchecked(Args... args) const { return function_(args...); }
  void operator()(Args... args) const {
    const int status = function_(args...);
    if (status == 0) return;
    const char* meaning = "an unknown error";
    driver().find<int(int, const char**)>("cuGetErrorString")(status, &meaning);
    throw DeviceError(fmt::format("{} failed: {}", name_, meaning != nullptr ? meaning : "an unknown error"));
  }

 private:
  const char* name_;
  int (*function_)(Args...);
};

struct Driver {
  DriverFunction<unsigned> init{"cuInit"};
  DriverFunction<int*> count_devices{"cuDeviceGetCount"};
  DriverFunction<int*, int> get_device{"cuDeviceGet"};
  DriverFunction<char*, int, int> get_name{"cuDeviceGetName"};
  DriverFunction<int*, int, int> get_attribute{"cuDeviceGetAttribute"};
  DriverFunction<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
  DriverFunction<void*> push_context{"cuCtxPushCurrent_v2"};
  DriverFunction<void**> pop_context{"cuCtxPopCurrent_v2"};
  DriverFunction<void**> current_context{"cuCtxGetCurrent"};
  DriverFunction<void**, const void*> load_module{"cuModuleLoadData"};
  DriverFunction<void**, void*, const char*> get_function{"cuModuleGetFunction"};
  DriverFunction<void*, int, int> set_attribute{"cuFuncSetAttribute"};
  DriverFunction<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**>
      launch{"cuLaunchKernel"};
  DriverFunction<void*, unsigned char, size_t, void*> fill{"cuMemsetD8Async"};
  DriverFunction<void*, void*, size_t, void*> copy_to_host{"cuMemcpyDtoHAsync_v2"};
  DriverFunction<void**, size_t, void*> allocate{"cuMemAllocAsync"};
  DriverFunction<void*, void*> free{"cuMemFreeAsync"};
  DriverFunction<void*> synchronize{"cuStreamSynchronize"};
  DriverFunction<void*, int*> is_capturing{"cuStreamIsCapturing"};

  Driver() { init(0); }
};

const Driver& cuda() {
  static const Driver functions;
  return functions;
}

class InContext {
 public:
  explicit InContext(void* context) {
    void* current = nullptr;
    cuda().current_context(&current);
    pushed_ = current != context;
    if (pushed_) cuda().push_context(context);
  }
  ~InContext() {
    void* popped = nullptr;
    if (pushed_) cuda().pop_context.unchecked(&popped);
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;

 private:
  bool pushed_;
};

/// Its module is never unloaded, since a captured CUDA graph may launch it at any time.
class CudaExecutable : public Executable {
 public:
  CudaExecutable(void* context, const std::string& binary, const std::string& name, int threads, int64_t shared_bytes)
      : context_(context), threads_(threads) {
    const InContext scope(context_);
    void* module = nullptr;
    cuda().load_module(&module, binary.data());
    cuda().get_function(&function_, module, name.c_str());
    cuda().set_attribute(function_, kMaxDynamicSharedBytes, static_cast<int>(shared_bytes));
  }

  void launch(const Grid& grid, void* const* buffers, void* stream) const override {
    const InContext scope(context_);
    std::array<const void*, kMaxKernelBuffers + 1> arguments{};
    for (int i = 0; i < count(grid.buffer_bytes); ++i) arguments[i] = static_cast<const void*>(&buffers[i]);
    arguments[grid.buffer_bytes.size()] = grid.scalars.data();
    cuda().launch(function_, grid.groups, 1, 1, threads_, 1, 1, grid.scratch_bytes, stream,
                  const_cast<void**>(arguments.data()), nullptr);
  }

 private:
  void* context_;
  void* function_ = nullptr;
  int threads_;
};

class CudaDevice : public ModelGpu {
 public:
  explicit CudaDevice(int index) : ModelGpu(Target::Cuda) {
    int device = 0;
    cuda().get_device(&device, index);
    cuda().retain_context(&context_, device);
    const auto attribute = [&](Attribute which) {
      int value = 0;
      cuda().get_attribute(&value, which, device);
      return value;
    };
    machine_ = {.is_gpu = true,
                .processors = attribute(kMultiprocessorCount),
                .max_threads = attribute(kMaxThreadsPerBlock),
                .shared_bytes_per_group = attribute(kSharedPerBlockOptIn),
                .shared_bytes_per_processor = attribute(kSharedPerMultiprocessor)};
    capability_ = (10 * attribute(kCapabilityMajor)) + attribute(kCapabilityMinor);
    machine_.has_pairs = capability_ >= 90;
    std::array<char, 256> name{};
    cuda().get_name(name.data(), count(name), device);
    description_ = fmt::format("{}, sm_{}", name.data(), capability_);
  }

  Source translate(const Kernel& kernel) const override {
    Source source = ModelGpu::translate(kernel);
    source.compile = [this, text = source.text] { return compile_cuda(text, capability_); };
    source.load = [this, &kernel](const std::string& binary) {
      return std::make_shared<CudaExecutable>(
          context_, binary, kernel.name, kernel.threads,
          machine_.shared_bytes_per_group - (contains(kernel.body, Statement::Kind::Update) ? kClaimBytes : 0));
    };
    return source;
  }

  std::shared_ptr<void> allocate(int64_t bytes, void* stream) const override {
    const InContext scope(context_);
    void* memory = nullptr;
    cuda().allocate(&memory, std::max<int64_t>(bytes, 1), stream);
    return {memory, [this, stream](void* allocated) {
              void* popped = nullptr;
              cuda().push_context.unchecked(context_);
              cuda().free.unchecked(allocated, stream);
              cuda().pop_context.unchecked(&popped);
            }};
  }

  void synchronize(void* stream) const override {
    const InContext scope(context_);
    cuda().synchronize(stream);
  }

  bool can_wait(void* stream) const override {
    const InContext scope(context_);
    int capturing = 0;
    cuda().is_capturing(stream, &capturing);
    return capturing == 0;
  }

  void clear_fault(void* buffer, void* stream) const override {
    const InContext scope(context_);
    cuda().fill(buffer, 0, sizeof(int64_t), stream);
  }

  int64_t read_fault(void* buffer, void* stream) const override {
    const InContext scope(context_);
    int64_t fault = 0;
    if (!can_wait(stream)) {
      // A graph cannot wait for the answer, so it traps as PyTorch's kernels do.
      std::call_once(trap_loaded_, [&] {
        trap_.emplace(context_, compile_cuda(std::string(kTrapSource), capability_), "millpond_check_indices", 1, 0);
      });
      trap_->launch({.groups = 1, .buffer_bytes = {sizeof(fault)}}, &buffer, stream);
    } else {
      cuda().copy_to_host(&fault, buffer, sizeof(fault), stream);
      cuda().synchronize(stream);
    }
    return fault;
  }

 private:
  void* context_ = nullptr;
  int capability_ = 0;
  mutable std::once_flag trap_loaded_;
  mutable std::optional<CudaExecutable> trap_;
};

}  // namespace

int cuda_device_count() {
  int devices = 0;
  cuda().count_devices(&devices);
  return devices;
}

const Device& cuda_device(int index) {
  static std::mutex mutex;
  static auto& devices = *new std::map<int, CudaDevice>;
  const std::scoped_lock lock(mutex);
  return devices.try_emplace(index, index).first->second;
}

}  // namespace millpond
