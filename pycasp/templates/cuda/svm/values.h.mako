/* ---- Kernel values ------------------------------------------------------------------------- */

struct Points {
    const real *dense;
    const int64_t *starts, *columns;
    const real *values, *norms;
    int64_t n_features;
};

#define POINTS(x) \
    Points{x.data, x##_starts.data, x##_columns.data, x##_values.data, x##_norms.data, x.columns}

struct Kernel { real gamma, coef0; int degree; };

/* From a product, and the sum of the two squared norms. */
DEVICE real apply(Kernel kernel, real product, real norms)
{
% if kernel == "gaussian" and direct:
    return exp(-kernel.gamma * product);
% elif kernel == "gaussian":
    const real distance = norms - 2 * product;
    return distance > 0 ? exp(-kernel.gamma * distance) : distance <= 0;  /* An overflow gives 0. */
% elif kernel == "polynomial":
    real base = fma(product, kernel.gamma, kernel.coef0), power = 1;
    for (int left = kernel.degree; left; left >>= 1, base *= base)
        power = left & 1 ? power * base : power;
    return power;
% elif kernel == "sigmoid":
    return tanh(fma(product, kernel.gamma, kernel.coef0));
% else:
    return product;
% endif
}

% if csr:
/* By merging the two rows' columns. */
static __device__ real sparse_product(const Points &x, int64_t i, const Points &z, int64_t j)
{
    real sum = 0;
    for (int64_t a = x.starts[i], b = z.starts[j]; a < x.starts[i + 1] && b < z.starts[j + 1];) {
        const int64_t ahead = x.columns[a] - z.columns[b];
        if (ahead == 0)
            sum = fma(x.values[a], z.values[b], sum);
        a += ahead <= 0, b += ahead >= 0;
    }
    return sum;
}

% endif
/* out[h][r] = K(x[pivot(first + h)], the tile's row of z), for those of `count` pivots. */
template <typename Pivot>
DEVICE void kernel_values(Products &shared, Kernel kernel, const Points &x, const Points &z,
                          int64_t first, int64_t count, Pivot pivot, real (&out)[HEIGHT][ROWS])
{
% if not csr:
    const int D = features(x.n_features);
    multiply(shared, z.dense, D, first, count, [&](int64_t p) { return x.dense + pivot(p) * D; },
             out);
% endif
    EACH_HEIGHT if (first + h < count) {
        const int64_t i = pivot(first + h);
        EACH_ROW {
            const int64_t j = shared.tile.row[lane() * ROWS + r];
% if csr:
            out[h][r] = sparse_product(x, i, z, j);
% endif
            out[h][r] = apply(kernel, out[h][r], x.norms[i] + z.norms[j]);
        }
    }
}
