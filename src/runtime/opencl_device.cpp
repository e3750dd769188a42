// OpenCL, for tensors in host memory. The driver shares that memory with the device where it can, and copies otherwise.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <map>
#include <mutex>

#include "graph/signature.h"
#include "runtime/device.h"
#include "runtime/shared_library.h"

namespace millpond {
namespace {

constexpr std::string_view kAdvice =
    "Install an OpenCL loader and your device's driver; on Debian, ocl-icd-libopencl1 and pocl-opencl-icd.";

const SharedLibrary& loader() {
  static const SharedLibrary library({"libOpenCL.so.1", "/System/Library/Frameworks/OpenCL.framework/OpenCL"}, kAdvice);
  return library;
}

#define OPENCL(function) loader().find<decltype(function)>(#function)

void check(cl_int status, std::string_view doing) {
  if (status == CL_OUT_OF_HOST_MEMORY || status == CL_MEM_OBJECT_ALLOCATION_FAILURE) throw std::bad_alloc();
  if (status != CL_SUCCESS) throw DeviceError(fmt::format("OpenCL failed to {}, with status {}.", doing, status));
}

/// Calls a function whose last parameter receives its status.
template <typename Function, typename... Args>
auto create(Function* function, std::string_view doing, Args... args) {
  cl_int status = CL_SUCCESS;
  auto* made = function(args..., &status);
  check(status, doing);
  return made;
}

template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// Calls a function whose last parameters are a capacity, a place for the items, and a place for their number.
template <typename Item, typename Size, typename Function, typename... Args>
std::vector<Item> query(Function* function, Args... args) {
  Size size = 0;
  if (function(args..., 0, nullptr, &size) != CL_SUCCESS) return {};
  std::vector<Item> items(size);
  function(args..., size, items.data(), nullptr);
  return items;
}

/// GPUs first.
std::vector<cl_device_id> list_devices() {
  std::vector<cl_device_id> devices;
  for (const cl_device_type type :
       {cl_device_type{CL_DEVICE_TYPE_GPU}, cl_device_type{CL_DEVICE_TYPE_CPU | CL_DEVICE_TYPE_ACCELERATOR}}) {
    for (cl_platform_id platform : query<cl_platform_id, cl_uint>(OPENCL(clGetPlatformIDs))) {
      std::ranges::copy(query<cl_device_id, cl_uint>(OPENCL(clGetDeviceIDs), platform, type),
                        std::back_inserter(devices));
    }
  }
  return devices;
}

class OpenClExecutable : public Executable {
 public:
  OpenClExecutable(cl_context context, cl_command_queue queue, Owned<cl_program> program, const Kernel& kernel)
      : context_(context), queue_(queue), program_(std::move(program)), name_(kernel.name), threads_(kernel.threads) {
    for (const Memory& memory : kernel.memories) {
      if (!memory.is_scratch()) written_.push_back(memory.written);
    }
    if (kernel.workspace_slot) written_.push_back(true);
  }

  void launch(const Grid& grid, void* const* pointers, void* /*stream*/) const override {
    const Owned<cl_kernel> kernel(create(OPENCL(clCreateKernel), "create a kernel", program_.get(), name_.c_str()),
                                  OPENCL(clReleaseKernel));
    std::vector<Owned<cl_mem>> buffers;
    for (int i = 0; i < count(written_); ++i) {
      const bool is_empty = grid.buffer_bytes[i] == 0;
      // Inputs may overlap one another, which shared buffers must not.
      const cl_mem_flags flags = is_empty      ? 0
                                 : written_[i] ? CL_MEM_USE_HOST_PTR
                                               : CL_MEM_COPY_HOST_PTR | CL_MEM_READ_ONLY;
      cl_mem buffer = create(OPENCL(clCreateBuffer), "create a buffer", context_, flags,
                             std::max<size_t>(grid.buffer_bytes[i], 1), is_empty ? nullptr : pointers[i]);
      buffers.emplace_back(buffer, OPENCL(clReleaseMemObject));
      check(OPENCL(clSetKernelArg)(kernel.get(), i, sizeof(cl_mem), static_cast<void*>(&buffer)), "pass a buffer");
    }
    check(OPENCL(clSetKernelArg)(kernel.get(), buffers.size(), grid.scalars.size() * sizeof(int64_t),
                                 grid.scalars.data()),
          "pass the sizes");
    const size_t all_threads = grid.groups * threads_;
    check(
        OPENCL(clEnqueueNDRangeKernel)(queue_, kernel.get(), 1, nullptr, &all_threads, &threads_, 0, nullptr, nullptr),
        "launch a kernel");
    for (int i = 0; i < count(written_); ++i) {
      if (!written_[i] || grid.buffer_bytes[i] == 0) continue;
      void* mapped = create(OPENCL(clEnqueueMapBuffer), "read a result", queue_, buffers[i].get(), CL_TRUE, CL_MAP_READ,
                            0, grid.buffer_bytes[i], 0, nullptr, nullptr);
      check(OPENCL(clEnqueueUnmapMemObject)(queue_, buffers[i].get(), mapped, 0, nullptr, nullptr), "read a result");
    }
    check(OPENCL(clFinish)(queue_), "run a kernel");
  }

