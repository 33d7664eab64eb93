/* Gaussian mixtures: ${covariance} covariances, ${variant} sums,
 * in ${real}, for D = ${n_features or "any number of"} features.
 *
 * `openmp/gmm.c.mako` gives the maths and the shapes. A first kernel finds each row's log-sum-exp
 * with a running total. Then a row's posterior for any component needs only that one cost, so the
 * sums can be shared out by component too. */

<%include file="launch.h.mako"/>
<%include file="tiles.h.mako"/>
<%include file="passes.h.mako"/>
<%include file="gmm/terms.h.mako"/>
<%include file="gmm/costs_${covariance}.h.mako"/>
<%include file="gmm/posteriors.h.mako"/>
% if variant == "fused":
<%include file="gmm/sums_${covariance}.h.mako"/>
<%include file="gmm/fused.h.mako"/>
% else:
<%include file="gmm/variants.h.mako"/>
% endif

/* ---- Launchers ----------------------------------------------------------------------------- */

static const char *evaluate(host_array context, real_array x, index_array intervals, int64_t offset,
                            index_array jobs, real_array terms, Results results, real *posteriors)
{
    Call call(context);
    const Pass pass = {plan_walk(call, x, intervals), terms.data, nullptr};
    if (posteriors)
        results.norms = call.take<Norm>(smaller(pass.walk.n_rows, MAX_ROWS));
    if (!call.is_room())
        return call.finish();
    begin_walk(call, pass.walk);
    const auto uncut = [](int64_t) { return Cut{MAX_ROWS, 1}; };
    for_each_batch(pass.walk, offset, jobs, 0, uncut, [&](const Batch &batch) {
        const dim3 grid(batch.most_tiles, batch.count);
        call.launch<Scoring>(score_rows, grid, THREADS, pass, batch, results);
        if (posteriors)
            call.launch<Posteriors>(write_posteriors, grid, THREADS, pass, batch.parts[0],
                                    results.norms,
                                    posteriors + batch.parts[0].start * terms.rows, true);
    });
    return call.finish();
}

<%def name="launcher(name, more)">\
EXPORT const char *${name}(
    host_array context, ${real}_array x, index_array intervals, int64_t offset, index_array jobs,
    ${real}_array terms, ${more})\
</%def>\
${launcher("gmm_score", f"{real}_array scores")}
{
    return evaluate(context, x, intervals, offset, jobs, terms, {scores.data}, nullptr);
}

${launcher("gmm_posteriors", f"{real}_array posteriors")}
{
    return evaluate(context, x, intervals, offset, jobs, terms, {}, posteriors.data);
}

${launcher("gmm_predict", "index_array labels")}
{
    return evaluate(context, x, intervals, offset, jobs, terms, {nullptr, labels.data}, nullptr);
}

${launcher("gmm_accumulate", f"{real}_array weights, double_array sums, double_array totals")}
{
    Call call(context);
    const Pass pass = {plan_walk(call, x, intervals), terms.data,
                       weights.rows ? weights.data : nullptr};
    const int64_t slot_cells = sums.rows && HAS_SLOTS ? sums.columns : 0;
    const auto cut = [&](int64_t M) { return cut_of(M, x.columns); };

    int64_t n_rows = 0, n_slots = 0, n_spare = 0;
    for_each_batch(pass.walk, offset, jobs, slot_cells, cut, [&](const Batch &batch) {
        n_rows = larger(n_rows, batch.n_rows), n_slots = larger(n_slots, batch.n_slots);
        n_spare = larger(n_spare, sums.rows ? spare_reals(batch, x.columns) : 0);
    });
    Norm *norms = sums.rows ? call.take<Norm>(n_rows) : nullptr;
    double *tile_totals = call.take<double>(n_rows / TILE), *slots = call.take<double>(n_slots);
    real *spare = call.take<real>(n_spare);
    if (!call.is_room())
        return call.finish();

    begin_walk(call, pass.walk);
    for_each_batch(pass.walk, offset, jobs, slot_cells, cut, [&](const Batch &batch) {
        call.launch<Scoring>(score_rows, dim3(batch.most_tiles, batch.count), THREADS, pass, batch,
                             Results{nullptr, nullptr, norms, tile_totals});
        if (sums.rows)
            sum_batch(call, pass, batch, norms, spare, HAS_SLOTS ? slots : sums.data);
        fold_batch(call, batch, slot_cells, slots, tile_totals, sums.data, totals.data);
    });
    return call.finish();
}

/* The prior's means, moved by MAP adaptation. A thread owns one of them. */
static __global__ void adapt_means(const real *terms, const double *sums, double_array prior,
                                   double relevance, double starved, double *means)
{
    const int64_t k = grid_thread(), D = prior.columns, m = k / D, d = k % D;
    if (m >= prior.rows)
        return;
    const double *own = sums + m * n_cells(D), count = own[n_cells(D) - 1];
    const double pull = own[d] + count * (terms_of(terms, D, m)[ORIGIN + d] - prior.data[k]);
    means[k] = prior.data[k] + pull / (count + relevance > starved ? count + relevance : starved);
}

EXPORT const char *gmm_adapt(
    host_array context, ${real}_array terms, double_array sums, double_array prior,
    double relevance, double starved, double_array means)
{
    Call call(context);
    call.launch(adapt_means, parts_of(prior.rows * prior.columns, THREADS), THREADS, terms.data,
                sums.data, prior, relevance, starved, means.data);
    return call.finish();
}
