/* ---- Rows, tiles and slices -------------------------------------------------------------------
 * A pass visits the rows [start, stop) of each interval in turn, and a row's position is the
 * number visited before it. A job gives one model a run of positions. A long pass is cut into
 * launches: each has its own intervals, and `offset` is the position of its first row.
 *
 * A thread takes one slice of a job at a time, and goes through it TILE rows at a time. */

enum { TILE = ${tile_rows}, TILE_VECTORS = TILE / LANES };

typedef vec TileRow[TILE_VECTORS];  /* one number for each row of a tile */

typedef struct { int64_t start, stop; } Interval;
typedef struct { int64_t n_components, start, stop, slice_rows; } Job;

typedef struct {
    const Interval *interval;  /* where the next row is */
    int64_t row;
    int64_t position, end;     /* what is left, counted from the launch's first row */
    int64_t job;
} Slice;

typedef struct { Slice *each; int64_t count; int threads; } Slices;

/* D is a constant, unless the library serves every feature count. */
% if n_features:
#define FEATURES(at_run_time) ((void)(at_run_time), ${n_features})
% else:
#define FEATURES(at_run_time) ((int)(at_run_time))
% endif

/* Moves past the next run of adjacent rows, `most` at the longest, and returns its length. */
INLINE int64_t advance(Slice *slice, int64_t most)
{
    while (slice->row == slice->interval->stop)
        slice->row = (++slice->interval)->start;
    const int64_t n = smaller(most, slice->interval->stop - slice->row);
    slice->row += n;
    slice->position += n;
    return n;
}

/* Below about this many multiply-adds, waking threads costs more than it saves. */
enum { WORTH_THREADS = 400000 };

/* This launch's part of each job, in slices of `longest` rows at most, and the threads that they
 * are worth at `work` multiply-adds for each row and component. The caller frees `each`, which is
 * NULL if there was no memory for it. */
static Slices cut_into_slices(int threads, index_array intervals, int64_t offset, const Job *jobs,
                              int64_t n_jobs, int64_t longest, int64_t work)
{
    const Interval *first = (const Interval *)intervals.data;
    int64_t n_rows = 0, most_slices = 1, all_work = 0;
    for (int64_t i = 0; i < intervals.rows; i++)
        n_rows += first[i].stop - first[i].start;
    for (const Job *job = jobs; job < jobs + n_jobs; job++) {
        const int64_t length = smaller(job->slice_rows, longest);
        most_slices += smaller(job->stop - job->start, n_rows) / length + 1;
    }

    Slices slices = {malloc(most_slices * sizeof(Slice)), 0, 1};
    Slice at = {first, n_rows ? first->start : 0, 0, 0, 0};
    for (const Job *job = jobs; slices.each && job < jobs + n_jobs; job++, at.job++) {
        const int64_t stop = smaller(job->stop - offset, n_rows);
        for (int64_t start = larger(job->start - offset, 0); start < stop; start = at.end) {
            while (at.position < start)
                advance(&at, start - at.position);
            at.end = smaller(start + smaller(job->slice_rows, longest), stop);
            slices.each[slices.count++] = at;
            all_work += (at.end - start) * job->n_components * work;
        }
    }
    if (slices.count > 1 && all_work >= WORTH_THREADS)
        slices.threads = threads;
    return slices;
}

/* weight[i] = that of row i of the slice's next tile: 1 without `weights`, and 0 past its end. */
INLINE void next_weights(const Slice *slice, real_array weights, TileRow weight)
{
    const int n = smaller(TILE, slice->end - slice->position);
    for (int v = 0; v < TILE_VECTORS; v++)
        weight[v] = keep(lane_numbers() < n - v * LANES, splat(1));
    if (weights.rows)
        memcpy(weight, weights.data + slice->position, n * sizeof(real));
}

/* The next tile, as (TILE, D), followed by at least one vector that is safe to read. It is in x
 * itself if it lies well inside one interval, and is otherwise gathered into `spare`, where
 * copies of its first row fill it up. */
static const real *next_tile(Slice *slice, const real *x, int D, real *spare)
{
    const int n = smaller(TILE, slice->end - slice->position);
    if (n == TILE && (slice->interval->stop - slice->row - TILE) * D >= LANES) {
        advance(slice, TILE);
        return x + (slice->row - TILE) * D;
    }
    for (int64_t i = 0, run; i < n; i += run) {
        run = advance(slice, n - i);
        memcpy(spare + i * D, x + (slice->row - run) * D, run * D * sizeof(real));
    }
    for (int i = n; i < TILE; i++)
        memcpy(spare + i * D, spare, D * sizeof(real));
    store(spare + TILE * D, splat(0));
    return spare;
}

/* Starts to fetch one of the `parts` parts of the next tile, while this one is being worked on. */
INLINE void prefetch(const Slice *slice, const real *x, int64_t D, int part, int parts)
{
    const int64_t bytes = smaller(TILE, slice->interval->stop - slice->row) * D * sizeof(real);
    const char *next = (const char *)(x + slice->row * D);
    for (int64_t at = bytes * part / parts; at < bytes * (part + 1) / parts; at += CACHE_LINE)
        __builtin_prefetch(next + at, 0, 2);
}

INLINE void transpose_columns(const real *tile, int D, int n, TileRow *columns)
{
    for (int v = 0; v < TILE_VECTORS; v++) {
        vec square[LANES];
        UNROLL for (int i = 0; i < LANES; i++)
            square[i] = load(tile + (v * LANES + i) * D);
        transpose(square);
        UNROLL for (int d = 0; d < LANES; d++)
            if (d < n)
                columns[d][v] = square[d];
    }
}

/* columns[d] = column d of the tile, with one row in each lane. */
INLINE void transpose_tile(const real *tile, int D, TileRow *columns)
{
    const int whole = D - D % LANES;
    for (int d = 0; d < whole; d += LANES)
        transpose_columns(tile + d, D, LANES, columns + d);
    if (whole < D)
        transpose_columns(tile + whole, D, D - whole, columns + whole);
}

/* The upper median, by Hoare's selection. It reorders the values. */
static inline double median(double *values, int64_t n)
{
    for (int64_t low = 0, high = n - 1; low < high;) {
        const double pivot = values[n / 2];
        int64_t i = low, j = high;
        while (i <= j) {
            while (values[i] < pivot)
                i++;
            while (pivot < values[j])
                j--;
            if (i <= j) {
                const double swapped = values[i];
                values[i++] = values[j];
                values[j--] = swapped;
            }
        }
        low = j < n / 2 ? i : low;
        high = n / 2 < i ? j : high;
    }
    return values[n / 2];
}
