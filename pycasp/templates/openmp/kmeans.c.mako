/* k-means, in ${real}, for D = ${n_features or "any number of"} features.
 *
 *   label[i] = the first m with the least |x[i] - centres[m]|^2
 *   sums[m]  = the sum, over the rows with label m, of weights[i] [x[i] - centres[m], 1]
 *
 * Shapes: x (N, D); centres (M, D); origin (D), a point among the centres. There is one job. */

<%include file="arrays.h.mako"/>
<%include file="vector.h.mako"/>
<%include file="rows.h.mako"/>
<%include file="kmeans/nearest.h.mako"/>

/* ---- A pass -------------------------------------------------------------------------------- */

typedef struct {
    const real *x;
    const Job *jobs;
    real_array weights;
    double *sums;
    Centres centres;
    Slices slices;
    char *works;  /* (threads, work_bytes) */
} Pass;

static int64_t tile_bytes(int64_t D)
{
    return round_up(sizeof(Work) + (2 * TILE * D + LANES) * sizeof(real), CACHE_LINE);
}

static int64_t work_bytes(int64_t D, int64_t M) { return tile_bytes(D) + screen_rows(D, M) * sizeof(TileRow); }

/* Returns false if there is no memory for the pass; `finish` is due either way. */
static bool start(Pass *pass, int threads, index_array intervals, int64_t offset, int64_t D)
{
    pass->slices = cut_into_slices(threads, intervals, offset, pass->jobs, 1, INT64_MAX, D + 8);
    pass->works = allocate(pass->slices.threads * work_bytes(D, pass->jobs->n_components));
    return pass->slices.each && pass->works;
}

static int finish(Pass *pass, bool done)
{
    free(pass->centres.padded);
    free(pass->centres.words);
    free(pass->slices.each);
    free(pass->works);
    return done ? DONE : NO_MEMORY;
}

/* The calling thread's work space. It starts afresh, so a slice is the same on any thread. */
static Work *begin_slice(const Pass *pass)
{
    const int D = FEATURES(pass->centres.n_features);
    Work *w = (Work *)(pass->works + omp_get_thread_num() * work_bytes(D, pass->centres.count));
    w->more = (char *)w + tile_bytes(D), w->n_unscreened = 0;
    return w;
}

/* Moves the slice on by one tile, and labels that tile. */
static void label_tile(const Pass *pass, Slice *slice, Work *w)
{
    const int D = FEATURES(pass->centres.n_features);
    w->n_rows = smaller(TILE, slice->end - slice->position);
    next_weights(slice, pass->weights, w->weight);
    w->rows = next_tile(slice, pass->x, D, (real *)(w->columns + D));
    prefetch(slice, pass->x, D, 0, 2);
    find_labels(&pass->centres, w);
    prefetch(slice, pass->x, D, 1, 2);
}

/* ---- Sums, where a lane is a feature ------------------------------------------------------- */

static int64_t slot_bytes(const Pass *pass, int64_t job)
{
    const int64_t vectors = row_vectors(pass->centres.n_features);
    return round_up(pass->jobs[job].n_components * vectors * sizeof(vec), CACHE_LINE);
}

/* Returns the slice's weighted sum of squared distances, which is infinite after an overflow. */
static double sum_slice(const Pass *pass, Slice slice, void *slot)
{
    const int D = FEATURES(pass->centres.n_features), width = row_vectors(D);
    const ivec real_columns = lane_numbers() < D % LANES;
    const vec one = keep(lane_numbers() == D % LANES, splat(1));
    const vec *const centres = pass->centres.padded;
    Work *w = begin_slice(pass);
    double total = 0;
    while (slice.position < slice.end) {
        label_tile(pass, &slice, w);
        const lane_int *const labels = (const lane_int *)w->label;
        const real *const weights = (const real *)w->weight, *x = w->rows;
        vec squares = splat(0), others = splat(0);  /* They take turns, so neither waits. */
        for (int i = 0, n = w->n_rows; i < n; i++, x += D) {
            if (labels[i] < 0)
                return __builtin_inf();
            const vec *centre = centres + labels[i] * width, weight = splat(weights[i]);
            vec *sums = (vec *)slot + labels[i] * width;
            const vec last = keep(real_columns, load(x + (width - 1) * LANES) - centre[width - 1]);
            vec square = last * last;
            ${"UNROLL " if n_features else ""}for (int v = 0; v < width - 1; v++) {
                const vec z = load(x + v * LANES) - centre[v];
                sums[v] += z * weight;
                square += z * z;
            }
            sums[width - 1] += (last + one) * weight;
            const vec next = others + square * weight;
            others = squares, squares = next;
        }
        total += sum_of_lanes(squares + others);
    }
    return total;
}

