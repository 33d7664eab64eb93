/* ---- Passes -----------------------------------------------------------------------------------
 * A pass visits the rows [start, stop) of each interval in turn, and a row's position is the number
 * visited before it. A job gives one model a run of positions. A long pass is cut into calls: each
 * has its own intervals, and `offset` is the position of its first row.
 *
 * Jobs are cut into parts, and a batch of parts shares a grid, whose y is the part. A part's rows are
 * summed in slices, each into a slot of its own, and the slots are folded in order. There are no
 * atomic sums, so a pass repeats to the bit. */

struct Walk {
    const real *x;
    const int64_t *intervals, *ends;  /* ends[k] is the position after interval k. */
    int64_t n_intervals, n_rows;
    int n_features;
};

DEVICE int64_t row_at(const Walk &walk, int64_t position)
{
    if (walk.n_intervals == 1)
        return walk.intervals[0] + position;
    int64_t k = 0;
    for (int64_t last = walk.n_intervals - 1; k < last;) {
        const int64_t middle = (k + last) / 2;
        if (walk.ends[middle] > position)
            last = middle;
        else
            k = middle + 1;
    }
    return walk.intervals[2 * k + 1] - (walk.ends[k] - position);
}

struct Lengths { int64_t of[THREADS]; };

/* One block, in which a thread owns a run of the intervals. */
static __global__ void find_ends(const int64_t *intervals, int64_t count, int64_t *ends)
{
    SHARED(Lengths, lengths);
    const int64_t share = parts_of(count, THREADS), first = threadIdx.x * share;
    const int64_t stop = smaller(first + share, count);
    int64_t length = 0, end = 0;
    for (int64_t k = first; k < stop; k++)
        length += intervals[2 * k + 1] - intervals[2 * k];
    lengths.of[threadIdx.x] = length;
    __syncthreads();
    for (unsigned before = 0; first < stop && before < threadIdx.x; before++)
        end += lengths.of[before];
    for (int64_t k = first; k < stop; k++)
        ends[k] = end += intervals[2 * k + 1] - intervals[2 * k];
}

static Walk plan_walk(Call &call, real_array x, index_array intervals)
{
    int64_t n_rows = 0;
    for (int64_t k = 0; k < intervals.rows; k++)
        n_rows += intervals.host[2 * k + 1] - intervals.host[2 * k];
    const int64_t *ends = intervals.rows > 1 ? call.take<int64_t>(intervals.rows) : nullptr;
    return {x.data, intervals.data, ends, intervals.rows, n_rows, (int)x.columns};
}

static void begin_walk(Call &call, const Walk &walk)
{
    if (walk.ends)
        call.launch<Lengths>(find_ends, 1, THREADS, walk.intervals, walk.n_intervals,
                             (int64_t *)walk.ends);
}

constexpr int MAX_PARTS = 32;
constexpr int64_t MAX_ROWS = 1 << 22, MAX_SLOTS = 1 << 23;  /* in a batch of several parts */

struct Part {
    int64_t job, first, n_components;  /* `first` numbers its first component among all jobs'. */
    int64_t start, n_rows, slice_rows;
    int64_t at, slots;                 /* Where its rows and its slots start in the work space. */
};

struct Batch {
    Part parts[MAX_PARTS];
    int count;
    int64_t n_rows, n_slots, most_tiles, most_slices, most_components;
};

BOTH int64_t n_slices(const Part &part) { return parts_of(part.n_rows, part.slice_rows); }

/* How jobs are cut, given their count of components. It depends on no other job. */
struct Cut { int64_t part_rows, slices; };

/* Calls run(batch) for each. A job is in a batch once at most, as its sums have only one owner. */
template <typename CutOf, typename Run>
static void for_each_batch(const Walk &walk, int64_t offset, index_array jobs, int64_t n_cells,
                           CutOf cut_of, Run run)
{
    Batch batch = {};
    for (int64_t job = 0, first = 0; job < jobs.rows; first += jobs.host[4 * job++]) {
        const int64_t *given = jobs.host + 4 * job, M = given[0];
        const int64_t stop = smaller(given[2] - offset, walk.n_rows);
        const Cut cut = cut_of(M);
        for (int64_t start = larger(given[1] - offset, 0); start < stop; start += cut.part_rows) {
            const int64_t n = smaller(stop - start, cut.part_rows), tiles = parts_of(n, TILE);
            Part part = {job, first, M, start, n, TILE * parts_of(tiles, cut.slices)};
            const int64_t slots = n_slices(part) * M * n_cells;
            const bool fits = batch.count < MAX_PARTS && batch.n_rows + n <= MAX_ROWS
                              && batch.n_slots + slots <= MAX_SLOTS;
            if (batch.count && (!fits || batch.parts[batch.count - 1].job == job))
                run(batch), batch = {};
            part.at = batch.n_rows, part.slots = batch.n_slots;
            batch.parts[batch.count++] = part;
            batch.n_rows += tiles * TILE, batch.n_slots += slots;
            batch.most_tiles = larger(batch.most_tiles, tiles);
            batch.most_slices = larger(batch.most_slices, n_slices(part));
            batch.most_components = larger(batch.most_components, M);
        }
    }
    if (batch.count)
        run(batch);
}

/* Moves on to the part's rows from `first`, and returns how many of them the tile has. */
DEVICE int take_tile(Tile &tile, const Walk &walk, const Part &part, int64_t first)
{
    const int count = smaller(TILE, part.n_rows - first);
    take_rows(tile, walk.x, features(walk.n_features), count,
              [&](int64_t i) { return row_at(walk, part.start + first + i); });
    return count;
}

/* sums += the slots, with a thread for each sum, and totals += the tiles' totals. */
static __global__ void fold(const __grid_constant__ Batch batch, int64_t n_cells,
                            const double *__restrict__ slots, const double *tile_totals,
                            double *sums, double *totals)
{
    SHARED(WarpSums, shared);
    const Part &part = batch.parts[blockIdx.y];
    const int64_t size = part.n_components * n_cells, k = grid_thread();
    if (k < size) {
        double sum = 0;
        for (int64_t slice = 0; slice < n_slices(part); slice++)
            sum += slots[part.slots + slice * size + k];
        sums[part.first * n_cells + k] += sum;
    }
    if (blockIdx.x == 0) {
        double total = 0;
        for (int64_t tile = threadIdx.x; tile * TILE < part.n_rows; tile += THREADS)
            total += tile_totals[part.at / TILE + tile];
        total = block_sum(shared, total);
        if (threadIdx.x == 0)
            totals[part.job] += total;
    }
}

static void fold_batch(Call &call, const Batch &batch, int64_t n_cells, const double *slots,
                       const double *tile_totals, double *sums, double *totals)
{
    const dim3 grid(larger(parts_of(batch.most_components * n_cells, THREADS), 1), batch.count);
    call.launch<WarpSums>(fold, grid, THREADS, batch, n_cells, slots, tile_totals, sums, totals);
}

/* ---- The best for each row ----------------------------------------------------------------- */

/* The least cost that a warp has seen for a row, and the first component that had it. */
struct Best { real cost; int label; };

constexpr real GREATEST = ${"3.402823466e38f" if real == "float" else "1.7976931348623157e308"};

DEVICE Best best_of_warps(const Best (&each)[WARPS][TILE], int i)
{
    Best best = each[0][i];
    UNROLL for (int w = 1; w < WARPS; w++)
        if (const Best other = each[w][i];
            other.cost < best.cost || (other.cost == best.cost && other.label < best.label))
            best = other;
    return best;
}
