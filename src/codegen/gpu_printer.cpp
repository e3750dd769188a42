#include "codegen/gpu_printer.h"

#include "codegen/gpu_values.h"
#include "expr/index.h"
#include "expr/rewrite.h"
#include "graph/signature.h"
#include "support/check.h"

namespace millpond {
namespace {

using Kind = Statement::Kind;
using namespace fmt::literals;

/// A dialect's prelude defines i64, u64, FUNCTION, GLOBAL, SHARED, DECLARE_SHARED, THREAD, GROUP, BARRIER, WORDS2,
/// WORDS4, MATH, IS_NAN, CLAIM, as_f32, f32_bits, mul_high, widen_f16 and pack_f16; and as_f64 and f64_bits if it has
/// doubles. It may replace what stands under an #ifndef here.
constexpr std::string_view kCommon = R"(typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
#ifndef COPY_IN
#define COPY_IN(to, from) *(SHARED uint4*)(to) = *(GLOBAL const uint4*)(from)
#define AWAIT_COPIES()
#endif
#ifndef pack_bf16
FUNCTION unsigned round_bf16(float x) { return IS_NAN(x) ? 0x7fc0u : (f32_bits(x) + 0x7fffu + (f32_bits(x) >> 16 & 1)) >> 16; }
FUNCTION unsigned pack_bf16(float low, float high) { return round_bf16(low) | round_bf16(high) << 16; }
#endif
#ifndef PERMUTE
FUNCTION unsigned byte_of(unsigned a, unsigned b, int i) { return ((i & 4) != 0 ? b : a) >> 8 * (i & 3) & 0xffu; }
#define PERMUTE(a, b, s) (byte_of(a, b, s) | byte_of(a, b, s >> 4) << 8 | byte_of(a, b, s >> 8) << 16 | byte_of(a, b, s >> 12) << 24)
#endif
FUNCTION float quotient_f32(float a, float divisor, float reciprocal) {
  const float estimate = a * reciprocal;
  const float error = fma(estimate, divisor, -a);
  return fabs(error) > 0.0f ? fma(-error, reciprocal, estimate) : estimate;
}
)";

/// Each function answers for both halves. A dialect's own PAIR_TEST may instead compare `bound` with y by PTX's `code`.
constexpr std::string_view kPairs = R"(#ifndef PAIR_TEST
FUNCTION float widen_bf16(unsigned bits) { return as_f32(bits << 16); }
#define PAIR_TEST(name, type, test, code, bound) FUNCTION unsigned name##_##type(unsigned x, unsigned y) { \
  float a = widen_##type(x & 0xffffu), b = widen_##type(y & 0xffffu); const unsigned low = (test) ? 0xffffu : 0u; \
  a = widen_##type(x >> 16); b = widen_##type(y >> 16); return low | ((test) ? 0xffff0000u : 0u); }
#endif
#define PAIR_TESTS(type, infinity) \
  PAIR_TEST(less, type, a < b, "lt", x) \
  PAIR_TEST(less_equal, type, a <= b, "le", x) \
  PAIR_TEST(equal, type, a == b, "eq", x) \
  PAIR_TEST(not_equal, type, a != b || IS_NAN(a), "neu", x) \
  PAIR_TEST(greatest, type, a < b || IS_NAN(b), "ltu", min_##type(x, infinity)) \
  PAIR_TEST(least, type, a > b || IS_NAN(b), "gtu", max_##type(x, infinity | 0x80008000u))
PAIR_TESTS(f16, 0x7c007c00u)
PAIR_TESTS(bf16, 0x7f807f80u)
)";

class Printer {
 public:
  Printer(const Kernel& kernel, const Dialect& dialect) : kernel_(kernel), dialect_(dialect) {}

  std::string run(int64_t shared_limit) {
    text_ = fmt::format("{}{}", dialect_.prelude, kCommon);
    if (std::ranges::count(nodes_of(expressions_of(kernel_.body)), Op::PairTest, [](Expr e) { return e->op; }) > 0)
      text_ += kPairs;
    line("typedef {} Index;", kernel_.wide ? "i64" : "int");
    line("typedef struct {{ i64 at[{}]; }} Scalars;\n", std::max(count(kernel_.scalars), 1));
    line("{} {{", head());
    ++depth_;
    declare(group_index(), "GROUP");
    declare(thread_index(kernel_.threads), "THREAD");
    for (int i = 0; i < count(kernel_.scalars); ++i)
      declare(kernel_.scalars[i], fmt::format("(Index)scalars.at[{}]", i));
    declare_scratch(shared_limit);
    print(kernel_.body);
    return text_ + "}\n";
  }

 private:
  template <typename... Args>
  void line(fmt::format_string<Args...> pattern, Args&&... args) {
    text_.append(2 * static_cast<size_t>(depth_), ' ');
    fmt::format_to(std::back_inserter(text_), pattern, std::forward<Args>(args)...);
    text_ += '\n';
  }

  void declare(Expr e, const std::string& formula) {
    line("const {} {} = {};", gpu::type_name(e->type), gpu::name_of(e), formula);
  }
  bool is_shared(int memory) const { return kernel_.memories[memory].is_scratch() && !kernel_.workspace_slot; }
  std::string_view space_of(int memory) const { return is_shared(memory) ? "SHARED" : "GLOBAL"; }

  std::string head() const {
    std::vector<std::string> parameters;
    const auto add = [&](const std::string& type, const std::string& name) {
      parameters.push_back(
          fmt::format(fmt::runtime(dialect_.buffer), "type"_a = type, "name"_a = name, "index"_a = parameters.size()));
    };
    for (int i = 0; i < count(kernel_.memories); ++i) {
      const Memory& memory = kernel_.memories[i];
      if (!memory.is_scratch()) {
        add(fmt::format("{}{}", memory.written ? "" : "const ", gpu::storage_name(memory.dtype)),
            fmt::format("{}m{}", dialect_.unaliased, i));
      }
    }
    // Threads share the workspace. If it were marked as unaliased, its accesses could move across barriers.
    if (kernel_.workspace_slot) add("u8", "workspace");
    parameters.push_back(fmt::format(fmt::runtime(dialect_.scalars), "index"_a = parameters.size()));
    return fmt::format(fmt::runtime(dialect_.head), "name"_a = kernel_.name, "threads"_a = kernel_.threads,
                       "parameters"_a = fmt::to_string(fmt::join(parameters, ", ")));
  }

  void declare_scratch(int64_t shared_limit) {
    const bool updates = contains(kernel_.body, Kind::Update);
    std::string scratch = "(SHARED u8*)chunks";
    if (kernel_.workspace_slot) {
      scratch = fmt::format("workspace + (i64)GROUP * {}", gpu::name_of(kernel_.scratch_bytes));
    } else if (!is_false(kernel_.scratch_bytes)) {
      const int64_t bytes = as_integer(kernel_.scratch_bytes).value_or(shared_limit - (updates ? kClaimBytes : 0));
      line("{}", fmt::format(fmt::runtime(dialect_.scratch), "chunks"_a = bytes / kAlignment));
    }
    for (int i = 0; i < count(kernel_.memories); ++i) {
      const Memory& memory = kernel_.memories[i];
      if (!memory.is_scratch()) continue;
      line("{0} {1}* m{2} = ({0} {1}*)({3} + {4});", space_of(i), gpu::storage_name(memory.dtype), i, scratch,
           gpu::name_of(memory.scratch_offset));
    }
    if (!updates) return;
    line("DECLARE_SHARED int claims[{}];", kClaims + 1);
    line("int turn = 0;");
    line("for (int i = THREAD; i <= {}; i += {}) claims[i] = {};", kClaims, kernel_.threads, INT32_MAX);
  }

  std::string pointer(int memory, Expr address) const {
    if (address->op != Op::Sum) return fmt::format("m{} + {}", memory, gpu::name_of(address));
    return fmt::format("m{} + ({}) + {}", memory, gpu::sum_without_offset(address), gpu::name_of(address->value));
  }

  std::string place(int memory, Expr address, int width, std::string_view qualifier = "") const {
    if (width == 1) return fmt::format("*({})", pointer(memory, address));
    const std::string_view words = gpu::words_name(width * size_of(kernel_.memories[memory].dtype));
    return fmt::format("*({} {}{}*)({})", space_of(memory), qualifier, words, pointer(memory, address));
  }

  void print_let(Expr e) {
    if (e->op != Op::Load) return declare(e, gpu::formula_of(kernel_, e));
    const LoadParts p = parts_of(e);
    const DType dtype = kernel_.memories[p.memory].dtype;
    std::string stored = place(p.memory, p.address, p.width, "const ");
    if (!is_true(p.predicate)) {
      stored = fmt::format("{} ? {} : {}", gpu::name_of(p.predicate), stored,
                           gpu::encode(kernel_, dtype, Exprs(p.width, p.fill)));
    }
    if (p.width == 1) return declare(e, gpu::decode(dtype, stored));
    line("const {} {} = {};", gpu::words_name(p.width * size_of(dtype)), gpu::name_of(e), stored);
  }

  void print_store(const Statement& s) {
    const std::string guard = is_true(s.predicate) ? "" : fmt::format("if ({}) ", gpu::name_of(s.predicate));
    line("{}{} = {};", guard, place(s.memory, s.address, count(s.values)),
         gpu::encode(kernel_, kernel_.memories[s.memory].dtype, s.values));
  }

  /// Of the threads whose targets share a claim, the lowest goes first. The rest ask for another turn. They
  /// may read the claim while its winner clears it, and lose either way.
  void print_update(const Statement& s) {
    line("for (int waits = {};;) {{", gpu::name_of(s.predicate));
    line("  SHARED int* claim = claims + ({} & {});", gpu::name_of(s.address), kClaims - 1);
    line("  turn = (turn + 1) & 0x3fffffff;");
    line("  if (waits) CLAIM(claim, (int)THREAD);");
    line("  BARRIER();");
    line("  if (waits && *claim == (int)THREAD) {{");
    line("    {} {} {};", place(s.memory, s.address, 1), s.adds ? "+=" : "=", gpu::name_of(s.values[0]));
    line("    *claim = {};", INT32_MAX);
    line("    waits = false;");
    line("  }}");
    line("  if (waits) claims[{}] = turn;", kClaims);
    line("  BARRIER();");
    line("  if (claims[{}] != turn) break;", kClaims);
    line("}}");
  }

  void print_copy(const Statement& s) {
    const int width = kAlignment / size_of(kernel_.memories[s.memory].dtype);
    if (is_shared(s.memory))
      return line("COPY_IN({}, {});", pointer(s.memory, s.address), pointer(s.source, s.values[0]));
    line("{} = {};", place(s.memory, s.address, width), place(s.source, s.values[0], width, "const "));
  }

  void print_loop(const Statement& s) {
    std::vector<std::pair<std::string, Carry>> carries;
    for (const Expr fold : s.folds) {
      int number = 0;
      for (const Carry& carry : carries_of(fold))
        carries.emplace_back(fmt::format("{}_{}", gpu::name_of(fold), number++), carry);
    }
    for (const auto& [name, carry] : carries)
      line("{} {} = {};", gpu::type_name(carry.variable->type), name, gpu::name_of(carry.initial));
    // The schedule has unrolled what is worth it.
    line("#pragma unroll 1");
    line("for (Index {0} = {1}; {0} < {2}; {0} += {3}) {{", gpu::name_of(s.variable), gpu::name_of(s.values[0]),
         gpu::name_of(s.values[1]), gpu::name_of(s.values[2]));
    ++depth_;
    for (const auto& [name, carry] : carries) declare(carry.variable, name);
    print(s.body);
    for (const auto& [name, carry] : carries) line("{} = {};", name, gpu::name_of(carry.next));
    --depth_;
    line("}}");
  }

  void print(const Block& block) {
    for (const Statement& s : block) {
      switch (s.kind) {
        case Kind::Let: print_let(s.values[0]); break;
        case Kind::Bind: declare(s.variable, gpu::name_of(s.values[0])); break;
        case Kind::Store: print_store(s); break;
        case Kind::Update: print_update(s); break;
        case Kind::Copy:
          print_copy(s);
          copying_ |= is_shared(s.memory);
          break;
        case Kind::Queue:
        case Kind::Drain:
        case Kind::Prefetch: MILLPOND_UNREACHABLE();
        case Kind::For: print_loop(s); break;
        case Kind::Barrier: line("{}BARRIER();", std::exchange(copying_, false) ? "AWAIT_COPIES(); " : ""); break;
        case Kind::If:
          line("{}{{", is_true(s.predicate) ? "" : fmt::format("if ({}) ", gpu::name_of(s.predicate)));
          ++depth_;
          print(s.body);
          --depth_;
          line("}}");
          break;
      }
    }
  }

  const Kernel& kernel_;
  const Dialect& dialect_;
  std::string text_;
  int depth_ = 0;
  bool copying_ = false;
};

}  // namespace

std::string print_gpu_kernel(const Kernel& kernel, const Dialect& dialect, int64_t shared_limit) {
  return Printer(kernel, dialect).run(shared_limit);
}

}  // namespace millpond
