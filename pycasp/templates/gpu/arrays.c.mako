/* What the host would do with NumPy, for arrays that are on the card. One library serves both
 * precisions. */

<%include file="kernel.h.mako"/>
<% types = ("float", "double") if gpu.has_float64 else ("float",) %>
% for T in types:
/* The threads share out the numbers. `count` is of those that find any that are not finite. */
KERNEL void check_${T}(GLOBAL const ${T} *restrict x, int64_t size, GLOBAL int64_t *count)
{
    bool found = false;
    for (int64_t k = grid_thread(); k < size; k += BLOCKS(x) * THREADS)
        found |= !(x[k] - x[k] == 0);
    if (found)
        count_one(count);
}

/* A warp owns a row. */
KERNEL void square_${T}(LOCAL Terms *shared, GLOBAL const ${T} *restrict x, int64_t N, int64_t D,
                        GLOBAL wide *norms)
{
    const int64_t i = grid_thread() / WARP;
    wide sum = widen(0);
    for (int64_t d = lane(); i < N && d < D; d += WARP) {
        const wide value = ${"widen" if T == "float" else ""}(x[i * D + d]);
        sum = wide_add(sum, wide_multiply(value, value));
    }
    sum = warp_sum(shared, sum);
    if (i < N && lane() == 0)
        norms[i] = sum;
}

% for U in types:
/* A thread owns a number. Without `rows`, it takes them all. */
KERNEL void take_${T}_as_${U}(GLOBAL const ${T} *restrict x, GLOBAL const int64_t *rows, int64_t N,
                              int64_t D, GLOBAL ${U} *out)
{
    const int64_t k = grid_thread();
    if (k < N * D)
        out[k] = x[rows ? rows[k / D] * D + k % D : k];
}

% endfor
% endfor
