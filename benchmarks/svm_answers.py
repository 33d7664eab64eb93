"""Our answers against LIBSVM's, on the public tables, for every kernel and in both precisions.

Both objectives are worked out afresh from the coefficients. The run fails if, for a convex kernel,
ours is 0.1% away or under 99.8% of the predictions are equal. Arguments pick tables by name.
"""

import numpy as np
from common import Table
from scipy.sparse import csr_matrix
from sklearn.svm import SVC
from svm_problems import SKLEARN_NAMES, Problem, coefficients_of, dual_objective, tables, wanted

from pycasp import SVM


def compare(table: Table, problem: Problem, kernel: str) -> bool:
    form = csr_matrix if np.mean(problem.x != 0) < 0.15 else np.asarray  # Whichever is quicker.
    svc = SVC(kernel=SKLEARN_NAMES[kernel], C=problem.cost, gamma=problem.gamma, cache_size=2000)
    expected = svc.fit(form(problem.x), problem.y).predict(form(problem.test))
    objective = dual_objective(problem, kernel, svc.support_, coefficients_of(svc))
    cells, good = [], True
    for dtype in (np.float64, np.float32):
        model = SVM(backend="openmp")
        model.train(
            problem.x.astype(dtype), problem.y, kernel, cost=problem.cost, gamma=problem.gamma
        )
        higher = dual_objective(problem, kernel, model.support, model.coefficients) / objective - 1
        equal = model.classify(problem.test.astype(dtype), expected)
        cells += [f"{higher:+.1e}", f"{equal:.2%}"]
        good &= kernel == "sigmoid" or (abs(higher) <= 1e-3 and equal >= 0.998)
    table.row(problem.name, kernel, *cells)
    return good


def main() -> None:
    columns = "kernel    ", "objective", "equal", "float32 objective", "float32 equal"
    table = Table("SVM answers, relative to LIBSVM's", "table", *columns)
    # a9a's second setting was chosen for the Gaussian kernel, and the first covers the others.
    cases = [
        (problem, kernel)
        for problem in wanted(tables())
        for kernel in SKLEARN_NAMES
        if kernel == "gaussian" or problem.cost < 100
    ]
    if sum(not compare(table, *case) for case in cases):
        raise SystemExit("Some answers are too far from LIBSVM's.")


if __name__ == "__main__":
    main()
