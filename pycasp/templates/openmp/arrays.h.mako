/* ---- The interface to Python ------------------------------------------------------------------
 * An array is row-major. Its first axis gives the rows and all the others the columns, so a vector
 * has one column. A kernel takes its thread count first, and returns a status. */

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef _OPENMP
int omp_get_thread_num(void), omp_get_num_threads(void);
#else
static int omp_get_num_threads(void) { return 1; }
static int omp_get_thread_num(void) { return 0; }
#endif

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#if defined(__SANITIZE_ADDRESS__)
#define UNROLL  /* With a check on every access, unrolled loops take minutes to compile. */
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

enum { DONE, NO_MEMORY };
enum { CACHE_LINE = 64 };

typedef struct { float *data; int64_t rows, columns; } float_array;
typedef struct { double *data; int64_t rows, columns; } double_array;
typedef struct { int64_t *data; int64_t rows, columns; } index_array;
typedef struct { int32_t *data; int64_t rows, columns; } int32_array;
typedef struct { int16_t *data; int64_t rows, columns; } int16_array;
typedef struct { int8_t *data; int64_t rows, columns; } int8_array;
typedef struct { uint8_t *data; int64_t rows, columns; } uint8_array;

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

static void *allocate(int64_t bytes)
{
    return aligned_alloc(CACHE_LINE, round_up(larger(bytes, 1), CACHE_LINE));
}

/* The next block of a loop with `left` to go. Near the end, blocks shrink so that none is tiny. */
INLINE int next_block(int64_t left, int most)
{
    return left <= most ? left : left <= 2 * most ? (left + 1) / 2
         : left <= 3 * most ? (left + 2) / 3 : left <= 4 * most ? (left + 3) / 4 : most;
}
