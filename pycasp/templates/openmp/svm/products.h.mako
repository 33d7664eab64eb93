/* ---- Products ---------------------------------------------------------------------------------
% if product == "direct":
 * out[p][i] = |pivot p - point i|^2, by subtracting first, which loses no digits.
% elif product == "lookup":
 * out[p][i] = dense[pivot p][point i], where a point's norm holds its number.
% elif kernel == "custom":
 * out[p][i] = sum_d term(pivot p[d], point i[d])
% else:
 * out[p][i] = pivot p . point i
% endif
 * Terms are added in the order of the columns, so a value has the same bits whichever point is the
 * pivot, and whatever other pivots there are. The cache and SMO's convergence both rest on that. */

% if product == "sparse":
static void multiply(const Points *x, const int64_t *pivots, int count, const Tile *tile, Line *out)
{
    for (int p = 0; p < count; p++) {
        Line sum = {0};
        for (int64_t k = x->starts[pivots[p]], end = x->starts[pivots[p] + 1]; k < end; k++) {
            const vec *line = line_of(tile, x->columns[k]);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                sum[v] += line[v] * x->values[k];
        }
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            out[p][v] = sum[v];
    }
}
% elif product == "lookup":
static void multiply(const Points *x, const int64_t *pivots, int count, const Tile *tile, Line *out)
{
    for (int p = 0; p < count; p++) {
        const real *row = x->dense + pivots[p] * x->n_features;
        for (int i = 0; i < TILE; i++)
            ((real *)out[p])[i] = row[(int64_t)((real *)tile->norms)[i]];
    }
}
% else:
enum { BLOCK_PIVOTS = ${block.height}, BLOCK_VECTORS = ${block.vectors} };
enum { SLAB = 256 };  /* Columns at a time, so that wide tiles are read from a near cache. */

/* `height` and `width` are constants wherever this is used. */
INLINE void multiply_block(const Points *x, const int64_t *pivots, int height, const Tile *tile,
                           int first, int width, int64_t slab, Line *out)
{
    const int64_t D = features(x), end = smaller(slab + SLAB, D);
    const real *rows[BLOCK_PIVOTS];
    vec sum[BLOCK_PIVOTS][TILE_VECTORS], z[TILE_VECTORS];
    UNROLL for (int p = 0; p < height; p++) {
        rows[p] = x->dense + pivots[p] * D;
        UNROLL for (int v = 0; v < width; v++)
            sum[p][v] = splat(0);
    }
    for (int64_t d = slab; d < end; d++) {
        load_each(line_of(tile, d) + first, width, z);
        UNROLL for (int p = 0; p < height; p++)
            UNROLL for (int v = 0; v < width; v++)
% if product == "direct":
                sum[p][v] += (z[v] - rows[p][d]) * (z[v] - rows[p][d]);
% elif kernel == "custom":
                sum[p][v] += term(z[v], splat(rows[p][d]));
% else:
                sum[p][v] += z[v] * rows[p][d];
% endif
    }
    UNROLL for (int p = 0; p < height; p++)
        UNROLL for (int v = 0; v < width; v++)
            out[p][first + v] = slab ? out[p][first + v] + sum[p][v] : sum[p][v];
}

static void multiply(const Points *x, const int64_t *pivots, int count, const Tile *tile, Line *out)
{
    for (int64_t slab = 0; slab < features(x); slab += SLAB) {
        int p = 0;
        for (; p + BLOCK_PIVOTS <= count; p += BLOCK_PIVOTS)
            for (int v = 0; v * LANES < tile->count; v += BLOCK_VECTORS)
                multiply_block(x, pivots + p, BLOCK_PIVOTS, tile, v, BLOCK_VECTORS, slab, out + p);
        for (; p < count; p++)
            multiply_block(x, pivots + p, 1, tile, 0, TILE_VECTORS, slab, out + p);
    }
}
% endif
