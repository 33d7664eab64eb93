/* k-means, in ${real}, for D = ${n_features or "any number of"} features.
 *
 * `openmp/kmeans.c.mako` gives the maths and the shapes. Distances are worked out directly, so
 * there is no use for an origin. */

<%include file="kernel.h.mako"/>
<%include file="tiles.h.mako"/>
<%include file="passes.h.mako"/>
<%include file="products.h.mako"/>

typedef struct { Products products; Best best[WARPS][TILE]; Terms terms; } Labelling;

/* A block owns a tile. labels start at the part's first row. weights and tile_totals may be null. */
KERNEL void label_rows(LOCAL Labelling *shared, View view, Part part, GLOBAL const real *centres,
                       GLOBAL const real *weights, GLOBAL int64_t *labels, GLOBAL wide *tile_totals)
{
    const int first = BLOCK(x) * TILE, count = smaller(TILE, part.n_rows - first), i = thread();
    const int D = features(view.n_features), M = part.n_components;
    take_tile(&shared->products.tile, view, part.start + first, count);

    Best best[ROWS];
    EACH_ROW best[r] = best_of(GREATEST, -1);
    for (int group = 0; group < M; group += GROUP) {
        const int m = group + warp() * HEIGHT;
        int64_t which[HEIGHT];
        real distances[HEIGHT][ROWS];
        EACH_HEIGHT which[h] = lesser(m + h, M - 1);
        multiply(&shared->products, view.x, D, m < M, centres, which, distances);
        EACH_HEIGHT EACH_ROW if (m + h < M && distances[h][r] < best[r].cost)
            best[r] = best_of(distances[h][r], m + h);
    }
    EACH_ROW shared->best[warp()][lane() * ROWS + r] = best[r];
    BARRIER();

    wide inertia = widen(0);
    if (i < count) {
        const Best row = best_of_warps(shared->best, i);
        labels[first + i] = row.label;
        inertia = wide_multiply(widen(row.label < 0 ? INFINITY : row.cost),
                                widen(weights ? weights[part.start + first + i] : 1));
    }
    inertia = block_sum(&shared->terms, inertia);
    if (tile_totals && i == 0)
        tile_totals[BLOCK(x)] = inertia;
}

/* The grid's y is a slice, and its x has a power of 2 of warps. They deal out the centres, and each
 * scans the slice's labels for its own. A lane owns a cell. */
KERNEL void sum_clusters(View view, Part part, GLOBAL const real *centres, GLOBAL const real *weights,
                         GLOBAL const int64_t *restrict labels, GLOBAL wide *restrict slots)
{
    const int D = features(view.n_features), own = grid_thread() / WARP, warps = BLOCKS(x) * WARPS;
    const int start = BLOCK(y) * part.slice_rows, stop = smaller(start + part.slice_rows, part.n_rows);
    GLOBAL wide *slot = slots + BLOCK(y) * part.n_components * (D + 1);
    for (int64_t m = own; m < part.n_components; m += warps)
        for (int d = lane(); d <= D; d += WARP)
            slot[m * (D + 1) + d] = widen(0);
    for (int i = start; i < stop; i++) {
        const int64_t m = labels[i];
        if (m < 0 || (m & (warps - 1)) != own)
            continue;
        GLOBAL const real *row = view.x + row_at(view, part.start + i) * D;
        const real weight = weights ? weights[part.start + i] : 1;
        for (int d = lane(); d <= D; d += WARP)
            add_to(slot + m * (D + 1) + d, widen((d < D ? row[d] - centres[m * D + d] : 1) * weight));
    }
}

<%include file="kmeans/seeds.h.mako"/>
