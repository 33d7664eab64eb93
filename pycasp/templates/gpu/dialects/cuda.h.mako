/* ---- The dialect: CUDA C++ ----------------------------------------------------------------- */

#include <stdint.h>

#ifdef __CUDACC__  /* The simulator has its own. */
#pragma nv_diag_suppress 177  /* No library uses all of this. */
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4 _Pragma("unroll 4")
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

/* A copy from global to shared memory, which has arrived after the next BARRIER. */
#if __CUDA_ARCH__ >= 800
#define COPY_SOON(to, from)                                                                   \
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"                                  \
                 :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "n"(sizeof *(to)))
#define BARRIER() do { asm volatile("cp.async.wait_all;" ::: "memory"); __syncthreads(); } while (0)
#else
#define COPY_SOON(to, from) (*(to) = *(from))
#define BARRIER() __syncthreads()
#endif
#define GLOBAL_BARRIER() __syncthreads()
#define BARRIER_OR(vote) __syncthreads_or(vote)
#define SHUFFLE_XOR(value, apart) __shfl_xor_sync(~0u, value, apart)

#define COUNT_ONES __popc
#define LEADING_ZEROS __clz
#define BITS_OF __double_as_longlong
#define DOUBLE_OF __longlong_as_double

DEVICE void count_one(int64_t *count) { atomicAdd((unsigned long long *)count, 1); }

DEVICE ${real} unfused_product(${real} a, ${real} b) { return __${real[0]}mul_rn(a, b); }
