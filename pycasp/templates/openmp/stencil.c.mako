<%namespace file="custom/inputs.mako" import="parameters, operands"/>\
/* A user's stencil f, in ${real}: out[i, j] = f at (i, j), for top <= i < bottom and left <= j < right.
 * The inputs that it indexes are row-major, and have the shape of `out`.
 *
 * A lane is a column, and a thread owns runs of a row. Taps are read through lines: the part of one
 * row of one input that some of them lie in. In the interior a line is the input's own memory, and
 * the loop tests no bound. At an edge it is a copy, with the boundary filled in. */

<%include file="arrays.h.mako"/>
<%include file="vector.h.mako"/>
<%include file="custom/python.h.mako"/>
<%include file="custom/operands.h.mako"/>
<%include file="/common/boundary.h.mako" args="qualifier='INLINE'"/>

enum { N_LINES = ${len(lines)}, WIDEST = ${max([line.last - line.first for line in lines], default=0)} };

static const struct { int input, width; int64_t row, column; } LINES[N_LINES + 1] = {
% for line in lines:
    {${line.input}, ${line.last - line.first}, ${line.row}, ${line.first}},
% endfor
};

/* Its arguments are constants wherever it is used, which leaves one load. */
INLINE vec tap(const real *const *lines, int64_t i, int input, int64_t row, int64_t column)
{
% for line in lines:
    if (input == ${line.input} && row == ${line.row} && column <= ${line.last})
        return load(lines[${loop.index}] + i + (column - ${line.first}));
% endfor
    __builtin_unreachable();
}

#define INPUT(k) value_at(in[k], i)
#define TAP(input, row, column) tap(lines, i, input, row, column)
INLINE number function(const real *const *lines, const Stream *in, int64_t i, const real *captured)
{
<%include file="/common/function.h.mako"/>\
    return ${result};
}

/* Up to a tile of results, in whole vectors, from element `first` on. */
static __attribute__((noinline)) void evaluate(
    const real *const *restrict lines, const Operand *x, const real *restrict captured,
    int64_t first, int count, real *restrict out)
{
    Room rooms[N_INPUTS];
    Stream in[N_INPUTS];
% for k in plain_inputs:
    in[${k}] = stream_of(x + ${k}, first, count, rooms + ${k});
% endfor
    for (int64_t i = 0; i < count; i += LANES)
        store(out + i, function(lines, in, i, captured));
    (void)rooms;
}

typedef struct { const Operand *x; const real *captured, *fills; real_array out; } Task;

/* Columns `start` to `stop` of row i, which are a tile or less. */
static void do_run(const Task *task, int64_t i, int64_t start, int64_t stop)
{
    const int64_t W = task->out.columns;
    const real *rows[N_LINES + 1], *lines[N_LINES + 1];  /* A row of the constant is NULL. */
    for (int k = 0; k < N_LINES; k++) {
        const int64_t row = within(i + LINES[k].row, task->out.rows);
        rows[k] = row < 0 ? NULL : task->x[LINES[k].input].data + row * W;
    }
    for (int64_t j = start, count; j < stop; j += count) {
        real *out = task->out.data + i * W + j;
        count = j < LEFT ? 0 : (smaller(stop, W - RIGHT) - j) / LANES * LANES;
        if (count > 0) {
            for (int k = 0; k < N_LINES; k++)
                lines[k] = rows[k] ? rows[k] + j + LINES[k].column : task->fills;
            evaluate(lines, task->x, task->captured, i * W + j, count, out);
            continue;
        }

        real copies[N_LINES + 1][LANES + WIDEST], results[LANES];
        for (int k = 0; k < N_LINES; k++) {
            const int64_t first = j + LINES[k].column, length = LANES + LINES[k].width;
            const bool is_inside = first >= 0 && first + length <= W;
            lines[k] = !rows[k] ? task->fills : is_inside ? rows[k] + first : copies[k];
            for (int c = 0; lines[k] == copies[k] && c < length; c++) {
                const int64_t column = within(first + c, W);
                copies[k][c] = column < 0 ? *task->fills : rows[k][column];
            }
        }
        count = smaller(LANES, stop - j);
        evaluate(lines, task->x, task->captured, i * W + j, count, results);
        memcpy(out, results, count * sizeof(real));
    }
}

EXPORT int apply_stencil(int threads, double fill, int64_t top, int64_t bottom, int64_t left,
                         int64_t right, ${real}_array out, ${parameters()})
{
    const Operand x[] = ${operands()};
    real fills[TILE + WIDEST];
    for (int c = 0; c < TILE + WIDEST; c++)
        fills[c] = fill;
    const Task task = {x, captured.data, fills, out};
    const bool worth = (bottom - top) * (right - left) > WORTH_THREADS / COST;

    #pragma omp parallel for collapse(2) schedule(static) num_threads(worth ? threads : 1)
    for (int64_t i = top; i < bottom; i++)
        for (int64_t j = left; j < right; j += TILE)
            do_run(&task, i, j, smaller(j + TILE, right));
    return DONE;
}