INLINE void fold(const Pass *pass, int64_t job, int64_t m, void *slot)
{
    (void)job;
    const int D = FEATURES(pass->centres.n_features);
    const real *part = (const real *)((const vec *)slot + m * row_vectors(D));
    #pragma omp simd
    for (int d = 0; d <= D; d++)
        pass->sums[m * (D + 1) + d] += part[d];
}

<%include file="rounds.h.mako"/>

/* ---- Kernels ------------------------------------------------------------------------------- */

/* labels (rows), with -1 where every distance overflowed */
EXPORT int kmeans_predict(
    int threads, ${real}_array x, index_array intervals, int64_t offset, index_array jobs,
    ${real}_array centres, ${real}_array origin, index_array labels)
{
    Pass pass = {.x = x.data, .jobs = (const Job *)jobs.data};
    if (!start(&pass, threads, intervals, offset, x.columns) || !prepare_centres(&pass.centres, centres, origin.data))
        return finish(&pass, false);

    #pragma omp parallel for schedule(dynamic) num_threads(pass.slices.threads)
    for (int64_t s = 0; s < pass.slices.count; s++) {
        Work *w = begin_slice(&pass);
        for (Slice slice = pass.slices.each[s]; slice.position < slice.end;) {
            int64_t *results = labels.data + slice.position;
            label_tile(&pass, &slice, w);
            for (int i = 0; i < w->n_rows; i++)
                results[i] = ((const lane_int *)w->label)[i];
        }
    }
    return finish(&pass, true);
}

/* Adds to sums (M, D + 1), and adds the weighted squared distances to total (1).
 * weights (rows) may be empty, for weights of 1. */
EXPORT int kmeans_accumulate(
    int threads, ${real}_array x, index_array intervals, int64_t offset, index_array jobs,
    ${real}_array centres, ${real}_array origin, ${real}_array weights, double_array sums,
    double_array total)
{
    Pass pass = {.x = x.data, .jobs = (const Job *)jobs.data, .weights = weights};
    pass.sums = sums.data;
    return finish(&pass, start(&pass, threads, intervals, offset, x.columns)
                         && prepare_centres(&pass.centres, centres, origin.data)
                         && sum_in_rounds(&pass, total.data));
}

/* Lloyd's steps from `first` (M, D). Step p writes its total to totals[p], and its means and their
 * weights to results[p], as (M, D + 1). It stops after a step that lowers the total by no more than
 * the share `tolerance` of the one before, which for the first is `before`. The totals of steps that
 * were not taken are NaN. */
EXPORT int kmeans_steps(
    int threads, ${real}_array x, index_array intervals, int64_t offset, index_array jobs,
    ${real}_array weights, double_array first, double before, double tolerance,
    double_array results, double_array totals)
{
    const int64_t M = first.rows, D = FEATURES(first.columns);
    Pass pass = {.x = x.data, .jobs = (const Job *)jobs.data, .weights = weights};
    double *const column = allocate(M * sizeof(double) + (M + 1) * D * sizeof(real));
    bool has_memory = start(&pass, threads, intervals, offset, D) && column, goes_on = true;
    const double *centres = first.data;
    for (int64_t p = 0, width = D; p < totals.rows; p++, width = D + 1) {
        totals.data[p] = goes_on ? 0 : __builtin_nan("");
        if (!(goes_on && has_memory))
            continue;
        real *const rounded = (real *)(column + M), *const origin = rounded + M * D;
        for (int d = 0; d < D; d++) {
            for (int64_t m = 0; m < M; m++)
                column[m] = rounded[m * D + d] = centres[m * width + d];
            origin[d] = median(column, M);
        }
        double *const sums = pass.sums = results.data + p * results.columns;
        memset(sums, 0, results.columns * sizeof(double));
        has_memory = prepare_centres(&pass.centres, (real_array){rounded, M, D}, origin)
                  && sum_in_rounds(&pass, totals.data + p);
        for (int64_t m = 0; m < M; m++)
            for (int d = 0; d < D; d++) {
                double *const own = sums + m * (D + 1);
                own[d] = own[D] > 0 ? rounded[m * D + d] + own[d] / own[D] : centres[m * width + d];
            }
        goes_on = totals.data[p] < __builtin_inf() && !(before - totals.data[p] <= tolerance * before);
        before = totals.data[p], centres = sums;
    }
    free(column);
    return finish(&pass, has_memory);
}

<%include file="kmeans/seeds.h.mako"/>
