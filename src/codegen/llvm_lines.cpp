// Moves of whole cache lines: prefetches, stores that bypass the caches, and copies that are spread over other work.
#include "codegen/llvm_builder.h"

namespace millpond {

using V = LlvmBuilder::V;

void LlvmBuilder::prefetch(const Access& access) {
  constexpr int second_level = 2;
  V pointer = CreateGEP(storage_type(access.dtype), access.memory, access.address);
  CreateIntrinsic(getVoidTy(), llvm::Intrinsic::prefetch, {pointer, getInt32(0), getInt32(second_level), getInt32(1)});
}

void LlvmBuilder::stream(V value, V pointer) {
  const llvm::Align alignment(std::min<uint64_t>(value->getType()->getPrimitiveSizeInBits() / 8, kLineBytes));
  llvm::MDNode* yes = llvm::MDNode::get(getContext(), llvm::ConstantAsMetadata::get(getInt32(1)));
  CreateAlignedStore(value, pointer, alignment)->setMetadata(llvm::LLVMContext::MD_nontemporal, yes);
}

LlvmBuilder::Queue LlvmBuilder::new_queue(bool streamed) {
  llvm::IRBuilder<> entry = at_entry();
  const Queue queue{entry.CreateAlloca(getPtrTy()), entry.CreateAlloca(getPtrTy()), entry.CreateAlloca(getInt64Ty()),
                    streamed};
  entry.CreateStore(getInt64(0), queue.left);
  return queue;
}

void LlvmBuilder::copy_line(const Queue& queue, V left) {
  const auto in = [&](V end) { return CreatePtrAdd(CreateLoad(getPtrTy(), end), CreateNeg(left)); };
  V line = CreateAlignedLoad(llvm::FixedVectorType::get(getInt64Ty(), kLineBytes / 8), in(queue.from), kAnyAlignment);
  if (queue.streamed) return stream(line, in(queue.to));
  CreateAlignedStore(line, in(queue.to), kAnyAlignment);
}

void LlvmBuilder::enqueue(const Queue& queue, const Access& to, const Access& from, V lines) {
  finish(queue);
  V bytes = CreateMul(lines, getInt64(kLineBytes));
  for (const auto& [run, end] : {std::pair(to, queue.to), {from, queue.from}})
    CreateStore(CreatePtrAdd(CreateGEP(storage_type(run.dtype), run.memory, run.address), bytes), end);
  CreateStore(bytes, queue.left);
}

void LlvmBuilder::drain(const Queue& queue, int64_t lines) {
  V left = CreateLoad(getInt64Ty(), queue.left);
  if_then(CreateICmpSGE(left, getInt64(lines * kLineBytes)), [&] {
    for (int64_t i = 0; i < lines; ++i) copy_line(queue, CreateSub(left, getInt64(i * kLineBytes)));
    CreateStore(CreateSub(left, getInt64(lines * kLineBytes)), queue.left);
  });
}

void LlvmBuilder::finish(const Queue& queue) {
  V left = CreateLoad(getInt64Ty(), queue.left);
  loop(getInt64(0), left, getInt64(kLineBytes), {}, [&](V done, const Values&) {
    copy_line(queue, CreateSub(left, done));
    return Values{};
  });
}

}  // namespace millpond
