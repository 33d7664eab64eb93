/* A user's function of ${n_inputs} numbers, in ${real}. `openmp/elementwise.c.mako` gives the arguments.
 *
 * In a map, a thread owns a result. In a reduction, a block owns a piece and a thread owns one of
 * a tile of totals, whose rows the block then folds by halves. */

<%include file="kernel.h.mako"/>
<%include file="custom/python.h.mako"/>
<%include file="custom/operands.h.mako"/>
<%include file="/common/plan.h.mako" args="qualifier='DEVICE'"/>

DEVICE number function(const Inputs *in, GLOBAL const real *captured, int64_t position)
{
<%include file="/common/function.h.mako"/>\
    return ${result};
}

KERNEL void map_elements(Inputs in, int64_t first, int64_t last, GLOBAL real *out)
{
    const int64_t i = first + grid_thread();
    if (i < last)
        out[i] = function(&in, in.captured, i);
}

/* A NaN wins. */
DEVICE wide combine(int kind, wide total, wide v)
{
    if (kind == SUM)
        return wide_add(total, v);
    return (kind == MIN ? wide_less(v, total) : wide_less(total, v)) || wide_is_nan(v) ? v : total;
}

typedef struct { wide of[TILE]; } Totals;

/* out (slices, outer inner) */
KERNEL void reduce_pieces(LOCAL Totals *shared, Inputs in, int kind, Plan plan, int64_t first,
                          GLOBAL wide *out)
{
    const Piece p = piece_of(plan, first + BLOCK(x));
    const int t = thread(), span = p.rows_at_once * p.columns;
    const int outer = t / span, row = t % span / p.columns;
    const int64_t column = p.left + t % p.columns;
    for (int64_t start = p.first; start < p.last; start += p.outers_at_once) {
        const int64_t o = start + outer;
        const bool is_busy = outer < p.outers_at_once && o < p.last;
        wide total = widen(identity(kind));
        for (int64_t r = p.top + row; is_busy && r < p.bottom; r += p.rows_at_once) {
            const int64_t position = (o * plan.length + r) * plan.inner + column;
            total = combine(kind, total, widen(function(&in, in.captured, position)));
        }
        for (int rows = p.rows_at_once; rows > 1; rows -= rows / 2) {
            shared->of[t] = total;
            BARRIER();
            if (is_busy && row < rows / 2)
                total = combine(kind, total, shared->of[t + (rows - rows / 2) * p.columns]);
            BARRIER();
        }
        if (is_busy && row == 0)
            out[(p.slice * plan.outer + o) * plan.inner + column] = total;
    }
}
