#include "fusion/merge_axes.h"

#include "expr/index.h"
#include "expr/rewrite.h"
#include "loop/access.h"

namespace millpond {
namespace {

class Merger {
 public:
  Merger(const Exprs& sizes, int outer, int inner, int64_t short_axis)
      : outer_(outer),
        inner_(inner),
        outer_size_(sizes[outer]),
        inner_size_(sizes[inner]),
        is_short_(inner_size_->range.hi <= short_axis) {}

  bool allows(const Loops& loops) const {
    const auto stored = [&](const Output& output) { return fits(output.buffer); };
    return std::ranges::all_of(loops.outputs, stored) && std::ranges::all_of(loops.stages, [&](const Stage& stage) {
             if (const auto* buffer = stage.as<Buffer>())
               return fits(*buffer) || !fits(buffer->sizes) || ignores_one(*buffer);
             if (const auto* window = stage.as<Window>(); window != nullptr && is_merged(window->axis)) {
               if (window->axis == inner_ || !is_short_ || !is_constant(inner_size_)) return false;
             }
             const auto* scatter = stage.as<Scatter>();
             return fits(stage.sizes) &&
                    (scatter == nullptr || (!is_merged(scatter->axis) && fits(scatter->source_sizes)));
           });
  }

  Loops apply(const Loops& loops) const {
    Loops result;
    std::vector<bool> merged;
    Rewriter rewrite(kUsesMemory | uses_axis(outer_) | uses_axis(inner_), [&](Expr e, Exprs args) {
      if (e == axis(outer_)) return floor_div(axis(inner_), inner_size_);
      if (e == axis(inner_)) return modulo(e, inner_size_);
      if (e->op != Op::Read || !merged[stage_of(e)]) return Expr();
      args[inner_] = std::exchange(args[outer_], 0) * inner_size_ + args[inner_];
      return result.read(stage_of(e), std::move(args), part_of(e));
    });
    for (Stage stage : loops.stages) {
      auto* buffer = std::get_if<Buffer>(&stage.body);
      merged.push_back(buffer == nullptr || fits(*buffer));
      if (merged.back()) merge(stage.sizes);
      if (merged.back() && buffer != nullptr) merge(*buffer);
      if (auto* scatter = std::get_if<Scatter>(&stage.body)) {
        merge(scatter->source_sizes);
        if (scatter->fault) merge(*scatter->fault);
      }
      auto* window = std::get_if<Window>(&stage.body);
      if (window != nullptr && window->axis == outer_) interleave(*window);
      for (Expr* e : expressions_of(stage)) *e = rewrite(*e);
      result.add(std::move(stage));
    }
    for (Output output : loops.outputs) {
      merge(output.buffer);
      result.outputs.push_back({output.buffer, rewrite(output.value), rewrite(output.when)});
    }
    return result;
  }

 private:
  /// Makes a window step over the inner axis, and count its places along both.
  void interleave(Window& window) const {
    for (Expr* e : {&window.value, &window.code, &window.key, &window.key_origin}) {
      if (!*e) continue;
      *e = substitute(*e, position(), floor_div(position(), inner_size_));
      *e = substitute(*e, axis(inner_), modulo(position(), inner_size_));
    }
    if (window.key) window.key_origin = window.key_origin * inner_size_ + modulo(position(), inner_size_);
    window.unit *= inner_size_->value;
    window.start = window.start * inner_size_ + axis(inner_);
    window.step *= inner_size_->value;
    window.limit = window.limit * inner_size_;
    window.axis = inner_;
  }

  bool is_merged(int d) const { return d == outer_ || d == inner_; }
  bool fits(const Exprs& sizes) const {
    return count(sizes) > std::max(outer_, inner_) && (is_short_ || sizes[outer_] == outer_size_) &&
           sizes[inner_] == inner_size_;
  }
  bool fits(const Buffer& buffer) const {
    return fits(buffer.sizes) && buffer.strides[outer_] == buffer.strides[inner_] * inner_size_;
  }
  bool ignores_one(const Buffer& buffer) const {
    return is_false(buffer.strides[outer_]) || is_false(buffer.strides[inner_]);
  }

  void merge(Exprs& sizes) const { sizes[inner_] = std::exchange(sizes[outer_], 1) * inner_size_; }
  void merge(Buffer& buffer) const {
    merge(buffer.sizes);
    buffer.strides[outer_] = 0;
  }

  int outer_;
  int inner_;
  Expr outer_size_;
  Expr inner_size_;
  bool is_short_;
};

/// Whether some element is found by dividing the merged axis, which vectors along that axis could not do cheaply.
/// With `in_values`, any other use of a quotient counts too.
bool divides_axis(const Loops& loops, int merged, bool in_values) {
  const auto counted = [&](const Exprs& all) { return in_values ? all : reads_in(all); };
  Exprs roots = counted(expressions_of(loops.outputs));
  for (const Stage& stage : loops.stages) {
    std::ranges::copy(counted(expressions_of(stage)), std::back_inserter(roots));
    if (const auto* window = stage.as<Window>()) roots.insert(roots.end(), {window->start, window->taps});
  }
  return std::ranges::any_of(nodes_of(roots, uses_axis(merged)), [](Expr e) { return e->op == Op::FloorDiv; });
}

}  // namespace

Loops merge_axes(Loops loops, const Shapes& shapes, int64_t short_axis, int64_t long_axis) {
  Order order = memory_order(loops.outputs[0].buffer, shapes);
  std::erase_if(order, [&](int d) { return is_true(loops.outputs[0].buffer.sizes[d]); });
  for (int i = 1; i < count(order); ++i) {
    const Merger merger(loops.outputs[0].buffer.sizes, order[i - 1], order[i], short_axis);
    if (!merger.allows(loops)) continue;
    Loops merged = merger.apply(loops);
    const bool is_long = shapes.hint(loops.outputs[0].buffer.sizes[order[i]]) >= long_axis;
    if (!divides_axis(merged, order[i], is_long)) loops = std::move(merged);
  }
  return loops;
}

}  // namespace millpond
