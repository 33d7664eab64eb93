/* ---- A warp's sums with diagonal covariances --------------------------------------------------
 * A panel is WARP x SPAN features. A lane owns SPAN of them, for each of the warp's components. */

constexpr int SPAN = ${min(-(-(n_features or 1000) // 32), 4 if real == "float" else 2)};

BOTH int n_panels(int D) { return parts_of(D, WARP * SPAN); }

#define EACH_SPAN UNROLL for (int s = 0; s < SPAN; s++)

struct Sums {
    real first[SPAN][HEIGHT], second[SPAN][HEIGHT], count[HEIGHT], origin[SPAN];
    int column;

    __device__ void begin(const real *centre, int D, int panel)
    {
        *this = {};
        column = panel * WARP * SPAN + lane();
        EACH_SPAN origin[s] = centre[lesser(column + s * WARP, D - 1)];
    }

    __device__ void add(const real *__restrict__ row, int D, Pack<HEIGHT> p)
    {
        EACH_HEIGHT count[h] += p.at[h];
        EACH_SPAN {
            const real z = row[lesser(column + s * WARP, D - 1)] - origin[s], square = z * z;
            EACH_HEIGHT {
                first[s][h] = fma(p.at[h], z, first[s][h]);
                second[s][h] = fma(p.at[h], square, second[s][h]);
            }
        }
    }

    __device__ void flush(int h, int D, double *cells) const
    {
        EACH_SPAN if (const int d = column + s * WARP; d < D)
            cells[d] += first[s][h], cells[D + d] += second[s][h];
        if (column == 0)
            cells[2 * D] += count[h];
    }
};
