#include <gtest/gtest.h>

#include <random>

#include "expr/formula.h"
#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "kernel/kernel.h"

namespace millpond {
namespace {

/// An expression, built through the simplifier, and its value by plain arithmetic.
struct Sample {
  Expr e;
  int64_t value;
};

class Sampler {
 public:
  explicit Sampler(int seed)
      : random_(seed), inputs_{between(-20, 20), between(1, 9), between(0, 30), between(-9, 9)} {}

  int64_t evaluate(Expr e) const { return Formula({e}, {axis(0), position()}, 2)(inputs_)[0]; }

  Sample index(int depth) {
    if (depth == 0) {
      const Sample leaves[] = {
          {symbol(0, {-20, 20}), inputs_[0]}, size(), {axis(0), inputs_[2]}, {position(), inputs_[3]}, number(-8, 8)};
      return leaves[between(0, 4)];
    }
    const Sample a = index(depth - 1);
    const Sample b = index(static_cast<int>(between(0, depth - 1)));
    const Sample d = between(0, 1) == 0 ? size() : number(1, 8);
    switch (between(0, 8)) {
      case 0: return {a.e + b.e, a.value + b.value};
      case 1: return {a.e - b.e, a.value - b.value};
      case 2: return {a.e * d.e + b.e, (a.value * d.value) + b.value};
      case 3: return {floor_div(a.e, d.e), floor_divide(a.value, d.value)};
      case 4: return {modulo(a.e, d.e), floor_modulo(a.value, d.value)};
      case 5: return {min(a.e, b.e), std::min(a.value, b.value)};
      case 6: return {max(a.e, b.e), std::max(a.value, b.value)};
      case 7: return {select(below(a.e, b.e), a.e, d.e), a.value < b.value ? a.value : d.value};
      default: return {select(index_equal(a.e, b.e), d.e, b.e), a.value == b.value ? d.value : b.value};
    }
  }

 private:
  int64_t between(int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random_); }
  Sample size() { return {symbol(1, {1, 9}), inputs_[1]}; }
  Sample number(int64_t low, int64_t high) {
    const int64_t value = between(low, high);
    return {value, value};
  }

  std::mt19937 random_;
  std::vector<int64_t> inputs_;
};

TEST(Simplifier, KeepsValuesAndRangesOfRandomIndices) {
  const ExprArena arena;
  for (int seed = 0; seed < 3000; ++seed) {
    Sampler sampler(seed);
    const auto [e, value] = sampler.index(4);
    ASSERT_EQ(sampler.evaluate(e), value) << to_string(e);
    ASSERT_TRUE(e->range.lo <= value && value <= e->range.hi) << to_string(e);
  }
}

TEST(Simplifier, CancelsASplitFollowedByAMerge) {
  const ExprArena arena;
  const Expr size = symbol(0, {1, 100});
  EXPECT_EQ(floor_div(axis(0), size) * size + modulo(axis(0), size), axis(0));
  EXPECT_TRUE(is_true(below(modulo(axis(0), size), size)));
}

TEST(Arena, AnInnerOneSharesTheNodesOfTheOuter) {
  const ExprArena outer;
  const Expr before = axis(0) * 3 + 1;
  const ExprArena inner;
  EXPECT_EQ(axis(0) * 3 + 1, before);
}

TEST(PreparedDivision, IsExactForEveryInt32Dividend) {
  const ExprArena arena;
  const Formula prepare({division_multiplier(symbol(0, {})), division_shift(symbol(0, {}))});
  for (const int64_t divisor : {1, 2, 3, 7, 49, 641, 65537, INT32_MAX}) {
    const std::vector<int64_t> magic = prepare({&divisor, 1});
    for (const int64_t dividend : {int64_t{0}, divisor - 1, divisor, int64_t{123456789}, int64_t{INT32_MAX}}) {
      EXPECT_EQ((((dividend * static_cast<uint32_t>(magic[0])) >> 32) + dividend) >> magic[1], dividend / divisor);
    }
  }
}

}  // namespace
}  // namespace millpond
