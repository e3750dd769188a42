// Ops that take their coordinates from a tensor. Every index is checked.
#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "ops/registry.h"
#include "ops/tensors.h"

namespace millpond {
namespace {

/// The index must have the rank of `other`, and be no larger on any axis but `except`.
void check_index(const Call& call, const Tensor& other, int except) {
  const Tensor& index = call.tensor("index");
  if (index.dtype != DType::I64 && index.dtype != DType::I32) {
    call.refuse("Expected an int64 or int32 index, but got {}.", name_of(index.dtype));
  }
  bool fits = index.rank() == other.rank();
  for (int d = 0; fits && d < index.rank(); ++d)
    fits = d == except || call.shapes().holds(at_least(other.sizes[d], index.sizes[d]));
  if (!fits)
    call.refuse("Expected an index no larger than {}, but got {}.", call.hints(other.sizes), call.hints(index.sizes));
}

Results scatter_add(const Call& call) {
  const Tensor& base = call.tensor("self");
  const Tensor& source = call.tensor("src");
  const int along = call.axis_argument("dim", base.rank());
  if (source.dtype != base.dtype)
    call.refuse("Expected src of dtype {}, but got {}.", name_of(base.dtype), name_of(source.dtype));
  if (is_false(product(call.tensor("index").sizes))) return {base};
  check_index(call, base, along);
  check_index(call, source, -1);
  return {scatter(call, base, along, call.tensor("index"), source.value, true)};
}

Results gather(const Call& call) {
  const Tensor& x = call.tensor("self");
  const Tensor& index = call.tensor("index");
  const int along = call.axis_argument("dim", x.rank());
  check_index(call, x, along);
  const Expr target = cast(Type::I64, index.value);
  const Expr valid =
      both(compare(Op::LessEqual, integer(Type::I64, 0), target), less(target, cast(Type::I64, x.sizes[along])));
  call.loops().outputs.push_back({call.fault_buffer(index.sizes, x.sizes[along]), encode_fault(target), negate(valid)});
  Exprs coordinates = axes(x.rank());
  coordinates[along] = cast(Type::Index, select(valid, target, integer(Type::I64, 0)));
  return {view_of(x, index.sizes, coordinates)};
}

}  // namespace

Tensor scatter(const Call& call, const Tensor& base, int along, const Tensor& index, Expr source, bool adds, Expr mask,
               std::optional<Reach> reach) {
  // Booleans are summed as integers, which scratch memory can hold.
  const DType dtype = base.dtype == DType::Bool ? DType::I32 : base.dtype;
  Scatter body{.axis = along,
               .adds = adds,
               .initial = cast(compute_type(dtype), base.value),
               .source_sizes = index.sizes,
               .target = cast(Type::I64, index.value),
               .value = cast(compute_type(dtype), source),
               .mask = mask ? mask : boolean(true),
               .reach = reach};
  if (!mask) body.fault = call.fault_buffer(index.sizes, base.sizes[along]);
  if (!mask && is_false(base.sizes[along]) && call.shapes().hint(product(index.sizes)) > 0) {
    call.refuse("Expected an output with room for the indices, but got shape {}.", call.hints(base.sizes));
  }
  Tensor result = call.add_stage(dtype, base.sizes, std::move(body));
  result.dtype = base.dtype;
  result.value = cast(compute_type(base.dtype), result.value);
  return result;
}

void register_indexing(Registry& ops) {
  ops["scatter_add"] = {.lower = scatter_add};
  ops["gather"] = {.lower = gather};
}

}  // namespace millpond
