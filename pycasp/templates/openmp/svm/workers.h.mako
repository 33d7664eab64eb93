<%namespace file="arguments.mako" import="points"/>\
/* ---- Workers ------------------------------------------------------------------------------- */

#include <time.h>

enum { BETA, GRADIENT, LOWER, UPPER, DIAGONAL };  /* The rows of `start`. `result` has two. */

typedef struct { int64_t finished, launches, claimed; } Progress;

INLINE char *aligned(void *p) { return (char *)p + -(uintptr_t)p % CACHE_LINE; }

INLINE void *carve(char **space, int64_t words)
{
    void *part = *space;
    *space += round_up(words * 8, CACHE_LINE);
    return part;
}

/* Lays a problem out in the space up to `end`. Returns false if there is too little. */
static bool begin(const Task *task, Solver *s, char *end, const Problem *problem,
                  double_array start, double_array result)
{
    const int64_t *groups = task->source.groups, a = problem->group[0], b = problem->group[1];
    const int64_t n_a = groups[a + 1] - groups[a], n = n_a + groups[b + 1] - groups[b];
    const int64_t stride = round_up(n, larger(STRIDE, CACHE_LINE / sizeof(real)));
    const double *given = start.data + problem->offset;
    *s = (Solver){
        .problem = problem, .n = n, .beta = result.data + problem->offset,
        .lower = given + LOWER * start.columns, .upper = given + UPPER * start.columns,
        .diagonal = given + DIAGONAL * start.columns,
        .active.index_mask = (2LL << (63 - __builtin_clzll(stride - 1))) - 1,
        .cache = {.group = {a, b}, .size = {n_a, n - n_a}, .stride = stride},
        .next_review = PERIOD, .second = task->heuristic != FIRST,
    };
    const int64_t *members = task->source.members;
    s->cache.is_doubled =
        2 * n_a == n && !memcmp(members + groups[a], members + groups[b], n_a * sizeof(int64_t));
    char *space = aligned(s + 1);
% for name in "gradient synced packed_at active.position active.gradient active.diagonal active.may_rise active.may_fall cache.slot_of cache.owner cache.last_use".split():
    s->${name} = carve(&space, stride);
% endfor
    const int64_t n_rows = (end - space) / (stride * (int64_t)sizeof(real));
    if (n_rows < 8)
        return false;
    s->cache.rows = (real *)space;
    s->cache.n_slots = smaller(n, n_rows - n_rows / 4);
    s->packed = s->cache.rows + s->cache.n_slots * stride;
    s->packed_room = (n_rows - s->cache.n_slots) * stride;

    memcpy(s->beta, given + BETA * start.columns, n * sizeof(double));
    for (int64_t p = 0; p < stride; p++) {
        s->gradient[p] = p < n ? given[GRADIENT * start.columns + p] : 0;
        s->cache.slot_of[p] = -1;
    }
    activate_all(task, s);
    first_order(s->active, &s->least);
    return true;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* Returns true if the problem is finished, and false if the time is up. */
static bool solve_until(const Task *task, Solver *s, double deadline)
{
    while (advance(task, s))
        if (s->work > 100000) {
            s->work = 0;
            if (now() > deadline)
                return false;
        }
    return true;
}

/* Goes on with the problems for about `seconds`, and counts the finished ones in progress[0].
 *
 * start (5, positions) and result (2, positions) hold each problem from its offset on, and steps
 * (problems) is what each took. progress (3) starts as zeros, and so does shared_index
 * (1 + members), which may go on to other problems with `shared`. tiles and works (workers, words)
 * are work space. */
EXPORT int svm_solve(
    int threads, double gamma, double coef0, int64_t degree,
    ${points("x")},
    index_array members, index_array groups, index_array problems, double_array start,
    int heuristic, double tolerance, double margin, double epsilon, int batch, double seconds,
    ${real}_array tiles, ${real}_array shared, index_array shared_index, index_array works,
    index_array progress, double_array result, index_array steps)
{
    const double deadline = now() + seconds;
    const int workers = works.rows, helpers = workers == 1 ? threads : 1;
    Progress *done = (Progress *)progress.data;
    Task all = {{{gamma, coef0, degree}, POINTS(x), members.data, groups.data, batch, helpers, NULL,
                 shared.data, shared.rows, shared_index.data, shared_index.data + 1},
                heuristic, tolerance, margin, epsilon};
    const bool is_first = !done->launches++;
% if not csr:
    all.source.tiles = (Line *)aligned(tiles.data);
    if (is_first)
        pack_tiles(&all.source, groups.rows - 1, threads);
% endif
    bool failed = false;

    #pragma omp parallel for num_threads(smaller(threads, workers)) reduction(|| : failed)
    for (int worker = 0; worker < workers; worker++) {
        int64_t *space = works.data + worker * works.columns;
        Solver *s = (Solver *)space;
        Task task = all;
        if (is_first)
            s->problem = NULL;
% if csr:
        Tile own[helpers];
        task.source.tiles = own;
        for (int helper = 0; helper < helpers; helper++)
            failed |= !allocate_tile(own + helper, &task.source.x, members);
% endif
        while (!failed) {
            if (!s->problem) {
                const int64_t next = __atomic_fetch_add(&done->claimed, 1, __ATOMIC_RELAXED);
                if (next >= problems.rows)
                    break;
                const Problem *problem = (const Problem *)problems.data + next;
                failed = !begin(&task, s, (char *)(space + works.columns), problem, start, result);
            }
            if (failed || !solve_until(&task, s, deadline))
                break;
            memcpy(s->beta + result.columns, s->active.gradient, s->n * sizeof(double));
            steps.data[s->problem - (const Problem *)problems.data] = s->steps;
            s->problem = NULL;
            __atomic_fetch_add(&done->finished, 1, __ATOMIC_RELAXED);
        }
% if csr:
        for (int helper = 0; helper < helpers; helper++)
            free_tile(own + helper);
% endif
    }
    return failed ? NO_MEMORY : DONE;
}
