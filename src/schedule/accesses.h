// Loads and stores of one item. Each is guarded by its own bounds, unless they are known to hold. Where a CPU's lanes
// are not adjacent in memory, whole vectors are moved and shuffled, which covers both strides and transposition.
#pragma once

#include <unordered_map>

#include "schedule/layout.h"

namespace millpond {

class Accesses {
 public:
  /// Each of `facts` is known not to be negative.
  Accesses(const Layout& layout, int lanes, std::vector<std::pair<Expr, Expr>> facts)
      : layout_(layout), lanes_(lanes), lane_(lane(lanes)), facts_(std::move(facts)) {}

  /// `condition` without the parts that the facts imply.
  Expr simplify(Expr condition) const;
  Expr within(Expr coordinate, Expr limit) const;

  /// Outside the placement's limits the result is unspecified, though often `fill`.
  Expr load(const Placement& placement, const Exprs& coordinates, Expr fill, std::optional<DType> exact_in);
  /// `value` where the condition holds and `fill` elsewhere, at no cost if the loads behind it see to that.
  Expr masked(Expr value, Expr condition, Expr fill);
  /// The lanes from `first` on, of two vectors laid end to end.
  Expr slide(Expr a, Expr b, int64_t first) const;
  /// Notes that `result` is the fill wherever both of its operands are.
  void note_combined(Expr result, Expr a, Expr b);

  void store(const Placement& placement, const Exprs& coordinates, Expr value, Expr condition);
  Block take_stores();

 private:
  /// A value that equals `fill` unless all of `conditions` hold.
  struct Filled {
    Exprs conditions;
    Expr fill;
  };
  struct Pending {
    const Placement* placement;
    Exprs coordinates;
    Expr value;
    Expr condition;
    Expr address;
  };
  /// An access split into its place within a row of memory, and the rest.
  struct Row {
    Expr outer_address;
    Expr outer_predicate;
    Expr position;
    Expr length;
    int dimensions = 0;
  };

  Expr bounds(const Placement& placement, const Exprs& coordinates, const std::function<bool(int)>& wanted) const;
  Row row_of(const Placement& placement, const Exprs& coordinates, int64_t largest_stride) const;
  Expr load_pair(const Placement& placement, const Exprs& coordinates, LoadParts parts,
                 std::optional<DType> exact_in) const;
  bool store_pair(const std::vector<const Pending*>& run, Block& block) const;
  Expr in_lane(Expr e, Expr number) const;
  int64_t chunk_origin(Expr key, int64_t offset, int64_t length);
  Expr every_nth(Exprs vectors, int64_t remainder) const;
  Exprs interleave(const Exprs& vectors) const;
  Expr load_shuffled(const Placement& placement, const Exprs& coordinates, LoadParts parts,
                     std::optional<DType> exact_in);
  bool store_shuffled(const std::vector<const Pending*>& run, Block& block) const;
  std::vector<const Pending*> run_from(const Pending& first,
                                       const std::unordered_map<Expr, const Pending*>& by_address) const;

  const Layout& layout_;
  int lanes_;
  Expr lane_;
  Expr true_ = boolean(true);
  mutable std::map<std::pair<uint32_t, uint32_t>, Expr> within_;
  /// An item's variable, and an expression of it.
  std::vector<std::pair<Expr, Expr>> facts_;
  std::unordered_map<Expr, Filled> filled_;
  std::unordered_map<Expr, std::vector<int64_t>> chunks_;
  std::vector<Pending> pending_;
};

}  // namespace millpond
