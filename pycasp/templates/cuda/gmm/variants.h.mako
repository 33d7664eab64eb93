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

constexpr bool HAS_SLOTS = ${"true" if variant == "V4" else "false"};
constexpr int LONGEST_SUM = 256;  /* Terms, before it goes into double. */

static Cut cut_of(int64_t M, int D)
{
    return {larger((1 << 23) / (M + D) / TILE, 1) * TILE, ${row_parts if variant == "V4" else 1}};
}

static int64_t spare_reals(const Batch &batch, int D)
{
    int64_t most = 0;
    for (const Part *part = batch.parts; part < batch.parts + batch.count; part++)
        most = larger(most, part->n_rows * (part->n_components + D));
    return most;
}

static __global__ void gather_rows(Walk walk, Part part, real *rows)
{
    const int64_t k = grid_thread(), D = features(walk.n_features);
    if (k < part.n_rows * D)
% if by_cell:
        rows[k] = walk.x[row_at(walk, part.start + k % part.n_rows) * D + k / part.n_rows];
% else:
        rows[k] = walk.x[row_at(walk, part.start + k / D) * D + k % D];
% endif
}

struct Chunk { const real *rows, *table; int64_t n_rows; };

/* Over the rows start, start + step, ... before `stop`, with products of type T. */
template <typename T>
DEVICE double sum_cell(const Chunk &chunk, const Mixture &g, int m, Cell cell, int64_t start,
                       int64_t stop, int step)
{
    const real *__restrict__ posteriors = chunk.table + m * chunk.n_rows, *origin = g[m] + ORIGIN;
    double total = 0;
    for (; start < stop; start += LONGEST_SUM * step) {
        T sum = 0;
        for (int64_t i = start; i < smaller(start + LONGEST_SUM * step, stop); i += step)
            if (const T p = posteriors[i]; p > 0)
% if by_cell:
                sum += p * value_of<T>(cell, chunk.rows + i, chunk.n_rows, origin, g.D);
% else:
                sum += p * value_of<T>(cell, chunk.rows + i * g.D, 1, origin, g.D);
% endif
        total += sum;
    }
    return total;
}

DEVICE double sum_rows(const Chunk &chunk, const Mixture &g, int m, int place, int64_t start,
                       int64_t stop, int step)
{
    const Cell cell = cell_at(place, g.D);
    return g[m][FAR] ? sum_cell<double>(chunk, g, m, cell, start, stop, step)
                     : sum_cell<real>(chunk, g, m, cell, start, stop, step);
}

static __global__ __launch_bounds__(THREADS, 2)
void sum_chunk(Pass pass, Part part, Chunk chunk, double *sums)
{
    const Mixture g(pass, part);
    const int64_t cells = n_cells(g.D);
% if by_cell:
    SHARED(WarpSums, shared);
    const int place = blockIdx.x % cells;
    for (int m = blockIdx.x / cells; m < g.M; m += gridDim.x / cells) {
        const double own = sum_rows(chunk, g, m, place, threadIdx.x, part.n_rows, THREADS);
        const double sum = block_sum(shared, own);
        if (threadIdx.x == 0)
            sums[(part.first + m) * cells + place] += sum;
        __syncthreads();
    }
% else:
    const int m = blockIdx.x;
    const int64_t start = blockIdx.y * part.slice_rows;
    const int64_t stop = smaller(start + part.slice_rows, part.n_rows);
    for (int place = threadIdx.x; place < cells; place += blockDim.x)
% if variant == "V3":
        sums[(part.first + m) * cells + place] += sum_rows(chunk, g, m, place, start, stop, 1);
% else:
        sums[part.slots + (blockIdx.y * g.M + m) * cells + place] =
            sum_rows(chunk, g, m, place, start, stop, 1);
% endif
% endif
}

static void sum_batch(Call &call, const Pass &pass, const Batch &batch, const Norm *norms,
                      real *spare, double *sums)
{
    const int64_t D = pass.walk.n_features;
    for (const Part *part = batch.parts; part < batch.parts + batch.count; part++) {
        real *table = spare + part->n_rows * D;
        call.launch(gather_rows, parts_of(part->n_rows * D, THREADS), THREADS, pass.walk, *part,
                    spare);
        call.launch<Posteriors>(write_posteriors, parts_of(part->n_rows, TILE), THREADS, pass,
                                *part, norms, table, false);
% if by_cell:
        const dim3 grid(n_cells(D)${" * part->n_components" if variant == "V1" else ""});
        const int threads = THREADS;
% else:
        const dim3 grid(part->n_components, n_slices(*part));
        const int threads = smaller(parts_of(n_cells(D), WARP) * WARP, THREADS);
% endif
        call.launch<WarpSums>(sum_chunk, grid, threads, pass, *part,
                              Chunk{spare, table, part->n_rows}, sums);
    }
}
