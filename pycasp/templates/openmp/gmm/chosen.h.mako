/* ---- The rows that matter to a component ------------------------------------------------------
 * In a large model, most posteriors are too small to reach the last digit of a sum. The host gives
 * each component a cutoff, below which a row may be left out. */

typedef struct { uint8_t rows[TILE + 8]; int count; } Chosen;

<%
    def places(byte, step):
        """The first row of each vector whose bit is set, one to a byte, lowest first."""
        found = [bit * step for bit in range(8) if byte >> bit & 1]
        return "{" + ",".join(map(str, found or [0])) + "}"
%>\
static const uint8_t PLACES_OF_BITS[256][8] = {
% for first in range(0, 256, 4):
    ${", ".join(map(places, range(first, first + 4), [lanes] * 4))},
% endfor
};

/* Lists the rows above component m's cutoff, without a branch that depends on them. Each lane
 * gathers a bit from each of 8 vectors, and a table turns those bits into row numbers.
 * Returns their weighted posteriors, summed by lane. */
INLINE vec choose_rows(const Mixture *g, const Work *w, int64_t m, Chosen *chosen)
{
    const vec cutoff = splat(terms_of(g, m)[CUTOFF]), *table = w->table[m];
    vec sum = splat(0);
    int64_t count = 0;
    for (int first = 0; first < TILE_VECTORS; first += 8) {
        ivec above = {0};
        UNROLL for (int v = 0; v < (TILE_VECTORS < 8 ? TILE_VECTORS : 8); v++) {
            const vec posterior = table[first + v] * w->normaliser[first + v];
            above |= (posterior > cutoff) & 1 << v;
            sum += keep(posterior > cutoff, posterior);
        }
        UNROLL for (int lane = 0; lane < LANES; lane++) {
            uint64_t rows;
            memcpy(&rows, PLACES_OF_BITS[above[lane]], 8);
            rows += 0x0101010101010101u * (first * LANES + lane);
            memcpy(chosen->rows + count, &rows, 8);
            count += __builtin_popcount(above[lane]);
        }
    }
    chosen->count = count;
    return sum;
}
