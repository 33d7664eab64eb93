<%namespace file="arguments.mako" import="points"/>\
/* ---- Weighted sums of kernel values -----------------------------------------------------------
 *   out[i, s] = offsets[s] + sum_p weights[s, p] K(x[pivots[p]], z[members[i]])
 *
 * The weights are CSR, with their columns in order. A thread owns a tile of the members, and works
 * out each kernel value once, however many sums it is in. No table of them ever exists. */

enum { SUM_VECTORS = TILE / DOUBLES };

typedef struct { dvec lanes[SUM_VECTORS]; int64_t next_weight; } Sum;
typedef struct { const int64_t *starts, *columns; const double *values; int64_t rows; } Weights;

/* Adds the terms of row s, for the pivots from `first` whose values these are. */
INLINE void add_terms(Sum *sum, const Weights *w, int64_t s, int64_t first, const Line *values)
{
    int64_t end = sum->next_weight;
    while (end < w->starts[s + 1] && w->columns[end] < first + CHUNK)
        end++;
    for (int part = 0; end > sum->next_weight && part < SUM_VECTORS; part += TILE_VECTORS) {
        dvec total[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            total[v] = sum->lanes[part + v];
        for (int64_t k = sum->next_weight; k < end; k++) {
            const real *line = (const real *)values[w->columns[k] - first] + part * DOUBLES;
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                total[v] += widen(line + v * DOUBLES) * w->values[k];
        }
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            sum->lanes[part + v] = total[v];
    }
    sum->next_weight = end;
}

static void sum_tile(Kernel kernel, const Points *x, index_array pivots, const Weights *w,
                     const double *offsets, const Tile *tile, Sum *sums, double *out)
{
    Line values[CHUNK] = {0};
    for (int64_t s = 0; s < w->rows; s++)
        sums[s] = (Sum){.next_weight = w->starts[s]};
    for (int64_t first = 0; first < pivots.rows; first += CHUNK) {
        const int count = smaller(CHUNK, pivots.rows - first);
        kernel_values(kernel, x, pivots.data + first, count, tile, values);
        for (int64_t s = 0; s < w->rows; s++)
            add_terms(sums + s, w, s, first, values);
    }
    for (int i = 0; i < tile->count; i++)
        for (int64_t s = 0; s < w->rows; s++)
            out[i * w->rows + s] = offsets[s] + sums[s].lanes[i / DOUBLES][i % DOUBLES];
}

EXPORT int svm_sum(
    int threads, double gamma, double coef0, int64_t degree,
    ${points("x")}, index_array pivots,
    index_array starts, index_array columns, double_array weights, double_array offsets,
    ${points("z")}, index_array members, double_array out)
{
    const Points from = POINTS(x), to = POINTS(z);
    const Weights w = {starts.data, columns.data, weights.data, offsets.rows};
    const int64_t n_tiles = (members.rows + TILE - 1) / TILE;
    const bool worth = members.rows * pivots.rows > WORTH_THREADS / (features(&to) + APPLY_WORK);
    bool failed = false;

    #pragma omp parallel num_threads(worth ? smaller(threads, n_tiles) : 1) reduction(|| : failed)
    {
        Tile tile;
        Sum *sums = allocate(w.rows * sizeof(Sum));
        failed = !allocate_tile(&tile, &to, members) || !sums;
        #pragma omp for schedule(dynamic) nowait
        for (int64_t first = 0; first < members.rows; first += TILE)
            if (!failed) {
                fill_tile(&tile, &to, members.data + first, smaller(TILE, members.rows - first));
                sum_tile((Kernel){gamma, coef0, degree}, &from, pivots, &w, offsets.data, &tile,
                         sums, out.data + first * w.rows);
            }
        free_tile(&tile);
        free(sums);
    }
    return failed ? NO_MEMORY : DONE;
}
