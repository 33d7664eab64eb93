/* k-means of sparse rows, in double.
 *
 * The rows come twice: as CSR to be labelled, and as CSC to be averaged. In either, line k has the
 * values[j] at the places[j], for starts[k] <= j < starts[k + 1]. The centres are transposed, as
 * (D, width), so that a lane is a centre. Their width is a vector or more. */

<%include file="arrays.h.mako"/>
<%include file="vector.h.mako"/>

enum { WORTH_THREADS = 20000 };  /* Values. */

/* For first <= i < last: labels[i] is the first m with the least norms[m] - 2 x[i].centres[m], and
 * least[i] is that. The norms of the lanes that hold no centre are infinite. */
EXPORT int label_rows(
    int threads, int64_t first, int64_t last, index_array starts, index_array places,
    double_array values, double_array centres, double_array norms, index_array labels,
    double_array least)
{
    const bool worth = starts.data[last] - starts.data[first] > WORTH_THREADS;

    #pragma omp parallel for schedule(dynamic, 256) num_threads(worth ? threads : 1)
    for (int64_t i = first; i < last; i++) {
        vec best = splat(__builtin_inf());
        ivec label = {0};
        for (int64_t next = 0; next < centres.columns; next += LANES) {
            const int64_t m = smaller(next, centres.columns - LANES);  /* The last overlaps. */
            const double *lanes = centres.data + m;
            const int64_t end = starts.data[i + 1];
            vec even = splat(0), odd = splat(0);
            int64_t j = starts.data[i];
            for (; j + 1 < end; j += 2) {
                even += load(lanes + places.data[j] * centres.columns) * values.data[j];
                odd += load(lanes + places.data[j + 1] * centres.columns) * values.data[j + 1];
            }
            if (j < end)
                even += load(lanes + places.data[j] * centres.columns) * values.data[j];
            const vec part = load(norms.data + m) - 2 * (even + odd);
            label = if_less(part, best, lane_numbers() + m, label);
            best = vmin(part, best);
        }
        double lowest = best[0];
        int64_t nearest = label[0];
        UNROLL for (int lane = 1; lane < LANES; lane++) {
            const bool wins = (best[lane] < lowest) | ((best[lane] == lowest) & (label[lane] < nearest));
            nearest = wins ? label[lane] : nearest;
            lowest = wins ? best[lane] : lowest;
        }
        labels.data[i] = nearest;
        least.data[i] = lowest;
    }
    return DONE;
}

/* means[d, m] = the sum of shares[i] x[i, d] over the rows with label m. A thread owns a column d. */
EXPORT int average_columns(
    int threads, index_array starts, index_array places, double_array values, index_array labels,
    double_array shares, double_array means)
{
    #pragma omp parallel for schedule(dynamic, 64) num_threads(values.rows > WORTH_THREADS ? threads : 1)
    for (int64_t d = 0; d < means.rows; d++) {
        double *restrict own = means.data + d * means.columns;
        memset(own, 0, means.columns * sizeof(double));
        for (int64_t j = starts.data[d]; j < starts.data[d + 1]; j++)
            own[labels.data[places.data[j]]] += shares.data[places.data[j]] * values.data[j];
    }
    return DONE;
}
