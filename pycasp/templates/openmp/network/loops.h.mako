<%namespace file="calls.mako" import="address, multiply"/>\
<%page args="kernel"/>\
<%
    k, product = kernel, kernel.product
    lane, kept, reduced = k.lane_loop, range(k.n_kept), range(k.n_kept, len(k.counts))
    combine, identity = {
        "max": ("maximum", "-INFINITY"), "min": ("minimum", "INFINITY")
    }.get(k.reduction, ("add", "0"))
    in_blocks = combine == "add" and k.reduction and not product

    # The threads of a team share the first loop after that over samples, if one is kept.
    rows = k.n_kept - 2 if product else None
    shared = 0 if rows == 0 else 1 if k.n_kept > 1 else 0

    def unit(j):
        return "LANES" if j == lane else product.multiplier.block.height if j == rows else 1

    def header(j, step=None):
        first, stop = ("first", "stop") if j == shared else (0, k.counts[j])
        return f"for (int64_t i{j} = {first}; i{j} < {stop}; i{j} += {step or unit(j)})"

    def written(value):
        if isinstance(value, int):
            read = k.reads[value]
            return f"fetch({address(read)}, {read.strides[lane]}, n)"
        if value == "sums":
            return "sums[tap][r][v]"
        name, *operands = value
        if name == "scalar":
            return f"scalar({operands[0]})"
        return f"op_{name}({', '.join(map(written, operands))})"

    n_lanes = "LANES" if k.fills_lanes else f"smaller({k.counts[lane]} - i{lane}, LANES)"
    n_reduced = " * ".join(str(k.counts[j]) for j in reduced) or 1
%>\
<%def name="element()">\
% if lane in kept:
        const int n = ${n_lanes};
% endif
% if not k.reduction:
        const vec result = ${written(k.value)};
% else:
        vec result = splat(${identity});
% if product:
        int tap = 0;
% elif in_blocks:
        doubles total = {0};
% endif
% for j in reduced[:-1]:
        ${header(j)}
% endfor
<% j = reduced[-1] %>\
% if in_blocks:
        for (int64_t start = 0; start < ${k.counts[j]}; start += SUMMED * ${unit(j)}) {
            const int64_t end = smaller(start + SUMMED * ${unit(j)}, ${k.counts[j]});
            result = splat(0);
            for (int64_t i${j} = start; i${j} < end; i${j} += ${unit(j)}) {
% else:
        {
            ${"UNROLL " if product else ""}${header(j)} {
% endif
% if j == lane:
                const int n = ${n_lanes};
                vec term = ${written(k.value)};
                if (n < LANES)
                    term = py_select(lane_numbers() < n, term, splat(${identity}));
% else:
                const vec term = ${written(k.value)};
% endif
                result = op_${combine}(result, term);
% if product:
                tap++;
% endif
            }
% if in_blocks:
            total += __builtin_convertvector(result, doubles);
% endif
        }
% if in_blocks:
        result = __builtin_convertvector(total, vec);
% endif
% if lane in reduced:
        const int n = 1;
        result = across_${combine}(result);
% endif
% if k.reduction == "mean":
        result /= (real)(${n_reduced});
% endif
% endif
        put_${k.out.dtype}(${address(k.out)}, ${k.out.strides[lane]}, result, n);
</%def>\
    const int64_t first = part_start(${k.counts[shared]}, ${unit(shared)}, task->part, task->n_parts);
    const int64_t stop = part_start(${k.counts[shared]}, ${unit(shared)}, task->part + 1, task->n_parts);
% if not product:
% for j in kept:
    ${header(j)}${" {" if loop.last else ""}
% endfor
${element()}\
    }
% else:
<% n_rows, n_columns = "stop" if rows == shared else k.counts[rows], k.counts[lane] %>\
    enum { HEIGHT = ${product.multiplier.block.height}, WIDTH = ${product.multiplier.block.vectors} };
% for j in range(rows):
    ${header(j)}
% endfor
    for (int64_t chunk = ${"first" if rows == shared else 0}; chunk < ${n_rows}; chunk += CHUNK_BLOCKS * HEIGHT)
    for (int64_t panel = 0; panel * WIDTH * LANES < ${n_columns}; panel++)
    for (int64_t top = chunk, end = smaller(chunk + CHUNK_BLOCKS * HEIGHT, ${n_rows}); top < end; top += HEIGHT) {
        const int height = smaller(end - top, HEIGHT);
        vec sums[${n_reduced}][HEIGHT][WIDTH], (*next)[HEIGHT][WIDTH] = sums;
% for j in reduced:
        ${header(j)}
% endfor
        {
            const int64_t i${rows} = top;
            ${multiply(product, address(product.rows), product.rows.strides[rows], "(*next++)[0][0]", "WIDTH")}
        }
        for (int r = 0; r < height; r++)
        UNROLL for (int v = 0; v < WIDTH; v++) {
        const int64_t i${rows} = top + r, i${lane} = (panel * WIDTH + v) * LANES;
        if (i${lane} >= ${n_columns})
            continue;
% if not k.reduction:
        const int tap = 0;
% endif
${element()}\
        }
    }
% endif
