/* ---- The fused sums ---------------------------------------------------------------------------
 * sums[m][c] = sum_i posterior[i][m] cell[i][c], as a matrix product that skips negligible rows. A
 * part's work space holds the costs that `score_rows` found, and then the rows' cells. Reading a cost
 * back is quicker than working it out again.
 *
 * A block owns a slice of the rows, a band of the components and a panel of the cells. A warp owns
 * DEPTH of those components and a lane owns SPAN of those cells, with their sums in its registers.
 * The rows go through shared memory a stage at a time. */

enum { DEPTH = ${panels.depth}, BAND = WARPS * DEPTH, SPAN = ${panels.span}, PANEL = WARP * SPAN };
enum { STAGE = TILE < 32 ? TILE : 32 };  /* Rows: each is a bit of a mask, and all lie in one tile. */
enum { LONGEST_SUM = 512 };              /* Rows, before it goes into float64. */

#define EACH_DEPTH UNROLL for (int h = 0; h < DEPTH; h++)
#define EACH_SPAN UNROLL for (int s = 0; s < SPAN; s++)

typedef PACK(DEPTH) DepthPack;
typedef PACK(16 / sizeof(real)) CellPack;

DEVICE int n_panels(int D) { return parts_of(n_cells(D), PANEL); }

/* Where a panel of the part's cells starts, as (rows, PANEL). */
DEVICE int64_t panel_at(Part part, int panel)
{
    return part.work + parts_of(part.n_rows, TILE) * TILE * (part.n_components + panel * PANEL);
}

typedef struct { int64_t row[TILE]; } RowNumbers;

/* The cells about the origin that all near components share. A block owns a tile, and a warp takes
 * every WARPS-th of its rows. What fills up the last tile and the last panel means nothing. */
KERNEL void write_cells(LOCAL RowNumbers *shared, Pass pass, GLOBAL const Part *parts,
                        GLOBAL real *restrict work)
{
    const Part part = parts[BLOCK(y)];
    const Mixture g = mixture_of(pass, part);
    const int D = g.D, first = BLOCK(x) * TILE, count = smaller(TILE, part.n_rows - first);
    if (thread() < TILE && count > 0)
        shared->row[thread()] = row_at(pass.view, part.start + first + own_place(count));
    BARRIER();

    int near = 0;
    while (near < g.M - 1 && component(g, near)[FAR])
        near++;
    GLOBAL const real *origin = component(g, near) + ORIGIN;
    ROLLED for (int place = lane(); count > 0 && place < n_panels(D) * PANEL; place += WARP) {
        const Cell cell = cell_at(lesser(place, n_cells(D) - 1), D);
        const int j = lesser(cell.j, D - 1), k = lesser(cell.k, D - 1);
        const real origin_j = origin[j], origin_k = origin[k];
        GLOBAL real *out = work + panel_at(part, place / PANEL) + (int64_t)first * PANEL + place % PANEL;
        real values[TILE / WARPS];  /* So that no load waits for a store. */
        UNROLL for (int n = 0; n < TILE / WARPS; n++) {
            GLOBAL const real *row = pass.view.x + shared->row[n * WARPS + warp()] * D;
            const real a = row[j] - origin_j, b = row[k] - origin_k;
            values[n] = (cell.j < D ? a : 1) * (cell.k < D ? b : 1);
        }
        UNROLL for (int n = 0; n < TILE / WARPS; n++)
            out[(n * WARPS + warp()) * PANEL] = values[n];
    }
}

enum { PACKS = STAGE * PANEL * sizeof(real) / sizeof(CellPack) };

typedef struct {
    union { real of[STAGE][PANEL]; CellPack packs[PACKS]; } cells;
    DepthPack posteriors[WARPS][STAGE];
    unsigned wanted[WARPS][STAGE];  /* The row's own bit, unless it is negligible for that warp. */
    real cutoff[BAND];              /* Infinite for a component that is not being summed. */
} Stage;

DEVICE unsigned bit_of(int i) { return 0x80000000u >> i; }

/* A block's share of a part: the rows [start, stop), the components from `band` on, and `width`
 * cells from `place` on. */
typedef struct {
    Mixture g;
    GLOBAL const real *costs;
    GLOBAL const Norm *norms;
    GLOBAL wide *slot;  /* The first sum of the warp's first component. */
    int start, stop, band, place, width;
} Share;

DEVICE void choose_components(LOCAL Stage *shared, Share share, bool far)
{
    if (thread() < BAND) {
        GLOBAL const real *terms = component(share.g, share.band + thread());
        const bool is_chosen = share.band + thread() < share.g.M && (terms[FAR] != 0) == far;
        shared->cutoff[thread()] = is_chosen ? terms[CUTOFF] : INFINITY;
    }
}

DEVICE bool is_summed(LOCAL const Stage *shared, int h) { return shared->cutoff[warp() * DEPTH + h] < INFINITY; }

/* For the rows from `first`. */
DEVICE void stage_posteriors(LOCAL Stage *shared, Share share, int first)
{
    ROLLED for (int k = thread(); k < WARPS * STAGE; k += THREADS) {
        const int w = k / STAGE, i = k % STAGE, m = share.band + w * DEPTH, M = share.g.M;
        bool is_wanted = false;
        if (first + i < share.stop && m < M) {
            const Norm norm = share.norms[first + i];
            GLOBAL const real *costs = share.costs + cost_at(M, first + i, m);
            DepthPack p;
            EACH_DEPTH p.at[h] = posterior(norm, m + h < M ? costs[h * TILE] : GREATEST);
            EACH_DEPTH is_wanted |= p.at[h] > shared->cutoff[w * DEPTH + h];
            shared->posteriors[w][i] = p;
        }
        shared->wanted[w][i] = is_wanted ? bit_of(i) : 0;
    }
}

