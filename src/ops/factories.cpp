// Tensors that are made from numbers alone.
#include "expr/index.h"
#include "expr/value.h"
#include "ops/registry.h"

namespace millpond {
namespace {

Results filled(const Call& call, int number) {
  const DType dtype = call.dtype(call.has("self") ? call.tensor("self").dtype : DType::F32);
  const Exprs sizes = call.has("size") || !call.has("self") ? call.sizes("size") : call.tensor("self").sizes;
  const Type type = compute_type(dtype);
  Expr value = integer(type, number);
  for (const char* name : {"fill_value", "s", "value"}) {
    if (call.has(name)) value = call.scalar(name, type);
  }
  return {Tensor{.dtype = dtype, .sizes = sizes, .value = round_to(dtype, value)}};
}

Results arange(const Call& call) {
  const DType dtype = call.dtype(DType::I64);
  const Expr start = call.has("start") ? call.integer("start") : 0;
  const int64_t step = call.has("step") ? call.shapes().fix(call.integer("step")) : 1;
  if (step == 0) call.refuse("Expected a step other than 0, but got 0.");
  const Expr length = ceil_div((call.integer("end") - start) * (step > 0 ? 1 : -1), std::abs(step));
  const Expr size = call.shapes().holds(at_least(length, 1)) ? length : 0;
  return {Tensor{.dtype = dtype, .sizes = {size}, .value = round_to(dtype, start + axis(0) * step)}};
}

}  // namespace

void register_factories(Registry& ops) {
  for (const char* name :
       {"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "scalar_tensor", "fill"}) {
    ops[name] = {.lower = [](const Call& call) { return filled(call, 0); }};
  }
  for (const char* name : {"ones", "ones_like", "new_ones"}) {
    ops[name] = {.lower = [](const Call& call) { return filled(call, 1); }};
  }
  ops["arange"] = {.lower = arange};
}

}  // namespace millpond
