#include "codegen/gpu_values.h"

#include <bit>
#include <cmath>

#include "expr/rewrite.h"
#include "expr/value.h"
#include "support/check.h"

namespace millpond::gpu {
namespace {

using fmt::format;

std::string literal(Expr e) {
  if (e->type == Type::Bool) return e->value != 0 ? "true" : "false";
  if (e->type == Type::F32) {
    const auto value = static_cast<float>(e->real());
    return std::isnormal(value) || e->value == 0 ? format("({:#}f)", value)
                                                 : format("as_f32({:#x}u)", std::bit_cast<uint32_t>(value));
  }
  const std::string whole = e->value == INT64_MIN ? "(-9223372036854775807L - 1)" : format("{}L", e->value);
  if (e->type == Type::F64)
    return std::isnormal(e->real()) ? format("({:#})", e->real()) : format("as_f64((i64){})", whole);
  if (e->type == Type::I64 || std::abs(e->value) > INT32_MAX) return format("(({}){})", type_name(e->type), whole);
  return e->value < 0 ? format("({})", e->value) : fmt::to_string(e->value);
}

std::string floor_division(const Kernel& kernel, Expr e) {
  const std::string a = name_of(e->args[0]);
  const Expr divisor = e->args[1];
  if (is_constant(divisor) && std::has_single_bit(static_cast<uint64_t>(divisor->value))) {
    return format("{} >> {}", a, std::countr_zero(static_cast<uint64_t>(divisor->value)));
  }
  // Below zero, the floor of a / b is ~(~a / b).
  const std::string flip = e->args[0]->range.lo >= 0 ? "" : format(" ^ ({} >> {})", a, kernel.wide ? 63 : 31);
  const std::string dividend = format("({})({}{})", kernel.wide ? "u64" : "unsigned", a, flip);
  if (!is_prepared_division(kernel, e))
    return format("(Index)({} / max((Index){}, (Index)1)){}", dividend, name_of(divisor), flip);
  return format("(Index)((mul_high({0}, (unsigned){1}) + {0}) >> {2}){3}", dividend,
                name_of(division_multiplier(divisor)), name_of(division_shift(divisor)), flip);
}

/// Where an Element lies.
struct Field {
  DType dtype;
  Expr source;
  bool is_one_word;
  int64_t byte;

