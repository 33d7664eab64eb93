/* The CUDA simulator. It goes before a template's CUDA source, which g++ then compiles as it is.
 *
 * Blocks run one after another, and each thread of a block is a fibre. It refuses what a card
 * refuses, and also what a card would get wrong only now and then: races, stray accesses, and
 * barriers that some threads skip. The first fault ends the launch, and is its error. */

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#define UNCHECKED __attribute__((no_sanitize("thread", "undefined")))
#define UNCHECKED_INLINE UNCHECKED static inline __attribute__((always_inline))

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

namespace sim {
enum { MAX_THREADS = ${gpu.threads}, WARP = 32, SHARED_BYTES = ${gpu.shared_bytes}, UNASKED_BYTES = 48 << 10 };
<%include file="fibres.h.mako"/>
<%include file="memory.h.mako"/>
<%include file="grids.h.mako"/>
}

/* ---- The part of CUDA that our kernels use ------------------------------------------------- */

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define UNROLL
#define UNROLL_BY_4
#define ROLLED

#define threadIdx sim::place(sim::OF_THREAD)
#define blockIdx sim::place(sim::OF_BLOCK)
#define gridDim sim::place(sim::OF_GRID)

#define SHARED(Type) Type *shared = (Type *)sim::shared_memory
#define LAUNCH(entry, grid, bytes, stream, ...) sim::launch(entry, grid, THREADS, bytes, __VA_ARGS__)

#define __popc __builtin_popcount
#define __clz __builtin_clz

#define __syncthreads() sim::block_or(false, __LINE__)
#define __syncthreads_or(vote) sim::block_or(vote, __LINE__)
#define __shfl_xor_sync(mask, value, lanes) sim::shuffle_xor(mask, value, lanes, __LINE__)

UNCHECKED static unsigned long long atomicAdd(unsigned long long *sum, unsigned long long term)
{
    sim::region_of((uintptr_t)sum, sizeof *sum, true);
    return (*sum += term) - term;
}

static inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
static inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
static inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

/* The C library's maths, overloaded as CUDA's is. */
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
<%
    arities = {
        "x": """fabs floor ceil trunc rint sqrt cbrt exp expm1 log log2 log10 log1p sin cos tan asin
                acos atan sinh cosh tanh asinh acosh atanh erf erfc tgamma lgamma""",
        "xy": "copysign pow atan2 hypot fmod remainder nextafter fmin fmax",
        "xyz": "fma",
    }
%>\
% for real, f in [("float", "f"), ("double", "")]:
% for given, names in arities.items():
% for name in names.split():
static inline ${real} ${name}(${", ".join(f"{real} {v}" for v in given)}) \
{ return __builtin_${name}${f}(${", ".join(given)}); }
% endfor
% endfor
__attribute__((noinline)) static ${real} __${real[0]}mul_rn(${real} a, ${real} b) { return a * b; }
% endfor

typedef sim::Stream *cudaStream_t;
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize };

static const char *cudaGetErrorString(cudaError_t) { return sim::message; }
static cudaError_t cudaGetLastError() { return sim::failed ? cudaErrorLaunchFailure : cudaSuccess; }
static cudaError_t use_device(int, cudaStream_t stream) { return sim::open(stream), cudaSuccess; }

template <typename Kernel> static cudaError_t cudaFuncSetAttribute(Kernel kernel, int, int bytes)
{
    sim::allow_shared((const void *)kernel, bytes);
    return cudaGetLastError();
}

<%include file="tensor_cores.h.mako"/>\
/* ---- What the sanitizers' instrumentation calls -------------------------------------------- */

extern "C" {
UNCHECKED void __tsan_init() {}
% for verb, writes in [("read", "false"), ("write", "true")]:
% for size in (1, 2, 4, 8, 16):
UNCHECKED void __tsan_${verb}${size}(void *p) { sim::access<${writes}>((uintptr_t)p, ${size}); }
% endfor
UNCHECKED void __tsan_${verb}_range(void *p, long size) { sim::access<${writes}>((uintptr_t)p, size); }
% endfor

struct SourcePlace { const char *file; unsigned line; };
% for handler, what in [("out_of_bounds", "an index is out of bounds"), ("type_mismatch_v1", "an access is misaligned")]:
UNCHECKED void __ubsan_handle_${handler}(void *place, void *)
{
    sim::fault("${what} in line %u", ((SourcePlace *)place)->line);
}
% endfor
}
