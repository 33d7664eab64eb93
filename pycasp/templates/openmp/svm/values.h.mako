/* ---- Kernel values ----------------------------------------------------------------------------
 * K(x, z) = ${{
     "linear": "x.z",
     "precomputed": "the value that was given",
     "custom": "sum_d term(x[d], z[d])",
     "polynomial": "(gamma x.z + coef0)^degree",
     "gaussian": "exp(-gamma |x - z|^2)",
     "sigmoid": "tanh(gamma x.z + coef0)",
 }[kernel]} */

typedef struct { real gamma, coef0; int64_t degree; } Kernel;

/* Turns products into kernel values, given the squared norms of the pivot and of the points. */
INLINE void apply(Kernel kernel, real norm, const vec *norms, vec x[EXP_VECTORS])
{
% if kernel == "gaussian" and product == "direct":
    EACH x[v] *= -kernel.gamma;
    vexp(x);
% elif kernel == "gaussian":
    EACH x[v] = (2 * x[v] - (norms[v] + norm)) * kernel.gamma;
    EACH x[v] = keep(~(x[v] > 0), x[v]);  /* An overflow's NaN stays, and vexp makes it 0. */
    vexp(x);
% elif kernel == "polynomial":
    vec base[EXP_VECTORS];
    EACH base[v] = x[v] * kernel.gamma + kernel.coef0;
    EACH x[v] = splat(1);
    for (int64_t left = kernel.degree; left; left >>= 1) {
        if (left & 1)
            EACH x[v] *= base[v];
        EACH base[v] *= base[v];
    }
% elif kernel == "sigmoid":
    /* tanh |t| = (1 - e) / (1 + e) with e = exp(-2 |t|). Near 0 that cancels, and a series serves. */
    const ivec SIGN = (ivec)-splat(0);
    vec t[EXP_VECTORS];
    EACH t[v] = x[v] * kernel.gamma + kernel.coef0;
    EACH x[v] = 2 * (vec)((ivec)t[v] | SIGN);
    vexp(x);
    EACH {
        const vec s = t[v] * t[v];
        const vec near = t[v] + t[v] * s * ((real)-1 / 3 + s * ((real)2 / 15 + s * ((real)-17 / 315
                                            + s * ((real)62 / 2835))));
        const ivec far = (ivec)((1 - x[v]) / (1 + x[v])) | ((ivec)t[v] & SIGN);
        x[v] = (vec)choose(s >= (real)${"0.06" if real == "float" else "0.001"}, far, (ivec)near);
    }
% endif
}

/* out[p][i] = K(pivot p, point i), for at most CHUNK pivots. `out` must not start as garbage, since
 * lanes past the tile's count may be read without being written. */
static void kernel_values(Kernel kernel, const Points *x, const int64_t *pivots, int count,
                          const Tile *tile, Line *out)
{
    multiply(x, pivots, count, tile, out);
    for (int p = 0; p < count; p++)
        for (int first = 0; first * LANES < tile->count; first += EXP_VECTORS) {
            vec values[EXP_VECTORS];
            EACH values[v] = out[p][first + v];
            apply(kernel, x->norms[pivots[p]], *tile->norms + first, values);
            EACH out[p][first + v] = values[v];
        }
}

/* Below about this many multiply-adds, waking threads costs more than it saves. */
enum { WORTH_THREADS = 200000, APPLY_WORK = 32 };
