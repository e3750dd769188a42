// What a window does with its taps. A new reducer is one name and one row here.
#pragma once

#include <string_view>

#include "expr/value.h"

namespace millpond {

enum class Reducer : uint8_t {
  Sum,
  Max,
  Min,
  Route,  // The reverse of Max or Min: sums the taps whose recorded winner is this output.
};

struct ReducerTraits {
  std::string_view name;
  /// Must be associative, up to rounding.
  Op combines;
  Expr (*identity)(DType);
};

inline const ReducerTraits& traits_of(Reducer reducer) {
  constexpr auto zero = [](DType dtype) { return integer(compute_type(dtype), 0); };
  static constexpr ReducerTraits rows[] = {
      {"sum", Op::Add, zero}, {"max", Op::Greatest, lowest}, {"min", Op::Least, highest}, {"route", Op::Add, zero}};
  return rows[static_cast<int>(reducer)];
}

/// Whether its result is one of the taps, the winner.
inline bool picks(Reducer reducer) {
  return traits_of(reducer).combines == Op::Greatest || traits_of(reducer).combines == Op::Least;
}

}  // namespace millpond
