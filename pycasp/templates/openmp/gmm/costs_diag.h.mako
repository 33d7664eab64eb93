/* ---- Costs, for diagonal covariances ----------------------------------------------------------
 * A lane is a row, so any number of components fills the vectors. The costs of a block of
 * components stay in registers while the features go by. */

enum { COST_COMPONENTS = ${costs.height}, COST_VECTORS = ${costs.vectors} };

/* The costs of the n components from m on. Both n and `far` are constants, and far means n = 1. */
INLINE void cost_block(const Mixture *g, Work *w, int64_t m, int n, bool far)
{
    const int D = FEATURES(g->n_features);
    const int64_t stride = terms_of(g, 1) - terms_of(g, 0);
    const real *terms = terms_of(g, m);
    const real *origin = terms + ORIGIN, *shift = origin + D, *scale = shift + D;
    const TileRow *columns = far ? w->columns : w->centred;
    TileRow *table = w->table + m;

    for (int first = 0; first < TILE_VECTORS; first += COST_VECTORS) {
        vec cost[COST_COMPONENTS][COST_VECTORS];
        UNROLL for (int k = 0; k < n; k++)
            UNROLL for (int v = 0; v < COST_VECTORS; v++)
                cost[k][v] = splat(terms[k * stride + BIAS]);

        for (int64_t d = 0; d < D; d++) {
            vec z[COST_VECTORS];
            UNROLL for (int v = 0; v < COST_VECTORS; v++)
                z[v] = load_once(columns[d] + first + v) - (far ? origin[d] : 0);
            UNROLL for (int k = 0; k < n; k++)
                UNROLL for (int v = 0; v < COST_VECTORS; v++) {
                    const vec t = z[v] * scale[k * stride + d] + shift[k * stride + d];
                    cost[k][v] += t * t;
                }
        }

        UNROLL for (int v = 0; v < COST_VECTORS; v++) {
            vec least = w->least[first + v];
            UNROLL for (int k = 0; k < n; k++) {
                table[k][first + v] = cost[k][v];
                least = vmin(cost[k][v], least);
            }
            w->least[first + v] = least;
        }
    }
}

/* table[m] = the cost of component m;  least = the lowest of them;  centred = about the centre. */
static void find_costs(const Mixture *g, Work *w)
{
    centre_columns(g, w, g->centre);
    for (int v = 0; v < TILE_VECTORS; v++)
        w->least[v] = splat(__builtin_inf());

    for (int64_t m = 0; m < g->n_components;)
        switch (near_block(g, m, COST_COMPONENTS)) {
% for n in range(costs.height, 0, -1):
        case ${n}: cost_block(g, w, m, ${n}, false); m += ${n}; break;
% endfor
        default: cost_block(g, w, m++, 1, true);
        }
}
