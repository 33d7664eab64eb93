/* Power spectra, filter banks or cepstra, in ${real}, with transforms of ${n_fft} samples.
 * `openmp/spectra.c.mako` gives the maths.
 *
 * A block takes FRAMES frames at a time, side by side, in shared memory if they fit there.
 * A warp loads a frame. From then on, a thread owns one butterfly, filter or column of one. */

<%include file="launch.h.mako"/>

#define INLINE DEVICE
typedef real value;
enum { FRAMES = ${frames}, APART = FRAMES | 1 };  /* An odd stride spreads a frame over the banks. */

<%include file="/common/fft.h.mako"/>

struct Frames { real x[N * APART]; };

/* Calls work(x, t) for every t up to `count`, and for each frame x. Then the block waits. */
template <typename Work> DEVICE void for_each(real *frames, int n_frames, int count, Work work)
{
    for (int k = threadIdx.x; k < count * FRAMES; k += THREADS)
        if (k % FRAMES < n_frames)
            work(frames + k % FRAMES, k / FRAMES);
    __syncthreads();
}

DEVICE void take_frame(const Recipe &recipe, const real *__restrict__ samples, real *x)
{
    real sum = 0;
    for (int n = lane(); n < recipe.window; n += WARP)
        sum += samples[n];
    const real mean = recipe.n_filters ? warp_sum(sum) / recipe.window : 0;
    const real emphasis = recipe.n_filters ? PRE_EMPHASIS : 0;
    for (int n = lane(); n < recipe.window; n += WARP) {
        const real before = samples[n ? n - 1 : 0] - mean;
        x[n * APART] = (samples[n] - mean - emphasis * before) * recipe.taper[n];
    }
    for (int n = recipe.window + lane(); n < N; n += WARP)
        x[n * APART] = 0;
}

/* Once the filters' logarithms are in place. */
DEVICE real column_of(const Recipe &recipe, const real *x, int c)
{
    if (!recipe.n_coefficients)
        return recipe.n_filters ? x[IM(c)] : power_in(x, recipe.order, c);
    real sum = 0;
    for (int f = 0; f < recipe.n_filters; f++)
        sum += x[IM(f)] * recipe.dct[f * recipe.n_coefficients + c];
    return sum;
}

static __global__ __launch_bounds__(THREADS, 2)
void find_spectra(Recipe recipe, const real *samples, Frames *spaces, float_array out)
{
% if in_shared:
    SHARED(Frames, space);
% else:
    Frames &space = spaces[blockIdx.x];
% endif
    for (int64_t first = (int64_t)blockIdx.x * FRAMES; first < out.rows;
         first += gridDim.x * FRAMES) {
        const int count = smaller(FRAMES, out.rows - first);
        for (int i = warp(); i < count; i += WARPS)
            take_frame(recipe, samples + (first + i) * recipe.hop, space.x + i);
        __syncthreads();

% for span in spans:
        for_each(space.x, count, HALF / 4,
                 [&](real *x, int t) { butterfly_of_4(x, recipe.turns, ${span}, t); });
% endfor
        if (ENDS_IN_PAIRS)
            for_each(space.x, count, HALF / 2, [&](real *x, int t) { butterfly_of_2(x, t); });
        for_each(space.x, count, HALF / 2,
                 [&](real *x, int t) { find_powers(x, recipe.turns, recipe.order, t + 1); });

        /* The logarithms go over the imaginary parts, of which there are more than filters. */
        for_each(space.x, count, recipe.n_filters, [&](real *x, int f) {
            const real energy = energy_in(&recipe, x, f);
            x[IM(f)] = log(energy < ENERGY_FLOOR ? ENERGY_FLOOR : energy);
        });
        for (int k = threadIdx.x; k < count * out.columns; k += THREADS) {
            const int i = k / (int)out.columns, c = k % (int)out.columns;
            out.data[first * out.columns + k] = column_of(recipe, space.x + i, c);
        }
        __syncthreads();
    }
}

EXPORT const char *spectra(
    host_array context, ${real}_array samples, int64_t hop, ${real}_array taper, ${real}_array turns,
    index_array order, index_array starts, index_array bins, ${real}_array gains,
    ${real}_array dct, float_array out)
{
    Call call(context);
    const Recipe recipe = RECIPE;
% if in_shared:
    const int64_t blocks = smaller(parts_of(out.rows, FRAMES), 8 * FULL_GRID);
    call.launch<Frames>(find_spectra, blocks, THREADS, recipe, samples.data, nullptr, out);
% else:
    const int64_t blocks = smaller(smaller(out.rows, FULL_GRID), 1 + (1 << 26) / sizeof(Frames));
    Frames *spaces = call.take<Frames>(blocks);
    if (call.is_room())
        call.launch(find_spectra, blocks, THREADS, recipe, samples.data, spaces, out);
% endif
    return call.finish();
}
