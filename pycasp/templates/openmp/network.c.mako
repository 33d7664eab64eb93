<%namespace file="product.h.mako" import="product, integer_steps"/>\
<%namespace file="network/calls.mako" import="name_of"/>\
<%
    fused = [getattr(kernel, "fused", None) for kernel, _ in kernels]
    products = [kernel.product for kernel, _ in kernels] + [each.product for each in fused if each]
    multipliers = dict.fromkeys(each.multiplier for each in products if each)
%>\
/* A neural network: outputs[i] = network(inputs[i]), for each sample i.
 *
 * A kernel is a nest of loops with an expression inside, which may hold a product, or else an LSTM.
 * `calls` lists each stage's kernel and then its arguments p0, p1, ...: counts, offsets and strides.
 * A sample's activations lie in one row of the arena, and no stage mixes samples.
 *
 * Threads: a team shares each stage's outermost loop. An element is always worked out by one thread
 * in one order, so the result depends neither on the team nor on the other samples. */

<%include file="arrays.h.mako"/>
<%include file="vector.h.mako"/>
<%include file="custom/python.h.mako"/>
<%include file="network/elements.h.mako"/>

/* ---- Products --------------------------------------------------------------------------------- */

/* gcc would not fuse these in a block of one vector, and a row's bits would depend on its block. */
INLINE vec dot_float32(vec sum, vec line, vec x)
{
#if defined(${"__AVX512F__" if lanes == 16 else "__FMA__"})
<% register = "v" if lanes == 16 else "x" %>\
    __asm__("vfmadd231ps %2, %1, %0" : "+${register}"(sum) : "${register}"(x), "${register}"(line));
    return sum;
#else
    return sum + line * x;
#endif
}

${product("add_float32_products", step="dot_float32(sum, line, splat(x))")}
% if any(each.dtype != "float32" for each in multipliers):
${integer_steps(integer_products, 4 * lanes)}
% endif

/* Each writes the sums of up to a block of rows with one panel of weights. A row is `n_runs` runs of
 * `n_steps` words, and the panel's first line holds the sums' first values. */
% for each in multipliers:
<%
    (tallest, width), is_float = each.block, each.dtype == "float32"
    word, vector = ("real", "vec") if is_float else ("word", "ivec")
    adder = f"{name_of(each)}_steps" if each.mirror else f"add_{each.dtype}_products"
%>\
% if each.mirror:
/* The samples that share a weight, added for even filters and subtracted for odd ones. */
INLINE ${vector} ${name_of(each)}_pair(${word} first, ${word} second, int v)
{
    static const ivec IS_EVEN[] = {
% for v in range(width):
        {${", ".join(str(-even) for even in each.mirror.is_even[v * lanes : (v + 1) * lanes])}},
% endfor
    };
% if is_float:
    const vec a = splat(first), b = splat(second);
% else:
    typedef int16_t halves __attribute__((vector_size(VECTOR_BYTES)));
    const bits turned = (uint32_t)second + (bits){0};
    const halves a = (halves)(first + (ivec){0}), b = (halves)(turned << 16 | turned >> 16);
% endif
    return (${vector})choose(IS_EVEN[v], (ivec)(a + b), (ivec)(a - b));
}

