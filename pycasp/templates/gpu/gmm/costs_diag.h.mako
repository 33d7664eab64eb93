/* ---- Costs with diagonal covariances ----------------------------------------------------------
 * A warp owns HEIGHT components. Unless one is far, they share an origin and its subtraction. */

typedef struct {
    Tile tile;
    HeightPack origin[WARPS][SLAB], shift[WARPS][SLAB], scale[WARPS][SLAB];
} Costs;

/* `any_far` is a constant wherever this is used. */
DEVICE void add_squares(LOCAL const Costs *shared, int d, bool any_far, real cost[HEIGHT][ROWS])
{
    const RowPack x = shared->tile.columns[d][lane()];
    const HeightPack origin = shared->origin[warp()][d], shift = shared->shift[warp()][d];
    const HeightPack scale = shared->scale[warp()][d];
    EACH_HEIGHT EACH_ROW {
        const real t = fma(x.at[r] - origin.at[any_far ? h : 0], scale.at[h], shift.at[h]);
        cost[h][r] = fma(t, t, cost[h][r]);
    }
}

/* From the terms of component m to those of m + h. It takes half the registers of a pointer. */
DEVICE int offset_of(Mixture g, int m, int h) { return m + h < g.M ? h * (ORIGIN + 3 * g.D) : 0; }

/* cost[h][r], for the components m + h. Past the last, it means nothing. */
DEVICE void find_costs(LOCAL Costs *shared, GLOBAL const real *x, Mixture g, int m,
                       real cost[HEIGHT][ROWS])
{
    bool any_far = false;
    GLOBAL const real *terms = component(g, m);
    EACH_HEIGHT {
        any_far |= terms[offset_of(g, m, h) + FAR] != 0;
        EACH_ROW cost[h][r] = terms[offset_of(g, m, h) + BIAS];
    }
    ROLLED for (int first = 0; first < g.D; first += SLAB) {
        const int width = lesser(SLAB, g.D - first);
        take_slab(&shared->tile, x, g.D, first);
        ROLLED for (int d = lane(); m < g.M && d < width; d += WARP) {
            HeightPack origin, shift, scale;
            EACH_HEIGHT {
                GLOBAL const real *own = terms + (offset_of(g, m, h) + ORIGIN + first + d);
                origin.at[h] = own[0], shift.at[h] = own[g.D], scale.at[h] = own[2 * g.D];
            }
            shared->origin[warp()][d] = origin, shared->shift[warp()][d] = shift;
            shared->scale[warp()][d] = scale;
        }
        BARRIER();
        if (m < g.M && any_far)
            ROLLED for (int d = 0; d < width; d++)
                add_squares(shared, d, true, cost);
        else if (m < g.M)
            UNROLL_BY_4 for (int d = 0; d < width; d++)
                add_squares(shared, d, false, cost);
    }
}
