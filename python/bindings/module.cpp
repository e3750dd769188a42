#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "runtime/disk_cache.h"
#include "runtime/stats.h"
#include "support/check.h"

namespace millpond {

int64_t BoundProgram::size_from(nb::handle given) const {
  int64_t size = 0;
  if (!nb::try_cast(given, size))
    refuse(name, "Expected sizes that are 64-bit integers, but got {}.", nb::repr(given).c_str());
  return size;
}

std::shared_ptr<const Launches> BoundProgram::launches_for(const Device& chosen, const Signature& signature) {
  if (std::shared_ptr<const Launches> found = plans.find(chosen, signature)) return found;
  const nb::gil_scoped_release released;
  return plans.prepare(chosen, signature);
}

bool BoundProgram::run(const Launches& launches, const Device& chosen, const DlpackCall& call, void* stream) {
  constexpr double brief = 2e4;
  std::optional<nb::gil_scoped_release> released;
  if (chosen.target() != Target::Metal && (chosen.target() != Target::Cpu || launches.cost >= brief))
    released.emplace();
  if (launches.run(call.slots.data(), stream)) return true;
  plans.lose_bet(chosen, call.signature);
  return false;
}

}  // namespace millpond

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace millpond;
  using namespace nb::literals;
  nb::set_leak_warnings(false);
  module.attr("__version__") = MILLPOND_VERSION;
  // PyTorch raises the first for bad arguments, and NumPy's users expect the second.
  const nb::exception<UserError> user_error(
      module, "ArgumentError", nb::make_tuple(nb::handle(PyExc_RuntimeError), nb::handle(PyExc_ValueError)));
  const nb::exception<DeviceError> device_error(module, "DeviceError", PyExc_RuntimeError);
  const nb::exception<InternalError> internal_error(module, "InternalError", PyExc_RuntimeError);

  bind_graph(module);
  bind_devices(module);
  nb::class_<BoundProgram> program(module, "Program");
  program.def(nb::init<std::string, Graph, const Device*, bool>(), "name"_a, "graph"_a, "device"_a.none(),
              "fixes_first_call"_a, nb::keep_alive<1, 4>());
  bind_tensors(module, program);
  bind_arrays(program);
  bind_fast_path(module);

  module.def("cache_directory", [] { return DiskCache::default_directory().string(); });
  module.def("cache_is_usable", [] { return DiskCache().is_usable(); });
  module.def("compiled", [] { return counters.compiled.load(); });
  module.def("launched", [] { return std::vector<int64_t>(counters.launched.begin(), counters.launched.end()); });
  module.def("reset_counters", [] {
    counters.compiled = 0;
    for (std::atomic<int64_t>& launched : counters.launched) launched = 0;
  });
}
