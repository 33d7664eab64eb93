/* ---- Tiles ------------------------------------------------------------------------------------
 * A block holds a tile of rows in shared memory, transposed, a slab of columns at a time. Each lane
 * owns ROWS of the rows, and each warp owns a few components, centres or pivots, whose numbers are
 * broadcast to its lanes. So a thread keeps a small block of results in registers. */

constexpr int ROWS = ${tile_rows // 32}, TILE = WARP * ROWS, SLAB = ${slab};
constexpr bool ONE_SLAB = ${"true" if slab == n_features else "false"};

/* D is a constant, unless the library serves every feature count. */
BOTH int features(int64_t at_run_time) { return ${n_features or "at_run_time"}; }

struct Tile {
    Pack<ROWS> columns[SLAB][WARP + 1];  /* The spare pack spreads a row over the banks. */
    int64_t row[TILE];
};

/* Eight lanes read adjacent numbers of one row, which is a whole sector of memory. */
DEVICE void load_slab(Tile &tile, const real *__restrict__ x, int D, int first)
{
    const int width = lesser(SLAB, D - first);
    UNROLL for (int above = 0; above < TILE; above += THREADS / 8) {
        const int i = above + threadIdx.x / 8;
        const real *row = x + tile.row[i] * D + first;
        UNROLL for (int left = 0; left < SLAB; left += 8)
            if (const int d = left + threadIdx.x % 8; d < width)
                tile.columns[d][i / ROWS].at[i % ROWS] = row[d];
    }
}

/* Moves on to the rows row_of(0) to row_of(count - 1). Copies of the last fill up the tile. */
template <typename RowOf>
DEVICE void take_rows(Tile &tile, const real *x, int D, int64_t count, RowOf row_of)
{
    __syncthreads();
    if (threadIdx.x < TILE)
        tile.row[threadIdx.x] = row_of(smaller(threadIdx.x, count - 1));
    __syncthreads();
    if (ONE_SLAB)
        load_slab(tile, x, D, 0);
}

/* Goes through the columns before `end`. For each slab, a warp that is `busy` has its lanes call
 * stage(d, column), to put its own numbers in shared memory, and then all call use(width). */
template <typename Stage, typename Use>
DEVICE void for_each_slab(Tile &tile, const real *x, int D, int end, bool busy, Stage stage,
                          Use use)
{
    ROLLED for (int first = 0; first < end; first += SLAB) {
        const int width = lesser(SLAB, end - first);
        __syncthreads();
        if (!ONE_SLAB)
            load_slab(tile, x, D, first);
        ROLLED for (int d = lane(); busy && d < width; d += WARP)
            stage(d, first + d);
        __syncthreads();
        if (busy)
            use(width);
    }
}

#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)
#define EACH_HEIGHT UNROLL for (int h = 0; h < HEIGHT; h++)

constexpr int HEIGHT = ${height};           /* How many a warp owns, */
constexpr int GROUP = WARPS * HEIGHT;  /* and a block. */
