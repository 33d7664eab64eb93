/* ---- The dialect: OpenCL C 1.2 ------------------------------------------------------------- */

% if gpu.has_float64:
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
% else:
#define double this_device_has_no_float64
% endif

#define int64_t long

#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4
#define ROLLED _Pragma("unroll 1")

#define DEVICE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline))
#define GLOBAL __global
#define LOCAL __local

enum { AXIS_x, AXIS_y, AXIS_z };
#define THREAD get_local_id(0)
#define BLOCK(axis) get_group_id(AXIS_##axis)
#define BLOCKS(axis) get_num_groups(AXIS_##axis)

#define COPY_SOON(to, from) (*(to) = *(from))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define GLOBAL_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

#define COUNT_ONES popcount
#define LEADING_ZEROS clz
#define BITS_OF as_long
#define DOUBLE_OF as_double
#define FLOAT_OF as_float

/* In the low half, since not every device has atomics of 64 bits. */
DEVICE void count_one(GLOBAL int64_t *count) { atomic_inc((GLOBAL unsigned *)count); }

DEVICE ${real} unfused_product(${real} a, ${real} b)
{
    #pragma OPENCL FP_CONTRACT OFF
    return a * b;
}
