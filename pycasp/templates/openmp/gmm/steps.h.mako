/* ---- Whole EM steps ---------------------------------------------------------------------------
 * In a small fit, the Python between two passes takes as long as a pass. This is the ordinary case
 * of `Mixtures.maximised` and `terms_of`, in double. The other cases fall back to NumPy: a
 * component that is far, has no rows or loses most of its weight, and a full covariance that is
 * under its floor.
 *
 * A component's parameters are one row: its weight, its mean (D), and its covariance. */

enum { WEIGHT, MEAN, DIM = ${n_features}, COVAR = MEAN + DIM, COVAR_SIZE = FULL ? DIM * DIM : DIM };
enum { PARAMS = COVAR + COVAR_SIZE, TERMS = ORIGIN + 2 * DIM + COVAR_SIZE };

% for name, value in limits.items():
#define ${name} ${repr(value)}
% endfor

% if covariance == "full":
/* Turns the upper triangle of a into that of U, where U' U = a. Returns false if there is no U. */
static bool cholesky(double a[DIM][DIM])
{
    for (int j = 0; j < DIM; j++) {
        if (!(a[j][j] > 0))
            return false;
        const double unit = 1 / __builtin_sqrt(a[j][j]);
        for (int k = j; k < DIM; k++)
            a[j][k] *= unit;
        for (int i = j + 1; i < DIM; i++) {
            const double factor = a[j][i];
            #pragma omp simd
            for (int k = i; k < DIM; k++)
                a[i][k] -= factor * a[j][k];
        }
    }
    return true;
}

static bool estimate_covar(const double *products, double count, const double *offset, double floor,
                           double *covar)
{
    double excess[DIM][DIM];
    for (int j = 0; j < DIM; j++)
        for (int k = 0; k <= j; k++)
            covar[j * DIM + k] = covar[k * DIM + j] = *products++ / count - offset[j] * offset[k];
    memcpy(excess, covar, sizeof excess);
    for (int d = 0; d < DIM; d++)
        excess[d][d] -= floor > RELATIVE_FLOOR * excess[d][d] ? floor : RELATIVE_FLOOR * excess[d][d];
    return cholesky(excess);
}

/* scale = the inverse of U', which whitens a row. */
static bool find_scale(const double *covar, double *restrict scale, double *restrict precisions)
{
    double u[DIM][DIM];
    memcpy(u, covar, sizeof u);
    if (!cholesky(u))
        return false;
    memset(scale, 0, sizeof u);
    memset(precisions, 0, DIM * sizeof(double));
    for (int j = 0; j < DIM; j++) {
        double *row = scale + j * DIM;
        const double unit = 1 / u[j][j];
        row[j] = unit;
        for (int i = 0; i < j; i++) {
            const double factor = u[i][j] * unit;
            #pragma omp simd
            for (int k = 0; k <= i; k++)
                row[k] -= factor * scale[i * DIM + k];
        }
        for (int k = 0; k <= j; k++)
            precisions[k] += row[k] * row[k];
    }
    return true;
}
% else:
static bool estimate_covar(const double *products, double count, const double *offset, double floor,
                           double *covar)
{
    for (int d = 0; d < DIM; d++) {
        const double variance = products[d] / count - offset[d] * offset[d];
        covar[d] = variance < floor ? floor : variance;
    }
    return true;
}

static bool find_scale(const double *covar, double *restrict scale, double *restrict precisions)
{
    for (int d = 0; d < DIM; d++)
        scale[d] = __builtin_sqrt(precisions[d] = 1 / covar[d]);
    return true;
}
% endif

/* Writes a component's terms about `centre`. It must not be far from there, nor from `before`. */
static bool write_terms(const double *params, const real *centre, const real *before, real *terms)
{
    const double ROOT_HALF = 0.7071067811865476, LOG_ROOT_2_PI = 0.9189385332046727;
    const double *mean = params + MEAN, *covar = params + COVAR;
    double scale[COVAR_SIZE], precisions[DIM], bias = -__builtin_log(params[WEIGHT]);
    if (!(params[WEIGHT] > 0 && find_scale(covar, scale, precisions)))
        return false;
    bool is_near = true;
    for (int d = 0; d < DIM; d++) {
        const int diagonal = FULL ? d * DIM + d : d;
        const double now = centre[d] - mean[d], then = before[d] - mean[d];
        const double farthest = now * now > then * then ? now * now : then * then;
        is_near &= (farthest + covar[diagonal]) * precisions[d] <= MAX_LOSS;
        double shift = now * scale[diagonal];
        for (int k = 0; FULL && k < d; k++)
            shift += (centre[k] - mean[k]) * scale[d * DIM + k];
        terms[ORIGIN + d] = centre[d];
        terms[ORIGIN + DIM + d] = shift * ROOT_HALF;
        bias += LOG_ROOT_2_PI - __builtin_log(scale[diagonal]);
    }
    for (int k = 0; k < COVAR_SIZE; k++)
        terms[ORIGIN + 2 * DIM + k] = scale[k] * ROOT_HALF;
    terms[BIAS] = bias;
    terms[CUTOFF] = params[WEIGHT] * NEGLIGIBLE;
    return is_near;
}

