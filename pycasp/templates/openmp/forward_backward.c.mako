/* The forward-backward algorithm, for sequences that lie end to end in x (N, M K).
 *
 *   b[t, k]     = sum_m exp(x[t, m K + k])
 *   alpha[t, k] = b[t, k] sum_j alpha[t - 1, j] a[j, k],       alpha[0, k] = b[0, k] first[k]
 *   beta[t, j]  = sum_k a[j, k] b[t + 1, k] beta[t + 1, k],    beta[last, j] = final[j]
 *
 * The graph has S nodes, and node s emits as the state owners[s]. The first K are the states
 * themselves, and any others spell out minimum durations. `a` is a list of edges, so zeros cost nothing.
 *
 * Scaling each row would lose a state that falls 700 nats behind and then catches up, as states of
 * a left-to-right model do. Logarithms would cost an exp for each edge. So every number has an
 * exponent of its own, in a second double. A lane is a node, and a thread takes whole sequences. */

<%include file="arrays.h.mako"/>
<%include file="vector.h.mako"/>

/* ---- Numbers of any size: mantissa 2^exponent -------------------------------------------------- */

typedef struct { vec mantissa, exponent; } Scaled;

#define NONE -0x1p900  /* The exponent of 0. Several can be added without overflow. */
#define WHOLE 0x1.8p52
#define LOG2_E 1.4426950408889634
#define LN_2 0.6931471805599453

/* 2^n, for a whole n up to 1000. It is 0 long before products with it would be subnormal and slow. */
INLINE vec power_of_2(vec n) { return keep(n > -400, (vec)((bits)(n + (WHOLE + 1023)) << 52)); }

/* With a mantissa from 1 to 2. */
INLINE Scaled normalised(vec mantissa, vec exponent)
{
    const vec own = (vec)((bits)mantissa >> 52 | (bits)splat(0x1p52)) - (0x1p52 + 1023);
    const vec fraction = (vec)((bits)mantissa << 12 >> 12 | (bits)splat(1));
    const ivec is_some = mantissa > 0;
    return (Scaled){keep(is_some, fraction), (vec)choose(is_some, (ivec)(exponent + own), (ivec)splat(NONE))};
}

/* At row t. Mantissas drift little in a few rows, and an exponent that waits for none is quicker. */
INLINE Scaled times(Scaled a, Scaled b, int64_t t)
{
    const Scaled product = {a.mantissa * b.mantissa, a.exponent + b.exponent};
    return t % 4 ? product : normalised(product.mantissa, product.exponent);
}

INLINE Scaled exp_of(vec x)
{
    const vec y = x * LOG2_E, n = y + WHOLE - WHOLE;
    const vec f = keep(y > -0x1p50, y - n);  /* Beyond that, y has no digits left for a fraction. */
    return (Scaled){keep(y > NONE, fractional_power_of_2(f)), vmax(n, splat(NONE))};
}

/* One node's number, in every lane. */
INLINE Scaled spread(const Scaled *all, uint64_t s)
{
    const double *own = (const double *)(all + s / LANES) + s % LANES;
    return (Scaled){splat(own[0]), splat(own[LANES])};
}

/* ---- The graph, in one direction --------------------------------------------------------------- */

/* The edges from one node into the nodes of one vector. In a sparse graph, such as a chain, the edges
 * that come from each node itself or from its neighbour on one side also make a fan. */
typedef struct { Scaled weight; int64_t source, edges[LANES]; } Fan;
typedef struct { Fan *fans; int64_t *starts; } Graph;  /* Vector v has the fans from starts[v]. */
enum { BELOW = -3, ITSELF, ABOVE, N_DIAGONALS = 3, EDGES_IF_SPARSE = 3 /* for a node */ };

INLINE Scaled sources(const Scaled *all, int64_t v, int64_t n_vectors, int64_t source)
{
    if (n_vectors == 1 || source >= 0)
        return spread(all, source);
% for name, a, b, first in [("BELOW", "v - (v > 0)", "v", lanes - 1), ("ABOVE", "v", "v + (v + 1 < n_vectors)", 1)]:
<% places = ", ".join(str(first + lane) for lane in range(lanes)) %>\
    if (source == ${name}) {
        const Scaled a = all[${a}], b = all[${b}];
        return (Scaled){SHUFFLE(a.mantissa, b.mantissa, ${places}), SHUFFLE(a.exponent, b.exponent, ${places})};
    }
% endfor
    return all[v];
}

