/* ---- A warp's sums with full covariances ------------------------------------------------------
 * The lower triangle is cut into squares of SIDE. A panel is WARP x SPAN squares, and a lane owns
 * SPAN of them. The squares on the diagonal also yield the first moments. */

enum { SIDE = 4, SPAN = ${2 if real == "float" and (n_features or 1000) > 28 else 1} };

DEVICE int n_panels(int D)
{
    return parts_of(parts_of(D, SIDE) * (parts_of(D, SIDE) + 1) / 2, WARP * SPAN);
}

#define EACH_SPAN UNROLL for (int s = 0; s < SPAN; s++)
#define EACH_SIDE(a) UNROLL for (int a = 0; a < SIDE; a++)

typedef struct {
    real first[SPAN][SIDE], second[SPAN][SIDE][SIDE], count;
    real origin_j[SPAN][SIDE], origin_k[SPAN][SIDE];
    Cell corner[SPAN];
} Sums;

DEVICE void begin_sums(Sums *sums, GLOBAL const real *centre, int D, int panel)
{
    sums->count = 0;
    EACH_SPAN {
        const Cell square = in_triangle((panel * SPAN + s) * WARP + lane());
        const Cell corner = sums->corner[s] = cell_of(square.j * SIDE, square.k * SIDE);
        EACH_SIDE(a) {
            sums->origin_j[s][a] = centre[lesser(corner.j + a, D - 1)];
            sums->origin_k[s][a] = centre[lesser(corner.k + a, D - 1)];
            sums->first[s][a] = 0;
            EACH_SIDE(b) sums->second[s][a][b] = 0;
        }
    }
}

DEVICE void add_row(Sums *sums, GLOBAL const real *restrict row, int D, HeightPack p)
{
    sums->count += p.at[0];
    EACH_SPAN if (sums->corner[s].j < D) {
        const Cell corner = sums->corner[s];
        real weighted[SIDE], z[SIDE];
        EACH_SIDE(a) {
            weighted[a] = (row[lesser(corner.j + a, D - 1)] - sums->origin_j[s][a]) * p.at[0];
            z[a] = row[lesser(corner.k + a, D - 1)] - sums->origin_k[s][a];
            sums->first[s][a] += weighted[a];
        }
        EACH_SIDE(a) EACH_SIDE(b)
            sums->second[s][a][b] = fma(weighted[a], z[b], sums->second[s][a][b]);
    }
}

DEVICE void flush_sums(const Sums *sums, int h, int D, GLOBAL wide *cells)
{
    EACH_SPAN EACH_SIDE(a) if (sums->corner[s].j + a < D) {
        const int j = sums->corner[s].j + a, left = sums->corner[s].k;
        EACH_SIDE(b) if (left + b <= j)
            add_to(cells + D + j * (j + 1) / 2 + left + b, widen(sums->second[s][a][b]));
        if (sums->corner[s].j == left)
            add_to(cells + j, widen(sums->first[s][a]));
        if (j == 0)
            add_to(cells + n_cells(D) - 1, widen(sums->count));
    }
}
