/* ---- Terms and cells ----------------------------------------------------------------------- */

constexpr bool FULL = ${"true" if covariance == "full" else "false"};

/* A row of terms. It goes on with origin (D), shift (D) and scale. */
enum { BIAS, CUTOFF, FAR, ORIGIN };

struct Pass { Walk walk; const real *terms, *weights; };

DEVICE const real *terms_of(const real *terms, int64_t D, int64_t m)
{
    return terms + m * (ORIGIN + 2 * D + (FULL ? D * D : D));
}

/* One job's. Components past its last stand for the last. */
struct Mixture {
    const real *terms;
    int M, D;

    __device__ Mixture(const Pass &pass, const Part &part)
        : M(part.n_components), D(features(pass.walk.n_features))
    {
        terms = terms_of(pass.terms, D, part.first);
    }
    __device__ const real *operator[](int m) const { return terms_of(terms, D, lesser(m, M - 1)); }
};

/* cells(z) = [z, products, 1], where the products are the squares, or the lower triangle of z z'. */
BOTH int64_t n_cells(int64_t D) { return D + (FULL ? D * (D + 1) / 2 : D) + 1; }

/* A cell is the product of columns j and k of [z, 1]. */
struct Cell { int j, k; };

DEVICE Cell in_triangle(int place)
{
    int j = sqrt(2.0f * place);
    while (j * (j + 1) / 2 > place)
        j--;
    return {j, place - j * (j + 1) / 2};
}

DEVICE Cell cell_at(int place, int D)
{
    if (place < D || place == n_cells(D) - 1)
        return {D, lesser(place, D)};
    return FULL ? in_triangle(place - D) : Cell{place - D, place - D};
}

/* Its value for a row whose numbers are `stride` apart. */
template <typename T>
DEVICE T value_of(Cell cell, const real *__restrict__ row, int64_t stride, const real *origin,
                  int D)
{
    const T a = cell.j < D ? (T)row[cell.j * stride] - origin[cell.j] : 1;
    return cell.k < D ? a * ((T)row[cell.k * stride] - origin[cell.k]) : a;
}
