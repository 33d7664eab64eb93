/* ---- Sums over one chunk at a time: V1 to V4 --------------------------------------------------
 * These are the variants of Gonina's thesis (section 5.3), with a task for each of its blocks and
 * a lane for each of its threads. First the threads share out a chunk's tiles and keep their
 * posteriors. Then they share out the sums, in the variant's own way. A chunk is a job's
 * slice_rows long, so the posteriors take bounded memory. */

#define LONGEST_SLICE TILE

typedef struct {
    const Mixture *g;
    const Work *tiles;  /* Their tables hold weighted posteriors, which are 0 past the last row. */
    int64_t n_tiles, n_rows;
    const Cell *cells;
    double *sums;       /* (M, cells) */
    void *scratch;      /* shared by the threads */
} Chunk;

<%include file="${'by_row' if variant in ('V1', 'V2') else 'by_cell'}.h.mako"/>

/* Fills one tile of a chunk, and returns its total score. */
static double keep_posteriors(const Pass *pass, Slice slice, Work *w)
{
    const Mixture *g = pass->mixtures + slice.job;
    take_tile(pass, &slice, w);
    find_costs(g, w);
    find_posteriors(g, w);
    for (int v = 0; pass->sums && v < TILE_VECTORS; v++) {
        const vec normaliser = w->normaliser[v];
        for (int64_t m = 0; m < g->n_components; m++)
            w->table[m][v] *= normaliser;
        w->normaliser[v] = splat(1);
    }
    if (pass->sums)
        prepare_tile(g, w);
    return total_score(w);
}

static bool accumulate(Pass *pass, double *totals)
{
    const Slice *slices = pass->slices.each;
    const int64_t n = pass->slices.count, D = FEATURES(pass->n_features);
    const int threads = pass->slices.threads;
    int64_t most_tiles = 0;
    for (int64_t s = 0; s < n; s++)
        most_tiles = smaller(n, larger(most_tiles, pass->jobs[slices[s].job].slice_rows / TILE));

    if (!pass->works) {  /* They serve any later passes of the launch. */
        pass->works = make_works(pass, most_tiles, tile_bytes(D));
        pass->cells = list_cells(D, n_cells(D));
    }
    void *scratch = allocate(scratch_bytes(pass));
    double *scores = allocate(n * sizeof(double)), *z = allocate(threads * D * sizeof(double));
    const bool done = pass->works && pass->cells && scratch && scores && z;

    #pragma omp parallel num_threads(threads)
    for (int64_t first = 0, end; done && first < n; first = end) {
        const int64_t job = slices[first].job, most = pass->jobs[job].slice_rows / TILE;
        for (end = first + 1; end < smaller(n, first + most) && slices[end].job == job;)
            end++;

        #pragma omp for schedule(static)
        for (int64_t s = first; s < end; s++)
            scores[s] = keep_posteriors(pass, slices[s], pass->works + s - first);
        if (!pass->sums)
            continue;

        const Mixture *g = pass->mixtures + job;
        const int64_t n_rows = slices[end - 1].end - slices[first].position;
        double *sums = pass->sums + g->first * n_cells(D), *my_z = z + omp_get_thread_num() * D;
        const Chunk chunk = {g, pass->works, end - first, n_rows, pass->cells, sums, scratch};

        #pragma omp for schedule(dynamic) nowait
        for (int64_t m = 0; m < (g->n_far ? g->n_components : 0); m++)
            for (int64_t t = 0; is_far(g, m) && t < chunk.n_tiles; t++)
                sum_far(g, chunk.tiles + t, m, my_z, sums + m * n_cells(D));
        sum_chunk(&chunk);
    }

    for (int64_t s = 0; done && s < n; s++)
        totals[slices[s].job] += scores[s];
    free(scratch);
    free(scores);
    free(z);
    return done;
}
