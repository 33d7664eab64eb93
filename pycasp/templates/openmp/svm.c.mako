/* Support vector machines, in ${real}, for D = ${n_features or "any number of"} features, with the
 * ${kernel} kernel from ${product} products of ${"CSR" if csr else "dense"} rows.
 *
 * Two kernels do the work: svm_solve is SMO, and svm_sum is a weighted sum of kernel values,
 * which is both a decision function and the update of a gradient. */

<%include file="arrays.h.mako"/>
<%include file="vector.h.mako"/>
% if kernel == "custom":
<%include file="custom/python.h.mako"/>
<%include file="/common/term.h.mako" args="qualifier='INLINE'"/>
% endif
<%include file="svm/doubles.h.mako"/>
<%include file="svm/tiles.h.mako"/>
<%include file="svm/products.h.mako"/>
<%include file="svm/values.h.mako"/>
<%include file="svm/sums.h.mako"/>
% if kernel == "linear":
<%include file="svm/planes.h.mako"/>
% endif
<%include file="svm/cache.h.mako"/>
<%include file="svm/passes.h.mako"/>
<%include file="svm/solver.h.mako"/>
<%include file="svm/workers.h.mako"/>
