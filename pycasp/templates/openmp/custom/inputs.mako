## The parameters that end every kernel of a user's function, and an initializer of its Operands.
<%def name="parameters()">\
${real}_array captured, index_array layouts\
% for k in range(n_inputs):
, ${real}_array x${k}\
% endfor
</%def>
<%def name="operands()">\
{${", ".join(f"operand(x{k}, layouts, {k})" for k in range(n_inputs))}}\
</%def>
