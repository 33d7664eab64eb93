/* ---- Whole EM steps ---------------------------------------------------------------------------
 * In a small fit, the Python between two passes takes as long as a pass, and beside a GPU so does
 * NumPy's factoring of full covariances. This is `Mixtures.maximised` and `terms_of`, in double. A
 * step for which `refined_terms` would ask for a second pass falls back to NumPy.
 *
 * A component's parameters are one row: its weight, its mean (D), and its covariance. */

enum { WEIGHT, MEAN, DIM = ${n_features}, COVAR = MEAN + DIM, COVAR_SIZE = FULL ? DIM * DIM : DIM };
enum { PARAMS = COVAR + COVAR_SIZE, TERMS = ORIGIN + 2 * DIM + COVAR_SIZE };

% for name, value in limits.items():
#define ${name} ${repr(value)}
% endfor

INLINE double greater(double a, double b) { return a < b ? b : a; }  /* A NaN in `a` is kept. */
INLINE double clipped(double x, double low, double high) { return x > high ? high : greater(x, low); }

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

/* Jacobi's method. It leaves the eigenvalues on a's diagonal, and the vectors in the rows of v. */
static void diagonalise(double a[DIM][DIM], double v[DIM][DIM])
{
    for (int j = 0; j < DIM; j++)
        for (int k = 0; k < DIM; k++)
            v[j][k] = j == k;
    for (int sweep = 0, n_turns = 1; n_turns && sweep < 50; sweep++) {
        n_turns = 0;
        for (int p = 0; p < DIM; p++)
            for (int q = p + 1; q < DIM; q++) {
                const double off = a[p][q], first = a[p][p], second = a[q][q];
                if (!(off * off > 0x1p-104 * __builtin_fabs(first * second) + 0x1p-80))
                    continue;
                const double ratio = (second - first) / (2 * off);
                const double t = 1 / (ratio + __builtin_copysign(__builtin_sqrt(ratio * ratio + 1), ratio));
                const double c = 1 / __builtin_sqrt(t * t + 1), s = t * c;
                for (int k = 0; k < DIM; k++) {
                    const double ap = a[p][k], aq = a[q][k], vp = v[p][k], vq = v[q][k];
                    a[p][k] = c * ap - s * aq, a[q][k] = s * ap + c * aq;
                    v[p][k] = c * vp - s * vq, v[q][k] = s * vp + c * vq;
                }
                for (int k = 0; k < DIM; k++)
                    a[k][p] = a[p][k], a[k][q] = a[q][k];
                a[p][p] = first - t * off, a[q][q] = second + t * off, a[p][q] = a[q][p] = 0;
                n_turns++;
            }
    }
}

static void estimate_covar(const double *products, double count, const double *offset, double *covar)
{
    for (int j = 0; j < DIM; j++)
        for (int k = 0; k <= j; k++)
            covar[j * DIM + k] = covar[k * DIM + j] = *products++ / count - offset[j] * offset[k];
}

