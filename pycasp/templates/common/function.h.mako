## The body of a user's function. Whatever includes it has defined INPUT, and for a stencil TAP.
% for statement in statements:
    ${statement}
% endfor
