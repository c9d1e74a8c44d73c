"""What the printer's words mean in CUDA C++ and in OpenCL C, and how each is compiled.

Neither may contract a product and a sum: only the IR says where an FMA goes.
"""

from __future__ import annotations

from typing import NamedTuple


class Dialect(NamedTuple):
    suffix: str  # of a source file
    prelude: str
    options: tuple[str, ...]


CUDA = Dialect(
    "cu",
    """\
typedef signed char s8; typedef short s16; typedef int s32; typedef long long s64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32; typedef unsigned long long u64;
typedef float f32; typedef double f64;
#define KERNEL(size) extern "C" __global__ void __launch_bounds__(size)
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define GROUP_ARRAY __shared__ __align__(16)
#define THREAD threadIdx.x
#define GROUP blockIdx.x
#define COUNTER s64
#define BARRIER __syncthreads()
#define UNROLL _Pragma("unroll")
#define ASSUME_ALIGNED(p) p = (m8 *)__builtin_assume_aligned(p, 64)
#define ATOMIC_ADD atomicAdd
#define POPCOUNT __popcll
#define DIVIDE_F32(a, b) ((a) / (b))
#define AS_F32(x) __uint_as_float(x)
#define BITS_F32(x) __float_as_uint(x)
#define AS_F64(x) __longlong_as_double((s64)(x))
#define BITS_F64(x) ((u64)__double_as_longlong(x))
""",
    ("--fmad=false", "--prec-div=true", "--prec-sqrt=true"),  # CuPy adds -ftz=true, and NVRTC refuses it twice
)

OPENCL = Dialect(
    "cl",
    """\
#pragma OPENCL FP_CONTRACT OFF
typedef char s8; typedef short s16; typedef int s32; typedef long s64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
typedef float f32;
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#endif
#define KERNEL(size) __kernel __attribute__((reqd_work_group_size(size, 1, 1))) void
#define FUNCTION static inline
#define GLOBAL __global
#define LOCAL __local
#define GROUP_ARRAY __local __attribute__((aligned(16)))
#define THREAD get_local_id(0)
#define GROUP get_group_id(0)
#ifdef POCL_DEVICE_ADDRESS_BITS
// Around barriers, PoCL 3.0 miscompiles some branches when it makes vectors of threads, or swaps their loop with ours.
// Volatile accesses keep it from doing either.
#define COUNTER volatile s64
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); { volatile int scalar = 0; }
#else
#define COUNTER s64
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif
#define UNROLL
#define ASSUME_ALIGNED(p)
#define ATOMIC_ADD atomic_add
#define POPCOUNT popcount
#ifdef INEXACT_DIVISION
// The device may be 2.5 units off, so that floor(6 / 3) is 1. The remainder is exact, and corrects that.
FUNCTION f32 DIVIDE_F32(f32 a, f32 b) {
    f32 rough = a / b, better = rough + fma(-rough, b, a) / b;
    return rough != 0 && isfinite(better) ? better : rough;
}
#else
#define DIVIDE_F32(a, b) ((a) / (b))
#endif
#define AS_F32(x) as_float((u32)(x))
#define BITS_F32(x) as_uint(x)
#define AS_F64(x) as_double((u64)(x))
#define BITS_F64(x) as_ulong(x)
""",
    ("-cl-denorms-are-zero", "-w"),
)
