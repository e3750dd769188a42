// Devices, and Metal, which is reached through a function like torch.mps.compile_shader. A slot there is a tensor.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace millpond {
namespace {

nb::handle tensor_in(void* slot) { return static_cast<PyObject*>(slot); }

class MetalExecutable : public Executable {
 public:
  MetalExecutable(nb::object function, int threads) : function_(std::move(function)), threads_(threads) {}
  ~MetalExecutable() override {
    const nb::gil_scoped_acquire held;
    function_.reset();
  }
  MetalExecutable(const MetalExecutable&) = delete;
  MetalExecutable& operator=(const MetalExecutable&) = delete;

  void launch(const Grid& grid, void* const* buffers, void* /*stream*/) const override {
    using namespace nb::literals;
    nb::list arguments;
    for (int i = 0; i < count(grid.buffer_bytes); ++i) arguments.append(tensor_in(buffers[i]));
    // A list of ints is bound as an array of int64, and `threads` counts those of all groups.
    arguments.append(grid.scalars);
    function_(*arguments, "threads"_a = std::vector{grid.groups * threads_}, "group_size"_a = std::vector{threads_});
  }

 private:
  nb::object function_;
  int threads_;
};

class MetalDevice : public ModelGpu {
 public:
  explicit MetalDevice(nb::callable compile_shader)
      : ModelGpu(Target::Metal), compile_shader_(std::move(compile_shader)) {}

  Source translate(const Kernel& kernel) const override {
    Source source = ModelGpu::translate(kernel);
    source.load = [this, &kernel](const std::string& text) {
      const nb::gil_scoped_acquire held;
      return std::make_shared<MetalExecutable>(compile_shader_(text).attr(kernel.name.c_str()), kernel.threads);
    };
    return source;
  }

  void clear_fault(void* buffer, void* /*stream*/) const override { tensor_in(buffer).attr("zero_")(); }
  int64_t read_fault(void* buffer, void* /*stream*/) const override {
    return nb::cast<int64_t>(tensor_in(buffer).attr("item")());
  }

 private:
  nb::callable compile_shader_;
};

}  // namespace

void bind_devices(nb::module_& module) {
  constexpr auto kept = nb::rv_policy::reference;
  module.attr("TARGETS") = std::vector<std::string>(std::begin(kTargetNames), std::end(kTargetNames));
  nb::class_<Device>(module, "Device").def_prop_ro("description", &Device::description);
  module.def("cpu_device", cpu_device, kept);
  module.def("cuda_device", cuda_device, kept);
  module.def("opencl_device", opencl_device, kept);
  module.def("cuda_device_count", cuda_device_count);
  module.def("opencl_device_count", opencl_device_count);
  module.def(
      "metal_device",
      [](nb::callable compile_shader) -> const Device& { return *new MetalDevice(std::move(compile_shader)); }, kept);
  module.def("model_gpu", [](int target) -> Device* { return new ModelGpu(static_cast<Target>(target)); });
  module.def("compile_cuda", [](const std::string& source, int capability) {
    const std::string binary = compile_cuda(source, capability);
    return nb::bytes(binary.data(), binary.size());
  });
}

}  // namespace millpond
