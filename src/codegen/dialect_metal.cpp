#include "codegen/dialect.h"

namespace millpond {

constexpr std::string_view kPrelude = R"(#include <metal_stdlib>
#pragma METAL fp math_mode(safe)
#pragma METAL fp contract(off)
using namespace metal;
typedef long i64;
typedef ulong u64;
#define FUNCTION static inline
#define GLOBAL device
#define SHARED threadgroup
#define DECLARE_SHARED threadgroup
#define THREAD thread_number
#define GROUP group_number
#define BARRIER() threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device)
#define WORDS2 uint2
#define WORDS4 uint4
#define MATH(function) precise_##function
// A test of the bits, which fast math cannot assume away.
#define IS_NAN(x) ((as_type<uint>(x) & 0x7fffffffu) > 0x7f800000u)
#define CLAIM(place, value) atomic_fetch_min_explicit((threadgroup atomic_int*)(place), value, memory_order_relaxed)
#define as_f32(bits) as_type<float>((uint)(bits))
#define f32_bits as_type<uint>
#define mul_high mulhi
#define precise_sqrt precise::sqrt
#define precise_rsqrt precise::rsqrt
#define precise_exp precise::exp
#define precise_log precise::log
#define precise_tanh precise::tanh
#define precise_pow precise::pow
// Metal has no erf. Near 0 this is its series; elsewhere, formula 7.1.26 of Abramowitz and Stegun.
FUNCTION float precise_erf(float x) {
  const float s = x * x;
  if (s < 0.16f) return x * (1.12837917f + s * (-0.376126389f + s * (0.112837917f + s * (-0.0268661706f + s * 0.00522397763f))));
  const float t = 1.0f / (1.0f + 0.3275911f * fabs(x));
  const float tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return copysign(1.0f - tail * precise::exp(-s), x);
}
FUNCTION float widen_f16(uint bits) { return (float)as_type<half>((ushort)bits); }
FUNCTION uint pack_f16(float low, float high) { return as_type<ushort>((half)low) | (uint)as_type<ushort>((half)high) << 16; }
)";

const Dialect kMetal{
    .name = "metal",
    .prelude = kPrelude,
    .head =
        "kernel void {name}({parameters}, uint thread_number [[thread_position_in_threadgroup]], "
        "uint group_number [[threadgroup_position_in_grid]])",
    .buffer = "device {type}* {name} [[buffer({index})]]",
    .scalars = "constant Scalars& scalars [[buffer({index})]]",
    .scratch = "threadgroup uint4 chunks[{chunks}];",
};

}  // namespace millpond
