#include <millpond/millpond.h>

#include <cstdio>
#include <numeric>

static DLTensor describe(std::vector<float>& data, std::vector<int64_t>& sizes) {
  return {data.data(), {kDLCPU, 0}, static_cast<int>(sizes.size()), {kDLFloat, 32, 1}, sizes.data(), nullptr, 0};
}

int main() try {
  std::vector<float> x(16);
  std::iota(x.begin(), x.end(), 0.0F);
  std::vector<float> y(4);
  std::vector<int64_t> x_sizes{4, 4};
  std::vector<int64_t> y_sizes{2, 2};

  // One pool, in one call.
  millpond::pool("max_pool2d", describe(x, x_sizes), describe(y, y_sizes), {{"kernel_size", 2}});
  std::printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);

  // A graph whose sizes are symbolic: one fused kernel serves both calls.
  millpond::Graph graph;
  const millpond::Value doubled = graph.call("mul", {{"self", graph.tensor()}, {"other", 2.0}});
  graph.output(graph.call("avg_pool2d", {{"self", doubled}, {"kernel_size", 2}}));
  const millpond::Program program(graph);
  for (std::vector<int64_t> sizes : {std::vector<int64_t>{4, 4}, {2, 8}}) {
    y_sizes = program.output_layouts({describe(x, sizes)})[0].sizes;
    program.run({describe(x, sizes)}, {describe(y, y_sizes)});
    std::printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);
  }
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
