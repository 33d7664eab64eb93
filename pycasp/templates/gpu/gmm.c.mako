/* Gaussian mixtures: ${covariance} covariances, ${variant} sums,
 * in ${real}, for D = ${n_features or "any number of"} features.
 *
 * `openmp/gmm.c.mako` gives the maths and the shapes. A first kernel finds each row's log-sum-exp
 * with a running total. Then a row's posterior for any component needs only that one cost, so the
 * sums can be shared out by component and by cell too. */

<%include file="kernel.h.mako"/>
<%include file="tiles.h.mako"/>
<%include file="passes.h.mako"/>
<%include file="gmm/terms.h.mako"/>
<%include file="gmm/costs_${covariance}.h.mako"/>
<%include file="gmm/posteriors.h.mako"/>
% if variant == "fused":
<%include file="gmm/fused.h.mako"/>
% else:
<%include file="gmm/variants.h.mako"/>
% endif

/* The prior's means, moved by MAP adaptation. A thread owns one of them. */
KERNEL void adapt_means(GLOBAL const real *terms, GLOBAL const wide *sums, GLOBAL const wide *prior,
                        int64_t M, int64_t D, wide relevance, wide min_count, GLOBAL wide *means)
{
    const int64_t k = grid_thread(), m = k / D, d = k % D;
    if (m >= M)
        return;
    GLOBAL const wide *own = sums + m * n_cells(D);
    const wide count = own[n_cells(D) - 1], inertia = wide_add(count, relevance);
    const wide offset = wide_subtract(widen(terms_of(terms, D, m)[ORIGIN + d]), prior[k]);
    const wide pull = wide_add(own[d], wide_multiply(count, offset));
    const wide total = wide_less(min_count, inertia) ? inertia : min_count;
    means[k] = wide_add(prior[k], wide_divide(pull, total));
}
