// millpond's C++ API: pooling on DLPack tensors, on the CPU or a CUDA device. Errors are those of error.h.
#pragma once

#include <dlpack/dlpack.h>

#include <memory>

#include "millpond/error.h"
#include "millpond/graph.h"

namespace millpond {

/// A tensor, or the value of one of a graph's integers.
using Operand = std::variant<DLTensor, int64_t>;

/// How a dense tensor lies in memory. Strides count elements.
struct TensorLayout {
  DType dtype = DType::F32;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  int64_t bytes() const;
};

/// A graph that compiles itself at its first call, and again only for a call that its kernels cannot serve. Copies
/// share their kernels, and any thread may use them.
class Program {
 public:
  explicit Program(Graph graph);

  /// What `run` expects of the outputs. The inputs are in the order in which the graph got them.
  std::vector<TensorLayout> output_layouts(const std::vector<Operand>& inputs) const;
  /// The outputs must not overlap the inputs. On CUDA, the work is queued on `stream`.
  void run(const std::vector<Operand>& inputs, const std::vector<DLTensor>& outputs, void* stream = nullptr) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// One pool, such as `pool("max_pool2d", x, y, {{"kernel_size", 3}})`. The output may have its axes in any order.
void pool(const std::string& op, const DLTensor& input, const DLTensor& output, Arguments arguments,
          void* stream = nullptr);

}  // namespace millpond
