/* Power spectra, filter banks or cepstra, in ${real}, with transforms of ${n_fft} samples.
 *
 *   x        = the `window` samples from i hop on
 *   power[i] = |FFT(taper x)|^2
 *   fbank[i] = ln max(filters . power[i], floor)
 *   cepstra  = fbank . dct
 *
 * `out` is the last of these for which there are tables. If there are filters, x first loses its
 * mean, and then x[n] = x[n] - 0.97 x[n - 1], with x[-1] = x[0].
 *
 * A lane is a frame, so that once the samples are transposed, nothing crosses lanes. A frame with a
 * value that is not finite gives NaN. */

<%include file="arrays.h.mako"/>
<%include file="vector.h.mako"/>

#define FRAME
#define GLOBAL

typedef vec value;
enum { APART = 1 };

<%include file="/common/fft.h.mako"/>

/* x (N), from `count` frames. A window is at least as long as a vector. */
static void take_frames(const Analysis *analysis, const real *samples, int count, vec *x)
{
    const int64_t window = analysis->window;
    const real *frames[LANES];
    for (int i = 0; i < LANES; i++)
        frames[i] = samples + smaller(i, count - 1) * analysis->hop;
    for (int64_t next = 0; next < window; next += LANES) {
        const int64_t n = smaller(next, window - LANES);  /* The last square overlaps. */
        vec square[LANES];
        UNROLL for (int i = 0; i < LANES; i++)
            square[i] = load(frames[i] + n);
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++)
            x[n + i] = square[i];
    }
    memset(x + window, 0, (N - window) * sizeof(vec));

    vec sums[4] = {0};
    for (int64_t n = 0; analysis->n_filters && n < window; n += 4)
        UNROLL for (int k = 0; k < 4; k++)
            sums[k] += x[n + k];
    const vec mean = (sums[0] + sums[1] + sums[2] + sums[3]) / (real)window;
    const real emphasis = analysis->n_filters ? PRE_EMPHASIS : 0;
    vec before = x[0] - mean;
    for (int64_t n = 0; n < window; n++) {
        const vec centred = x[n] - mean;
        x[n] = (centred - emphasis * before) * analysis->taper[n];
        before = centred;
    }
}

static void transform(const Analysis *analysis, vec *x)
{
% for span in spans:
    for (int t = 0; t < HALF / 4; t++)
        butterfly_of_4(x, analysis->twiddles, ${span}, t);
% endfor
    for (int t = 0; ENDS_IN_PAIRS && t < HALF / 2; t++)
        butterfly_of_2(x, t);
    for (int k = 1; k <= HALF / 2; k++)
        find_powers(x, analysis->twiddles, analysis->order, k);
}

/* logs (filters) is work space. */
static void find_columns(const Analysis *analysis, const vec *x, vec *columns, vec *logs)
{
    const int64_t n = analysis->n_coefficients;
    for (int k = 0; !analysis->n_filters && k <= HALF; k++)
        columns[k] = power_in(x, analysis->order, k);
    for (int f = 0; f < analysis->n_filters; f++) {
        const vec energy = energy_in(analysis, x, f);
        (n ? logs : columns)[f] = vlog(-vmin(-energy, splat(-ENERGY_FLOOR))) + (energy - energy);
    }
    for (int c = 0; c < n; c++) {
        vec sum = splat(0);
        for (int f = 0; f < analysis->n_filters; f++)
            sum += logs[f] * analysis->dct[f * n + c];
        columns[c] = sum;
    }
}

static void write_rows(const vec *columns, int64_t n, int count, float *out)
{
    for (int i = 0; i < count; i++)
        for (int64_t c = 0; c < n; c++)
            out[i * n + c] = columns[c][i];
}

enum { SHARE = ${share} };  /* Frames that a thread takes at a time. */

EXPORT int spectra(
    int threads, ${real}_array samples, int64_t hop, ${real}_array taper, ${real}_array twiddles,
    index_array order, index_array starts, index_array bins, ${real}_array gains,
    ${real}_array dct, float_array out)
{
    const Analysis analysis = {hop, taper.rows, dct.rows, dct.columns, taper.data,
                               (const Twiddle *)twiddles.data, order.data, starts.data, bins.data,
                               gains.data, dct.data};
    bool failed = false;

    #pragma omp parallel num_threads(out.rows > SHARE ? threads : 1) reduction(|| : failed)
    {
        vec *x = allocate((N + out.columns + dct.rows) * sizeof(vec));
        failed = !x;
        #pragma omp for schedule(dynamic, SHARE / LANES) nowait
        for (int64_t first = 0; first < out.rows; first += LANES)
            if (!failed) {
                const int count = smaller(LANES, out.rows - first);
                take_frames(&analysis, samples.data + first * hop, count, x);
                transform(&analysis, x);
                find_columns(&analysis, x, x + N, x + N + out.columns);
                write_rows(x + N, out.columns, count, out.data + first * out.columns);
            }
        free(x);
    }
    return failed ? NO_MEMORY : DONE;
}
