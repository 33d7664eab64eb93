<%namespace file="arguments.mako" import="points"/>\
/* ---- Linear sums ------------------------------------------------------------------------------
 *   out[i, s] = offsets[s] + planes[s] . z[members[i]]
 *
 * Each point is read once, so it would not pay to transpose it into a tile. A lane is a column. */

static double dot(const double *plane, const Points *z, int64_t i)
{
    double total = 0;
% if csr:
    for (int64_t k = z->starts[i]; k < z->starts[i + 1]; k++)
        total += plane[z->columns[k]] * z->values[k];
% else:
    const int64_t D = features(z), whole = D - D % (2 * DOUBLES);
    const real *row = z->dense + i * D;
    dvec even = {0}, odd = {0};
    for (int64_t d = 0; d < whole; d += 2 * DOUBLES) {
        even += dload(plane + d) * widen(row + d);
        odd += dload(plane + d + DOUBLES) * widen(row + d + DOUBLES);
    }
    for (int64_t d = whole; d < D; d++)
        total += plane[d] * row[d];
    UNROLL for (int lane = 0; lane < DOUBLES; lane++)
        total += (even + odd)[lane];
% endif
    return total;
}

EXPORT int svm_planes(
    int threads, double_array planes, double_array offsets,
    ${points("z")}, index_array members, double_array out)
{
    const Points to = POINTS(z);
    const bool worth = members.rows * planes.rows > WORTH_THREADS / features(&to);

    #pragma omp parallel for schedule(static) num_threads(worth ? threads : 1)
    for (int64_t i = 0; i < members.rows; i++)
        for (int64_t s = 0; s < planes.rows; s++)
            out.data[i * planes.rows + s] =
                offsets.data[s] + dot(planes.data + s * planes.columns, &to, members.data[i]);
    return DONE;
}
