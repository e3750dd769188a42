#include <gmock/gmock.h>

#include "millpond/millpond.h"

namespace millpond {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

struct Floats {
  std::vector<float> data;
  std::vector<int64_t> sizes;

  DLTensor tensor() {
    return {data.data(), {kDLCPU, 0}, static_cast<int>(sizes.size()), {kDLFloat, 32, 1}, sizes.data(), nullptr, 0};
  }
};

TEST(Api, MaxPoolNeverPicksPadding) {
  Floats x{{-5, -2, -7}, {3}};
  Floats y{{0, 0}, {2}};
  pool("max_pool1d", x.tensor(), y.tensor(), {{"kernel_size", 2}, {"padding", 1}});
  EXPECT_THAT(y.data, testing::ElementsAre(-5, -2));
}

TEST(Api, RefusalsNameTheOpTheExpectationAndTheValue) {
  Floats x{{1, 2, 3, 4}, {4}};
  Floats y{{0, 0, 0}, {3}};
  const auto calling = [&](const std::string& op, const Arguments& arguments) {
    return [&, op, arguments] { pool(op, x.tensor(), y.tensor(), arguments); };
  };
  EXPECT_THAT(calling("max_pool1d", {{"kernel_size", 2}, {"padding", 4}}),
              ThrowsMessage<UserError>(
                  "[max_pool1d] Expected padding from 0 to 1 (half the kernel) on pooled axis 0, but got 4."));
  EXPECT_THAT(calling("max_pool1d", {{"kernel_size", 2}}), ThrowsMessage<UserError>(HasSubstr("output of shape [2]")));
  EXPECT_THAT(calling("median_pool1d", {}), ThrowsMessage<UserError>(HasSubstr("median_pool1d")));
  EXPECT_THAT(y.data, testing::Each(0));
}

TEST(Api, RefusesAGraphPastItsLimit) {
  Graph graph;
  const auto grow = [&] {
    for (Value value = graph.tensor(); true;) value = graph.call("neg", {{"self", value}});
  };
  EXPECT_THAT(grow, ThrowsMessage<UserError>(HasSubstr("at most 4096 nodes")));
}

}  // namespace
}  // namespace millpond
