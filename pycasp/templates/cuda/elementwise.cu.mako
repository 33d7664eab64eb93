<%namespace file="/common/inputs.mako" import="parameters, operands"/>\
/* A user's function of ${n_inputs} numbers, in ${real}. `openmp/elementwise.c.mako` gives the arguments.
 *
 * In a map, a thread owns a result. In a reduction, a block owns a piece and a thread owns one of
 * a tile of totals, whose rows the block then folds by halves. */

<%include file="launch.h.mako"/>
<%include file="custom/python.h.mako"/>
<%include file="custom/operands.h.mako"/>
<%include file="/common/plan.h.mako" args="qualifier='DEVICE'"/>

DEVICE number function(const Inputs &in, const real *captured, int64_t position)
{
<%include file="/common/function.h.mako"/>\
    return ${result};
}

static __global__ void map_elements(Inputs in, int64_t first, int64_t last, real *out)
{
    if (const int64_t i = first + grid_thread(); i < last)
        out[i] = function(in, in.captured, i);
}

/* A NaN wins. */
DEVICE double combine(int kind, double total, double v)
{
    return kind == SUM ? total + v : (kind == MIN ? v < total : v > total) || v != v ? v : total;
}

struct Totals { double of[TILE]; };

static __global__ void reduce_pieces(Inputs in, int kind, Plan plan, int64_t first, double_array out)
{
    SHARED(Totals, totals);
    const Piece p = piece_of(plan, first + blockIdx.x);
    const int t = threadIdx.x, span = p.rows_at_once * p.columns;
    const int outer = t / span, row = t % span / p.columns;
    const int64_t column = p.left + t % p.columns;
    for (int64_t start = p.first; start < p.last; start += p.outers_at_once) {
        const int64_t o = start + outer;
        const bool is_busy = outer < p.outers_at_once && o < p.last;
        double total = identity(kind);
        for (int64_t r = p.top + row; is_busy && r < p.bottom; r += p.rows_at_once) {
            const int64_t position = (o * plan.length + r) * plan.inner + column;
            total = combine(kind, total, function(in, in.captured, position));
        }
        for (int rows = p.rows_at_once; rows > 1; rows -= rows / 2) {
            totals.of[t] = total;
            __syncthreads();
            if (is_busy && row < rows / 2)
                total = combine(kind, total, totals.of[t + (rows - rows / 2) * p.columns]);
            __syncthreads();
        }
        if (is_busy && row == 0)
            out.data[p.slice * out.columns + o * plan.inner + column] = total;
    }
}

EXPORT const char *map_values(host_array context, int64_t first, int64_t last, ${real}_array out,
                              ${parameters()})
{
    Call call(context);
    const Inputs in = {${operands()}, captured.data};
    call.launch(map_elements, parts_of(last - first, THREADS), THREADS, in, first, last, out.data);
    return call.finish();
}

EXPORT const char *reduce_values(host_array context, int kind, index_array shape, int64_t first,
                                 int64_t last, double_array out, ${parameters()})
{
    Call call(context);
    const Inputs in = {${operands()}, captured.data};
    const Plan plan = *(const Plan *)shape.host;
    call.launch<Totals>(reduce_pieces, last - first, THREADS, in, kind, plan, first, out);
    return call.finish();
}
