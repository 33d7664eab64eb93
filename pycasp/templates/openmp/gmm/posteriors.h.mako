/* ---- From a tile's costs to its results -------------------------------------------------------
 * A lane is a row, so nothing here sums across lanes. */

/* The log-sum-exp. Afterwards, table[m] * normaliser is the weighted posterior of component m. */
static void find_posteriors(const Mixture *g, Work *w)
{
    for (int first = 0; first < TILE_VECTORS; first += EXP_VECTORS) {
        const vec *least = w->least + first;
        vec total[EXP_VECTORS] = {0}, x[EXP_VECTORS];
        TileRow *const end = w->table + g->n_components;
        for (TileRow *row = w->table; row < end; row++) {
            EACH x[v] = least[v] - (*row)[first + v];
            vexp(x);
            EACH total[v] += (*row)[first + v] = x[v];
        }
        EACH w->normaliser[first + v] = w->weight[first + v] / total[v];
        EACH w->score[first + v] = vlog(total[v]) - least[v];
    }
}

/* The sum of the tile's weighted scores. */
static double total_score(const Work *w)
{
    vec sum = splat(0);
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sum += w->score[v] * w->weight[v];
    return sum_of_lanes(sum);
}

static void write_posteriors(const Mixture *g, const Work *w, real *posteriors)
{
    const real *table = (const real *)w->table, *normaliser = (const real *)w->normaliser;
    const int64_t M = g->n_components, at_once = 4 * CACHE_LINE / sizeof(real);
    for (int64_t first = 0; first < M; first += at_once)
        for (int64_t i = 0; i < w->n_rows; i++)
            for (int64_t m = first; m < smaller(first + at_once, M); m++)
                posteriors[i * M + m] = table[m * TILE + i] * normaliser[i];
}

static void write_densities(const Mixture *g, const Work *w, real *densities)
{
    const real *table = (const real *)w->table;
    for (int64_t i = 0, M = g->n_components; i < w->n_rows; i++)
        for (int64_t m = 0; m < M; m++)
            densities[i * M + m] = -table[m * TILE + i];
}

/* Leaves the tile as `find_posteriors` would, with these (rows, M). */
static void take_posteriors(const Mixture *g, Work *w, const real *posteriors)
{
    real *table = (real *)w->table;
    centre_columns(g, w, g->centre);
    memcpy(w->normaliser, w->weight, sizeof(TileRow));
    for (int64_t i = 0, M = g->n_components; i < TILE; i++)
        for (int64_t m = 0; m < M; m++)
            table[m * TILE + i] = i < w->n_rows ? posteriors[i * M + m] : 0;
}

/* labels[i] = the first component whose cost is the least, or -1 if every cost overflowed. */
static void write_labels(const Mixture *g, const Work *w, int64_t *labels)
{
    ivec label[TILE_VECTORS] = {0};
    for (lane_int m = g->n_components - 1; m >= 0; m--)
        for (int v = 0; v < TILE_VECTORS; v++)
            label[v] = choose(w->table[m][v] == w->least[v], (ivec){0} + m, label[v]);
    for (int v = 0; v < TILE_VECTORS; v++)
        label[v] |= w->least[v] == splat(__builtin_inf());
    for (int i = 0; i < w->n_rows; i++)
        labels[i] = label[i / LANES][i % LANES];
}
