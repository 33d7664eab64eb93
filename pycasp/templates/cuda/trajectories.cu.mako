/* Feature warping and deltas. `openmp/trajectories.c.mako` gives the maths.
 *
 * A thread owns one result. Adjacent threads read adjacent numbers, and the frames that a block
 * shares stay in the first-level cache. */

<%include file="launch.h.mako"/>

static __global__ void warp_values(float_array x, float_array quantiles, float *out)
{
    const int64_t k = grid_thread(), N = x.rows, D = x.columns;
    if (k >= N * D)
        return;
    const int W = quantiles.rows / 2;
    const float *window = x.data + larger(smaller(k / D - W / 2, N - W), 0) * D + k % D;
    const float value = x.data[k];
    int balance = 0;
    for (int i = 0; i < W; i++)
        balance += (window[i * D] < value) - (window[i * D] > value);
    out[k] = quantiles.data[W + balance];
}

static __global__ void filter_values(float_array x, float_array taps, float_array out)
{
    const int64_t k = grid_thread(), i = k / out.columns, column = k % out.columns, D = x.columns;
    if (i >= out.rows)
        return;
    const float *own = taps.data + column / D * taps.columns;
    float sum = 0;
    for (int t = 0; t < taps.columns; t++) {
        const int64_t frame = larger(smaller(i + t - taps.columns / 2, x.rows - 1), 0);
        sum += own[t] * x.data[frame * D + column % D];
    }
    out.data[k] = sum;
}

EXPORT const char *warp_features(host_array context, float_array x, float_array quantiles,
                                 float_array out)
{
    Call call(context);
    call.launch(warp_values, parts_of(out.rows * out.columns, THREADS), THREADS, x, quantiles,
                out.data);
    return call.finish();
}

EXPORT const char *add_deltas(host_array context, float_array x, float_array taps, float_array out)
{
    Call call(context);
    call.launch(filter_values, parts_of(out.rows * out.columns, THREADS), THREADS, x, taps, out);
    return call.finish();
}
