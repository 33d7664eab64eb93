/* ---- A warp's sums with diagonal covariances --------------------------------------------------
 * A panel is WARP x SPAN features. A lane owns SPAN of them, for each of the warp's components. */

enum { SPAN = ${min(-(-(n_features or 1000) // gpu.warp), 4 if real == "float" else 2)} };

DEVICE int n_panels(int D) { return parts_of(D, WARP * SPAN); }

#define EACH_SPAN UNROLL for (int s = 0; s < SPAN; s++)

typedef struct {
    real first[SPAN][HEIGHT], second[SPAN][HEIGHT], count[HEIGHT], origin[SPAN];
    int column;
} Sums;

DEVICE void begin_sums(Sums *sums, GLOBAL const real *centre, int D, int panel)
{
    sums->column = panel * WARP * SPAN + lane();
    EACH_HEIGHT sums->count[h] = 0;
    EACH_SPAN {
        sums->origin[s] = centre[lesser(sums->column + s * WARP, D - 1)];
        EACH_HEIGHT sums->first[s][h] = sums->second[s][h] = 0;
    }
}

DEVICE void add_row(Sums *sums, GLOBAL const real *restrict row, int D, HeightPack p)
{
    EACH_HEIGHT sums->count[h] += p.at[h];
    EACH_SPAN {
        const real z = row[lesser(sums->column + s * WARP, D - 1)] - sums->origin[s], square = z * z;
        EACH_HEIGHT {
            sums->first[s][h] = fma(p.at[h], z, sums->first[s][h]);
            sums->second[s][h] = fma(p.at[h], square, sums->second[s][h]);
        }
    }
}

DEVICE void flush_sums(const Sums *sums, int h, int D, GLOBAL wide *cells)
{
    EACH_SPAN {
        const int d = sums->column + s * WARP;
        if (d < D) {
            add_to(cells + d, widen(sums->first[s][h]));
            add_to(cells + D + d, widen(sums->second[s][h]));
        }
    }
    if (sums->column == 0)
        add_to(cells + 2 * D, widen(sums->count[h]));
}
