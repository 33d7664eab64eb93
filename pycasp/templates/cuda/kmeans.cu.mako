/* k-means, in ${real}, for D = ${n_features or "any number of"} features.
 *
 * `openmp/kmeans.c.mako` gives the maths and the shapes. Distances are worked out directly, so
 * there is no use for an origin. */

<%include file="launch.h.mako"/>
<%include file="tiles.h.mako"/>
<%include file="passes.h.mako"/>
<%include file="products.h.mako"/>

struct Labelling { Products products; Best best[WARPS][TILE]; WarpSums sums; };

/* A block owns a tile. labels start at the part's first row. weights and tile_totals may be null. */
static __global__ __launch_bounds__(THREADS, 2)
void label_rows(Walk walk, Part part, const real *centres, const real *weights, int64_t *labels,
                double *tile_totals)
{
    SHARED(Labelling, shared);
    const int64_t first = (int64_t)blockIdx.x * TILE;
    const int D = features(walk.n_features), M = part.n_components;
    const int count = take_tile(shared.products.tile, walk, part, first);

    Best best[ROWS];
    EACH_ROW best[r] = {GREATEST, -1};
    for (int group = 0; group < M; group += GROUP) {
        const int m = group + warp() * HEIGHT;
        real distance[HEIGHT][ROWS];
        multiply(shared.products, walk.x, D, m, M, [&](int64_t k) { return centres + k * D; },
                 distance);
        EACH_HEIGHT EACH_ROW if (m + h < M && distance[h][r] < best[r].cost)
            best[r] = {distance[h][r], m + h};
    }
    EACH_ROW shared.best[warp()][lane() * ROWS + r] = best[r];
    __syncthreads();

    double inertia = 0;
    if (const int i = threadIdx.x; i < count) {
        const Best row = best_of_warps(shared.best, i);
        labels[first + i] = row.label;
        inertia = row.label < 0 ? infinity() : row.cost;
        inertia *= weights ? weights[part.start + first + i] : 1;
    }
    if (tile_totals) {
        inertia = block_sum(shared.sums, inertia);
        if (threadIdx.x == 0)
            tile_totals[blockIdx.x] = inertia;
    }
}

/* A warp owns a centre and a slice, whose labels it scans. A lane owns a cell. */
static __global__ void sum_clusters(Walk walk, Part part, const real *centres, const real *weights,
                                    const int64_t *__restrict__ labels, double *slots)
{
    const int64_t D = features(walk.n_features), M = part.n_components, m = grid_thread() / WARP;
    const int64_t start = blockIdx.y * part.slice_rows;
    const int64_t stop = smaller(start + part.slice_rows, part.n_rows);
    for (int d = lane(); m < M && d - lane() <= D; d += WARP) {
        double sum = 0;
        for (int64_t first = start; first < stop; first += WARP) {
            const bool is_own = first + lane() < stop && labels[first + lane()] == m;
            for (unsigned left = __ballot_sync(~0u, is_own); left && d <= D; left &= left - 1) {
                const int64_t position = part.start + first + __ffs(left) - 1;
                const real *row = walk.x + row_at(walk, position) * D;
                const real z = d < D ? row[d] - centres[m * D + d] : 1;
                sum += weights ? z * weights[position] : z;
            }
        }
        if (d <= D)
            slots[(blockIdx.y * M + m) * (D + 1) + d] = sum;
    }
}

/* ---- Launchers ----------------------------------------------------------------------------- */

static Cut cut_of(int64_t M) { return {MAX_ROWS, parts_of(FULL_GRID * WARPS, M)}; }

EXPORT const char *kmeans_predict(
    host_array context, ${real}_array x, index_array intervals, int64_t offset, index_array jobs,
    ${real}_array centres, ${real}_array origin, index_array labels)
{
    Call call(context);
    const Walk walk = plan_walk(call, x, intervals);
    if (!call.is_room())
        return call.finish();
    begin_walk(call, walk);
    for_each_batch(walk, offset, jobs, 0, cut_of, [&](const Batch &batch) {
        call.launch<Labelling>(label_rows, batch.most_tiles, THREADS, walk, batch.parts[0],
                               centres.data, nullptr, labels.data + batch.parts[0].start, nullptr);
    });
    return call.finish();
}

EXPORT const char *kmeans_accumulate(
    host_array context, ${real}_array x, index_array intervals, int64_t offset, index_array jobs,
    ${real}_array centres, ${real}_array origin, ${real}_array weights, double_array sums,
    double_array total)
{
    Call call(context);
    const Walk walk = plan_walk(call, x, intervals);
    const int64_t M = centres.rows, n_rows = smaller(walk.n_rows, MAX_ROWS);
    const int64_t n_tiles = parts_of(n_rows, TILE);
    int64_t *labels = call.take<int64_t>(n_rows);
    double *tile_totals = call.take<double>(n_tiles);
    double *slots = call.take<double>(smaller(cut_of(M).slices, n_tiles) * M * sums.columns);
    if (!call.is_room())
        return call.finish();
    begin_walk(call, walk);
    const real *weight = weights.rows ? weights.data : nullptr;
    for_each_batch(walk, offset, jobs, sums.columns, cut_of, [&](const Batch &batch) {
        const Part &part = batch.parts[0];
        call.launch<Labelling>(label_rows, batch.most_tiles, THREADS, walk, part, centres.data,
                               weight, labels, tile_totals);
        call.launch(sum_clusters, dim3(parts_of(M, WARPS), n_slices(part)), THREADS, walk, part,
                    centres.data, weight, labels, slots);
        fold_batch(call, batch, sums.columns, slots, tile_totals, sums.data, total.data);
    });
    return call.finish();
}

<%include file="kmeans/seeds.h.mako"/>
