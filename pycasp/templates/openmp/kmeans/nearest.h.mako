<%namespace file="../product.h.mako" import="product"/>\
/* ---- The nearest centre -----------------------------------------------------------------------
 * With z and c measured from the origin, |z - c|^2 = |z|^2 + (|c|^2 - 2 c.z), which is one
 * multiply-add for each term. That loses digits where a row lies much nearer to its centre than
 * to the origin, and then the tile is done again by subtracting first. A lane is a row. */

enum { BLOCK_CENTRES = ${block.height}, BLOCK_VECTORS = ${block.vectors}, DIRECT_CENTRES = 4 };

/* The most that |z|^2 may be of a row's squared distance. Below it, the centre that is chosen is
 * within about ${"1e-4" if real == "float" else "1e-10"} of the nearest. */
static const real TRUSTED_RATIO = ${"1e3" if real == "float" else "1e6"};

typedef struct {
    const real *points, *origin;
    vec *padded;  /* (M, row_vectors): the points again, each followed by zeros */
    real *terms;  /* (M, D + 1): [-2 c, |c|^2], in the same allocation */
    int64_t count;
    int n_features;
    void *words;  /* For a screen: -2 c in bytes, which count in units of `step`, */
    real step, longest, worst_error;  /* and the greatest length that any has, or has lost. */
} Centres;

typedef struct {
    TileRow weight, least;
    ivec label[TILE_VECTORS];
    const real *rows;
    int n_rows, n_unscreened;  /* The second is how many more tiles go without a screen. */
    void *more;                /* A screen's own rows. */
    TileRow columns[];         /* (D), and then room to gather a tile */
} Work;

INLINE int row_vectors(int D) { return FEATURES(D) / LANES + 1; }

/* It keeps any memory that an earlier call gave `c`. */
static bool expand_centres(Centres *c, real_array points, const real *origin)
{
    const int64_t M = points.rows, D = FEATURES(points.columns), width = row_vectors(D);
    vec *padded = c->padded = c->padded ?: allocate(2 * M * width * sizeof(vec));
    c->points = points.data, c->origin = origin, c->count = M, c->n_features = D;
    c->terms = padded ? (real *)(padded + M * width) : NULL;
    for (int64_t m = 0; padded && m < M; m++) {
        real *terms = c->terms + m * (D + 1), norm = 0;
        padded[(m + 1) * width - 1] = splat(0);
        memcpy(padded + m * width, points.data + m * D, D * sizeof(real));
        for (int d = 0; d < D; d++) {
            const real offset = points.data[m * D + d] - origin[d];
            terms[d] = -2 * offset;
            norm += offset * offset;
        }
        terms[D] = norm;
    }
    return padded;
}

/* Takes, for one vector of rows, any of the n centres from m on that beats the least so far. */
INLINE void keep_nearest(Work *w, int v, lane_int m, int n, vec distances[][BLOCK_VECTORS])
{
    vec least = w->least[v];
    ivec label = w->label[v];
    UNROLL for (int k = 0; k < n; k++) {
        const vec distance = distances[k][v % BLOCK_VECTORS];
        label = if_less(distance, least, (ivec){0} + (m + k), label);
        least = vmin(distance, least);
    }
    w->least[v] = least;
    w->label[v] = label;
}

${product("add_products")}
${product("add_squared_differences", step="sum + (line - x) * (line - x)")}
/* Tries the n centres from m on, against centred columns; n is a constant wherever it is used. */
INLINE void expanded_block(const Centres *c, Work *w, int64_t m, int n)
{
    const int64_t D = FEATURES(c->n_features);
    const real *terms = c->terms + m * (D + 1);
    for (int first = 0; first < TILE_VECTORS; first += BLOCK_VECTORS) {
        const real *rows[BLOCK_CENTRES];
        vec part[BLOCK_CENTRES][BLOCK_VECTORS];
        UNROLL for (int k = 0; k < n; k++) {
            rows[k] = terms + k * (D + 1);
            UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
                part[k][v] = splat(rows[k][D]);
        }
        add_products(n, BLOCK_VECTORS, rows, w->columns[0] + first, TILE_VECTORS, D, part);
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
            keep_nearest(w, first + v, m, n, part);
    }
}

