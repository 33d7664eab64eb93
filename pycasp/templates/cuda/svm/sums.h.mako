<%namespace file="/openmp/svm/arguments.mako" import="points"/>\
/* ---- Weighted sums of kernel values -----------------------------------------------------------
 * A block owns a tile of the members and a share of the pivots. It works out a group of kernel
 * values at a time, and then its threads own a member and some of the sums. */

struct Weights { const int64_t *starts, *columns; const double *values; int64_t rows; };
struct Summing { Products products; Pack<ROWS> values[GROUP][WARP]; };

/* The first weight of sum s whose pivot is `first` or later. */
DEVICE int64_t first_weight(const Weights &w, int64_t s, int64_t first)
{
    int64_t k = w.starts[s];
    if (k + first < w.starts[s + 1] && w.columns[k + first] == first)  /* It has every pivot. */
        return k + first;
    for (int64_t end = w.starts[s + 1]; k < end;) {
        const int64_t middle = (k + end) / 2;
        if (w.columns[middle] < first)
            k = middle + 1;
        else
            end = middle;
    }
    return k;
}

/* shares (grid y, sums, members) */
static __global__ __launch_bounds__(THREADS, 2)
void sum_values(Kernel kernel, Points x, index_array pivots, Weights w, Points z,
                index_array members, double *shares)
{
    SHARED(Summing, shared);
    const int64_t start = (int64_t)blockIdx.x * TILE, count = members.rows - start;
    take_rows(shared.products.tile, z.dense, features(z.n_features), count,
              [&](int64_t i) { return members.data[start + i]; });
    const int i = threadIdx.x % TILE;
    double *own = shares + blockIdx.y * w.rows * members.rows + start + i;
    for (int64_t s = threadIdx.x / TILE; i < count && s < w.rows; s += THREADS / TILE)
        own[s * members.rows] = 0;

    for (int64_t first = blockIdx.y * GROUP; first < pivots.rows; first += gridDim.y * GROUP) {
        real values[HEIGHT][ROWS] = {};
        kernel_values(shared.products, kernel, x, z, first + warp() * HEIGHT, pivots.rows,
                      [&](int64_t p) { return pivots.data[p]; }, values);
        __syncthreads();
        EACH_HEIGHT {
            Pack<ROWS> line;
            EACH_ROW line.at[r] = values[h][r];
            shared.values[warp() * HEIGHT + h][lane()] = line;
        }
        __syncthreads();
        for (int64_t s = threadIdx.x / TILE; i < count && s < w.rows; s += THREADS / TILE) {
            double sum = 0;
            for (int64_t k = first_weight(w, s, first);
                 k < w.starts[s + 1] && w.columns[k] < first + GROUP; k++)
                sum += w.values[k] * shared.values[w.columns[k] - first][i / ROWS].at[i % ROWS];
            if (sum != 0)
                own[s * members.rows] += sum;
        }
    }
}

/* A thread owns a result. */
static __global__ void add_shares(const double *shares, int n_shares, const double *offsets,
                                  double_array out)
{
    const int64_t k = grid_thread(), size = out.rows * out.columns, s = k / out.rows;
    if (k >= size)
        return;
    double sum = offsets[s];
    for (int share = 0; share < n_shares; share++)
        sum += shares[share * size + k];
    out.data[k % out.rows * out.columns + s] = sum;
}

EXPORT const char *svm_sum(
    host_array context, double gamma, double coef0, int64_t degree,
    ${points("x")}, index_array pivots,
    index_array starts, index_array columns, double_array weights, double_array offsets,
    ${points("z")}, index_array members, double_array out)
{
    Call call(context);
    const int64_t n_tiles = parts_of(members.rows, TILE), size = larger(out.rows * out.columns, 1);
    const int64_t wanted = smaller(parts_of(FULL_GRID, larger(n_tiles, 1)), (1 << 23) / size);
    const int n_shares = larger(smaller(wanted, parts_of(pivots.rows, GROUP)), 1);
    double *shares = call.take<double>(n_shares * size);
    if (!call.is_room())
        return call.finish();
    const Kernel kernel = {(real)gamma, (real)coef0, (int)degree};
    const Weights w = {starts.data, columns.data, weights.data, offsets.rows};
    call.launch<Summing>(sum_values, dim3(n_tiles, n_shares), THREADS, kernel, POINTS(x), pivots, w,
                         POINTS(z), members, shares);
    call.launch(add_shares, parts_of(out.rows * out.columns, THREADS), THREADS, shares, n_shares,
                offsets.data, out);
    return call.finish();
}
% if kernel == "linear":

/* ---- Linear sums. A warp owns a result, and a lane a column. -------------------------------- */

static __global__ void sum_planes(double_array planes, const double *offsets, Points z,
                                  index_array members, double *out)
{
    const int64_t k = grid_thread() / WARP, s = k % planes.rows;
    if (k >= members.rows * planes.rows)
        return;
    const int64_t i = members.data[k / planes.rows];
    const double *plane = planes.data + s * planes.columns;
    double sum = 0;
% if csr:
    for (int64_t at = z.starts[i] + lane(); at < z.starts[i + 1]; at += WARP)
        sum += plane[z.columns[at]] * z.values[at];
% else:
    for (int d = lane(); d < features(z.n_features); d += WARP)
        sum += plane[d] * z.dense[i * features(z.n_features) + d];
% endif
    sum = warp_sum(sum);
    if (lane() == 0)
        out[k] = offsets[s] + sum;
}

EXPORT const char *svm_planes(
    host_array context, double_array planes, double_array offsets,
    ${points("z")}, index_array members, double_array out)
{
    Call call(context);
    call.launch(sum_planes, parts_of(members.rows * planes.rows, WARPS), THREADS, planes,
                offsets.data, POINTS(z), members, out.data);
    return call.finish();
}
% endif
