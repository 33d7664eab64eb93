/* ---- The sums of a far component ----------------------------------------------------------- */

/* Adds a tile to sums (cells), all in double. z (D) is work space. */
static void sum_far(const Mixture *g, const Work *w, int64_t m, double *restrict z,
                    double *restrict sums)
{
    const int D = FEATURES(g->n_features);
    const real *table = (const real *)w->table[m], *normaliser = (const real *)w->normaliser;
    const real *origin = terms_of(g, m) + ORIGIN;
    Chosen chosen;
    choose_rows(g, w, m, &chosen);

    for (int n = 0; n < chosen.count; n++) {
        const int64_t i = chosen.rows[n];
        const double posterior = table[i] * normaliser[i];
        #pragma omp simd
        for (int d = 0; d < D; d++) {
            z[d] = (double)w->rows[i * D + d] - origin[d];
            sums[d] += posterior * z[d];
        }
        for (int j = 0; j < n_runs(D); j++) {
            double *run = sums + run_start(D, j);
            #pragma omp simd
            for (int d = 0; d < run_length(D, j); d++)
                run[d] += posterior * z[FULL ? j : d] * z[d];
        }
        sums[n_cells(D) - 1] += posterior;
    }
}
