/* ---- Sequential minimal optimisation ----------------------------------------------------------
 * With beta = y alpha, each problem is to
 *
 *   maximise  y.beta - 1/2 beta' K beta,  with  lower <= beta <= upper  and  sum(beta) unchanged.
 *
 * Its gradient is y - K beta. It is solved when no variable that may rise has a gradient more than
 * `tolerance` above one that may fall.
 *
 * Shrinking sets aside the variables that are pressed against a bound. Their gradients fall behind,
 * and are reconstructed before the problem is taken as solved.
 *
 * In LIBSVM's terms, the variables that may rise are I_up, and those that may fall are I_low.
 * `take_step` is select_working_set and the update, `shrink` is do_shrinking, and `catch_up` is
 * reconstruct_gradient. The gradient here is LIBSVM's -y G.
 *
 * A worker solves one problem at a time, in a work space that outlives the launch. It can stop after
 * any step, and the steps depend neither on where it stops nor on what the cache holds. */

enum { FIRST, SECOND, ADAPTIVE };

typedef struct { int64_t group[2], offset, most_steps; } Problem;

typedef struct {
    const Problem *problem;  /* or NULL */
    int64_t n;
    double *beta;
    const double *lower, *upper, *diagonal;
    double *gradient, *synced;  /* The gradient of every position, as it is at these betas. */
    Active active;
    Cache cache;
    /* While some are set aside: rows from the cache, packed to the active variables. */
    real *packed;
    int64_t packed_room, packed_used, *packed_at;

    int64_t i;          /* The next to rise. */
    double least;       /* The least gradient that may fall, as of the last step. */
    int64_t steps, next_review, lag, moved;
    int64_t next_sync;  /* The next position to catch up with, or -1. */
    bool second;        /* Which heuristic is in use, and what each gained when it last was. */
    double gain[2];
    int64_t work;       /* Since the clock was last read. */
} Solver;

typedef struct { Source source; int heuristic; double tolerance, margin, epsilon; } Task;

/* ---- The active variables ------------------------------------------------------------------ */

/* A variable within a margin of a bound counts as being at it. */
INLINE void mark(const Task *task, Solver *s, int64_t k)
{
    const int64_t p = s->active.position[k];
    const double part = task->epsilon * (s->upper[p] - s->lower[p]);
    const double margin = part < task->margin ? part : task->margin;
    s->active.may_rise[k] = s->upper[p] - s->beta[p] > margin ? FREE : BARRED;
    s->active.may_fall[k] = s->beta[p] - s->lower[p] > margin ? FREE : BARRED;
}

/* The first `count` positions and gradients are in place. */
static void set_active(const Task *task, Solver *s, int64_t count)
{
    Active *a = &s->active;
    a->count = count;
    for (int64_t k = 0; k < count; k++) {
        a->diagonal[k] = s->diagonal[a->position[k]];
        s->packed_at[k] = -1;
        mark(task, s, k);
    }
    for (int64_t k = count; k % STRIDE; k++) {
        a->gradient[k] = a->diagonal[k] = 0;
        a->may_rise[k] = a->may_fall[k] = BARRED;
    }
    s->packed_used = 0;
    s->i = choose_rising(*a, false, 0, NULL, NULL);
}

static void activate_all(const Task *task, Solver *s)
{
    for (int64_t p = 0; p < s->n; p++) {
        s->active.position[p] = p;
        s->active.gradient[p] = s->gradient[p];
    }
    set_active(task, s, s->n);
    s->lag = s->moved = 0;
    s->next_sync = -1;
}

static void keep_gradients(Solver *s)
{
    memcpy(s->gradient, s->active.gradient, s->n * sizeof(double));
    memcpy(s->synced, s->beta, s->n * sizeof(double));
}

/* Positive for a variable that could take part in a step. */
INLINE double violation(const Active *a, int64_t k, double least, double most)
{
    const double up = a->gradient[k] - least + a->may_rise[k];
    const double down = most - a->gradient[k] + a->may_fall[k];
    return up > down ? up : down;
}

