#include "ops/inputs.h"

#include <numeric>

#include "expr/index.h"
#include "expr/value.h"

namespace millpond {
namespace {

constexpr int64_t kMaxSize = int64_t{1} << 48;
/// From here on, a few interleaved channels are worth a kernel of their own.
constexpr int64_t kLargeTensor = 1 << 16;

/// Axes from innermost to outermost. An axis of size 1 could go anywhere, so it goes where its stride fits.
std::vector<int> innermost_first(const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides) {
  std::vector<int> order(sizes.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](int d) { return std::pair(std::abs(strides[d]), sizes[d] > 1); });
  return order;
}

}  // namespace

Expr InputReader::next_number() {
  if (finished()) refuse("run", "Expected an argument for every input of the graph, but got too few.");
  return symbol(next_++, {});
}

Expr InputReader::size_from(Expr number, int name, int64_t likely_multiple) {
  const int64_t hint = shapes_.hint(number);
  if (name == kFixed || lowered_.options.fix_sizes || hint <= 0 || hint > kMaxSize) return shapes_.fix(number);
  const auto named = named_sizes_.find(name);
  if (named != named_sizes_.end() && shapes_.happen_to_be_equal(number, named->second)) return named->second;
  shapes_.holds(both(at_least(number, 1), at_least(kMaxSize, number)));
  Expr size = symbol(number->value, {1, kMaxSize});
  if (likely_multiple > 1 && shapes_.equal(modulo(size, likely_multiple), 0)) {
    size = floor_div(symbol(number->value, {likely_multiple, kMaxSize}), likely_multiple) * likely_multiple;
  }
  if (name >= 0) named_sizes_[name] = size;
  return size;
}

Exprs InputReader::strides_from(const Exprs& given, const Exprs& sizes, const std::vector<int>& order) {
  Exprs strides(given.size());
  Expr dense = 1;
  for (const int d : order) {
    if (sizes[d]->range.hi <= 1) {
      strides[d] = 0;
      continue;
    }
    const Expr is_dense = either(index_equal(given[d], dense), index_equal(sizes[d], 1));
    if (shapes_.hint(is_dense) != 0) {
      shapes_.holds(is_dense);
      strides[d] = dense;
    } else if (std::ranges::all_of(sizes, is_constant) || std::abs(shapes_.hint(given[d])) <= 4) {
      strides[d] = shapes_.fix(given[d]);
    } else if (shapes_.holds(at_least(given[d], 1))) {
      strides[d] = symbol(given[d]->value, {.lo = 1});
    } else {
      shapes_.holds(below(given[d], 0));
      strides[d] = symbol(given[d]->value, {.hi = -1});
    }
    if (strides[d]->range.lo > 0) dense = strides[d] * sizes[d];
  }
  return strides;
}

Tensor InputReader::read_tensor(const std::vector<int>& size_names) {
  const int64_t rank = shapes_.fix(next_number());
  if (rank > kMaxRank) refuse("run", "Expected a tensor of at most {} axes, but got {}.", kMaxRank, rank);
  const auto dtype = static_cast<DType>(shapes_.fix(next_number()));
  const Expr alignment = next_number();
  const bool aligned = lowered_.options.is_for_gpu && shapes_.fix(alignment) != 0;
  Exprs sizes(rank);
  Exprs given_strides(rank);
  for (Expr& size : sizes) size = next_number();
  for (Expr& stride : given_strides) stride = next_number();

  const std::vector<int64_t> size_hints = shapes_.hints(sizes);
  const int64_t elements = shapes_.hint(product(sizes));
  const std::vector<int> order = innermost_first(size_hints, shapes_.hints(given_strides));
  const auto innermost = std::ranges::find_if(order, [&](int d) { return size_hints[d] > 1; });
  for (int d = 0; d < rank; ++d) {
    // Only channels are asked: they seldom change between calls, so the guard seldom costs a second kernel.
    const bool is_channels = innermost != order.end() && d == *innermost && d == 1 && rank > 2;
    const int64_t multiple = !is_channels          ? 1
                             : aligned             ? std::min(kAlignment / size_of(dtype), 8)
                             : size_of(dtype) <= 2 ? 2
                                                   : 1;
    const bool is_pixel = innermost != order.end() && d == *innermost && size_hints[d] <= 4 && elements >= kLargeTensor;
    sizes[d] = size_from(sizes[d], is_pixel ? kFixed : size_names[std::min(d, count(size_names) - 1)], multiple);
  }

  // A negative stride is a flipped view of a buffer that begins at the lowest address.
  Buffer buffer{.slot = next_slot_++, .dtype = dtype, .sizes = sizes, .offset = 0, .span = 1, .aligned = aligned};
  buffer.strides = strides_from(given_strides, sizes, order);
  Exprs coordinates = axes(static_cast<int>(rank));
  for (int d = 0; d < rank; ++d) {
    if (buffer.strides[d]->range.hi < 0) {
      buffer.strides[d] = -buffer.strides[d];
      coordinates[d] = sizes[d] - 1 - coordinates[d];
    }
    buffer.span = buffer.span + (sizes[d] - 1) * buffer.strides[d];
  }
  if (is_false(product(sizes))) buffer.span = 0;
  const int stage = lowered_.loops.add({.dtype = dtype, .sizes = sizes, .body = std::move(buffer)});
  return {
      .dtype = dtype, .sizes = sizes, .value = lowered_.loops.read(stage, coordinates), .given_strides = given_strides};
}

Result InputReader::read(const Graph::Input& input) {
  if (input.is_tensor) return read_tensor(input.size_names);
  return size_from(next_number(), input.size_names[0], 1);
}

}  // namespace millpond