/* The upper median, by Hoare's selection. It reorders the values. */
static double median(double *values, int64_t n)
{
    for (int64_t low = 0, high = n - 1; low < high;) {
        const double pivot = values[n / 2];
        int64_t i = low, j = high;
        while (i <= j) {
            while (values[i] < pivot)
                i++;
            while (pivot < values[j])
                j--;
            if (i <= j) {
                const double swapped = values[i];
                values[i++] = values[j];
                values[j--] = swapped;
            }
        }
        low = j < n / 2 ? i : low;
        high = n / 2 < i ? j : high;
    }
    return values[n / 2];
}

/* The threads that a loop over M components is worth. */
INLINE int threads_for(int64_t M, int threads)
{
    return M * COVAR_SIZE * (FULL ? DIM : 64) > WORTH_THREADS / 8 ? threads : 1;
}

/* The terms of one mixture. `before` is the origin of any sums that it came from, and may lie in
 * `terms`. scratch is (M). Neither this nor the next is inlined, so that a step has the same bits
 * whichever kernel takes it. */
static __attribute__((noinline)) bool set_terms(
    int threads, int64_t M, const double *params, const real *before, real *terms, double *scratch)
{
    real centre[DIM], origin[DIM];
    for (int d = 0; d < DIM; d++) {
        for (int64_t m = 0; m < M; m++)
            scratch[m] = params[m * PARAMS + MEAN + d];
        centre[d] = median(scratch, M);
        origin[d] = before ? before[d] : centre[d];
    }
    bool is_ordinary = true;
    #pragma omp parallel for num_threads(threads_for(M, threads)) reduction(& : is_ordinary)
    for (int64_t m = 0; m < M; m++)
        is_ordinary &= write_terms(params + m * PARAMS, centre, origin, terms + m * TERMS);
    return is_ordinary;
}

/* The M-step of one mixture. Its terms become those of the estimate. */
static __attribute__((noinline)) bool maximise(
    int threads, int64_t M, const double *params, const double *floors, const double *sums,
    real *terms, double *estimate, double *scratch)
{
    const int64_t cells = n_cells(DIM);
    double total = 0;
    for (int64_t m = 0; m < M; m++)
        total += sums[(m + 1) * cells - 1];

    bool is_ordinary = true;
    #pragma omp parallel for num_threads(threads_for(M, threads)) reduction(& : is_ordinary)
    for (int64_t m = 0; m < M; m++) {
        const double *own = sums + m * cells, count = own[cells - 1];
        double *next = estimate + m * PARAMS, offset[DIM];
        next[WEIGHT] = count / total;
        for (int d = 0; d < DIM; d++)
            next[MEAN + d] = terms[ORIGIN + d] + (offset[d] = own[d] / count);
        is_ordinary &= !terms[m * TERMS + FAR] && count >= MIN_COUNT
                    && params[m * PARAMS + WEIGHT] <= MAX_SHORTFALL * next[WEIGHT]
                    && estimate_covar(own + DIM, count, offset, floors[m], next + COVAR);
    }
    return is_ordinary && set_terms(threads, M, estimate, terms + ORIGIN, terms, scratch);
}

/* The next two kernels do each job that has rows. A NaN as a job's first number asks for the
 * fallback. */
#define EACH_JOB \
    for (int64_t k = 0, first = 0; k < n_jobs; first += jobs[k++].n_components)

static bool set_all_terms(
    int threads, const Job *jobs, int64_t n_jobs, const double *params, real *terms, double *scratch)
{
    bool is_ordinary = true;
    EACH_JOB if (jobs[k].start < jobs[k].stop
                 && !set_terms(threads, jobs[k].n_components, params + first * PARAMS, NULL,
                               terms + first * TERMS, scratch)) {
        terms[first * TERMS] = __builtin_nan("");
        is_ordinary = false;
    }
    return is_ordinary;
}

