## Expressions that the kernels share. The loops' variables are i0, i1, ..., and i0 is the sample.
<%! import zlib %>\
<%def name="address(access)" buffered="True">\
${" + ".join([access.base, str(access.offset), *(f"i{j} * {s}" for j, s in enumerate(access.strides) if s)])}\
</%def>

<%def name="name_of(multiplier)" buffered="True">\
multiply_${multiplier.dtype}_${multiplier.block}_${multiplier.row_bytes or "any"}\
${f"_folded_{zlib.crc32(repr(multiplier.mirror).encode()):x}" if multiplier.mirror else ""}\
</%def>

## Writes the sums of `height` rows with one `panel` of the weights.
<%def name="multiply(product, rows, row_bytes, sums, pitch)" buffered="True">\
${name_of(product.multiplier)}(height, ${rows}, ${row_bytes},
                (const int64_t *)(constants + ${product.runs}), ${product.n_runs}, ${product.n_steps},
                weights + ${product.weights} + panel * ${product.panel_bytes}, &${sums}, ${pitch});\
</%def>
