/* ---- The fused sums ---------------------------------------------------------------------------
 * sums[m][c] = sum_i posterior[i][m] cell[i][c], as a matrix product that skips negligible rows. A
 * part's work space holds the costs that `score_rows` found, and then the rows' cells. Reading a cost
 * back is quicker than working it out again.
 *
 * A block owns a slice of the rows, a band of the components and a panel of the cells. A warp owns
 * DEPTH of those components and a lane owns SPAN of those cells, with their sums in its registers.
 * The rows go through shared memory a stage at a time. */

enum { DEPTH = ${panels.depth}, BAND = WARPS * DEPTH, SPAN = ${panels.span}, PANEL = WARP * SPAN };
enum { STAGE = 32 };         /* Rows: one for each bit of a mask. */
enum { LONGEST_SUM = 512 };  /* Rows, before it goes into float64. */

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
        shared->row[thread()] = row_at(pass.walk, part.start + first + own_place(count));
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
            GLOBAL const real *row = pass.walk.x + shared->row[n * WARPS + warp()] * D;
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
    real cutoff[BAND];              /* Infinite for a component that is far, or past the last. */
} Stage;

DEVICE unsigned bit_of(int i) { return 0x80000000u >> i; }

/* A part's costs and norms, for the components from `band` on. */
typedef struct { GLOBAL const real *costs; GLOBAL const Norm *norms; int M, band; } Table;

/* The rows from `first`, of which those from `stop` on are not wanted. */
DEVICE void fill_stage(LOCAL Stage *shared, Table table, GLOBAL const real *cells, int first, int stop)
{
    GLOBAL const CellPack *packs = (GLOBAL const CellPack *)(cells + (int64_t)first * PANEL);
    UNROLL for (int k = 0; k < PACKS; k += THREADS)
        if (k + thread() < PACKS)
            COPY_SOON(shared->cells.packs + k + thread(), packs + k + thread());

    ROLLED for (int k = thread(); k < WARPS * STAGE; k += THREADS) {
        const int w = k / STAGE, i = k % STAGE, m = table.band + w * DEPTH;
        bool is_wanted = false;
        if (first + i < stop && m < table.M) {
            const Norm norm = table.norms[first + i];
            GLOBAL const real *costs = table.costs + cost_at(table.M, first + i, m);
            DepthPack p;
            EACH_DEPTH p.at[h] = posterior(norm, m + h < table.M ? costs[h * TILE] : GREATEST);
            EACH_DEPTH is_wanted |= p.at[h] > shared->cutoff[w * DEPTH + h];
            shared->posteriors[w][i] = p;
        }
        shared->wanted[w][i] = is_wanted ? bit_of(i) : 0;
    }
}

/* Returns how many rows it added. */
DEVICE int add_stage(LOCAL const Stage *shared, real sums[DEPTH][SPAN])
{
    unsigned left = 0;
    UNROLL for (int i = 0; i < STAGE; i++)
        left |= shared->wanted[warp()][i];
    const int count = COUNT_ONES(left);
    while (left) {
        const int i = LEADING_ZEROS(left);
        left ^= bit_of(i);
        const DepthPack p = shared->posteriors[warp()][i];
        EACH_SPAN {
            const real cell = shared->cells.of[i][s * WARP + lane()];
            EACH_DEPTH sums[h][s] = fma(p.at[h], cell, sums[h][s]);
        }
    }
    return count;
}

/* A far component has its own origin, and is summed in float64. This is one of its cells. */
DEVICE wide sum_far(Table table, int own, Mixture g, Walk walk, int64_t position, int place, int start,
                    int stop)
{
    GLOBAL const real *terms = component(g, table.band + own);
    const Cell cell = cell_at(place, g.D);
    wide sum = widen(0);
    ROLLED for (int i = start; i < stop; i++) {
        const real p = posterior(table.norms[i], table.costs[cost_at(g.M, i, table.band + own)]);
        if (p > terms[CUTOFF])
            sum = add_far(sum, p, cell, walk.x + row_at(walk, position + i) * g.D, 1, terms + ORIGIN, g.D);
    }
    return sum;
}

/* The grid's x is a band and a panel, its y a part and its z a slice. */
BOUNDED_KERNEL(${panels.resident_blocks})
void sum_fused(LOCAL Stage *shared, Pass pass, GLOBAL const Part *parts, GLOBAL const Norm *norms,
               GLOBAL const real *work, GLOBAL wide *slots)
{
    GLOBAL const Part *part = parts + BLOCK(y);
    const Mixture g = mixture_of(pass, *part);
    const int cells = n_cells(g.D), panel = BLOCK(x) % n_panels(g.D), band = BLOCK(x) / n_panels(g.D) * BAND;
    const int start = smaller(BLOCK(z) * part->slice_rows, part->n_rows);
    const int stop = band < g.M ? smaller(start + part->slice_rows, part->n_rows) : start;
    const int width = lesser(PANEL, cells - panel * PANEL), own = warp() * DEPTH;
    const Table table = {work + part->work, norms + part->at, g.M, band};
    GLOBAL const real *own_cells = work + panel_at(*part, panel);
    GLOBAL wide *slot = slots + part->slots + ((int64_t)BLOCK(z) * g.M + band) * cells + panel * PANEL;
    if (thread() < BAND) {
        GLOBAL const real *terms = component(g, band + thread());
        shared->cutoff[thread()] = band + thread() >= g.M || terms[FAR] ? INFINITY : terms[CUTOFF];
    }

    real sums[DEPTH][SPAN];
    EACH_DEPTH EACH_SPAN sums[h][s] = 0;
    bool has_begun = false;
    for (int first = start, length = 0; first < stop; first += STAGE) {
        BARRIER();
        fill_stage(shared, table, own_cells, first, stop);
        BARRIER();
        if (band + own >= g.M)
            continue;
        length += add_stage(shared, sums);
        if (length > LONGEST_SUM - STAGE || first + STAGE >= stop) {
            EACH_DEPTH if (shared->cutoff[own + h] < INFINITY) {
                GLOBAL wide *to = slot + (int64_t)(own + h) * cells + lane();
                wide before[SPAN];
                EACH_SPAN before[s] = has_begun && s * WARP + lane() < width ? to[s * WARP] : widen(0);
                EACH_SPAN if (s * WARP + lane() < width)
                    to[s * WARP] = wide_add(before[s], widen(sums[h][s]));
            }
            EACH_DEPTH EACH_SPAN sums[h][s] = 0;
            has_begun = true, length = 0;
        }
    }

    ROLLED for (int k = 0; start < stop && k < lesser(BAND, g.M - band); k++)
        ROLLED for (int c = thread(); !(shared->cutoff[k] < INFINITY) && c < width; c += THREADS)
            slot[(int64_t)k * cells + c] =
                sum_far(table, k, g, pass.walk, part->start, panel * PANEL + c, start, stop);
}
