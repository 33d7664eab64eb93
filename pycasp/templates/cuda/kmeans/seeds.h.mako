/* ---- Greedy k-means++, as in `openmp/kmeans/seeds.h.mako` -------------------------------------
 * Each seed takes three kernels, and the host waits only at the end. */

struct Seeding {
    const real *x, *weights;
    real *masses;
    int64_t n_rows, n_tiles;
    int n_features;
    int64_t *draws;       /* (GROUP): rows, or -1 if no mass is left */
    real *trials;         /* (draws, rows): the masses that each draw would leave */
    double *totals;       /* (draws, tiles): their sums */
    double *tile_masses;  /* (tiles) */
};

/* A block owns a tile. */
static __global__ void begin_seeding(Seeding s, bool is_first)
{
    SHARED(WarpSums, shared);
    const int64_t i = blockIdx.x * TILE + threadIdx.x;
    const bool is_row = threadIdx.x < TILE && i < s.n_rows;
    if (is_row && is_first)
        s.masses[i] = s.weights[i];
    const double mass = block_sum(shared, is_row ? s.masses[i] : 0);
    if (threadIdx.x == 0)
        s.tile_masses[blockIdx.x] = mass;
}

/* The last of these masses that is positive and starts within `left`, which it moves on to there. */
template <typename T> DEVICE int64_t pass_mass(const T *masses, int64_t count, double &left)
{
    int64_t found = -1;
    double rest = left;
    for (int64_t k = 0; k < count && rest >= 0; rest -= masses[k++])
        if (masses[k] > 0)
            found = k, left = rest;
    return found;
}

/* A thread owns a draw. */
static __global__ void draw_rows(Seeding s, const double *uniforms)
{
    double left = 0;
    for (int64_t tile = 0; tile < s.n_tiles; tile++)
        left += s.tile_masses[tile];
    left *= uniforms[threadIdx.x];
    const int64_t first = pass_mass(s.tile_masses, s.n_tiles, left) * TILE;
    s.draws[threadIdx.x] = first < 0 ? -1
        : first + pass_mass(s.masses + first, smaller(TILE, s.n_rows - first), left);
}

/* A block owns a tile. Before the first seed, the masses are only the weights. */
static __global__ __launch_bounds__(THREADS, 2)
void try_draws(Seeding s, int n_draws, bool is_first)
{
    SHARED(Products, shared);
    const int64_t first = blockIdx.x * TILE;
    const int D = features(s.n_features), c = warp() * HEIGHT;
    take_rows(shared.tile, s.x, D, s.n_rows - first, [&](int64_t i) { return first + i; });
    real distance[HEIGHT][ROWS];
    multiply(shared, s.x, D, c, n_draws, [&](int64_t k) { return s.x + larger(s.draws[k], 0) * D; },
             distance);
    EACH_HEIGHT if (c + h < n_draws) {
        double total = 0;
        EACH_ROW if (const int64_t i = first + lane() * ROWS + r; i < s.n_rows) {
            const real mass = distance[h][r] * s.weights[i];
            total += s.trials[(c + h) * s.n_rows + i] = is_first ? mass : lesser(mass, s.masses[i]);
        }
        total = warp_sum(total);
        if (lane() == 0)
            s.totals[(c + h) * s.n_tiles + blockIdx.x] = total;
    }
}

struct Left { double after[GROUP]; };

/* Each block finds the draw that leaves the least, and takes its masses for THREADS rows. */
static __global__ void keep_best(Seeding s, int n_draws, int64_t *seed)
{
    SHARED(Left, left);
    for (int c = warp(); c < n_draws; c += WARPS) {
        double total = 0;
        for (int64_t tile = lane(); tile < s.n_tiles; tile += WARP)
            total += s.totals[c * s.n_tiles + tile];
        total = warp_sum(total);
        if (lane() == 0)
            left.after[c] = total;
    }
    __syncthreads();
    int best = 0;
    for (int c = 1; c < n_draws; c++)
        best = left.after[c] < left.after[best] ? c : best;
    const int64_t i = grid_thread();
    if (i < s.n_rows)
        s.masses[i] = s.trials[best * s.n_rows + i];
    if (i < s.n_tiles)
        s.tile_masses[i] = s.totals[best * s.n_tiles + i];
    if (i == 0)
        *seed = s.draws[best];
}

EXPORT const char *kmeans_seed(
    host_array context, ${real}_array x, ${real}_array weights, double_array uniforms, int64_t first,
    int64_t stop, ${real}_array masses, index_array chosen)
{
    Call call(context);
    const int64_t N = x.rows, n_tiles = parts_of(N, TILE);
    const int64_t most_draws = smaller(uniforms.columns, GROUP);
    const Seeding s = {x.data, weights.data, masses.data, N, n_tiles, (int)x.columns,
                       call.take<int64_t>(GROUP), call.take<real>(most_draws * N),
                       call.take<double>(most_draws * n_tiles), call.take<double>(n_tiles)};
    if (!call.is_room())
        return call.finish();
    call.launch<WarpSums>(begin_seeding, n_tiles, THREADS, s, first == 0);
    for (int64_t m = first; m < stop; m++) {
        const int n_draws = m ? most_draws : 1;
        call.launch(draw_rows, 1, n_draws, s, uniforms.data + m * uniforms.columns);
        call.launch<Products>(try_draws, n_tiles, THREADS, s, n_draws, m == 0);
        call.launch<Left>(keep_best, parts_of(N, THREADS), THREADS, s, n_draws, chosen.data + m);
    }
    return call.finish();
}