DEVICE unsigned wanted_rows(LOCAL const Stage *shared)
{
    unsigned rows = 0;
    UNROLL for (int i = 0; i < STAGE; i++)
        rows |= shared->wanted[warp()][i];
    return rows;
}

#define EACH_BIT(i, mask) \
    for (unsigned left = mask, i; left && (i = LEADING_ZEROS(left), true); left ^= bit_of(i))

/* `cells` is the part's panel. */
DEVICE void sum_near(LOCAL Stage *shared, Share share, GLOBAL const real *cells)
{
    choose_components(shared, share, false);
    real sums[DEPTH][SPAN];
    EACH_DEPTH EACH_SPAN sums[h][s] = 0;
    bool has_begun = false;
    for (int first = share.start, length = 0; first < share.stop; first += STAGE) {
        BARRIER();
        GLOBAL const CellPack *packs = (GLOBAL const CellPack *)(cells + (int64_t)first * PANEL);
        UNROLL for (int k = 0; k < PACKS; k += THREADS)
            if (k + thread() < PACKS)
                COPY_SOON(shared->cells.packs + k + thread(), packs + k + thread());
        stage_posteriors(shared, share, first);
        BARRIER();
        if (share.band + warp() * DEPTH >= share.g.M)
            continue;

        const unsigned rows = wanted_rows(shared);
        EACH_BIT(i, rows) {
            const DepthPack p = shared->posteriors[warp()][i];
            EACH_SPAN {
                const real cell = shared->cells.of[i][s * WARP + lane()];
                EACH_DEPTH sums[h][s] = fma(p.at[h], cell, sums[h][s]);
            }
        }
        length += COUNT_ONES(rows);
        if (length > LONGEST_SUM - STAGE || first + STAGE >= share.stop) {
            EACH_DEPTH if (is_summed(shared, h)) {
                GLOBAL wide *to = share.slot + (int64_t)h * n_cells(share.g.D) + lane();
                wide before[SPAN];
                EACH_SPAN before[s] = has_begun && s * WARP + lane() < share.width ? to[s * WARP] : widen(0);
                EACH_SPAN if (s * WARP + lane() < share.width)
                    to[s * WARP] = wide_add(before[s], widen(sums[h][s]));
            }
            EACH_DEPTH EACH_SPAN sums[h][s] = 0;
            has_begun = true, length = 0;
        }
    }
}

/* A far component has its own origin, and is summed in float64 from the rows themselves.
 * `position` is that of the part's first row. */
DEVICE void sum_far(LOCAL Stage *shared, Share share, View view, int64_t position)
{
    BARRIER();
    choose_components(shared, share, true);
    BARRIER();
    int stop = share.start;
    for (int k = 0; k < BAND; k++)
        stop = shared->cutoff[k] < INFINITY ? share.stop : stop;

    const int D = share.g.D;
    for (int first = share.start; first < stop; first += STAGE) {
        BARRIER();
        stage_posteriors(shared, share, first);
        BARRIER();
        const unsigned any_rows = wanted_rows(shared);
        ROLLED for (int h = 0; h < DEPTH; h++) {
            unsigned rows = 0;
            EACH_BIT(i, any_rows)
                rows |= shared->posteriors[warp()][i].at[h] > shared->cutoff[warp() * DEPTH + h] ? bit_of(i) : 0;
            if (!is_summed(shared, h) || !(rows || first == share.start))
                continue;
            GLOBAL const real *origin = component(share.g, share.band + warp() * DEPTH + h) + ORIGIN;
            ROLLED for (int c = lane(); c < share.width; c += WARP) {
                const Cell cell = cell_at(share.place + c, D);
                GLOBAL wide *to = share.slot + (int64_t)h * n_cells(D) + c;
                wide sum = first == share.start ? widen(0) : *to;
                EACH_BIT(i, rows) {
                    GLOBAL const real *row = view.x + row_at(view, position + first + i) * D;
                    sum = add_far(sum, shared->posteriors[warp()][i].at[h], cell, row, 1, origin, D);
                }
                *to = sum;
            }
        }
    }
}

/* The grid's x is a band and a panel, its y a part and its z a slice. */
BOUNDED_KERNEL(${panels.resident_blocks})
void sum_fused(LOCAL Stage *shared, Pass pass, GLOBAL const Part *parts, GLOBAL const Norm *norms,
               GLOBAL const real *work, GLOBAL wide *slots)
{
    GLOBAL const Part *part = parts + BLOCK(y);
    const Mixture g = mixture_of(pass, *part);
    const int cells = n_cells(g.D), panel = BLOCK(x) % n_panels(g.D), place = panel * PANEL;
    const int band = BLOCK(x) / n_panels(g.D) * BAND;
    const int start = smaller(BLOCK(z) * part->slice_rows, part->n_rows);
    const int stop = band < g.M ? smaller(start + part->slice_rows, part->n_rows) : start;
    const int64_t own = (int64_t)BLOCK(z) * g.M + band + warp() * DEPTH;
    const Share share = {g, work + part->work, norms + part->at, slots + part->slots + own * cells + place,
                         start, stop, band, place, lesser(PANEL, cells - place)};
    sum_near(shared, share, work + panel_at(*part, panel));
    sum_far(shared, share, pass.view, part->start);
}
