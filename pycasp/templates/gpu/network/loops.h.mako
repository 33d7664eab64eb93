<%namespace file="calls.mako" import="address, fetch, multiply, put"/>\
<%page args="k"/>\
<%
    product, lane = k.product, k.lane_loop
    kept, reduced = range(k.n_kept), range(k.n_kept, len(k.counts))
    combine, identity = {
        "max": ("maximum", "-INFINITY"), "min": ("minimum", "INFINITY")
    }.get(k.reduction, ("add", "0"))

    def count(j):
        return f"(({k.counts[j]} + 3) / 4)" if j == lane else k.counts[j]

    def size(loops):
        return " * ".join(["1u", *(str(count(j)) for j in loops)])

    def written(value):
        if isinstance(value, int):
            return f"x{value}.at[j]"
        if value == "sums":
            return "sums[r][v].at[j]"
        name, *operands = value
        if name == "scalar":
            return f"FLOAT_OF({operands[0]})"
        return f"op_{name}({', '.join(map(written, operands))})"

    n_lanes = 4 if k.fills_lanes else f"lesser({k.counts[lane]} - i{lane}, 4)"
    n_reduced = " * ".join(["1.f", *(str(k.counts[j]) for j in reduced)])
%>\
## Declares the variables of these loops, from their place in the nest.
<%def name="indices(loops, place)">\
        unsigned rest${loops[0]} = ${place};
% for j in reversed(loops[1:]):
        const int i${j} = rest${loops[0]} % ${count(j)}${" * 4" * (j == lane)};
        rest${loops[0]} /= ${count(j)};
% endfor
        const int i${loops[0]} = rest${loops[0]}${" * 4" * (loops[0] == lane)};
</%def>\
<%def name="term()">\
        const int n = ${n_lanes};
% for read in k.reads:
        const Pack x${loop.index} = ${fetch(read, read.strides[lane])};
% endfor
        Pack term;
        EACH_OF_PACK term.at[j] = ${written(k.value)};
</%def>\
% if product:
    enum { HEIGHT = ${product.multiplier.block.height}, WIDTH = ${product.multiplier.block.vectors} };
    const unsigned squad = grid_thread() / SQUAD, n_rows = ${size(kept[:-1])};
    const int n_panels = (${k.counts[lane]} - 1) / (WIDTH * SQUAD_COLUMNS) + 1, panel = squad % n_panels;
    const unsigned top = squad / n_panels * HEIGHT * SQUAD_ROWS + squad_row();
    const int left = panel * WIDTH * SQUAD_COLUMNS + 4 * squad_pack();

    /* Copies of the last row fill up a tile, since the tensor cores need every thread. */
#define OWN_ROW (top + SQUAD_ROWS * r < n_rows ? top + SQUAD_ROWS * r : n_rows - 1)
#define EACH_COLUMN EACH_VECTOR for (int i${lane} = left + v * SQUAD_COLUMNS, once = 1; once && i${lane} < ${k.counts[lane]}; once = 0)
    Pack results[HEIGHT][WIDTH];
    EACH_ROW EACH_VECTOR results[r][v] = splat(${identity});
    ROLLED for (unsigned tap = 0; tap < ${size(reduced)}; tap++) {
% if reduced:
${indices(reduced, "tap")}\
% endif
        GLOBAL const char *rows[HEIGHT];
        EACH_ROW {
${indices(kept[:-1], "OWN_ROW")}\
        const int i${lane} = 0;
        rows[r] = ${address(product.rows)};
        }
        Pack sums[HEIGHT][WIDTH];
        ${multiply(product)}
        EACH_ROW {
${indices(kept[:-1], "OWN_ROW")}\
        EACH_COLUMN {
${term()}\
        EACH_OF_PACK results[r][v].at[j] = ${f"op_{combine}(results[r][v].at[j], term.at[j])" if reduced else "term.at[j]"};
        }
        }
    }
    /* Stores come last, since no load can be moved before one. */
    EACH_ROW if (top + SQUAD_ROWS * r < n_rows) {
${indices(kept[:-1], "OWN_ROW")}\
        EACH_COLUMN {
        const int n = ${n_lanes};
% if k.reduction == "mean":
        EACH_OF_PACK results[r][v].at[j] /= ${n_reduced};
% endif
        ${put(k.out, k.out.strides[lane], "results[r][v]")};
        }
    }
#undef OWN_ROW
#undef EACH_COLUMN
% elif not k.reduction:
    if (grid_thread() < ${size(kept)}) {
${indices(kept, "grid_thread()")}\
${term()}\
        ${put(k.out, k.out.strides[lane], "term")};
    }
% else:
    /* Adjacent threads read adjacent packs, of one team's row or else of adjacent teams'. */
    enum { TEAM = ${k.team}, TEAMS = THREADS / TEAM, APART = ${1 if lane in reduced else "TEAMS"} };
    const unsigned member = THREAD / APART % TEAM, n_terms = ${size(reduced)};
    const unsigned item = BLOCK(x) * TEAMS + ${"THREAD / TEAM" if lane in reduced else "THREAD % TEAMS"};
    const bool is_wanted = item < ${size(kept)};
${indices(kept, "item")}\
    Pack result = splat(${identity});
    for (unsigned first = member; is_wanted && first < n_terms; first += SUMMED * TEAM) {
        const unsigned stop = smaller(first + SUMMED * TEAM, n_terms);
        Pack part = splat(${identity});
        UNROLL_BY_4 for (unsigned place = first; place < stop; place += TEAM) {
${indices(reduced, "place")}\
${term()}\
        EACH_OF_PACK if (j < n)
            part.at[j] = op_${combine}(part.at[j], term.at[j]);
        }
        EACH_OF_PACK result.at[j] = op_${combine}(result.at[j], part.at[j]);
    }
% if k.team > 1:
    ROLLED for (int half_team = TEAM / 2; half_team; half_team /= 2) {
        if (member >= half_team && member < 2 * half_team)
            shares->of[thread()] = result;
        BARRIER();
        if (member < half_team) {
            const Pack other = shares->of[thread() + half_team * APART];
            EACH_OF_PACK result.at[j] = op_${combine}(result.at[j], other.at[j]);
        }
    }
% endif
    if (is_wanted && member == 0) {
% if lane in reduced:
        const int n = 1, i${lane} = 0;
        result.at[0] = op_${combine}(op_${combine}(result.at[0], result.at[1]), op_${combine}(result.at[2], result.at[3]));
% else:
        const int n = ${n_lanes};
% endif
% if k.reduction == "mean":
        EACH_OF_PACK result.at[j] /= ${n_reduced};
% endif
        ${put(k.out, k.out.strides[lane], "result")};
    }
% endif
