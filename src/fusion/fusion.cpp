#include "fusion/fusion.h"

#include <bit>
#include <cmath>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "fusion/merge_axes.h"
#include "loop/access.h"
#include "loop/split.h"

namespace millpond {
namespace {

constexpr int kMaxWindowsInKernel = 12;
/// With two scalars and a scratch buffer, this stays below Metal's 31 arguments.
constexpr int kMaxBuffersInKernel = 28;
constexpr int64_t kLongReduction = 1 << 16;
constexpr int64_t kFewOutputs = 256;
constexpr int64_t kLongRow = 24;

bool is_heavy(const Stage& stage) { return stage.as<Window>() != nullptr || stage.as<Scatter>() != nullptr; }

class Fuser {
 public:
  Fuser(Lowered& lowered, const Shapes& shapes)
      : lowered_(lowered), shapes_(shapes), loops_(prune(lowered.loops.stages, lowered.loops.outputs)) {}

  Fusion run() {
    cut_.resize(loops_.stages.size());
    split_long_reductions();
    cut_awkward_reads();
    cut_long_chains();
    cut_shared_stages();
    return {.kernels = group(store_cuts()), .reasons = std::move(reasons_)};
  }

 private:
  void cut(int stage, std::string_view reason) {
    if (cut_[stage]) return;
    cut_[stage] = true;
    reasons_.push_back(fmt::format("{} is stored and read back, because {}", loops_.stages[stage].op, reason));
  }

  void split_long_reductions() {
    for (int id = 0; id < count(loops_.stages); ++id) {
      if (!is_reduction(loops_.stages[id])) continue;
      const int64_t length = shapes_.hint(loops_.stages[id].as<Window>()->limit);
      if (length < kLongReduction || shapes_.hint(product(loops_.stages[id].sizes)) >= kFewOutputs) continue;
      const auto run = std::max<uint64_t>(4096, std::bit_ceil(static_cast<uint64_t>(std::sqrt(length))));
      loops_ = split_into_runs(loops_, id, static_cast<int64_t>(run));
      cut_.insert(cut_.begin() + id, false);
      cut(id++, "a long reduction to few outputs runs in parallel parts");
    }
  }

  void check_reads(const Stage& consumer, const Exprs& roots) {
    const auto* scatter = consumer.as<Scatter>();
    const Exprs& sizes = scatter != nullptr ? scatter->source_sizes : consumer.sizes;
    for (const Expr read : reads_in(roots)) {
      if (!is_heavy(loops_.stages[stage_of(read)])) continue;
      if (uses(dot(read->args, Exprs(read->args.size(), 1)), kUsesMemory)) {
        cut(stage_of(read), "it is read at coordinates that depend on data");
      } else if (!is_reduction(consumer) && scatter == nullptr && !std::ranges::all_of(read->args, is_monotone)) {
        cut(stage_of(read), "it is read through a view that reorders its elements");
      }
      for (int d = 0; d < count(sizes); ++d) {
        const bool repeats = (axes_used(consumer, read) & uses_axis(d)) == 0 && shapes_.hint(sizes[d]) > 1;
        if (repeats) cut(stage_of(read), "it is broadcast, and would be computed many times");
      }
    }
  }

  void cut_awkward_reads() {
    for (const Stage& stage : loops_.stages) check_reads(stage, expressions_of(stage));
    for (const Output& output : loops_.outputs) check_reads({.sizes = output.buffer.sizes}, expressions_of({output}));
  }

  void cut_long_chains() {
    std::vector<int> depth(loops_.stages.size());
    for (int id = 0; id < count(depth); ++id) {
      const auto* pointwise = loops_.stages[id].as<Pointwise>();
      if (pointwise != nullptr && !pointwise->stored_because.empty()) cut(id, pointwise->stored_because);
      for (const Expr read : reads_in(expressions_of(std::as_const(loops_.stages[id])))) {
        if (!cut_[stage_of(read)]) depth[id] = std::max(depth[id], depth[stage_of(read)]);
      }
      if (is_heavy(loops_.stages[id]) && ++depth[id] >= kMaxWindowsInKernel / 2 && is_read_by_stage(id)) {
        cut(id, "the borders of a longer chain of windows would cost more than storing it");
      }
    }
  }

