#include "ops/pool_geometry.h"

#include <numeric>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "graph/arguments.h"
#include "ops/tensors.h"

namespace millpond {
namespace {

/// One value for each pooled axis, from one for all or one for each.
Exprs per_axis(const Call& call, std::string_view name, int rank, int64_t least) {
  Exprs values = call.integers(name);
  if (count(values) != 1 && count(values) != rank) {
    call.refuse("Expected {} to be one integer or {} of them, but got {}.", name, rank, call.hints(values));
  }
  for (const Expr value : values) {
    if (!call.shapes().holds(both(at_least(value, least), at_least(INT32_MAX, value)))) {
      call.refuse("Expected {} from {} to {}, but got {}.", name, least, INT32_MAX, call.hints(values));
    }
  }
  values.resize(rank, values[0]);
  return values;
}

struct FixedWindow {
  Expr kernel;
  Expr stride;
  int64_t dilation = 1;
  Expr before = 0;
  Expr after = 0;

  Expr extent() const { return (kernel - 1) * dilation + 1; }
};

/// Padding is "same", "valid", or for each axis either one amount or a pair of them.
void read_padding(const Call& call, int rank, int i, Expr inputs, FixedWindow& w) {
  if (!call.has("padding") || call.word("padding") == "valid") return;
  if (call.word("padding") == "same") {
    const Expr total = max((ceil_div(inputs, w.stride) - 1) * w.stride + w.extent() - inputs, 0);
    w.before = floor_div(total, 2);
    w.after = total - w.before;
    return;
  }
  const Argument* given = &call.argument("padding");
  if (const auto* list = std::get_if<Argument::List>(&given->held)) {
    if (count(*list) != 1 && count(*list) != rank) {
      call.refuse("Expected padding for one axis or for {}, but got {}.", rank, to_string(*given));
    }
    given = &(*list)[std::min(i, count(*list) - 1)];
  }
  const auto* pair = std::get_if<Argument::List>(&given->held);
  const bool two_sided = pair != nullptr && pair->size() == 2;
  w.before = call.as_integer("padding", two_sided ? pair->front() : *given);
  w.after = call.as_integer("padding", two_sided ? pair->back() : *given);
  const bool by_kernel = call.flag("torch_rules") || w.dilation == 1;
  const Expr most = two_sided ? w.extent() - 1 : floor_div(by_kernel ? w.kernel : w.extent(), 2);
  for (const Expr amount : {w.before, w.after}) {
    if (!call.shapes().holds(both(non_negative(amount), at_least(most, amount)))) {
      const char* reason = two_sided ? "less than the window" : "half the kernel";
      call.refuse("Expected padding from 0 to {} ({}) on pooled axis {}, but got {}.", call.shapes().hint(most), reason,
                  i, call.shapes().hint(amount));
    }
  }
}

/// How many of the window's taps lie in `[low, high)`.
Expr taps_within(const Window& window, Expr low, Expr high) {
  return min(window.taps, ceil_div(high - window.start, window.step)) -
         max(0, ceil_div(low - window.start, window.step));
}

PoolAxis fixed_axis(int number, Expr inputs, Expr outputs, const FixedWindow& w) {
  const Expr here = axis(number);
  PoolAxis a{
      .inputs = inputs, .outputs = outputs, .divisor = w.kernel, .extent = w.extent(), .padded = !is_false(w.before)};
  a.forward = {
      .axis = number, .start = here * w.stride - w.before, .taps = w.kernel, .max_taps = w.kernel, .step = w.dilation};
  a.stride = as_integer(w.stride).value_or(0);
  if (a.stride == 1) {
    a.backward = a.forward;
    a.backward.start = here + w.before - (w.extent() - 1);
  } else {
    const Expr last = floor_div(here + w.before, w.stride);
    const Expr first = w.extent() == w.stride ? last : floor_div(here + w.before - w.extent(), w.stride) + 1;
    a.backward = {.axis = number, .start = first, .taps = last - first + 1, .period = std::max<int64_t>(a.stride, 1)};
    a.backward.max_taps = w.extent() == w.stride ? 1 : ceil_div(w.extent(), w.stride);
  }
  return a;
}

void describe_fixed(const Call& call, const std::vector<int>& numbers, Pool& pool) {
  const int rank = pool.kind.rank;
  Shapes& shapes = call.shapes();
  const Exprs kernel = per_axis(call, "kernel_size", rank, 1);
  const Exprs stride = call.integers("stride").empty() ? kernel : per_axis(call, "stride", rank, 1);
  const Exprs dilation = call.has("dilation") ? per_axis(call, "dilation", rank, 1) : Exprs(rank, 1);
  const bool ceil_mode = call.flag("ceil_mode");
  pool.has_literal_window = true;
  for (const char* name : {"kernel_size", "stride"}) {
    if (call.has(name)) for_each_value(call.argument(name), [&](Value) { pool.has_literal_window = false; });
  }
  for (int i = 0; i < rank; ++i) {
    const Expr inputs = pool.input_sizes[numbers[i]];
    FixedWindow w{.kernel = kernel[i], .stride = stride[i], .dilation = shapes.fix(dilation[i])};
    if (w.dilation > 1) w.stride = shapes.fix(w.stride);
    read_padding(call, rank, i, inputs, w);
    const Expr room = inputs + w.before + w.after - w.extent();
    Expr outputs = floor_div(room, w.stride) + 1;
    // With ceil_mode, the last window must still start before the right padding.
    if (ceil_mode) outputs = min(ceil_div(room, w.stride) + 1, ceil_div(inputs + w.before, w.stride));
    const bool must_fit = call.flag("torch_rules") && pool.kind.averages && rank == 3;
    if (!shapes.holds(at_least(outputs, 1)) || (must_fit && !shapes.holds(at_least(inputs, w.kernel)))) {
      call.refuse("Expected a window that fits the input of size {} on pooled axis {}, but got one that spans {}.",
                  shapes.hint(inputs), i, shapes.hint(w.extent()));
    }
    PoolAxis a = fixed_axis(numbers[i], inputs, outputs, w);
    const bool counts_padding = call.flag("count_include_pad", true);
    if (counts_padding ? ceil_mode : ceil_mode || a.padded || !is_false(w.after)) {
      a.divisor =
          counts_padding ? taps_within(a.forward, -w.before, inputs + w.after) : taps_within(a.forward, 0, inputs);
      a.divisor = max(a.divisor, 1);
    }
    pool.axes.push_back(a);
  }
}

/// The bins `[floor(i * from / to), ceil((i + 1) * from / to))`. The bins that cover an input have the same form.
Window adaptive_window(int number, Expr from, Expr to) {
  const Expr start = floor_div(axis(number) * from, to);
  const int64_t common = is_constant(from) && is_constant(to) ? std::gcd(from->value, to->value) : 1;
  Window window{.axis = number, .start = start, .max_taps = floor_div(from + to * 2 - 1 - common, to)};
  window.taps = is_true(window.max_taps) ? 1 : ceil_div((axis(number) + 1) * from, to) - start;
  return window;
}

Exprs output_sizes(const Call& call, const std::vector<int>& numbers, const Pool& pool) {
  const Argument& given = call.argument("output_size");
  const auto* list = std::get_if<Argument::List>(&given.held);
  if (list != nullptr && list->size() != numbers.size()) {
    call.refuse("Expected output_size to be one integer or {} of them, but got {}.", numbers.size(), to_string(given));
  }
  Exprs sizes;
  for (int i = 0; i < count(numbers); ++i) {
    const Argument& item = list != nullptr ? (*list)[i] : given;
    const bool unchanged = std::holds_alternative<std::monostate>(item.held);
    sizes.push_back(unchanged ? pool.input_sizes[numbers[i]] : call.as_integer("output_size", item));
    if (!call.shapes().holds(non_negative(sizes[i])))
      call.refuse("Expected output_size of at least 0, but got {}.", call.hints(sizes));
  }
  return sizes;
}

void describe_adaptive(const Call& call, const std::vector<int>& numbers, Pool& pool) {
  // PyTorch's backward ops name no output size; it is the gradient's.
  const Exprs given = call.has("output_size") ? output_sizes(call, numbers, pool) : Exprs{};
  for (int i = 0; i < count(numbers); ++i) {
    const Expr inputs = pool.input_sizes[numbers[i]];
    const Expr outputs = given.empty() ? call.tensor("grad_output").sizes[numbers[i]] : given[i];
    const Expr ratio = floor_div(inputs, outputs);
    PoolAxis a{.inputs = inputs, .outputs = outputs};
    if (ratio * outputs == inputs) {
      a = fixed_axis(numbers[i], inputs, outputs, {.kernel = ratio, .stride = ratio});
    } else {
      a.forward = adaptive_window(numbers[i], inputs, outputs);
      a.backward = adaptive_window(numbers[i], outputs, inputs);
      // When the pool shrinks, an input lies in at most two bins, so the backward needs no loop.
      if (!is_constant(a.backward.max_taps) && call.shapes().holds(at_least(inputs, outputs))) a.backward.max_taps = 2;
      a.divisor = a.forward.taps;
    }
    a.extent = floor_div(inputs + outputs * 2 - 2, outputs);
    pool.axes.push_back(a);
  }
}

/// As eager computes it on the CPU: each step is rounded to the input's dtype.
Expr fractional_start(DType dtype, Expr sample, const PoolAxis& a, Expr kernel) {
  const auto real = [&](Expr e) { return round_to(dtype, e); };
  const auto whole = [](Expr e) { return cast(Type::Index, e); };
  const Expr here = axis(a.axis());
  const Expr last = a.inputs - kernel;
  const Expr pace = real(div(real(last), real(max(a.outputs - 1, 1))));
  const Expr start = whole(real(mul(real(add(real(here), sample)), pace))) - whole(real(mul(sample, pace)));
  return select(below(here, a.outputs - 1), min(max(start, 0), last), last);
}

/// Bounds the starts around an even pace, by more than rounding moves them for any sample near `[0, 1)`.
void bound_fractional(DType dtype, PoolAxis& a) {
  const Expr here = axis(a.axis());
  const Expr last = max(a.inputs - a.extent, 1);
  const Expr steps = max(a.outputs - 1, 1);
  const int64_t precision = dtype == DType::BF16 ? 1 << 8 : dtype == DType::F16 ? 1 << 11 : 1 << 24;
  const Expr margin = 1 + ceil_div(last + ceil_div(last, steps) * 16, precision / 8);
  // A lone window lies at the far end.
  const Expr even = floor_div((here + steps - (a.outputs - 1)) * last, steps);
  a.forward.start = min(max(a.forward.start, min(even - margin, a.inputs - a.extent)), even + margin);
  a.backward = {.axis = a.axis(),
                .start = min(ceil_div((here - margin - a.extent + 1) * steps, last), a.outputs - 1),
                .max_taps = floor_div((margin * 2 + a.extent) * steps, last) + 1};
}

Expr fractional_sample(const Call& call, const Pool& pool, int i) {
  const int rank = pool.kind.rank;
  const bool batched = count(pool.input_sizes) == rank + 2;
  const Tensor& samples = call.tensor("random_samples");
  const Exprs expected{batched ? pool.input_sizes[0] : 1, pool.input_sizes[batched ? 1 : 0], rank};
  Shapes& shapes = call.shapes();
  if (samples.rank() != 3 || !shapes.holds(at_least(samples.sizes[0], expected[0])) ||
      !shapes.equal(samples.sizes[1], expected[1]) || !shapes.equal(samples.sizes[2], rank)) {
    call.refuse("Expected random samples of shape {}, but got {}.", call.hints(expected), call.hints(samples.sizes));
  }
  // The samples are (W, H) in 2-D, but (D, H, W) in 3-D.
  return at(samples.value, {batched ? axis(0) : 0, axis(batched ? 1 : 0), rank == 2 ? 1 - i : i});
}

void describe_fractional(const Call& call, const std::vector<int>& numbers, Pool& pool) {
  const int rank = pool.kind.rank;
  const Exprs kernel = per_axis(call, "kernel_size", rank, 1);
  const Exprs outputs = output_sizes(call, numbers, pool);
  for (int i = 0; i < rank; ++i) {
    PoolAxis a{.inputs = pool.input_sizes[numbers[i]], .outputs = outputs[i], .extent = kernel[i]};
    const Expr most = a.inputs - kernel[i] + (rank == 2 ? 1 : 0);
    if (!call.shapes().holds(at_least(most, a.outputs))) {
      call.refuse("Expected output_size of at most {} on pooled axis {}, but got {}.", call.shapes().hint(most), i,
                  call.shapes().hint(a.outputs));
    }
    a.forward = {.axis = numbers[i], .start = 0, .taps = kernel[i], .max_taps = kernel[i]};
    if (call.has("random_samples")) {
      const DType dtype = call.tensor("random_samples").dtype;
      a.forward.start = fractional_start(dtype, fractional_sample(call, pool, i), a, kernel[i]);
      if (i == 0 && !is_false(a.outputs)) bound_fractional(dtype, a);
    }
    pool.axes.push_back(a);
  }
}

}  // namespace

bool PoolAxis::is_identity() const {
  return is_true(forward.taps) && forward.start == millpond::axis(axis()) && inputs == outputs;
}

bool PoolAxis::is_global() const {
  return is_true(outputs) && forward.taps == inputs && forward.step == 1 &&
         is_false(substitute(forward.start, millpond::axis(axis()), 0));
}

Expr PoolAxis::first_offset() const {
  return padded ? max(ceil_div(-forward.start, forward.step), 0) * forward.step : 0;
}

std::vector<int> Pool::axis_numbers() const {
  std::vector<int> numbers(axes.size());
  std::ranges::transform(axes, numbers.begin(), &PoolAxis::axis);
  return numbers;
}

std::vector<int> pooled_axes(const Call& call, int rank, const Exprs& input_sizes) {
  const int given_rank = count(input_sizes);
  const bool strict = call.flag("torch_rules");
  if (strict ? given_rank != rank + 1 && given_rank != rank + 2 : given_rank < rank) {
    const std::string wanted = strict ? fmt::format("{} or {}", rank + 1, rank + 2) : fmt::format("at least {}", rank);
    call.refuse("Expected an input of {} axes, but got shape {}.", wanted, call.hints(input_sizes));
  }
  std::vector<int> numbers(rank);
  std::iota(numbers.begin(), numbers.end(), given_rank - rank);
  if (call.has("axes")) {
    numbers.clear();
    for (const Expr d : call.integers("axes")) numbers.push_back(call.wrap_axis(d, given_rank));
    const auto once = [&](int d) { return std::ranges::count(numbers, d) == 1; };
    if (count(numbers) != rank || !std::ranges::all_of(numbers, once))
      call.refuse("Expected {} different axes, but got {}.", rank, numbers);
  }
  for (const int d : numbers) {
    if (call.shapes().equal(input_sizes[d], 0))
      call.refuse("Expected pooled axes with elements, but got shape {}.", call.hints(input_sizes));
  }
  return numbers;
}

Pool describe_pool(const Call& call, PoolKind kind, const Exprs& input_sizes) {
  const std::vector<int> numbers = pooled_axes(call, kind.rank, input_sizes);
  const int channels = count(input_sizes) - kind.rank - 1;
  const bool takes_no_channels =
      kind.bounds != Bounds::Fixed && (channels == 0 || (kind.averages && kind.rank < 3 && !call.has("grad_output")));
  if (channels >= 0 && !call.has("axes") && !takes_no_channels && is_false(input_sizes[channels])) {
    call.refuse("Expected at least one channel, but got shape {}.", call.hints(input_sizes));
  }
  Pool pool{.kind = kind, .input_sizes = input_sizes, .output_sizes = input_sizes};
  switch (kind.bounds) {
    case Bounds::Fixed: describe_fixed(call, numbers, pool); break;
    case Bounds::Adaptive: describe_adaptive(call, numbers, pool); break;
    case Bounds::Fractional: describe_fractional(call, numbers, pool); break;
  }
  for (const PoolAxis& a : pool.axes) pool.output_sizes[a.axis()] = a.outputs;
  return pool;
}

}  // namespace millpond
