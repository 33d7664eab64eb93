/* This device has no float64, as Apple's GPUs and many of Intel's have not, so it is worked out in
 * integers. Results are rounded as IEEE 754 rounds them, except that subnormal numbers count as 0.
 * Kernels add in float32 first, and so come here seldom. */

typedef ulong wide;  /* Its bits, so C's own operators are of no use on it. */

#define WIDE_SIGN (1UL << 63)
#define WIDE_ONE (1UL << 52)  /* The digit that is not stored. */
#define WIDE_INFINITY (0x7FFUL << 52)

DEVICE ulong magnitude(wide x) { return x & ~WIDE_SIGN; }
DEVICE bool wide_is_nan(wide x) { return magnitude(x) > WIDE_INFINITY; }
DEVICE bool are_finite(wide a, wide b) { return max(magnitude(a), magnitude(b)) < WIDE_INFINITY; }

/* |x| = digits_of(x) 2^exponent_of(x) */
DEVICE int exponent_of(wide x) { return (int)(magnitude(x) >> 52) - 1075; }
DEVICE ulong digits_of(wide x) { return magnitude(x) < WIDE_ONE ? 0 : x % WIDE_ONE + WIDE_ONE; }

/* digits 2^exponent, with the sign of `sign`. The last digit is 1 if any after it were lost. */
DEVICE wide rounded(ulong sign, ulong digits, int exponent)
{
    const int shift = clz(digits), biased = exponent - shift + 63 + 1023;
    const ulong kept = digits << shift >> 11, lost = (digits << shift) % 2048;
    const ulong bits = ((ulong)(biased - 1) << 52) + kept + (lost + kept % 2 > 1024);
    const bool is_zero = !digits || biased <= 0;
    return (sign & WIDE_SIGN) | (is_zero ? 0 : biased >= 2047 ? WIDE_INFINITY : bits);
}

DEVICE wide widen(float x)
{
    const ulong bits = as_uint(x), fraction = bits % (1 << 23);
    const int biased = (bits >> 23) % 256;
    if (biased == 255)
        return bits >> 31 << 63 | WIDE_INFINITY | fraction << 29;
    return rounded(bits << 32, biased ? fraction | 1 << 23 : fraction, max(biased, 1) - 150);
}

/* A float that does what x does beside an infinity or a NaN, or in a division by 0. */
DEVICE float stand_in(wide x)
{
    const float size = wide_is_nan(x) ? NAN : magnitude(x) == WIDE_INFINITY ? INFINITY : !!digits_of(x);
    return x & WIDE_SIGN ? -size : size;
}

OUT_OF_LINE wide wide_add(wide a, wide b)
{
    if (!are_finite(a, b))
        return widen(stand_in(a) + stand_in(b));
    const bool is_swapped = magnitude(a) < magnitude(b);
    const wide big = is_swapped ? b : a, small = is_swapped ? a : b;
    const int gap = min(exponent_of(big) - exponent_of(small), 63);
    const ulong whole = digits_of(small) << 10, part = whole >> gap | (whole >> gap << gap != whole);
    const ulong digits = (digits_of(big) << 10) + ((a ^ b) & WIDE_SIGN ? -part : part);
    return rounded(digits ? big : a & b, digits, exponent_of(big) - 10);
}

DEVICE wide wide_subtract(wide a, wide b) { return wide_add(a, b ^ WIDE_SIGN); }

OUT_OF_LINE wide wide_multiply(wide a, wide b)
{
    if (!are_finite(a, b))
        return widen(stand_in(a) * stand_in(b));
    const ulong x = digits_of(a) << 11, y = digits_of(b) << 11;
    return rounded(a ^ b, mul_hi(x, y) | (x * y != 0), exponent_of(a) + exponent_of(b) + 42);
}

/* By long division, to 62 places. */
OUT_OF_LINE wide wide_divide(wide a, wide b)
{
    if (!are_finite(a, b) || !digits_of(b))
        return widen(stand_in(a) / stand_in(b));
    ulong rest = digits_of(a), digits = 0;
    ROLLED for (int place = 0; place <= 62; place++) {
        const bool fits = rest >= digits_of(b);
        digits = 2 * digits + fits;
        rest = 2 * (fits ? rest - digits_of(b) : rest);
    }
    return rounded(a ^ b, digits | (rest != 0), exponent_of(a) - exponent_of(b) - 62);
}

DEVICE long rank_of(wide x) { return x & WIDE_SIGN ? -(long)magnitude(x) : (long)x; }

DEVICE bool wide_less(wide a, wide b)
{
    return rank_of(a) < rank_of(b) && !wide_is_nan(a) && !wide_is_nan(b);
}
