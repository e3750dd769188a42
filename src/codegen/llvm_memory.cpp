// Loads, stores and the conversions that go with them. No lane that is masked off is stored, or can fault.
#include <llvm/Analysis/VectorUtils.h>

#include <numeric>

#include "codegen/llvm_builder.h"
#include "expr/rewrite.h"
#include "expr/value.h"

namespace millpond {

using V = LlvmBuilder::V;

namespace {
/// Accesses this close share the choice between their memory and a stand-in.
constexpr int64_t kSharedChoiceBytes = 1024;
/// The smallest on any target.
constexpr int64_t kPageBytes = 4096;

struct LaneRun {
  int first;
  int length;
};

/// The lanes that a mask enables, if they are known and adjacent.
std::optional<LaneRun> run_of(V mask) {
  if (mask == nullptr || !llvm::isa<llvm::Constant>(mask)) return std::nullopt;
  unsigned first = 0;
  unsigned length = 0;
  if (!llvm::possiblyDemandedEltsInMask(mask).isShiftedMask(first, length)) return std::nullopt;
  return LaneRun{static_cast<int>(first), static_cast<int>(length)};
}

int64_t known_part_of(V address) {
  const auto* known = llvm::dyn_cast<llvm::ConstantInt>(address);
  return known != nullptr ? known->getSExtValue() : 0;
}
}  // namespace

/// Arithmetic passes on an operand's NaN or makes the default one. If all of those fit a bfloat16, rounding cannot
/// carry one into infinity or zero.
bool LlvmBuilder::has_short_nans(const Kernel& kernel) {
  return std::ranges::none_of(nodes_of(expressions_of(kernel.body)), [&](Expr e) {
    if (e->op != Op::Load) return e->op >= Op::Exp && e->op <= Op::Pow;
    const Memory& memory = kernel.memories[e->value];
    return !memory.is_scratch() && is_float(memory.dtype) && memory.dtype != DType::BF16;
  });
}

llvm::Type* LlvmBuilder::storage_type(DType dtype) {
  if (dtype == DType::F32 || dtype == DType::F64) return type_of(compute_type(dtype), false);
  return getIntNTy(8 * size_of(dtype));
}

V LlvmBuilder::encode(DType dtype, V value, bool is_exact) {
  llvm::Type* stored = shaped_like(value, storage_type(dtype));
  if (dtype == DType::F16) return CreateBitCast(CreateFPTrunc(value, shaped_like(value, getHalfTy())), stored);
  if (dtype != DType::BF16) return CreateTrunc(value, stored);
  // AVX-512's conversion flushes subnormals, so this rounds with integers.
  V bits = CreateBitCast(value, shaped_like(value, getInt32Ty()));
  if (!is_exact) {
    V is_odd = CreateIsNotNull(CreateAnd(bits, 0x10000));
    V rounded = CreateSelect(is_odd, CreateAdd(bits, like(bits, 0x8000)), CreateAdd(bits, like(bits, 0x7FFF)));
    bits = has_short_nans_ ? rounded : CreateSelect(CreateFCmpORD(value, value), rounded, like(bits, 0x7FC00000));
  }
  return CreateTrunc(CreateLShr(bits, 16), stored);
}

V LlvmBuilder::decode(DType dtype, V stored) {
  if (size_of(dtype) >= 4) return stored;
  if (dtype == DType::F16)
    return CreateFPExt(CreateBitCast(stored, shaped_like(stored, getHalfTy())), shaped_like(stored, getFloatTy()));
  V wide = CreateIntCast(stored, shaped_like(stored, getInt32Ty()), dtype == DType::I8 || dtype == DType::I16);
  return dtype == DType::BF16 ? CreateBitCast(CreateShl(wide, 16), shaped_like(stored, getFloatTy())) : wide;
}

/// Something to read instead of an element that is out of bounds, which needs no branch.
V LlvmBuilder::filled_memory(llvm::Constant* fill) {
  V& memory = fills_[fill];
  if (memory == nullptr) {
    const auto elements = kernel_.lanes + (8 * kSharedChoiceBytes / fill->getType()->getScalarSizeInBits());
    llvm::Constant* lanes =
        llvm::ConstantArray::get(llvm::ArrayType::get(fill->getType(), elements), std::vector(elements, fill));
    auto* global = llvm::cast<llvm::GlobalVariable>(
        module_.getOrInsertGlobal("fill" + std::to_string(fills_.size()), lanes->getType()));
    global->setInitializer(lanes);
    global->setLinkage(llvm::GlobalValue::PrivateLinkage);
    global->setAlignment(llvm::Align(kLineBytes));
    memory = global;
  }
  return memory;
}

/// Where the access is if its uniform condition holds, and otherwise somewhere in `stand_in`.
V LlvmBuilder::pointer_or(const Access& access, V stand_in) {
  llvm::Type* element = storage_type(access.dtype);
  const int64_t rest = floor_modulo(known_part_of(access.address), kSharedChoiceBytes / size_of(access.dtype));
  V shared = CreateGEP(element, access.memory, CreateSub(access.address, getInt64(rest)));
  return CreateConstGEP1_64(element, CreateSelect(access.uniform, shared, stand_in), rest);
}

llvm::IRBuilder<> LlvmBuilder::at_entry() {
  llvm::BasicBlock& entry = GetInsertBlock()->getParent()->getEntryBlock();
  return {&entry, entry.begin()};
}

V LlvmBuilder::lane_buffer() {
  V vectors = getInt32(1 + (kSharedChoiceBytes / 8 / kernel_.lanes));
  if (lane_buffer_ == nullptr) lane_buffer_ = at_entry().CreateAlloca(type_of(Type::I64, true), vectors);
  return lane_buffer_;
}

/// For targets without masked moves, where LLVM's own expansion would branch once for every lane.
void LlvmBuilder::copy_lanes(V to, V from, llvm::Type* element, V mask) {
  V bits = CreateZExt(CreateBitCast(mask, getIntNTy(kernel_.lanes)), getInt64Ty());
  V end = CreateSub(getInt64(64), CreateBinaryIntrinsic(llvm::Intrinsic::ctlz, bits, getFalse()));
  loop(getInt64(0), end, getInt64(1), {}, [&](V i, const Values&) {
    if_then(CreateTrunc(CreateLShr(bits, i), getInt1Ty()), [&] {
      CreateAlignedStore(CreateAlignedLoad(element, CreateGEP(element, from, i), kAnyAlignment),
                         CreateGEP(element, to, i), kAnyAlignment);
    });
    return Values{};
  });
}

V LlvmBuilder::gather(const Access& access, llvm::Constant* fill) {
  V mask = splat(access.uniform != nullptr ? access.uniform : getTrue(), Type::Bool);
  if (access.mask != nullptr) mask = CreateAnd(access.mask, mask);
  V address = splat(access.address, Type::Index);
  V fills = CreateVectorSplat(kernel_.lanes, fill);
  if (size_of(access.dtype) >= 4 && has_mask_registers()) {
    return CreateMaskedGather(fills->getType(), CreateGEP(fill->getType(), access.memory, address), kAnyAlignment, mask,
                              fills);
  }
  // Lanes are loaded one by one, and those that are off read element 0 rather than branch.
  address = CreateSelect(mask, address, like(address, 0));
  V result = fills;
  for (int i = 0; i < kernel_.lanes; ++i) {
    V pointer = CreateGEP(fill->getType(), access.memory, CreateExtractElement(address, i));
    result = CreateInsertElement(result, CreateAlignedLoad(fill->getType(), pointer, kAnyAlignment), i);
  }
  return CreateSelect(mask, result, fills);
}

V LlvmBuilder::load(const Access& access, Expr fill) {
  auto* stored_fill = llvm::cast<llvm::Constant>(encode(access.dtype, constant_of(fill), true));
  if (!access.adjacent_lanes && (is_vector(access.address) || access.mask != nullptr))
    return decode(access.dtype, gather(access, stored_fill));
  llvm::Type* element = stored_fill->getType();
  V fills = access.adjacent_lanes ? CreateVectorSplat(kernel_.lanes, stored_fill) : stored_fill;
  V pointer = CreateGEP(element, access.memory, access.address);
  if (access.uniform != nullptr) pointer = pointer_or(access, filled_memory(stored_fill));
  if (access.mask != nullptr && size_of(access.dtype) >= target_.maskable_bytes) {
    return decode(access.dtype, CreateMaskedLoad(fills->getType(), pointer, kAnyAlignment, access.mask, fills));
  }
  if (const std::optional<LaneRun> run = run_of(access.mask)) {
    V part = CreateAlignedLoad(llvm::FixedVectorType::get(element, run->length),
                               CreateConstGEP1_64(element, pointer, run->first), kAnyAlignment);
    std::vector<int> sources(kernel_.lanes, llvm::PoisonMaskElem);
    std::iota(sources.begin() + run->first, sources.begin() + run->first + run->length, 0);
    return decode(access.dtype, CreateSelect(access.mask, CreateShuffleVector(part, sources), fills));
  }
  if (access.mask != nullptr) {
    // A vector within one page can be read whole if any of its lanes can.
    const int64_t bytes = int64_t{kernel_.lanes} * size_of(access.dtype);
    pointer = CreateSelect(CreateOrReduce(access.mask), pointer, filled_memory(stored_fill));
    V straddles =
        CreateICmpUGT(CreateAnd(CreatePtrToInt(pointer, getInt64Ty()), kPageBytes - 1), getInt64(kPageBytes - bytes));
    if_then(straddles, [&] { copy_lanes(lane_buffer(), pointer, element, access.mask); }, true);
    V whole = CreateAlignedLoad(fills->getType(), CreateSelect(straddles, lane_buffer(), pointer), kAnyAlignment);
    return CreateSelect(access.mask, decode(access.dtype, whole), decode(access.dtype, fills));
  }
  return decode(access.dtype, CreateAlignedLoad(fills->getType(), pointer, kAnyAlignment));
}

LlvmBuilder::Access LlvmBuilder::as_pairs(Access access) {
  const int64_t pairs = known_part_of(access.address) / 2;
  access.memory = CreateGEP(storage_type(access.dtype), access.memory, CreateSub(access.address, getInt64(2 * pairs)));
  access.address = getInt64(pairs);
  access.dtype = size_of(access.dtype) == 2 ? DType::I32 : DType::I16;
  return access;
}

V LlvmBuilder::load_pair(const Access& access, Expr fill) {
  const auto bits = llvm::cast<llvm::ConstantInt>(encode(access.dtype, constant_of(fill), true))->getZExtValue();
  return load(as_pairs(access), integer(Type::I32, static_cast<int64_t>(bits << (8 * size_of(access.dtype)) | bits)));
}

V LlvmBuilder::element_of(V pair, DType dtype, int64_t which) {
  const int bits = 8 * size_of(dtype);
  if (dtype == DType::BF16)
    return CreateBitCast(which == 0 ? CreateShl(pair, 16) : CreateAnd(pair, 0xFFFF0000), type_of(Type::F32, true));
  if (range_of(dtype).lo < 0) return CreateAShr(CreateShl(pair, 32 - ((which + 1) * bits)), 32 - bits);
  return which == 0 ? CreateAnd(pair, 0xFF) : CreateLShr(CreateAnd(pair, 0xFFFF), 8);
}

/// Rounds both at once, as 16-bit integers.
V LlvmBuilder::join_bfloats(V low, V high, bool is_exact) {
  llvm::Type* words = type_of(Type::I32, true);
  llvm::Type* halves = llvm::FixedVectorType::get(getInt16Ty(), 2 * kernel_.lanes);
  for (V* value : {&low, &high}) {
    if (!is_exact && !has_short_nans_)
      *value = CreateSelect(CreateFCmpORD(*value, *value), *value, llvm::ConstantFP::getQNaN((*value)->getType()));
    *value = CreateBitCast(*value, words);
  }
  if (is_exact && !has_mask_registers()) return CreateOr(CreateLShr(low, 16), high);
  const auto parts = [&](int which) {
    // Only AVX-512 can take these from two vectors in one shuffle.
    if (!has_mask_registers()) {
      return CreateBitCast(which == 0 ? CreateOr(CreateAnd(low, 0xFFFF), CreateShl(high, 16))
                                      : CreateOr(CreateLShr(low, 16), CreateAnd(high, 0xFFFF0000)),
                           halves);
    }
    std::vector<int> sources;
    for (int i = which; i < 2 * kernel_.lanes; i += 2) sources.insert(sources.end(), {i, (2 * kernel_.lanes) + i});
    return CreateShuffleVector(CreateBitCast(low, halves), CreateBitCast(high, halves), sources);
  };
  V kept = parts(1);
  if (!is_exact && has_mask_registers()) {
    V rounds_up = CreateICmpUGT(CreateOr(parts(0), CreateAnd(kept, 1)), like(kept, INT16_MIN));
    kept = CreateSelect(rounds_up, CreateAdd(kept, like(kept, 1)), kept);
  } else if (!is_exact) {
    V rest = CreateBinaryIntrinsic(llvm::Intrinsic::usub_sat, parts(0), CreateAnd(CreateNot(kept), 1));
    kept = CreateAdd(kept, CreateLShr(rest, 15));
  }
  return CreateBitCast(kept, words);
}

void LlvmBuilder::store_pair(const Access& access, V low, V high, bool is_exact) {
  for (V* value : {&low, &high}) *value = splat(*value, Type::I32);
  if (access.dtype == DType::BF16) return store(as_pairs(access), join_bfloats(low, high, is_exact), true);
  const int bits = 8 * size_of(access.dtype);
  if (!is_exact || range_of(access.dtype).lo < 0) low = CreateAnd(low, (1 << bits) - 1);
  store(as_pairs(access), CreateOr(low, CreateShl(high, bits)), true);
}

void LlvmBuilder::store(const Access& access, V value, bool is_exact) {
  const bool scatters =
      !access.adjacent_lanes && (is_vector(access.address) || is_vector(value) || access.mask != nullptr);
  if ((access.adjacent_lanes || scatters) && !is_vector(value)) value = CreateVectorSplat(kernel_.lanes, value);
  value = encode(access.dtype, value, is_exact);
  llvm::Type* element = value->getType()->getScalarType();
  V pointer = CreateGEP(element, access.memory, scatters ? splat(access.address, Type::Index) : access.address);
  if (scatters) {
    return if_then(access.uniform, [&] {
      if_then(access.mask != nullptr ? CreateOrReduce(access.mask) : nullptr,
              [&] { CreateMaskedScatter(value, pointer, kAnyAlignment, access.mask); });
    });
  }
  if (access.streamed) return if_then(access.uniform, [&] { stream(value, pointer); });
  // Around a branch, LLVM would move values far from their uses and then spill them.
  if (access.uniform != nullptr) pointer = pointer_or(access, lane_buffer());
  if (access.mask == nullptr) {
    CreateAlignedStore(value, pointer, kAnyAlignment);
  } else if (has_mask_registers()) {
    CreateMaskedStore(value, pointer, kAnyAlignment, access.mask);
  } else {
    store_some_lanes(value, pointer, access.mask);
  }
}

/// Before AVX-512, a masked store is missing or, on AMD, many times slower than a plain one.
void LlvmBuilder::store_some_lanes(V value, V pointer, V mask) {
  llvm::Type* element = value->getType()->getScalarType();
  if (const std::optional<LaneRun> run = run_of(mask)) {
    CreateAlignedStore(CreateShuffleVector(value, llvm::createSequentialMask(run->first, run->length, 0)),
                       CreateConstGEP1_64(element, pointer, run->first), kAnyAlignment);
    return;
  }
  V is_whole = CreateAndReduce(mask);
  CreateAlignedStore(value, CreateSelect(is_whole, pointer, lane_buffer()), kAnyAlignment);
  if_then(CreateNot(is_whole), [&] {
    if (std::cmp_less(element->getScalarSizeInBits() / 8, target_.maskable_bytes))
      return copy_lanes(pointer, lane_buffer(), element, mask);
    CreateMaskedStore(value, pointer, kAnyAlignment, mask);
  });
}

}  // namespace millpond
