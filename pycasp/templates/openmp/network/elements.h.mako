/* ---- Elements ---------------------------------------------------------------------------------
 * A vector has `n` lanes that count. Loads may fill the others with whatever lies beyond, since every
 * buffer is followed by room to spare. Stores write only the n. Strides are in bytes. */

INLINE vec scalar(int64_t its_bits) { return (vec)((int32_t)its_bits + (ivec){0}); }

INLINE vec fetch(const char *p, int64_t stride, int n)
{
    if (__builtin_constant_p(stride) && stride <= sizeof(real))
        return stride ? load((const real *)p) : splat(*(const real *)p);
    real some[LANES] = {0};
    for (int lane = 0; lane < n; lane++)
        some[lane] = *(const real *)(p + lane * stride);
    return load(some);
}

INLINE void put(char *p, int64_t stride, const void *items, int size, int n)
{
    if (stride == size && n == LANES)
        memcpy(p, items, LANES * size);
    else
        for (int lane = 0; lane < n; lane++)
            memcpy(p + lane * stride, (const char *)items + lane * size, size);
}

INLINE void put_float32(char *p, int64_t stride, vec x, int n) { put(p, stride, &x, 4, n); }

% for dtype, size in [("int16", 2), ("int8", 1), ("uint8", 1)]:
INLINE void put_${dtype}(char *p, int64_t stride, vec x, int n)
{
    const ivec rounded = (ivec)(x + TO_WHOLE);
% if lanes == 16:
    typedef ${dtype}_t narrow __attribute__((vector_size(LANES * ${size})));
    narrow items;
#ifdef __AVX512F__
    __asm__("vpmovd${"bw"[size - 1]} %1, %0" : "=v"(items) : "v"(rounded));  /* gcc takes five for this. */
#else
    items = __builtin_convertvector(rounded, narrow);
#endif
% else:
    /* Without AVX-512, a shuffle is the quick way to the low parts. */
    typedef ${dtype}_t narrow __attribute__((vector_size(VECTOR_BYTES)));
<% places = ", ".join(str(k % lanes * 4 // size) for k in range(4 * lanes // size)) %>\
#ifdef __clang__
    const narrow items = __builtin_shufflevector((narrow)rounded, (narrow)rounded, ${places});
#else
    const narrow items = __builtin_shuffle((narrow)rounded, (narrow){${places}});
#endif
% endif
    put(p, stride, &items, ${size}, n);
}

% endfor
/* The operators have NumPy's names. A truth value is 1 or 0. */
#define EVERY_LANE py_truth(1)
INLINE vec as_number(truth holds) { return keep(holds, splat(1)); }

% for name, sign in {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}.items():
INLINE vec op_${name}(vec a, vec b) { return a ${sign} b; }
% endfor
% for name, sign in {"equal": "==", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}.items():
INLINE vec op_${name}(vec a, vec b) { return as_number(a ${sign} b); }
% endfor
% for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos"):
INLINE vec op_${name}(vec x) { return py_${name}(x, EVERY_LANE); }
% endfor
% for name, own in {"absolute": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil"}.items():
INLINE vec op_${name}(vec x) { return py_${own}(x); }
% endfor
INLINE vec op_negative(vec x) { return -x; }
INLINE vec op_power(vec a, vec b) { return py_pow(a, b, EVERY_LANE); }
INLINE vec op_maximum(vec a, vec b) { return vmax(b, a); }  /* A NaN in `a` is kept. */
INLINE vec op_minimum(vec a, vec b) { return vmin(b, a); }
INLINE vec op_logical_not(vec a) { return 1 - a; }
INLINE vec op_logical_and(vec a, vec b) { return a * b; }
INLINE vec op_logical_or(vec a, vec b) { return vmax(a, b); }
INLINE vec op_where(vec which, vec a, vec b) { return py_select(which != 0, a, b); }
INLINE vec op_sigmoid(vec x) { return 1 / (1 + op_exp(-x)); }

/* Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7. */
INLINE vec op_erf(vec x)
{
    const vec t = 1 / (1 + 0.3275911f * py_fabs(x));
    const vec series = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t;
    return py_copysign(1 - (series + 0.254829592f) * t * op_exp(-x * x), x);
}

% for name in ("add", "maximum", "minimum"):
INLINE vec across_${name}(vec x)
{
% for apart in [n for n in (8, 4, 2, 1) if n < lanes]:
    x = op_${name}(x, SHUFFLE(x, x, ${", ".join(str(lane ^ apart) for lane in range(lanes))}));
% endfor
    return x;
}

% endfor