  bool is_read_by_stage(int id) const {
    return std::any_of(loops_.stages.begin() + id + 1, loops_.stages.end(), [&](const Stage& stage) {
      return std::ranges::count(reads_in(expressions_of(stage)), id, stage_of) > 0;
    });
  }

  /// A kernel has one shape, so work that outputs of two shapes need is stored rather than done twice.
  void cut_shared_stages() {
    std::vector<std::optional<Exprs>> needed_for(loops_.stages.size());
    std::vector<bool> shared(loops_.stages.size());
    const auto need = [&](const Exprs& roots, const Exprs& sizes, bool by_several) {
      for (const Expr read : reads_in(roots)) {
        std::optional<Exprs>& first = needed_for[stage_of(read)];
        if (by_several || (first && *first != sizes)) shared[stage_of(read)] = true;
        first = sizes;
      }
    };
    for (const Output& output : loops_.outputs) need(expressions_of({output}), output.buffer.sizes, false);
    for (int id = count(loops_.stages) - 1; id >= 0; --id) {
      const Stage& stage = loops_.stages[id];
      if (shared[id] && is_heavy(stage)) cut(id, "results of different shapes need it");
      need(expressions_of(stage), cut_[id] ? stage.sizes : needed_for[id].value_or(stage.sizes),
           shared[id] && !cut_[id]);
    }
  }

  /// An output that already holds the value, or else a new allocation.
  Buffer buffer_for(Expr value, const Stage& stage, DType dtype, const Order& order, std::vector<Output>& stores) {
    const auto holds_it = [&](const Output& output) {
      return output.value == value && output.buffer.sizes == stage.sizes && output.buffer.dtype == dtype &&
             !output.when;
    };
    if (const auto found = std::ranges::find_if(stores, holds_it); found != stores.end()) return found->buffer;
    const Exprs strides = dense_strides(stage.sizes, order);
    const Buffer buffer{
        lowered_.inputs + count(lowered_.allocations), dtype, stage.sizes, strides, 0, product(stage.sizes)};
    lowered_.allocations.push_back({.dtype = dtype, .sizes = stage.sizes, .strides = strides});
    if (!is_false(buffer.span)) stores.push_back({buffer, value});
    return buffer;
  }

  /// Returns every store, after turning reads of cut stages into reads of buffers.
  std::vector<Output> store_cuts() {
    const std::vector<Order> orders = memory_orders(loops_, shapes_);
    Loops result;
    std::vector<Output> stores;
    std::vector<int> computed(loops_.stages.size());
    std::map<std::pair<int, Part>, int> stored;
    std::vector<Output> pending = loops_.outputs;
    const auto reader = [&](bool from_buffers) {
      return Rewriter(kUsesMemory, [&, from_buffers](Expr e, const Exprs& args) {
        if (e->op != Op::Read) return Expr();
        const auto found = stored.find({stage_of(e), part_of(e)});
        if (found == stored.end() || !from_buffers) return result.read(computed[stage_of(e)], args, part_of(e));
        return cast(e->type, result.read(found->second, args));
      });
    };
    Rewriter redirect = reader(true);
    for (int id = 0; id < count(loops_.stages); ++id) {
      Stage stage = loops_.stages[id];
      for (Expr* e : expressions_of(stage)) *e = redirect(*e);
      computed[id] = result.add(stage);
      if (!cut_[id]) continue;
      Exprs here = axes(count(stage.sizes));
      for (int d = 0; d < count(here); ++d) here[d] = is_true(stage.sizes[d]) ? 0 : here[d];
      // Outputs that need nothing but this stage are stored by its own kernel.
      std::erase_if(pending, [&](const Output& output) {
        const Exprs reads = reads_in({output.value});
        const auto is_here = [&](Expr read) { return stage_of(read) == id && read->args == here; };
        const bool is_own =
            !reads.empty() && std::ranges::all_of(reads, is_here) && output.buffer.sizes == stage.sizes && !output.when;
        if (is_own) stores.push_back({output.buffer, reader(false)(output.value)});
        return is_own;
      });
      const auto* window = stage.as<Window>();
      for (const Part part : {Part::Value, Part::Code}) {
        if (part == Part::Code && (window == nullptr || !window->code)) continue;
        const Expr read = result.read(computed[id], here, part);
        const DType dtype = storage_dtype(read);
        const Buffer buffer = buffer_for(cast(compute_type(dtype), read), stage, dtype, orders[id], stores);
        stored[{id, part}] = result.add({.op = stage.op, .dtype = dtype, .sizes = stage.sizes, .body = buffer});
      }
    }
    for (const Output& output : pending)
      stores.push_back({output.buffer, redirect(output.value), redirect(output.when)});
    loops_.stages = std::move(result.stages);
    return stores;
  }

