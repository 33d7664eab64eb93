/* Support vector machines, in ${real}, for D = ${n_features or "any number of"} features, with the
 * ${kernel} kernel, of ${"CSR" if csr else "dense"} rows.
 *
 * The headers of `openmp/svm` give the maths and the arguments. */

<%include file="kernel.h.mako"/>
<%include file="tiles.h.mako"/>
% if kernel == "custom":
<%include file="custom/python.h.mako"/>
<%include file="/common/term.h.mako" args="qualifier='DEVICE'"/>
% endif
<%include file="products.h.mako" args="custom=kernel == 'custom'"/>
<%include file="svm/values.h.mako"/>
<%include file="svm/sums.h.mako"/>
<%include file="svm/solver.h.mako"/>
