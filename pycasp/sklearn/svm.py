"""scikit-learn's SVMs, with its calls of LIBSVM replaced. Its checks and attributes stay."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse
import sklearn
import sklearn.svm
from numpy.typing import NDArray

from pycasp import backends
from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.svm.kernel import PRECOMPUTED, Kernel
from pycasp.specializers.svm.machine import DecisionFunction, Machine, Weights, probabilities, vote
from pycasp.specializers.svm.smo import Classes
from pycasp.specializers.svm.table import MAX_CLASSES, Table, TableReader
from pycasp.specializers.svm.training import MAX_STEPS, Options, Outcome, Training

_SVC: Any = sklearn.svm.SVC
_SVR: Any = sklearn.svm.SVR
_OneClassSVM: Any = sklearn.svm.OneClassSVM
_Base: Any = _SVR.__bases__[-1]
_EPSILON = 1e-5
_FEW_TERMS = 500_000
_MAX_TARGET, _MAX_COST = 1e100, 1e30  # No coefficient could reach so high a cost.
_SAMPLED_ROWS, _MAX_ASYMMETRY = 32, 1e-6


class _SVM(_Base):  # type: ignore[misc]
    """What the three have in common. It comes before scikit-learn's class among their bases."""

    _is_left_to_libsvm = False

    def _dense_fit(self, X: Any, y: Doubles, *arguments: Any, **keywords: Any) -> None:
        rows = X
        if callable(self.kernel):
            self._BaseLibSVM__Xfit = X
            rows = self._compute_kernel(X)
        if not self._fit_by_smo(rows, y, arguments[0], **keywords):
            super()._dense_fit(X, y, *arguments, **keywords)

    def _sparse_fit(self, X: Any, y: Doubles, *arguments: Any, **keywords: Any) -> None:
        if not self._fit_by_smo(X, y, arguments[0], **keywords):
            super()._sparse_fit(X, y, *arguments, **keywords)

    def _dense_predict(self, X: Any) -> Any:
        if self._suits_libsvm(X):
            return super()._dense_predict(X)
        return self._each(self._compute_kernel(X), self._answers)

    def _sparse_predict(self, X: Any) -> Any:
        if self._is_left_to_libsvm:
            return super()._sparse_predict(X)
        return self._each(X, self._answers)

    def _dense_decision_function(self, X: Any) -> Any:
        if self._suits_libsvm(X):
            return super()._dense_decision_function(X)
        return self._each(X, lambda values: values)

    def _sparse_decision_function(self, X: Any) -> Any:
        if self._is_left_to_libsvm:
            return super()._sparse_decision_function(X)
        return self._each(X, lambda values: values)

    def _suits_libsvm(self, X: Any) -> bool:
        """On a few rows of a small model, LIBSVM finishes before a kernel could be launched."""
        n_vectors, D = self.support_vectors_.shape
        return self._is_left_to_libsvm or bool(
            n_vectors and len(X) * n_vectors * (D + 32) < _FEW_TERMS
        )

    def _fit_by_smo(self, X: Any, y: Doubles, sample_weight: Doubles, random_seed: int) -> bool:
        """Set the attributes that LIBSVM would, unless the problem is degenerate."""
        self._is_left_to_libsvm = True
        own = sample_weight.clip(min=0) if len(sample_weight) else np.ones(len(y))
        try:
            training = self._training(X, y, own)
        except ValueError:  # LIBSVM has the answer, or the error, that programs expect.
            return False
        self._probA, self._probB = np.empty((2, 0))
        machine, outcome = self._solve(training, own, random_seed)
        if not len(machine.support):
            return False

        coefficients, vectors = machine.sv_coef(), machine.vectors.x
        if self._sparse:
            coefficients, vectors = _as_configured(_with_zeros(coefficients), vectors)
        self.support_vectors_ = np.empty((0, 0)) if self._is_precomputed() else vectors
        self.dual_coef_, self.intercept_ = coefficients, machine.biases
        self.support_, self._n_support, self._num_iter = (
            array.astype(np.int32) for array in (machine.support, machine.counts, outcome.steps)
        )
        self.fit_status_, self._is_left_to_libsvm = int(outcome.gaps.max() >= self.tol), False
        self._warn_from_fit_status()
        return True

    def _training(self, X: Any, y: Doubles, weights: Doubles) -> Training:
        """Raises ValueError if our SMO does not take the problem."""
        if weights.ndim != 1 or len(weights) != X.shape[0] or not np.isfinite(weights.sum()):
            raise ValueError
        with np.errstate(all="ignore"):
            classes = self._problem(y, weights)
        if self._is_precomputed():
            backend, table = backends.select_host("SVM"), _gram_table(X, len(y))
        elif self._sparse:
            backend, table = backends.select("SVM"), TableReader(X).whole()
        else:
            backend, table = backends.select("SVM"), Table.of(np.require(X, requirements="A"))
        room = int(min(self.cache_size, 1e12) * 2**20)
        limit = MAX_STEPS if self.max_iter < 0 else min(int(self.max_iter), MAX_STEPS)
        options = Options("adaptive", float(self.tol), _EPSILON, room, limit)
        return Training(backend, table, self._kernel(), classes, options)

    def _solve(self, training: Training, weights: Doubles, seed: int) -> tuple[Machine, Outcome]:
        return training.fit_function()

    def _counts(self) -> Indices:
        """How many support vectors each class has."""
        return np.array([len(self.support_), 0])

    def _is_precomputed(self) -> bool:
        return callable(self.kernel) or self.kernel == "precomputed"

    def _kernel(self) -> Kernel:
        if self._is_precomputed():
            return PRECOMPUTED
        gamma = 1.0 if self.kernel == "linear" else self._gamma
        degree = self.degree if self.kernel == "poly" else 1
        return Kernel.check(self.kernel, gamma, self.coef0, degree)

    def _each(self, X: Any, finish: Callable[[Doubles], NDArray[Any]]) -> NDArray[Any]:
        """What `finish` makes of the (rows, pairs) decision values, taken a part at a time."""
        support, counts = np.asarray(self.support_, np.int64), self._counts()
        altered = ValueError(f"The internal representation of {type(self).__name__} was altered")
        given, k = self._dual_coef_, len(counts)
        table = np.asarray(given.toarray() if scipy.sparse.issparse(given) else given, np.float64)
        biases = np.array(self._intercept_, np.float64)
        expected = (k - 1, len(support)), (k * (k - 1) // 2,), len(support)
        if (table.shape, biases.shape, counts.sum()) != expected:  # Users can set any of these.
            raise altered
        weights = Weights.of_sv_coef(table, counts)
        if self._is_precomputed():
            if X.shape[1] != self.shape_fit_[0]:
                raise ValueError(
                    f"X.shape[1] = {X.shape[1]} should be equal to {self.shape_fit_[0]}, the "
                    "number of samples at training time"
                )
            parts = weights.values, support[weights.columns], weights.starts
            matrix = scipy.sparse.csr_array(parts, (len(biases), X.shape[1]))
            return finish(X @ matrix.T + biases)
        vectors = TableReader(self.support_vectors_).whole()
        if len(vectors) != len(support):
            raise altered
        machine = Machine(self._kernel(), np.arange(k), vectors, counts, support, weights, biases)
        reader = TableReader(X, vectors.n_features)
        decide = DecisionFunction(backends.select("SVM"), machine, reader.dtype, reader.is_sparse)
        return np.concatenate([finish(values) for _, values in decide(reader)])


class SVC(_SVM, _SVC):  # type: ignore[misc]
    """`sklearn.svm.SVC`, with SMO and the decision function on PyCASP's kernels.

    Its parameters, attributes and methods are scikit-learn's, and are documented there.
    """

    def _problem(self, y: Doubles, weights: Doubles) -> Classes:
        codes = y.astype(np.int64)
        costs = weights * self.class_weight_[codes] * self.C
        is_weighed = np.bincount(codes, costs).min() > 0 and costs.min() >= 0
        if not is_weighed or len(self.classes_) > MAX_CLASSES:
            raise ValueError
        return Classes.of(codes, costs)

    def _solve(self, training: Training, weights: Doubles, seed: int) -> tuple[Machine, Outcome]:
        machine, _, outcome = training.fit(self.classes_)
        wanted = vars(self).get("probability", "deprecated") not in (False, "deprecated")
        if wanted and len(machine.support):
            self._probA, self._probB = -training.calibrate(weights, seed).T.copy()
        return machine, outcome

    def _counts(self) -> Indices:
        return np.asarray(self._n_support, np.int64)

    def _answers(self, values: Doubles) -> Indices:
        return vote(values, len(self.classes_))

    def _dense_predict_proba(self, X: Any) -> Any:
        if self._is_left_to_libsvm:
            return super()._dense_predict_proba(X)
        sigmoids, k = -np.column_stack([self._probA, self._probB]), len(self.classes_)
        rows = self._compute_kernel(X)
        return self._each(rows, lambda values: probabilities(values, sigmoids, k))

    def _sparse_predict_proba(self, X: Any) -> Any:
        if self._is_left_to_libsvm:
            return super()._sparse_predict_proba(X)
        return self._dense_predict_proba(X)


class SVR(_SVM, _SVR):  # type: ignore[misc]
    """`sklearn.svm.SVR`, with SMO and the regression function on PyCASP's kernels.

    Its parameters, attributes and methods are scikit-learn's, and are documented there.
    """

    def _problem(self, y: Doubles, weights: Doubles) -> Classes:
        if not (weights.max() > 0 and abs(y).max() + self.epsilon < _MAX_TARGET):
            raise ValueError
        return Classes.for_regression(y, self.epsilon, weights * min(self.C, _MAX_COST))

    def _answers(self, values: Doubles) -> Doubles:
        return values[:, 0]


class OneClassSVM(_SVM, _OneClassSVM):  # type: ignore[misc]
    """`sklearn.svm.OneClassSVM`, with SMO and the decision function on PyCASP's kernels.

    Its parameters, attributes and methods are scikit-learn's, and are documented there.
    """

    def _problem(self, y: Doubles, weights: Doubles) -> Classes:
        if not (weights.max() > 0 and self.nu < 1):
            raise ValueError
        return Classes.for_one_class(self.nu, weights)

    def _answers(self, values: Doubles) -> Doubles:
        return np.where(values[:, 0] > 0, 1.0, -1.0)


def _gram_table(K: Doubles, n_rows: int) -> Table:
    """Raises ValueError unless K is symmetric, since SMO might otherwise never end."""
    step = n_rows // _SAMPLED_ROWS + 1
    if K.shape != (n_rows, n_rows) or not (
        abs(K[::step] - K[:, ::step].T).max() <= _MAX_ASYMMETRY * abs(K.diagonal()).max()
        and np.isfinite(K.sum())
    ):
        raise ValueError
    return Table(K, K.diagonal().copy())


def _as_configured(*matrices: Any) -> Iterator[Any]:
    wants_arrays = sklearn.get_config().get("sparse_interface") == "sparray"
    for matrix in matrices:
        indices = (array.astype(np.int32) for array in (matrix.indices, matrix.indptr))
        kind = scipy.sparse.csr_array if wants_arrays else scipy.sparse.csr_matrix
        yield kind((matrix.data, *indices), matrix.shape)


def _with_zeros(table: Doubles) -> Any:
    """As CSR that stores every value, which is how scikit-learn reads it."""
    (height, width), places = table.shape, np.arange(table.size + 1)
    parts = table.ravel(), places[:-1] % width, places[::width]
    return scipy.sparse.csr_array(parts, (height, width))
