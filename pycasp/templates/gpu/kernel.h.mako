/* ---- Kernels ----------------------------------------------------------------------------------
 * One source serves CUDA and OpenCL. It is the C that both take, with macros for what differs,
 * which a dialect's header defines. A pointer is marked GLOBAL or LOCAL, unless it points to a
 * thread's own variables.
 *
 * A function that starts its line with KERNEL can be run from Python, on a grid of blocks of THREADS
 * threads. Its first parameter may be `LOCAL Type *shared`, which is the block's shared memory.
 * The others are numbers, GLOBAL pointers, and structs of those. An empty array is a null pointer.
 *
 * A warp is WARP adjacent threads. They are quickest when they take the same branches, but nothing
 * here needs them to run in step.
 *
 * No block returns before a barrier, even as a whole: one with nothing to do goes through empty
 * loops. After such a return, PoCL 3.1 has every thread do what only the first should. And no `int`
 * is compared with a constant of 64 bits, which Mesa 22.3 gets wrong. */

<%include file="dialects/${dialect}.h.mako"/>

#define KERNEL DEVICE
#define BOUNDED_KERNEL(blocks) DEVICE  /* Its registers leave room for so many blocks, not for 2. */

typedef ${real} real;

enum { WARP = ${gpu.warp}, WARPS = ${gpu.warps}, THREADS = WARP * WARPS };
enum { MAX_SHARED_BYTES = ${gpu.shared_bytes} };

DEVICE int lesser(int a, int b) { return a < b ? a : b; }
DEVICE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
DEVICE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
DEVICE int64_t parts_of(int64_t n, int64_t size) { return (n + size - 1) / size; }

DEVICE int thread(void) { return THREAD; }
DEVICE int lane(void) { return THREAD % WARP; }
DEVICE int warp(void) { return THREAD / WARP; }
DEVICE int64_t grid_thread(void) { return (int64_t)BLOCK(x) * THREADS + THREAD; }

/* The type of n numbers that are loaded and stored together. */
#define PACK(n) \
    struct __attribute__((aligned(n * sizeof(real) < 16 ? n * sizeof(real) : 16))) { real at[n]; }

/* ---- Wide numbers, which are float64 on every device --------------------------------------- */

% if gpu.has_float64:
typedef double wide;

DEVICE wide widen(real x) { return x; }
DEVICE wide wide_add(wide a, wide b) { return a + b; }
DEVICE wide wide_subtract(wide a, wide b) { return a - b; }
DEVICE wide wide_multiply(wide a, wide b) { return a * b; }
DEVICE wide wide_divide(wide a, wide b) { return a / b; }
DEVICE bool wide_less(wide a, wide b) { return a < b; }
DEVICE bool wide_is_nan(wide a) { return a != a; }
% else:
<%include file="soft_float64.h.mako"/>
% endif

DEVICE void add_to(GLOBAL wide *sum, wide term) { *sum = wide_add(*sum, term); }

/* ---- Sums over threads. Every thread of the block must take part. -------------------------- */

#ifdef SHUFFLE_XOR
typedef struct { wide of_warps[WARPS]; } Terms;

/* The sum is the first lane's result. */
DEVICE wide warp_sum(LOCAL Terms *terms, wide term)
{
    UNROLL for (int apart = WARP / 2; apart; apart /= 2)
        term += SHUFFLE_XOR(term, apart);
    return term;
}
#else
typedef struct { wide of_warps[WARPS], of_threads[THREADS]; } Terms;

DEVICE wide warp_sum(LOCAL Terms *terms, wide term)
{
    terms->of_threads[thread()] = term;
    BARRIER();
    if (lane() == 0)
        ROLLED for (int k = 1; k < WARP; k++)
            term = wide_add(term, terms->of_threads[thread() + k]);
    BARRIER();
    return term;
}
#endif

/* The sum is the first thread's result. There must be a barrier before `terms` is used again. */
DEVICE wide block_sum(LOCAL Terms *terms, wide term)
{
    term = warp_sum(terms, term);
    if (lane() == 0)
        terms->of_warps[warp()] = term;
    BARRIER();
    if (thread() == 0)
        ROLLED for (int w = 1; w < WARPS; w++)
            term = wide_add(term, terms->of_warps[w]);
    return term;
}
