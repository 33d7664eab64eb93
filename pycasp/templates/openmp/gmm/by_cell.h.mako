/* In V3 and V4 a lane is a cell, and a task takes its rows in order. A tile keeps its rows as
 * [z, 1], padded with 1s to whole vectors. A task sums into a matrix with rows of that width:
 * for full covariances the lower triangle of [z, 1] [z, 1]', and for diagonal ones the squares of
 * [z, 1] above [z, 1] itself. */

INLINE int64_t row_vectors(int64_t D) { return D / LANES + 1; }
INLINE int64_t matrix_vectors(int64_t D) { return (FULL ? D + 1 : 2) * row_vectors(D); }
INLINE int64_t tile_bytes(int64_t D) { return TILE * row_vectors(D) * sizeof(vec); }

static void prepare_tile(const Mixture *g, Work *w)
{
    const int D = FEATURES(g->n_features), width = row_vectors(D);
    vec *z = w->more;
    for (int column = 0; column < width; column++)
        for (int v = 0; v < TILE_VECTORS; v++) {
            vec square[LANES];
            UNROLL for (int d = 0; d < LANES; d++)
                square[d] = w->centred[smaller(column * LANES + d, D)][v];
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++)
                z[(v * LANES + i) * width + column] = square[i];
        }
}

% if covariance == "full":
enum { BAND = 8 };  /* rows of the matrix that stay in registers, one vector wide */

/* Adds to the matrix's rows [j, j + n); n is a constant wherever it is used. */
INLINE void add_band(int64_t width, const vec *z, const real *posteriors, int n_rows, int64_t j,
                     int n, vec *matrix)
{
    for (int64_t v = 0; v * LANES < j + n; v++) {
        vec sum[BAND] = {0};
        for (int64_t i = 0; i < n_rows; i++) {
            const vec weighted = z[i * width + v] * posteriors[i];
            UNROLL for (int k = 0; k < n; k++)
                sum[k] += weighted * ((const real *)(z + i * width))[j + k];
        }
        UNROLL for (int k = 0; k < n; k++)
            matrix[(j + k) * width + v] += sum[k];
    }
}

INLINE void add_rows(int D, const vec *z, const real *posteriors, int n_rows, vec *matrix)
{
    switch ((D + 1) % BAND) {  /* The short band goes first, where it has least to do. */
% for n in range(1, 8):
    case ${n}: add_band(row_vectors(D), z, posteriors, n_rows, 0, ${n}, matrix); break;
% endfor
    }
    for (int j = (D + 1) % BAND; j <= D; j += BAND)
        add_band(row_vectors(D), z, posteriors, n_rows, j, BAND, matrix);
}
% else:
enum { BAND = 4 };  /* vectors of the matrix's two rows that stay in registers */

/* Adds to the matrix's vectors [first, first + n); n is a constant wherever it is used. */
INLINE void add_band(int64_t width, const vec *z, const real *posteriors, int n_rows, int64_t first,
                     int n, vec *matrix)
{
    vec squares[BAND] = {0}, sum[BAND] = {0};
    for (int64_t i = 0; i < n_rows; i++)
        UNROLL for (int v = 0; v < n; v++) {
            const vec value = z[i * width + first + v], weighted = value * posteriors[i];
            squares[v] += weighted * value;
            sum[v] += weighted;
        }
    UNROLL for (int v = 0; v < n; v++) {
        matrix[first + v] += squares[v];
        matrix[width + first + v] += sum[v];
    }
}

INLINE void add_rows(int D, const vec *z, const real *posteriors, int n_rows, vec *matrix)
{
    const int64_t width = row_vectors(D);
    switch (width % BAND) {
% for n in range(1, 4):
    case ${n}: add_band(width, z, posteriors, n_rows, 0, ${n}, matrix); break;
% endfor
    }
    for (int64_t first = width % BAND; first < width; first += BAND)
        add_band(width, z, posteriors, n_rows, first, BAND, matrix);
}
% endif