/* Packing rows again has its cost, so nothing is set aside until a third can be. */
static void shrink(const Task *task, Solver *s)
{
    Active *a = &s->active;
    const double most = a->gradient[s->i], least = s->least;
    int64_t kept = 0;
    for (int64_t k = 0; k < a->count; k++)
        kept += violation(a, k, least, most) >= 0;
    if (kept < 2 || 3 * kept > 2 * a->count)
        return;
    if (a->count == s->n)
        keep_gradients(s);
    for (int64_t k = 0, to = 0; k < a->count; k++)
        if (violation(a, k, least, most) >= 0) {
            a->position[to] = a->position[k];
            a->gradient[to++] = a->gradient[k];
        }
    set_active(task, s, kept);
}

<%include file="active_rows.h.mako"/>

/* ---- Steps --------------------------------------------------------------------------------- */

/* Returns false if the active variables are solved, or are too close to it for a step to tell. */
static bool take_step(const Task *task, Solver *s)
{
    const Active *a = &s->active;
    const int64_t i = s->i;
    if (a->may_rise[i] == BARRED)
        return false;
    if (s->packed_used + 2 * round_up(a->count, STRIDE) > s->packed_room)
        set_active(task, s, a->count);
    const real *Ki = active_row(task, s, i);
    const int64_t j = s->second ? second_order(*a, i, Ki, &s->least) : first_order(*a, &s->least);
    const double slope = a->gradient[i] - a->gradient[j];
    if (!(a->gradient[i] - s->least >= task->tolerance && slope > 0) || a->may_fall[j] == BARRED)
        return false;

    const real *Kj = active_row(task, s, j);
    const int64_t p = a->position[i], q = a->position[j];
    const double curvature = ((double)Ki[i] - Ki[j]) + ((double)Kj[j] - Kj[i]);
    const double headroom = s->upper[p] - s->beta[p], footroom = s->beta[q] - s->lower[q];
    double step = slope / (curvature > 0 ? curvature : MIN_CURVATURE);
    step = step < headroom ? step : headroom;
    step = step < footroom ? step : footroom;
    if (s->beta[p] + step == s->beta[p] && s->beta[q] - step == s->beta[q])
        return false;

    if (a->count < s->n) {
        s->moved += (s->beta[p] == s->synced[p]) + (s->beta[q] == s->synced[q]);
        s->lag += a->count + 64;
    }
    s->beta[p] = step == headroom ? s->upper[p] : s->beta[p] + step;
    s->beta[q] = step == footroom ? s->lower[q] : s->beta[q] - step;
    s->gain[s->second] += step * (slope - step * curvature / 2);
    mark(task, s, i);
    mark(task, s, j);
    s->i = choose_rising(*a, true, step, Ki, Kj);
    s->work += 2 * a->count + 128;
    s->steps++;
    return true;
}

enum { PERIOD = 64, TRIAL_EVERY = 8 };

/* After Catanzaro, Sundaram and Keutzer (2008): use the heuristic that gains more for its cost, and
 * try the other now and then. The cost is counted rather than timed, so that a fit repeats. */
static void adapt(Solver *s)
{
    const double FIRST_ORDER_COST = 0.6;
    const int64_t phase = s->steps / PERIOD % TRIAL_EVERY;
    if (phase == TRIAL_EVERY - 1)
        s->second = !s->second;
    else if (phase == 0)
        s->second = s->gain[1] * FIRST_ORDER_COST >= s->gain[0];
    s->gain[s->second] = 0;
}

/* Unshrinks now and then, so that few steps are spent on an active set that lacks violators. */
static void review(const Task *task, Solver *s)
{
    s->next_review = s->steps + PERIOD;
    if (s->lag > 4 * (s->moved + 8) * s->n)
        s->next_sync = 0;
    else
        shrink(task, s);
}

/* Takes one step, or reconstructs a part of the gradient. Returns false once the problem is finished. */
static bool advance(const Task *task, Solver *s)
{
    if (s->next_sync >= 0)
        catch_up(task, s);
    else if (s->steps < s->problem->most_steps && take_step(task, s)) {
        if (task->heuristic == ADAPTIVE && s->steps % PERIOD == 0)
            adapt(s);
        if (s->steps == s->next_review)
            review(task, s);
    } else if (s->active.count < s->n)
        s->next_sync = 0;
    else
        return false;
    return true;
}
