/* Power spectra, filter banks or cepstra, in ${real}, with transforms of ${n_fft} samples.
 * `openmp/spectra.c.mako` gives the maths.
 *
 * A block takes FRAMES frames at a time, side by side, in shared memory if they fit there.
 * A warp loads a frame. From then on, a thread owns one butterfly, filter or column of one. */

<%include file="kernel.h.mako"/>

#define INLINE DEVICE
#define FRAME ${"LOCAL" if in_shared else "GLOBAL"}
#define FRAME_BARRIER ${"BARRIER" if in_shared else "GLOBAL_BARRIER"}

typedef real value;
enum { FRAMES = ${frames}, APART = FRAMES | 1 };  /* An odd stride spreads a frame over the banks. */

<%include file="/common/fft.h.mako"/>

typedef struct { real sums[FRAMES][WARP]${", x[N * APART]" if in_shared else ""}; } Frames;

/* Does the statement for every t up to `count`, and for each frame x. Then the block waits. */
#define FOR_EACH(count, statement)                                   \
    for (int k = thread(); k < (count) * FRAMES; k += THREADS)       \
        if (k % FRAMES < n_frames) {                                 \
            FRAME real *x = frames + k % FRAMES;                     \
            const int t = k / FRAMES;                                \
            statement;                                               \
        }                                                            \
    FRAME_BARRIER()

/* `sums` has each lane's share of the sum of the samples. */
DEVICE void take_frame(const Analysis *analysis, GLOBAL const real *restrict samples,
                       LOCAL const real *sums, FRAME real *x)
{
    real sum = 0;
    for (int k = 0; analysis->n_filters && k < WARP; k++)
        sum += sums[k];
    const real mean = sum / analysis->window, emphasis = analysis->n_filters ? PRE_EMPHASIS : 0;
    for (int n = lane(); n < analysis->window; n += WARP) {
        const real before = samples[n ? n - 1 : 0] - mean;
        x[n * APART] = (samples[n] - mean - emphasis * before) * analysis->taper[n];
    }
    for (int n = analysis->window + lane(); n < N; n += WARP)
        x[n * APART] = 0;
}

/* The logarithms go over the imaginary parts, of which there are more than filters. */
DEVICE void apply_filter(const Analysis *analysis, FRAME real *x, int f)
{
    const real energy = energy_in(analysis, x, f);
    x[IM(f)] = log(energy < ENERGY_FLOOR ? ENERGY_FLOOR : energy);
}

DEVICE real column_of(const Analysis *analysis, FRAME const real *x, int c)
{
    if (!analysis->n_coefficients)
        return analysis->n_filters ? x[IM(c)] : power_in(x, analysis->order, c);
    real sum = 0;
    for (int f = 0; f < analysis->n_filters; f++)
        sum += x[IM(f)] * analysis->dct[f * analysis->n_coefficients + c];
    return sum;
}

/* out (n_rows, n_columns). `spaces` has room for each block's frames, unless they are shared. */
KERNEL void find_spectra(LOCAL Frames *shared, Analysis analysis, GLOBAL const real *samples,
                         GLOBAL real *spaces, GLOBAL float *out, int64_t n_rows, int n_columns)
{
    FRAME real *frames = ${"shared->x" if in_shared else "spaces + (int64_t)BLOCK(x) * N * APART"};
    for (int64_t first = BLOCK(x) * FRAMES; first < n_rows; first += BLOCKS(x) * FRAMES) {
        const int n_frames = smaller(FRAMES, n_rows - first);
        for (int i = warp(); i < n_frames; i += WARPS) {
            real sum = 0;
            for (int n = lane(); n < analysis.window; n += WARP)
                sum += samples[(first + i) * analysis.hop + n];
            shared->sums[i][lane()] = sum;
        }
        FRAME_BARRIER();
        for (int i = warp(); i < n_frames; i += WARPS)
            take_frame(&analysis, samples + (first + i) * analysis.hop, shared->sums[i], frames + i);
        FRAME_BARRIER();

% for span in spans:
        FOR_EACH(HALF / 4, butterfly_of_4(x, analysis.twiddles, ${span}, t));
% endfor
        FOR_EACH(ENDS_IN_PAIRS * HALF / 2, butterfly_of_2(x, t));
        FOR_EACH(HALF / 2, find_powers(x, analysis.twiddles, analysis.order, t + 1));
        FOR_EACH(analysis.n_filters, apply_filter(&analysis, x, t));
        for (int k = thread(); k < n_frames * n_columns; k += THREADS)
            out[first * n_columns + k] = column_of(&analysis, frames + k / n_columns, k % n_columns);
    }
}
