<%namespace file="../product.h.mako" import="integer_steps"/>\
<% dtype, zero = ("int8", 0) if integer_products == "dotprod" else ("uint8", 128) %>\
/* ---- Screening many centres in 8 bits ---------------------------------------------------------
 * Integers multiply four times as fast. With z and c rounded to z' and c', by Cauchy and Schwarz
 *
 *   |z.c - z'.c'| <= |z - z'| |c'| + |z| |c - c'| = e,
 *
 * so the nearest centre's rounded score |c|^2 - 2 z'.c' is within 4 e of the least. Few others are,
 * and only those that are have their distances worked out. The labels are therefore exact. */

${integer_steps(integer_products, 4 * lanes)}
enum { LEVELS = 127, MIN_SCREENED = 96, GROUP = 32 /* centres, with a bit for each */ };

INLINE int n_words(int D) { return (FEATURES(D) + 3) / 4; }
INLINE int64_t n_groups(int64_t M) { return round_up(M, GROUP) / GROUP; }
INLINE int64_t screen_rows(int D, int64_t M) { return n_words(D) + (GROUP + 1) * n_groups(M); }

/* Leaves `words` NULL if the centres are too few to repay a screen. Adding ${zero} to each of a
 * centre's bytes changes all of a row's scores alike. */
static bool round_centres(Centres *c)
{
    const int64_t D = FEATURES(c->n_features), width = 4 * n_words(D);
    if (c->count < MIN_SCREENED || !(c->words = c->words ?: allocate(c->count * width)))
        return c->count < MIN_SCREENED;
    real peak = 1e-30f, longest = 0, worst = 0;
    for (int64_t m = 0; m < c->count; m++)
        for (int d = 0; d < D; d++)
            peak = __builtin_fabsf(c->terms[m * (D + 1) + d]) > peak ? __builtin_fabsf(c->terms[m * (D + 1) + d]) : peak;
    c->step = peak / LEVELS;
    for (int64_t m = 0; m < c->count; m++) {
        real length = 0, error = 0;
        #pragma omp simd reduction(+ : length, error)
        for (int d = 0; d < width; d++) {
            const real exact = d < D ? c->terms[m * (D + 1) + d] : 0;
            const real level = peak < __builtin_inff() ? __builtin_rintf(exact / c->step) : 0;
            const real rounded = level * c->step;
            ((${dtype}_t *)c->words)[m * width + d] = (int)level + ${zero};
            length += rounded * rounded, error += (exact - rounded) * (exact - rounded);
        }
        longest = length > longest ? length : longest, worst = error > worst ? error : worst;
    }
    c->longest = __builtin_sqrtf(longest), c->worst_error = __builtin_sqrtf(worst);
    return true;
}

INLINE vec vsqrt(vec x)
{
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

/* Packs one vector of the centred rows into words. Returns how far above the least a score may be
 * and still win, with room for float32's own rounding. `scale` turns their sums into scores. */
INLINE vec round_rows(const Centres *c, const Work *w, int v, ivec (*words)[TILE_VECTORS], vec *scale)
{
    const int D = FEATURES(c->n_features);
    const real ROUNDER = 3 << (MANTISSA_BITS - 1);
    vec peak = splat(1e-30f), length = splat(0), error = splat(0);
    for (int d = 0; d < D; d++)
        peak = vmax(peak, (vec)((ivec)w->columns[d][v] & INT32_MAX));
    const vec step = peak / LEVELS, unit = LEVELS / peak;
    for (int k = 0; k < n_words(D); k++) {
        bits packed = {0};
        UNROLL for (int b = 0; b < 4; b++)
            if (4 * k + b < D) {
                const vec z = w->columns[4 * k + b][v], level = z * unit + ROUNDER;
                const vec lost = z - (level - ROUNDER) * step;
                packed |= ((bits)level & 0xFF) << 8 * b;
                length += z * z, error += lost * lost;
            }
        words[k][v] = (ivec)packed;
    }
    *scale = step * c->step;
    const vec norm = vsqrt(length), reach = norm + c->longest;
    return 2 * (vsqrt(error) * c->longest + norm * c->worst_error) + reach * reach * (D * 0x1p-22f) + 1e-30f;
}

/* The scores of the n centres from m on; n is a constant wherever it is used. */
INLINE void score_block(const Centres *c, Work *w, int64_t m, int n, const ivec *words,
                        const TileRow scales, TileRow *scores)
{
    const int64_t D = FEATURES(c->n_features);
    for (int first = 0; first < TILE_VECTORS; first += BLOCK_VECTORS) {
        const word *rows[BLOCK_CENTRES];
        ivec sums[BLOCK_CENTRES][BLOCK_VECTORS];
        UNROLL for (int k = 0; k < n; k++) {
            rows[k] = (const word *)c->words + (m + k) * n_words(D);
            UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
                sums[k][v] = (ivec){0};
        }
        add_${dtype}_products(n, BLOCK_VECTORS, rows, words + first, TILE_VECTORS, n_words(D), sums);
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
            vec least = w->least[first + v];
            UNROLL for (int k = 0; k < n; k++) {
                const vec score = __builtin_convertvector(sums[k][v], vec) * scales[first + v]
                                + c->terms[(m + k) * (D + 1) + D];
                least = vmin(scores[m + k][first + v] = score, least);
            }
            w->least[first + v] = least;
        }
    }
}

