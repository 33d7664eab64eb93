<%namespace file="/common/inputs.mako" import="parameters, operands"/>\
/* A user's stencil, in ${real}. `openmp/stencil.c.mako` gives the arguments.
 *
 * A thread owns a result. Adjacent threads read adjacent numbers, and what they share stays in the
 * first-level cache. The kernel for the interior tests no bound, and another does the edges. */

<%include file="launch.h.mako"/>
<%include file="custom/python.h.mako"/>
<%include file="custom/operands.h.mako"/>
<%include file="/common/boundary.h.mako" args="qualifier='DEVICE'"/>

struct Box { int64_t top, bottom, left, right; };
struct Frame { int64_t height, width; real fill; };

template <bool AT_EDGE> DEVICE real tap(const real *x, Frame frame, int64_t i, int64_t j)
{
    if (AT_EDGE)
        i = within(i, frame.height), j = within(j, frame.width);
    return AT_EDGE && (i < 0 || j < 0) ? frame.fill : x[i * frame.width + j];
}

#define TAP(k, row, column) tap<AT_EDGE>(in.x[k].data, frame, i + row, j + column)
template <bool AT_EDGE>
DEVICE number function(const Inputs &in, const real *captured, Frame frame, int64_t i, int64_t j)
{
    const int64_t position = i * frame.width + j;
<%include file="/common/function.h.mako"/>\
    return ${result};
}

template <bool AT_EDGE> static __global__ void do_box(Inputs in, Frame frame, Box box, real *out)
{
    const int64_t k = grid_thread(), width = box.right - box.left;
    if (const int64_t i = box.top + k / width, j = box.left + k % width; i < box.bottom)
        out[i * frame.width + j] = function<AT_EDGE>(in, in.captured, frame, i, j);
}

static int64_t clamped(int64_t i, int64_t low, int64_t high) { return larger(smaller(i, high), low); }

EXPORT const char *apply_stencil(host_array context, double fill, int64_t top, int64_t bottom,
                                 int64_t left, int64_t right, ${real}_array out, ${parameters()})
{
    Call call(context);
    const Inputs in = {${operands()}, captured.data};
    const Frame frame = {out.rows, out.columns, (real)fill};
    const int64_t a = clamped(UP, top, bottom), b = clamped(out.rows - DOWN, a, bottom);
    const int64_t c = clamped(LEFT, left, right), d = clamped(out.columns - RIGHT, c, right);
    const Box boxes[] = {
        {a, b, c, d}, {top, a, left, right}, {b, bottom, left, right}, {a, b, left, c}, {a, b, d, right},
    };
    for (const Box &box : boxes) {
        const int64_t blocks = parts_of((box.bottom - box.top) * (box.right - box.left), THREADS);
        call.launch(&box == boxes ? do_box<false> : do_box<true>, blocks, THREADS, in, frame, box,
                    out.data);
    }
    return call.finish();
}
