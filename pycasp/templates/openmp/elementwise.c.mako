<%namespace file="custom/inputs.mako" import="parameters, operands"/>\
/* A user's function f of ${n_inputs} numbers, in ${real}.
 *
 *   map_values:     out[i] = f(x0[i], x1[i], ...), for first <= i < last
 *   reduce_values:  out[slice, o, c] = the sum, least or greatest of f at (o, r, c) over the slice's
 *                   rows r, for the plan's pieces from `first` to `last`
 *
 * A lane is an element. A thread owns whole tiles or pieces, whose bounds the threads do not set. */

<%include file="arrays.h.mako"/>
<%include file="vector.h.mako"/>
<%include file="custom/python.h.mako"/>
<%include file="custom/operands.h.mako"/>
<%include file="/common/plan.h.mako" args="qualifier='INLINE'"/>

<% ways = "abcd"[: n_ways if inline_maths else 1] %>\
/* Several vectors go in step where one alone would be a long chain of latencies. Those that would
 * lie past the last do the last again. */
enum { WAYS = ${len(ways)} };
% for way in ways:
#define INPUT${way}(k) value_at(in[k], i${way})
% endfor
INLINE void function(const Stream *in, const real *captured, int64_t i, int64_t last, real *out)
{
% for way in ways:
    const int64_t i${way} = ${f"smaller(i + {loop.index} * LANES, last)" if loop.index else "i"};
% endfor
<%include file="/common/function.h.mako" args="ways=ways"/>\
% for way in ways:
    store(out + i${way}, ${result}${way});
% endfor
}

/* Up to a tile of results, in whole vectors. Every kernel runs this one copy of the function. */
static __attribute__((noinline)) void evaluate(const Operand *x, const real *restrict captured,
                                               int64_t first, int count, real *restrict out)
{
    Room rooms[N_INPUTS];
    Stream in[N_INPUTS];
% for k in plain_inputs:
    in[${k}] = stream_of(x + ${k}, first, count, rooms + ${k});
% endfor
    for (int64_t i = 0; i < count; i += WAYS * LANES)
        function(in, captured, i, round_up(count, LANES) - LANES, out);
    (void)rooms;
}

EXPORT int map_values(int threads, int64_t first, int64_t last, ${real}_array out,
                      ${parameters()})
{
    const Operand x[] = ${operands()};

    #pragma omp parallel for schedule(static) num_threads((last - first) * COST > WORTH_THREADS ? threads : 1)
    for (int64_t start = first; start < last; start += TILE) {
        Room room;
        const int count = smaller(TILE, last - start);
        evaluate(x, captured.data, start, count, count % LANES ? room.values : out.data + start);
        if (count % LANES)
            memcpy(out.data + start, room.values, count * sizeof(real));
    }
    return DONE;
}

/* ---- Reductions, in float64. A NaN wins. --------------------------------------------------- */

% for name, T in [("take_in", "real"), ("fold_in", "double")]:
INLINE void ${name}(int kind, double *restrict totals, const ${T} *restrict values, int count)
{
% for kind, update in [("SUM", "total + v"), ("MIN", "((v < total) | (v != v)) ? v : total"), ("MAX", "((v > total) | (v != v)) ? v : total")]:
    if (kind == ${kind}) {
        #pragma omp simd
        for (int i = 0; i < count; i++) {
            const double total = totals[i], v = values[i];
            totals[i] = ${update};
        }
    }
% endfor
}

% endfor
/* A tile of totals takes in the piece a tile at a time. Then its rows are folded, by halves. */
static void reduce_piece(int kind, Plan plan, Piece p, const Operand *x, const real *captured,
                         double *out)
{
    Room room;
    double totals[TILE];
    const int span = p.rows_at_once * p.columns;
    for (int64_t o = p.first; o < p.last; o += p.outers_at_once) {
        const int outers = smaller(p.outers_at_once, p.last - o);
        const double start = identity(kind);
        #pragma omp simd
        for (int i = 0; i < outers * span; i++)
            totals[i] = start;
        for (int64_t r = p.top; r < p.bottom; r += p.rows_at_once) {
            const int count = outers * smaller(p.rows_at_once, p.bottom - r) * p.columns;
            evaluate(x, captured, (o * plan.length + r) * plan.inner + p.left, count, room.values);
            take_in(kind, totals, room.values, count);
        }
        for (int rows = p.rows_at_once; rows > 1; rows -= rows / 2)
            for (double *own = totals; own < totals + outers * span; own += span)
                fold_in(kind, own, own + (rows - rows / 2) * p.columns, rows / 2 * p.columns);
        for (int k = 0; k < outers; k++)
            for (int c = 0; c < p.columns; c++)
                out[(o + k) * plan.inner + p.left + c] = totals[k * span + c];
    }
}

EXPORT int reduce_values(int threads, int kind, index_array shape, int64_t first, int64_t last,
                         double_array out, ${parameters()})
{
    const Operand x[] = ${operands()};
    const Plan plan = *(const Plan *)shape.data;
    const bool worth = last - first > 1 && plan.outer * plan.length * plan.inner > WORTH_THREADS / COST;

    #pragma omp parallel for schedule(dynamic) num_threads(worth ? threads : 1)
    for (int64_t number = first; number < last; number++) {
        const Piece piece = piece_of(plan, number);
        reduce_piece(kind, plan, piece, x, captured.data, out.data + piece.slice * out.columns);
    }
    return DONE;
}