  struct Group {
    std::vector<Output> outputs;
    std::vector<bool> stages;
  };

  bool can_join(const Group& group, const Output& output, const std::vector<bool>& stages) const {
    if (group.outputs[0].buffer.sizes != output.buffer.sizes) return false;
    int shared = 0;
    int shared_windows = 0;
    int windows = 0;
    int buffers = count(group.outputs) + 1;
    for (int id = 0; id < count(stages); ++id) {
      if (!stages[id] && !group.stages[id]) continue;
      const Stage& stage = loops_.stages[id];
      const int in_both = stages[id] && group.stages[id] ? 1 : 0;
      shared += in_both;
      shared_windows += is_heavy(stage) ? in_both : 0;
      windows += is_heavy(stage) ? 1 : 0;
      buffers += stage.as<Buffer>() != nullptr ? 1 : 0;
    }
    const auto is_empty = [](const std::vector<bool>& read) { return std::ranges::count(read, true) == 0; };
    return (shared > 0 || is_empty(stages) || is_empty(group.stages)) &&
           (windows <= kMaxWindowsInKernel || shared_windows > 0) && buffers <= kMaxBuffersInKernel;
  }

  /// The last group that writes something which these stages read, or -1.
  int last_producer(const std::vector<Group>& groups, const std::vector<bool>& stages) const {
    for (int g = count(groups) - 1; g >= 0; --g) {
      for (int id = 0; id < count(stages); ++id) {
        const Buffer* buffer = stages[id] ? loops_.stages[id].as<Buffer>() : nullptr;
        const auto writes = [&](const Output& output) { return output.buffer.slot == buffer->slot; };
        if (buffer != nullptr && std::ranges::any_of(groups[g].outputs, writes)) return g;
      }
    }
    return -1;
  }

  std::vector<Loops> group(const std::vector<Output>& stores) {
    std::vector<Group> groups;
    for (const Output& output : stores) {
      const std::vector<bool> stages = stages_under(loops_, expressions_of({output}));
      const auto home = std::find_if(groups.begin() + (last_producer(groups, stages) + 1), groups.end(),
                                     [&](const Group& group) { return can_join(group, output, stages); });
      if (home == groups.end()) {
        groups.push_back({{output}, stages});
        continue;
      }
      home->outputs.push_back(output);
      for (int id = 0; id < count(stages); ++id) home->stages[id] = home->stages[id] || stages[id];
    }
    if (groups.size() > reasons_.size() + 1)
      reasons_.emplace_back("outputs share a kernel only if they have one shape and a common input");
    std::vector<Loops> kernels(groups.size());
    std::ranges::transform(groups, kernels.begin(), [&](const Group& group) {
      // A GPU's thread divides to find its place in any case.
      return merge_axes(prune(loops_.stages, group.outputs), shapes_, kFewChannels,
                        lowered_.options.is_for_gpu ? kUnbounded : kLongRow);
    });
    return kernels;
  }

  Lowered& lowered_;
  const Shapes& shapes_;
  Loops loops_;
  std::vector<bool> cut_;
  std::vector<std::string> reasons_;
};

}  // namespace

Fusion fuse(Lowered& lowered, const Shapes& shapes) { return Fuser(lowered, shapes).run(); }

}  // namespace millpond
