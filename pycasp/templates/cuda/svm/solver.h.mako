<%namespace file="/openmp/svm/arguments.mako" import="points"/>\
/* ---- Sequential minimal optimisation ----------------------------------------------------------
 * A worker is a block. It takes a problem of up to LONGEST variables, whose whole kernel matrix is
 * worked out first, as a tiled product. Its threads keep the variables in registers, so a step is
 * two rows of the matrix and two barriers. Larger problems come as working sets.
 *
 * Both heuristics cost the same two searches here, so "adaptive" is second-order. */

constexpr int LONGEST = ${max_variables}, ITEMS = 4;  /* variables for each thread */
constexpr int FIRST_ORDER = 0;
constexpr double MIN_CURVATURE = 1e-12;

enum { BETA, GRADIENT, LOWER, UPPER, DIAGONAL };

struct Problem { int64_t group[2], offset, most_steps; };
struct Progress { unsigned long long finished; int64_t launches, claimed; };
struct Worker { int64_t problem, is_new; };  /* Its matrix follows. An idle one's problem is -1. */

struct Task {
    const int64_t *members, *groups;
    const Problem *problems;
    index_array works;

    __device__ Worker &worker(int k) const { return *(Worker *)(works.data + k * works.columns); }
    __device__ real *matrix(int k) const { return (real *)(&worker(k) + 1); }
};

BOTH int64_t size_of(const int64_t *groups, int64_t g) { return groups[g + 1] - groups[g]; }
BOTH int64_t size_of(const int64_t *groups, const Problem &p)
{
    return size_of(groups, p.group[0]) + size_of(groups, p.group[1]);
}

/* One thread gives problems to the idle workers. */
static __global__ void claim(Task task, int64_t n_problems, Progress *progress)
{
    const bool is_first = !progress->launches++;
    for (int k = 0; k < task.works.rows; k++) {
        Worker &worker = task.worker(k);
        const bool is_idle = is_first || worker.problem < 0;
        worker.is_new = is_idle && progress->claimed < n_problems;
        if (is_idle)
            worker.problem = worker.is_new ? progress->claimed++ : -1;
    }
}

/* A block owns a tile of the columns, a group of the rows, and a worker. */
static __global__ __launch_bounds__(THREADS, 2)
void fill_matrices(Task task, Kernel kernel, Points x)
{
    SHARED(Products, shared);
    const Worker worker = task.worker(blockIdx.z);
    if (!worker.is_new)
        return;
    const Problem problem = task.problems[worker.problem];
    const int n = size_of(task.groups, problem), n_first = size_of(task.groups, problem.group[0]);
    const int start = blockIdx.x * TILE, first = blockIdx.y * GROUP;
    if (start >= n || first >= n)
        return;
    const auto member = [&](int64_t p) {
        const int64_t group = p < n_first ? problem.group[0] : problem.group[1];
        return task.members[task.groups[group] + (p < n_first ? p : p - n_first)];
    };
    take_rows(shared.tile, x.dense, features(x.n_features), n - start,
              [&](int64_t i) { return member(start + i); });
    real values[HEIGHT][ROWS];
    const int row = first + warp() * HEIGHT, column = start + lane() * ROWS;
    kernel_values(shared, kernel, x, x, row, n, member, values);
    EACH_HEIGHT EACH_ROW if (row + h < n && column + r < n)
        task.matrix(blockIdx.z)[(row + h) * n + column + r] = values[h][r];
}

/* ---- Searches ---------------------------------------------------------------------------------
 * A key is a value with its position written over its lowest bits, so a search is a plain maximum. */

struct Candidate { double key, gradient, beta; real diagonal, with_i; };

struct Solving {
    Candidate rising[LONGEST / ITEMS / WARP], falling[LONGEST / ITEMS / WARP];  /* Each warp's best. */
    double lower[LONGEST], upper[LONGEST];
};

DEVICE double key_of(double value, int position)
{
    return __longlong_as_double((__double_as_longlong(value) & -LONGEST) | position);
}

DEVICE int position_of(const Candidate &c) { return __double_as_longlong(c.key) & (LONGEST - 1); }

DEVICE void offer(Candidate *of_warps, const Candidate &own)
{
    double most = own.key;
    UNROLL for (int apart = WARP / 2; apart; apart /= 2) {
        const double other = __shfl_xor_sync(~0u, most, apart);
        most = other > most ? other : most;
    }
    if (most == -infinity() ? lane() == 0 : most == own.key)
        of_warps[warp()] = own;
}

/* After a barrier. Its key is minus infinity if there was none. */
DEVICE Candidate winner(const Candidate *of_warps)
{
    unsigned best = 0;
    for (unsigned w = 1; w < blockDim.x / WARP; w++)
        best = of_warps[w].key > of_warps[best].key ? w : best;
    return of_warps[best];
}

struct Settings { int heuristic; double tolerance, margin, epsilon; int64_t steps_in_a_launch; };

#define EACH_ITEM \
    UNROLL for (int item = 0, p = threadIdx.x; item < ITEMS; item++, p += blockDim.x) if (p < n)

