/* Feature warping and deltas, of x (N, D). `openmp/trajectories.c.mako` gives the maths.
 *
 * A thread owns one result. Adjacent threads read adjacent numbers, and the frames that a block
 * shares stay in the first-level cache. */

<%include file="kernel.h.mako"/>

/* In windows of W frames. */
KERNEL void warp_values(GLOBAL const float *restrict x, int64_t N, int64_t D,
                        GLOBAL const float *quantiles, int W, GLOBAL float *out)
{
    const int64_t k = grid_thread();
    if (k >= N * D)
        return;
    GLOBAL const float *window = x + larger(smaller(k / D - W / 2, N - W), 0) * D + k % D;
    int balance = 0;
    for (int i = 0; i < W; i++)
        balance += (window[i * D] < x[k]) - (window[i * D] > x[k]);
    out[k] = quantiles[W + balance];
}

/* taps (n_filters, n_taps); out (N, n_filters D) */
KERNEL void filter_values(GLOBAL const float *restrict x, int64_t N, int64_t D,
                          GLOBAL const float *taps, int n_filters, int n_taps, GLOBAL float *out)
{
    const int64_t k = grid_thread(), i = k / (n_filters * D), column = k % (n_filters * D);
    if (i >= N)
        return;
    float sum = 0;
    for (int t = 0; t < n_taps; t++) {
        const int64_t frame = larger(smaller(i + t - n_taps / 2, N - 1), 0);
        sum += taps[column / D * n_taps + t] * x[frame * D + column % D];
    }
    out[k] = sum;
}
