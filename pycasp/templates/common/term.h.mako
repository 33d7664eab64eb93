<%page args="qualifier"/>\
/* ---- What a user's SVM kernel sums over the features --------------------------------------- */

#define INPUT(k) (k ? b : a)
${qualifier} number term(number a, number b)
{
<%include file="function.h.mako"/>\
    return ${result};
}