static __global__ __launch_bounds__(LONGEST / ITEMS, 1)
void solve(Task task, Settings settings, double_array start, double_array result, int64_t *steps,
           Progress *progress)
{
    SHARED(Solving, shared);
    const Worker worker = task.worker(blockIdx.x);
    if (worker.problem < 0)
        return;
    const Problem problem = task.problems[worker.problem];
    const int n = size_of(task.groups, problem);
    const real *K = task.matrix(blockIdx.x);
    const double_array from = worker.is_new ? start : result;

    double beta[ITEMS] = {}, gradient[ITEMS] = {};
    real diagonal[ITEMS], Ki[ITEMS];
    unsigned may_rise = 0, may_fall = 0;  /* A bit for each item. */
    const auto mark = [&](int item, int p) {
        const double lower = shared.lower[p], upper = shared.upper[p];
        const double margin = lesser(settings.epsilon * (upper - lower), settings.margin);
        may_rise = (may_rise & ~(1 << item)) | (upper - beta[item] > margin) << item;
        may_fall = (may_fall & ~(1 << item)) | (beta[item] - lower > margin) << item;
    };
    EACH_ITEM {
        const int64_t at = problem.offset + p;
        beta[item] = from.data[BETA * from.columns + at];
        gradient[item] = from.data[GRADIENT * from.columns + at];
        shared.lower[p] = start.data[LOWER * start.columns + at];
        shared.upper[p] = start.data[UPPER * start.columns + at];
        diagonal[item] = K[p * n + p];
        mark(item, p);
    }

    int64_t taken = worker.is_new ? 0 : steps[worker.problem];
    const int64_t pause = taken + settings.steps_in_a_launch;
    for (; taken < smaller(pause, problem.most_steps); taken++) {
        Candidate own = {-infinity()};
        EACH_ITEM if (const double key = key_of(gradient[item], p);
                      (may_rise >> item & 1) && key > own.key)
            own = {key, gradient[item], beta[item], diagonal[item]};
        offer(shared.rising, own);
        __syncthreads();
        const Candidate i = winner(shared.rising);
        if (i.key == -infinity())
            break;

        bool is_unsolved = false;
        own.key = -infinity();
        EACH_ITEM {
            Ki[item] = K[position_of(i) * n + p];
            const double slope = i.gradient - gradient[item];
            if (slope > 0 && (may_fall >> item & 1)) {
                is_unsolved |= slope >= settings.tolerance;
                const double curvature =
                    ((double)i.diagonal - Ki[item]) + ((double)diagonal[item] - Ki[item]);
                const double gain = slope * slope / greater(curvature, MIN_CURVATURE);
                if (const double key = key_of(settings.heuristic == FIRST_ORDER ? slope : gain, p);
                    key > own.key)
                    own = {key, gradient[item], beta[item], diagonal[item], Ki[item]};
            }
        }
        offer(shared.falling, own);
        if (!__syncthreads_or(is_unsolved))
            break;
        const Candidate j = winner(shared.falling);

        const double curvature = ((double)i.diagonal - j.with_i) + ((double)j.diagonal - j.with_i);
        const double ceiling = shared.upper[position_of(i)], bottom = shared.lower[position_of(j)];
        const double headroom = ceiling - i.beta, footroom = j.beta - bottom;
        const double best = (i.gradient - j.gradient) / (curvature > 0 ? curvature : MIN_CURVATURE);
        const double step = lesser(best, lesser(headroom, footroom));
        if (i.beta + step == i.beta && j.beta - step == j.beta)
            break;
        EACH_ITEM {
            gradient[item] -= step * ((double)Ki[item] - K[position_of(j) * n + p]);
            if (p == position_of(i))
                beta[item] = step == headroom ? ceiling : i.beta + step;
            if (p == position_of(j))
                beta[item] = step == footroom ? bottom : j.beta - step;
            if (p == position_of(i) || p == position_of(j))
                mark(item, p);
        }
    }

    EACH_ITEM {
        result.data[BETA * result.columns + problem.offset + p] = beta[item];
        result.data[GRADIENT * result.columns + problem.offset + p] = gradient[item];
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        steps[worker.problem] = taken;
        if (taken < pause) {
            task.worker(blockIdx.x).problem = -1;
            atomicAdd(&progress->finished, 1);
        }
    }
}

/* Each row of `works` is a Worker and its matrix. batch, tiles and the shared values go unused. */
EXPORT const char *svm_solve(
    host_array context, double gamma, double coef0, int64_t degree,
    ${points("x")},
    index_array members, index_array groups, index_array problems, double_array start,
    int heuristic, double tolerance, double margin, double epsilon, int batch, double seconds,
    ${real}_array tiles, ${real}_array shared, index_array shared_index, index_array works,
    index_array progress, double_array result, index_array steps)
{
    int64_t n = 0;
    for (int64_t k = 0; k < problems.rows; k++)
        n = larger(n, size_of(groups.host, ((const Problem *)problems.host)[k]));
    if (n > LONGEST || sizeof(Worker) + n * n * sizeof(real) > works.columns * sizeof(int64_t))
        return "a problem is too large for a worker";

    Call call(context);
    const Task task = {members.data, groups.data, (const Problem *)problems.data, works};
    const Settings settings = {heuristic, tolerance, margin, epsilon,
                               larger(seconds * ${steps_per_second}, 16)};
    call.launch(claim, 1, 1, task, problems.rows, (Progress *)progress.data);
    call.launch<Products>(fill_matrices, dim3(parts_of(n, TILE), parts_of(n, GROUP), works.rows),
                          THREADS, task, Kernel{(real)gamma, (real)coef0, (int)degree}, POINTS(x));
    call.launch<Solving>(solve, works.rows, parts_of(n, ITEMS * WARP) * WARP, task, settings,
                          start, result, steps.data, (Progress *)progress.data);
    return call.finish();
}
