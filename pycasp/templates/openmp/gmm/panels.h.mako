<%namespace file="../product.h.mako" import="product"/>\
/* ---- The near components' sums over a tile ----------------------------------------------------
 * They share their cells, so their sums are one matrix product, which is taken a panel of cells at
 * a time. A lane is now a cell. */

enum { SUM_COMPONENTS = ${sums.height}, SUM_VECTORS = ${sums.vectors} };
enum { PANEL_VECTORS = ${panel_vectors}, PANEL = PANEL_VECTORS * LANES };

/* What follows a thread's Work. After the chosen rows of each component come D doubles. */
typedef struct {
    vec cells[TILE][PANEL_VECTORS];
    Chosen chosen[];
} Panel;

/* A slot is (M, sum_width) reals and then, if any component is far, (M, cells) doubles. The last
 * cell, the count, is in no panel, where it might need a vector to itself for every row. It is
 * summed by lane, in a vector after the panels. */
INLINE int64_t panels_width(int D) { return round_up(n_cells(D) - 1, PANEL); }
INLINE int64_t sum_width(int D) { return panels_width(D) + LANES; }

INLINE double *far_sums(const Mixture *g, real *slot, int64_t m)
{
    const int D = FEATURES(g->n_features);
    return (double *)(slot + g->n_components * sum_width(D)) + m * n_cells(D);
}

/* Forms a panel with a row in each lane, where any cell is one product, and then transposes it.
 * Scaling the cells by the normaliser spares scaling the table. */
static void fill_panel(Work *w, const Cell *cells)
{
    Panel *panel = w->more;
    const TileRow *centred = w->centred;
    for (int column = 0; column < PANEL_VECTORS; column++, cells += LANES)
        for (int v = 0; v < TILE_VECTORS; v++) {
            vec square[LANES];
            UNROLL for (int c = 0; c < LANES; c++)
                square[c] = w->normaliser[v] * centred[cells[c].j][v] * centred[cells[c].k][v];
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++)
                panel->cells[v * LANES + i][column] = square[i];
        }
}

${product("add_products")}
/* Adds a panel to the sums of the n components from m on; n is a constant wherever it is used. */
INLINE void sum_block(const Work *w, int64_t m, int n, real *sums, int64_t width)
{
    const Panel *panel = w->more;
    const real *table = (const real *)(w->table + m);
    const int64_t n_rows = w->n_rows;

    for (int64_t first = 0; first < PANEL_VECTORS; first += SUM_VECTORS) {
        const real *rows[SUM_COMPONENTS];
        vec sum[SUM_COMPONENTS][SUM_VECTORS];
        UNROLL for (int k = 0; k < n; k++) {
            rows[k] = table + k * TILE;
            UNROLL for (int v = 0; v < SUM_VECTORS; v++)
                sum[k][v] = splat(0);
        }
        add_products(n, SUM_VECTORS, rows, panel->cells[0] + first, PANEL_VECTORS, n_rows, sum);
        UNROLL for (int k = 0; k < n; k++)
            UNROLL for (int v = 0; v < SUM_VECTORS; v++)
                ((vec *)(sums + (m + k) * width))[first + v] += sum[k][v];
    }
}

static void sum_dense(const Mixture *g, const Work *w, real *sums)
{
    const int64_t width = sum_width(FEATURES(g->n_features));
    for (int64_t m = 0; m < g->n_components;)
        switch (near_block(g, m, SUM_COMPONENTS)) {
% for n in range(sums.height, 0, -1):
        case ${n}: sum_block(w, m, ${n}, sums, width); m += ${n}; break;
% endfor
        default: m++;
        }
}

static void sum_sparse(const Mixture *g, const Work *w, real *sums)
{
    const Panel *panel = w->more;
    const int64_t width = sum_width(FEATURES(g->n_features));
    for (int64_t m = 0; m < g->n_components; m++) {
        const Chosen *chosen = panel->chosen + m;
        const real *table = (const real *)w->table[m];
        if (chosen->count == 0)
            continue;
        vec sum[PANEL_VECTORS] = {0};
        for (int n = 0; n < chosen->count; n++) {
            const int64_t i = chosen->rows[n];
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
                sum[v] += panel->cells[i][v] * table[i];
        }
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
            ((vec *)(sums + m * width))[v] += sum[v];
    }
}