static int by_key(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* Column `to` of edges (E, 2) has the destinations. Its `fans` are NULL if there is no memory. */
static Graph make_graph(index_array edges, const double *logs, int to, int64_t n_vectors)
{
    const int64_t E = edges.rows, n_keys = n_vectors * LANES + N_DIAGONALS;
    const bool is_sparse = n_vectors > 1 && E <= EDGES_IF_SPARSE * n_vectors * LANES;
    int64_t *starts = calloc(n_vectors + 1 + 2 * E, sizeof(int64_t)), n = 0;
    if (!starts)
        return (Graph){NULL, NULL};
    int64_t (*order)[2] = (void *)(starts + n_vectors + 1);
    for (int64_t e = 0; e < E; e++) {
        const int64_t node = edges.data[2 * e + to], source = edges.data[2 * e + !to], apart = source - node;
        const int64_t own = is_sparse && -1 <= apart && apart <= 1 ? ITSELF + apart : source;
        order[e][0] = node / LANES * n_keys + own + N_DIAGONALS, order[e][1] = e;
    }
    qsort(order, E, sizeof *order, by_key);
    for (int64_t k = 0; k < E; k++)
        starts[order[k][0] / n_keys + 1] += !k || order[k][0] != order[k - 1][0];
    for (int64_t v = 0; v < n_vectors; v++)
        starts[v + 1] += starts[v];
    Fan *fans = allocate(starts[n_vectors] * sizeof(Fan));
    for (int64_t k = 0; fans && k < E; n++) {
        vec own = splat(-__builtin_inf());
        memset(fans[n].edges, -1, sizeof fans[n].edges);
        for (const int64_t key = order[k][0]; k < E && order[k][0] == key; k++) {
            const int64_t e = order[k][1], lane = edges.data[2 * e + to] % LANES;
            own[lane] = logs[e], fans[n].edges[lane] = e, fans[n].source = key % n_keys - N_DIAGONALS;
        }
        fans[n].weight = exp_of(own);
    }
    return (Graph){fans, starts};
}

/* The sum over the edges into vector v, not yet normalised. It leaves each fan's term in `terms`. */
INLINE Scaled follow(Graph graph, int64_t v, int64_t V, const Scaled *from, vec *terms)
{
    Scaled sum = {splat(0), splat(NONE)};
    for (int64_t f = graph.starts[v]; f < graph.starts[v + 1]; f++)
        sum.exponent = vmax(sum.exponent, graph.fans[f].weight.exponent + sources(from, v, V, graph.fans[f].source).exponent);
    for (int64_t f = graph.starts[v]; f < graph.starts[v + 1]; f++) {
        const Scaled a = graph.fans[f].weight, b = sources(from, v, V, graph.fans[f].source);
        const vec term = a.mantissa * b.mantissa * power_of_2(a.exponent + b.exponent - sum.exponent);
        sum.mantissa += term;
        if (terms)
            terms[f] = term;
    }
    return sum;
}

/* ---- One sequence ------------------------------------------------------------------------------ */

/* Alphas are kept for a stretch of so many rows, and worked out again for each earlier stretch. */
enum { STRETCH = 256 };

typedef struct {
    Graph forward, backward;
    const Scaled *first, *final;
    const int64_t *owners;
    const double *end;  /* of x */
    int64_t K, M, S, n_vectors, n_state_vectors;
} Model;

typedef struct {
    Scaled *alphas, *emitted;  /* For each row of a stretch, */
    vec *shares;               /* as are each part's shares of b. */
    Scaled *marks;             /* The alphas of the last row of every stretch. */
    Scaled *parts, *ahead, *next;
    vec *gamma, *terms, *counts;
} Work;

/* Vector v of the K numbers at x, and then -inf. */
INLINE vec some_states(const Model *g, const double *x, int64_t v)
{
    vec found = splat(0);
    if ((x += v * LANES) + LANES <= g->end)
        found = load(x);
    else
        memcpy(&found, x, (g->end - x) * sizeof(double));
    return (vec)choose(lane_numbers() < g->K - v * LANES, (ivec)found, (ivec)splat(-__builtin_inf()));
}

/* Fills in b and the shares for n rows, less each row's greatest x. It returns the sum of those. */
INLINE double emit(const Model *g, const Work *w, const double *x, int64_t n)
{
    const int64_t V = g->n_state_vectors, M = g->M;
    double taken_out = 0;
    for (int64_t t = 0; t < n; t++, x += M * g->K) {
        Scaled *const b = w->emitted + t * g->n_vectors;
        vec best = splat(-0x1p1000);
        for (int64_t m = 0; m < M; m++)
            for (int64_t v = 0; v < V; v++)
                best = vmax(best, some_states(g, x + m * g->K, v));
% for apart in [n for n in (4, 2, 1) if n < lanes]:
        best = vmax(best, SHUFFLE(best, best, ${", ".join(str(lane ^ apart) for lane in range(lanes))}));
% endfor
        taken_out += best[0];
        for (int64_t v = 0; v < V && M == 1; v++)
            b[v] = exp_of(some_states(g, x, v) - best);
        for (int64_t v = 0; v < V && M > 1; v++) {
            Scaled sum = {splat(0), splat(NONE)};
            for (int64_t m = 0; m < M; m++)
                sum.exponent = vmax(sum.exponent, (w->parts[m] = exp_of(some_states(g, x + m * g->K, v) - best)).exponent);
            for (int64_t m = 0; m < M; m++)
                sum.mantissa += w->parts[m].mantissa *= power_of_2(w->parts[m].exponent - sum.exponent);
            const vec unit = keep(sum.mantissa > 0, 1 / sum.mantissa);
            for (int64_t m = 0; m < M; m++)
                w->shares[(t * M + m) * V + v] = w->parts[m].mantissa * unit;
            b[v] = sum;
        }
        for (int64_t v = V; v < g->n_vectors; v++)
            b[v] = (Scaled){splat(0), splat(NONE)};
        for (int64_t s = g->K; s < g->S; s++) {
            const Scaled own = spread(b, g->owners[s]);
            b[s / LANES].mantissa[s % LANES] = own.mantissa[0], b[s / LANES].exponent[s % LANES] = own.exponent[0];
        }
    }
    return taken_out;
}

/* Fills in the alphas of n rows. `before` are those of the row before, or NULL. */
INLINE double go_forward(const Model *g, const Work *w, const double *x, int64_t n, const Scaled *before)
{
    const double taken_out = emit(g, w, x, n);
    for (int64_t t = 0, V = g->n_vectors; t < n; before = w->alphas + t++ * V)
        for (int64_t v = 0; v < V; v++)
            w->alphas[t * V + v] = times(before ? follow(g->forward, v, V, before, NULL) : g->first[v], w->emitted[t * V + v], t);
    return taken_out;
}

/* Writes the posteriors of those rows, from the last. w->ahead is b beta for the row after, if any. */
INLINE void go_backward(const Model *g, Work *w, int64_t n, bool is_last, Scaled total, double *posteriors)
{
    const int64_t K = g->K, M = g->M, V = g->n_state_vectors;
    const vec unit = 1 / total.mantissa;
    for (int64_t t = n - 1; t >= 0; t--, is_last = false) {
        const Scaled *alpha = w->alphas + t * g->n_vectors, *b = w->emitted + t * g->n_vectors;
        for (int64_t v = 0; v < g->n_vectors; v++) {
            const Scaled beta = is_last ? g->final[v] : follow(g->backward, v, g->n_vectors, w->ahead, w->terms);
            const vec exponent = vmin(alpha[v].exponent + beta.exponent - total.exponent, splat(1000));
            const vec share = alpha[v].mantissa * unit * power_of_2(exponent);
            for (int64_t f = g->backward.starts[v]; !is_last && f < g->backward.starts[v + 1]; f++)
                w->counts[f] += w->terms[f] * share;
            w->gamma[v] = beta.mantissa * share, w->next[v] = times(beta, b[v], t);
        }
        Scaled *const swapped = w->ahead;
        w->ahead = w->next, w->next = swapped;

        for (int64_t s = K; s < g->S; s++)
            ((double *)w->gamma)[g->owners[s]] += ((double *)w->gamma)[s];
        for (int64_t m = 0; m < M; m++)
            for (int64_t v = 0; v < V; v++) {
                const vec own = M == 1 ? w->gamma[v] : w->gamma[v] * w->shares[(t * M + m) * V + v];
                UNROLL for (int lane = 0; lane < LANES; lane++)
                    if (lane < K - v * LANES)
                        posteriors[(t * M + m) * K + v * LANES + lane] = own[lane];
            }
    }
}

/* Returns the log-likelihood. `posteriors` may be NULL, or x itself. */
INLINE double visit(const Model *g, Work *w, const double *x, int64_t n, double *posteriors)
{
    const int64_t V = g->n_vectors, width = g->M * g->K, last = (n - 1) / STRETCH;
    double taken_out = 0;
    for (int64_t s = 0; s <= last; s++) {
        const int64_t length = smaller(n - s * STRETCH, STRETCH);
        taken_out += go_forward(g, w, x + s * STRETCH * width, length, s ? w->marks + (s - 1) * V : NULL);
        memcpy(w->marks + s * V, w->alphas + (length - 1) * V, V * sizeof(Scaled));
    }
    double exponent = NONE, mantissa = 0;
    for (int64_t v = 0; v < V; v++) {
        w->next[v] = times(w->marks[last * V + v], g->final[v], 0);
        for (int lane = 0; lane < LANES; lane++)
            exponent = w->next[v].exponent[lane] > exponent ? w->next[v].exponent[lane] : exponent;
    }
    for (int64_t v = 0; v < V; v++)
        mantissa += sum_of_lanes(w->next[v].mantissa * power_of_2(w->next[v].exponent - exponent));
    for (int64_t s = last; posteriors && mantissa > 0 && s >= 0; s--) {
        const int64_t first = s * STRETCH * width, length = smaller(n - s * STRETCH, STRETCH);
        if (s < last)
            go_forward(g, w, x + first, length, s ? w->marks + (s - 1) * V : NULL);
        go_backward(g, w, length, s == last, (Scaled){splat(mantissa), splat(exponent)}, posteriors + first);
    }
    return __builtin_log(mantissa) + exponent * LN_2 + taken_out;
}

/* A model of one vector is worth loops of its own, which the compiler flattens. */
static double visit_by_size(Model g, Work w, const double *x, int64_t n, double *posteriors)
{
    if (g.n_vectors > 1)
        return visit(&g, &w, x, n, posteriors);
    g.n_vectors = g.n_state_vectors = 1;
    return visit(&g, &w, x, n, posteriors);
}

/* Sequence i has the rows from bounds[i] to bounds[i + 1], and its log-likelihood goes to totals[i].
 * `logs` are those of the edges' probabilities, and `ends` (2, S) those of `first` and `final`.
 *
 * Unless they are empty, posteriors (N, M K) get those of each state's parts, and may be x itself.
 * The sequences are dealt out to the rows of counts (groups, E), which get each edge's expected uses. */
EXPORT int forward_backward(
    int threads, double_array x, index_array bounds, int64_t n_states, index_array owners,
    index_array edges, double_array logs, double_array ends, double_array totals,
    double_array posteriors, double_array counts)
{
    const int64_t S = owners.rows, V = round_up(S, LANES) / LANES, n_sequences = totals.rows;
    Scaled *const limits = allocate(2 * V * sizeof(Scaled));
    const Model g = {make_graph(edges, logs.data, 1, V), make_graph(edges, logs.data, 0, V), limits, limits ? limits + V : NULL,
                     owners.data, x.data + x.rows * x.columns, n_states, x.columns / n_states, S, V, round_up(n_states, LANES) / LANES};
    const bool is_ready = limits && g.forward.fans && g.backward.fans;
    for (int64_t k = 0; is_ready && k < 2 * V; k++) {
        vec own;
        for (int64_t lane = 0, s = k % V * LANES; lane < LANES; lane++, s++)
            own[lane] = s < S ? ends.data[k / V * S + s] : -__builtin_inf();
        limits[k] = exp_of(own);
    }
    int64_t longest = 0;
    for (int64_t i = 0; i < n_sequences; i++)
        longest = larger(longest, bounds.data[i + 1] - bounds.data[i]);

    int status = is_ready ? DONE : NO_MEMORY;
    #pragma omp parallel for schedule(dynamic) num_threads(smaller(threads, counts.rows)) reduction(| : status)
    for (int64_t group = 0; group < (is_ready ? counts.rows : 0); group++) {
        const int64_t n_fans = g.backward.starts[V], n_parts = g.M * g.n_state_vectors;
        const int64_t n_rows = smaller(longest, STRETCH), n_marks = longest / STRETCH + 1;
        const int64_t n_scaled = (2 * n_rows + n_marks + 2) * V + g.M;
        Work w = {allocate(n_scaled * sizeof(Scaled) + (n_rows * n_parts + V + 2 * n_fans) * sizeof(vec))};
        if (!w.alphas) {
            status = NO_MEMORY;
            continue;
        }
        w.emitted = w.alphas + n_rows * V, w.marks = w.emitted + n_rows * V, w.ahead = w.marks + n_marks * V;
        w.next = w.ahead + V, w.parts = w.next + V, w.shares = (vec *)(w.parts + g.M);
        w.gamma = w.shares + n_rows * n_parts, w.terms = w.gamma + V, w.counts = w.terms + n_fans;
        memset(w.counts, 0, n_fans * sizeof(vec));

        for (int64_t i = group; i < n_sequences; i += counts.rows) {
            const int64_t first = bounds.data[i] * x.columns, n = bounds.data[i + 1] - bounds.data[i];
            totals.data[i] = visit_by_size(g, w, x.data + first, n, posteriors.rows ? posteriors.data + first : NULL);
        }
        for (int64_t f = 0; f < n_fans; f++)
            for (int lane = 0; lane < LANES; lane++)
                if (g.backward.fans[f].edges[lane] >= 0)
                    counts.data[group * counts.columns + g.backward.fans[f].edges[lane]] = w.counts[f][lane];
        free(w.alphas);
    }
    free(limits);
    free(g.forward.fans), free(g.forward.starts), free(g.backward.fans), free(g.backward.starts);
    return status;
}