  std::string word(int64_t i) const {
    return is_one_word ? name_of(source) : format("{}.{}", name_of(source), "xyzw"[i]);
  }
};

Field field_of(const Kernel& kernel, Expr e) {
  const Expr source = e->args[0];
  if (source->op != Op::Load) return {e->exact_in.value_or(DType::I16), source, true, 2 * e->value};
  const DType dtype = kernel.memories[source->value].dtype;
  return {dtype, source, parts_of(source).width * size_of(dtype) <= 4, e->value * size_of(dtype)};
}

std::string element_of(const Kernel& kernel, Expr e) {
  const Field field = field_of(kernel, e);
  const DType dtype = field.dtype;
  const int64_t byte = field.byte;
  const auto word = [&](int64_t i) { return field.word(i); };
  if (size_of(dtype) == 8) {
    const std::string bits = format("(i64)((u64){} << 32 | {})", word((byte / 4) + 1), word(byte / 4));
    return dtype == DType::F64 ? format("as_f64({})", bits) : bits;
  }
  if (dtype == DType::F32) return format("as_f32({})", word(byte / 4));
  if (dtype == DType::BF16 && byte % 4 != 0) return format("as_f32({} & 0xffff0000u)", word(byte / 4));
  return decode(dtype, format("({})({} >> {})", storage_name(dtype), word(byte / 4), byte % 4 * 8));
}

/// A word made of bytes of at most two others, if the values are such.
std::optional<std::string> permuted_word(const Kernel& kernel, DType dtype, const Exprs& values) {
  std::vector<std::string> words;
  int selector = 0;
  int filled = 0;
  const auto take = [&](const std::string& word, int64_t byte) {
    if (std::ranges::count(words, word) == 0) words.push_back(word);
    selector |= static_cast<int>((4 * (std::ranges::find(words, word) - words.begin())) + byte) << (4 * filled++);
  };
  for (const Expr e : values) {
    if (e->op != Op::Element) return std::nullopt;
    const Field field = field_of(kernel, e);
    if (field.dtype != dtype && (field.dtype != DType::U8 || dtype != DType::I16)) return std::nullopt;
    for (int i = 0; i < size_of(dtype); ++i)
      take(i < size_of(field.dtype) ? field.word(field.byte / 4) : "0", (field.byte + i) % 4);
  }
  if (words.size() > 2) return std::nullopt;
  return selector == 0x3210 ? words[0] : format("PERMUTE({}, {}, {:#x})", words[0], words.back(), selector);
}

/// One 32-bit word, from as many elements as it holds, or fewer.
std::string pack_word(const Kernel& kernel, DType dtype, Exprs values) {
  if (dtype == DType::F32) return format("f32_bits({})", name_of(values[0]));
  if (std::optional<std::string> word = permuted_word(kernel, dtype, values)) return *word;
  if (is_half(dtype)) {
    values.resize(2, constant(Type::F32, 0));
    const auto is_rounded_here = [&](Expr e) { return e->op == Op::Round && e->exact_in == dtype; };
    if (dtype == DType::BF16 &&
        std::ranges::all_of(values, [&](Expr e) { return is_exact_in(dtype, e) && !is_rounded_here(e); })) {
      return format("PERMUTE(f32_bits({}), f32_bits({}), 0x7632)", name_of(values[0]), name_of(values[1]));
    }
    for (Expr& value : values) value = is_rounded_here(value) ? value->args[0] : value;
    return format("pack_{}({}, {})", dtype == DType::F16 ? "f16" : "bf16", name_of(values[0]), name_of(values[1]));
  }
  const int bits = 8 * size_of(dtype);
  std::vector<std::string> fields(values.size());
  for (int i = 0; i < count(values); ++i) {
    // A sum of products takes the multiplier, which pooling leaves idle, rather than the busy logic unit.
    const bool is_field = dtype == DType::U8 && is_exact_in(dtype, values[i]);
    const std::string value = format("(unsigned){}", name_of(values[i]));
    fields[i] = format("{} * {}u", is_field ? value : format("({} & {:#x}u)", value, UINT32_MAX >> (32 - bits)),
                       1U << (i * bits));
  }
  return format("({})", fmt::join(fields, " + "));
}

std::string_view infix_of(Op op) {
  switch (op) {
    case Op::Add: return " + ";
    case Op::Sub: return " - ";
    case Op::Product:
    case Op::Mul: return " * ";
    case Op::Div: return " / ";
    case Op::Less: return " < ";
    case Op::LessEqual: return " <= ";
    case Op::Equal: return " == ";
    case Op::NotEqual: return " != ";
    // With & and |, CUDA 13.0 does 16-bit logic on bools, which its assembler can get wrong.
    case Op::And: return " && ";
    case Op::Or: return " || ";
    default: MILLPOND_UNREACHABLE();
  }
}

}  // namespace

std::string_view type_name(Type type) {
  constexpr std::string_view names[] = {"bool", "Index", "int", "i64", "float", "double"};
  return names[static_cast<int>(type)];
}

std::string_view storage_name(DType dtype) {
  constexpr std::string_view names[] = {"u8", "u8", "i8", "short", "int", "i64", "u16", "u16", "float", "double"};
  return names[static_cast<int>(dtype)];
}

std::string_view words_name(int bytes) {
  constexpr std::string_view names[] = {"u8", "u16", "unsigned", "uint2", "uint4"};
  return names[std::countr_zero(static_cast<unsigned>(bytes))];
}

std::string name_of(Expr e) { return is_constant(e) ? literal(e) : format("v{}", e->id); }

std::string sum_without_offset(Expr sum) {
  std::vector<std::string> terms;
  for (const auto& [factor, scale] : ordered_terms(sum))
    terms.push_back(scale == 1 ? name_of(factor) : format("{} * {}", name_of(factor), literal(scale)));
  return fmt::to_string(fmt::join(terms, " + "));
}

std::string formula_of(const Kernel& kernel, Expr e) {
  std::vector<std::string> args(e->args.size());
  std::ranges::transform(e->args, args.begin(), name_of);
  switch (e->op) {
    case Op::Sum:
      return e->value == 0 ? sum_without_offset(e) : format("{} + {}", sum_without_offset(e), literal(e->value));
    case Op::FloorDiv: return floor_division(kernel, e);
    case Op::NonNegative: return args[0] + " >= 0";
    case Op::Min:
    case Op::Max:
    case Op::Greatest:
    case Op::Least: {
      const bool rises = e->op == Op::Max || e->op == Op::Greatest;
      if (is_float(e->type))
        return format("{1} {2} {0} || IS_NAN({1}) ? {1} : {0}", args[0], args[1], rises ? '>' : '<');
      return format("{0}(({1}){2}, ({1}){3})", rises ? "max" : "min", type_name(e->type), args[0], args[1]);
    }
    case Op::Neg: return "-" + args[0];
    case Op::Not: return "!" + args[0];
    case Op::Abs: return is_float(e->type) ? format("fabs({})", args[0]) : format("{0} < 0 ? -{0} : {0}", args[0]);
    case Op::Sqrt:
    case Op::Rsqrt:
    case Op::Exp:
    case Op::Log:
    case Op::Erf:
    case Op::Tanh:
    case Op::Pow: return format("MATH({})({})", millpond::name_of(e->op), fmt::join(args, ", "));
    case Op::Quotient:
      return e->type == Type::F32 ? format("quotient_f32({})", fmt::join(args, ", "))
                                  : format("{} / {}", args[0], args[1]);
    case Op::Cast: return format("({}){}", type_name(e->type), args[0]);
    case Op::Round:
      if (e->exact_in == DType::BF16) return format("as_f32(pack_bf16(0.0f, {}))", args[0]);
      return decode(*e->exact_in, encode(kernel, *e->exact_in, {e}));
    case Op::Select: return format("{} ? {} : {}", args[0], args[1], args[2]);
    case Op::Element: return element_of(kernel, e);
    case Op::Join: return format("(int){}", pack_word(kernel, static_cast<DType>(e->value), e->args));
    case Op::PairTest:
      return format("(int){}_{}({})", millpond::name_of(static_cast<Op>(e->ints[0])),
                    static_cast<DType>(e->value) == DType::F16 ? "f16" : "bf16", fmt::join(args, ", "));
    case Op::Blend: return format("({0} & {1}) | (~{0} & {2})", args[0], args[1], args[2]);
    case Op::FoldResult: return format("{}_{}", args[0], e->value);
    default:
      if (e->op == Op::NotEqual && e->args[0] == e->args[1]) return format("IS_NAN({})", args[0]);
      return fmt::to_string(fmt::join(args, infix_of(e->op)));
  }
}

std::string decode(DType dtype, const std::string& stored) {
  if (dtype == DType::BF16) return format("as_f32((unsigned)({}) << 16)", stored);
  return dtype == DType::F16 ? format("widen_f16({})", stored) : stored;
}

std::string encode(const Kernel& kernel, DType dtype, const Exprs& values) {
  if (values.size() == 1 && !is_half(dtype)) {
    const bool is_rounded_here = values[0]->op == Op::Round && values[0]->exact_in == dtype;
    return format("({}){}", storage_name(dtype), name_of(is_rounded_here ? values[0]->args[0] : values[0]));
  }
  std::vector<std::string> words;
  const int per_word = std::max(4 / size_of(dtype), 1);
  for (int i = 0; i < count(values); i += per_word) {
    if (size_of(dtype) < 8) {
      words.push_back(
          pack_word(kernel, dtype, {values.begin() + i, values.begin() + std::min(i + per_word, count(values))}));
      continue;
    }
    const std::string bits = format("{}({})", dtype == DType::F64 ? "f64_bits" : "", name_of(values[i]));
    words.insert(words.end(), {format("(unsigned){}", bits), format("(unsigned)({} >> 32)", bits)});
  }
  if (words.size() == 1) return format("({}){}", words_name(count(values) * size_of(dtype)), words[0]);
  return format("WORDS{}({})", words.size(), fmt::join(words, ", "));
}

}  // namespace millpond::gpu
