## Expressions that the stages share. The loops' variables are i0, i1, ..., and i0 is the sample.
<%def name="address(access)" buffered="True">\
<% steps = [f"i{j} * {s}" for j, s in enumerate(access.strides) if j and s] %>\
${access.base}${" + i0 * sample_bytes" * bool(access.strides[0])} + (${" + ".join([str(access.offset), *steps])})\
</%def>

<%def name="name_of(multiplier, is_aligned)" buffered="True">\
multiply_${multiplier.dtype}_${multiplier.block}${"_aligned" * is_aligned}\
</%def>

## Sets `sums` to the products of `rows` with one `panel` of the weights.
<%def name="multiply(product)" buffered="True">\
${name_of(product.multiplier, product.rows.is_aligned)}(rows, (GLOBAL const Offsets *)(constants + ${product.runs}), ${product.n_steps},
            weights + ${product.weights} + (int64_t)panel * ${product.panel_bytes}, sums);\
</%def>

## These move the first `n` numbers of a pack, which are `stride` bytes apart.
<%def name="fetch(access, stride)" buffered="True">\
${f"*(GLOBAL const Pack *)({address(access)})" if access.is_aligned else f"fetch({address(access)}, {stride}, n)"}\
</%def>

<%def name="put(access, stride, pack)" buffered="True">\
${f"*(GLOBAL Pack *)({address(access)}) = {pack}" if access.is_aligned else f"put({address(access)}, {stride}, {pack}, n)"}\
</%def>
