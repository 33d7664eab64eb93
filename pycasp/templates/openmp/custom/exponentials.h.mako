<%namespace file="series.mako" import="horner"/>\
<%
    from decimal import Decimal
    from math import factorial

    single = real == "float"
    f, half = ("f", 12) if single else ("", 26)

    def split(exact, bits):
        """A head of so many bits after the point, and the rest."""
        head = round(exact * 2**bits) / 2**bits
        return f"{head!r}, {float(exact - Decimal(head))!r}"
%>\
/* ---- Exponentials, logarithms and powers ------------------------------------------------------
 * Before its last rounding, a result is within half a unit of the truth. So it is exact whenever it
 * can be, as log10(1000) and 3 ** 2 must. `vexp` and `vlog` are quicker, but rougher and partial. */

enum { EXPONENT_BIAS = ${127 if single else 1023} };
#define TO_WHOLE ((real)1.5 * ALL_WHOLE)  /* Adding it leaves the nearest integer in the low bits. */
#define SAFE_EXPONENT ((real)${87 if single else 708})  /* e to this power, or its minus, is normal. */

/* A number with more digits than one real holds. */
typedef struct { vec high, low; } Precise;
static const struct { real high, low; } LN_2 = {${split(Decimal(2).ln(), 15 if single else 40)}};

/* The first half of its digits. A product of two heads is exact. */
INLINE vec head(vec x) { return (vec)((bits)x >> ${half if single else half + 1} << ${half if single else half + 1}); }

/* e^(high + low) = 2^n (1 + fraction), where n is in the low bits of `whole`. */
INLINE vec exp_fraction(vec high, vec low, vec *whole)
{
    *whole = (high + low) * (real)1.4426950408889634 + TO_WHOLE;
    const vec n = *whole - TO_WHOLE, exact = high - n * LN_2.high, rest = low - n * LN_2.low;
    const vec r = exact + rest, s = r * r;
<% series = [1 / factorial(k) for k in range(2, 9 if single else 14)] %>\
    const vec even = ${horner("s", series[::2])};
    const vec odd = ${horner("s", series[1::2])};
    return exact + (rest + s * (even + r * odd));
}

INLINE vec two_to(vec whole) { return (vec)(((bits)whole + EXPONENT_BIAS) << MANTISSA_BITS); }

/* 2^n is applied in halves, so that the result can be subnormal or overflow. */
MATHS number py_exp(number x, truth when)
{
    const truth is_zero = x < ${-104 if single else -746};
    vec whole;
    x = keep(~is_zero, py_select(x > SAFE_EXPONENT + 2, splat(SAFE_EXPONENT + 2), x));
    const vec mantissa = 1 + exp_fraction(x, splat(-0.0), &whole);
    const bits twice = (bits)whole - (bits)splat(TO_WHOLE) + 2 * EXPONENT_BIAS, half = twice >> 1;
    const vec scaled = mantissa * (vec)(half << MANTISSA_BITS);
    return keep(~is_zero, scaled * (vec)((twice - half) << MANTISSA_BITS));
}

/* e^x - 1, for x <= SAFE_EXPONENT. */
INLINE vec safe_expm1(vec x)
{
    vec whole;
    const vec fraction = exp_fraction(py_select(x < -40, splat(-40), x), splat(-0.0), &whole);
    return py_copysign(two_to(whole) * fraction + (two_to(whole) - 1), x);
}

MATHS number py_expm1(number x, truth when)
{
    const vec ours = safe_expm1(x);
    return UNLESS_ODD(1, x <= SAFE_EXPONENT, ours, expm1${f}, x);
}

MATHS number py_tanh(number x, truth when)
{
    const vec t = safe_expm1(-2 * py_fabs(x));
    return py_copysign(t / (t + 2), x);
}

MATHS number py_sinh(number x, truth when)
{
    const vec t = safe_expm1(py_fabs(x)), ours = py_copysign((t + t / (t + 1)) * (real)0.5, x);
    return UNLESS_ODD(1, py_fabs(x) <= SAFE_EXPONENT, ours, sinh${f}, x);
}

MATHS number py_cosh(number x, truth when)
{
    const vec e = safe_expm1(py_fabs(x)) + 1, ours = (e + 1 / e) * (real)0.5;
    return UNLESS_ODD(1, py_fabs(x) <= SAFE_EXPONENT, ours, cosh${f}, x);
}

INLINE truth is_normal(vec x) { return (x >= SMALLEST_NORMAL) & (x <= LARGEST_FINITE); }

/* ln x = n ln 2 + 2 atanh s, for a normal x = 2^n m with m near 1, and s = (m - 1) / (m + 1). */
INLINE Precise precise_log(vec x)
{
    const bits one = (bits)splat(1);
    const bits biased = ((bits)x - (bits)splat(0.7071067811865476) + one) >> MANTISSA_BITS;
    const vec m = (vec)((bits)x - (biased << MANTISSA_BITS) + one);
    const vec n = (vec)((bits)splat(TO_WHOLE) + biased) - (TO_WHOLE + EXPONENT_BIAS);
    const vec inverse = 1 / (m + 1), below = head(m + 1), s_high = head((m - 1) * inverse);
    const vec s_low = ((m - 1) - s_high * below - s_high * (m - (below - 1))) * inverse;
    const vec s = s_high + s_low, square = s * s, fourth = square * square;
<% series = [2 / k for k in range(3, 13 if single else 25, 2)] %>\
    const vec even = ${horner("fourth", series[::2])};
    const vec odd = ${horner("fourth", series[1::2])};
    const vec high = n * LN_2.high + 2 * s_high, lost = n * LN_2.high - high + 2 * s_high;
    return (Precise){high, s * square * (even + square * odd) + (2 * s_low + lost + n * LN_2.low)};
}

/* x (high + low), where `high` is a head. */
INLINE Precise precise_product(Precise x, vec high, vec low)
{
    const vec first = head(x.high + x.low), rest = x.high - first + x.low;
    return (Precise){first * high, first * low + rest * (high + low)};
}

% for name, base in [("log", None), ("log2", 2), ("log10", 10)]:
MATHS number py_${name}(number x, truth when)
{
% if base:
    const struct { real high, low; } scale = {${split(1 / Decimal(base).ln(), half - 1)}};
    const Precise y = precise_product(precise_log(x), splat(scale.high), splat(scale.low));
% else:
    const Precise y = precise_log(x);
% endif
    const vec ours = py_select(x == 0, splat(-INFINITY), y.high + y.low);
    return UNLESS_ODD(1, is_normal(x) | (x == 0), ours, ${name}${f}, x);
}

% endfor
MATHS number py_log1p(number x, truth when)
{
    const vec sum = 1 + x;
    const Precise y = precise_log(sum);
    const vec ours = py_copysign(y.high + (y.low + (x - (sum - 1)) / sum), x);
    return UNLESS_ODD(1, is_normal(sum), ours, log1p${f}, x);
}

/* A larger y would magnify the logarithm's error too much. */
MATHS number py_pow(number x, number y, truth when)
{
    const Precise t = precise_product(precise_log(x), head(y), y - head(y));
    const truth ordinary = is_normal(x) & (py_fabs(y) <= 32) & (py_fabs(t.high) < SAFE_EXPONENT - 1);
    const truth is_zero = ((ivec)x == 0) & (y > 0);  /* Silence is common. */
    vec whole;
    const vec mantissa = 1 + exp_fraction(t.high, t.low, &whole);
    const vec ours = keep(ordinary, mantissa) * keep(ordinary, two_to(whole));
    return UNLESS_ODD(2, ordinary | is_zero, ours, pow${f}, x, y);
}
