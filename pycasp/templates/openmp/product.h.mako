## The one product kernel. A template takes `product` from here, and makes the instances it needs.
<%def name="product(name, scalar='real', vector='vec', step='sum + line * x')">\
/* Adds to a block of sums that stays in registers, for r < height and v < width:
 *     sums[r][v] = ${step},  with x = rows[r][k] and line = lines[k * pitch + v],
 * for each k < n_steps in order. `height` and `width` must be constants, and the lines aligned. */
INLINE void ${name}(int height, int width, const ${scalar} *const rows[], const ${vector} *lines,
        int64_t pitch, int64_t n_steps, ${vector} sums[][width])
{
#define ADD_TERM(r, v, its_line) { const ${vector} sum = sums[r][v], line = its_line; const ${scalar} x = rows[r][k]; sums[r][v] = ${step}; }
    /* The shorter side waits in registers. A volatile load is not repeated for each use. */
    const volatile ${vector} *next = lines;
    for (int64_t k = 0; k < n_steps; k++, next += pitch) {
        ${vector} held[8];
        if (height < width) {
            UNROLL for (int v = 0; v < width; v++) {
                held[0] = next[v];
                UNROLL for (int r = 0; r < height; r++)
                    ADD_TERM(r, v, held[0])
            }
        } else {
            UNROLL for (int v = 0; v < width; v++)
                held[v] = next[v];
            UNROLL for (int r = 0; r < height; r++)
                UNROLL for (int v = 0; v < width; v++)
                    ADD_TERM(r, v, held[v])
        }
    }
#undef ADD_TERM
}
</%def>

## Steps for narrow integers. A lane of `line` and one of `x` each hold four bytes or two 16-bit
## numbers, and the lane's sum gains their dot product. Compilers keep the sums in registers only
## if these are assembly.
<%def name="integer_steps(kind, n_bytes)">\
<%
    wide = n_bytes == 64
    reg, prefix = ("v", "") if wide else ("x", "%{vex%} ")
    has_them = {
        "vnni": "defined(__AVX512VNNI__)" if wide else "defined(__AVXVNNI__)",
        "pairs": "defined(__AVX512BW__)" if wide else "defined(__AVX2__)",
        "dotprod": f"defined(__ARM_FEATURE_DOTPROD) && {n_bytes} == 16",
    }[kind]
    names = {"int8": "sdot"} if kind == "dotprod" else {"uint8": "vpdpbusd", "int16": "vpdpwssd"}
%>\
typedef int32_t word __attribute__((aligned(1), may_alias));

% for dtype, instruction in names.items():
<% size = 16 if dtype == "int16" else 8 %>\
INLINE ivec dot_${dtype}(ivec sum, ivec line, ivec x)
{
#if ${has_them}
% if kind == "dotprod":
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(line));
% elif kind == "vnni":
    __asm__("${prefix}${instruction} %2, %1, %0" : "+${reg}"(sum) : "${reg}"(x), "${reg}"(line));
% elif dtype == "int16":
    ivec pairs;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
            : "+${reg}"(sum), "=${reg}"(pairs) : "${reg}"(x), "${reg}"(line));
% else:
    static const ivec ONES = {${", ".join(["0x10001"] * (n_bytes // 4))}};
    ivec pairs;  /* These are 16 bits wide, so the weights must have only 7. */
    __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
            : "+${reg}"(sum), "=&${reg}"(pairs) : "${reg}"(x), "${reg}"(line), "m"(ONES));
% endif
#else
    for (int shift = 0; shift < 32; shift += ${size}) {
        const ivec part = (ivec)((${"bits" if dtype == "uint8" else "ivec"})((bits)x << shift) >> ${32 - size});
        sum += part * ((ivec)((bits)line << shift) >> ${32 - size});
    }
#endif
    return sum;
}

${product(f"add_{dtype}_products", "word", "ivec", f"dot_{dtype}(sum, line, x + (ivec){{0}})")}
% endfor
</%def>
