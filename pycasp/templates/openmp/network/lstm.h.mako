<%namespace file="calls.mako" import="address, multiply"/>\
<%page args="kernel"/>\
<%
    k = kernel
    n_samples, n_steps, n_directions, n_inner = k.counts
    state = k.product.multiplier.dtype
    squash = "op_tanh" if state == "float32" else "rough_tanh"
    size = {"float32": 4, "int16": 2}.get(state, 1)
%>\
    /* A group of sequences goes through each step together, so that they share the loads of the
     * weights. The products with the inputs do not wait for a state, so they are made STEPS ahead. */
    enum { UNITS = ${k.n_units}, VECTORS = (UNITS + LANES - 1) / LANES, GATES = 4 * VECTORS };
    enum { GROUP = ${k.product.multiplier.block.height}, WIDTH = ${k.product.multiplier.block.vectors}, STEPS = 2 * GROUP };
    struct {
        vec from_input[GROUP][STEPS][GATES], from_state[GROUP][GATES], cell[GROUP][VECTORS];
        char state[GROUP][VECTORS * LANES * ${size}];
    } *work = allocate(sizeof *work);
    if (!work)
        return NO_MEMORY;

#define EACH_SEQUENCE for (int64_t q = 0, i0 = first / ${n_inner}, i3 = first % ${n_inner}; q < count; \
                           q++, i0 += ++i3 == ${n_inner}, i3 *= i3 < ${n_inner})
#define EACH_VECTOR for (int u = 0; u < VECTORS; u++)
#define KEEP_STATE(h) put_${state}(work->state[q] + u * LANES * ${size}, ${size}, h * ${k.fused.state_levels} + ${k.fused.state_zero}, LANES)
    const int64_t n_sequences = n_samples * ${n_inner}, n_groups = (n_sequences + GROUP - 1) / GROUP;
    for (int64_t job = task->part; job < ${n_directions} * n_groups; job += task->n_parts) {
        const int64_t i2 = job % ${n_directions}, first = job / ${n_directions} * GROUP;
        const int count = smaller(n_sequences - first, GROUP);
        const bool is_reversed = i2 >= ${k.first_reversed};
        const vec (*terms)[GATES] = (const vec (*)[GATES])(constants + ${k.fused.terms}) + 3 * i2;

        EACH_SEQUENCE EACH_VECTOR {
            const truth counts = lane_numbers() < UNITS - u * LANES;
            KEEP_STATE(keep(counts, load((real *)(${address(k.hidden)}) + u * LANES)));
            work->cell[q][u] = keep(counts, load((real *)(${address(k.cell)}) + u * LANES));
        }
        for (int64_t done = 0; done < ${n_steps}; done += STEPS) {
            const int ahead = smaller(${n_steps} - done, STEPS);
            const int64_t earliest = is_reversed ? ${n_steps} - done - ahead : done;
            for (int column = 0; column < GATES; column += WIDTH)
                EACH_SEQUENCE for (int t = 0; t < ahead; t += GROUP) {
                    const int64_t panel = (i2 * GATES + column) / WIDTH, i1 = earliest + t;
                    const int height = smaller(ahead - t, GROUP);
                    ${multiply(k.fused.product, address(k.x), k.x.strides[1], "work->from_input[q][t][column]", "GATES")}
                }

            for (int step = 0; step < ahead; step++) {
                const int64_t t = is_reversed ? ahead - 1 - step : step, i1 = earliest + t;
                for (int column = 0, height = count; column < GATES; column += WIDTH) {
                    const int64_t panel = (i2 * GATES + column) / WIDTH;
                    ${multiply(k.product, "work->state[0]", "sizeof work->state[0]", "work->from_state[0][column]", "GATES")}
                }
                EACH_SEQUENCE {
                    const vec peak = splat(*(const real *)(${address(k.fused.peaks)}));
                    char *out = ${address(k.out)};
                    EACH_VECTOR {
                        vec gates[4];  /* The tanh of half the input, output and forget gates, and of the update. */
                        UNROLL for (int g = 0; g < 4; g++) {
                            const int j = g * VECTORS + u;
                            const vec recurrent = work->from_state[q][j] * terms[1][j] + terms[2][j];
                            gates[g] = ${squash}(work->from_input[q][t][j] * terms[0][j] * peak + recurrent);
                        }
                        work->cell[q][u] = sigmoid_of(gates[2]) * work->cell[q][u] + sigmoid_of(gates[0]) * gates[3];
                        work->from_state[q][u] = sigmoid_of(gates[1]);
                    }
                    /* In one loop, each vector would be too long a chain to overlap with the next. */
                    EACH_VECTOR {
                        const vec h = work->from_state[q][u] * ${squash}(work->cell[q][u]);
                        KEEP_STATE(h);
                        put_float32(out + u * VECTOR_BYTES, 4, h, smaller(UNITS - u * LANES, LANES));
                    }
                }
            }
        }
        EACH_SEQUENCE {
            __attribute__((unused)) const int64_t i1 = is_reversed ? 0 : ${n_steps} - 1;
            memcpy(${address(k.hidden)}, ${address(k.out)}, UNITS * sizeof(real));
            memcpy(${address(k.cell)}, work->cell[q], UNITS * sizeof(real));
        }
    }
    free(work);
#undef EACH_SEQUENCE
#undef EACH_VECTOR
#undef KEEP_STATE
