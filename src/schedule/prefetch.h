// While a CPU computes one tile, it fetches the memory of the next. Items may then touch a tile in any order, and
// computing overlaps with waiting.
#pragma once

#include "schedule/item.h"

namespace millpond {

/// A tile's part of a buffer, as equal runs of memory.
struct Runs {
  Expr length;  // In elements.
  Exprs counts;
  Exprs strides;
};
Runs runs_of(const Stream& stream, const Shapes& shapes);

class Prefetcher {
 public:
  /// `next` holds the coordinates of the following tile.
  Prefetcher(const Layout& layout, const Shapes& shapes, const Exprs& next);

  /// For the start of each tile.
  const Block& preamble() const { return preamble_; }
  /// The share of one item of a phase.
  Block share_of(int phase, const Item& item, const Order& order) const;
  /// Where the next tile is too large to fetch: the memory of an item that comes a little later in this one.
  Block ahead_of(const Item& item, const Region& region, const Order& order) const;

 private:
  struct Fetched {
    int memory;
    Expr first;
    Runs runs;
  };

  /// The share of step `number` of a phase's `steps`.
  Block share_of_step(int phase, Expr number, Expr steps) const;

  const Layout& layout_;
  const Shapes& shapes_;
  Block preamble_;
  bool is_too_large_ = false;
  std::vector<Fetched> fetched_;
};

/// A tile that moves more than this is gone from the cache before its turn comes.
constexpr int64_t kMaxPrefetchedBytes = 240 << 10;

}  // namespace millpond
