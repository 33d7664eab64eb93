/* ---- Points and tiles -------------------------------------------------------------------------
 * Kernel values are worked out between a few points, the pivots, and a tile of other points. A
 * tile is transposed, so that a lane is a point, and a pivot's numbers are broadcast. */

/* `dense` is (N, D), or (0, D) where only CSR is wanted. Its row i is also the values[k] in the
 * columns[k], for starts[i] <= k < starts[i + 1], where the product is sparse. */
typedef struct {
    const real *dense;
    const int64_t *starts, *columns;
    const real *values;
    const real *norms;  /* |x|^2 */
    int64_t n_features;
} Points;

#define POINTS(x) ((Points){x.data, x##_starts.data, x##_columns.data, x##_values.data, \
                            x##_norms.data, x.columns})

INLINE int64_t features(const Points *x) { return ${0 if product == "lookup" else n_features or "x->n_features"}; }

enum { TILE_VECTORS = 8, TILE = TILE_VECTORS * LANES };
typedef vec Line[TILE_VECTORS];  /* one number for each point of a tile */

/* Lanes past the count hold numbers that do no harm. */
typedef struct {
    Line *norms, *lines;
% if csr:
    /* Only the columns that these points use have a line. The others share line 0, of zeros. */
    int32_t *line_of;
    int64_t *column_of, n_lines;
% endif
    int count;
} Tile;

static void fill_norms(Tile *tile, const Points *x, const int64_t *members, int count)
{
    tile->count = count;
    for (int i = 0; i < TILE; i++)
        ((real *)tile->norms)[i] = x->norms[members[smaller(i, count - 1)]];
}

% if csr:
/* Room for a tile of any of the members. Returns false if there is none; free it either way. */
static bool allocate_tile(Tile *tile, const Points *x, index_array members)
{
    int64_t longest = 0;
    for (const int64_t *i = members.data; i < members.data + members.rows; i++)
        longest = larger(longest, x->starts[*i + 1] - x->starts[*i]);
    const int64_t most = 1 + smaller(features(x), TILE * longest);
    *tile = (Tile){.norms = allocate((1 + most) * sizeof(Line) + most * sizeof(int64_t)),
                   .line_of = calloc(features(x), sizeof(int32_t)), .n_lines = 1};
    if (!tile->norms || !tile->line_of)
        return false;
    tile->lines = memset(tile->norms + 1, 0, sizeof(Line));
    tile->column_of = (int64_t *)(tile->lines + most);
    return true;
}

static void free_tile(Tile *tile)
{
    free(tile->norms);
    free(tile->line_of);
}

static void fill_tile(Tile *tile, const Points *x, const int64_t *members, int count)
{
    fill_norms(tile, x, members, count);
    while (tile->n_lines > 1)
        tile->line_of[tile->column_of[--tile->n_lines]] = 0;
    for (int i = 0; i < count; i++)
        for (int64_t k = x->starts[members[i]]; k < x->starts[members[i] + 1]; k++) {
            int32_t *line = tile->line_of + x->columns[k];
            if (!*line) {
                *line = tile->n_lines++;
                tile->column_of[*line] = x->columns[k];
                memset(tile->lines[*line], 0, sizeof(Line));
            }
            ((real *)tile->lines[*line])[i] = x->values[k];
        }
}

INLINE const vec *line_of(const Tile *tile, int64_t d) { return tile->lines[tile->line_of[d]]; }
% else:
/* A dense tile is D + 1 lines. */
INLINE Tile tile_at(Line *lines, int count)
{
    return (Tile){lines, lines ? lines + 1 : NULL, count};
}

static bool allocate_tile(Tile *tile, const Points *x, index_array members)
{
    *tile = tile_at(allocate((features(x) + 1) * sizeof(Line)), 0);
    return tile->norms;
}

static void free_tile(Tile *tile) { free(tile->norms); }

static void fill_tile(Tile *tile, const Points *x, const int64_t *members, int count)
{
    const int64_t D = features(x);
    fill_norms(tile, x, members, count);
    for (int v = 0; v < TILE_VECTORS; v++) {
        const real *rows[LANES];
        for (int i = 0; i < LANES; i++)
            rows[i] = x->dense + members[smaller(v * LANES + i, count - 1)] * D;
        for (int64_t d = 0; D < LANES && d < D; d++)
            for (int i = 0; i < LANES; i++)
                tile->lines[d][v][i] = rows[i][d];
        for (int64_t next = 0; D >= LANES && next < D; next += LANES) {
            const int64_t d = smaller(next, D - LANES);  /* The last square overlaps. */
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++)
                square[i] = load(rows[i] + d);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++)
                tile->lines[d + i][v] = square[i];
        }
    }
}

INLINE const vec *line_of(const Tile *tile, int64_t d) { return tile->lines[d]; }
% endif