/* matrix = component m's sums over the chunk's rows [start, stop). */
static void sum_rows(const Chunk *chunk, int64_t m, int64_t start, int64_t stop, vec *matrix)
{
    const int D = FEATURES(chunk->g->n_features);
    memset(matrix, 0, matrix_vectors(D) * sizeof(vec));
    for (int64_t n; start < stop; start += n) {
        const Work *w = chunk->tiles + start / TILE;
        const int i = start % TILE;
        n = smaller(TILE - i, stop - start);
        const vec *z = (const vec *)w->more + i * row_vectors(D);
        add_rows(D, z, (const real *)w->table[m] + i, n, matrix);
    }
}

static void add_matrix(const Chunk *chunk, int64_t m, const vec *matrix)
{
    const int D = FEATURES(chunk->g->n_features);
    for (int64_t c = 0; c < n_cells(D); c++) {
        const Cell cell = chunk->cells[c];
        const int64_t row = FULL ? cell.j : cell.j == D;
        chunk->sums[m * n_cells(D) + c] += ((const real *)(matrix + row * row_vectors(D)))[cell.k];
    }
}

% if variant == "V3":
/* A matrix for each thread, on cache lines of its own. */
INLINE int64_t own_vectors(int64_t D)
{
    return round_up(matrix_vectors(D), CACHE_LINE / sizeof(vec));
}

INLINE int64_t scratch_bytes(const Pass *pass)
{
    return pass->slices.threads * own_vectors(pass->n_features) * sizeof(vec);
}

/* V3: a task for each component. */
static void sum_chunk(const Chunk *chunk)
{
    vec *matrix = (vec *)chunk->scratch + omp_get_thread_num() * own_vectors(chunk->g->n_features);

    #pragma omp for schedule(dynamic)
    for (int64_t m = 0; m < chunk->g->n_components; m++)
        if (!is_far(chunk->g, m)) {
            sum_rows(chunk, m, 0, chunk->n_rows, matrix);
            add_matrix(chunk, m, matrix);
        }
}
% else:
enum { PARTS = ${row_parts}, GROUP_BYTES = 1 << 19 };

/* The components whose matrices are held at once, with one matrix for each part. */
INLINE int64_t group_size(int64_t D)
{
    return larger(1, GROUP_BYTES / (PARTS * matrix_vectors(D) * sizeof(vec)));
}

INLINE int64_t scratch_bytes(const Pass *pass)
{
    const int64_t D = pass->n_features;
    return smaller(group_size(D), pass->most_components) * PARTS * matrix_vectors(D) * sizeof(vec);
}

/* V4: a task for each component and part of the rows, and then a reduction over the parts. */
static void sum_chunk(const Chunk *chunk)
{
    const Mixture *g = chunk->g;
    const int64_t D = FEATURES(g->n_features), size = matrix_vectors(D), n_rows = chunk->n_rows;
    vec *matrices = chunk->scratch;

    for (int64_t first = 0; first < g->n_components; first += group_size(D)) {
        const int64_t n = smaller(group_size(D), g->n_components - first);

        #pragma omp for schedule(static)
        for (int64_t task = 0; task < PARTS * n; task++) {
            const int64_t part = task / n, m = first + task % n;
            if (!is_far(g, m))
                sum_rows(chunk, m, n_rows * part / PARTS, n_rows * (part + 1) / PARTS,
                         matrices + task * size);
        }

        #pragma omp for schedule(static)
        for (int64_t k = 0; k < n; k++)
            if (!is_far(g, first + k)) {
                for (int64_t part = 1; part < PARTS; part++)
                    for (int64_t v = 0; v < size; v++)
                        matrices[k * size + v] += matrices[(part * n + k) * size + v];
                add_matrix(chunk, first + k, matrices + k * size);
            }
    }
}
% endif
