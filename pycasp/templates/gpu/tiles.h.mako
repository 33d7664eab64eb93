/* ---- Tiles ------------------------------------------------------------------------------------
 * A block holds a tile of rows in shared memory, transposed, a slab of columns at a time. Each lane
 * owns ROWS of the rows, and each warp owns a few components, centres or pivots, whose numbers are
 * broadcast to its lanes. So a thread keeps a small block of results in registers. */

enum { ROWS = ${tile_rows // gpu.warp}, TILE = WARP * ROWS };
enum { SLAB = ${slab}, ONE_SLAB = ${int(slab == n_features)} };
enum { HEIGHT = ${height}, GROUP = WARPS * HEIGHT };  /* How many a warp owns, and a block. */

#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)
#define EACH_HEIGHT UNROLL for (int h = 0; h < HEIGHT; h++)

typedef PACK(ROWS) RowPack;
typedef PACK(HEIGHT) HeightPack;

/* D is a constant, unless the library serves every feature count. */
DEVICE int features(int at_run_time) { return ${n_features or "at_run_time"}; }

typedef struct {
    RowPack columns[SLAB][WARP + 1];  /* The spare pack spreads a row over the banks. */
    int64_t row[TILE];
} Tile;

/* Eight lanes read adjacent numbers of one row, which is a whole sector of memory. */
DEVICE void load_slab(LOCAL Tile *tile, GLOBAL const real *restrict x, int D, int first)
{
    const int width = lesser(SLAB, D - first);
    UNROLL for (int above = 0; above < TILE; above += THREADS / 8) {
        const unsigned i = above + THREAD / 8;
        GLOBAL const real *row = x + tile->row[i] * D + first;
        UNROLL for (int left = 0; left < SLAB; left += 8) {
            const int d = left + THREAD % 8;
            if (d < width)
                COPY_SOON(&tile->columns[d][i / ROWS].at[i % ROWS], row + d);
        }
    }
}

/* Which of `count` rows this thread names to `take_rows`. Copies of the last fill up the tile. */
DEVICE int own_place(int64_t count) { return smaller(thread(), count - 1); }

/* Moves on to other rows. Each of the first TILE threads names one. */
DEVICE void take_rows(LOCAL Tile *tile, GLOBAL const real *x, int D, int64_t row)
{
    BARRIER();
    if (thread() < TILE)
        tile->row[thread()] = row;
    BARRIER();
    if (ONE_SLAB)
        load_slab(tile, x, D, 0);
}

/* Moves on to the columns from `first`. Then warps stage their own numbers for those columns in
 * shared memory, and after a barrier they can use both. */
DEVICE void take_slab(LOCAL Tile *tile, GLOBAL const real *x, int D, int first)
{
    BARRIER();
    if (!ONE_SLAB)
        load_slab(tile, x, D, first);
}
