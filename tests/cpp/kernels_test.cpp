// Compiled kernels against the interpreter, under schedules that the cost model would not choose too.
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "codegen/llvm_backend.h"
#include "interpreter.h"
#include "ops/lower.h"
#include "runtime/compiler.h"
#include "runtime/dlpack_call.h"
#include "runtime/plan.h"

extern "C" {
void LLVMInitializeAArch64TargetInfo();
void LLVMInitializeAArch64Target();
void LLVMInitializeAArch64TargetMC();
void LLVMInitializeAArch64AsmPrinter();
}

namespace millpond {
namespace {

struct Case {
  std::string op;
  Arguments settings;
};

/// The pool, and its backward with the pool's own result for a gradient.
Graph forward_and_backward(const Case& c, const std::string& state, int size_name) {
  Graph graph;
  Arguments arguments = c.settings;
  arguments["self"] = graph.tensor({size_name});
  const Value y = graph.call(c.op, arguments);
  graph.output(y);
  arguments["grad_output"] = y;
  if (!c.op.ends_with("avg_pool2d")) {
    arguments[state] = y[state == "indices" ? 1 : 2];
    graph.output(y[1], {}, DType::F32);
  }
  graph.output(graph.call(c.op + "_backward", arguments));
  return graph;
}

std::vector<Case> cases() {
  return {
      {"max_pool2d", {{"kernel_size", 3}, {"stride", 2}, {"padding", 1}}},
      {"min_pool2d", {{"kernel_size", {2, 5}}, {"stride", 1}, {"padding", "same"}, {"dilation", 2}}},
      {"avg_pool2d", {{"kernel_size", {2, 7}}, {"stride", {2, 1}}, {"padding", {0, 3}}, {"ceil_mode", true}}},
      {"max_pool2d", {{"kernel_size", {9, 8}}, {"stride", 1}, {"padding", 4}}},
      {"adaptive_max_pool2d", {{"output_size", {3, 4}}}},
      {"adaptive_avg_pool2d", {{"output_size", 1}}},
  };
}

class EverySchedule : public testing::TestWithParam<int> {
  void SetUp() override { setenv("MILLPOND_SCHEDULE", std::to_string(GetParam()).c_str(), 1); }
  void TearDown() override { unsetenv("MILLPOND_SCHEDULE"); }
};

TEST_P(EverySchedule, MatchesTheInterpreter) {
  std::mt19937 random(GetParam());
  const Case c = cases()[GetParam() % cases().size()];
  const Graph graph =
      forward_and_backward(c, GetParam() % 3 == 0 ? "indices" : "winners", GetParam() % 4 == 3 ? kSymbolic : kFixed);
  std::vector<int64_t> sizes{3, 5 + static_cast<int64_t>(random() % 4), 14 + static_cast<int64_t>(random() % 6)};
  std::vector<float> x(sizes[0] * sizes[1] * sizes[2]);
  std::ranges::generate(x, [&] { return random() % 200 == 0 ? NAN : static_cast<float>(random() % 7) - 3; });
  const auto describe = [](std::vector<float>& data, std::vector<int64_t>& shape) {
    return DLTensor{data.data(), {kDLCPU, 0}, count(shape), dlpack_dtype(DType::F32), shape.data(), nullptr, 0};
  };

  const Program program(graph);
  std::vector<TensorLayout> layouts = program.output_layouts({describe(x, sizes)});
  std::vector<std::vector<float>> results(layouts.size());
  std::vector<DLTensor> outputs;
  for (int i = 0; i < count(layouts); ++i) {
    results[i].assign(layouts[i].bytes() / 4, 1e30F);  // An element that no kernel writes then shows.
    outputs.push_back(describe(results[i], layouts[i].sizes));
  }
  program.run({describe(x, sizes)}, outputs);

  DlpackCall call("test");
  call.add(describe(x, sizes));
  const ExprArena arena;
  Shapes shapes(call.signature);
  Slots slots{{0, {x.begin(), x.end()}}};
  interpret(lower(graph, shapes, {.fix_sizes = true}).loops, slots);
  for (int i = 0; i < count(results); ++i) {
    const std::vector<float> expected(slots[i + 1].begin(), slots[i + 1].end());
    EXPECT_THAT(results[i], testing::Pointwise(testing::NanSensitiveFloatNear(1e-5), expected))
        << c.op << " output " << i;
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, EverySchedule, testing::Range(0, 13));

std::string assembly_of(const Case& c, const CpuTarget& target) {
  const ExprArena arena;
  Signature signature;
  append_tensor(signature, DType::BF16, true, std::vector<int64_t>{40, 30, 30}, std::vector<int64_t>{900, 30, 1});
  Shapes shapes(signature);
  Lowered lowered = lower(forward_and_backward(c, "winners", kFixed), shapes, {});
  const Machine machine{.lanes = target.lanes, .registers = target.registers, .maskable_bytes = target.maskable_bytes};
  const Kernel kernel = schedule_kernel(fuse(lowered, shapes).kernels[0], machine, shapes, 0, 0).kernel;
  return to_assembly(to_bitcode(kernel, target, {}), target);
}

TEST(Neon, KernelsCompileToItsVectors) {
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
  const CpuTarget neon{.triple = "aarch64-linux-gnu", .cpu = "generic", .registers = 32};
  EXPECT_THAT(assembly_of(cases()[0], neon), testing::ContainsRegex("fcmgt\tv[0-9]+\\.4s"));
}

TEST(X86, KernelsAlignTheirStackToALine) {
  const std::string triple = host_cpu().triple;
  if (!triple.starts_with("x86_64")) GTEST_SKIP();
  for (const CpuTarget& target :
       {CpuTarget{triple, "x86-64-v3", "", 8, 16, 4, true}, CpuTarget{triple, "x86-64-v4", "", 16, 32, 1, true}})
    EXPECT_THAT(assembly_of(cases()[0], target), testing::HasSubstr("andq\t$-64, %rsp"));
}

}  // namespace
}  // namespace millpond
