#include "ops/call.h"

#include "expr/index.h"
#include "expr/value.h"
#include "graph/arguments.h"

namespace millpond {

bool Call::has(std::string_view name) const {
  const auto found = call_.arguments.find(name);
  return found != call_.arguments.end() && !std::holds_alternative<std::monostate>(found->second.held);
}

const Argument& Call::argument(std::string_view name) const {
  if (!has(name)) refuse("Expected the argument {}, but got none.", name);
  return call_.arguments.find(name)->second;
}

const Result* Call::result_of(const Argument& argument) const {
  const auto* value = std::get_if<Value>(&argument.held);
  if (value == nullptr) return nullptr;
  const Results& results = results_[value->node];
  if (value->result >= count(results))
    refuse("Expected one of {} results, but got {}.", results.size(), to_string(argument));
  return &results[value->result];
}

const Tensor* Call::as_tensor(const Argument& argument) const { return std::get_if<Tensor>(result_of(argument)); }

const Tensor& Call::tensor(std::string_view name) const {
  const Tensor* found = as_tensor(argument(name));
  if (found == nullptr) refuse("Expected {} to be a tensor, but got {}.", name, to_string(argument(name)));
  return *found;
}

std::vector<Tensor> Call::tensors(std::string_view name) const {
  const auto* list = std::get_if<Argument::List>(&argument(name).held);
  const auto is_tensor = [&](const Argument& item) { return as_tensor(item) != nullptr; };
  if (list == nullptr || list->empty() || !std::ranges::all_of(*list, is_tensor)) {
    refuse("Expected {} to be a list of tensors, but got {}.", name, to_string(argument(name)));
  }
  std::vector<Tensor> found;
  for (const Argument& item : *list) found.push_back(*as_tensor(item));
  return found;
}

Expr Call::as_integer(std::string_view name, const Argument& argument) const {
  if (const auto* number = std::get_if<int64_t>(&argument.held))
    return std::clamp(*number, 1 - kUnbounded, kUnbounded - 1);
  if (const auto* size = std::get_if<Expr>(result_of(argument))) return *size;
  refuse("Expected {} to hold integers, but got {}.", name, to_string(argument));
}

Exprs Call::integers(std::string_view name) const {
  if (!has(name)) return {};
  const auto* list = std::get_if<Argument::List>(&argument(name).held);
  if (list == nullptr) return {integer(name)};
  Exprs found;
  for (const Argument& item : *list) found.push_back(as_integer(name, item));
  return found;
}

Exprs Call::sizes(std::string_view name) const {
  Exprs given = integers(name);
  if (count(given) > kMaxRank || std::ranges::any_of(given, [&](Expr size) { return shapes_.holds(below(size, 0)); }))
    refuse("Expected {} to be at most {} sizes of at least 0, but got {}.", name, kMaxRank, hints(given));
  return given;
}

Expr Call::scalar(std::string_view name, Type type) const {
  const Argument& given = argument(name);
  if (const auto* number = std::get_if<double>(&given.held)) return constant(type, *number);
  if (const auto* number = std::get_if<int64_t>(&given.held)) return millpond::integer(type, *number);
  if (const auto* truth = std::get_if<bool>(&given.held)) return cast(type, boolean(*truth));
  const Tensor* held = as_tensor(given);
  return cast(type, held != nullptr && held->rank() == 0 ? held->value : integer(name));
}

double Call::real(std::string_view name, double otherwise) const {
  if (!has(name)) return otherwise;
  const auto* number = std::get_if<double>(&argument(name).held);
  return number != nullptr ? *number : static_cast<double>(shapes_.fix(integer(name)));
}

bool Call::flag(std::string_view name, bool otherwise) const {
  if (!has(name)) return otherwise;
  const auto* truth = std::get_if<bool>(&argument(name).held);
  return truth != nullptr ? *truth : shapes_.fix(integer(name)) != 0;
}

std::string Call::word(std::string_view name) const {
  const auto* found = has(name) ? std::get_if<std::string>(&argument(name).held) : nullptr;
  return found != nullptr ? *found : "";
}

DType Call::dtype(DType otherwise) const {
  if (!has("dtype")) return otherwise;
  const auto* found = std::get_if<DType>(&argument("dtype").held);
  if (found == nullptr) refuse("Expected a dtype, but got {}.", to_string(argument("dtype")));
  return *found;
}

int Call::wrap_axis(Expr given, int rank) const {
  const int64_t number = shapes_.fix(given);
  if (number < -rank || number >= rank) refuse("Expected an axis from {} to {}, but got {}.", -rank, rank - 1, number);
  return static_cast<int>(number < 0 ? number + rank : number);
}

Tensor Call::add_stage(DType dtype, Exprs sizes, decltype(Stage::body) body) const {
  const int stage = loops().add({.op = op(), .dtype = dtype, .sizes = sizes, .body = std::move(body)});
  const Expr value = loops().read(stage, axes(count(sizes)));
  return {.dtype = dtype, .sizes = std::move(sizes), .value = value};
}

Buffer Call::fault_buffer(const Exprs& sizes, Expr limit) const {
  const int slot = lowered_.inputs + count(lowered_.allocations);
  lowered_.allocations.push_back(
      {.dtype = DType::I64, .sizes = {1}, .strides = {1}, .fault_op = op(), .fault_limit = limit});
  return {.slot = slot, .dtype = DType::I64, .sizes = sizes, .strides = Exprs(sizes.size(), 0), .offset = 0, .span = 1};
}

void Call::require_sizes(std::string_view name, const Exprs& expected) const {
  const Exprs& given = tensor(name).sizes;
  if (!std::ranges::equal(given, expected, [&](Expr a, Expr b) { return shapes_.equal(a, b); })) {
    refuse("Expected {} of shape {}, but got {}.", name, hints(expected), hints(given));
  }
}

}  // namespace millpond
