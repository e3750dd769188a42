#pragma once

#include "ops/call.h"

namespace millpond {

/// Turns the numbers of a signature into sizes and strides, constant or symbolic, one input after another.
class InputReader {
 public:
  InputReader(Shapes& shapes, Lowered& lowered) : shapes_(shapes), lowered_(lowered) {}

  Result read(const Graph::Input& input);
  bool finished() const { return next_ == count(shapes_.example()); }

 private:
  Expr next_number();
  Expr size_from(Expr number, int name, int64_t likely_multiple);
  Exprs strides_from(const Exprs& given, const Exprs& sizes, const std::vector<int>& order);
  Tensor read_tensor(const std::vector<int>& size_names);

  Shapes& shapes_;
  Lowered& lowered_;
  int next_ = 0;
  int next_slot_ = 0;
  std::map<int, Expr> named_sizes_;
};

}  // namespace millpond
