/* ---- The fused sums ---------------------------------------------------------------------------
 * A block owns a slice of the rows and a group of the components. For each tile it works out their
 * posteriors again, so no table of them ever exists. Then each warp adds up, in registers, the rows
 * that are not negligible for its own components. The rows are still in the first-level cache. */

constexpr bool HAS_SLOTS = true;
constexpr int LONGEST_SUM = 512;  /* Rows, before it goes into double. */

static Cut cut_of(int64_t M, int) { return {MAX_ROWS, parts_of(FULL_GRID, parts_of(M, GROUP))}; }
static int64_t spare_reals(const Batch &, int) { return 0; }

/* Some of a tile's rows, as bit `lane` of lanes[r]. */
struct Chosen {
    unsigned lanes[ROWS];

    template <typename IsChosen> __device__ explicit Chosen(IsChosen is_chosen)
    {
        EACH_ROW lanes[r] = __ballot_sync(~0u, is_chosen(r));
    }

    /* Calls visit(row, posteriors) for each. */
    template <typename Visit>
    __device__ void for_each(const Posteriors &shared, const real *x, int D, Visit visit) const
    {
        EACH_ROW ROLLED for (unsigned left = lanes[r]; left; left &= left - 1) {
            const int owner = __ffs(left) - 1;
            visit(x + shared.costs.tile.row[owner * ROWS + r] * D, shared.of[warp()][r][owner]);
        }
    }
};

/* A far component, the warp's h, has its own origin and is summed in double. A lane owns a cell. */
DEVICE void sum_far(const Posteriors &shared, const real *x, int D, const real *terms, int h,
                    double *cells)
{
    const Chosen rows([&](int r) { return shared.of[warp()][r][lane()].at[h] > terms[CUTOFF]; });
    ROLLED for (int place = lane(); place < n_cells(D); place += WARP) {
        const Cell cell = cell_at(place, D);
        double sum = 0;
        rows.for_each(shared, x, D, [&](const real *row, const Pack<HEIGHT> &p) {
            sum += p.at[h] * value_of<double>(cell, row, 1, terms + ORIGIN, D);
        });
        cells[place] += sum;
    }
}

/* With few sums in its registers, two blocks fit on a multiprocessor. */
static __global__ __launch_bounds__(THREADS, sizeof(Sums) > (ONE_SLAB ? 96 : 64) ? 1 : 2)
void sum_fused(Pass pass, const __grid_constant__ Batch batch, const Norm *norms, double *slots)
{
    SHARED(Posteriors, shared);
    const Part &part = batch.parts[blockIdx.y];
    const Mixture g(pass, part);
    if (blockIdx.z >= n_slices(part) || blockIdx.x * GROUP >= g.M)
        return;
    const real *x = pass.walk.x;
    const int D = g.D, m = blockIdx.x * GROUP + warp() * HEIGHT, height = lesser(HEIGHT, g.M - m);
    const int start = blockIdx.z * part.slice_rows;
    const int stop = smaller(start + part.slice_rows, part.n_rows);
    double *slot = slots + part.slots + ((int64_t)blockIdx.z * g.M + m) * n_cells(D);
    for (int64_t k = lane(); k < height * n_cells(D); k += WARP)
        slot[k] = 0;

    unsigned near = 0;  /* A bit for each. Any one of them has the origin that they share. */
    EACH_HEIGHT near |= (h < height && !g[m + h][FAR]) << h;
    const auto centre = [&] { return g[m + (near ? __ffs(near) - 1 : 0)] + ORIGIN; };

    Sums sums;
    sums.begin(centre(), D, 0);
    for (int first = start; first < stop; first += TILE) {
        const int count = take_tile(shared.costs.tile, pass.walk, part, first);
        Pack<HEIGHT> p[ROWS];
        find_posteriors(shared, x, g, m, norms + part.at + first, count, p);
        if (height <= 0)
            continue;
        const Chosen rows([&](int r) {
            bool matters = false;
            EACH_HEIGHT matters |= (near >> h & 1) && p[r].at[h] > g[m + h][CUTOFF];
            return matters;
        });
        for (int panel = 0; panel < n_panels(D); panel++) {
            rows.for_each(shared, x, D,
                          [&](const real *row, Pack<HEIGHT> its) { sums.add(row, D, its); });
            if (n_panels(D) > 1 || (first + TILE - start) % LONGEST_SUM == 0
                || first + TILE >= stop) {
                EACH_HEIGHT if (near >> h & 1)
                    sums.flush(h, D, slot + h * n_cells(D));
                sums.begin(centre(), D, (panel + 1) % n_panels(D));
            }
        }
        ROLLED for (int h = 0; h < height; h++)
            if (!(near >> h & 1))
                sum_far(shared, x, D, g[m + h], h, slot + h * n_cells(D));
    }
}

static void sum_batch(Call &call, const Pass &pass, const Batch &batch, const Norm *norms, real *,
                      double *slots)
{
    const dim3 grid(parts_of(batch.most_components, GROUP), batch.count, batch.most_slices);
    call.launch<Posteriors>(sum_fused, grid, THREADS, pass, batch, norms, slots);
}
