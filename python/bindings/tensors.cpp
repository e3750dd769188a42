// Calls on PyTorch's tensors, with PyTorch's allocator, threads and streams, and no link against it.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "runtime/compiler.h"
#include "torch.h"

namespace millpond {
namespace {

DLTensor describe(nb::handle tensor) {
  DLTensor description{};
  if (torch->exchange->describe(tensor.ptr(), &description) != 0) throw nb::python_error();
  return description;
}

nb::object tuple_of(const std::vector<int64_t>& numbers) {
  nb::object tuple = nb::steal(PyTuple_New(count(numbers)));
  for (int i = 0; i < count(numbers); ++i) PyTuple_SET_ITEM(tuple.ptr(), i, PyLong_FromLongLong(numbers[i]));
  return tuple;
}

/// glibc maps so large a tensor afresh, and faulting in its small pages takes longer than the pool. NumPy does the
/// same.
void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t page = 2 << 20;
  if (bytes >= 32 << 20 && std::align(page, page, data, bytes) != nullptr)
    madvise(data, bytes / page * page, MADV_HUGEPAGE);
#endif
}

class TensorCall {
 public:
  TensorCall(BoundProgram& program, Operands arguments) : program_(program), call_(program.name) {
    tensors_.reserve(8);
    for (const nb::handle argument : arguments) {
      if (!PyObject_TypeCheck(argument.ptr(), reinterpret_cast<PyTypeObject*>(torch->tensor_type.ptr()))) {
        call_.add(program.size_from(argument));
        continue;
      }
      nb::object tensor = nb::borrow(argument);
      DLTensor description = describe(tensor);
      // Lazy negations and lazy zeros do not hold their values in memory.
      if (description.data == nullptr || tensor.attr(torch->is_neg)().is(Py_True)) {
        tensor = tensor.attr("clone")();
        description = describe(tensor);
      }
      call_.add(description);
      tensors_.push_back(std::move(tensor));
    }
  }

  const Device& device() const { return program_.device != nullptr ? *program_.device : call_.device(); }
  const Signature& signature() const { return call_.signature; }

  nb::list run() {
    const Device& chosen = device();
    const std::shared_ptr<const Launches> launches = program_.launches_for(chosen, call_.signature);
    nb::list outputs;
    for (const TensorLayout& layout : launches->allocations) {
      const nb::object& tensor = tensors_.emplace_back(allocate(layout));
      call_.slots.push_back(describe(tensor).data);
      if (call_.place().device_type == kDLCPU) ask_for_huge_pages(call_.slots.back(), layout.bytes());
      if (outputs.size() < program_.plans.graph().outputs().size()) outputs.append(tensor);
    }
    if (chosen.target() == Target::Metal)
      std::ranges::transform(tensors_, call_.slots.begin(), [](const nb::object& tensor) { return tensor.ptr(); });
    void* stream = nullptr;
    if (chosen.target() == Target::Cuda &&
        torch->exchange->current_stream(kDLCUDA, call_.place().device_id, &stream) != 0)
      throw nb::python_error();
    if (program_.run(*launches, chosen, call_, stream)) return outputs;
    outputs.clear();
    tensors_.resize(tensors_.size() - launches->allocations.size());
    call_.slots.resize(tensors_.size());
    return run();
  }

 private:
  nb::object allocate(const TensorLayout& layout) const {
    using namespace nb::literals;
    const nb::object& dtype = torch->dtypes[static_cast<int>(layout.dtype)];
    const DLDeviceType place = call_.place().device_type;
    if (place == kDLCPU) return torch->empty_on_cpu(tuple_of(layout.sizes), tuple_of(layout.strides), dtype);
    if (place == kDLCUDA && !torch->empty_on_cuda.is_none())
      return torch->empty_on_cuda(tuple_of(layout.sizes), tuple_of(layout.strides), dtype);
    return torch->empty_strided(tuple_of(layout.sizes), tuple_of(layout.strides), "dtype"_a = dtype,
                                "device"_a = tensors_[0].attr("device"));
  }

  BoundProgram& program_;
  DlpackCall call_;
  std::vector<nb::object> tensors_;
};

}  // namespace

nb::list run_on_tensors(BoundProgram& program, Operands operands) {
  if (!torch->profiler.attr(torch->is_profiling).is(Py_True)) return TensorCall(program, operands).run();
  const nb::object range = torch->record_function("millpond::" + program.name);
  range.attr("__enter__")();
  nb::list outputs = TensorCall(program, operands).run();
  range.attr("__exit__")(nb::none(), nb::none(), nb::none());
  return outputs;
}

void bind_tensors(nb::module_& module, nb::class_<BoundProgram>& program) {
  using namespace nb::literals;
  module.def(
      "use_torch",
      [](const nb::object& tensor_type, std::vector<nb::object> dtypes, nb::object empty_on_cpu,
         nb::object empty_on_cuda, nb::object empty_strided, nb::object profiler, nb::object record_function,
         uintptr_t parallel_for) {
        const nb::capsule exchange = tensor_type.attr("__dlpack_c_exchange_api__");
        torch = new Torch{tensor_type,
                          static_cast<const ExchangeApi*>(exchange.data()),
                          std::move(dtypes),
                          std::move(empty_on_cpu),
                          std::move(empty_on_cuda),
                          std::move(empty_strided),
                          std::move(profiler),
                          std::move(record_function)};
        use_threads(reinterpret_cast<ParallelFor>(parallel_for));  // NOLINT(performance-no-int-to-ptr)
      },
      "tensor_type"_a, "dtypes"_a, "empty_on_cpu"_a, "empty_on_cuda"_a.none(), "empty_strided"_a, "profiler"_a,
      "record_function"_a, "parallel_for"_a);
  program.def("on_tensors", [](BoundProgram& bound, const nb::args& arguments) {
    return run_on_tensors(bound, items_of(arguments));
  });
  program.def(
      "explain",
      [](BoundProgram& bound, const Device* device, bool stages, bool code, const nb::args& arguments) {
        const TensorCall call(bound, items_of(arguments));
        return explain(bound.plans.graph(), call.signature(), device != nullptr ? *device : call.device(), stages,
                       code);
      },
      "device"_a.none(), "stages"_a, "code"_a, "arguments"_a);
}

}  // namespace millpond
