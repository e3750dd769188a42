#include "codegen/gpu_printer.h"
#include "runtime/device.h"

namespace millpond {

ModelGpu::ModelGpu(Target target) : Device(target) {
  machine_ = {.is_gpu = true,
              .processors = 16,
              .max_threads = 256,
              .shared_bytes_per_group = 32 << 10,
              .shared_bytes_per_processor = 64 << 10};
  if (target == Target::Cuda) {
    machine_ = {.is_gpu = true,
                .processors = 132,
                .max_threads = 1024,
                .has_pairs = true,
                .shared_bytes_per_group = 227 << 10,
                .shared_bytes_per_processor = 228 << 10};
  }
  has_float64_ = target != Target::Metal;
  description_ = kTargetNames[static_cast<int>(target)];
}

Source ModelGpu::translate(const Kernel& kernel) const {
  const Dialect* const dialects[] = {nullptr, &kCuda, &kOpenCl, &kMetal};
  return {.text = print_gpu_kernel(kernel, *dialects[static_cast<int>(target_)], machine_.shared_bytes_per_group)};
}

}  // namespace millpond
