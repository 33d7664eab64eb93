/* ---- Passes, which `specializers/shapes.py` plans ----------------------------------------------
 * A pass visits the rows [start, stop) of each interval in turn, and a row's position is the number
 * visited before it. A job gives one model a run of positions.
 *
 * Jobs are cut into parts, and a batch of parts shares a grid, whose y is the part. A part's rows are
 * summed in slices, each into a slot of its own, and the slots are folded in order. There are no
 * atomic sums, so a pass repeats to the bit. */

typedef struct {
    GLOBAL const real *x;
    GLOBAL const int64_t *intervals, *ends;  /* ends[k] is the position after interval k. */
    int64_t n_intervals, n_rows;
    int n_features;
} View;

typedef struct {
    int64_t job, first, n_components;  /* `first` numbers its first component among all jobs'. */
    int64_t start, n_rows, slice_rows;
    int64_t at, slots, work;           /* Where its rows, its slots and its work space start. */
} Part;

DEVICE int64_t row_at(View view, int64_t position)
{
    if (view.n_intervals == 1)
        return view.intervals[0] + position;
    int64_t k = 0;
    for (int64_t last = view.n_intervals - 1; k < last;) {
        const int64_t middle = (k + last) / 2;
        if (view.ends[middle] > position)
            last = middle;
        else
            k = middle + 1;
    }
    return view.intervals[2 * k + 1] - (view.ends[k] - position);
}

/* Moves on to `count` rows, from this position. */
DEVICE void take_tile(LOCAL Tile *tile, View view, int64_t position, int count)
{
    const int64_t row = thread() < TILE ? row_at(view, position + own_place(count)) : 0;
    take_rows(tile, view.x, features(view.n_features), row);
}

/* sums += the slots, with a thread for each sum, and totals += the tiles' totals. */
KERNEL void fold(LOCAL Terms *shared, GLOBAL const Part *parts, int64_t n_cells,
                 GLOBAL const wide *restrict slots, GLOBAL const wide *tile_totals,
                 GLOBAL wide *sums, GLOBAL wide *totals)
{
    const Part part = parts[BLOCK(y)];
    const int64_t size = part.n_components * n_cells, k = grid_thread();
    if (k < size) {
        wide sum = widen(0);
        for (int64_t slice = 0; slice * part.slice_rows < part.n_rows; slice++)
            sum = wide_add(sum, slots[part.slots + slice * size + k]);
        add_to(sums + part.first * n_cells + k, sum);
    }
    wide total = widen(0);
    for (int64_t tile = thread(); BLOCK(x) == 0 && tile * TILE < part.n_rows; tile += THREADS)
        total = wide_add(total, tile_totals[part.at / TILE + tile]);
    total = block_sum(shared, total);
    if (k == 0)
        add_to(totals + part.job, total);
}

/* ---- The best for each row ----------------------------------------------------------------- */

/* The least cost that a warp has seen for a row, and the first component that had it. */
typedef struct { real cost; int label; } Best;

#define GREATEST ${"3.402823466e38f" if real == "float" else "1.7976931348623157e308"}

DEVICE Best best_of(real cost, int label) { const Best best = {cost, label}; return best; }

DEVICE Best best_of_warps(LOCAL Best each[WARPS][TILE], int i)
{
    Best best = each[0][i];
    UNROLL for (int w = 1; w < WARPS; w++) {
        const Best other = each[w][i];
        if (other.cost < best.cost || (other.cost == best.cost && other.label < best.label))
            best = other;
    }
    return best;
}
