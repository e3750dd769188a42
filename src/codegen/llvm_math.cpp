// Transcendental functions. The float32 ones behind activations are written in place, within 2 ulp: a call would spill
// every vector register, and SLEEF's erf takes ten times as long as the pool beside it. SLEEF has the rest.
#include <fmt/format.h>

#include <numbers>
#include <numeric>

#include "codegen/llvm_builder.h"
#include "expr/rewrite.h"

namespace millpond {

using V = LlvmBuilder::V;

namespace {

/// Minimax fits, highest power first.
using Coefficients = std::initializer_list<float>;

class FloatMath {
 public:
  FloatMath(LlvmBuilder& builder, llvm::Type* type, bool has_fma) : b_(builder), type_(type), has_fma_(has_fma) {}

  V exp(V x) {
    x = at_most(b_.CreateSelect(b_.CreateFCmpOLT(x, number(-104)), number(-104), x), 89);
    auto [result, bits] = exp_in_parts(x, 2 * 127);
    // Two factors reach subnormals and infinity, which one cannot.
    V half = b_.CreateLShr(bits, 1);
    for (V exponent : {half, b_.CreateSub(bits, half)})
      result = b_.CreateFMul(result, b_.CreateBitCast(b_.CreateShl(exponent, 23), type_));
    return result;
  }

  V erf(V x) {
    V size = at_most(b_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x), 4);
    V near = polynomial(b_.CreateFMul(size, size), {7.8890334e-05F, -0.0008020817F, 0.005189533F, -0.026854442F,
                                                    0.112836F, -0.37612626F, 0.12837917F});
    V log_tail = polynomial(b_.CreateFSub(size, number(1)), {0.00012838024F, -0.0015749882F, 0.009514177F,
                                                             -0.041264497F, -0.84317875F, -2.6389618F, -1.8496056F});
    return odd(x, is_below(size, 1), multiply_add(near, size, size), moderate_exp(log_tail));
  }

  V tanh(V x) {
    V size = at_most(b_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x), 10);
    V square = b_.CreateFMul(size, size);
    V near = polynomial(square, {-0.005716967F, 0.02065052F, -0.053743478F, 0.13331491F, -0.33333284F});
    V tail = b_.CreateFDiv(number(2), b_.CreateFAdd(moderate_exp(b_.CreateFAdd(size, size)), number(1)));
    return odd(x, is_below(size, 0.625), multiply_add(b_.CreateFMul(near, square), size, size), tail);
  }

 private:
  V number(double value) const { return llvm::ConstantFP::get(type_, static_cast<float>(value)); }
  /// NaN passes both of these.
  V is_below(V x, double bound) { return b_.CreateFCmpULT(x, number(bound)); }
  V at_most(V x, double bound) { return b_.CreateSelect(b_.CreateFCmpOGT(x, number(bound)), number(bound), x); }

  V multiply_add(V a, V b, V c) {
    return has_fma_ ? b_.CreateIntrinsic(type_, llvm::Intrinsic::fma, {a, b, c})
                    : b_.CreateFAdd(b_.CreateFMul(a, b), c);
  }

  V polynomial(V x, Coefficients coefficients) {
    V sum = nullptr;
    for (const float c : coefficients) sum = sum == nullptr ? number(c) : multiply_add(sum, x, number(c));
    return sum;
  }

  /// An odd function that is `near` around zero, and one less `tail` further out.
  V odd(V x, V is_near, V near, V tail) {
    return b_.CreateCopySign(b_.CreateSelect(is_near, near, b_.CreateFSub(number(1), tail)), x);
  }

  /// exp(x - n * ln 2) for the nearest n, and an integer whose low bits are n plus `bias`.
  std::pair<V, V> exp_in_parts(V x, double bias) {
    V shifter = number(0x1.8p23 + bias);
    constexpr double short_ln2 = 0x1.63p-1;
    V shifted = multiply_add(x, number(std::numbers::log2e), shifter);
    V n = b_.CreateFSub(shifted, shifter);
    V rest = multiply_add(n, number(short_ln2 - std::numbers::ln2), multiply_add(n, number(-short_ln2), x));
    return {polynomial(rest, {0.0013814559F, 0.008368736F, 0.04166839F, 0.16666521F, 0.49999994F, 1, 1}),
            b_.CreateBitCast(shifted, type_->getWithNewType(b_.getInt32Ty()))};
  }

  /// For results that are normal numbers.
  V moderate_exp(V x) {
    const auto [fraction, bits] = exp_in_parts(x, 127);
    return b_.CreateFMul(fraction, b_.CreateBitCast(b_.CreateShl(bits, 23), type_));
  }

  LlvmBuilder& b_;
  llvm::Type* type_;
  bool has_fma_;
};

}  // namespace

V LlvmBuilder::transcendental(Op op, const Values& args) {
  if (args[0]->getType()->getScalarType()->isFloatTy()) {
    FloatMath math(*this, args[0]->getType(), target_.has_fma);
    if (op == Op::Exp) return math.exp(args[0]);
    if (op == Op::Erf) return math.erf(args[0]);
    if (op == Op::Tanh) return math.tanh(args[0]);
  }
  return call_sleef(op, args);
}

/// SLEEF's functions take one register, so a vector of doubles needs two calls.
V LlvmBuilder::call_sleef(Op op, const Values& args) {
  llvm::Type* element = args[0]->getType()->getScalarType();
  const bool vector = is_vector(args[0]);
  const int width = element->isFloatTy() ? kernel_.lanes : kernel_.lanes / 2;
  const std::string suffix = vector ? fmt::format("{}{}", element->isFloatTy() ? 'f' : 'd', width)
                                    : std::string(element->isFloatTy() ? "f" : "");
  llvm::Type* type = vector ? llvm::FixedVectorType::get(element, width) : element;
  llvm::FunctionCallee function =
      module_.getOrInsertFunction(fmt::format("Sleef_{}{}_u10", name_of(op), suffix),
                                  llvm::FunctionType::get(type, std::vector(args.size(), type), false));
  auto* declared = llvm::cast<llvm::Function>(function.getCallee());
  declared->setDoesNotAccessMemory();
  declared->setSpeculatable();
  declared->setDoesNotThrow();
  declared->setWillReturn();
  if (!vector || width == kernel_.lanes) return CreateCall(function, args);
  std::vector<int> lanes(kernel_.lanes);
  std::iota(lanes.begin(), lanes.end(), 0);
  Values halves;
  for (const int first : {0, width}) {
    Values parts = args;
    for (V& part : parts) part = CreateShuffleVector(part, llvm::ArrayRef(lanes).slice(first, width));
    halves.push_back(CreateCall(function, parts));
  }
  return CreateShuffleVector(halves[0], halves[1], lanes);
}

}  // namespace millpond
