/* ---- Costs with diagonal covariances ----------------------------------------------------------
 * A warp owns HEIGHT components. Unless one is far, they share an origin and its subtraction. */

struct Costs {
    Tile tile;
    Pack<HEIGHT> origin[WARPS][SLAB], shift[WARPS][SLAB], scale[WARPS][SLAB];
};

template <bool ANY_FAR>
DEVICE void add_squares(const Costs &shared, int width, real (&cost)[HEIGHT][ROWS])
{
    UNROLL_TWICE for (int d = 0; d < width; d++) {
        const Pack<ROWS> x = shared.tile.columns[d][lane()];
        const Pack<HEIGHT> origin = shared.origin[warp()][d], shift = shared.shift[warp()][d];
        const Pack<HEIGHT> scale = shared.scale[warp()][d];
        EACH_HEIGHT EACH_ROW {
            const real t = fma(x.at[r] - origin.at[ANY_FAR ? h : 0], scale.at[h], shift.at[h]);
            cost[h][r] = fma(t, t, cost[h][r]);
        }
    }
}

/* cost[h][r], for the components m + h. Past the last, it means nothing. */
DEVICE void find_costs(Costs &shared, const real *x, const Mixture &g, int m,
                       real (&cost)[HEIGHT][ROWS])
{
    bool any_far = false;
    const real *first = g[m];  /* Offsets from it take half the registers that pointers would. */
    const auto offset = [&](int h) { return m + h < g.M ? h * (ORIGIN + 3 * g.D) : 0; };
    EACH_HEIGHT {
        any_far |= first[offset(h) + FAR] != 0;
        EACH_ROW cost[h][r] = first[offset(h) + BIAS];
    }
    const auto stage = [&](int d, int column) {
        Pack<HEIGHT> origin, shift, scale;
        EACH_HEIGHT {
            const real *own = first + (offset(h) + ORIGIN + column);
            origin.at[h] = own[0], shift.at[h] = own[g.D], scale.at[h] = own[2 * g.D];
        }
        shared.origin[warp()][d] = origin, shared.shift[warp()][d] = shift;
        shared.scale[warp()][d] = scale;
    };
    for_each_slab(shared.tile, x, g.D, g.D, m < g.M, stage, [&](int width) {
        any_far ? add_squares<true>(shared, width, cost) : add_squares<false>(shared, width, cost);
    });
}
