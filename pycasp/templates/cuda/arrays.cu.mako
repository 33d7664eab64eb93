/* What the host would do with NumPy, for arrays that are on the card. One library serves both
 * precisions. */

<%include file="launch.h.mako"/>

/* The threads of a full grid share out the numbers. */
template <typename T>
static __global__ void count_not_finite(const T *__restrict__ x, int64_t size, int64_t *count)
{
    unsigned long long found = 0;
    for (int64_t k = grid_thread(); k < size; k += gridDim.x * THREADS)
        found += !(x[k] - x[k] == 0);
    if (found)
        atomicAdd((unsigned long long *)count, found);
}

/* A thread owns a number. Without `rows`, it takes them all. */
template <typename T, typename U>
static __global__ void take_rows(const T *__restrict__ x, const int64_t *rows, int64_t N, int64_t D,
                                 U *out)
{
    if (const int64_t k = grid_thread(); k < N * D)
        out[k] = x[rows ? rows[k / D] * D + k % D : k];
}

/* A warp owns a row. */
template <typename T>
static __global__ void square_rows(const T *__restrict__ x, int64_t N, int64_t D, double *norms)
{
    if (const int64_t i = grid_thread() / WARP; i < N) {
        double sum = 0;
        for (int64_t d = lane(); d < D; d += WARP)
            sum += (double)x[i * D + d] * x[i * D + d];
        sum = warp_sum(sum);
        if (lane() == 0)
            norms[i] = sum;
    }
}

% for T in ("float", "double"):
EXPORT const char *count_not_finite_${T}(host_array context, ${T}_array x, index_array count)
{
    Call call(context);
    const int64_t size = x.rows * x.columns;
    const int64_t blocks = smaller(parts_of(size, THREADS), 2 * FULL_GRID);
    call.launch(count_not_finite<${T}>, blocks, THREADS, x.data, size, count.data);
    return call.finish();
}

EXPORT const char *norms_${T}(host_array context, ${T}_array x, double_array norms)
{
    Call call(context);
    call.launch(square_rows<${T}>, parts_of(x.rows, WARPS), THREADS, x.data, x.rows, x.columns,
                norms.data);
    return call.finish();
}

% for U in ("float", "double"):
EXPORT const char *take_${T}_as_${U}(
    host_array context, ${T}_array x, index_array rows, ${U}_array out)
{
    Call call(context);
    call.launch(take_rows<${T}, ${U}>, parts_of(out.rows * out.columns, THREADS), THREADS, x.data,
                rows.rows ? rows.data : nullptr, out.rows, out.columns, out.data);
    return call.finish();
}

% endfor
% endfor
