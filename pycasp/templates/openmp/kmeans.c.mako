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

static int64_t work_bytes(int64_t D)
{
    return round_up(sizeof(Work) + (2 * TILE * D + LANES) * sizeof(real), CACHE_LINE);
}

/* Returns false if there is no memory for the pass; `finish` is due either way. */
static bool start(Pass *pass, int threads, index_array intervals, int64_t offset,
                  real_array centres, const real *origin)
{
    const int64_t D = centres.columns;
    pass->slices = cut_into_slices(threads, intervals, offset, pass->jobs, 1, INT64_MAX, D + 8);
    pass->works = allocate(pass->slices.threads * work_bytes(D));
    return prepare_centres(&pass->centres, centres, origin) && pass->slices.each && pass->works;
}

static int finish(Pass *pass, bool done)
{
    free(pass->centres.padded);
    free(pass->slices.each);
    free(pass->works);
    return done ? DONE : NO_MEMORY;
}

/* Moves the slice on by one tile, and labels that tile in the calling thread's work space. */
static Work *label_tile(const Pass *pass, Slice *slice)
{
    const int D = FEATURES(pass->centres.n_features);
    Work *w = (Work *)(pass->works + omp_get_thread_num() * work_bytes(D));
    w->n_rows = smaller(TILE, slice->end - slice->position);
    next_weights(slice, pass->weights, w->weight);
    w->rows = next_tile(slice, pass->x, D, (real *)(w->columns + D));
    prefetch(slice, pass->x, D, 0, 2);
    find_labels(&pass->centres, w);
    prefetch(slice, pass->x, D, 1, 2);
    return w;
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
    double total = 0;
    while (slice.position < slice.end) {
        const Work *w = label_tile(pass, &slice);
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
    if (!start(&pass, threads, intervals, offset, centres, origin.data))
        return finish(&pass, false);

    #pragma omp parallel for schedule(dynamic) num_threads(pass.slices.threads)
    for (int64_t s = 0; s < pass.slices.count; s++)
        for (Slice slice = pass.slices.each[s]; slice.position < slice.end;) {
            int64_t *results = labels.data + slice.position;
            const Work *w = label_tile(&pass, &slice);
            for (int i = 0; i < w->n_rows; i++)
                results[i] = ((const lane_int *)w->label)[i];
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
    return finish(&pass, start(&pass, threads, intervals, offset, centres, origin.data)
                         && sum_in_rounds(&pass, total.data));
}

<%include file="kmeans/seeds.h.mako"/>