/* The squared distances from a few points to the rows of BLOCK_VECTORS vectors. */
INLINE void direct_block(int D, const TileRow *columns, int first,
                         const real *const points[DIRECT_CENTRES], vec distances[][BLOCK_VECTORS])
{
    UNROLL for (int k = 0; k < DIRECT_CENTRES; k++)
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
            distances[k][v] = splat(0);
    add_squared_differences(DIRECT_CENTRES, BLOCK_VECTORS, points, columns[0] + first, TILE_VECTORS,
                            D, distances);
}

static void start_tile(int D, Work *w)
{
    transpose_tile(w->rows, FEATURES(D), w->columns);
    for (int v = 0; v < TILE_VECTORS; v++) {
        w->least[v] = splat(__builtin_inf());
        w->label[v] = (ivec){0} - 1;
    }
}

static void start_centred_tile(const Centres *c, Work *w)
{
    start_tile(c->n_features, w);
    for (int d = 0; d < FEATURES(c->n_features); d++) {
        const vec origin = splat(c->origin[d]);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            w->columns[d][v] -= origin;
    }
}

/* Returns whether the labels can be trusted. */
static bool label_by_expansion(const Centres *c, Work *w)
{
    const int D = FEATURES(c->n_features);
    TileRow norms = {0};
    start_centred_tile(c, w);
    for (int d = 0; d < D; d++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            norms[v] += w->columns[d][v] * w->columns[d][v];
    for (int64_t m = 0; m < c->count;)
        switch (next_block(c->count - m, BLOCK_CENTRES)) {
% for n in range(block.height, 0, -1):
        case ${n}: expanded_block(c, w, m, ${n}); m += ${n}; break;
% endfor
        }

    ivec trusted[TILE_VECTORS], all = (ivec){0} - 1;
    for (int v = 0; v < TILE_VECTORS; v++)
        all &= trusted[v] = ((norms[v] + w->least[v]) * TRUSTED_RATIO >= norms[v])
                          & (norms[v] + w->least[v] < splat(__builtin_inf()));
    for (int lane = 0; lane < LANES; lane++)
        for (int v = 0; !all[lane] && v < TILE_VECTORS; v++) {
            /* A row that is itself a centre, as seeds are, needs no second look. */
            const int64_t m = w->label[v][lane], i = v * LANES + lane;
            if (!trusted[v][lane]
                && (m < 0 || memcmp(w->rows + i * D, c->points + m * D, D * sizeof(real))))
                return false;
        }
    return true;
}

static void label_directly(const Centres *c, Work *w)
{
    const int D = FEATURES(c->n_features);
    start_tile(D, w);
    for (int64_t m = 0; m < c->count; m += DIRECT_CENTRES) {
        const real *points[DIRECT_CENTRES];
        UNROLL for (int k = 0; k < DIRECT_CENTRES; k++)  /* A repeat of the last cannot beat it. */
            points[k] = c->points + smaller(m + k, c->count - 1) * D;
        for (int first = 0; first < TILE_VECTORS; first += BLOCK_VECTORS) {
            vec distances[DIRECT_CENTRES][BLOCK_VECTORS];
            direct_block(D, w->columns, first, points, distances);
            UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
                keep_nearest(w, first + v, m, DIRECT_CENTRES, distances);
        }
    }
}

% if integer_products:
<%include file="screen.h.mako"/>\
% else:
INLINE int64_t screen_rows(int D, int64_t M) { return 0; }
INLINE bool round_centres(Centres *c) { return true; }
INLINE bool label_by_screen(const Centres *c, Work *w) { return false; }

% endif
static bool prepare_centres(Centres *c, real_array points, const real *origin)
{
    return expand_centres(c, points, origin) && round_centres(c);
}

enum { TILES_BEFORE_RETRY = 15 };

/* With a handful of features, the expansion saves little and is seldom trusted. */
static void find_labels(const Centres *c, Work *w)
{
    if (c->words && w->n_unscreened-- == 0) {
        const bool is_done = label_by_screen(c, w);
        w->n_unscreened = is_done ? 0 : TILES_BEFORE_RETRY;
        if (is_done)
            return;
    }
    if (FEATURES(c->n_features) <= 4 || !label_by_expansion(c, w))
        label_directly(c, w);
}
