/* ---- Vectors of doubles, for sums and gradients in either precision ------------------------- */

<% width = lanes // 2 if real == "float" else lanes %>\
enum { DOUBLES = ${width} };

typedef double dvec __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t dmask __attribute__((vector_size(VECTOR_BYTES)));
typedef double unaligned_dvec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(double))));

INLINE dvec dsplat(double x) { return x - (dvec){0}; }
INLINE dvec dload(const double *p) { return *(const unaligned_dvec *)p; }
INLINE dvec widen(const real *p) { return (dvec){${", ".join(f"p[{n}]" for n in range(width))}}; }
INLINE dmask double_numbers(void) { return (dmask){${", ".join(map(str, range(width)))}}; }

INLINE dvec dchoose(dmask mask, dvec a, dvec b)
{
    return (dvec)((mask & (dmask)a) | (~mask & (dmask)b));
}

/* gcc does not find the one instruction for a comparison and a choice. */
INLINE dvec dmax(dvec a, dvec b)
{
% if width == 4:
#if defined(__AVX__) && !defined(__clang__)
    return __builtin_ia32_maxpd256(a, b);
#endif
% endif
    return dchoose(a > b, a, b);
}

INLINE double greatest_lane(dvec v)
{
    double most = v[0];
    UNROLL for (int lane = 1; lane < DOUBLES; lane++)
        most = most > v[lane] ? most : v[lane];
    return most;
}