static bool maximise_all(
    int threads, const Job *jobs, int64_t n_jobs, const double *params, const double *floors,
    const double *sums, real *terms, double *estimate, double *scratch)
{
    bool is_ordinary = true;
    EACH_JOB {
        const int64_t M = jobs[k].n_components, at = first * PARAMS;
        memcpy(estimate + at, params + at, M * PARAMS * sizeof(double));
        if (jobs[k].start < jobs[k].stop
            && !maximise(threads, M, params + at, floors + first, sums + first * n_cells(DIM),
                         terms + first * TERMS, estimate + at, scratch)) {
            estimate[at] = __builtin_nan("");
            is_ordinary = false;
        }
    }
    return is_ordinary;
}

/* terms (components, TERMS), which start as zeros, from params (components, PARAMS). */
EXPORT int gmm_terms(int threads, index_array jobs, double_array params, ${real}_array terms)
{
    double *const scratch = allocate(params.rows * sizeof(double));
    if (!scratch)
        return NO_MEMORY;
    set_all_terms(threads, (const Job *)jobs.data, jobs.rows, params.data, terms.data, scratch);
    free(scratch);
    return DONE;
}

/* estimate (components, PARAMS), from the sums that were taken with these terms. */
EXPORT int gmm_maximise(
    int threads, index_array jobs, double_array params, double_array floors, ${real}_array terms,
    double_array sums, double_array estimate)
{
    const int64_t M = params.rows, bytes = M * TERMS * sizeof(real);
    double *const scratch = allocate(M * sizeof(double) + bytes);
    if (!scratch)
        return NO_MEMORY;
    maximise_all(threads, (const Job *)jobs.data, jobs.rows, params.data, floors.data, sums.data,
                 memcpy(scratch + M, terms.data, bytes), estimate.data, scratch);
    free(scratch);
    return DONE;
}

/* `gmm_terms`, `gmm_accumulate` and `gmm_maximise` in turn, until any job needs the fallback.
 *
 * Pass p puts the jobs' mean scores in likelihoods[p], and its M-step in estimates[p] if there is
 * such a row. The likelihoods of passes that were not made are NaN. From pass `first_check` on, it
 * stops once any job's likelihood has moved by less than `tolerance`. */
EXPORT int gmm_steps(
    int threads, ${real}_array x, index_array intervals, int64_t offset, index_array jobs,
    ${real}_array weights, double_array params, double_array floors, int64_t first_check,
    double tolerance, double_array estimates, double_array likelihoods)
{
    const int64_t K = jobs.rows, M = params.rows, n_sums = M * n_cells(DIM);
    const real_array terms = {calloc(M * TERMS, sizeof(real)), M, TERMS};
    double *const sums = allocate((n_sums + M) * sizeof(double));
    Pass pass = {.x = x.data, .jobs = (const Job *)jobs.data, .weights = weights};
    bool has_memory = terms.data && sums
        && start(&pass, threads, intervals, offset, K, LONGEST_SLICE, K, terms, DIM);

    const double *now = params.data;
    bool is_ordinary = has_memory && set_all_terms(threads, pass.jobs, K, now, terms.data, sums);
    int64_t p = 0;
    for (bool has_settled = false; is_ordinary && !has_settled && p < likelihoods.rows; p += is_ordinary) {
        double *const totals = memset(likelihoods.data + p * K, 0, K * sizeof(double));
        pass.sums = p < estimates.rows ? memset(sums, 0, n_sums * sizeof(double)) : NULL;
        is_ordinary = has_memory = accumulate(&pass, totals);
        for (int64_t k = 0; k < K; k++) {
            const int64_t n_rows = pass.jobs[k].stop - pass.jobs[k].start;
            is_ordinary &= __builtin_isfinite(totals[k] /= larger(n_rows, 1)) != 0;
            if (n_rows && p >= first_check)
                has_settled |= __builtin_fabs(totals[k] - totals[k - K]) < tolerance;
        }
        if (is_ordinary && pass.sums) {
            double *const next = estimates.data + p * estimates.columns;
            is_ordinary = maximise_all(threads, pass.jobs, K, now, floors.data, sums, terms.data,
                                       next, sums + n_sums);
            now = next;
        }
    }
    for (int64_t k = p * K; k < likelihoods.rows * K; k++)
        likelihoods.data[k] = __builtin_nan("");
    free(terms.data);
    free(sums);
    return finish(&pass, has_memory);
}
