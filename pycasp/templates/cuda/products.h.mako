<%page args="custom=False"/>\
/* ---- Products ---------------------------------------------------------------------------------
% if direct:
 * out[h][r] = |pivot h - row r|^2, by subtracting first, which loses no digits.
% elif custom:
 * out[h][r] = sum_d term(pivot h[d], row r[d])
% else:
 * out[h][r] = pivot h . row r
% endif
 * Terms are added in the order of the columns, so the bits are the same whichever is the pivot. */

struct Products { Tile tile; Pack<HEIGHT> pivots[WARPS][SLAB]; };

/* For the pivots first + h of `count`, which start at pivot(first + h). Past the count, the results
 * mean nothing. */
template <typename Pivot>
DEVICE void multiply(Products &shared, const real *x, int D, int64_t first, int64_t count,
                     Pivot pivot, real (&out)[HEIGHT][ROWS])
{
    Pack<HEIGHT> *own = shared.pivots[warp()];
    EACH_HEIGHT EACH_ROW out[h][r] = 0;
    const auto stage = [&](int d, int column) {
        Pack<HEIGHT> values;
        EACH_HEIGHT values.at[h] = pivot(smaller(first + h, count - 1))[column];
        own[d] = values;
    };
    for_each_slab(shared.tile, x, D, D, first < count, stage, [&](int width) {
        for (int d = 0; d < width; d++) {
            const Pack<ROWS> z = shared.tile.columns[d][lane()];
            const Pack<HEIGHT> p = own[d];
            EACH_HEIGHT EACH_ROW {
% if direct:
                const real step = z.at[r] - p.at[h];
                out[h][r] = fma(step, step, out[h][r]);
% elif custom:
                out[h][r] += term(z.at[r], p.at[h]);
% else:
                out[h][r] = fma(z.at[r], p.at[h], out[h][r]);
% endif
            }
        }
    });
}
