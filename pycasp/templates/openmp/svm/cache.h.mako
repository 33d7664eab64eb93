/* ---- Kernel rows and their cache --------------------------------------------------------------
 * Points come in groups: group g is members[groups[g]] up to members[groups[g + 1]]. A problem has
 * two groups, and a position counts through the first and then the second. The row of a position
 * is its kernel value with every position.
 *
 * The part of a row in its own group is the same in every problem with that group. So the first
 * thread to work it out leaves a copy for the others, while there is room. */

typedef struct {
    Kernel kernel;
    Points x;
    const int64_t *members, *groups;
    int batch;    /* How many rows it pays to work out together. */
    int threads;  /* for one batch */
% if csr:
    Tile *tiles;  /* (threads) */
% else:
    Line *tiles;  /* Every member's, made once. Group g starts at tile groups[g] / TILE + g. */
% endif
    real *shared;
    int64_t shared_room, *shared_used;
    int64_t *shared_end;  /* For each member, where its copy ends, or 0. */
} Source;

/* The most recently used rows of one problem. */
typedef struct {
    int64_t group[2], size[2];
    bool is_doubled;              /* The groups have the same points, as in a regression. */
    int64_t stride;               /* A row is followed by zeros, up to this length. */
    real *rows;
    int64_t n_slots, n_used, clock;
    int64_t *slot_of;             /* by position, or -1 */
    int64_t *owner, *last_use;    /* by slot */
} Cache;

INLINE int64_t member_at(const Source *source, const Cache *cache, int64_t position)
{
    const bool second = position >= cache->size[0];
    return source->groups[cache->group[second]] + position - second * cache->size[0];
}

% if not csr:
INLINE Tile packed_tile(const Source *source, int64_t group, int64_t first)
{
    const int64_t start = source->groups[group], number = (start + first) / TILE + group;
    return tile_at(source->tiles + number * (features(&source->x) + 1),
                   smaller(TILE, source->groups[group + 1] - start - first));
}

static void pack_tiles(const Source *source, int64_t n_groups, int threads)
{
    const bool worth = source->groups[n_groups] * features(&source->x) > WORTH_THREADS / 4;
    #pragma omp parallel num_threads(worth ? threads : 1)
    for (int64_t g = 0; g < n_groups; g++) {
        #pragma omp for schedule(static) nowait
        for (int64_t first = 0; first < source->groups[g + 1] - source->groups[g]; first += TILE) {
            Tile tile = packed_tile(source, g, first);
            fill_tile(&tile, &source->x, source->members + source->groups[g] + first, tile.count);
        }
    }
}
% endif

/* rows[p][i] = K(pivots[p], member i of the group), for one thread's share of the tiles. */
static void compute_share(const Source *source, int64_t group, const int64_t *pivots, int count,
                          real *const *rows, int thread, int threads)
{
    const int64_t start = source->groups[group], size = source->groups[group + 1] - start;
    const int64_t share = round_up((size + threads - 1) / threads, TILE);
    Line values[CHUNK];
    memset(values, 0, count * sizeof(Line));
    for (int64_t first = thread * share; first < smaller((thread + 1) * share, size);
         first += TILE) {
% if csr:
        Tile *tile = source->tiles + thread;
        fill_tile(tile, &source->x, source->members + start + first, smaller(TILE, size - first));
% else:
        const Tile packed = packed_tile(source, group, first), *tile = &packed;
% endif
        kernel_values(source->kernel, &source->x, pivots, count, tile, values);
        for (int p = 0; p < count; p++)
            if (tile->count == TILE)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    store(rows[p] + first + v * LANES, values[p][v]);
            else
                memcpy(rows[p] + first, values[p], tile->count * sizeof(real));
    }
}

static void compute(const Source *source, int64_t group, const int64_t *pivots, int count,
                    real *const *rows)
{
    const int64_t size = source->groups[group + 1] - source->groups[group];
    if (source->threads > 1 && count * size > WORTH_THREADS / (features(&source->x) + APPLY_WORK)) {
        #pragma omp parallel for schedule(static) num_threads(source->threads)
        for (int thread = 0; thread < source->threads; thread++)
            compute_share(source, group, pivots, count, rows, thread, source->threads);
    } else if (count)
        compute_share(source, group, pivots, count, rows, 0, 1);
}

static void share(const Source *source, int64_t member, const real *part, int64_t size)
{
    if (__atomic_load_n(source->shared_used, __ATOMIC_RELAXED) + size > source->shared_room)
        return;
    const int64_t end = __atomic_add_fetch(source->shared_used, size, __ATOMIC_RELAXED);
    if (end <= source->shared_room) {
        memcpy(source->shared + end - size, part, size * sizeof(real));
        __atomic_store_n(source->shared_end + member, end, __ATOMIC_RELEASE);
    }
}

static real *claim_slot(Cache *cache, int64_t position)
{
    int64_t slot = 0;
    if (cache->n_used < cache->n_slots)
        slot = cache->n_used++;
    else {
        for (int64_t other = 1; other < cache->n_slots; other++)
            if (cache->last_use[other] < cache->last_use[slot])
                slot = other;
        cache->slot_of[cache->owner[slot]] = -1;
    }
    cache->slot_of[position] = slot;
    cache->owner[slot] = position;
    cache->last_use[slot] = ++cache->clock;
    real *row = cache->rows + slot * cache->stride;
    for (int64_t k = cache->size[0] + cache->size[1]; k < cache->stride; k++)
        row[k] = 0;
    return row;
}

/* The most rows to bring in at once. It leaves the row that was last used in its place. */
INLINE int batch_size(const Source *source, const Cache *cache)
{
    return smaller(smaller(source->batch, CHUNK), cache->n_slots - 1);
}

/* Brings in the rows of positions that the cache lacks. */
static void bring_in(const Source *source, Cache *cache, const int64_t *positions, int count)
{
    real *rows[CHUNK], *parts[CHUNK];
    int64_t pivots[CHUNK], own[CHUNK];
    for (int p = 0; p < count; p++)
        rows[p] = claim_slot(cache, positions[p]);
    for (int side = 0; side < 2 - cache->is_doubled; side++) {
        const int64_t size = cache->size[side];
        int missing = 0;
        for (int p = 0; p < count; p++) {
            const int64_t member = member_at(source, cache, positions[p]);
            const bool shares = source->shared_room && side == (positions[p] >= cache->size[0]);
            const int64_t end = shares
                ? __atomic_load_n(source->shared_end + member, __ATOMIC_ACQUIRE) : 0;
            parts[missing] = rows[p] + side * cache->size[0];
            if (end)
                memcpy(parts[missing], source->shared + end - size, size * sizeof(real));
            else {
                own[missing] = shares ? member : -1;
                pivots[missing++] = source->members[member];
            }
        }
        compute(source, cache->group[side], pivots, missing, parts);
        for (int p = 0; p < missing; p++)
            if (own[p] >= 0)
                share(source, own[p], parts[p], size);
    }
    for (int p = 0; cache->is_doubled && p < count; p++)
        memcpy(rows[p] + cache->size[0], rows[p], cache->size[0] * sizeof(real));
}

/* The position's row, or NULL. */
INLINE const real *look_up(Cache *cache, int64_t position)
{
    const int64_t slot = cache->slot_of[position];
    if (slot < 0)
        return NULL;
    cache->last_use[slot] = ++cache->clock;
    return cache->rows + slot * cache->stride;
}
