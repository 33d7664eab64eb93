<% by_cell = variant in ("V1", "V2") %>\
/* ---- The sums of variant ${variant} (Gonina's thesis, section 5.3) -----------------------------
% if variant == "V1":
 * A block owns one cell of one component, and its threads share out the rows.
% elif variant == "V2":
 * A block owns one cell of every component, and its threads share out the rows.
% elif variant == "V3":
 * A block owns a component and a thread owns a cell, for the rows in order.
% else:
 * A block owns a component and a slice of the rows, and a thread owns a cell.
% endif
 * A part is a chunk of rows whose posteriors are held as (M, rows). The rows are gathered as
 * ${"(D, rows)" if by_cell else "(rows, D)"}, so that adjacent threads read adjacent numbers. */

enum { LONGEST_SUM = 256 };  /* Terms, before it goes into float64. */

KERNEL void gather_rows(View view, Part part, GLOBAL real *rows)
{
    const int64_t k = grid_thread(), D = features(view.n_features);
    if (k < part.n_rows * D)
% if by_cell:
        rows[k] = view.x[row_at(view, part.start + k % part.n_rows) * D + k / part.n_rows];
% else:
        rows[k] = view.x[row_at(view, part.start + k / D) * D + k % D];
% endif
}

typedef struct { GLOBAL const real *rows, *table; int64_t n_rows; } Chunk;

/* One cell of component m, over the rows start, start + apart, ... before `stop`. */
DEVICE wide sum_rows(Chunk chunk, Mixture g, int m, int place, int64_t start, int64_t stop, int apart)
{
    const Cell cell = cell_at(place, g.D);
    const int64_t down = ${"1" if by_cell else "g.D"}, across = ${"chunk.n_rows" if by_cell else "1"};
    GLOBAL const real *posteriors = chunk.table + m * chunk.n_rows, *origin = component(g, m) + ORIGIN;
    const bool is_far = component(g, m)[FAR];
    wide total = widen(0);
    for (; start < stop; start += LONGEST_SUM * apart) {
        real sum = 0;
        for (int64_t i = start; i < smaller(start + LONGEST_SUM * apart, stop); i += apart) {
            GLOBAL const real *row = chunk.rows + i * down;
            const real p = posteriors[i];
            if (p > 0 && is_far) {
                total = add_far(total, p, cell, row, across, origin, g.D);
            } else if (p > 0) {
                const real a = cell.j < g.D ? row[cell.j * across] - origin[cell.j] : 1;
                sum += p * (cell.k < g.D ? a * (row[cell.k * across] - origin[cell.k]) : a);
            }
        }
        total = wide_add(total, widen(sum));
    }
    return total;
}

% if by_cell:
KERNEL void sum_chunk(LOCAL Terms *shared, Pass pass, Part part, Chunk chunk, GLOBAL wide *sums)
{
    const Mixture g = mixture_of(pass, part);
    const int cells = n_cells(g.D), place = BLOCK(x) % cells;
    for (int m = BLOCK(x) / cells; m < g.M; m += BLOCKS(x) / cells) {
        const wide sum = block_sum(shared, sum_rows(chunk, g, m, place, thread(), part.n_rows, THREADS));
        if (thread() == 0)
            add_to(sums + (part.first + m) * cells + place, sum);
        BARRIER();
    }
}
% else:
KERNEL void sum_chunk(Pass pass, Part part, Chunk chunk, GLOBAL wide *sums)
{
    const Mixture g = mixture_of(pass, part);
    const int cells = n_cells(g.D);
    const int64_t m = BLOCK(x), start = BLOCK(y) * part.slice_rows;
    const int64_t stop = smaller(start + part.slice_rows, part.n_rows);
    for (int place = thread(); place < cells; place += THREADS) {
        const wide sum = sum_rows(chunk, g, m, place, start, stop, 1);
% if variant == "V3":
        add_to(sums + (part.first + m) * cells + place, sum);
% else:
        sums[part.slots + ((int64_t)BLOCK(y) * g.M + m) * cells + place] = sum;
% endif
    }
}
% endif
