/* ---- The fused sums ---------------------------------------------------------------------------
 * A thread takes a tile through costs, posteriors and sums while it is in the cache, and the
 * N x M table never exists. Near components share their cells, so their sums are one matrix
 * product, taken a panel of cells at a time. A lane is now a cell. */

enum { SUM_COMPONENTS = ${sums.height}, SUM_VECTORS = ${sums.vectors} };
enum { PANEL_VECTORS = ${panel_vectors}, PANEL = PANEL_VECTORS * LANES };

/* Where fewer than this many posteriors in 100 matter, picking them out beats the whole product. */
enum { SPARSE_PERCENT = ${sparse_percent} };

#define LONGEST_SLICE INT64_MAX

/* What follows a thread's Work. After the chosen rows of each component come D doubles. */
typedef struct {
    vec cells[TILE][PANEL_VECTORS];
    Chosen chosen[];
} Panel;

/* A slot is (M, sum_width) reals and then, if any component is far, (M, cells) doubles. The last
 * cell, the count, is in no panel, where it might need a vector to itself for every row. It is
 * summed by lane, in a vector after the panels. */
INLINE int64_t panels_width(int D) { return round_up(n_cells(D) - 1, PANEL); }
INLINE int64_t sum_width(int D) { return panels_width(D) + LANES; }

INLINE double *far_sums(const Mixture *g, real *slot, int64_t m)
{
    const int D = FEATURES(g->n_features);
    return (double *)(slot + g->n_components * sum_width(D)) + m * n_cells(D);
}

/* Forms a panel with a row in each lane, where any cell is one product, and then transposes it.
 * Scaling the cells by the normaliser spares scaling the table. */
static void fill_panel(Work *w, const Cell *cells)
{
    Panel *panel = w->more;
    const TileRow *centred = w->centred;
    for (int column = 0; column < PANEL_VECTORS; column++, cells += LANES)
        for (int v = 0; v < TILE_VECTORS; v++) {
            vec square[LANES];
            UNROLL for (int c = 0; c < LANES; c++)
                square[c] = w->normaliser[v] * centred[cells[c].j][v] * centred[cells[c].k][v];
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++)
                panel->cells[v * LANES + i][column] = square[i];
        }
}

/* Adds a panel to the sums of the n components from m on; n is a constant wherever it is used. */
INLINE void sum_block(const Work *w, int64_t m, int n, real *sums, int64_t width)
{
    const Panel *panel = w->more;
    const real *table = (const real *)(w->table + m);
    const int64_t n_rows = w->n_rows;

    for (int64_t first = 0; first < PANEL_VECTORS; first += SUM_VECTORS) {
        vec sum[SUM_COMPONENTS][SUM_VECTORS];
        UNROLL for (int k = 0; k < n; k++)
            UNROLL for (int v = 0; v < SUM_VECTORS; v++)
                sum[k][v] = splat(0);

        for (int64_t i = 0; i < n_rows; i++) {  /* The shorter side waits in registers. */
% if sums.height < sums.vectors:
            UNROLL for (int v = 0; v < SUM_VECTORS; v++) {
                const vec cells = load_once(panel->cells[i] + first + v);
                UNROLL for (int k = 0; k < n; k++)
                    sum[k][v] += cells * table[k * TILE + i];
            }
% else:
            vec cells[SUM_VECTORS];
            load_each(panel->cells[i] + first, SUM_VECTORS, cells);
            UNROLL for (int k = 0; k < n; k++)
                UNROLL for (int v = 0; v < SUM_VECTORS; v++)
                    sum[k][v] += cells[v] * table[k * TILE + i];
% endif
        }

        UNROLL for (int k = 0; k < n; k++)
            UNROLL for (int v = 0; v < SUM_VECTORS; v++)
                ((vec *)(sums + (m + k) * width))[first + v] += sum[k][v];
    }
}

static void sum_dense(const Mixture *g, const Work *w, real *sums)
{
    const int64_t width = sum_width(FEATURES(g->n_features));
    for (int64_t m = 0; m < g->n_components;)
        switch (near_block(g, m, SUM_COMPONENTS)) {
% for n in range(sums.height, 0, -1):
        case ${n}: sum_block(w, m, ${n}, sums, width); m += ${n}; break;
% endfor
        default: m++;
        }
}

