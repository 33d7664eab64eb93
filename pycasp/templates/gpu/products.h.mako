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

typedef struct { Tile tile; HeightPack pivots[WARPS][SLAB]; } Products;

/* Pivot h is row which[h] of `pivots`. A warp that is not `busy` only helps to load the tile of x. */
DEVICE void multiply(LOCAL Products *shared, GLOBAL const real *x, int D, bool busy,
                     GLOBAL const real *pivots, const int64_t which[HEIGHT], real out[HEIGHT][ROWS])
{
    LOCAL HeightPack *own = shared->pivots[warp()];
    EACH_HEIGHT EACH_ROW out[h][r] = 0;
    ROLLED for (int first = 0; first < D; first += SLAB) {
        const int width = busy ? lesser(SLAB, D - first) : 0;
        take_slab(&shared->tile, x, D, first);
        ROLLED for (int d = lane(); d < width; d += WARP) {
            HeightPack values;
            EACH_HEIGHT values.at[h] = pivots[which[h] * D + first + d];
            own[d] = values;
        }
        BARRIER();
        for (int d = 0; d < width; d++) {
            const RowPack z = shared->tile.columns[d][lane()];
            const HeightPack p = own[d];
            EACH_HEIGHT EACH_ROW {
% if direct:
                const real apart = z.at[r] - p.at[h];
                out[h][r] = fma(apart, apart, out[h][r]);
% elif custom:
                out[h][r] += term(z.at[r], p.at[h]);
% else:
                out[h][r] = fma(z.at[r], p.at[h], out[h][r]);
% endif
            }
        }
    }
}
