/* ---- Costs, for full covariances --------------------------------------------------------------
 * A lane is a row. A block of the elements of t = scale z + shift stays in registers while the
 * features go by, and the zeros above the scale's diagonal are never touched. */

enum { COST_ELEMENTS = ${costs.height}, COST_VECTORS = ${costs.vectors} };

/* cost += the squares of the n elements of t from j on; n is a constant wherever it is used. */
INLINE void add_squares(const real *terms, int64_t D, const vec *column, int64_t j, int n,
                        vec *cost)
{
    const real *shift = terms + ORIGIN + D + j, *scale = terms + ORIGIN + 2 * D + j * D;
    vec t[COST_ELEMENTS][COST_VECTORS], z[COST_VECTORS];
    UNROLL for (int k = 0; k < n; k++)
        UNROLL for (int v = 0; v < COST_VECTORS; v++)
            t[k][v] = splat(shift[k]);

    for (int64_t d = 0; d < j; d++, column += TILE_VECTORS, scale++) {
        load_each(column, COST_VECTORS, z);
        UNROLL for (int k = 0; k < n; k++)
            UNROLL for (int v = 0; v < COST_VECTORS; v++)
                t[k][v] += z[v] * scale[k * D];
    }
    UNROLL for (int d = 0; d < n; d++) {
        load_each(column + d * TILE_VECTORS, COST_VECTORS, z);
        UNROLL for (int k = 0; k < n; k++)
            UNROLL for (int v = 0; v < COST_VECTORS; v++)
                if (k >= d)
                    t[k][v] += z[v] * scale[k * D + d];
        UNROLL for (int v = 0; v < COST_VECTORS; v++)
            cost[v] += t[d][v] * t[d][v];
    }
}

/* The costs of component m, from columns that are centred on its origin. */
static void component_costs(const Mixture *g, Work *w, int64_t m)
{
    const int D = FEATURES(g->n_features);
    const real *terms = terms_of(g, m);
    const vec *centred = w->centred[0];
    vec *table = w->table[m];

    for (int first = 0; first < TILE_VECTORS; first += COST_VECTORS) {
        vec cost[COST_VECTORS];
        UNROLL for (int v = 0; v < COST_VECTORS; v++)
            cost[v] = splat(terms[BIAS]);

        switch (D % COST_ELEMENTS) {  /* The short block goes first, where it has least to do. */
% for n in range(1, costs.height):
        case ${n}: add_squares(terms, D, centred + first, 0, ${n}, cost); break;
% endfor
        }
        for (int j = D % COST_ELEMENTS; j < D; j += COST_ELEMENTS)
            add_squares(terms, D, centred + first, j, COST_ELEMENTS, cost);

        UNROLL for (int v = 0; v < COST_VECTORS; v++) {
            table[first + v] = cost[v];
            w->least[first + v] = vmin(cost[v], w->least[first + v]);
        }
    }
}

/* table[m] = the cost of component m;  least = the lowest of them;  centred = about the centre. */
static void find_costs(const Mixture *g, Work *w)
{
    for (int v = 0; v < TILE_VECTORS; v++)
        w->least[v] = splat(__builtin_inf());

    for (int64_t m = 0; m < g->n_components; m++)
        if (is_far(g, m)) {
            centre_columns(g, w, terms_of(g, m) + ORIGIN);
            component_costs(g, w, m);
        }
    centre_columns(g, w, g->centre);
    for (int64_t m = 0; m < g->n_components; m++)
        if (!is_far(g, m))
            component_costs(g, w, m);
}
