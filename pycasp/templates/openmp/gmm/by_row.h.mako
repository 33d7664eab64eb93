/* In V1 and V2 a lane is a row, so they read the tiles' centred columns as they are. */

INLINE int64_t tile_bytes(int64_t D) { (void)D; return 0; }
INLINE void prepare_tile(const Mixture *g, Work *w) { (void)g, (void)w; }

% if variant == "V1":
INLINE int64_t scratch_bytes(const Pass *pass) { (void)pass; return 0; }

enum { CHAINS = 4 };  /* Separate sums hide the latency of an addition. */

/* V1: a task for each component and cell. */
static void sum_chunk(const Chunk *chunk)
{
    const int64_t cells = n_cells(FEATURES(chunk->g->n_features));

    #pragma omp for schedule(static)
    for (int64_t task = 0; task < chunk->g->n_components * cells; task++) {
        const int64_t m = task / cells;
        const Cell cell = chunk->cells[task % cells];
        if (is_far(chunk->g, m))
            continue;
        vec sum[CHAINS] = {0};
        for (const Work *w = chunk->tiles; w < chunk->tiles + chunk->n_tiles; w++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                sum[v % CHAINS] += w->table[m][v] * w->centred[cell.j][v] * w->centred[cell.k][v];
        UNROLL for (int v = 1; v < CHAINS; v++)
            sum[0] += sum[v];
        chunk->sums[task] += sum_of_lanes(sum[0]);
    }
}
% else:
/* For each thread, a vector of sums for each component. */
INLINE int64_t scratch_bytes(const Pass *pass)
{
    return pass->slices.threads * pass->most_components * sizeof(vec);
}

/* V2: a task for each cell, which forms that cell once for all the components. */
static void sum_chunk(const Chunk *chunk)
{
    const int64_t M = chunk->g->n_components, cells = n_cells(FEATURES(chunk->g->n_features));
    vec *sums = (vec *)chunk->scratch + omp_get_thread_num() * M;

    #pragma omp for schedule(static)
    for (int64_t c = 0; c < cells; c++) {
        const Cell cell = chunk->cells[c];
        memset(sums, 0, M * sizeof(vec));
        for (const Work *w = chunk->tiles; w < chunk->tiles + chunk->n_tiles; w++) {
            const TileRow *table = w->table;
            TileRow product;
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                product[v] = w->centred[cell.j][v] * w->centred[cell.k][v];
            for (int64_t m = 0; m < M; m++) {
                vec sum[2] = {sums[m]};
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    sum[v % 2] += table[m][v] * product[v];
                sums[m] = sum[0] + sum[1];
            }
        }
        for (int64_t m = 0; m < M; m++)
            if (!is_far(chunk->g, m))
                chunk->sums[m * cells + c] += sum_of_lanes(sums[m]);
    }
}
% endif
