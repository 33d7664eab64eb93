/* Gaussian mixtures: ${covariance} covariances, ${variant} sums,
 * in ${real}, for D = ${n_features or "any number of"} features.
 *
 *   cost[i,m]      = bias[m] + |scale[m] (x[i] - origin[m]) + shift[m]|^2
 *                  = -ln(weight[m] N(x[i]; mean[m], covariance[m]))
 *   score[i]       = ln sum_m exp(-cost[i,m])
 *   posterior[i,m] = exp(-cost[i,m] - score[i])
 *   sums[m]        = sum_i weights[i] posterior[i,m] cells(x[i] - origin[m])
 *
 * x is (N, D). Each row of `terms` is one component, and holds each job's components in turn.
 * A scale is a diagonal, stored as (D), or for full covariances a lower triangle, as (D, D).
 *
 * A mixture's near components share one origin, which is subtracted once. Those marked far would
 * lose digits that way, so each has its own origin, and its products are summed in double. */

<%include file="arrays.h.mako"/>
<%include file="vector.h.mako"/>
<%include file="rows.h.mako"/>
<%include file="gmm/pass.h.mako"/>
<%include file="gmm/costs_${covariance}.h.mako"/>
<%include file="gmm/posteriors.h.mako"/>
<%include file="gmm/chosen.h.mako"/>
<%include file="gmm/far.h.mako"/>
% if variant == "fused":
<%include file="gmm/panels.h.mako"/>
<%include file="gmm/fused.h.mako"/>
% else:
<%include file="gmm/chunks.h.mako"/>
% endif

/* ---- Kernels ------------------------------------------------------------------------------- */

/* Writes whichever one of the four results is not NULL. Every job has the same rows. */
static bool evaluate(const Pass *pass, int64_t n_jobs, real_array *scores, real *posteriors,
                     int64_t *labels, real *densities)
{
    Work *works = make_works(pass, pass->slices.threads, 0);
    const bool done = works;

    #pragma omp parallel for schedule(dynamic) num_threads(pass->slices.threads)
    for (int64_t s = 0; s < (done ? pass->slices.count : 0); s++)
        for (Slice slice = pass->slices.each[s]; slice.position < slice.end;) {
            Work *w = works + omp_get_thread_num();
            const int64_t at = slice.position;
            take_tile(pass, &slice, w);
            for (int64_t job = 0; job < n_jobs; job++) {
                const Mixture *g = pass->mixtures + job;
                find_costs(g, w);
                if (labels)
                    write_labels(g, w, labels + at);
                else if (densities)
                    write_densities(g, w, densities + at * g->n_components);
                else
                    find_posteriors(g, w);
                if (scores)
                    memcpy(scores->data + job * scores->columns + at, w->score,
                           w->n_rows * sizeof(real));
                if (posteriors)
                    write_posteriors(g, w, posteriors + at * g->n_components);
            }
        }
    free(works);
    return done;
}

<%def name="kernel(name, more)">\
EXPORT int ${name}(
    int threads, ${real}_array x, index_array intervals, int64_t offset, index_array jobs,
    ${real}_array terms, ${more})
{
    Pass pass = {.x = x.data, .jobs = (const Job *)jobs.data};\
</%def>\
<%def name="start(n_jobs, longest='INT64_MAX')">\
start(&pass, threads, intervals, offset, ${n_jobs}, ${longest}, jobs.rows, terms, x.columns)\
</%def>\
/* scores (jobs, rows) */
${kernel("gmm_score", f"{real}_array scores")}
    return finish(&pass, ${start(1)}
                         && evaluate(&pass, jobs.rows, &scores, NULL, NULL, NULL));
}

/* posteriors (rows, M), for one job */
${kernel("gmm_posteriors", f"{real}_array posteriors")}
    return finish(&pass, ${start(1)}
                         && evaluate(&pass, 1, NULL, posteriors.data, NULL, NULL));
}

/* labels (rows), for one job */
${kernel("gmm_predict", "index_array labels")}
    return finish(&pass, ${start(1)}
                         && evaluate(&pass, 1, NULL, NULL, labels.data, NULL));
}

/* Adds each job's weighted scores to totals (jobs), and adds to sums (components, cells).
 * weights (rows) may be empty for weights of 1, and sums may be empty if only totals are wanted. */
${kernel("gmm_accumulate", f"{real}_array weights, double_array sums, double_array totals")}
    pass.weights = weights;
    pass.sums = sums.rows ? sums.data : NULL;
    return finish(&pass, ${start("jobs.rows", "LONGEST_SLICE")}
                         && accumulate(&pass, totals.data));
}

% if variant == "fused":
/* The two halves of `gmm_accumulate`, for one job, between which an HMM finds the posteriors.
 * densities (rows, M) are minus the costs. */
${kernel("gmm_densities", f"{real}_array densities")}
    return finish(&pass, ${start(1)}
                         && evaluate(&pass, 1, NULL, NULL, NULL, densities.data));
}

${kernel("gmm_sum_given", f"{real}_array posteriors, double_array sums")}
    double total = 0;
    pass.given = posteriors.data, pass.sums = sums.data;
    return finish(&pass, ${start(1)}
                         && accumulate(&pass, &total));
}

% endif
/* means (1, M D): the prior's (M, D), moved by MAP adaptation to one job's sums. */
EXPORT int gmm_adapt(
    int threads, ${real}_array terms, double_array sums, double_array prior,
    double relevance, double min_count, double_array means)
{
    for (int64_t m = 0, D = prior.columns; m < prior.rows; m++) {
        const double *own = sums.data + m * sums.columns, count = own[sums.columns - 1];
        const real *origin = terms.data + m * terms.columns + ORIGIN;
        const double weight = count + relevance > min_count ? count + relevance : min_count;
        for (int64_t d = 0, k = m * D; d < D; d++, k++)
            means.data[k] = prior.data[k] + (own[d] + count * (origin[d] - prior.data[k])) / weight;
    }
    return DONE;
}
% if limits:

<%include file="gmm/steps.h.mako"/>
% endif
