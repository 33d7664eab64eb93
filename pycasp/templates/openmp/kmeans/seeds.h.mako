/* ---- Greedy k-means++ (Arthur and Vassilvitskii, 2007) ----------------------------------------
 * A row's mass is its weight times its squared distance to the nearest seed. For each seed, a few
 * rows are drawn in proportion to their mass, and the one that leaves the least mass is kept. */

typedef struct {
    TileRow *columns;  /* (tiles, D) */
    TileRow *weights;  /* (tiles) */
    TileRow *masses;   /* (tiles) */
    TileRow *trials;   /* (tiles, draws): the masses that each draw would leave */
    double *totals;    /* (tiles, draws): their sums */
    double *running;   /* (tiles): the mass of a tile and of all before it */
    int64_t n_tiles, n_draws;
} Seeding;

/* The row in which the share `uniform` of the mass is passed. There must be some mass. */
static int64_t draw(const Seeding *s, double uniform)
{
    const double all = s->running[s->n_tiles - 1];
    int64_t tile = 0, found = 0;
    for (int64_t end = s->n_tiles - 1; tile < end;) {
        const int64_t middle = (tile + end) / 2;
        if (s->running[middle] > uniform * all || s->running[middle] == all)
            end = middle;
        else
            tile = middle + 1;
    }
    const real *masses = (const real *)s->masses[tile];
    double left = uniform * all - (tile ? s->running[tile - 1] : 0);
    for (int i = 0; i < TILE && left >= 0; left -= masses[i++])
        found = masses[i] > 0 ? i : found;
    return tile * TILE + found;
}

INLINE double tile_mass(const TileRow masses)
{
    vec sum = splat(0);
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sum += masses[v];
    return sum_of_lanes(sum);
}

/* Fills in one tile's trials and totals. Before the first seed, the masses are only the weights. */
static void try_draws(const Seeding *s, int D, int64_t tile, const real **points, bool is_first)
{
    TileRow *trials = s->trials + tile * s->n_draws;
    for (int64_t c = 0; c < s->n_draws; c += DIRECT_CENTRES)
        for (int first = 0; first < TILE_VECTORS; first += BLOCK_VECTORS) {
            vec distances[DIRECT_CENTRES][BLOCK_VECTORS];
            direct_block(FEATURES(D), s->columns + tile * D, first, points + c, distances);
            UNROLL for (int k = 0; k < DIRECT_CENTRES; k++)
                UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
                    const vec mass = distances[k][v] * s->weights[tile][first + v];
                    const vec before = s->masses[tile][first + v];
                    trials[c + k][first + v] = is_first ? mass : vmin(mass, before);
                }
        }
    for (int64_t c = 0; c < s->n_draws; c++)
        s->totals[tile * s->n_draws + c] = tile_mass(trials[c]);
}

/* Takes the best draw's masses, and returns its number. */
static int64_t keep_best(const Seeding *s, int64_t n_tried)
{
    int64_t best = 0;
    double least = __builtin_inf(), sum = 0;
    for (int64_t c = 0; c < n_tried; c++, sum = 0) {
        for (int64_t tile = 0; tile < s->n_tiles; tile++)
            sum += s->totals[tile * s->n_draws + c];
        if (sum < least)
            least = sum, best = c;
    }
    for (int64_t tile = 0; tile < s->n_tiles; tile++)
        s->running[tile] = sum += s->totals[tile * s->n_draws + best];
    return best;
}

/* Chooses the seeds [first, stop) from x, and writes their rows to chosen (M), or -1 once no mass
 * is left. uniforms (M, draws) are in [0, 1). masses (N) carries on from launch to launch. */
EXPORT int kmeans_seed(
    int threads, ${real}_array x, ${real}_array weights, double_array uniforms, int64_t first,
    int64_t stop, ${real}_array masses, index_array chosen)
{
    const int64_t N = x.rows, D = FEATURES(x.columns), n_tiles = round_up(N, TILE) / TILE;
    const int64_t n_draws = round_up(uniforms.columns, DIRECT_CENTRES);
    TileRow *memory = allocate((n_tiles * (D + 2 + n_draws) + D + 1) * sizeof(TileRow));
    double *totals = allocate(n_tiles * (n_draws + 1) * sizeof(double));
    const real **points = allocate(n_draws * sizeof(real *));
    const bool done = memory && totals && points;

    if (done) {
        TileRow *after = memory + n_tiles * D;
        const Seeding s = {memory, after, after + n_tiles, after + 2 * n_tiles,
                           totals, totals + n_tiles * n_draws, n_tiles, n_draws};
        const Interval all = {0, N};
        Slice slice = {&all, 0, 0, N, 0};
        for (int64_t tile = 0; tile < n_tiles; tile++) {
            next_weights(&slice, weights, s.weights[tile]);
            real *spare = (real *)(s.trials + n_tiles * n_draws);
            transpose_tile(next_tile(&slice, x.data, D, spare), D, s.columns + tile * D);
        }
        memcpy(s.masses, s.weights, n_tiles * sizeof(TileRow));
        if (first > 0)
            memcpy(s.masses, masses.data, N * sizeof(real));
        for (int64_t tile = 0; tile < n_tiles; tile++)
            s.running[tile] = (tile ? s.running[tile - 1] : 0) + tile_mass(s.masses[tile]);

        int64_t m = first;
        for (; m < stop && s.running[n_tiles - 1] > 0; m++) {
            const int64_t n_tried = m ? uniforms.columns : 1;
            const double *own = uniforms.data + m * uniforms.columns;
            for (int64_t c = 0; c < n_draws; c++)  /* Repeats fill up the last block. */
                points[c] = x.data + D * draw(&s, own[c % n_tried]);

            #pragma omp parallel for num_threads(N * D * n_draws < WORTH_THREADS ? 1 : threads)
            for (int64_t tile = 0; tile < n_tiles; tile++)
                try_draws(&s, D, tile, points, m == 0);

            const int64_t best = keep_best(&s, n_tried);
            for (int64_t tile = 0; tile < n_tiles; tile++)
                memcpy(s.masses[tile], s.trials[tile * n_draws + best], sizeof(TileRow));
            chosen.data[m] = (points[best] - x.data) / D;
        }
        while (m < stop)
            chosen.data[m++] = -1;
        memcpy(masses.data, s.masses, N * sizeof(real));
    }
    free(memory);
    free(totals);
    free(points);
    return done ? DONE : NO_MEMORY;
}
