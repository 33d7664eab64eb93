/* ---- From costs to scores and posteriors --------------------------------------------------- */

/* A row's weighted posterior is exp(least - cost) factor. Its score would have too few digits. */
typedef struct __attribute__((aligned(2 * sizeof(real)))) { real least, factor; } Norm;

DEVICE real posterior(Norm norm, real cost) { return exp(norm.least - cost) * norm.factor; }

/* A part's costs are kept as (tiles, M, TILE). */
DEVICE int64_t cost_at(int M, unsigned i, int m) { return ((int64_t)(i / TILE) * M + m) * TILE + i % TILE; }

/* Those of a tile, for the first `height` of the warp's components. */
DEVICE void keep_costs(GLOBAL real *costs, int height, real cost[HEIGHT][ROWS])
{
    EACH_HEIGHT if (h < height) {
        RowPack pack;
        EACH_ROW pack.at[r] = cost[h][r];
        ((GLOBAL RowPack *)costs)[h * WARP + lane()] = pack;
    }
}

/* Whichever are wanted: scores (jobs, rows) and labels by position, costs in the part's work space,
 * and the others by its `at`. */
typedef struct {
    GLOBAL real *scores;
    GLOBAL int64_t *labels;
    GLOBAL Norm *norms;
    GLOBAL wide *tile_totals;
    GLOBAL real *costs;
} Results;

typedef struct { Costs costs; Best best[WARPS][TILE]; real total[WARPS][TILE]; Terms terms; } Scoring;

/* A block owns a tile. Each warp keeps a log-sum-exp over its own components, and they are joined. */
BOUNDED_KERNEL(!FULL && sizeof(real) == 4 && HEIGHT <= 4 && 3 * sizeof(Scoring) <= MAX_SHARED_BYTES ? 3 : 2)
void score_rows(LOCAL Scoring *shared, Pass pass, GLOBAL const Part *parts, Results results)
{
    GLOBAL const Part *part = parts + BLOCK(y);
    const int first = BLOCK(x) * TILE, count = smaller(TILE, part->n_rows - first), i = thread();
    const Mixture g = mixture_of(pass, *part);
    take_tile(&shared->costs.tile, pass.view, count > 0 ? part->start + first : part->start, count > 0 ? count : 1);

    Best best[ROWS];
    real total[ROWS], cost[HEIGHT][ROWS];
    EACH_ROW best[r] = best_of(GREATEST, -1), total[r] = 0;
    for (int group = 0; count > 0 && group < g.M; group += GROUP) {
        const int m = group + warp() * HEIGHT;
        find_costs(&shared->costs, pass.view.x, g, m, cost);
        if (results.costs)
            keep_costs(results.costs + part->work + cost_at(g.M, first, m), g.M - m, cost);
        if (m < g.M)
            EACH_ROW {
                const real before = best[r].cost;
                EACH_HEIGHT if (m + h < g.M && cost[h][r] < best[r].cost)
                    best[r] = best_of(cost[h][r], m + h);
                total[r] *= exp(best[r].cost - before);
                EACH_HEIGHT if (m + h < g.M)
                    total[r] += exp(best[r].cost - cost[h][r]);
            }
    }
    EACH_ROW {
        shared->best[warp()][lane() * ROWS + r] = best[r];
        shared->total[warp()][lane() * ROWS + r] = total[r];
    }
    BARRIER();

    wide weighted_score = widen(0);
    if (i < count) {
        const Best row = best_of_warps(shared->best, i);
        real sum = 0;
        UNROLL for (int w = 0; w < WARPS; w++)
            sum += shared->total[w][i] * exp(row.cost - shared->best[w][i].cost);
        const int64_t position = part->start + first + i;
        const real score = log(sum) - row.cost, weight = pass.weights ? pass.weights[position] : 1;
        const Norm norm = {row.cost, weight / sum};
        weighted_score = wide_multiply(widen(score), widen(weight));
        if (results.scores)
            results.scores[part->job * pass.view.n_rows + position] = score;
        if (results.labels)
            results.labels[position] = row.label;
        if (results.norms)
            results.norms[part->at + first + i] = norm;
    }
    const wide tile_total = block_sum(&shared->terms, weighted_score);
    if (results.tile_totals && count > 0 && i == 0)
        results.tile_totals[part->at / TILE + BLOCK(x)] = tile_total;
}

typedef struct { Costs costs; HeightPack of[WARPS][ROWS][WARP]; } Posteriors;

/* Those of the components m + h and this lane's rows, which are 0 past the last of either.
 * After a barrier, any thread can read them in `shared`. */
DEVICE void find_posteriors(LOCAL Posteriors *shared, GLOBAL const real *x, Mixture g, int m,
                            GLOBAL const Norm *restrict norms, int count)
{
    real cost[HEIGHT][ROWS];
    find_costs(&shared->costs, x, g, m, cost);
    EACH_ROW {
        const int i = lane() * ROWS + r;
        const Norm norm = norms[lesser(i, count - 1)];
        HeightPack p;
        EACH_HEIGHT
            p.at[h] = i < count && m + h < g.M ? posterior(norm, cost[h][r]) : 0;
        shared->of[warp()][r][lane()] = p;
    }
}

/* The part's table, as (rows, M) if `by_row` and otherwise as (M, rows). A block owns a tile. */
KERNEL void write_posteriors(LOCAL Posteriors *shared, Pass pass, Part part, GLOBAL const Norm *norms,
                             GLOBAL real *table, int by_row)
{
    const Mixture g = mixture_of(pass, part);
    const int64_t first = BLOCK(x) * TILE;
    const int count = smaller(TILE, part.n_rows - first);
    take_tile(&shared->costs.tile, pass.view, part.start + first, count);
    for (int group = 0; group < g.M; group += GROUP) {
        find_posteriors(shared, pass.view.x, g, group + warp() * HEIGHT, norms + part.at + first, count);
        BARRIER();
        ROLLED for (int k = thread(); k < TILE * GROUP; k += THREADS) {
            const int i = by_row ? k / GROUP : k % TILE, own = by_row ? k % GROUP : k / TILE;
            const int64_t m = group + own;
            if (i < count && m < g.M)
                table[by_row ? (first + i) * g.M + m : m * part.n_rows + first + i] =
                    shared->of[own / HEIGHT][i % ROWS][i / ROWS].at[own % HEIGHT];
        }
    }
}
