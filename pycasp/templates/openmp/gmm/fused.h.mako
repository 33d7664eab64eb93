/* ---- The fused pass ---------------------------------------------------------------------------
 * A thread takes a tile through costs, posteriors and sums while it is in the cache, and the
 * N x M table never exists. */

#define LONGEST_SLICE INT64_MAX

/* Where fewer than this many posteriors in 100 matter, picking them out beats the whole product. */
enum { SPARSE_PERCENT = ${sparse_percent} };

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
        const int64_t at = slice.position;
        take_tile(pass, &slice, w);
        if (pass->given) {
            take_posteriors(g, w, pass->given + at * g->n_components);
            sum_tile(pass, g, w, slot);
            continue;
        }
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
    if (!pass->works) {  /* They serve any later passes of the launch. */
        pass->works = make_works(pass, pass->slices.threads, more);
        pass->cells = list_cells(pass->n_features, sum_width(pass->n_features));
    }
    return pass->works && pass->cells && sum_in_rounds(pass, totals);
}