${product(adder, word, vector, f"dot_{each.dtype}(sum, line, {name_of(each)}_pair(x, rows[height + r][-k], v))")}
% endif
static __attribute__((noinline)) void ${name_of(each)}(
    int n_rows, const char *top, int64_t row_bytes, const int64_t *runs, int64_t n_runs,
    int64_t n_steps, const char *panel, vec *out, int64_t pitch)
{
% if each.row_bytes:
    row_bytes = ${each.row_bytes};
% endif
% for height in sorted({tallest, min(tallest // 2, 4), 1}, reverse=True):
    for (; n_rows >= ${height}; n_rows -= ${height}, top += ${height} * row_bytes, out += ${height} * pitch) {
        const ${vector} *lines = (const ${vector} *)panel;
        ${vector} sums[${height}][${width}];
        UNROLL for (int r = 0; r < ${height}; r++)
            UNROLL for (int v = 0; v < ${width}; v++)
                sums[r][v] = lines[v];
        lines += ${width};
        for (int64_t run = 0; run < n_runs; run++, lines += n_steps * ${width}) {
            const ${word} *rows[${height * (2 if each.mirror else 1)}];
            UNROLL for (int r = 0; r < ${height}; r++) {
                rows[r] = (const ${word} *)(top + runs[run] + r * row_bytes);
% if each.mirror:
                rows[${height} + r] = (const ${word} *)((const char *)rows[r] + ${each.mirror.last_word});
% endif
            }
            ${adder}(${height}, ${width}, rows, lines, ${width}, n_steps, sums);
        }
        UNROLL for (int r = 0; r < ${height}; r++)
            UNROLL for (int v = 0; v < ${width}; v++)
                out[r * pitch + v] = __builtin_convertvector(sums[r][v], vec);
    }
% endfor
}

% endfor
/* ---- Stages ----------------------------------------------------------------------------------- */

enum { CHUNK_BLOCKS = 8 };  /* So many blocks of rows use a panel of weights while it is near. */
enum { SUMMED = 256 };      /* A long sum goes on in doubles after so many terms, to keep its digits. */
typedef double doubles __attribute__((vector_size(2 * VECTOR_BYTES)));

typedef struct {
    char *arena;
    const char *constants, *weights;
    int64_t sample_bytes, n_samples;
    int part, n_parts;
} Task;

/* Where one of the team's parts of a loop starts, in whole units. */
INLINE int64_t part_start(int64_t count, int unit, int part, int n_parts)
{
    return part == 0 ? 0 : part == n_parts ? count : (count + unit - 1) / unit * part / n_parts * unit;
}

/* From Lambert's continued fraction. It is within 1e-4, which is less than the states' rounding. */
INLINE vec rough_tanh(vec x)
{
    x = op_minimum(op_maximum(x, splat(-4.97f)), splat(4.97f));
    const vec s = x * x;
    return x * (((s + 378) * s + 17325) * s + 135135) / (((28 * s + 3150) * s + 62370) * s + 135135);
}

INLINE vec sigmoid_of(vec tanh_of_half) { return tanh_of_half * 0.5f + 0.5f; }

% for kernel, n_arguments in kernels:
static int kernel_${loop.index}(const Task *task, const int64_t *p)
{
    __attribute__((unused)) const int64_t ${", ".join(f"p{j} = p[{j}]" for j in range(n_arguments))};
    __attribute__((unused)) const char *constants = task->constants, *weights = task->weights;
    const int64_t sample_bytes = task->sample_bytes, n_samples = task->n_samples;
    char *arena = task->arena;
% if hasattr(kernel, "n_units"):
<%include file="network/lstm.h.mako" args="kernel=kernel"/>\
% else:
<%include file="network/loops.h.mako" args="kernel=kernel"/>\
% endif
    return DONE;
}

% endfor
static const struct { int (*run)(const Task *, const int64_t *); int n_arguments; } KERNELS[] = {
% for _, n_arguments in kernels:
    {kernel_${loop.index}, ${n_arguments}},
% endfor
};

/* Subnormal numbers are slow on x86, and the lanes that do not count may hold anything. */
#ifdef __SSE__
#define SET_ROUNDING(mode) __builtin_ia32_ldmxcsr(mode)
#define ROUNDING __builtin_ia32_stmxcsr()
#else
#define SET_ROUNDING(mode) (void)(mode)
#define ROUNDING 0
#endif
enum { SUBNORMALS_ARE_ZERO = 0x8040 };

/* One thread's part of a batch, whose inputs are in the arena. Another thread may set `*cancelled`. */
static int run_stages(const Task *task, index_array calls, volatile int64_t *cancelled, bool *stops)
{
    const unsigned mode = ROUNDING;
    int status = DONE;
    SET_ROUNDING(mode | SUBNORMALS_ARE_ZERO);
    for (int64_t at = 0, k = 0; at < calls.rows; at += 1 + KERNELS[calls.data[at]].n_arguments, k ^= 1) {
        status |= KERNELS[calls.data[at]].run(task, calls.data + at + 1);
        if (task->part == 0)  /* The team must stop at the same stage, so one thread decides. */
            stops[k] = *cancelled;
        if (task->n_parts > 1) {
            #pragma omp barrier
        }
        if (stops[k])
            break;
    }
    SET_ROUNDING(mode);
    return status;
}

EXPORT int network_run(int threads, int team, index_array calls, uint8_array constants,
                       uint8_array weights, uint8_array arena, int64_t input_offset,
                       int64_t output_offset, float_array inputs, float_array outputs,
                       index_array cancelled)
{
    int status = DONE;
    bool stops[2];
    for (int64_t first = 0; first < inputs.rows && !*cancelled.data; first += arena.rows) {
        const int64_t count = smaller(inputs.rows - first, arena.rows);
        const Task whole = {(char *)arena.data, (char *)constants.data, (char *)weights.data,
                            arena.columns, count, 0, 1};
        for (int64_t i = 0; i < count; i++)
            memcpy(arena.data + i * arena.columns + input_offset,
                   inputs.data + (first + i) * inputs.columns, inputs.columns * sizeof(real));
        if (smaller(threads, team) == 1)
            status |= run_stages(&whole, calls, cancelled.data, stops);
        else {
            #pragma omp parallel num_threads(smaller(threads, team)) reduction(|: status)
            {
                Task task = whole;
                task.part = omp_get_thread_num(), task.n_parts = omp_get_num_threads();
                status |= run_stages(&task, calls, cancelled.data, stops);
            }
        }
        for (int64_t i = 0; i < count; i++)
            memcpy(outputs.data + (first + i) * outputs.columns,
                   arena.data + i * arena.columns + output_offset, outputs.columns * sizeof(real));
    }
    return status;
}
