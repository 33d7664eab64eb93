/* Viterbi decoding of K states, where a visit to state k lasts d[k] rows or more.
 *
 * ready[t, k] is the best score of the rows up to t, if they end in a visit to k that has met its
 * minimum. entry[t, k] is the best score with which a visit to k can begin after row t:
 *
 *   fresh       = entry[t - d[k], k] + x[k, t - d[k] + 1] + ... + x[k, t]
 *   ready[t, k] = max(ready[t - 1, k] + stays[k] + x[k, t], fresh)        a tie stays
 *   entry[t, k] = max_j (ready[t, j] + switches[j, k])                    a tie takes the first j
 *   back[t, k]  = 2 j + (whether fresh won)
 *
 * Shapes: a launch takes n rows, as the last columns of x (K, R - 1 + n), with R the greatest d.
 * ready is (K), for the latest row, and entries (R, K) is a ring of the latest R. switches is
 * (K, K padded to whole blocks), with -inf on its diagonal. back (N, K) has all rows' backpointers.
 * Threads: one, since each row waits for the one before. A lane is a state. */

<%include file="arrays.h.mako"/>
<%include file="vector.h.mako"/>

enum { VECTORS = 2, BLOCK = VECTORS * LANES };

EXPORT int viterbi_start(int threads, double_array initial, double_array ready,
                         double_array entries)
{
    const int64_t K = ready.rows, R = entries.rows;
    for (int64_t k = 0; k < K; k++) {
        ready.data[k] = -__builtin_inf();
        for (int64_t t = 0; t < R; t++)  /* The last stands for t = -1. */
            entries.data[t * K + k] = t == R - 1 ? initial.data[k] : -__builtin_inf();
    }
    return DONE;
}

/* windows (K, n): the sum of the d[k] values up to each row. Cut into blocks of d, a window is the
 * tail of one block and the head of the next (van Herk, 1992). Unlike a running sum, that never
 * subtracts, so -inf or a huge value touches only the windows that hold it. */
EXPORT int viterbi_windows(int threads, double_array x, index_array durations, double_array windows)
{
    const int64_t K = windows.rows, n = windows.columns;
    for (int64_t k = 0; k < K; k++) {
        const int64_t d = durations.data[k];
        const double *values = x.data + (k + 1) * x.columns - (n + d - 1);
        double *sums = windows.data + k * n;
        for (int64_t start = 0; start < n; start += d) {
            double tail = 0, head = 0;
            for (int64_t i = start + d - 1; i >= start; i--) {
                tail += values[i];
                if (i < n)
                    sums[i] = tail;
            }
            for (int64_t i = start + 1; i < smaller(start + d, n); i++) {
                head += values[i + d - 1];
                sums[i] += head;
            }
        }
    }
    return DONE;
}

/* For the block of states from `first`: the best score of a switch into each, and where from. */
INLINE void best_switches(const double *ready, double_array switches, int64_t first,
                          vec best[VECTORS], ivec source[VECTORS])
{
    UNROLL for (int v = 0; v < VECTORS; v++)
        best[v] = splat(-__builtin_inf()), source[v] = (ivec){0};
    for (int64_t j = 0; j < switches.rows; j++) {
        const double *from_j = switches.data + j * switches.columns + first;
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const vec score = ready[j] + load(from_j + v * LANES);
            const ivec wins = score > best[v];
            best[v] = (vec)choose(wins, (ivec)score, (ivec)best[v]);
            source[v] = choose(wins, j - (ivec){0}, source[v]);
        }
    }
}

EXPORT int viterbi_advance(int threads, double_array x, double_array windows, int64_t first,
                           index_array durations, double_array stays, double_array switches,
                           double_array ready, double_array entries, int16_array back)
{
    const int64_t K = windows.rows, n = windows.columns, R = entries.rows;
    for (int64_t i = 0, now = first % R; i < n; i++, now = now + 1 < R ? now + 1 : 0) {
        int16_t *marks = back.data + (first + i) * K;
        for (int64_t k = 0; k < K; k++) {
            const int64_t d = durations.data[k], then = now - d + (now < d ? R : 0);
            const double fresh = entries.data[then * K + k] + windows.data[k * n + i];
            const double gain = x.data[(k + 1) * x.columns - n + i] + stays.data[k];
            const double stayed = ready.data[k] + gain;
            ready.data[k] = fresh > stayed ? fresh : stayed;
            marks[k] = fresh > stayed;
        }
        for (int64_t block = 0; block < K; block += BLOCK) {
            union { vec vectors[VECTORS]; double each[BLOCK]; } best;
            union { ivec vectors[VECTORS]; int64_t each[BLOCK]; } source;
            best_switches(ready.data, switches, block, best.vectors, source.vectors);
            for (int64_t k = block; k < smaller(block + BLOCK, K); k++) {
                entries.data[now * K + k] = best.each[k - block];
                marks[k] += 2 * source.each[k - block];
            }
        }
    }
    return DONE;
}

/* Follows the pointers back from the last row, where `state` must have a score above -inf. */
EXPORT int viterbi_trace(int threads, int16_array back, index_array durations, int64_t state,
                         index_array path)
{
    const int64_t K = back.columns;
    for (int64_t t = path.rows - 1; t >= 0;) {
        const bool is_fresh = back.data[t * K + state] & 1;
        for (int64_t left = is_fresh ? durations.data[state] : 1; left; left--)
            path.data[t--] = state;
        if (is_fresh && t >= 0)
            state = back.data[t * K + state] / 2;
    }
    return DONE;
}
