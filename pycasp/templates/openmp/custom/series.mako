## A polynomial in x by Horner's rule, from its coefficients with the lowest power first.
<%def name="horner(x, coefficients)">\
% for coefficient in coefficients[:-1]:
(real)${repr(coefficient)} + ${x} * (${"\n        " if loop.index % 2 else ""}\
% endfor
splat(${repr(coefficients[-1])})${")" * (len(coefficients) - 1)}\
</%def>
