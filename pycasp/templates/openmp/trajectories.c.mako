/* What is done to each column of features, x (N, D), along time.
 *
 * Warping (Pelecanos and Sridharan, 2001) replaces a value by the normal quantile of its rank among
 * the W frames around it, or the nearest W at either end. quantiles is (2 W):
 *
 *   out[i, d] = quantiles[W + (how many are less) - (how many are greater)]
 *
 * Deltas are filters, taps (orders, 2 R + 1), with the first and the last frame repeated:
 *
 *   out[i, o D + d] = sum_k taps[o, k] x[i + k - R, d] */

<%include file="arrays.h.mako"/>
<%include file="vector.h.mako"/>

enum { STRETCH = 2048 };  /* Frames of one column that a thread takes at a time. */

INLINE int64_t window_start(int64_t i, int64_t W, int64_t N)
{
    return larger(smaller(i - W / 2, N - W), 0);
}

/* A lane is a frame of the window. The vector after the window must be safe to read. */
INLINE int balance(const float *window, int64_t W, float value)
{
    ivec count = {0};
    int64_t k = 0;
    for (; k + LANES <= W; k += LANES)
        count += (load(window + k) > value) - (load(window + k) < value);
    const ivec is_inside = lane_numbers() < (lane_int)(W - k);
    count += ((load(window + k) > value) - (load(window + k) < value)) & is_inside;
    int total = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        total += count[lane];
    return total;
}

EXPORT int warp_features(int threads, float_array x, float_array quantiles, float_array out)
{
    const int64_t N = x.rows, D = x.columns, W = quantiles.rows / 2;
    bool failed = false;

    #pragma omp parallel num_threads(N > STRETCH ? threads : 1) reduction(|| : failed)
    {
        float *column = calloc(STRETCH + W + LANES, sizeof(float));
        failed = !column;
        #pragma omp for schedule(dynamic) nowait
        for (int64_t start = 0; start < N; start += STRETCH)
            for (int64_t d = 0; d < D && !failed; d++) {
                const int64_t stop = smaller(start + STRETCH, N), first = window_start(start, W, N);
                for (int64_t i = first; i < window_start(stop - 1, W, N) + W; i++)
                    column[i - first] = x.data[i * D + d];
                for (int64_t i = start; i < stop; i++) {
                    const float *window = column + window_start(i, W, N) - first;
                    out.data[i * D + d] = quantiles.data[W + balance(window, W, column[i - first])];
                }
            }
        free(column);
    }
    return failed ? NO_MEMORY : DONE;
}

EXPORT int add_deltas(int threads, float_array x, float_array taps, float_array out)
{
    const int64_t N = x.rows, D = x.columns;

    #pragma omp parallel for schedule(static) num_threads(N > STRETCH ? threads : 1)
    for (int64_t i = 0; i < N; i++)
        for (int64_t order = 0; order < taps.rows; order++) {
            float *sums = memset(out.data + i * out.columns + order * D, 0, D * sizeof(float));
            for (int64_t k = 0; k < taps.columns; k++) {
                const float tap = taps.data[order * taps.columns + k];
                const float *row = x.data + larger(smaller(i + k - taps.columns / 2, N - 1), 0) * D;
                #pragma omp simd
                for (int64_t d = 0; d < (tap ? D : 0); d++)
                    sums[d] += tap * row[d];
            }
        }
    return DONE;
}
