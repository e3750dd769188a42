// Chooses how many elements an item holds along each axis.
#pragma once

#include <cmath>
#include <map>

#include "schedule/cost.h"

namespace millpond {

struct Blocking {
  std::vector<int64_t> block;
  ItemCost item;
  double cost = HUGE_VAL;
};

/// Costing a block means building its item, so this remembers what schedules have in common.
class Blocker {
 public:
  /// `jitter` scales each cost.
  Blocker(const Machine& machine, const Shapes& shapes, std::function<double()> jitter)
      : machine_(machine), shapes_(shapes), jitter_(std::move(jitter)) {}

  /// One likely block, enough to compare schedules by.
  Blocking guess(Schedule schedule, int phase);
  /// The best block near that one.
  Blocking refine(Schedule schedule, int phase);
  /// The blocks that differ a little from a phase's own along one axis.
  std::vector<Blocking> neighbours(Schedule schedule, int phase, int axis);

 private:
  struct Trials {
    std::map<std::vector<int64_t>, Blocking> tried;
    Blocking best;
  };

  const Blocking& attempt(const Schedule& schedule, const Phase& phase, int64_t budget);
  Trials& trials_of(const Schedule& schedule, const Phase& phase);

  const Machine& machine_;
  const Shapes& shapes_;
  std::function<double()> jitter_;
  std::map<std::vector<int64_t>, Trials> trials_;
};

/// The smallest multiple of `unit` that covers `size` in as few parts as `most` does.
inline int64_t balanced(int64_t size, int64_t most, int64_t unit) {
  return ceil_divide(ceil_divide(size, ceil_divide(size, most)), unit) * unit;
}

}  // namespace millpond
