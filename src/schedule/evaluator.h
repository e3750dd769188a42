// Turns reads of stages into loads and arithmetic. windows.cpp and routes.cpp hold the algorithms.
#pragma once

#include "schedule/accesses.h"

namespace millpond {

/// Some taps of a window, reduced. A null value stands for no taps.
struct Partial {
  Expr value;
  Expr code;
};

class Evaluator {
 public:
  struct Options {
    /// Computed here, although it has a place in scratch.
    int own_stage = kOutputs;
    /// Taps in each trip of a loop.
    int64_t chunk = 1;
    int lanes = 1;
    /// The item's length along its vectors.
    int64_t lane_elements = 1;
    int64_t budget = kUnbounded;
    bool has_masks = true;
  };

  Evaluator(const Loops& loops, const Layout& layout, Accesses& accesses, Options options)
      : loops_(loops), layout_(layout), accesses_(accesses), options_(options) {}

  /// An expression of a stage's axes, at these coordinates. Loads outside their tensor give `fill`, if they can.
  Expr evaluate(Expr e, const Exprs& coordinates, Expr tap = {}, Expr fill = {});
  Partial compute(int stage, const Exprs& coordinates);

  /// Whether the budget has lasted. Once it has not, results mean nothing.
  bool spend(int64_t work) { return (options_.budget -= work) >= 0; }
  bool regroups() const { return regroups_; }

 private:
  using Key = std::vector<int64_t>;
  /// One window at one output.
  struct Site {
    int stage;
    const Window& window;
    const Exprs& coordinates;
    Expr start;
    Expr taps;
    /// Shared by the outputs along the window's axis.
    Key line;
    /// Along a CPU's vectors: the offset of the last place that the item needs, or of a Route's first own one.
    int64_t reach = 0;
    /// Taps are computed once in whole vectors, and then shifted.
    bool shifts_taps = false;
    /// A Route shares sums between outputs, in place of comparing each tap.
    bool shares_sums = false;
    /// A loop's last trip may pass the window's end, where a tile's scratch holds nothing.
    bool stays_inside = false;
  };
  /// Taps that several neighbouring windows share: those before `left` are scanned backwards, those from `right`
  /// forwards, and any between them are reduced once, in a loop.
  struct Pivot {
    int64_t left;
    int64_t right;
    int64_t first;
    std::vector<Partial> suffixes;
    std::vector<Partial> prefixes;
  };

  static Key key_of(int stage, const Exprs& coordinates);
  Expr read(Expr node, const Exprs& coordinates, Expr fill);
  Partial tap_at(const Site& site, Expr place);
  Partial tap(const Site& site, Expr number);

  Partial reduce(int stage, const Window& window, const Exprs& coordinates);
  bool lies_along_lanes(const Site& site) const;
  bool is_plain_load(Expr e) const;
  bool reads_scratch(int stage) const;
  Partial combine(const Window& window, const Partial& a, const Partial& b);
  Partial in_order(const Site& site, Expr first, int64_t taps, Partial result = {});
  Partial in_groups(const Site& site, Expr first, int64_t taps, Partial result = {});
  Partial around_pivot(const Site& site);
  Partial slide(const Window& window, const Partial& low, const Partial& high, int64_t shift);
  Partial run_at(const Site& site, Expr place, int64_t taps);
  Partial along_lanes(const Site& site, int64_t first, int64_t taps);
  Partial looped(const Site& site, Expr first, Expr end);
  int64_t taps_per_element(int stage);
  int64_t taps_per_trip(int stage, bool knows_length);

  Expr add_if(Expr condition, Expr sum, Expr term) const;
  Partial route_in_order(const Site& site, Expr first, int64_t taps, Partial result);
  std::vector<Partial> scan_block(const Site& site);
  Partial route_by_scans(const Site& site);
  Partial routed_to_run(const Site& site, Expr place, int64_t taps);
  Partial route_by_halving(const Site& site);

  const Loops& loops_;
  const Layout& layout_;
  Accesses& accesses_;
  Options options_;
  bool regroups_ = false;
  int fold_depth_ = 0;
  int carries_ = 0;
  std::unordered_map<Key, Partial, IntegersHash> computed_;
  std::unordered_map<Key, Partial, IntegersHash> taps_;
  std::unordered_map<Key, Partial, IntegersHash> runs_;
  std::unordered_map<Key, std::pair<int64_t, std::vector<Partial>>, IntegersHash> blocks_;
  std::unordered_map<Key, Pivot, IntegersHash> pivots_;
  std::unordered_map<int, int64_t> taps_per_element_;
};

}  // namespace millpond
