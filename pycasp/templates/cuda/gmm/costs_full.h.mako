/* ---- Costs with full covariances --------------------------------------------------------------
 * A warp owns one component, and goes down its triangular scale LINES lines at a time. */

constexpr int LINES = 8;

struct Costs { Tile tile; Pack<LINES> scale[WARPS][SLAB]; real origin[WARPS][SLAB]; };

#define EACH_LINE UNROLL for (int k = 0; k < LINES; k++)

/* cost[0][r], for the component m. Past the last, it means nothing. */
DEVICE void find_costs(Costs &shared, const real *x, const Mixture &g, int m,
                       real (&cost)[HEIGHT][ROWS])
{
    const int D = g.D;
    const real *origin = g[m] + ORIGIN, *shift = origin + D, *scale = shift + D;
    EACH_ROW cost[0][r] = g[m][BIAS];
    for (int j = 0; j < D; j += LINES) {
        real t[LINES][ROWS];
        EACH_LINE EACH_ROW t[k][r] = j + k < D ? shift[j + k] : 0;
        const auto stage = [&](int d, int column) {
            Pack<LINES> values;
            EACH_LINE values.at[k] = j + k < D ? scale[(j + k) * D + column] : 0;
            shared.scale[warp()][d] = values, shared.origin[warp()][d] = origin[column];
        };
        for_each_slab(shared.tile, x, D, lesser(j + LINES, D), m < g.M, stage, [&](int width) {
            for (int d = 0; d < width; d++) {
                const Pack<ROWS> column = shared.tile.columns[d][lane()];
                const Pack<LINES> factors = shared.scale[warp()][d];
                const real centre = shared.origin[warp()][d];
                EACH_LINE EACH_ROW t[k][r] = fma(column.at[r] - centre, factors.at[k], t[k][r]);
            }
        });
        EACH_LINE EACH_ROW cost[0][r] = fma(t[k][r], t[k][r], cost[0][r]);
    }
}
