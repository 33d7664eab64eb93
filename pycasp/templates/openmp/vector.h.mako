/* ---- Vectors ----------------------------------------------------------------------------------
 * GCC's vector extensions, which clang shares. A comparison gives a mask: -1 or 0 in each lane. */

<% single = real == "float" %>\
typedef ${real} real;
typedef ${real}_array real_array;
typedef ${"int32_t" if single else "int64_t"} lane_int;

enum { LANES = ${lanes}, VECTOR_BYTES = LANES * sizeof(real) };

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane_int ivec __attribute__((vector_size(VECTOR_BYTES)));
typedef u${"int32_t" if single else "int64_t"} bits __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));

INLINE vec load(const real *p) { return *(const unaligned_vec *)p; }
INLINE void store(real *p, vec v) { *(unaligned_vec *)p = v; }
INLINE vec splat(real x) { return x - (vec){0}; }
INLINE vec keep(ivec mask, vec v) { return (vec)(mask & (ivec)v); }

INLINE ivec choose(ivec mask, ivec a, ivec b) { return (mask & a) | (~mask & b); }
INLINE ivec lane_numbers(void) { return (ivec){${", ".join(map(str, range(lanes)))}}; }

<%
    kind, size = ("ps", 4 * lanes) if single else ("pd", 8 * lanes)
    has_them = f"defined({'__AVX512F__' if size == 64 else '__AVX__'}) && !defined(__clang__)"
    register = "v" if size == 64 else "x"
%>\
/* For these three, gcc makes a chain of four instructions where x86 needs one or two. */
% for name, sign in [("min", "<"), ("max", ">")]:
INLINE vec v${name}(vec a, vec b)
{
#if ${has_them}
    vec chosen;
    __asm__("v${name}${kind} %2, %1, %0" : "=${register}"(chosen) : "${register}"(a), "${register}m"(b));
    return chosen;
#else
    return (vec)choose(a ${sign} b, (ivec)a, (ivec)b);
#endif
}

% endfor
INLINE ivec if_less(vec a, vec b, ivec then, ivec otherwise)
{
#if ${has_them}
% if size == 64:
    uint16_t mask;
    __asm__("vcmplt${kind} %2, %1, %0" : "=Yk"(mask) : "v"(a), "v"(b));
    __asm__("vmova${kind} %1, %0%{%2%}" : "+v"(otherwise) : "v"(then), "Yk"(mask));
% else:
    __asm__("vblendv${kind} %2, %1, %0, %0" : "+x"(otherwise) : "x"(then), "x"(a < b));
% endif
    return otherwise;
#else
    return choose(a < b, then, otherwise);
#endif
}

/* These load once, where a compiler would load again for each use and run out of load ports. */
INLINE vec load_once(const vec *p) { return *(const volatile vec *)p; }

INLINE void load_each(const vec *p, int n, vec *loaded)
{
    UNROLL for (int v = 0; v < n; v++)
        loaded[v] = load_once(p + v);
}

INLINE double sum_of_lanes(vec v)
{
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++)
        sum += v[lane];
    return sum;
}

enum { MANTISSA_BITS = ${23 if single else 52} };

<%
    from math import factorial, log
    if single:  # A minimax fit of 2^f, and for double its Taylor series.
        series = [1, 0.693146978, 0.240222421, 0.0555073374, 0.00967151277, 0.00132647273]
    else:
        series = [f"{log(2) ** k / factorial(k):.17g}" for k in range(13)]
%>\
/* 2^f, for |f| <= 1/2. */
INLINE vec fractional_power_of_2(vec f)
{
    vec power = splat(${series[-1]});
% for coefficient in reversed(series[:-1]):
    power = power * f + (real)${coefficient};
% endfor
    return power;
}

/* Replaces each x <= 0 by e^x, to about one unit in the last place, as 2^n 2^f with n whole and
 * |f| <= 1/2. Below NEGLIGIBLE it is 0, since products with smaller numbers would be subnormal and
 * slow. The vectors go in step, because each alone is one long chain of latencies. */
enum { EXP_VECTORS = ${4 if registers >= 32 else 2} };
#define EACH UNROLL for (int v = 0; v < EXP_VECTORS; v++)
INLINE void vexp(vec x[EXP_VECTORS])
{
    const real NEGLIGIBLE = ${-50 if single else -500}, LOG2_E = 1.4426950408889634;
    const real ROUNDER = 3LL << (MANTISSA_BITS - 1);  /* Adding it leaves n in the low bits. */
    vec n[EXP_VECTORS], f[EXP_VECTORS], power[EXP_VECTORS];
    EACH n[v] = x[v] * LOG2_E + ROUNDER;
    EACH f[v] = x[v] * LOG2_E - (n[v] - ROUNDER);
    EACH power[v] = splat(${series[-1]});  /* a polynomial for 2^f */
% for coefficient in reversed(series[:-1]):
    EACH power[v] = power[v] * f[v] + (real)${coefficient};
% endfor
    EACH x[v] = keep(x[v] > NEGLIGIBLE, (vec)((bits)power[v] + ((bits)n[v] << MANTISSA_BITS)));
}

/* ln x for a normal x > 0, as n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2^n m with m near 1. */
INLINE vec vlog(vec x)
{
    const ivec n = (ivec)((bits)x - (bits)splat(0.7071067811865476)) >> MANTISSA_BITS;
    const vec m = (vec)((bits)x - ((bits)n << MANTISSA_BITS));
    const vec s = (m - 1) / (m + 1);
    vec series = splat(0);
    UNROLL for (int k = ${9 if single else 19}; k > 0; k -= 2)
        series = series * (s * s) + (real)2 / k;
    return __builtin_convertvector(n, vec) * (real)0.6931471805599453 + series * s;
}

#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

<%
    group = 4 if single else 2  # Lanes in 128 bits.

    def zipped(half, unit, span):
        """Within each span of lanes, alternate runs of `unit` from one half of a and of b."""
        return ", ".join(
            str(source + start + half * span // 2 + run + lane)
            for start in range(0, lanes, span)
            for run in range(0, span // 2, unit)
            for source in (0, lanes)
            for lane in range(unit)
        )

    # Each step: the distance between the two vectors zipped, the unit and the span.
    steps = [(apart, 1, group) for apart in (2, 1) if apart < group]
    steps += [(apart, group, lanes) for apart in (8, 4, 2) if group <= apart < lanes]
%>\
/* Transposes a square, first within 128-bit groups and then between them, so that each shuffle
 * is one instruction. */
INLINE void transpose(vec v[LANES])
{
% for apart, unit, span in steps:
    UNROLL for (int i = 0; i < LANES; i++)
        if (!(i & ${apart})) {
            const vec a = v[i], b = v[i + ${apart}];
            v[i] = SHUFFLE(a, b, ${zipped(0, unit, span)});
            v[i + ${apart}] = SHUFFLE(a, b, ${zipped(1, unit, span)});
        }
% endfor
}
