/* ---- Sequential minimal optimisation ----------------------------------------------------------
 * A worker is a block. It takes a problem of up to LONGEST variables, whose whole kernel matrix is
 * worked out first, as a tiled product. Its threads keep the variables in registers, so a step is
 * two rows of the matrix and two searches. Larger problems come as working sets.
 *
 * Both heuristics cost the same two searches here, so "adaptive" is second-order. */

enum { LONGEST = ${max_variables}, ITEMS = LONGEST / THREADS };  /* variables for each thread */
enum { FIRST_ORDER = 0 };
enum { BETA, GRADIENT, LOWER, UPPER };

#define MIN_CURVATURE 1e-12

typedef struct { int64_t group[2], offset, most_steps; } Problem;
typedef struct { int64_t finished, launches, claimed; } Progress;
typedef struct { int64_t problem, is_new; } Worker;  /* Its matrix follows. If idle, its problem is -1. */

typedef struct {
    GLOBAL const int64_t *members, *groups;
    GLOBAL const Problem *problems;
    GLOBAL int64_t *works;  /* (workers, words) */
    int64_t words;
} Task;

DEVICE GLOBAL Worker *worker_at(Task task, int k) { return (GLOBAL Worker *)(task.works + k * task.words); }
DEVICE GLOBAL real *matrix_at(Task task, int k) { return (GLOBAL real *)(worker_at(task, k) + 1); }

DEVICE int group_size(Task task, int64_t g) { return task.groups[g + 1] - task.groups[g]; }
DEVICE int size_of(Task task, Problem p) { return group_size(task, p.group[0]) + group_size(task, p.group[1]); }

/* The row of variable p. */
DEVICE int64_t member_at(Task task, Problem problem, int p)
{
    const int n_first = group_size(task, problem.group[0]);
    return task.members[p < n_first ? task.groups[problem.group[0]] + p
                                    : task.groups[problem.group[1]] + p - n_first];
}

/* One thread gives problems to the idle workers. */
KERNEL void claim(Task task, int n_workers, int64_t n_problems, GLOBAL Progress *progress)
{
    if (thread())
        return;
    const bool is_first = !progress->launches++;
    int64_t claimed = progress->claimed;
    ROLLED for (int k = 0; k < n_workers; k++) {  /* Unrolled, NVIDIA's OpenCL 580 mixes up the fields. */
        GLOBAL Worker *worker = worker_at(task, k);
        const int64_t held = is_first ? -1 : worker->problem;
        const bool is_new = held < 0 && claimed < n_problems;
        worker->problem = is_new ? claimed++ : held, worker->is_new = is_new;
    }
    progress->claimed = claimed;
}

/* A block owns a tile of the columns, a group of the rows, and a worker. */
KERNEL void fill_matrices(LOCAL Products *shared, Task task, Kernel K, Points x)
{
    const Worker worker = *worker_at(task, BLOCK(z));
    const Problem problem = task.problems[larger(worker.problem, 0)];
    const int n = size_of(task, problem), start = BLOCK(x) * TILE, first = BLOCK(y) * GROUP;
    const int row = first + warp() * HEIGHT, column = start + lane() * ROWS;
    const bool is_busy = worker.is_new && start < n && first < n;
    x.n_features *= is_busy;  /* Then a wide tile is not even loaded. */
    take_rows(&shared->tile, x.dense, features(x.n_features),
              member_at(task, problem, is_busy ? start + own_place(n - start) : 0));
    int64_t pivots[HEIGHT];
    real values[HEIGHT][ROWS];
    EACH_HEIGHT pivots[h] = member_at(task, problem, lesser(row + h, n - 1));
    kernel_values(shared, K, x, x, is_busy && row < n, pivots, values);
    EACH_HEIGHT EACH_ROW if (is_busy && row + h < n && column + r < n)
        matrix_at(task, BLOCK(z))[(row + h) * n + column + r] = values[h][r];
}

<%include file="searches.h.mako"/>

typedef struct { int heuristic; double tolerance, margin, epsilon; int64_t steps_in_a_launch; } Settings;
typedef struct { Search rising, falling; double lower[LONGEST], upper[LONGEST]; } Solving;

/* Whether each of a thread's variables is clear of its bounds, as a bit. */
typedef struct { unsigned may_rise, may_fall; } Freedom;

DEVICE void mark(Freedom *freedom, int item, double beta, double lower, double upper, Settings settings)
{
    const double margin = fmin(settings.epsilon * (upper - lower), settings.margin);
    const unsigned bit = 1u << item;
    freedom->may_rise = (freedom->may_rise & ~bit) | (upper - beta > margin ? bit : 0);
    freedom->may_fall = (freedom->may_fall & ~bit) | (beta - lower > margin ? bit : 0);
}

#define EACH_ITEM UNROLL for (int item = 0, p = thread(); item < ITEMS; item++, p += THREADS) if (p < n)

