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
#define FLOAT_OF __int_as_float

DEVICE void count_one(int64_t *count) { atomicAdd((unsigned long long *)count, 1); }

DEVICE ${real} unfused_product(${real} a, ${real} b) { return __${real[0]}mul_rn(a, b); }

% if gpu.has_tensor_cores:
#ifdef __CUDACC__  /* The simulator has its own, which says where each number lies. */
DEVICE unsigned tf32_of(float x)
{
    unsigned word;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
    return word;
}

DEVICE unsigned float16_of(float first, float second)
{
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    return word;
}

% for name, depth, factors in [("tf32", 8, "tf32.tf32"), ("float16", 16, "f16.f16")]:
DEVICE void multiply_add_${name}(float *upper, float *lower, const unsigned *a_upper,
                                 const unsigned *a_lower, const unsigned *b)
{
    asm("mma.sync.aligned.m16n8k${depth}.row.col.f32.${factors}.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a_upper[0]), "r"(a_lower[0]), "r"(a_upper[1]), "r"(a_lower[1]), "r"(b[0]), "r"(b[1]));
}

% endfor
/* It is right to 11 bits, as the tensor cores' factors are. */
DEVICE float rough_tanh(float x)
{
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
#endif
% endif
