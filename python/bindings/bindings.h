#pragma once

#include <nanobind/nanobind.h>

#include "runtime/dlpack_call.h"
#include "runtime/plan_cache.h"

namespace millpond {

namespace nb = nanobind;

struct BoundProgram {
  BoundProgram(std::string name, Graph graph, const Device* device, bool fixes_first_call)
      : name(std::move(name)), device(device), plans(std::move(graph), fixes_first_call) {}

  int64_t size_from(nb::handle given) const;
  /// These release the GIL where they may take long.
  std::shared_ptr<const Launches> launches_for(const Device& chosen, const Signature& signature);
  /// False if the call must be made again.
  [[nodiscard]] bool run(const Launches& launches, const Device& chosen, const DlpackCall& call, void* stream);

  std::string name;
  /// Null: wherever the tensors are.
  const Device* device;
  PlanCache plans;
};

void bind_fast_path(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_tensors(nb::module_& module, nb::class_<BoundProgram>& program);
void bind_arrays(nb::class_<BoundProgram>& program);

}  // namespace millpond
