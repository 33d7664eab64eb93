/* ---- The cells that are summed ----------------------------------------------------------------
 * cells(z) = [z, products, 1]. The products come in runs: for diagonal covariances one run of
 * squares, and for full ones a run z[j] z[0..j] for each j, which is the lower triangle of z z'. */

enum { FULL = ${int(covariance == "full")} };

INLINE int64_t n_cells(int64_t D) { return D + (FULL ? D * (D + 1) / 2 : D) + 1; }
INLINE int n_runs(int D) { return FULL ? D : 1; }
INLINE int64_t run_start(int64_t D, int64_t j) { return D + j * (j + 1) / 2; }
INLINE int run_length(int D, int j) { return FULL ? j + 1 : D; }

/* A cell is the product of columns j and k of [z, 1]. */
typedef struct { int j, k; } Cell;

/* The cells in order, and then 1s up to `length`. Returns NULL if there is no memory. */
static Cell *list_cells(int D, int64_t length)
{
    Cell *const cells = allocate(length * sizeof(Cell)), *next = cells;
    for (int d = 0; cells && d < D; d++)
        *next++ = (Cell){D, d};
    for (int j = 0; cells && j < n_runs(D); j++)
        for (int d = 0; d < run_length(D, j); d++)
            *next++ = (Cell){FULL ? j : d, d};
    while (cells && next < cells + length)
        *next++ = (Cell){D, D};
    return cells;
}

/* ---- The mixtures of one launch ------------------------------------------------------------ */

/* A row of terms. It goes on with origin (D), shift (D) and scale. */
enum { BIAS, CUTOFF, FAR, ORIGIN };

typedef struct {
    const real *terms, *centre;  /* The centre is the near components' origin. */
    int64_t first;               /* its first component's number among all of them */
    int64_t n_components, n_far;
    int n_features;
} Mixture;

INLINE const real *terms_of(const Mixture *g, int64_t m)
{
    const int64_t D = FEATURES(g->n_features);
    return g->terms + m * (ORIGIN + 2 * D + (FULL ? D * D : D));
}

INLINE bool is_far(const Mixture *g, int64_t m) { return g->n_far && terms_of(g, m)[FAR]; }

/* How many near components from m on to take as a block: `most` or fewer, and 0 if m is far. */
INLINE int near_block(const Mixture *g, int64_t m, int most)
{
    const int wanted = next_block(g->n_components - m, most);
    for (int n = 0; g->n_far && n < wanted; n++)
        if (is_far(g, m + n))
            return n;
    return wanted;
}

typedef struct {
    const real *x;
    const Job *jobs;
    real_array weights;
    const real *given;  /* (rows, M) posteriors, unless they are to be worked out */
    double *sums;
    Mixture *mixtures;
    int64_t most_components;
    int n_features;
    Slices slices;
    struct Work *works;
    Cell *cells;
} Pass;

static void find_mixtures(Pass *pass, int64_t n_jobs, real_array terms)
{
    for (int64_t job = 0, first = 0; pass->mixtures && job < n_jobs; job++) {
        const real *own = terms.data + first * terms.columns;
        Mixture g = {own, own + ORIGIN, first, pass->jobs[job].n_components, 0, pass->n_features};
        for (int64_t m = 0; m < g.n_components; m++)
            if (terms_of(&g, m)[FAR])
                g.n_far++;
            else
                g.centre = terms_of(&g, m) + ORIGIN;
        pass->mixtures[job] = g;
        pass->most_components = larger(pass->most_components, g.n_components);
        first += g.n_components;
    }
}

/* Slices the first n_sliced jobs. Returns false if there is no memory; `finish` is due anyway. */
static bool start(Pass *pass, int threads, index_array intervals, int64_t offset, int64_t n_sliced,
                  int64_t longest, int64_t n_jobs, real_array terms, int D)
{
    const int64_t work = 2 * n_cells(D) * n_jobs / n_sliced;
    pass->n_features = D;
    pass->slices = cut_into_slices(threads, intervals, offset, pass->jobs, n_sliced, longest, work);
    pass->mixtures = allocate(n_jobs * sizeof(Mixture));
    find_mixtures(pass, n_jobs, terms);
    return pass->slices.each && pass->mixtures;
}

static int finish(Pass *pass, bool done)
{
    free(pass->slices.each);
    free(pass->mixtures);
    free(pass->works);
    free(pass->cells);
    return done ? DONE : NO_MEMORY;
}

/* ---- The work space for one tile ----------------------------------------------------------- */

typedef struct __attribute__((aligned(CACHE_LINE))) Work {
    TileRow weight, least, normaliser, score;
    TileRow *columns;  /* (D): the tile transposed, so that a lane is a row */
    TileRow *centred;  /* (D + 1): the columns less an origin, and then a column of 1s */
    TileRow *table;    /* (M): costs, then posteriors that are not yet normalised */
    const real *rows;  /* (TILE, D): in x, or else in `spare` */
    real *spare;
    void *more;        /* what the sums need besides */
    int n_rows;
} Work;

/* n work spaces in one allocation, or NULL. */
static Work *make_works(const Pass *pass, int64_t n, int64_t more_bytes)
{
    const int64_t D = FEATURES(pass->n_features), M = pass->most_components;
    const int64_t reals = TILE * (3 * D + 1 + M) + LANES;
    const int64_t before_more = round_up(reals * sizeof(real), CACHE_LINE);
    const int64_t bytes = before_more + round_up(more_bytes, CACHE_LINE);
    Work *works = allocate(n * (sizeof(Work) + bytes));
    for (int64_t i = 0; works && i < n; i++) {
        Work *w = works + i;
        w->columns = (TileRow *)((char *)(works + n) + i * bytes);
        w->centred = w->columns + D;
        w->table = w->centred + D + 1;
        w->spare = (real *)(w->table + M);
        w->more = (char *)w->columns + before_more;
        for (int v = 0; v < TILE_VECTORS; v++)
            w->centred[D][v] = splat(1);
    }
    return works;
}

/* Moves the slice on by one tile, and puts that tile's rows, columns and weights in w. */
static void take_tile(const Pass *pass, Slice *slice, Work *w)
{
    const int D = FEATURES(pass->n_features);
    w->n_rows = smaller(TILE, slice->end - slice->position);
    next_weights(slice, pass->weights, w->weight);
    w->rows = next_tile(slice, pass->x, D, w->spare);
    transpose_tile(w->rows, D, w->columns);
}

static void centre_columns(const Mixture *g, Work *w, const real *origin)
{
    const TileRow *restrict columns = w->columns;
    TileRow *restrict centred = w->centred;
    for (int d = 0; d < FEATURES(g->n_features); d++) {
        const vec value = splat(origin[d]);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            centred[d][v] = columns[d][v] - value;
    }
}