/* In units of the floor, eigenvalues under 1 are raised to it. */
static void raise_to_floor(double floor, double *covar)
{
    double a[DIM][DIM], v[DIM][DIM], units[DIM], deviations[DIM];
    memcpy(a, covar, sizeof a);
    for (int d = 0; d < DIM; d++) {
        deviations[d] = __builtin_sqrt(greater(a[d][d], 0));
        units[d] = __builtin_sqrt(greater(floor, RELATIVE_FLOOR * a[d][d]));
        a[d][d] -= units[d] * units[d];
    }
    if (cholesky(a))
        return;
    for (int j = 0; j < DIM; j++)
        for (int k = 0; k < DIM; k++) {  /* Lost digits can give correlations over 1. */
            const double most = deviations[j] * deviations[k];
            covar[j * DIM + k] = clipped(covar[j * DIM + k], -most, most);
            a[j][k] = covar[j * DIM + k] / (units[j] * units[k]);
        }
    diagonalise(a, v);
    for (int e = 0; e < DIM; e++)
        for (int j = 0; a[e][e] < 1 && j < DIM; j++)
            for (int k = 0; k < DIM; k++)
                covar[j * DIM + k] += (1 - a[e][e]) * ((v[e][j] * units[j]) * (v[e][k] * units[k]));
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
static void estimate_covar(const double *products, double count, const double *offset, double *covar)
{
    for (int d = 0; d < DIM; d++)
        covar[d] = products[d] / count - offset[d] * offset[d];
}

static void raise_to_floor(double floor, double *covar)
{
    for (int d = 0; d < DIM; d++)
        covar[d] = greater(covar[d], floor);
}

static bool find_scale(const double *covar, double *restrict scale, double *restrict precisions)
{
    for (int d = 0; d < DIM; d++)
        scale[d] = __builtin_sqrt(precisions[d] = 1 / covar[d]);
    return true;
}
% endif

/* Whether a component would keep its digits about this origin. Its own spread may count too. */
INLINE bool is_near(const double *params, const double *precisions, const real *origin, bool with_spread,
                    double max_loss)
{
    bool found = true;
    for (int d = 0; d < DIM; d++) {
        const double offset = origin[d] - params[MEAN + d], variance = params[COVAR + (FULL ? d * DIM + d : d)];
        found &= (offset * offset + with_spread * variance) * precisions[d] <= max_loss;
    }
    return found;
}

/* Writes a component's terms, about `centre` unless it is far from there. If it `is_checked`, the
 * terms that are there now must have been good enough for the sums that it came from. */
static bool write_terms(const double *params, const real *centre, bool is_checked, real *terms)
{
    const double ROOT_HALF = 0.7071067811865476, LOG_ROOT_2_PI = 0.9189385332046727;
    const double *mean = params + MEAN;
    double scale[COVAR_SIZE], precisions[DIM], bias = -__builtin_log(params[WEIGHT]);
    real *origin = terms + ORIGIN;
    if (!(params[WEIGHT] > 0 && find_scale(params + COVAR, scale, precisions)))
        return false;
    if (is_checked && !is_near(params, precisions, origin, !terms[FAR], terms[FAR] ? MAX_DOUBLE_LOSS : MAX_LOSS))
        return false;
    terms[FAR] = !is_near(params, precisions, centre, 1, MAX_LOSS);
    for (int d = 0; d < DIM; d++) {
        const int diagonal = FULL ? d * DIM + d : d;
        origin[d] = terms[FAR] ? mean[d] : centre[d];
        double shift = (origin[d] - mean[d]) * scale[diagonal];
        for (int k = 0; FULL && k < d; k++)
            shift += (origin[k] - mean[k]) * scale[d * DIM + k];
        terms[ORIGIN + DIM + d] = shift * ROOT_HALF;
        bias += LOG_ROOT_2_PI - __builtin_log(scale[diagonal]);
    }
    for (int k = 0; k < COVAR_SIZE; k++)
        terms[ORIGIN + 2 * DIM + k] = scale[k] * ROOT_HALF;
    terms[BIAS] = bias;
    terms[CUTOFF] = params[WEIGHT] * NEGLIGIBLE;
    return true;
}

/* The threads that a loop over M components is worth. */
INLINE int threads_for(int64_t M, int threads)
{
    return M * COVAR_SIZE * (FULL ? DIM : 64) > WORTH_THREADS / 8 ? threads : 1;
}

/* The terms of one mixture. Those of components with a weight of `min_checked` or more are checked
 * first. scratch is (M). Neither this nor the next is inlined, so that a step has the same bits
 * whichever kernel takes it. */
static __attribute__((noinline)) bool set_terms(
    int threads, int64_t M, const double *params, double min_checked, real *terms, double *scratch)
{
    real centre[DIM];
    for (int d = 0; d < DIM; d++) {
        for (int64_t m = 0; m < M; m++)
            scratch[m] = params[m * PARAMS + MEAN + d];
        centre[d] = median(scratch, M);
    }
    bool is_ordinary = true;
    #pragma omp parallel for num_threads(threads_for(M, threads)) reduction(& : is_ordinary)
    for (int64_t m = 0; m < M; m++) {
        const double *own = params + m * PARAMS;
        is_ordinary &= write_terms(own, centre, own[WEIGHT] >= min_checked, terms + m * TERMS);
    }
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
        total += greater(sums[(m + 1) * cells - 1], MIN_COUNT);

    bool is_ordinary = true;
    #pragma omp parallel for num_threads(threads_for(M, threads)) reduction(& : is_ordinary)
    for (int64_t m = 0; m < M; m++) {
        const double *own = sums + m * cells, count = own[cells - 1], before = params[m * PARAMS + WEIGHT];
        double *next = estimate + m * PARAMS, offset[DIM];
        next[WEIGHT] = greater(count, MIN_COUNT) / total;
        if (count >= MIN_COUNT) {  /* A starved component keeps the rest. */
            for (int d = 0; d < DIM; d++)
                next[MEAN + d] = terms[m * TERMS + ORIGIN + d] + (offset[d] = own[d] / count);
            estimate_covar(own + DIM, count, offset, next + COVAR);
        }
        raise_to_floor(floors[m], next + COVAR);
        is_ordinary &= before <= MAX_SHORTFALL * next[WEIGHT] || before * total < FEW_ROWS;
    }
    const double min_checked = clipped(SMALL_SHARE * total, 0.5, FEW_ROWS) / total;
    return is_ordinary && set_terms(threads, M, estimate, min_checked, terms, scratch);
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
                 && !set_terms(threads, jobs[k].n_components, params + first * PARAMS, __builtin_inf(),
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
        find_mixtures(&pass, K, terms);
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
