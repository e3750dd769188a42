// LLVM's IR builder, with the arithmetic and the memory accesses of the kernel IR. A value is a vector if any of its
// operands is. Scalar indices have 64 bits; vectors of them have 32 unless the kernel is wide.
#pragma once

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include <map>
#include <unordered_set>

#include "codegen/cpu_target.h"
#include "kernel/kernel.h"

namespace millpond {

class LlvmBuilder : public llvm::IRBuilder<> {
 public:
  using V = llvm::Value*;
  using Values = std::vector<V>;

  /// Where some lanes are in memory. They take part if `uniform` and their bit of `mask` hold; either may be null.
  struct Access {
    DType dtype;
    V memory;
    V address;
    bool adjacent_lanes;
    V uniform = nullptr;
    V mask = nullptr;
    bool streamed = false;
  };

  /// Variables that hold the ends of two runs of lines, and the bytes before those ends that are yet to be copied.
  struct Queue {
    V to;
    V from;
    V left;
    bool streamed;
  };

  LlvmBuilder(llvm::Module& module, const Kernel& kernel, const CpuTarget& target)
      : IRBuilder(module.getContext()),
        module_(module),
        kernel_(kernel),
        target_(target),
        has_short_nans_(has_short_nans(kernel)) {}

  static bool is_vector(V value) { return value != nullptr && value->getType()->isVectorTy(); }
  llvm::Type* type_of(Type type, bool vector);
  V constant_of(Expr e);
  V lane_numbers();
  V splat(V value, Type type);
  /// A condition as the target keeps it. Left to itself, LLVM packs one into 16-bit lanes wherever it outlives a block.
  V mask_of(V condition);
  V condition_of(V mask);

  /// Any op whose result depends on its operands alone.
  V compute(Expr e, Values args);
  V floor_divide(Expr e, V dividend, V divisor, V multiplier, V shift);

  V load(const Access& access, Expr fill);
  /// Each lane moves two narrow elements, which it holds as one integer.
  V load_pair(const Access& access, Expr fill);
  V element_of(V pair, DType dtype, int64_t which);
  void store_pair(const Access& access, V low, V high, bool is_exact);
  void prefetch(const Access& access);
  void store(const Access& access, V value, bool is_exact);

  Queue new_queue(bool streamed);
  void enqueue(const Queue& queue, const Access& to, const Access& from, V lines);
  void drain(const Queue& queue, int64_t lines);
  void finish(const Queue& queue);

  void if_then(V condition, const std::function<void()>& body, bool is_rare = false);
  /// Carries values through the loop, and returns their last ones.
  Values loop(V begin, V end, V step, const Values& initial, const std::function<Values(V, const Values&)>& body);

 private:
  /// NumPy allows arrays at any address.
  static constexpr llvm::Align kAnyAlignment = llvm::Align::Constant<1>();

  static V like(V value, int64_t number) { return llvm::ConstantInt::getSigned(value->getType(), number); }
  llvm::Type* shaped_like(V value, llvm::Type* element) const { return value->getType()->getWithNewType(element); }
  bool has_mask_registers() const { return target_.maskable_bytes == 1; }
  llvm::BasicBlock* new_block();

  V real_arithmetic(Op op, const Values& args);
  V integer_arithmetic(Op op, const Values& args);
  V transcendental(Op op, const Values& args);
  V call_sleef(Op op, const Values& args);
  V convert(V value, Type from, Type to);

  static bool has_short_nans(const Kernel& kernel);
  llvm::Type* storage_type(DType dtype);
  V encode(DType dtype, V value, bool is_exact);
  V decode(DType dtype, V stored);
  Access as_pairs(Access access);
  V join_bfloats(V low, V high, bool is_exact);
  V filled_memory(llvm::Constant* fill);
  V pointer_or(const Access& access, V stand_in);
  V gather(const Access& access, llvm::Constant* fill);
  void stream(V value, V pointer);
  void copy_line(const Queue& queue, V left);
  llvm::IRBuilder<> at_entry();
  V lane_buffer();
  void store_some_lanes(V value, V pointer, V mask);
  void copy_lanes(V to, V from, llvm::Type* element, V mask);

  llvm::Module& module_;
  const Kernel& kernel_;
  const CpuTarget& target_;
  bool has_short_nans_;
  std::map<llvm::Constant*, V> fills_;
  V lane_buffer_ = nullptr;
};

/// Adds a CpuFunction named `kernel`.
void emit_function(llvm::Module& module, const Kernel& kernel, const CpuTarget& target,
                   const std::unordered_set<Expr>& assumed_numbers);

}  // namespace millpond
