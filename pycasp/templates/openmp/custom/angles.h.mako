<%namespace file="series.mako" import="horner"/>\
<%
    from fractions import Fraction
    from math import factorial

    single = real == "float"
    f = "f" if single else ""

    # Pi / 2 in three parts. The first two have 33 bits, so their products with a count are exact.
    rest, parts = Fraction("1.57079632679489661923132169163975144209858469968755"), []
    for bits in (32, 65):
        parts.append(round(rest * 2**bits) / 2**bits)
        rest -= Fraction(parts[-1])
    parts.append(float(rest))

    def taylor(first):
        powers = range(first, 11 if single else 18, 2)
        return [(-1) ** (k // 2) / factorial(k) for k in powers]
%>\
/* ---- Angles -------------------------------------------------------------------------------- */

typedef double doubled __attribute__((vector_size(LANES * sizeof(double))));
typedef struct { vec sine, cosine; bits quarters; } Angle;

#define FARTHEST_ANGLE ((real)(1 << 20))

/* Of what is left of x after its nearest whole number of quarter turns. */
INLINE Angle angle_of(vec x)
{
    const vec whole = x * (real)0.6366197723675814 + TO_WHOLE;
    const doubled n = __builtin_convertvector(whole - TO_WHOLE, doubled);
    doubled left = __builtin_convertvector(x, doubled);
% for part in parts[: 2 if single else 3]:
    left -= n * ${repr(part)};
% endfor
    const vec r = __builtin_convertvector(left, vec), s = r * r;
    const vec sine = r + r * s * (${horner("s", taylor(3))});
    const vec cosine = 1 + s * (${horner("s", taylor(2))});
    return (Angle){py_select(x == 0, x, sine), cosine, (bits)whole};
}

/* The sine of that angle, turned by so many quarters. */
INLINE vec turned(Angle angle, bits quarters)
{
    const vec size = py_select(-(ivec)(quarters & 1), angle.cosine, angle.sine);
    return (vec)((bits)size ^ (quarters >> 1 << (8 * sizeof(real) - 1)));
}

% for name, value in [("sin", "turned(a, a.quarters)"), ("cos", "turned(a, a.quarters + 1)"), ("tan", "turned(a, a.quarters) / turned(a, a.quarters + 1)")]:
MATHS number py_${name}(number x, truth when)
{
    const Angle a = angle_of(x);
    const vec ours = ${value};
    return UNLESS_ODD(1, py_fabs(x) < FARTHEST_ANGLE, ours, ${name}${f}, x);
}

% endfor
/* Symmetry brings the angle within an eighth of a turn, and a turn by that within a sixteenth. */
MATHS number py_atan2(number y, number x, truth when)
{
    const real PI = 3.141592653589793;
    const vec across = py_fabs(x), up = py_fabs(y);
    const truth is_steep = up > across;
    const vec less = py_select(is_steep, across, up), more = py_select(is_steep, up, across);
    const truth is_far = less > more * (real)0.41421356237309503;
    const vec t = (less - keep(is_far, more)) / (more + keep(is_far, less));
    const vec square = t * t, fourth = square * square;
<% series = [(-1) ** (k // 2) / k for k in range(3, 19 if single else 41, 2)] %>\
    const vec even = ${horner("fourth", series[::2])};
    const vec odd = ${horner("fourth", series[1::2])};
    vec angle = keep(is_far, splat(PI / 4)) + (t + t * square * (even + square * odd));
    angle = py_select(is_steep, PI / 2 - angle, angle);
    angle = py_copysign(py_select(x < 0, PI - angle, angle), y);
    return UNLESS_ODD(2, is_normal(across + up), angle, atan2${f}, y, x);
}

INLINE number py_atan(number x, truth when) { return py_atan2(x, splat(1), when); }
INLINE vec other_side(vec x) { return py_sqrt((1 - x) * (1 + x)); }
INLINE number py_asin(number x, truth when) { return py_atan2(x, other_side(x), when); }
INLINE number py_acos(number x, truth when) { return py_atan2(other_side(x), x, when); }
