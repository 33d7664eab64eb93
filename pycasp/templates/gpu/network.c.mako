<%
    products = [kernel.product for kernel, _ in kernels]
    multipliers = dict.fromkeys((each.multiplier, each.rows.is_aligned) for each in products if each)
%>\
/* A neural network, with the stages of `openmp/network.c.mako`. Each stage is a launch, whose
 * arguments p0, p1, ... start at calls[at]. A sample's activations lie in one row of the arena.
 *
 * `network/gpu.py` explains packs and squads. An element is always worked out in the same order, so
 * the result does not depend on the other samples. */

<%include file="kernel.h.mako"/>
<%include file="network/elements.h.mako"/>
<%include file="network/products.h.mako" args="multipliers=multipliers"/>

/* ---- Stages ----------------------------------------------------------------------------------- */

enum { SUMMED = 64 };  /* A long sum is a sum of sums of so many terms, which keeps its digits. */

typedef struct { Pack of[THREADS]; } Shares;

% for kernel, n_arguments in kernels:
<% is_recurrent = hasattr(kernel, "n_units") %>\
${"BOUNDED_KERNEL(1)" if is_recurrent else "KERNEL"} void stage_${loop.index}(${"LOCAL Shares *shares, " * (not is_recurrent and kernel.team > 1)}\
GLOBAL char *arena, GLOBAL const char *restrict constants,
    GLOBAL const char *restrict weights, GLOBAL const int *restrict calls, int64_t sample_bytes, int n_samples, int at)
{
    const int ${", ".join(f"p{j} = calls[at + {j}]" for j in range(n_arguments))};
% if is_recurrent:
<%include file="network/lstm.h.mako" args="k=kernel"/>\
% else:
<%include file="network/loops.h.mako" args="k=kernel"/>\
% endif
}

% endfor
/* Copies n rows of `width` numbers. On each side, the first row starts at `first`. */
KERNEL void move_rows(GLOBAL const float *restrict from, int64_t from_first, int64_t from_pitch,
                      GLOBAL float *restrict to, int64_t to_first, int64_t to_pitch, int n, int width)
{
    const unsigned k = grid_thread(), i = k / width, j = k % width;
    if (i < n)
        to[to_first + i * to_pitch + j] = from[from_first + i * from_pitch + j];
}
