/* ---- Power spectra ----------------------------------------------------------------------------
 * A frame of N real samples is taken as N / 2 complex ones, and transformed in place, by decimation
 * in frequency with radix 4. That leaves bin k at order[k], which is k with its bits reversed.
 *
 * The includer says what a `value` is, that a frame's values are APART apart, and which memory a
 * FRAME is in. The tables are GLOBAL.
 * twiddles[k] = exp(-2 pi i k / N). */

enum { N = ${n_fft}, HALF = N / 2 };

#define RE(k) (2 * (k) * APART)
#define IM(k) (RE(k) + APART)

typedef struct { value re, im; } Complex;
typedef struct { real re, im; } Twiddle;

INLINE Complex complex_of(value re, value im) { const Complex z = {re, im}; return z; }
INLINE Complex get(FRAME const value *x, int k) { return complex_of(x[RE(k)], x[IM(k)]); }
INLINE void put(FRAME value *x, int k, Complex z) { x[RE(k)] = z.re, x[IM(k)] = z.im; }
INLINE Complex plus(Complex a, Complex b) { return complex_of(a.re + b.re, a.im + b.im); }
INLINE Complex minus(Complex a, Complex b) { return complex_of(a.re - b.re, a.im - b.im); }
INLINE value power_of(Complex z) { return z.re * z.re + z.im * z.im; }

INLINE Complex twiddled(Complex z, Twiddle w)
{
    return complex_of(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re);
}

/* Butterfly t, of HALF / 4, in the stage whose transforms have this `span`. */
INLINE void butterfly_of_4(FRAME value *x, GLOBAL const Twiddle *twiddles, unsigned span, unsigned t)
{
    const unsigned q = span / 4, j = t & (q - 1), k = 4 * (t - j) + j, angle = j * (N / span);
    const Complex a = get(x, k), b = get(x, k + q), c = get(x, k + 2 * q), d = get(x, k + 3 * q);
    const Complex even = plus(a, c), odd = plus(b, d), across = minus(a, c);
    const Complex rotated = complex_of(b.im - d.im, d.re - b.re);  /* -i (b - d) */
    put(x, k, plus(even, odd));
    put(x, k + q, twiddled(minus(even, odd), twiddles[2 * angle]));
    put(x, k + 2 * q, twiddled(plus(across, rotated), twiddles[angle]));
    put(x, k + 3 * q, twiddled(minus(across, rotated), twiddles[3 * angle]));
}

/* Butterfly t, of HALF / 2, in a last stage that is due if HALF is not a power of 4. */
enum { ENDS_IN_PAIRS = ${n_fft.bit_length() % 2} };

INLINE void butterfly_of_2(FRAME value *x, int t)
{
    const Complex a = get(x, 2 * t), b = get(x, 2 * t + 1);
    put(x, 2 * t, plus(a, b));
    put(x, 2 * t + 1, minus(a, b));
}

/* Puts the real frame's power in the bins k and HALF - k over their real parts. 0 < k <= HALF / 2. */
INLINE void find_powers(
    FRAME value *x, GLOBAL const Twiddle *twiddles, GLOBAL const int64_t *order, int k)
{
    const int low = order[k], high = order[HALF - k];
    const Complex a = get(x, low), b = get(x, high), even = complex_of(a.re + b.re, a.im - b.im);
    const Complex odd = twiddled(complex_of(a.im + b.im, b.re - a.re), twiddles[k]);
    x[RE(low)] = power_of(plus(even, odd)) / 4;
    x[RE(high)] = power_of(minus(even, odd)) / 4;
}

/* The power in bin k, from 0 to HALF, once `find_powers` has done all those between. */
INLINE value power_in(FRAME const value *x, GLOBAL const int64_t *order, int k)
{
    if (k % HALF)
        return x[RE(order[k])];
    const value sum = k ? x[RE(0)] - x[IM(0)] : x[RE(0)] + x[IM(0)];
    return sum * sum;
}

/* ---- Filters ------------------------------------------------------------------------------- */

/* Filter f weighs the bins[k] by the gains[k], for starts[f] <= k < starts[f + 1]. The analysis
 * ends early if there are no filters, or no coefficients. */
typedef struct {
    int64_t hop, window, n_filters, n_coefficients;
    GLOBAL const real *taper;  /* (window) */
    GLOBAL const Twiddle *twiddles;
    GLOBAL const int64_t *order, *starts, *bins;
    GLOBAL const real *gains;
    GLOBAL const real *dct;    /* (filters, coefficients) */
} Analysis;

#define PRE_EMPHASIS (real)${pre_emphasis}
#define ENERGY_FLOOR (real)${energy_floor}

INLINE value energy_in(const Analysis *analysis, FRAME const value *x, int f)
{
    value sum = {0};
    for (int64_t k = analysis->starts[f]; k < analysis->starts[f + 1]; k++)
        sum += x[RE(analysis->order[analysis->bins[k]])] * analysis->gains[k];
    return sum;
}
