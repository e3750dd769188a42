#include "schedule/accesses.h"

#include <unordered_set>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"

namespace millpond {
namespace {

constexpr int64_t kMaxShuffledStride = 8;
constexpr int kGroupLanes = 4;

Expr address_of(const Placement& placement, Exprs coordinates) {
  if (placement.unzipped_axis >= 0) {
    const int lanes = placement.unzipped_lanes;
    Expr& c = coordinates[placement.unzipped_axis];
    c = floor_div(c, 2) + (floor_div(c, 2 * lanes) + modulo(c, 2)) * lanes;
  }
  return placement.base + dot(coordinates, placement.strides);
}

Expr shuffle(Expr a, Expr b, int lanes, const std::function<int64_t(int)>& source_of) {
  if (a == b && !uses(a, kUsesLane)) return a;
  decltype(Node::ints) sources(lanes);
  for (int i = 0; i < lanes; ++i) sources[i] = source_of(i);
  const std::optional<DType> exact_in = select(non_negative(position()), a, b)->exact_in;
  const Range range{std::min(a->range.lo, b->range.lo), std::max(a->range.hi, b->range.hi)};
  return intern({.op = Op::Shuffle,
                 .type = a->type,
                 .exact_in = exact_in,
                 .args = {a, b},
                 .ints = std::move(sources),
                 .range = range,
                 .uses = kUsesLane});
}

/// The one coordinate that differs between lanes, or -1.
int lane_dimension(const Placement& placement, const Exprs& coordinates) {
  if (placement.unzipped_axis >= 0) return -1;
  int found = -1;
  for (int d = 0; d < count(coordinates); ++d) {
    if (!uses(coordinates[d], kUsesLane) || is_false(placement.strides[d])) continue;
    if (found >= 0 || uses(coordinates[d], kUsesMemory)) return -1;
    found = d;
  }
  return found;
}

/// Whether lanes lie two narrow elements apart, in rows that hold whole pairs. Each lane can then move both.
bool is_in_pairs(const Placement& placement, const Exprs& coordinates, DType dtype, Expr lane) {
  const int along = lane_dimension(placement, coordinates);
  return size_of(dtype) <= 2 && dtype != DType::F16 && along >= 0 && is_true(placement.strides[along]) &&
         slope_of(coordinates[along], lane) == 2 && step_of(coordinates[along]) == 2 &&
         is_false(modulo(placement.limits[along], 2));
}

bool has_unit_stride(const Placement& placement, int except) {
  for (int d = 0; d < count(placement.strides); ++d) {
    if (d != except && is_true(placement.strides[d]) && !is_true(placement.limits[d])) return true;
  }
  return false;
}

}  // namespace

Expr Accesses::simplify(Expr condition) const {
  if (facts_.empty()) return condition;
  Exprs parts = conjuncts_of(condition);
  remove_if(parts, [&](Expr part) {
    return part->op == Op::NonNegative && std::ranges::any_of(facts_, [&](const auto& known) {
             const auto& [variable, fact] = known;
             const int64_t slope = slope_of(part->args[0], variable).value_or(0);
             return slope < 0 && (part->args[0] * -*slope_of(fact, variable) + fact * slope)->range.lo >= 0;
           });
  });
  return all_of(parts);
}

Expr Accesses::within(Expr coordinate, Expr limit) const {
  if (coordinate->range.lo >= 0 && coordinate->range.hi < limit->range.lo) return true_;
  Expr& known = within_[{coordinate->id, limit->id}];
  if (!known) known = simplify(both(non_negative(coordinate), below(coordinate, limit)));
  return known;
}

Expr Accesses::bounds(const Placement& placement, const Exprs& coordinates,
                      const std::function<bool(int)>& wanted) const {
  Exprs parts;
  for (int d = 0; d < count(coordinates); ++d) {
    if (wanted(d)) parts.push_back(within(coordinates[d], placement.limits[d]));
  }
  return all_of(parts);
}

Accesses::Row Accesses::row_of(const Placement& placement, const Exprs& coordinates, int64_t largest_stride) const {
  const auto is_inner = [&](int d) {
    const int64_t stride = as_integer(placement.strides[d]).value_or(0);
    return stride > 0 && stride <= largest_stride && !is_true(placement.limits[d]);
  };
  Row row{.outer_predicate = bounds(placement, coordinates, std::not_fn(is_inner)), .position = 0, .length = 1};
  for (int d = 0; d < count(coordinates); ++d) {
    if (!is_inner(d)) continue;
    row.position = row.position + coordinates[d] * placement.strides[d];
    row.length = row.length + (placement.limits[d] - 1) * placement.strides[d];
    ++row.dimensions;
  }
  row.outer_address = address_of(placement, coordinates) - row.position;
  return row;
}

Expr Accesses::in_lane(Expr e, Expr number) const { return substitute(e, lane_, number); }

/// Accesses come in rising order, so a chunk that begins at the first offset to need it wastes nothing.
int64_t Accesses::chunk_origin(Expr key, int64_t offset, int64_t length) {
  std::vector<int64_t>& origins = chunks_[key];
  const auto found =
      std::ranges::find_if(origins, [&](int64_t origin) { return origin <= offset && offset < origin + length; });
  return found != origins.end() ? *found : origins.emplace_back(offset);
}

/// Elements `remainder`, `remainder + n`, ... of n vectors laid end to end.
Expr Accesses::every_nth(Exprs vectors, int64_t remainder) const {
  // A transposition can work within groups of four lanes and then on whole groups, which needs no table of indices.
  const bool transposes = count(vectors) == lanes_;
  for (int step = 0; vectors.size() % 2 == 0; remainder /= 2, ++step) {
    const int unit = transposes && step >= 2 ? kGroupLanes : 1;
    const int span = transposes && step < 2 ? kGroupLanes : lanes_;
    const auto source_of = [&](int j) {
      const int64_t place = (((2 * (j % span / unit)) + (remainder % 2)) * unit) + (j % unit);
      return (place / span * lanes_) + (j / span * span) + (place % span);
    };
    for (size_t i = 0; i < vectors.size(); i += 2)
      vectors[i / 2] = shuffle(vectors[i], vectors[i + 1], lanes_, source_of);
    vectors.resize(vectors.size() / 2);
  }
  Expr result = vectors[0];
  for (int i = 1; i < count(vectors); ++i) {
    result = shuffle(result, vectors[i], lanes_, [&](int j) {
      const int64_t element = (int64_t{j} * count(vectors)) + remainder;
      if (element / lanes_ == i) return lanes_ + (element % lanes_);
      return i == 1 ? element % lanes_ : j;
    });
  }
  return result;
}

/// The inverse: the first element of each vector, then the second of each, and so on.
Exprs Accesses::interleave(const Exprs& vectors) const {
  const int n = count(vectors);
  Exprs result;
  if (n == lanes_) {
    for (int i = 0; i < n; ++i) result.push_back(every_nth(vectors, i));
    return result;
  }
  if (n % 2 == 0) {
    Exprs halves[2];
    for (int i = 0; i < n; ++i) halves[i % 2].push_back(vectors[i]);
    const Exprs even = interleave(halves[0]);
    const Exprs odd = interleave(halves[1]);
    for (int i = 0; i < n; ++i) {
      const auto zipped = [&](int j) { return ((j % 2) * lanes_) + (j / 2) + ((i % 2) * lanes_ / 2); };
      result.push_back(shuffle(even[i / 2], odd[i / 2], lanes_, zipped));
    }
    return result;
  }
  for (int out = 0; out < n; ++out) {
    Expr& mixed = result.emplace_back(vectors[0]);
    for (int i = 1; i < n; ++i) {
      mixed = shuffle(mixed, vectors[i], lanes_, [&](int j) {
        const int element = (out * lanes_) + j;
        if (element % n == i) return lanes_ + (element / n);
        return i == 1 ? element / n : j;
      });
    }
  }
  return result;
}

Expr Accesses::slide(Expr a, Expr b, int64_t first) const {
  return shuffle(a, b, lanes_, [&](int i) { return first + i; });
}

Expr Accesses::load_pair(const Placement& placement, const Exprs& coordinates, LoadParts parts,
                         std::optional<DType> exact_in) const {
  const int64_t which = floor_modulo(offset_of(coordinates[lane_dimension(placement, coordinates)]), 2);
  parts.address = parts.address - lane_ * 2 - which;
  parts.width = 2;
  parts.adjacent_lanes = true;
  return intern({.op = Op::Element,
                 .type = parts.fill->type,
                 .exact_in = exact_in,
                 .value = which,
                 .args = {millpond::load(parts, exact_in)}});
}

Expr Accesses::load_shuffled(const Placement& placement, const Exprs& coordinates, LoadParts parts,
                             std::optional<DType> exact_in) {
  const int along = lane_dimension(placement, coordinates);
  if (along < 0) return {};
  const int64_t stride = as_integer(placement.strides[along]).value_or(kUnbounded);
  const int64_t slope = slope_of(parts.address, lane_).value_or(0);
  const bool is_strided = slope > 1 && slope <= kMaxShuffledStride;
  const bool rows_are_lanes = has_unit_stride(placement, along) && stride > 1;
  if (!is_strided && !rows_are_lanes && (slope <= 0 || stride != 1)) return {};

  const bool splits_row = is_strided || !rows_are_lanes;
  const Row row = row_of(placement, coordinates, splits_row ? stride : stride - 1);
  const int64_t length = is_strided ? slope : lanes_;
  const Expr key =
      intern({.op = Op::Element, .value = parts.memory, .args = {row.outer_address, without_offset(row.position)}});
  const int64_t offset = offset_of(row.position);
  const int64_t remainder = offset - chunk_origin(key, offset, length);
  const bool is_scratch = layout_.memories[parts.memory].is_scratch();
  const bool fills_row = row.dimensions == 1 && has_unit_stride(placement, splits_row && stride == 1 ? -1 : along) &&
                         (!splits_row || stride == 1);
  Exprs vectors;
  for (int i = 0; i < length; ++i) {
    const Expr start = in_lane(row.position, is_strided ? 0 : i) - remainder + (is_strided ? i * lanes_ : 0);
    parts.address = in_lane(row.outer_address, i) + start;
    parts.predicate = simplify(in_lane(row.outer_predicate, i));
    if (fills_row || !is_scratch) parts.predicate = both(parts.predicate, within(start + lane_, row.length));
    if (!fills_row && is_scratch) {
      // Padding can lead far from a tile's part. The margins around scratch take the rest of the vector.
      const Expr span = layout_.memories[parts.memory].span;
      parts.predicate = both(parts.predicate, within(parts.address + lanes_, span + lanes_));
    }
    parts.adjacent_lanes = true;
    vectors.push_back(millpond::load(parts, exact_in));
  }
  const Expr result = every_nth(std::move(vectors), remainder);
  Exprs conditions =
      conjuncts_of(fills_row ? bounds(placement, coordinates, [](int) { return true; }) : row.outer_predicate);
  if (!is_constant(result)) filled_[result] = {std::move(conditions), parts.fill};
  return result;
}

Expr Accesses::load(const Placement& placement, const Exprs& coordinates, Expr fill, std::optional<DType> exact_in) {
  LoadParts parts{placement.memory, address_of(placement, coordinates),
                  bounds(placement, coordinates, [](int) { return true; }), fill};
  if (is_false(parts.predicate)) return fill;
  Expr result;
  if (is_in_pairs(placement, coordinates, layout_.memories[parts.memory].dtype, lane_)) {
    result = load_pair(placement, coordinates, parts, exact_in);
  } else if (uses(parts.address, kUsesLane)) {
    if (slope_of(parts.address, lane_) == 1) {
      parts.address = parts.address - lane_;
      parts.adjacent_lanes = true;
    } else if (const Expr shuffled = load_shuffled(placement, coordinates, parts, exact_in)) {
      return shuffled;
    }
  } else if (uses(parts.predicate, kUsesLane)) {
    parts.predicate = bounds(placement, coordinates, [&](int d) { return !is_false(placement.strides[d]); });
  }
  if (!result) result = millpond::load(parts, exact_in);
  if (!is_true(parts.predicate)) filled_[result] = {conjuncts_of(parts.predicate), fill};
  return result;
}

Expr Accesses::masked(Expr value, Expr condition, Expr fill) {
  Filled known{.fill = fill};
  const auto found = filled_.find(value->op == Op::Cast ? value->args[0] : value);
  if (found != filled_.end() && cast(fill->type, found->second.fill) == fill)
    known.conditions = found->second.conditions;
  Exprs missing = conjuncts_of(condition);
  remove_if(missing, [&](Expr part) { return std::ranges::count(known.conditions, part) > 0; });
  if (missing.empty()) return value;
  const Expr result = select(all_of(missing), value, fill);
  known.conditions.insert(known.conditions.end(), missing.begin(), missing.end());
  filled_[result] = std::move(known);
  return result;
}

void Accesses::note_combined(Expr result, Expr a, Expr b) {
  const auto first = filled_.find(a);
  const auto second = filled_.find(b);
  if (first == filled_.end() || second == filled_.end() || first->second.fill != second->second.fill) return;
  Filled common = first->second;
  remove_if(common.conditions, [&](Expr part) { return std::ranges::count(second->second.conditions, part) == 0; });
  if (!common.conditions.empty()) filled_.emplace(result, std::move(common));
}

void Accesses::store(const Placement& placement, const Exprs& coordinates, Expr value, Expr condition) {
  const DType dtype = layout_.memories[placement.memory].dtype;
  value = cast(std::max(compute_type(dtype), Type::I32), value);
  pending_.push_back({&placement, coordinates, value, condition, address_of(placement, coordinates)});
}

/// The stores at the addresses that follow `first`, as far as one bounds check on the address can serve them all.
std::vector<const Accesses::Pending*> Accesses::run_from(
    const Pending& first, const std::unordered_map<Expr, const Pending*>& by_address) const {
  std::vector<const Pending*> run{&first};
  const Placement& placement = *first.placement;
  while (count(run) < lanes_) {
    const auto found = by_address.find(first.address + run.size());
    if (found == by_address.end()) break;
    int64_t outermost = 0;
    for (int d = 0; d < count(first.coordinates); ++d) {
      if (found->second->coordinates[d] != first.coordinates[d])
        outermost = std::max(outermost, as_integer(placement.strides[d]).value_or(kUnbounded));
    }
    const auto is_inside = [&](int d) { return as_integer(placement.strides[d]).value_or(kUnbounded) < outermost; };
    if (!is_true(both(bounds(placement, first.coordinates, is_inside),
                      bounds(placement, found->second->coordinates, is_inside))))
      break;
    run.push_back(found->second);
  }
  return run;
}

bool Accesses::store_pair(const std::vector<const Pending*>& run, Block& block) const {
  const Pending& first = *run[0];
  const Placement& placement = *first.placement;
  if (run.size() != 2 || !is_in_pairs(placement, first.coordinates, layout_.memories[placement.memory].dtype, lane_) ||
      offset_of(first.coordinates[lane_dimension(placement, first.coordinates)]) % 2 != 0)
    return false;
  block.push_back({.kind = Statement::Kind::Store,
                   .values = {first.value, run[1]->value},
                   .memory = placement.memory,
                   .address = first.address - lane_ * 2,
                   .predicate = bounds(placement, first.coordinates, [](int) { return true; }),
                   .adjacent_lanes = true});
  return true;
}

bool Accesses::store_shuffled(const std::vector<const Pending*>& run, Block& block) const {
  const Pending& first = *run[0];
  const Placement& placement = *first.placement;
  const int along = lane_dimension(placement, first.coordinates);
  if (along < 0 || run.size() == 1) return false;
  const int64_t stride = as_integer(placement.strides[along]).value_or(kUnbounded);
  const auto is_inner = [&](int d) { return as_integer(placement.strides[d]).value_or(kUnbounded) < stride; };
  const auto is_inside = [&](const Pending* s) { return is_true(bounds(placement, s->coordinates, is_inner)); };
  const bool is_dense = slope_of(first.address, lane_) == count(run) && std::ranges::all_of(run, is_inside);
  int64_t outermost = is_dense ? stride : 0;
  for (int d = 0; d < count(first.coordinates); ++d) {
    if (run.back()->coordinates[d] != first.coordinates[d])
      outermost = std::max(outermost, placement.strides[d]->value);
  }
  const Row row = row_of(placement, first.coordinates, outermost);
  Exprs values;
  for (int i = 0; i < (is_dense ? count(run) : lanes_); ++i) values.push_back(run[std::min(i, count(run) - 1)]->value);
  values = interleave(values);
  for (int i = 0; i < count(values); ++i) {
    const Expr start = in_lane(row.position, is_dense ? 0 : i) + (is_dense ? i * lanes_ : 0);
    const Expr predicate = all_of({in_lane(row.outer_predicate, i), within(start + lane_, row.length),
                                   below(lane_, is_dense ? lanes_ : count(run))});
    if (is_false(predicate)) continue;
    block.push_back({.kind = Statement::Kind::Store,
                     .values = {values[i]},
                     .memory = placement.memory,
                     .address = in_lane(row.outer_address, i) + start,
                     .predicate = simplify(predicate),
                     .adjacent_lanes = true});
  }
  return true;
}

Block Accesses::take_stores() {
  std::unordered_map<const Placement*, std::unordered_map<Expr, const Pending*>> waiting;
  const auto predicate_of = [&](const Pending& s) {
    return both(s.condition, bounds(*s.placement, s.coordinates, [](int) { return true; }));
  };
  std::erase_if(pending_, [&](const Pending& s) { return is_false(predicate_of(s)); });
  const auto is_spread = [&](const Pending& s) {
    return is_true(s.condition) && uses(s.address, kUsesLane) && slope_of(s.address, lane_) != 1;
  };
  for (const Pending& s : pending_) {
    if (is_spread(s)) waiting[s.placement][s.address] = &s;
  }
  Block block;
  for (const Pending& s : pending_) {
    if (is_spread(s)) {
      auto& by_address = waiting[s.placement];
      if (!by_address.contains(s.address)) continue;
      const std::vector<const Pending*> run = run_from(s, by_address);
      const bool stored = store_pair(run, block) || store_shuffled(run, block);
      for (int i = 0; i < (stored ? count(run) : 1); ++i) by_address.erase(run[i]->address);
      if (stored) continue;
    }
    const bool adjacent = uses(s.address, kUsesLane) && slope_of(s.address, lane_) == 1;
    block.push_back({.kind = Statement::Kind::Store,
                     .values = {s.value},
                     .memory = s.placement->memory,
                     .address = adjacent ? s.address - lane_ : s.address,
                     .predicate = predicate_of(s),
                     .adjacent_lanes = adjacent});
  }
  pending_.clear();
  return block;
}

}  // namespace millpond