static void sum_sparse(const Mixture *g, const Work *w, real *sums)
{
    const Panel *panel = w->more;
    const int64_t width = sum_width(FEATURES(g->n_features));
    for (int64_t m = 0; m < g->n_components; m++) {
        const Chosen *chosen = panel->chosen + m;
        const real *table = (const real *)w->table[m];
        if (chosen->count == 0)
            continue;
        vec sum[PANEL_VECTORS] = {0};
        for (int n = 0; n < chosen->count; n++) {
            const int64_t i = chosen->rows[n];
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
                sum[v] += panel->cells[i][v] * table[i];
        }
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
            ((vec *)(sums + m * width))[v] += sum[v];
    }
}

/* Judges by the tile's first vector of rows, and by 64 of the components or so. */
static bool is_sparse(const Mixture *g, const Work *w)
{
    ivec above = {0};
    int64_t n_tried = 0, n_above = 0;
    for (int64_t m = 0; m < g->n_components; m += g->n_components / 64 + 1, n_tried += LANES)
        above -= w->table[m][0] * w->normaliser[0] > terms_of(g, m)[CUTOFF];
    for (int lane = 0; lane < LANES; lane++)
        n_above += above[lane];
    return 100 * n_above < SPARSE_PERCENT * n_tried;
}

INLINE vec sum_posteriors(const Work *w, int64_t m)
{
    vec sum = splat(0);
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sum += w->table[m][v] * w->normaliser[v];
    return sum;
}

/* Adds a tile to a slot. */
static void sum_tile(const Pass *pass, const Mixture *g, Work *w, real *sums)
{
    Panel *panel = w->more;
    const int D = FEATURES(g->n_features);
    const int64_t M = g->n_components;
    const bool sparse = is_sparse(g, w);
    for (int64_t m = 0; m < M; m++) {
        vec *count = (vec *)(sums + m * sum_width(D) + panels_width(D));
        if (is_far(g, m))
            panel->chosen[m].count = 0;
        else
            *count += sparse ? choose_rows(g, w, m, panel->chosen + m) : sum_posteriors(w, m);
    }

    for (int64_t first = 0; g->n_far < M && first < panels_width(D); first += PANEL) {
        fill_panel(w, pass->cells + first);
        if (sparse)
            sum_sparse(g, w, sums + first);
        else
            sum_dense(g, w, sums + first);
    }

    double *z = (double *)(panel->chosen + round_up(pass->most_components, 2));
    for (int64_t m = 0; g->n_far && m < M; m++)
        if (is_far(g, m))
            sum_far(g, w, m, z, far_sums(g, sums, m));
}

static int64_t slot_bytes(const Pass *pass, int64_t job)
{
    const Mixture *g = pass->mixtures + job;
    const int D = FEATURES(g->n_features);
    const int64_t each = sum_width(D) * sizeof(real) + (g->n_far ? n_cells(D) * sizeof(double) : 0);
    return pass->sums ? round_up(g->n_components * each, CACHE_LINE) : 0;
}

static double sum_slice(const Pass *pass, Slice slice, void *slot)
{
    const Mixture *g = pass->mixtures + slice.job;
    Work *w = pass->works + omp_get_thread_num();
    double total = 0;
    while (slice.position < slice.end) {
        take_tile(pass, &slice, w);
        prefetch(&slice, pass->x, FEATURES(g->n_features), 0, 3);
        find_costs(g, w);
        prefetch(&slice, pass->x, FEATURES(g->n_features), 1, 3);
        find_posteriors(g, w);
        prefetch(&slice, pass->x, FEATURES(g->n_features), 2, 3);
        total += total_score(w);
        if (pass->sums)
            sum_tile(pass, g, w, slot);
    }
    return total;
}

INLINE void fold(const Pass *pass, int64_t job, int64_t m, void *slot)
{
    if (!pass->sums)
        return;
    const Mixture *g = pass->mixtures + job;
    const int D = FEATURES(g->n_features);
    double *sums = pass->sums + (g->first + m) * n_cells(D);
    if (is_far(g, m)) {
        const double *far = far_sums(g, slot, m);
        for (int64_t c = 0; c < n_cells(D); c++)
            sums[c] += far[c];
    } else {
        const real *near = (const real *)slot + m * sum_width(D);
        #pragma omp simd
        for (int64_t c = 0; c < n_cells(D) - 1; c++)
            sums[c] += near[c];
        sums[n_cells(D) - 1] += sum_of_lanes(load(near + panels_width(D)));
    }
}

<%include file="../rounds.h.mako"/>

static bool accumulate(Pass *pass, double *totals)
{
    const int64_t more = sizeof(Panel) + (pass->most_components + 1) * sizeof(Chosen)
                       + pass->n_features * sizeof(double);
    pass->works = make_works(pass, pass->slices.threads, more);
    pass->cells = list_cells(pass->n_features, sum_width(pass->n_features));
    return pass->works && pass->cells && sum_in_rounds(pass, totals);
}
