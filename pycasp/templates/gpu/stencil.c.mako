/* A user's stencil, in ${real}. `openmp/stencil.c.mako` gives the arguments.
 *
 * A block owns a rectangle of RESULTS results, whose shape the launcher picks to suit the array.
% if room:
 * It stages that rectangle of each input in shared memory, with the halo that the taps reach.
% else:
 * These taps share too little to repay staging, so they are read where they are.
% endif
 * Only a block at the border tests any bound, as in HIPAcc (Membarth and others, 2012). */

<%include file="kernel.h.mako"/>
<%include file="custom/python.h.mako"/>
<%include file="custom/operands.h.mako"/>
<%include file="/common/boundary.h.mako" args="qualifier='DEVICE'"/>

enum { RESULTS = ${results} };

typedef struct { int64_t top, bottom, left, right; } Box;
typedef struct { int64_t height, width; real fill; } Frame;
typedef struct { real of[${max(len(tapped), 1)}][${max(room, 1)}]; } Staged;

/* `at_border` is a constant wherever this is used. */
DEVICE real value_at(GLOBAL const real *restrict x, Frame frame, bool at_border, int64_t i, int64_t j)
{
    if (at_border)
        i = within(i, frame.height), j = within(j, frame.width);
    return at_border && (i < 0 || j < 0) ? frame.fill : x[i * frame.width + j];
}

% if room:
DEVICE int slot_of(int input) { return ${"".join(f"input == {k} ? {n} : " for n, k in enumerate(tapped))}0; }

/* The rectangle of rows x columns that starts at (top, left). */
DEVICE void stage(LOCAL Staged *shared, const Inputs *in, Frame frame, bool at_border, int64_t top,
                  int64_t left, int rows, int columns)
{
    for (int k = thread(); k < rows * columns; k += THREADS) {
        const int64_t i = top + k / columns, j = left + k % columns;
% for k in tapped:
        shared->of[${loop.index}][k] = value_at(in->x[${k}], frame, at_border, i, j);
% endfor
    }
}

#define TAP(k, row, column) shared->of[slot_of(k)][place + row * pitch + column]
DEVICE number function(LOCAL const Staged *shared, int place, int pitch, const Inputs *in,
                       GLOBAL const real *captured, int64_t position)
% else:
#define TAP(k, row, column) value_at(in->x[k], frame, at_border, i + row, j + column)
DEVICE number function(Frame frame, bool at_border, int64_t i, int64_t j, const Inputs *in,
                       GLOBAL const real *captured, int64_t position)
% endif
{
<%include file="/common/function.h.mako"/>\
    return ${result};
}

/* A rectangle has 2^column_bits columns. */
KERNEL void do_rectangles(LOCAL Staged *shared, Inputs in, Frame frame, Box box, int column_bits,
                          GLOBAL real *out)
{
    const int rows = RESULTS >> column_bits, columns = 1 << column_bits;
    const unsigned across = parts_of(box.right - box.left, columns), block = BLOCK(x);
    const int64_t top = box.top + (int64_t)(block / across) * rows;
    const int64_t left = box.left + (int64_t)(block % across) * columns;
    const bool at_border = top < UP || top + rows + DOWN > frame.height
                           || left < LEFT || left + columns + RIGHT > frame.width;
% if room:
    const int pitch = LEFT + columns + RIGHT;
    if (at_border)
        stage(shared, &in, frame, true, top - UP, left - LEFT, UP + rows + DOWN, pitch);
    else
        stage(shared, &in, frame, false, top - UP, left - LEFT, UP + rows + DOWN, pitch);
    BARRIER();
% endif
    ROLLED for (int k = thread(); k < RESULTS; k += THREADS) {
        const int row = k >> column_bits, column = k & (columns - 1);
        const int64_t i = top + row, j = left + column, position = i * frame.width + j;
        if (i < box.bottom && j < box.right)
% if room:
            out[position] = function(shared, (UP + row) * pitch + LEFT + column, pitch, &in,
                                     in.captured, position);
% else:
            out[position] = at_border ? function(frame, true, i, j, &in, in.captured, position)
                                      : function(frame, false, i, j, &in, in.captured, position);
% endif
    }
}
