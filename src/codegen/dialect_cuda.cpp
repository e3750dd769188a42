#include "codegen/dialect.h"

namespace millpond {

constexpr std::string_view kPrelude = R"(typedef long long i64;
typedef unsigned long long u64;
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define SHARED
#define DECLARE_SHARED __shared__
#define THREAD threadIdx.x
#define GROUP blockIdx.x
#define BARRIER() __syncthreads()
#define WORDS2 make_uint2
#define WORDS4 make_uint4
#define MATH(function) function
#define IS_NAN(x) ((x) != (x))
#define CLAIM atomicMin
#define as_f32 __uint_as_float
#define f32_bits __float_as_uint
#define as_f64 __longlong_as_double
#define f64_bits __double_as_longlong
#define mul_high __umulhi
#define PERMUTE __byte_perm
FUNCTION float widen_f16(unsigned bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}
FUNCTION unsigned pack_f16(float low, float high) {
  unsigned bits;
  asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
}
#if __CUDA_ARCH__ >= 800
#define AWAIT_COPIES() asm volatile("cp.async.wait_all;" ::: "memory")
#define COPY_IN(to, from) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from))
#define pack_bf16 convert_bf16
FUNCTION unsigned convert_bf16(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
}
#endif
#if __CUDA_ARCH__ >= 900
#define PAIR_OP(name, code) FUNCTION unsigned name(unsigned a, unsigned b) { unsigned c; asm(code " %0, %1, %2;" : "=r"(c) : "r"(a), "r"(b)); return c; }
PAIR_OP(min_f16, "min.f16x2") PAIR_OP(max_f16, "max.f16x2") PAIR_OP(min_bf16, "min.bf16x2") PAIR_OP(max_bf16, "max.bf16x2")
#define PAIR_TEST(name, type, test, code, bound) PAIR_OP(set_##name##_##type, "set." code ".u32." #type "x2") \
  FUNCTION unsigned name##_##type(unsigned x, unsigned y) { return set_##name##_##type(bound, y); }
#endif
)";

const Dialect kCuda{
    .name = "cuda",
    .prelude = kPrelude,
    .head = R"(extern "C" __global__ void __launch_bounds__({threads}) {name}({parameters}))",
    .buffer = "{type}* {name}",
    .unaliased = "__restrict__ ",
    .scalars = "const Scalars scalars",
    .scratch = "extern __shared__ uint4 chunks[];",
};

}  // namespace millpond
