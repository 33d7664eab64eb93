## The steps of a user's function. What includes them has defined INPUT, and for a stencil TAP. Each
## step is done for each of the `ways` in turn, which ends its variable's name.
<%page args="ways=('',)"/>\
% for statement in statements:
% for way in ways:
    ${statement.format(way=way)}
% endfor
% endfor
