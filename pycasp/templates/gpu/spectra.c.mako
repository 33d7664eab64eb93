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
DEVICE void take_frame(const Recipe *recipe, GLOBAL const real *restrict samples,
                       LOCAL const real *sums, FRAME real *x)
{
    real sum = 0;
    for (int k = 0; recipe->n_filters && k < WARP; k++)
        sum += sums[k];
    const real mean = sum / recipe->window, emphasis = recipe->n_filters ? PRE_EMPHASIS : 0;
    for (int n = lane(); n < recipe->window; n += WARP) {
        const real before = samples[n ? n - 1 : 0] - mean;
        x[n * APART] = (samples[n] - mean - emphasis * before) * recipe->taper[n];
    }
    for (int n = recipe->window + lane(); n < N; n += WARP)
        x[n * APART] = 0;
}

/* The logarithms go over the imaginary parts, of which there are more than filters. */
DEVICE void apply_filter(const Recipe *recipe, FRAME real *x, int f)
{
    const real energy = energy_in(recipe, x, f);
    x[IM(f)] = log(energy < ENERGY_FLOOR ? ENERGY_FLOOR : energy);
}

DEVICE real column_of(const Recipe *recipe, FRAME const real *x, int c)
{
    if (!recipe->n_coefficients)
        return recipe->n_filters ? x[IM(c)] : power_in(x, recipe->order, c);
    real sum = 0;
    for (int f = 0; f < recipe->n_filters; f++)
        sum += x[IM(f)] * recipe->dct[f * recipe->n_coefficients + c];
    return sum;
}

/* out (n_rows, n_columns). `spaces` has room for each block's frames, unless they are shared. */
KERNEL void find_spectra(LOCAL Frames *shared, Recipe recipe, GLOBAL const real *samples,
                         GLOBAL real *spaces, GLOBAL float *out, int64_t n_rows, int n_columns)
{
    FRAME real *frames = ${"shared->x" if in_shared else "spaces + (int64_t)BLOCK(x) * N * APART"};
    for (int64_t first = BLOCK(x) * FRAMES; first < n_rows; first += BLOCKS(x) * FRAMES) {
        const int n_frames = smaller(FRAMES, n_rows - first);
        for (int i = warp(); i < n_frames; i += WARPS) {
            real sum = 0;
            for (int n = lane(); n < recipe.window; n += WARP)
                sum += samples[(first + i) * recipe.hop + n];
            shared->sums[i][lane()] = sum;
        }
        FRAME_BARRIER();
        for (int i = warp(); i < n_frames; i += WARPS)
            take_frame(&recipe, samples + (first + i) * recipe.hop, shared->sums[i], frames + i);
        FRAME_BARRIER();

% for span in spans:
        FOR_EACH(HALF / 4, butterfly_of_4(x, recipe.turns, ${span}, t));
% endfor
        FOR_EACH(ENDS_IN_PAIRS * HALF / 2, butterfly_of_2(x, t));
        FOR_EACH(HALF / 2, find_powers(x, recipe.turns, recipe.order, t + 1));
        FOR_EACH(recipe.n_filters, apply_filter(&recipe, x, t));
        for (int k = thread(); k < n_frames * n_columns; k += THREADS)
            out[first * n_columns + k] = column_of(&recipe, frames + k / n_columns, k % n_columns);
    }
}
