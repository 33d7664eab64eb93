/* ---- Python's arithmetic, on vectors ----------------------------------------------------------
 * Everything here is exact, so it gives the bits that Python does. */

#include <float.h>
#include <math.h>

<%
    single = real == "float"
    f, kind, shape = ("f", "ps", "4s") if single else ("", "pd", "2d")
    size = lanes * (4 if single else 8)
%>\
typedef vec number;
typedef ivec truth;

#define SMALLEST_NORMAL ${"FLT" if single else "DBL"}_MIN
#define LARGEST_FINITE ${"FLT" if single else "DBL"}_MAX
#define SIGN_BIT ((bits)splat(-0.0))
#define ALL_WHOLE ((real)(1LL << MANTISSA_BITS))  /* From here on, no number has a fraction. */

INLINE number py_number(real x) { return splat(x); }
INLINE truth py_truth(int holds) { return (truth){0} - holds; }
INLINE truth py_not(truth a) { return ~a; }
INLINE number py_select(truth which, number a, number b)
{
    return (vec)choose(which, (ivec)a, (ivec)b);
}

/* Python rounds a product before it adds to it. Adding -0 changes no number, and leaves nothing to
 * fuse with a later sum. It is a variable so that the compiler cannot see through it. */
real minus_zero = -0.0;
INLINE number py_multiply(number a, number b) { return a * b + minus_zero; }

INLINE number py_fabs(number x) { return (vec)((bits)x & ~SIGN_BIT); }
INLINE number py_copysign(number x, number sign)
{
    return (vec)((bits)py_fabs(x) | ((bits)sign & SIGN_BIT));
}

/* The lowering drops the sign of a zero that these four give. */
INLINE number py_rint(number x)
{
    const vec size = py_fabs(x);
    return py_copysign(py_select(size < ALL_WHOLE, size + ALL_WHOLE - ALL_WHOLE, size), x);
}
INLINE number py_floor(number x) { return py_rint(x) - keep(py_rint(x) > x, splat(1)); }
INLINE number py_ceil(number x) { return -py_floor(-x); }
INLINE number py_trunc(number x) { return py_copysign(py_floor(py_fabs(x)), x); }

/* C's sqrt may set errno, so a compiler will not make a vector of it. */
INLINE number py_sqrt(number x)
{
#if defined(${"__AVX512F__" if size == 64 else "__AVX__"})
    __asm__("vsqrt${kind} %0, %0" : "+${"v" if size == 64 else "x"}"(x));
% if size == 16:
#elif defined(__SSE2__)
    __asm__("sqrt${kind} %0, %0" : "+x"(x));
#elif defined(__aarch64__)
    __asm__("fsqrt %0.${shape}, %0.${shape}" : "+w"(x));
% endif
#else
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = sqrt${f}(x[lane]);
#endif
    return x;
}

/* ---- The costly functions ---------------------------------------------------------------------
 * Each is right to a few units in the last place wherever its guard, `when`, is true. Ours take the
 * ordinary arguments, and leave the odd lanes to the C library, as they do the rarer functions. */

#define MATHS ${"INLINE" if inline_maths else "static __attribute__((noinline, unused))"}

INLINE bool any_lane(truth lanes)
{
    typedef ${"int" if size == 64 else "float"} words __attribute__((vector_size(VECTOR_BYTES), unused));
<% feature, signs = {16: ("SSE2", "movmskps"), 32: ("AVX", "movmskps256"), 64: ("AVX512DQ", "cvtd2mask512")}[size] %>\
#ifdef __${feature}__
    return __builtin_ia32_${signs}((words)lanes);
#else
% for apart in [n for n in (8, 4, 2, 1) if n < lanes]:
    lanes |= SHUFFLE(lanes, lanes, ${", ".join(str(lane ^ apart) for lane in range(lanes))});
% endfor
    return lanes[0];
#endif
}

% for count, types, given in [(1, "real", "x"), (2, "real, real", "xy")]:
static __attribute__((noinline, unused))
vec by_lanes_${count}(vec out, truth odd, real (*f)(${types}), ${", ".join(f"vec {v}" for v in given)})
{
    for (int lane = 0; lane < LANES; lane++)
        if (odd[lane])
            out[lane] = f(${", ".join(f"{v}[lane]" for v in given)});
    return out;
}

% endfor
/* `ours` where the arguments are ordinary, and the C library's f where they are not. */
#define UNLESS_ODD(count, ordinary, ours, f, ...) \
    (__builtin_expect(any_lane(when & ~(ordinary)), 0) \
         ? by_lanes_${"##"}count(ours, when & ~(ordinary), f, __VA_ARGS__) : ours)

<%include file="exponentials.h.mako"/>
<%include file="angles.h.mako"/>

/* With a small quotient, the products of its halves are exact, and so is what is left. */
MATHS number py_fmod(number x, number y, truth when)
{
    const vec a = py_fabs(x), b = py_fabs(y), quotient = py_floor(a / b);
    vec rest = (a - quotient * head(b)) - quotient * (b - head(b));
    const truth ordinary = (quotient < (real)(1 << (MANTISSA_BITS / 2 - 1))) & (py_fabs(rest) < b);
    rest = py_copysign(rest + keep(rest < 0, b), x);  /* The quotient may have been rounded up. */
    return UNLESS_ODD(2, ordinary, rest, fmod${f}, x, y);
}

MATHS number py_hypot(number x, number y, truth when)
{
    const vec square = x * x + y * y, root = py_sqrt(square);
    const truth ordinary = (square >= SMALLEST_NORMAL * ALL_WHOLE) & (square <= LARGEST_FINITE);
    return UNLESS_ODD(2, ordinary | ((x == 0) & (y == 0)), root, hypot${f}, x, y);
}

% for name in ("cbrt", "asinh", "acosh", "atanh", "erf", "erfc", "gamma", "lgamma"):
INLINE number py_${name}(number x, truth when) { return by_lanes_1(x, when, ${"tgamma" if name == "gamma" else name}${f}, x); }
% endfor
% for name in ("remainder", "nextafter"):
INLINE number py_${name}(number x, number y, truth when) { return by_lanes_2(x, when, ${name}${f}, x, y); }
% endfor
