#include "codegen/dialect.h"

namespace millpond {

constexpr std::string_view kPrelude = R"(#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef long i64;
typedef ulong u64;
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local
#define DECLARE_SHARED __local
#define THREAD get_local_id(0)
#define GROUP get_group_id(0)
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define WORDS2 (uint2)
#define WORDS4 (uint4)
#define MATH(function) function
#define IS_NAN(x) ((x) != (x))
#define CLAIM atomic_min
#define as_f32(bits) as_float((uint)(bits))
#define f32_bits as_uint
#define as_f64 as_double
#define f64_bits as_long
#define mul_high mul_hi
// These work on devices that cannot compute in half.
FUNCTION float widen_f16(uint bits) {
  const ushort stored = bits;
  return vload_half(0, (const half*)&stored);
}
FUNCTION uint pack_f16(float low, float high) {
  ushort stored[2];
  vstore_half_rte(low, 0, (half*)stored);
  vstore_half_rte(high, 1, (half*)stored);
  return stored[0] | (uint)stored[1] << 16;
}
)";

const Dialect kOpenCl{
    .name = "opencl",
    .prelude = kPrelude,
    .head = "__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void {name}({parameters})",
    .buffer = "__global {type}* {name}",
    .unaliased = "restrict ",
    .scalars = "const Scalars scalars",
    .scratch = "__local uint4 chunks[{chunks}];",
};

}  // namespace millpond
