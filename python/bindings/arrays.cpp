// Calls on NumPy's arrays, and on any others that speak DLPack.
#include <nanobind/ndarray.h>

#include <bit>

#include "bindings.h"
#include "support/check.h"

namespace millpond {
namespace {

using Input = nb::ndarray<nb::ro>;

DLTensor describe(const Input& array) {
  return {.data = const_cast<void*>(array.data()),
          .device = {static_cast<DLDeviceType>(array.device_type()), array.device_id()},
          .ndim = static_cast<int>(array.ndim()),
          .dtype = std::bit_cast<DLDataType>(array.dtype()),
          .shape = const_cast<int64_t*>(array.shape_ptr()),
          .strides = const_cast<int64_t*>(array.stride_ptr())};
}

/// `host_bytes` makes a byte array in host memory. Arrays on a GPU use the default stream, as DLPack assumes.
template <typename Kind>
nb::list run_on_arrays(BoundProgram& program, const nb::callable& host_bytes, const nb::list& arrays,
                       const nb::tuple& sizes) {
  DlpackCall call(program.name);
  std::vector<Input> inputs;
  for (const nb::handle array : arrays) {
    if (!nb::try_cast(array, inputs.emplace_back(), false)) {
      throw nb::type_error(fmt::format("[{}] Expected an array that DLPack can describe, but got {}.", program.name,
                                       nb::inst_name(array).c_str())
                               .c_str());
    }
    call.add(describe(inputs.back()));
  }
  for (const nb::handle size : sizes) call.add(program.size_from(size));
  const Device& device = call.device();
  const std::shared_ptr<const Launches> launches = program.launches_for(device, call.signature);
  std::vector<nb::object> owners;
  for (const TensorLayout& layout : launches->allocations) {
    if (device.target() == Target::Cpu) {
      size_t room = layout.bytes() + kLineBytes;
      void* data = nb::cast<nb::ndarray<>>(owners.emplace_back(host_bytes(room))).data();
      call.slots.push_back(std::align(kLineBytes, layout.bytes(), data, room));
      continue;
    }
    auto* memory = new std::shared_ptr<void>(device.allocate(layout.bytes(), nullptr));
    owners.push_back(
        nb::capsule(memory, [](void* held) noexcept { delete static_cast<std::shared_ptr<void>*>(held); }));
    call.slots.push_back(memory->get());
  }
  if (!program.run(*launches, device, call, nullptr)) return run_on_arrays<Kind>(program, host_bytes, arrays, sizes);
  device.synchronize(nullptr);
  nb::list outputs;
  for (int i = 0; i < count(program.plans.graph().outputs()); ++i) {
    const TensorLayout& layout = launches->allocations[i];
    const std::vector<size_t> shape(layout.sizes.begin(), layout.sizes.end());
    outputs.append(nb::ndarray<Kind>(call.slots[inputs.size() + i], shape.size(), shape.data(), owners[i],
                                     layout.strides.data(),
                                     std::bit_cast<nb::dlpack::dtype>(dlpack_dtype(layout.dtype)),
                                     call.place().device_type, call.place().device_id));
  }
  return outputs;
}

}  // namespace

void bind_arrays(nb::class_<BoundProgram>& program) {
  program.def("on_numpy", run_on_arrays<nb::numpy>);
  program.def("on_dlpack", run_on_arrays<nb::array_api>);
}

}  // namespace millpond
