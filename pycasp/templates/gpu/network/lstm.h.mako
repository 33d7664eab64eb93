<%namespace file="calls.mako" import="address, fetch, multiply, put"/>\
<%page args="k"/>\
<%
    n_samples, n_steps, n_directions, n_inner = k.counts
    squash = "tanh" if k.product.multiplier.dtype == "float32" else "rough_tanh"
%>\
    /* A block takes a group of sequences through all their steps, in one direction. A squad owns the
     * four gates of 16 units. Each step reads the last one's output, after a barrier. */
    enum { HEIGHT = ${k.product.multiplier.block.height}, WIDTH = 4, UNITS = ${k.n_units}, SQUADS = THREADS / SQUAD };
    enum { PANELS = (UNITS - 1) / SQUAD_COLUMNS + 1, ROUNDS = (PANELS - 1) / SQUADS + 1 };
    const int i2 = BLOCK(x) % ${n_directions}, n_sequences = n_samples * ${n_inner};
    const int top = BLOCK(x) / ${n_directions} * HEIGHT * SQUAD_ROWS + squad_row();
    const bool is_reversed = i2 >= ${k.first_reversed};

    int samples[HEIGHT], inners[HEIGHT];  /* Copies of the last sequence fill up a group. */
    EACH_ROW {
        const int sequence = lesser(top + SQUAD_ROWS * r, n_sequences - 1);
        samples[r] = sequence / ${n_inner}, inners[r] = sequence % ${n_inner};
    }
#define OWN_ROW const int i0 = samples[r], i3 = inners[r]
#define EACH_ROUND ${"UNROLL" if k.n_units <= 256 else "ROLLED"} for (int q = 0; q < ROUNDS; q++)
#define OWN_UNITS const int part = q * SQUADS + THREAD / SQUAD, i4 = part * SQUAD_COLUMNS + 4 * squad_pack(), \
                            n = lesser(UNITS - i4, 4)
    Pack cells[ROUNDS][HEIGHT];
    EACH_ROUND EACH_ROW {
        OWN_ROW;
        OWN_UNITS;
        cells[q][r] = n > 0 ? ${fetch(k.cell, 4)} : splat(0);
    }

    ROLLED for (int step = 0; step < ${n_steps}; step++) {
        GLOBAL const char *rows[HEIGHT];
        EACH_ROW {
            OWN_ROW, i1 = is_reversed ? ${n_steps} - step : step - 1, i4 = 0;
            rows[r] = step ? ${address(k.out)} : ${address(k.hidden)};
        }
        const int i1 = is_reversed ? ${n_steps} - 1 - step : step;
        EACH_ROUND {
            OWN_UNITS, panel = i2 * PANELS + part;
            if (part >= PANELS)
                continue;
            Pack given[HEIGHT][WIDTH], sums[HEIGHT][WIDTH];
            EACH_ROW EACH_VECTOR {
                OWN_ROW, i4 = (part * WIDTH + v) * SQUAD_COLUMNS + 4 * squad_pack();
                given[r][v] = ${fetch(k.x, 4)};
            }
            ${multiply(k.product)}
            EACH_ROW {
                OWN_ROW;
                Pack h;
                EACH_OF_PACK {
                    float gates[WIDTH];  /* The input, output and forget gates, and the update. */
                    EACH_VECTOR gates[v] = ${squash}(given[r][v].at[j] + sums[r][v].at[j]);
                    UNROLL for (int v = 0; v < 3; v++)
                        gates[v] = gates[v] * 0.5f + 0.5f;
                    cells[q][r].at[j] = gates[2] * cells[q][r].at[j] + gates[0] * gates[3];
                    h.at[j] = gates[1] * ${squash}(cells[q][r].at[j]);
                }
                if (n > 0 && top + SQUAD_ROWS * r < n_sequences)
                    ${put(k.out, 4, "h")};
            }
        }
        GLOBAL_BARRIER();
    }

    EACH_ROUND EACH_ROW {
        OWN_ROW, i1 = is_reversed ? 0 : ${n_steps} - 1;
        OWN_UNITS;
        if (n > 0 && top + SQUAD_ROWS * r < n_sequences) {
            ${put(k.hidden, 4, fetch(k.out, 4))};
            ${put(k.cell, 4, "cells[q][r]")};
        }
    }
#undef OWN_ROW
#undef EACH_ROUND
#undef OWN_UNITS
