/* ---- Greedy k-means++, as in `openmp/kmeans/seeds.h.mako` -------------------------------------
 * Each seed takes three kernels, and the host waits only at the end. */

typedef struct {
    GLOBAL const real *x, *weights;
    GLOBAL real *masses;
    int64_t n_rows, n_tiles;
    int n_features;
    GLOBAL int64_t *draws;     /* (GROUP): rows, or -1 if no mass is left */
    GLOBAL real *trials;       /* (draws, rows): the masses that each draw would leave */
    GLOBAL wide *totals;       /* (draws, tiles): their sums */
    GLOBAL wide *tile_masses;  /* (tiles) */
} Seeding;

/* A block owns a tile. */
KERNEL void begin_seeding(LOCAL Terms *shared, Seeding s, int is_first)
{
    const int64_t i = (int64_t)BLOCK(x) * TILE + thread();
    const bool is_row = thread() < TILE && i < s.n_rows;
    if (is_row && is_first)
        s.masses[i] = s.weights[i];
    const wide mass = block_sum(shared, widen(is_row ? s.masses[i] : 0));
    if (thread() == 0)
        s.tile_masses[BLOCK(x)] = mass;
}

/* The last tile, or row, from `first` to `stop` whose mass is positive and starts within `left`,
 * which it moves on to there. */
DEVICE int64_t pass_mass(Seeding s, bool of_tiles, int64_t first, int64_t stop, wide *left)
{
    int64_t found = -1;
    wide rest = *left;
    for (int64_t k = first; k < stop && !wide_less(rest, widen(0)); k++) {
        const wide mass = of_tiles ? s.tile_masses[k] : widen(s.masses[k]);
        if (wide_less(widen(0), mass))
            found = k, *left = rest;
        rest = wide_subtract(rest, mass);
    }
    return found;
}

/* A thread owns a draw. */
KERNEL void draw_rows(Seeding s, int n_draws, GLOBAL const wide *uniforms)
{
    if (thread() >= n_draws)
        return;
    wide left = widen(0);
    for (int64_t tile = 0; tile < s.n_tiles; tile++)
        left = wide_add(left, s.tile_masses[tile]);
    left = wide_multiply(left, uniforms[thread()]);
    const int64_t first = pass_mass(s, true, 0, s.n_tiles, &left) * TILE;
    s.draws[thread()] = first < 0 ? -1 : pass_mass(s, false, first, smaller(first + TILE, s.n_rows), &left);
}

typedef struct { Products products; Terms terms; } Trying;

/* A block owns a tile. Before the first seed, the masses are only the weights. */
KERNEL void try_draws(LOCAL Trying *shared, Seeding s, int n_draws, int is_first)
{
    const int64_t first = (int64_t)BLOCK(x) * TILE;
    const int D = features(s.n_features), c = warp() * HEIGHT;
    take_rows(&shared->products.tile, s.x, D, first + own_place(s.n_rows - first));
    int64_t which[HEIGHT];
    real distances[HEIGHT][ROWS];
    EACH_HEIGHT which[h] = larger(s.draws[lesser(c + h, n_draws - 1)], 0);
    multiply(&shared->products, s.x, D, c < n_draws, s.x, which, distances);
    EACH_HEIGHT {
        wide total = widen(0);
        EACH_ROW {
            const int64_t i = first + lane() * ROWS + r;
            if (c + h < n_draws && i < s.n_rows) {
                const real mass = distances[h][r] * s.weights[i];
                const real kept = !is_first && s.masses[i] < mass ? s.masses[i] : mass;
                s.trials[(c + h) * s.n_rows + i] = kept;
                total = wide_add(total, widen(kept));
            }
        }
        total = warp_sum(&shared->terms, total);
        if (c + h < n_draws && lane() == 0)
            s.totals[(c + h) * s.n_tiles + BLOCK(x)] = total;
    }
}

typedef struct { wide left[GROUP]; Terms terms; } Keeping;

/* Each block finds the draw that leaves the least, and takes its masses for THREADS rows. */
KERNEL void keep_best(LOCAL Keeping *shared, Seeding s, int n_draws, GLOBAL int64_t *seed)
{
    for (int first = 0; first < n_draws; first += WARPS) {
        const int c = first + warp();
        wide total = widen(0);
        for (int64_t tile = lane(); c < n_draws && tile < s.n_tiles; tile += WARP)
            total = wide_add(total, s.totals[c * s.n_tiles + tile]);
        total = warp_sum(&shared->terms, total);
        if (lane() == 0)
            shared->left[c] = total;
    }
    BARRIER();
    int best = 0;
    for (int c = 1; c < n_draws; c++)
        best = wide_less(shared->left[c], shared->left[best]) ? c : best;
    const int64_t i = grid_thread();
    if (i < s.n_rows)
        s.masses[i] = s.trials[best * s.n_rows + i];
    if (i < s.n_tiles)
        s.tile_masses[i] = s.totals[best * s.n_tiles + i];
    if (i == 0)
        *seed = s.draws[best];
}
