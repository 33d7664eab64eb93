/* ---- Kernel values ------------------------------------------------------------------------- */

typedef struct {
    GLOBAL const real *dense;
    GLOBAL const int64_t *starts, *columns;
    GLOBAL const real *values, *norms;
    int n_features;
} Points;

typedef struct { real gamma, coef0; int degree; } Kernel;

/* From a product, and the sum of the two squared norms. */
DEVICE real apply(Kernel K, real product, real norms)
{
% if kernel == "gaussian" and direct:
    return exp(-K.gamma * product);
% elif kernel == "gaussian":
    const real square = norms - 2 * product;
    return square > 0 ? exp(-K.gamma * square) : square <= 0;  /* An overflow gives 0. */
% elif kernel == "polynomial":
    real base = fma(product, K.gamma, K.coef0), power = 1;
    for (int left = K.degree; left; left >>= 1, base *= base)
        power = left & 1 ? power * base : power;
    return power;
% elif kernel == "sigmoid":
    return tanh(fma(product, K.gamma, K.coef0));
% else:
    return product;
% endif
}

% if csr:
/* By merging the two rows' columns. */
DEVICE real sparse_product(Points x, int64_t i, Points z, int64_t j)
{
    real sum = 0;
    ROLLED for (int64_t a = x.starts[i], b = z.starts[j]; a < x.starts[i + 1] && b < z.starts[j + 1];) {
        const int64_t ahead = x.columns[a] - z.columns[b];
        if (ahead == 0)
            sum = fma(x.values[a], z.values[b], sum);
        a += ahead <= 0, b += ahead >= 0;
    }
    return sum;
}

% endif
/* out[h][r] = K(x[pivots[h]], the tile's row of z), in a warp that is `busy`. */
DEVICE void kernel_values(LOCAL Products *shared, Kernel K, Points x, Points z, bool busy,
                          const int64_t pivots[HEIGHT], real out[HEIGHT][ROWS])
{
% if not csr:
    multiply(shared, z.dense, features(x.n_features), busy, x.dense, pivots, out);
% endif
    EACH_HEIGHT EACH_ROW {
        const int64_t i = pivots[h], j = shared->tile.row[lane() * ROWS + r];
        const real product = ${"busy ? sparse_product(x, i, z, j) : 0" if csr else "out[h][r]"};
        out[h][r] = busy ? apply(K, product, x.norms[i] + z.norms[j]) : 0;
    }
}
