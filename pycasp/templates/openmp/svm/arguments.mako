## The five arrays that POINTS puts together, as a kernel's parameters.
<%def name="points(x)">\
${real}_array ${x}, index_array ${x}_starts, index_array ${x}_columns, ${real}_array ${x}_values,
    ${real}_array ${x}_norms\
</%def>