/* start (5, width) and result (2, width) have the problems' variables end to end. */
BOUNDED_KERNEL(1)
void solve(LOCAL Solving *shared, Task task, Settings settings, GLOBAL const double *start,
           GLOBAL double *result, int64_t width, GLOBAL int64_t *steps, GLOBAL Progress *progress)
{
    const Worker worker = *worker_at(task, BLOCK(x));
    const bool is_busy = worker.problem >= 0;
    const Problem problem = task.problems[larger(worker.problem, 0)];
    const int n = is_busy ? size_of(task, problem) : 0;
    GLOBAL const real *K = matrix_at(task, BLOCK(x));
    GLOBAL const double *from = worker.is_new ? start : result;

    double beta[ITEMS] = {0}, gradient[ITEMS] = {0};
    real diagonal[ITEMS] = {0}, Ki[ITEMS] = {0}, Kj[ITEMS] = {0};
    Freedom freedom = {0, 0};
    EACH_ITEM {
        const int64_t at = problem.offset + p;
        beta[item] = from[BETA * width + at], gradient[item] = from[GRADIENT * width + at];
        shared->lower[p] = start[LOWER * width + at], shared->upper[p] = start[UPPER * width + at];
        diagonal[item] = K[p * n + p];
        mark(&freedom, item, beta[item], shared->lower[p], shared->upper[p], settings);
    }

    int64_t taken = worker.is_new || !is_busy ? 0 : steps[worker.problem];
    const int64_t pause = taken + settings.steps_in_a_launch;
    for (bool goes_on = is_busy && taken < problem.most_steps; goes_on;) {
        Candidate own = candidate(NO_KEY, 0, 0, 0, 0);
        EACH_ITEM if ((freedom.may_rise >> item & 1) && key_of(gradient[item], p) > own.key)
            own = candidate(key_of(gradient[item], p), gradient[item], beta[item], diagonal[item], 0);
        search(&shared->rising, own, true);
        const Candidate i = winner(&shared->rising);

        bool is_unsolved = false;
        own.key = NO_KEY;
        EACH_ITEM Ki[item] = K[position_of(i) * n + p];  /* All at once, since each takes long. */
        double most = 0, its_curvature = 1;  /* The gain is their quotient, which is slow to find. */
        int position = -1;
        EACH_ITEM {
            const double slope = i.gradient - gradient[item];
            const bool may_pair = (i.key != NO_KEY) & (slope > 0) & (freedom.may_fall >> item & 1);
            is_unsolved |= may_pair & (slope >= settings.tolerance);
            const double bend = ((double)i.diagonal - Ki[item]) + ((double)diagonal[item] - Ki[item]);
            const double curvature =
                settings.heuristic == FIRST_ORDER ? 1 : bend > MIN_CURVATURE ? bend : MIN_CURVATURE;
            if (may_pair & (slope * slope * its_curvature >= most * curvature)) {
                most = slope * slope, its_curvature = curvature, position = p;
                own = candidate(NO_KEY, gradient[item], beta[item], diagonal[item], Ki[item]);
            }
        }
        if (position >= 0)
            own.key = key_of(most / its_curvature, position);
        is_unsolved = search(&shared->falling, own, is_unsolved);
        const Candidate j = winner(&shared->falling);
        EACH_ITEM Kj[item] = K[position_of(j) * n + p];

        const double curvature = ((double)i.diagonal - j.with_i) + ((double)j.diagonal - j.with_i);
        const double ceiling = shared->upper[position_of(i)], bottom = shared->lower[position_of(j)];
        const double headroom = ceiling - i.beta, footroom = j.beta - bottom;
        const double best = (i.gradient - j.gradient) / (curvature > 0 ? curvature : MIN_CURVATURE);
        const double move = fmin(best, fmin(headroom, footroom));
        goes_on = is_unsolved && (i.beta + move != i.beta || j.beta - move != j.beta);
        if (goes_on)
            EACH_ITEM {
                gradient[item] -= move * ((double)Ki[item] - Kj[item]);
                if (p == position_of(i))
                    beta[item] = move == headroom ? ceiling : i.beta + move;
                if (p == position_of(j))
                    beta[item] = move == footroom ? bottom : j.beta - move;
                if (p == position_of(i) || p == position_of(j))
                    mark(&freedom, item, beta[item], shared->lower[p], shared->upper[p], settings);
            }
        goes_on = goes_on && ++taken < smaller(pause, problem.most_steps);
    }

    EACH_ITEM {
        result[BETA * width + problem.offset + p] = beta[item];
        result[GRADIENT * width + problem.offset + p] = gradient[item];
    }
    GLOBAL_BARRIER();
    if (is_busy && thread() == 0) {
        steps[worker.problem] = taken;
        if (taken < pause) {
            worker_at(task, BLOCK(x))->problem = -1;
            count_one(&progress->finished);
        }
    }
}
