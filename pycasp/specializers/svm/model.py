"""The public class."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp import backends, config
from pycasp.backends.device import DeviceArray
from pycasp.composition.arrays import adopt
from pycasp.composition.memory import cached
from pycasp.composition.pipeline import consumer, trainer
from pycasp.deferral import Model
from pycasp.specializers.arguments import (
    Doubles,
    Indices,
    finite_number,
    one_of,
    read_only,
    whole_number,
)
from pycasp.specializers.svm import labels, platt, stored
from pycasp.specializers.svm.custom import CustomKernel
from pycasp.specializers.svm.kernel import Kernel, check_choice
from pycasp.specializers.svm.machine import Decider, Machine, vote
from pycasp.specializers.svm.pairs import Classes
from pycasp.specializers.svm.smo import HEURISTICS
from pycasp.specializers.svm.sums import collapse
from pycasp.specializers.svm.table import Tables
from pycasp.specializers.svm.training import MAX_STEPS, Options, Training

if TYPE_CHECKING:
    from pycasp.specializers.custom.elementwise import Elementwise


class SVM(Model):
    """A support vector classifier. With more than two classes, each pair of them has a vote.

    Data, `X`, is an (N, D) array, a SciPy sparse matrix, a memory map or a collection of arrays.
    `backend` names what runs it, and is by default the configured one.
    """

    _state = ("_machine",)

    def __init__(self, *, backend: str | None = None) -> None:
        self._backend = None if backend is None else config.backend_name(backend)
        self._machine: Machine | None = None

    def __repr__(self) -> str:
        if (machine := self._machine) is None:
            return "<SVM, untrained>"
        sizes = f"{len(machine.classes)} classes, {len(machine.vectors)} support vectors"
        name = (machine.kernel.custom or machine.kernel).name
        return f"<SVM, {name}, {sizes} of {self.n_features} features>"

    @trainer
    def train(
        self,
        X: Any,
        y: Iterable[Any],
        kernel: "str | Elementwise" = "gaussian",
        *,
        cost: float = 1.0,
        gamma: float | None = None,
        coef0: float = 0.0,
        degree: int = 3,
        tolerance: float = 1e-3,
        epsilon: float = 1e-5,
        heuristic: str = "adaptive",
        class_weight: labels.ClassWeight = None,
        sample_weight: ArrayLike | None = None,
        probability: bool = False,
        seed: int | None = 0,
        cache_megabytes: float = 200,
        max_steps: int | None = None,
    ) -> float:
        """Fit by SMO, and return the dual objective, summed over the pairs of classes.

        `kernel` is "linear", "polynomial", "gaussian" (or "rbf") or "sigmoid", and `gamma` is 1/D
        by default. Or it is an elementwise function of two numbers, to be summed over the features.
        `probability` adds what `probabilities` needs, from folds that `seed` deals. A fit that does
        not converge warns. If it fails or is interrupted, the model is unchanged.
        """
        cost = finite_number("cost", cost, above=0)
        seed = None if seed is None else whole_number("seed", seed, 0)
        options = Options(
            one_of("heuristic", heuristic, HEURISTICS),
            finite_number("tolerance", tolerance, above=0),
            finite_number("epsilon", epsilon, minimum=0, below=0.5),
            int(finite_number("cache_megabytes", cache_megabytes, minimum=0, below=1e12) * 1e6),
            None if max_steps is None else min(whole_number("max_steps", max_steps, 1), MAX_STEPS),
        )
        check_choice(kernel)
        tables = Tables(X)
        classes, codes = labels.encode(labels.as_labels(y, tables.n_rows))
        own, costs = labels.row_costs(classes, codes, cost, class_weight, sample_weight)
        backend = backends.select_near(tables.device, "SVM", self._backend)
        table = tables.whole(backend)
        if not callable(kernel):
            gamma = 1 / table.n_features if gamma is None else gamma
            function = Kernel.check(kernel, gamma, coef0, degree)
        elif (gamma, coef0, degree) == (None, 0, 3):
            function = Kernel.of_custom(CustomKernel.of(kernel, table))
        else:
            raise ValueError(
                "gamma, coef0 and degree mean nothing to a kernel of your own. Leave them out, and "
                "write any constants into the function."
            )
        training = Training(backend, table, function, Classes.of(codes, costs), options)
        machine, objective, progress = training.fit(classes)
        training.warn_unless_solved(progress.gaps, classes)
        if probability:
            machine = replace(machine, sigmoids=training.calibrate(own, seed))
        self._machine = machine
        return objective

    @overload
    def classify(self, X: Any, y: None = None) -> NDArray[Any]: ...
    @overload
    def classify(self, X: Any, y: Iterable[Any]) -> float: ...
    @consumer
    def classify(self, X: Any, y: Iterable[Any] | None = None) -> NDArray[Any] | float:
        """(N,) labels or, given the true ones, the share that are right.

        An (M, D) array, such as a GMM's means, is one row if the model has M x D features.
        """
        classes, tables = self._trained().classes, self._open(X)
        truth = None if y is None else labels.as_labels(y, tables.n_rows)
        found = classes[self._for_each_row(tables, lambda values: vote(values, len(classes)))]
        return found if truth is None else labels.accuracy(found, truth, classes)

    @consumer
    def decision_function(self, X: Any) -> Doubles:
        """For two classes, (N,) values that are positive for `classes[1]`.

        For more, (N, pairs), in the order (0, 1), (0, 2), ..., (1, 2), ..., and positive for the
        first of the pair. These are scikit-learn's signs.
        """
        values = self._for_each_row(self._open(X), lambda values: values)
        return -values[:, 0] if values.shape[1] == 1 else values

    @consumer
    def probabilities(self, X: Any) -> Doubles:
        """(N, classes), whose rows sum to 1."""
        sigmoids, n_classes = self._trained().sigmoids, len(self.classes)
        if sigmoids is None:
            raise ValueError("The model has no probabilities. Train it with probability=True.")
        return self._for_each_row(
            self._open(X), lambda values: platt.probabilities(values, sigmoids, n_classes)
        )

    def get_support_vectors(self) -> Any:
        """(S, D), class by class: a copy, which is sparse if the training data was."""
        return self._trained().vectors.x.copy()

    @property
    def classes(self) -> NDArray[Any]:
        """The labels, in order."""
        return read_only(self._trained().classes)

    @property
    def n_features(self) -> int:
        return self._trained().vectors.n_features

    @property
    def support(self) -> Indices:
        """(S,): the training row of each support vector."""
        return read_only(self._trained().support)

    @property
    def coefficients(self) -> Doubles:
        """(pairs, S): what each decision function multiplies each kernel value by."""
        return self._signed(self._trained().weights.dense(len(self.support)))

    @property
    def intercepts(self) -> Doubles:
        """(pairs,): what each decision function adds."""
        return self._signed(self._trained().biases)

    @property
    def weights(self) -> Doubles:
        """(pairs, D), for the linear kernel: the decision values are X @ weights.T + intercepts."""
        if (machine := self._trained()).kernel.name != "linear":
            raise ValueError(
                f"Only a linear model has weights, and this one is {machine.kernel.name}. Its "
                "coefficients weigh the support vectors."
            )
        return self._signed(collapse(machine.vectors, machine.weights))

    def save(self, path: str | os.PathLike[str]) -> None:
        stored.write(path, self._trained())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        kernel: "Elementwise | None" = None,
        backend: str | None = None,
    ) -> "SVM":
        """A file holds no code, so a model with a kernel of your own needs that function again."""
        model = cls(backend=backend)
        model._machine = stored.read(path, kernel)
        return model

    def export_libsvm(self, path: str | os.PathLike[str]) -> None:
        """Write a model file for LIBSVM's svm-predict.

        Its labels are whole numbers, so any others are written as their places in `classes`.
        """
        stored.export(path, self._trained())

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what a saved file does, so that it too opens in later releases.

        It also holds the steps of a custom kernel.
        """
        machine = self._machine and stored.take_apart(self._machine)
        return {"backend": self._backend, "machine": machine}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._backend = state["backend"]
        self._machine = state["machine"] and stored.put_together(*state["machine"])

    def _trained(self) -> Machine:
        if self._machine is None:
            raise ValueError("The SVM has not been trained. Call train, or load a saved one.")
        return self._machine

    def _signed(self, values: Doubles) -> Doubles:
        return read_only(-values if len(values) == 1 else values)

    def _open(self, X: Any) -> Tables:
        X, D = adopt(X), self.n_features
        is_matrix = isinstance(X, np.ndarray | DeviceArray) and len(X.shape) == 2
        return Tables(X.reshape(1, D) if is_matrix and X.shape[0] * X.shape[1] == D else X, D)

    def _for_each_row(self, tables: Tables, finish: Callable[[Doubles], Any]) -> NDArray[Any]:
        machine, form = self._trained(), (tables.dtype, tables.is_sparse)
        backend = backends.select_near(tables.device, "SVM", self._backend)
        decider = cached(backend, machine, form, lambda: Decider(backend, machine, *form))
        none = finish(np.empty((0, len(machine.biases))))
        results = np.empty((tables.n_rows, *none.shape[1:]), none.dtype)
        for place, values in decider.decide(tables):
            results[place] = finish(values)
        return results
