/* ---- The fused sums ---------------------------------------------------------------------------
 * A block owns a slice of the rows and a group of the components. For each tile it works out their
 * posteriors again, so no table of them ever exists. Then each warp adds up, in registers, the rows
 * that are not negligible for its own components. The rows are still in the first-level cache. */

enum { LONGEST_SUM = 512 };  /* Rows, before it goes into float64. */

typedef struct {
    Posteriors posteriors;
    unsigned wanted[WARPS][WARP];  /* Bit r is set if that lane's row r is not negligible. */
} Fusing;

DEVICE void add_wanted_rows(Sums *sums, LOCAL const Fusing *shared, GLOBAL const real *x, int D)
{
    LOCAL const int64_t *rows = shared->posteriors.costs.tile.row;
    ROLLED for (int owner = 0; owner < WARP; owner++) {
        unsigned left = shared->wanted[warp()][owner];
        ROLLED for (int r = 0; left; r++, left >>= 1)
            if (left & 1)
                add_row(sums, x + rows[owner * ROWS + r] * D, D, shared->posteriors.of[warp()][r][owner]);
    }
}

/* A far component, the warp's h, has its own origin and is summed in float64. A lane owns a cell. */
DEVICE void sum_far(LOCAL const Posteriors *shared, GLOBAL const real *x, int D,
                    GLOBAL const real *terms, int h, GLOBAL wide *cells)
{
    ROLLED for (int place = lane(); place < n_cells(D); place += WARP) {
        const Cell cell = cell_at(place, D);
        wide sum = widen(0);
        ROLLED for (int i = 0; i < TILE; i++) {
            const real p = shared->of[warp()][i % ROWS][i / ROWS].at[h];
            if (p > terms[CUTOFF])
                sum = add_far(sum, p, cell, x + shared->costs.tile.row[i] * D, 1, terms + ORIGIN, D);
        }
        add_to(cells + place, sum);
    }
}

/* With few sums in its registers, two blocks fit on a multiprocessor. */
BOUNDED_KERNEL(sizeof(Sums) > (ONE_SLAB ? 96 : 64) ? 1 : 2)
void sum_fused(LOCAL Fusing *shared, Pass pass, GLOBAL const Part *parts, GLOBAL const Norm *norms,
               GLOBAL wide *slots)
{
    GLOBAL const Part *part = parts + BLOCK(y);
    const Mixture g = mixture_of(pass, *part);
    const int D = g.D, group = BLOCK(x) * GROUP, m = group + warp() * HEIGHT;
    const int start = smaller(BLOCK(z) * part->slice_rows, part->n_rows);
    const int stop = group < g.M ? smaller(start + part->slice_rows, part->n_rows) : start;
    const int height = start < stop ? lesser(HEIGHT, g.M - m) : 0;
    GLOBAL const real *x = pass.walk.x;
    GLOBAL wide *slot = slots + part->slots + ((int64_t)BLOCK(z) * g.M + m) * n_cells(D);
    for (int64_t k = lane(); k < (int64_t)height * n_cells(D); k += WARP)
        slot[k] = widen(0);
    GLOBAL_BARRIER();

    unsigned near = 0;  /* A bit for each. Any one of them has the origin that they share. */
    int centre = m;
    EACH_HEIGHT if (h < height && !component(g, m + h)[FAR])
        near |= 1 << h, centre = m + h;

    Sums sums;
    begin_sums(&sums, component(g, centre) + ORIGIN, D, 0);
    for (int first = start; first < stop; first += TILE) {
        const int count = lesser(TILE, stop - first);
        take_tile(&shared->posteriors.costs.tile, pass.walk, part->start + first, count);
        HeightPack p[ROWS];
        find_posteriors(&shared->posteriors, x, g, m, norms + part->at + first, count, p);
        unsigned wanted = 0;
        EACH_HEIGHT if (near >> h & 1)
            EACH_ROW wanted |= (p[r].at[h] > component(g, m + h)[CUTOFF]) << r;
        shared->wanted[warp()][lane()] = wanted;
        BARRIER();

        ROLLED for (int panel = 0; near && panel < n_panels(D); panel++) {
            add_wanted_rows(&sums, shared, x, D);
            if (n_panels(D) > 1 || (first + TILE - start) % LONGEST_SUM == 0 || first + TILE >= stop) {
                EACH_HEIGHT if (near >> h & 1)
                    flush_sums(&sums, h, D, slot + (int64_t)h * n_cells(D));
                begin_sums(&sums, component(g, centre) + ORIGIN, D, (panel + 1) % n_panels(D));
            }
        }
        ROLLED for (int h = 0; h < height; h++)
            if (!(near >> h & 1))
                sum_far(&shared->posteriors, x, D, component(g, m + h), h, slot + (int64_t)h * n_cells(D));
    }
}
