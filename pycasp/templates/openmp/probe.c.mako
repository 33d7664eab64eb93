/* Shows that the compiler works with a set of flags, and reports what they target. */

#include <stdlib.h>  /* Kernels need the C library's headers, which can be missing. */

#define EXPORT __attribute__((visibility("default")))

EXPORT const char *compiler(void)
{
    return __VERSION__;
}

EXPORT int vector_bits(void)
{
#if defined(__AVX512F__)
    return 512;
#elif defined(__AVX2__)
    return 256;
#else
    return 128;
#endif
}

EXPORT int vector_registers(void)
{
#if defined(__x86_64__) && !defined(__AVX512F__)
    return 16;
#else
    return 32;
#endif
}

/* A place in `INTEGER_PRODUCTS`, for vectors of the width above. */
EXPORT int integer_products(void)
{
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
    return 1;
#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
    return 2;
#elif defined(__ARM_FEATURE_DOTPROD)
    return 3;
#else
    return 0;
#endif
}

#if defined(_OPENMP) && !defined(__clang__)
/* From OpenMP 5.0. Weak, because the run-time library in this process may be older. */
extern int omp_pause_resource_all(int kind) __attribute__((weak));
#endif

/* Makes the run-time library read its settings, if it has not yet. It starts no thread. */
EXPORT int start_openmp(void)
{
    int started = 0;
    #pragma omp parallel num_threads(1)
    started = 1;
    return started;
}

/* Ends OpenMP's idle threads, which start again when they are next needed. True if it did. */
EXPORT int stop_threads(void)
{
#if defined(_OPENMP) && defined(__clang__)
    return 0;  /* LLVM's only puts them to sleep, and a forked child can still hang on them. */
#elif defined(_OPENMP)
    enum { SOFT = 1 };
    return omp_pause_resource_all && omp_pause_resource_all(SOFT) == 0;
#else
    return 1;
#endif
}
