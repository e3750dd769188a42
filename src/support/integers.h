// Integer arithmetic that the standard library lacks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace millpond {

/// Stands for "no bound". Small enough that the sum of two does not overflow.
constexpr int64_t kUnbounded = (int64_t{1} << 62) - 1;

constexpr int64_t floor_divide(int64_t a, int64_t b) { return (a / b) - ((a % b != 0 && (a < 0) != (b < 0)) ? 1 : 0); }
constexpr int64_t ceil_divide(int64_t a, int64_t b) { return -floor_divide(-a, b); }
constexpr int64_t floor_modulo(int64_t a, int64_t b) { return a - (floor_divide(a, b) * b); }

constexpr int64_t saturating_multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) return (a < 0) != (b < 0) ? -kUnbounded : kUnbounded;
  return std::clamp(product, -kUnbounded, kUnbounded);
}

constexpr int64_t saturating_add(int64_t a, int64_t b) {
  return std::clamp(std::clamp(a, -kUnbounded, kUnbounded) + std::clamp(b, -kUnbounded, kUnbounded), -kUnbounded,
                    kUnbounded);
}

constexpr uint64_t mix_hash(uint64_t seed, uint64_t value) {
  const uint64_t mixed = (seed ^ value) * 0x9E3779B97F4A7C15ULL;
  return mixed ^ (mixed >> 29);
}

struct IntegersHash {
  size_t operator()(const std::vector<int64_t>& values) const {
    uint64_t hash = 0;
    for (const int64_t value : values) hash = mix_hash(hash + 1, value);
    return hash;
  }
};

/// A container's size as a signed number, since axes and offsets are signed.
template <typename Container>
constexpr int count(const Container& items) {
  return static_cast<int>(items.size());
}

}  // namespace millpond
