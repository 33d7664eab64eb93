/* ---- Terms and cells ----------------------------------------------------------------------- */

enum { FULL = ${int(covariance == "full")} };

/* A row of terms. It goes on with origin (D), shift (D) and scale. */
enum { BIAS, CUTOFF, FAR, ORIGIN };

typedef struct { View view; GLOBAL const real *terms, *weights; } Pass;

DEVICE GLOBAL const real *terms_of(GLOBAL const real *terms, int64_t D, int64_t m)
{
    return terms + m * (ORIGIN + 2 * D + (FULL ? D * D : D));
}

/* One job's. */
typedef struct { GLOBAL const real *terms; int M, D; } Mixture;

DEVICE Mixture mixture_of(Pass pass, Part part)
{
    const int D = features(pass.view.n_features);
    const Mixture g = {terms_of(pass.terms, D, part.first), (int)part.n_components, D};
    return g;
}

/* Those past the last stand for the last. */
DEVICE GLOBAL const real *component(Mixture g, int m)
{
    return terms_of(g.terms, g.D, lesser(m, g.M - 1));
}

/* cells(z) = [z, products, 1], where the products are the squares, or the lower triangle of z z'. */
DEVICE int n_cells(int D) { return D + (FULL ? (int64_t)D * (D + 1) / 2 : D) + 1; }

/* A cell is the product of columns j and k of [z, 1]. */
typedef struct { int j, k; } Cell;

DEVICE Cell cell_of(int j, int k) { const Cell cell = {j, k}; return cell; }

DEVICE Cell in_triangle(int place)
{
    int j = sqrt(2.0f * place + 1);  /* Not too small, even if the root is a little out. */
    while (j * (j + 1) / 2 > place)
        j--;
    return cell_of(j, place - j * (j + 1) / 2);
}

DEVICE Cell cell_at(int place, int D)
{
    if (place < D || place == n_cells(D) - 1)
        return cell_of(D, lesser(place, D));
    return FULL ? in_triangle(place - D) : cell_of(place - D, place - D);
}

DEVICE wide far_column(int j, GLOBAL const real *row, int64_t stride, GLOBAL const real *origin, int D)
{
    return j < D ? wide_subtract(widen(row[j * stride]), widen(origin[j])) : widen(1);
}

/* sum + p cell, for a far component, and a row whose numbers are `stride` apart. */
DEVICE wide add_far(wide sum, real p, Cell cell, GLOBAL const real *row, int64_t stride,
                    GLOBAL const real *origin, int D)
{
    const wide value = wide_multiply(far_column(cell.j, row, stride, origin, D),
                                     far_column(cell.k, row, stride, origin, D));
    return wide_add(sum, wide_multiply(widen(p), value));
}
