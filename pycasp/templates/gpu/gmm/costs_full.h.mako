/* ---- Costs with full covariances --------------------------------------------------------------
 * A warp owns one component, and goes down its triangular scale LINES lines at a time. */

enum { LINES = 8 };

#define EACH_LINE UNROLL for (int k = 0; k < LINES; k++)

typedef PACK(LINES) LinePack;
typedef struct { Tile tile; LinePack scale[WARPS][SLAB]; real origin[WARPS][SLAB]; } Costs;

/* cost[0][r], for the component m. Past the last, it means nothing. */
DEVICE void find_costs(LOCAL Costs *shared, GLOBAL const real *x, Mixture g, int m,
                       real cost[HEIGHT][ROWS])
{
    const int D = g.D;
    GLOBAL const real *origin = component(g, m) + ORIGIN, *shift = origin + D, *scale = shift + D;
    EACH_ROW cost[0][r] = component(g, m)[BIAS];
    ROLLED for (int j = 0; j < D; j += LINES) {
        const int end = lesser(j + LINES, D);
        real t[LINES][ROWS];
        EACH_LINE EACH_ROW t[k][r] = j + k < D ? shift[j + k] : 0;
        ROLLED for (int first = 0; first < end; first += SLAB) {
            const int width = m < g.M ? lesser(SLAB, end - first) : 0;
            take_slab(&shared->tile, x, D, first);
            ROLLED for (int d = lane(); d < width; d += WARP) {
                LinePack values;
                EACH_LINE values.at[k] = j + k < D ? scale[(j + k) * D + first + d] : 0;
                shared->scale[warp()][d] = values, shared->origin[warp()][d] = origin[first + d];
            }
            BARRIER();
            for (int d = 0; d < width; d++) {
                const RowPack column = shared->tile.columns[d][lane()];
                const LinePack factors = shared->scale[warp()][d];
                const real centre = shared->origin[warp()][d];
                EACH_LINE EACH_ROW t[k][r] = fma(column.at[r] - centre, factors.at[k], t[k][r]);
            }
        }
        EACH_LINE EACH_ROW cost[0][r] = fma(t[k][r], t[k][r], cost[0][r]);
    }
}
