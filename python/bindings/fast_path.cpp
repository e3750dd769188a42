// Small pools take less time than the Python that decides how to run them. This remembers the decision.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "torch.h"

namespace millpond {
namespace {

constexpr size_t kMaxRemembered = 4096;

/// False if the value is not made of plain numbers and words.
bool flatten(nb::handle value, Signature& key) {
  PyObject* object = value.ptr();
  key.push_back(reinterpret_cast<intptr_t>(Py_TYPE(object)));
  if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
    const Operands items = items_of(value);
    key.push_back(count(items));
    return std::ranges::all_of(items, [&](PyObject* item) { return flatten(item, key); });
  }
  int overflow = 0;
  if (PyLong_Check(object)) {
    key.push_back(PyLong_AsLongLongAndOverflow(object, &overflow));
  } else if (PyFloat_CheckExact(object)) {
    key.push_back(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
  } else if (PyUnicode_CheckExact(object)) {
    key.push_back(PyObject_Hash(object));
  } else {
    return value.is_none();
  }
  return overflow == 0;
}

/// Tells whether anything in PyTorch needs to see what is done with a tensor.
struct Watchers {
  /// Each returns something true while it is at work.
  std::vector<nb::object> modes;
  nb::object is_grad_enabled;
  nb::object forward_ad;
  nb::object level = interned("_current_level");
  nb::object dtype = interned("dtype");
  nb::object requires_grad = interned("requires_grad");

  bool ignore(nb::handle tensor) const {
    return tensor.type().is(torch->tensor_type) &&
           std::ranges::any_of(torch->dtypes,
                               [own = nb::getattr(tensor, dtype)](nb::handle known) { return known.is(own); }) &&
           (tensor.attr(requires_grad).is(Py_False) || is_grad_enabled().is(Py_False)) &&
           std::ranges::none_of(modes, [](nb::handle mode) { return PyObject_IsTrue(mode().ptr()) != 0; }) &&
           nb::cast<int>(forward_ad.attr(level)) < 0;
  }
};

class FastPath {
 public:
  FastPath(Watchers watchers, nb::callable decide, nb::callable general)
      : watchers_(std::move(watchers)), decide_(std::move(decide)), general_(std::move(general)) {}

  nb::object operator()(nb::handle first, nb::handle tensor, const nb::args& settings) {
    const std::optional<Decision> decision =
        watchers_.ignore(tensor) ? decision_for(first, tensor, settings) : std::nullopt;
    if (!decision) return general_(first, tensor, *settings);
    const auto& [program, sizes] = *decision;
    absl::InlinedVector<PyObject*, 4> operands{tensor.ptr()};
    std::ranges::copy(items_of(sizes), std::back_inserter(operands));
    try {
      const nb::list outputs = run_on_tensors(*nb::inst_ptr<BoundProgram>(program), operands);
      return outputs.size() == 1 ? nb::object(outputs[0]) : nb::tuple(outputs);
    } catch (const UserError&) {
      // The general way takes more kinds of tensors, and has the last word on what is an error.
      return general_(first, tensor, *settings);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return general_(first, tensor, *settings);
    }
  }

 private:
  /// A Program, and the sizes that it takes after the tensor.
  using Decision = std::tuple<nb::object, nb::tuple>;

  std::optional<Decision> decision_for(nb::handle first, nb::handle tensor, const nb::args& settings) {
    key_.clear();
    if ((PyTuple_Check(first.ptr()) && !flatten(first, key_)) || !flatten(settings, key_)) return std::nullopt;
    if (const auto found = decisions_.find(key_); found != decisions_.end()) return found->second;
    // Other threads may run while Python decides.
    Signature key = key_;
    auto decision = nb::cast<std::optional<Decision>>(decide_(first, tensor, *settings));
    if (decisions_.size() == kMaxRemembered) decisions_.clear();
    if (decision) decisions_.insert_or_assign(std::move(key), *decision);
    return decision;
  }

  Watchers watchers_;
  nb::callable decide_;
  nb::callable general_;
  Signature key_;
  std::unordered_map<Signature, Decision, IntegersHash> decisions_;
};

}  // namespace

void bind_fast_path(nb::module_& module) {
  module.def("fast_path", [](std::vector<nb::object> modes, nb::object is_grad_enabled, nb::object forward_ad,
                             nb::callable decide, nb::callable general) {
    auto path =
        std::make_shared<FastPath>(Watchers{std::move(modes), std::move(is_grad_enabled), std::move(forward_ad)},
                                   std::move(decide), std::move(general));
    return nb::cpp_function([path](nb::handle first, nb::handle tensor, const nb::args& settings) {
      return (*path)(first, tensor, settings);
    });
  });
}

}  // namespace millpond
