#include "runtime/device.h"
#include "runtime/shared_library.h"

namespace millpond {
namespace {

/// The arguments have exactly the types of the C function's parameters.
template <typename... Args>
int nvrtc(const char* name, Args... args) {
  static const SharedLibrary library({"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"},
                                     "Install PyTorch for CUDA, or the package nvidia-cuda-nvrtc.");
  return library.find<int(Args...)>(name)(args...);
}

std::string fetch(void* program, const char* size_function, const char* function) {
  size_t size = 0;
  nvrtc(size_function, program, &size);
  std::string bytes(size, 0);
  nvrtc(function, program, bytes.data());
  return bytes;
}

}  // namespace

std::string compile_cuda(const std::string& source, int capability) {
  void* program = nullptr;
  if (nvrtc("nvrtcCreateProgram", &program, source.c_str(), "millpond.cu", 0, nullptr, nullptr) != 0)
    throw std::bad_alloc();
  const std::string architecture = fmt::format("--gpu-architecture=sm_{}", capability);
  const char* const options[] = {architecture.c_str(), "--fmad=false", "--disable-warnings"};
  const bool compiled = nvrtc("nvrtcCompileProgram", program, static_cast<int>(std::size(options)), &options[0]) == 0;
  std::string result = compiled ? fetch(program, "nvrtcGetCUBINSize", "nvrtcGetCUBIN")
                                : fetch(program, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog");
  nvrtc("nvrtcDestroyProgram", &program);
  if (!compiled) throw DeviceError("NVRTC could not compile a kernel: " + result);
  return result;
}

}  // namespace millpond
