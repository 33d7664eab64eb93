<%namespace file="calls.mako" import="name_of"/>\
<%page args="multipliers"/>\
/* ---- Products ---------------------------------------------------------------------------------
 * sums[r][v] is the pack in row 8 r + squad_row() of a squad's tile, at column 16 v + 4 squad_pack().
 * `offsets` says where each element of a row lies, so a convolution unfolds nothing.
 *
 * The factors come straight from the cache, with no shared memory and no barrier. The terms of a
 * sum may go in any order, so each thread gives the tensor cores whole packs, as it loaded them. */

enum { SQUAD = 32, SQUAD_ROWS = 8, SQUAD_COLUMNS = 16 };

DEVICE int squad_row(void) { return THREAD % SQUAD / 4; }
DEVICE int squad_pack(void) { return THREAD % 4; }

typedef struct __attribute__((aligned(16))) { int at[4]; } Offsets;
typedef struct __attribute__((aligned(16))) { unsigned at[4]; } Words;

#define EACH_ROW UNROLL for (int r = 0; r < HEIGHT; r++)
#define EACH_VECTOR UNROLL for (int v = 0; v < WIDTH; v++)

DEVICE Pack gather_aligned(GLOBAL const char *row, GLOBAL const Offsets *restrict offsets)
{
    return *(GLOBAL const Pack *)(row + offsets->at[0]);
}

DEVICE Pack gather(GLOBAL const char *row, GLOBAL const Offsets *restrict offsets)
{
    const Offsets own = *offsets;
    Pack pack;
    EACH_OF_PACK pack.at[j] = *(GLOBAL const float *)(row + own.at[j]);
    return pack;
}

% for each, is_aligned in multipliers:
<% (height, width), gather = each.block, "gather" + "_aligned" * is_aligned %>\
DEVICE void ${name_of(each, is_aligned)}(GLOBAL const char *rows[${height}], GLOBAL const Offsets *restrict offsets,
    int n_steps, GLOBAL const char *restrict panel, Pack sums[${height}][${width}])
{
    enum { HEIGHT = ${height}, WIDTH = ${width} };
    EACH_ROW EACH_VECTOR sums[r][v] = splat(0);
% if each.dtype == "float32":
    /* A step has a line of the panel's columns for each of four elements. */
    GLOBAL const Pack *lines = (GLOBAL const Pack *)panel + squad_pack();
    ROLLED for (int step = 0; step < n_steps; step++, lines += 16 * WIDTH) {
        Pack x[HEIGHT];
        EACH_ROW x[r] = ${gather}(rows[r], offsets + step);
        UNROLL for (int e = 0; e < 4; e++)
            EACH_VECTOR {
                const Pack w = lines[(e * WIDTH + v) * 4];
                EACH_ROW EACH_OF_PACK sums[r][v].at[j] = fma(x[r].at[e], w.at[j], sums[r][v].at[j]);
            }
    }
% else:
    /* A step has 16 words for each column. Of eight columns that are multiplied at once, the tensor
     * cores give a thread two, so two such eights are interleaved to fill its pack. */
    enum { PACKS = ${1 if each.dtype == "tf32" else 2} };
    const int column = squad_row() / 2 * 4 + squad_row() % 2;
    GLOBAL const Words *columns = (GLOBAL const Words *)panel + 4 * column + squad_pack();
    offsets += PACKS * squad_pack();
    Pack x[HEIGHT][PACKS];
#define LOAD_STEP(step) EACH_ROW UNROLL for (int q = 0; q < PACKS; q++) \
        x[r][q] = ${gather}(rows[r], offsets + 4 * PACKS * (step) + q)
    LOAD_STEP(0);
    ROLLED for (int step = 0; step < n_steps; step++, columns += 4 * SQUAD_COLUMNS * WIDTH) {
        Words a[HEIGHT];
        EACH_ROW EACH_OF_PACK
% if each.dtype == "tf32":
            a[r].at[j] = tf32_of(x[r][0].at[j]);
% else:
            a[r].at[j] = float16_of(x[r][j / 2].at[j % 2 * 2], x[r][j / 2].at[j % 2 * 2 + 1]);
% endif
        LOAD_STEP(lesser(step + 1, n_steps - 1));  /* It arrives while this one is multiplied. */
        EACH_VECTOR UNROLL for (int pair = 0; pair < 4; pair += 2) {
            const Words b = columns[4 * (SQUAD_COLUMNS * v + pair)];
            UNROLL for (int e = 0; e < 4; e += 2)
                UNROLL for (int r = 0; r < HEIGHT; r += 2)
                    multiply_add_${each.dtype}(sums[r][v].at + pair, sums[r + 1][v].at + pair, a[r].at + e, a[r + 1].at + e, b.at + e);
        }
    }
#undef LOAD_STEP
% endif
}

% endfor
