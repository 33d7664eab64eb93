/* ---- The dialect: CUDA C++ ----------------------------------------------------------------- */

#include <stdint.h>

#ifdef __CUDACC__  /* The simulator has its own. */
#pragma nv_diag_suppress 177  /* No library uses all of this. */
#define UNROLL _Pragma("unroll")
#define UNROLL_TWICE _Pragma("unroll 2")
#define ROLLED _Pragma("unroll 1")
#endif

#define DEVICE static __device__ __forceinline__
#define OUT_OF_LINE static __device__ __attribute__((noinline))
#define GLOBAL
#define LOCAL
#define restrict __restrict__

#define THREAD threadIdx.x
#define BLOCK(axis) blockIdx.axis
#define BLOCKS(axis) gridDim.axis

#define BARRIER() __syncthreads()
#define GLOBAL_BARRIER() __syncthreads()
#define BARRIER_OR(vote) __syncthreads_or(vote)
#define SHUFFLE_XOR(value, apart) __shfl_xor_sync(~0u, value, apart)

#define BITS_OF __double_as_longlong
#define DOUBLE_OF __longlong_as_double

DEVICE void count_one(int64_t *count) { atomicAdd((unsigned long long *)count, 1); }

DEVICE ${real} unfused_product(${real} a, ${real} b) { return __${real[0]}mul_rn(a, b); }
