#include <bit>
#include <numeric>

#include "codegen/llvm_builder.h"
#include "expr/value.h"
#include "support/check.h"

namespace millpond {

using V = LlvmBuilder::V;
namespace intrinsic = llvm::Intrinsic;

llvm::Type* LlvmBuilder::type_of(Type type, bool vector) {
  llvm::Type* const scalars[] = {getInt1Ty(),  getIntNTy(vector && !kernel_.wide ? 32 : 64),
                                 getInt32Ty(), getInt64Ty(),
                                 getFloatTy(), getDoubleTy()};
  llvm::Type* element = scalars[static_cast<int>(type)];
  return vector ? llvm::FixedVectorType::get(element, kernel_.lanes) : element;
}

V LlvmBuilder::constant_of(Expr e) {
  llvm::Type* type = type_of(e->type, false);
  return is_float(e->type) ? llvm::ConstantFP::get(type, e->real())
                           : llvm::ConstantInt::get(type, e->value, e->type != Type::Bool);
}

V LlvmBuilder::lane_numbers() { return CreateStepVector(type_of(Type::Index, true)); }

V LlvmBuilder::splat(V value, Type type) {
  if (is_vector(value)) return value;
  if (type == Type::Index) value = CreateTrunc(value, type_of(type, true)->getScalarType());
  return CreateVectorSplat(kernel_.lanes, value);
}

V LlvmBuilder::mask_of(V condition) {
  if (has_mask_registers()) return splat(condition, Type::Bool);
  return splat(CreateSExt(condition, shaped_like(condition, getInt32Ty())), Type::I32);
}

V LlvmBuilder::condition_of(V mask) { return has_mask_registers() ? mask : CreateIsNeg(mask); }

V LlvmBuilder::floor_divide(Expr e, V dividend, V divisor, V multiplier, V shift) {
  const std::optional<int64_t> fixed = as_integer(e->args[1]);
  if (fixed && std::has_single_bit(static_cast<uint64_t>(*fixed)))
    return CreateAShr(dividend, std::countr_zero(static_cast<uint64_t>(*fixed)));
  if (is_vector(dividend) || is_vector(divisor)) {
    for (V* operand : {&dividend, &divisor}) *operand = splat(*operand, Type::Index);
  }
  // Below zero, the floor of a / b is ~(~a / b).
  V sign = e->args[0]->range.lo >= 0 ? nullptr : CreateAShr(dividend, dividend->getType()->getScalarSizeInBits() - 1);
  V result = sign != nullptr ? CreateXor(dividend, sign) : dividend;
  if (multiplier != nullptr) {
    multiplier = CreateAnd(multiplier, UINT32_MAX);
    if (is_vector(result)) {
      multiplier = splat(multiplier, Type::I64);
      shift = splat(shift, Type::Index);
    }
    V high = CreateLShr(CreateMul(CreateZExt(result, multiplier->getType()), multiplier), 32);
    result = CreateLShr(CreateAdd(CreateTrunc(high, result->getType()), result), shift);
  } else {
    result = CreateUDiv(result, fixed ? divisor : CreateBinaryIntrinsic(intrinsic::smax, divisor, like(divisor, 1)));
  }
  return sign != nullptr ? CreateXor(result, sign) : result;
}

V LlvmBuilder::real_arithmetic(Op op, const Values& args) {
  V a = args[0];
  V b = args.size() > 1 ? args[1] : nullptr;
  switch (op) {
    case Op::Add: return CreateFAdd(a, b);
    case Op::Sub: return CreateFSub(a, b);
    case Op::Mul: return CreateFMul(a, b);
    case Op::Quotient:  // The divider works beside everything else.
    case Op::Div: return CreateFDiv(a, b);
    case Op::Neg: return CreateFNeg(a);
    case Op::Abs: return CreateUnaryIntrinsic(intrinsic::fabs, a);
    case Op::Sqrt: return CreateUnaryIntrinsic(intrinsic::sqrt, a);
    case Op::Rsqrt: return CreateFDiv(llvm::ConstantFP::get(a->getType(), 1), real_arithmetic(Op::Sqrt, args));
    case Op::Greatest:
    case Op::Least: {
      // The inner choice is x86's max or min instruction, which keeps `a` on a tie and when either is NaN.
      V best = CreateSelect(op == Op::Greatest ? CreateFCmpOGT(b, a) : CreateFCmpOLT(b, a), b, a);
      return CreateSelect(CreateFCmpORD(b, b), best, b);
    }
    case Op::Less: return CreateFCmpOLT(a, b);
    case Op::LessEqual: return CreateFCmpOLE(a, b);
    case Op::Equal: return CreateFCmpOEQ(a, b);
    case Op::NotEqual: return a == b ? CreateFCmpUNO(a, b) : CreateFCmpUNE(a, b);
    default: return transcendental(op, args);
  }
}

V LlvmBuilder::integer_arithmetic(Op op, const Values& args) {
  V a = args[0];
  V b = args.size() > 1 ? args[1] : nullptr;
  switch (op) {
    case Op::Add: return CreateAdd(a, b);
    case Op::Sub: return CreateSub(a, b);
    case Op::Product:
    case Op::Mul: return std::accumulate(args.begin() + 1, args.end(), a, [&](V x, V y) { return CreateMul(x, y); });
    case Op::Div: {
      // The two divisors on which the instruction can trap.
      V traps = CreateICmpULT(CreateAdd(b, like(b, 1)), like(b, 2));
      return CreateSelect(traps, CreateNeg(a), CreateSDiv(a, CreateSelect(traps, like(b, 1), b)));
    }
    case Op::Neg: return CreateNeg(a);
    case Op::Abs: return CreateBinaryIntrinsic(intrinsic::abs, a, getFalse());
    case Op::Max:
    case Op::Greatest: return CreateBinaryIntrinsic(intrinsic::smax, a, b);
    case Op::Min:
    case Op::Least: return CreateBinaryIntrinsic(intrinsic::smin, a, b);
    case Op::Less: return CreateICmpSLT(a, b);
    case Op::LessEqual: return CreateICmpSLE(a, b);
    case Op::Equal: return CreateICmpEQ(a, b);
    case Op::NotEqual: return CreateICmpNE(a, b);
    case Op::And: return CreateAnd(args);
    case Op::Or: return CreateOr(a, b);
    case Op::Not: return CreateNot(a);
    default: MILLPOND_UNREACHABLE();
  }
}

V LlvmBuilder::convert(V value, Type from, Type to) {
  llvm::Type* type = type_of(to, is_vector(value));
  if (is_float(from)) return is_float(to) ? CreateFPCast(value, type) : CreateFreeze(CreateFPToSI(value, type));
  if (is_float(to)) return from == Type::Bool ? CreateUIToFP(value, type) : CreateSIToFP(value, type);
  return CreateIntCast(value, type, from != Type::Bool);
}

V LlvmBuilder::compute(Expr e, Values args) {
  if (e->op == Op::And && uses(e, kUsesMemory) && std::ranges::any_of(args, is_vector)) {
    for (V& arg : args) arg = mask_of(arg);
    return condition_of(CreateAnd(args));
  }
  if (e->op == Op::Shuffle || std::ranges::any_of(args, is_vector)) {
    for (int i = 0; i < count(args); ++i) args[i] = splat(args[i], e->args[i]->type);
  }
  switch (e->op) {
    case Op::Select: return CreateSelect(args[0], args[1], args[2]);
    case Op::Shuffle: {
      // For x86, LLVM finds the cheap forms only among integers.
      llvm::Type* type = args[0]->getType();
      for (V& arg : args) arg = CreateBitCast(arg, shaped_like(arg, getIntNTy(type->getScalarSizeInBits())));
      return CreateBitCast(CreateShuffleVector(args[0], args[1], std::vector<int>(e->ints.begin(), e->ints.end())),
                           type);
    }
    case Op::Cast: return convert(args[0], e->args[0]->type, e->type);
    case Op::Round: {
      const auto dtype = static_cast<DType>(e->value);
      V stored = encode(dtype, args[0], false);
      if (dtype != DType::BF16) return decode(dtype, stored);
      // Clearing the low half is cheaper than narrowing and widening again.
      auto* narrowed = llvm::dyn_cast<llvm::TruncInst>(stored);
      return narrowed != nullptr ? CreateBitCast(CreateShl(narrowed->getOperand(0), 16), args[0]->getType())
                                 : decode(dtype, stored);
    }
    default: return is_float(e->args[0]->type) ? real_arithmetic(e->op, args) : integer_arithmetic(e->op, args);
  }
}

}  // namespace millpond
