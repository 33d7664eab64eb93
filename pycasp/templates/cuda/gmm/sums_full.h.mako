/* ---- A warp's sums with full covariances ------------------------------------------------------
 * The lower triangle is cut into squares of SIDE. A panel is WARP x SPAN squares, and a lane owns
 * SPAN of them. The squares on the diagonal also yield the first moments. */

constexpr int SIDE = 4, SPAN = ${2 if real == "float" and (n_features or 1000) > 28 else 1};

BOTH int n_panels(int D)
{
    return parts_of(parts_of(D, SIDE) * (parts_of(D, SIDE) + 1) / 2, WARP * SPAN);
}

#define EACH_SPAN UNROLL for (int s = 0; s < SPAN; s++)
#define EACH_SIDE(a) UNROLL for (int a = 0; a < SIDE; a++)

struct Sums {
    real first[SPAN][SIDE], second[SPAN][SIDE][SIDE], count;
    real origin_j[SPAN][SIDE], origin_k[SPAN][SIDE];
    Cell corner[SPAN];

    __device__ void begin(const real *centre, int D, int panel)
    {
        *this = {};
        EACH_SPAN {
            const Cell square = in_triangle((panel * SPAN + s) * WARP + lane());
            corner[s] = {square.j * SIDE, square.k * SIDE};
            EACH_SIDE(a) {
                origin_j[s][a] = centre[lesser(corner[s].j + a, D - 1)];
                origin_k[s][a] = centre[lesser(corner[s].k + a, D - 1)];
            }
        }
    }

    __device__ void add(const real *__restrict__ row, int D, Pack<HEIGHT> p)
    {
        count += p.at[0];
        EACH_SPAN if (corner[s].j < D) {
            real weighted[SIDE], z[SIDE];
            EACH_SIDE(a) {
                weighted[a] = (row[lesser(corner[s].j + a, D - 1)] - origin_j[s][a]) * p.at[0];
                z[a] = row[lesser(corner[s].k + a, D - 1)] - origin_k[s][a];
                first[s][a] += weighted[a];
            }
            EACH_SIDE(a) EACH_SIDE(b) second[s][a][b] = fma(weighted[a], z[b], second[s][a][b]);
        }
    }

    __device__ void flush(int, int D, double *cells) const
    {
        EACH_SPAN EACH_SIDE(a) if (const int j = corner[s].j + a; j < D) {
            EACH_SIDE(b) if (const int k = corner[s].k + b; k <= j)
                cells[D + j * (j + 1) / 2 + k] += second[s][a][b];
            if (corner[s].j == corner[s].k)
                cells[j] += first[s][a];
            if (j == 0)
                cells[n_cells(D) - 1] += count;
        }
    }
};