 private:
  cl_context context_;
  cl_command_queue queue_;
  Owned<cl_program> program_;
  std::string name_;
  size_t threads_;
  std::vector<bool> written_;
};

class OpenClDevice : public ModelGpu {
 public:
  explicit OpenClDevice(int index) : ModelGpu(Target::OpenCl) {
    const std::vector<cl_device_id> devices = list_devices();
    if (index < 0 || index >= count(devices)) {
      throw DeviceError(
          fmt::format("Expected OpenCL device {}, but found {} devices. {}", index, devices.size(), kAdvice));
    }
    device_ = devices[index];
    context_ = create(OPENCL(clCreateContext), "create a context", nullptr, 1, &device_, nullptr, nullptr);
    queue_ = create(OPENCL(clCreateCommandQueue), "create a queue", context_, device_, 0);
    // Drivers keep a little local memory for themselves, and may not give a large group enough registers.
    const int64_t local_bytes =
        std::min<int64_t>(number(CL_DEVICE_LOCAL_MEM_SIZE), 64 << 10) - (4 * int64_t{kAlignment});
    machine_ = {.is_gpu = true,
                .processors = static_cast<int>(number(CL_DEVICE_MAX_COMPUTE_UNITS)),
                .max_threads = static_cast<int>(std::min<int64_t>(number(CL_DEVICE_MAX_WORK_GROUP_SIZE), 256)),
                .shared_bytes_per_group = local_bytes,
                .shared_bytes_per_processor = 2 * local_bytes};
    has_float64_ = number(CL_DEVICE_DOUBLE_FP_CONFIG) != 0;
    if ((number(CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0)
      options_ += " -cl-fp32-correctly-rounded-divide-sqrt";
    description_ = fmt::format("{}, driver {}", word(CL_DEVICE_NAME), word(CL_DRIVER_VERSION));
  }

  /// Drivers keep their own caches of binaries.
  Source translate(const Kernel& kernel) const override {
    Source source = ModelGpu::translate(kernel);
    source.load = [this, &kernel](const std::string& text) {
      return std::make_shared<OpenClExecutable>(context_, queue_, build(text.c_str()), kernel);
    };
    return source;
  }

 private:
  int64_t number(cl_device_info name) const {
    int64_t value = 0;
    check(OPENCL(clGetDeviceInfo)(device_, name, sizeof(value), &value, nullptr), "describe a device");
    return value;
  }

  std::string word(cl_device_info name) const {
    return query<char, size_t>(OPENCL(clGetDeviceInfo), device_, name).data();
  }

  Owned<cl_program> build(const char* text) const {
    Owned<cl_program> program(
        create(OPENCL(clCreateProgramWithSource), "create a program", context_, 1, &text, nullptr),
        OPENCL(clReleaseProgram));
    if (OPENCL(clBuildProgram)(program.get(), 1, &device_, options_.c_str(), nullptr, nullptr) != CL_SUCCESS) {
      const std::vector<char> log =
          query<char, size_t>(OPENCL(clGetProgramBuildInfo), program.get(), device_, CL_PROGRAM_BUILD_LOG);
      throw DeviceError("OpenCL could not compile a kernel: " + std::string(log.begin(), log.end()));
    }
    return program;
  }

  cl_device_id device_ = nullptr;
  cl_context context_ = nullptr;
  cl_command_queue queue_ = nullptr;
  std::string options_ = "-w";
};

}  // namespace

int opencl_device_count() { return count(list_devices()); }

const Device& opencl_device(int index) {
  static std::mutex mutex;
  static auto& devices = *new std::map<int, OpenClDevice>;
  const std::scoped_lock lock(mutex);
  return devices.try_emplace(index, index).first->second;
}

}  // namespace millpond
