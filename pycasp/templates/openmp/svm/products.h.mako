<%namespace name="shared" file="../product.h.mako"/>\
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
 * pivot, and whatever other pivots there are. The cache and SMO's convergence both depend on that. */

enum { CHUNK = 48 };  /* Pivots at a time. */

% if product == "sparse":
/* Adds one pivot's terms from k on, as far as column `stop`, and returns where it got to. */
INLINE int64_t add_slab(const Points *x, int64_t k, int64_t end, int64_t stop, const Tile *tile,
                        Line out)
{
    Line sum;
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sum[v] = out[v];
    for (; k < end && x->columns[k] < stop; k++) {
        const vec *line = line_of(tile, x->columns[k]);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            sum[v] += line[v] * x->values[k];
    }
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        out[v] = sum[v];
    return k;
}

/* Where the pivots share many columns, they all take one slab of the tile while it is near. */
static void multiply(const Points *x, const int64_t *pivots, int count, const Tile *tile, Line *out)
{
    const int64_t D = features(x), SLAB = (24 << 10) / sizeof(Line), MIN_TERMS = 6;
    int64_t next[CHUNK], n_terms = 0;
    for (int p = 0; p < count; p++)
        n_terms += x->starts[pivots[p] + 1] - (next[p] = x->starts[pivots[p]]);
    const bool pays = D > 4 * SLAB && n_terms > 2 * D && n_terms * SLAB > MIN_TERMS * count * D;
    memset(out, 0, count * sizeof(Line));
    for (int64_t start = 0, width = pays ? SLAB : D; start < D; start += width)
        for (int p = 0; p < count; p++)
            next[p] = add_slab(x, next[p], x->starts[pivots[p] + 1], start + width, tile, out[p]);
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

<%
    step = "sum + term(line, splat(x))" if kernel == "custom" else "sum + line * x"
    step = "sum + (line - x) * (line - x)" if product == "direct" else step
%>\
${shared.product("add_products", step=step)}
/* `height` and `width` are constants wherever this is used. */
INLINE void multiply_block(const Points *x, const int64_t *pivots, int height, const Tile *tile,
                           int first, int width, int64_t slab, Line *out)
{
    const int64_t D = features(x), end = smaller(slab + SLAB, D);
    const real *rows[BLOCK_PIVOTS];
    vec room[BLOCK_PIVOTS * TILE_VECTORS], (*sum)[width] = (void *)room;
    UNROLL for (int p = 0; p < height; p++) {
        rows[p] = x->dense + pivots[p] * D + slab;
        UNROLL for (int v = 0; v < width; v++)
            sum[p][v] = splat(0);
    }
    add_products(height, width, rows, line_of(tile, slab) + first, TILE_VECTORS, end - slab, sum);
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