INLINE real squared_distance(const Centres *c, const real *x, int64_t m)
{
    const int D = FEATURES(c->n_features), width = row_vectors(D);
    const vec *centre = c->padded + m * width;
    vec z = keep(lane_numbers() < D % LANES, load(x + (width - 1) * LANES) - centre[width - 1]), sum = z * z;
    for (int v = 0; v < width - 1; v++)
        z = load(x + v * LANES) - centre[v], sum += z * z;
% for apart in [n for n in (8, 4, 2, 1) if n < lanes]:
    sum += SHUFFLE(sum, sum, ${", ".join(str(lane ^ apart) for lane in range(lanes))});
% endfor
    return sum[0];
}

/* Returns false if it rules out too few centres to be worth going on, as beside an outlier. */
static bool label_by_screen(const Centres *c, Work *w)
{
    const int64_t D = FEATURES(c->n_features), M = c->count, groups = n_groups(M);
    TileRow *const scores = (TileRow *)w->more, scales, limits;
    ivec (*const survivors)[TILE_VECTORS] = (void *)(scores + groups * GROUP), (*const words)[TILE_VECTORS] = survivors + groups;
    start_centred_tile(c, w);
    for (int v = 0; v < TILE_VECTORS; v++)
        limits[v] = round_rows(c, w, v, words, scales + v);
    for (int64_t m = 0; m < M;)
        switch (next_block(M - m, BLOCK_CENTRES)) {
% for n in range(block.height, 0, -1):
        case ${n}: score_block(c, w, m, ${n}, words[0], scales, scores); m += ${n}; break;
% endfor
        }
    for (int v = 0; v < TILE_VECTORS; v++) {
        limits[v] += w->least[v];
        for (int64_t m = M; m < groups * GROUP; m++)
            scores[m][v] = splat(__builtin_inff());
    }

    /* For each row: a group with a survivor, its bits, and whether there is another survivor. */
    ivec group[TILE_VECTORS] = {0}, seen[TILE_VECTORS] = {0}, has_rival[TILE_VECTORS] = {0};
    for (lane_int g = 0; g < groups; g++) {
        ivec found[TILE_VECTORS] = {0};
        UNROLL for (int k = 0; k < GROUP; k++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                found[v] = if_less(scores[g * GROUP + k][v], limits[v], found[v] | (lane_int)(1u << k), found[v]);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            const ivec any = (survivors[g][v] = found[v]) != 0;
            has_rival[v] |= (found[v] & (ivec)((bits)found[v] - 1)) | (any & seen[v]);
            group[v] = choose(any, (ivec){0} + g, group[v]), seen[v] |= found[v];
        }
    }

    lane_int *const labels = (lane_int *)w->label;
    int doubtful[TILE], n_doubtful = 0;
    for (int i = 0; i < TILE; i++) {
        if (!((lane_int *)seen)[i] || !(((real *)limits)[i] < __builtin_inff()))
            return false;  /* Something overflowed. */
        labels[i] = ((lane_int *)group)[i] * GROUP + __builtin_ctz(((lane_int *)seen)[i]);
        doubtful[n_doubtful] = i, n_doubtful += ((lane_int *)has_rival)[i] != 0;
    }
    for (int64_t k = 0, allowed = TILE * M / 16; k < n_doubtful; k++) {
        const int i = doubtful[k];
        real least = __builtin_inff();
        for (int64_t g = 0; g < groups; g++)
            for (uint32_t left = ((lane_int *)survivors[g])[i]; left; left &= left - 1) {
                const lane_int m = g * GROUP + __builtin_ctz(left);
                const real distance = squared_distance(c, w->rows + i * D, m);
                labels[i] = distance < least ? m : labels[i], least = distance < least ? distance : least;
                if (!allowed--)
                    return false;
            }
    }
    return true;
}

