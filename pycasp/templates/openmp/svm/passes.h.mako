/* ---- The passes of an SMO step ----------------------------------------------------------------
 * A step raises beta[i] and lowers beta[j] by as much. Its passes visit the active variables, which
 * are packed together and padded to a whole STRIDE with ones that cannot move.
 *
 * To find where a greatest value lies, the index is written over the value's lowest bits. Then the
 * search is a plain maximum, and a tie is settled alike at every vector width. */

enum { CHAINS = 2, STRIDE = CHAINS * DOUBLES };

/* What is added to a value to keep it in a search, or out. FREE keeps 0 from becoming subnormal. */
static const double FREE = 1e-290, BARRED = -1e290;

/* LIBSVM's TAU, for a pair along which the objective does not curve down (Fan et al., 2005). */
static const double MIN_CURVATURE = 1e-12;

typedef struct {
    int64_t count, index_mask;
    int64_t *position;
    double *gradient, *diagonal;
    double *may_rise, *may_fall;  /* FREE or BARRED */
} Active;

#define AT(array) (*(dvec *)((array) + k + c * DOUBLES))
#define EACH_CHAIN UNROLL for (int c = 0; c < CHAINS; c++)

INLINE dvec tagged(dvec values, dmask indices, int64_t mask)
{
    return (dvec)(((dmask)values & ~mask) | indices);
}

INLINE double greatest(const dvec most[CHAINS]) { return greatest_lane(dmax(most[0], most[1])); }

INLINE int64_t tag_of(double value, int64_t mask)
{
    int64_t word;
    memcpy(&word, &value, sizeof word);
    return word & mask;
}

/* gradient -= step (Ki - Kj), if `update`. Returns the i that may rise with the greatest gradient. */
INLINE int64_t choose_rising(Active a, bool update, double step, const real *Ki, const real *Kj)
{
    dvec most[CHAINS] = {dsplat(BARRED), dsplat(BARRED)};
    dmask index = double_numbers();
    for (int64_t k = 0; k < a.count; k += STRIDE)
        EACH_CHAIN {
            dvec g = AT(a.gradient);
            if (update)
                AT(a.gradient) = g -= step * (widen(Ki + k + c * DOUBLES) - widen(Kj + k + c * DOUBLES));
            most[c] = dmax(tagged(g + AT(a.may_rise), index, a.index_mask), most[c]);
            index += DOUBLES;
        }
    return smaller(tag_of(greatest(most), a.index_mask), a.count - 1);
}

/* The first-order heuristic (Keerthi et al., 2001): the j that may fall with the least gradient. */
static int64_t first_order(Active a, double *least)
{
    dvec most[CHAINS] = {dsplat(BARRED), dsplat(BARRED)};
    dmask index = double_numbers();
    for (int64_t k = 0; k < a.count; k += STRIDE)
        EACH_CHAIN {
            most[c] = dmax(tagged(AT(a.may_fall) - AT(a.gradient), index, a.index_mask), most[c]);
            index += DOUBLES;
        }
    const int64_t j = smaller(tag_of(greatest(most), a.index_mask), a.count - 1);
    *least = a.gradient[j] - a.may_fall[j];
    return j;
}

/* The second-order heuristic, LIBSVM's (Fan, Chen and Lin, 2005): the j that gains most with i, by
 * slope^2 / curvature. The least gradient that may fall is found on the way. */
static int64_t second_order(Active a, int64_t i, const real *Ki, double *least)
{
    const double top = a.gradient[i], Kii = a.diagonal[i];
    dvec most[CHAINS] = {0}, steepest[CHAINS] = {0};
    dmask index = double_numbers();
    for (int64_t k = 0; k < a.count; k += STRIDE)
        EACH_CHAIN {
            const dvec slope = dmax(top - AT(a.gradient) + AT(a.may_fall), dsplat(0));
% if kernel == "gaussian":
            const dvec curvature = 2 * Kii - 2 * widen(Ki + k + c * DOUBLES);
% else:
            const dvec curvature = Kii + AT(a.diagonal) - 2 * widen(Ki + k + c * DOUBLES);
% endif
            const dvec gain = slope * slope / dmax(curvature, dsplat(MIN_CURVATURE));
            most[c] = dmax(tagged(gain, index, a.index_mask), most[c]);
            steepest[c] = dmax(slope, steepest[c]);
            index += DOUBLES;
        }
    *least = top - greatest(steepest);
    return smaller(tag_of(greatest(most), a.index_mask), a.count - 1);
}
