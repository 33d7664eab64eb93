/* ---- From costs to scores and posteriors --------------------------------------------------- */

/* A row's weighted posterior is exp(least - cost) factor. Its score would have too few digits. */
struct alignas(2 * sizeof(real)) Norm { real least, factor; };

/* Whichever are wanted: scores (jobs, rows) and labels by position, the others by `Part::at`. */
struct Results { real *scores; int64_t *labels; Norm *norms; double *tile_totals; };

struct Scoring { Costs costs; Best best[WARPS][TILE]; real total[WARPS][TILE]; WarpSums sums; };

/* A block owns a tile. Each warp keeps a log-sum-exp over its own components, and they are joined. */
static __global__ __launch_bounds__(THREADS, 2)
void score_rows(Pass pass, const __grid_constant__ Batch batch, Results results)
{
    SHARED(Scoring, shared);
    const Part &part = batch.parts[blockIdx.y];
    const int64_t first = (int64_t)blockIdx.x * TILE;
    if (first >= part.n_rows)
        return;
    const Mixture g(pass, part);
    const int count = take_tile(shared.costs.tile, pass.walk, part, first);

    Best best[ROWS];
    real total[ROWS] = {}, cost[HEIGHT][ROWS];
    EACH_ROW best[r] = {GREATEST, -1};
    for (int group = 0; group < g.M; group += GROUP) {
        const int m = group + warp() * HEIGHT;
        find_costs(shared.costs, pass.walk.x, g, m, cost);
        if (m < g.M)
            EACH_ROW {
                const real before = best[r].cost;
                EACH_HEIGHT if (m + h < g.M && cost[h][r] < best[r].cost)
                    best[r] = {cost[h][r], m + h};
                total[r] *= exp(best[r].cost - before);
                EACH_HEIGHT if (m + h < g.M)
                    total[r] += exp(best[r].cost - cost[h][r]);
            }
    }
    EACH_ROW {
        shared.best[warp()][lane() * ROWS + r] = best[r];
        shared.total[warp()][lane() * ROWS + r] = total[r];
    }
    __syncthreads();

    double weighted_score = 0;
    if (const int i = threadIdx.x; i < count) {
        const Best row = best_of_warps(shared.best, i);
        real sum = 0;
        UNROLL for (int w = 0; w < WARPS; w++)
            sum += shared.total[w][i] * exp(row.cost - shared.best[w][i].cost);
        const int64_t position = part.start + first + i;
        const real score = log(sum) - row.cost, weight = pass.weights ? pass.weights[position] : 1;
        weighted_score = (double)score * weight;
        if (results.scores)
            results.scores[part.job * pass.walk.n_rows + position] = score;
        if (results.labels)
            results.labels[position] = row.label;
        if (results.norms)
            results.norms[part.at + first + i] = {row.cost, weight / sum};
    }
    if (results.tile_totals) {
        const double tile_total = block_sum(shared.sums, weighted_score);
        if (threadIdx.x == 0)
            results.tile_totals[part.at / TILE + blockIdx.x] = tile_total;
    }
}

struct Posteriors { Costs costs; Pack<HEIGHT> of[WARPS][ROWS][WARP]; };

/* p[r].at[h], for the components m + h and this lane's rows. It is 0 past the last of either. */
DEVICE void find_posteriors(Posteriors &shared, const real *x, const Mixture &g, int m,
                            const Norm *__restrict__ norms, int count, Pack<HEIGHT> (&p)[ROWS])
{
    real cost[HEIGHT][ROWS];
    find_costs(shared.costs, x, g, m, cost);
    EACH_ROW {
        const int i = lane() * ROWS + r;
        const Norm norm = norms[lesser(i, count - 1)];
        EACH_HEIGHT
            p[r].at[h] = i < count && m + h < g.M ? exp(norm.least - cost[h][r]) * norm.factor : 0;
        shared.of[warp()][r][lane()] = p[r];
    }
    __syncthreads();
}

/* The part's table, as (rows, M) if `by_row` and otherwise as (M, rows). A block owns a tile. */
static __global__ __launch_bounds__(THREADS, 2)
void write_posteriors(Pass pass, Part part, const Norm *norms, real *table, bool by_row)
{
    SHARED(Posteriors, shared);
    const Mixture g(pass, part);
    const int64_t first = (int64_t)blockIdx.x * TILE;
    const int count = take_tile(shared.costs.tile, pass.walk, part, first);
    for (int group = 0; group < g.M; group += GROUP) {
        Pack<HEIGHT> p[ROWS];
        find_posteriors(shared, pass.walk.x, g, group + warp() * HEIGHT, norms + part.at + first,
                        count, p);
        ROLLED for (int k = threadIdx.x; k < TILE * GROUP; k += THREADS) {
            const int i = by_row ? k / GROUP : k % TILE, own = by_row ? k % GROUP : k / TILE;
            const int64_t m = group + own;
            if (i < count && m < g.M)
                table[by_row ? (first + i) * g.M + m : m * part.n_rows + first + i] =
                    shared.of[own / HEIGHT][i % ROWS][i / ROWS].at[own % HEIGHT];
        }
    }
}
