/* ---- Weighted sums of kernel values -----------------------------------------------------------
 * A block owns a tile of the members and a share of the pivots. It works out a group of kernel
 * values at a time, and then its threads own a member and some of the sums. */

typedef struct { GLOBAL const int64_t *rows; int64_t count; } Rows;
typedef struct { GLOBAL const int64_t *starts, *columns; GLOBAL const double *values; int64_t n_sums; } Weights;
typedef struct { Products products; RowPack values[GROUP][WARP]; } Summing;

/* The first weight of sum s whose pivot is `first` or later. */
DEVICE int64_t first_weight(Weights w, int64_t s, int64_t first)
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
KERNEL void sum_values(LOCAL Summing *shared, Kernel K, Points x, Rows pivots, Weights w, Points z,
                       Rows members, GLOBAL double *shares)
{
    const int64_t start = (int64_t)BLOCK(x) * TILE, count = members.count - start;
    take_rows(&shared->products.tile, z.dense, features(z.n_features),
              members.rows[start + own_place(count)]);
    const int i = THREAD % TILE;
    GLOBAL double *own = shares + BLOCK(y) * w.n_sums * members.count + start + i;
    for (int64_t s = THREAD / TILE; i < count && s < w.n_sums; s += THREADS / TILE)
        own[s * members.count] = 0;

    for (int64_t first = BLOCK(y) * GROUP; first < pivots.count; first += BLOCKS(y) * GROUP) {
        const int64_t p = first + warp() * HEIGHT;
        int64_t which[HEIGHT];
        real values[HEIGHT][ROWS];
        EACH_HEIGHT which[h] = pivots.rows[smaller(p + h, pivots.count - 1)];
        kernel_values(&shared->products, K, x, z, p < pivots.count, which, values);
        BARRIER();
        EACH_HEIGHT {
            RowPack line;
            EACH_ROW line.at[r] = values[h][r];
            shared->values[warp() * HEIGHT + h][lane()] = line;
        }
        BARRIER();
        for (int64_t s = THREAD / TILE; i < count && s < w.n_sums; s += THREADS / TILE) {
            double sum = 0;
            for (int64_t k = first_weight(w, s, first);
                 k < w.starts[s + 1] && w.columns[k] < first + GROUP; k++)
                sum += w.values[k] * shared->values[w.columns[k] - first][i / ROWS].at[i % ROWS];
            if (sum != 0)
                own[s * members.count] += sum;
        }
    }
}

/* out (n_members, n_sums). A thread owns a result. */
KERNEL void add_shares(GLOBAL const double *shares, int n_shares, GLOBAL const double *offsets,
                       int64_t n_members, int64_t n_sums, GLOBAL double *out)
{
    const int64_t k = grid_thread(), size = n_members * n_sums, s = k / n_members;
    if (k >= size)
        return;
    double sum = offsets[s];
    for (int share = 0; share < n_shares; share++)
        sum += shares[share * size + k];
    out[k % n_members * n_sums + s] = sum;
}
% if kernel == "linear":

/* ---- Linear sums. A warp owns a result, and a lane a column. -------------------------------- */

KERNEL void sum_planes(LOCAL Terms *shared, GLOBAL const double *planes, int64_t n_planes, int64_t width,
                       GLOBAL const double *offsets, Points z, Rows members, GLOBAL double *out)
{
    const int64_t k = grid_thread() / WARP, s = k % n_planes;
    const int64_t i = members.rows[smaller(k / n_planes, members.count - 1)];
    GLOBAL const double *plane = planes + s * width;
    double sum = 0;
% if csr:
    for (int64_t at = z.starts[i] + lane(); at < z.starts[i + 1]; at += WARP)
        sum += plane[z.columns[at]] * z.values[at];
% else:
    for (int d = lane(); d < features(z.n_features); d += WARP)
        sum += plane[d] * z.dense[i * features(z.n_features) + d];
% endif
    sum = warp_sum(shared, sum);
    if (lane() == 0 && k < members.count * n_planes)
        out[k] = offsets[s] + sum;
}
% endif
