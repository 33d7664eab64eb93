"""The public class, with its saved files, its pickles and its model files for LIBSVM."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp import backends, config
from pycasp.backends.device import DeviceArray
from pycasp.composition.memory import adopt, cached
from pycasp.composition.pipeline import consumer, trainer
from pycasp.deferral import Model
from pycasp.io import libsvm, saved
from pycasp.specializers.arguments import (
    Doubles,
    Indices,
    finite_doubles,
    finite_number,
    one_of,
    read_only,
    whole_number,
)
from pycasp.specializers.custom.program import Program, Step
from pycasp.specializers.svm.kernel import CustomKernel, Kernel, check_kernel_type
from pycasp.specializers.svm.machine import (
    DecisionFunction,
    Machine,
    Weights,
    hyperplanes,
    probabilities,
    vote,
)
from pycasp.specializers.svm.smo import HEURISTICS, Classes
from pycasp.specializers.svm.table import (
    ClassWeight,
    TableReader,
    as_labels,
    csr_parts,
    encode_labels,
    row_costs,
)
from pycasp.specializers.svm.training import MAX_STEPS, Options, Training

if TYPE_CHECKING:
    from pycasp.specializers.custom.functions import Elementwise

_VERSION = 1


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
        class_weight: ClassWeight = None,
        sample_weight: ArrayLike | None = None,
        probability: bool = False,
        seed: int | None = 0,
        cache_megabytes: float = 200,
        max_steps: int | None = None,
    ) -> float:
        """Fit by SMO, and return the dual objective, summed over the pairs of classes.

        `kernel` is "linear", "polynomial", "gaussian" (or "rbf") or "sigmoid", and `gamma` is 1/D
        by default. Or it is an elementwise function of two numbers, to be summed over the features.
        `probability` adds what `probabilities` needs, and `seed` draws its cross-validation folds.
        A fit that does not converge warns. If it fails or is interrupted, the model is unchanged.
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
        check_kernel_type(kernel)
        reader = TableReader(X)
        classes, codes = encode_labels(as_labels(y, reader.n_rows))
        own, costs = row_costs(classes, codes, cost, class_weight, sample_weight)
        backend = backends.select_near(reader.device, "SVM", self._backend)
        table = reader.whole(backend)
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
        machine, objective, outcome = training.fit(classes)
        training.warn_unless_solved(outcome.gaps, classes)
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
        classes, reader = self._trained().classes, self._open(X)
        truth = None if y is None else as_labels(y, reader.n_rows)
        found = classes[self._for_each_row(reader, lambda values: vote(values, len(classes)))]
        return found if truth is None else _accuracy(found, truth, classes)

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
            self._open(X), lambda values: probabilities(values, sigmoids, n_classes)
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
        return self._signed(hyperplanes(machine.vectors, machine.weights))

    def save(self, path: str | os.PathLike[str]) -> None:
        _write(path, self._trained())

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
        model._machine = _read(path, kernel)
        return model

    def export_libsvm(self, path: str | os.PathLike[str]) -> None:
        """Write a model file for LIBSVM's svm-predict.

        Its labels are whole numbers, so any others are written as their places in `classes`.
        """
        _export(path, self._trained())

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what a saved file does, so that it too opens in later releases.

        It also holds the steps of a custom kernel.
        """
        machine = self._machine and _to_arrays(self._machine)
        return {"backend": self._backend, "machine": machine}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._backend = state["backend"]
        self._machine = state["machine"] and _from_arrays(*state["machine"])

    def _trained(self) -> Machine:
        if self._machine is None:
            raise ValueError("The SVM has not been trained. Call train, or load a saved one.")
        return self._machine

    def _signed(self, values: Doubles) -> Doubles:
        return read_only(-values if len(values) == 1 else values)

    def _open(self, X: Any) -> TableReader:
        X, D = adopt(X), self.n_features
        is_matrix = isinstance(X, np.ndarray | DeviceArray) and len(X.shape) == 2
        return TableReader(X.reshape(1, D) if is_matrix and X.shape[0] * X.shape[1] == D else X, D)

    def _for_each_row(self, reader: TableReader, finish: Callable[[Doubles], Any]) -> NDArray[Any]:
        machine, form = self._trained(), (reader.dtype, reader.is_sparse)
        backend = backends.select_near(reader.device, "SVM", self._backend)
        decide = cached(backend, machine, form, lambda: DecisionFunction(backend, machine, *form))
        none = finish(np.empty((0, len(machine.biases))))
        results = np.empty((reader.n_rows, *none.shape[1:]), none.dtype)
        for place, values in decide(reader):
            results[place] = finish(values)
        return results


def _accuracy(found: NDArray[Any], truth: NDArray[Any], classes: NDArray[Any]) -> float:
    if not len(truth):
        raise ValueError("There are no rows to measure an accuracy on. Pass at least one.")
    if isinstance(truth[0], str) != isinstance(classes[0], str) and not set(truth) & set(classes):
        raise ValueError(
            f"y has labels such as {truth[:1].tolist()[0]!r}, but the model's are like "
            f"{classes[:1].tolist()[0]!r}. Convert y to the type that it was trained with."
        )
    return float(np.mean(found == truth))


# ---- Saved files and pickles ----


def _write(path: str | os.PathLike[str], machine: Machine) -> None:
    facts, arrays = _to_arrays(machine)
    if arrays["classes"].dtype.hasobject:
        facts["classes"] = [_to_json(label) for label in arrays.pop("classes")]
    if kernel := machine.kernel.custom:
        del facts["kernel"]["steps"]  # A file holds no code.
        arrays["fingerprint"] = kernel.fingerprint(machine.vectors)
    saved.write(path, "SVM", _VERSION, facts, arrays)


def _read(path: str | os.PathLike[str], function: object) -> Machine:
    """`function` is the kernel, if that was the user's own."""
    facts, arrays = saved.read(path, "SVM", _VERSION)
    try:
        if "classes" in facts:
            arrays["classes"] = np.fromiter(map(_from_json, facts["classes"]), object)
        if isinstance(facts["kernel"], dict):
            facts["kernel"].pop("steps", None)  # Code is never taken from a file.
        machine = _from_arrays(facts, arrays)
        fingerprint = (
            finite_doubles("fingerprint", arrays["fingerprint"]) if machine.kernel.custom else None
        )
    except (KeyError, TypeError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise saved.damaged(path, "SVM", error) from error
    kernel, name = machine.kernel.custom, os.fspath(path)
    if kernel is None or fingerprint is None:
        if function is None:
            return machine
        raise ValueError(f"{name} has the {machine.kernel.name} kernel. Load it without kernel=.")
    if function is None:
        raise ValueError(
            f"{name} was trained with your own function {kernel.name}, and a file holds no code. "
            f"Give the function again, as in SVM.load(path, kernel={kernel.name})."
        )
    if (restored := kernel.restored(function, machine.vectors, fingerprint)) is None:
        raise ValueError(
            f"{name} was trained with a function {kernel.name} that gave other values than this "
            "kernel does. Give the same function, with the same constants."
        )
    return replace(machine, kernel=Kernel.of_custom(restored))


def _to_arrays(machine: Machine) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    x, kernel = machine.vectors.x, machine.kernel._asdict()
    if own := kernel.pop("custom"):
        steps = [tuple(step) for step in own.program.steps]
        kernel = {"name": "custom", "function": own.name, "bound": own.bound, "steps": steps}
    facts = {"version": _VERSION, "kernel": kernel, "n_features": machine.vectors.n_features}
    arrays = {name: getattr(machine, name) for name in ("classes", "counts", "support", "biases")}
    arrays |= {f"weight_{name}": part for name, part in machine.weights._asdict().items()}
    if machine.vectors.is_sparse:
        arrays |= {"vector_starts": x.indptr, "vector_columns": x.indices, "vector_values": x.data}
    else:
        arrays["vectors"] = x
    if machine.sigmoids is not None:
        arrays["sigmoids"] = machine.sigmoids
    return facts, arrays


def _from_arrays(facts: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> Machine:
    """The reverse of `_to_arrays`. It checks everything that compiled code will trust."""
    counts, support = _indices(arrays, "counts"), _indices(arrays, "support")
    if (x := arrays.get("vectors")) is None:
        from scipy.sparse import csr_array

        places = _indices(arrays, "vector_columns"), _indices(arrays, "vector_starts")
        x = csr_array((arrays["vector_values"], *places), (len(support), facts["n_features"]))
    vectors = TableReader(x, facts["n_features"]).whole()
    starts, columns = _indices(arrays, "weight_starts"), _indices(arrays, "weight_columns")
    values, biases = (finite_doubles(name, arrays[name]) for name in ("weight_values", "biases"))
    sigmoids = finite_doubles("sigmoids", arrays["sigmoids"]) if "sigmoids" in arrays else None
    weights, k = Weights(starts, columns, values), len(counts)
    n_pairs = k * (k - 1) // 2
    if not (
        k >= 2
        and (arrays["classes"].shape, biases.shape, len(starts)) == ((k,), (n_pairs,), n_pairs + 1)
        and (sigmoids is None or sigmoids.shape == (n_pairs, 2))
        and len(vectors) == len(support) == counts.sum() > columns.max(initial=-1)
        and (starts[0], starts[-1:].tolist(), values.shape) == (0, [len(columns)], columns.shape)
        and (np.diff(weights.row_numbers() * len(vectors) + columns) > 0).all()
    ):
        raise ValueError("its arrays do not fit together")
    kernel = _kernel(**facts["kernel"])
    return Machine(kernel, arrays["classes"], vectors, counts, support, weights, biases, sigmoids)


def _kernel(name: str, **facts: Any) -> Kernel:
    if name != "custom":
        return Kernel.check(name, **facts)
    program = Program(tuple(Step(*step) for step in facts.get("steps", ())), 2)
    bound = finite_number("bound", facts["bound"], minimum=0)
    return Kernel.of_custom(CustomKernel(str(facts["function"]), program, bound))


def _indices(arrays: Mapping[str, NDArray[Any]], name: str) -> Indices:
    array = arrays[name]
    if array.dtype.kind != "i" or array.ndim != 1 or (array < 0).any():
        raise ValueError(f"{name} is not a list of whole numbers")
    return array.astype(np.int64)


def _to_json(label: object) -> object:
    if isinstance(label, np.number | np.bool_ | np.str_):
        label = label.item()
    if type(label) is tuple:
        return [_to_json(part) for part in label]
    if label is None or type(label) in (str, int, float, bool):
        return label
    raise ValueError(
        f"A saved file holds no pickle, so it cannot hold the label {label!r}. Train with text, "
        "numbers or tuples of them as labels, or pickle the model."
    )


def _from_json(label: object) -> object:
    return tuple(map(_from_json, label)) if isinstance(label, list) else label


# ---- LIBSVM's model files ----


def _export(path: str | os.PathLike[str], machine: Machine) -> None:
    name, gamma, coef0, degree, own_kernel = machine.kernel
    if own_kernel:
        raise ValueError(
            f"LIBSVM has no kernel like {own_kernel.name}, so it could not use this model. Use "
            "save, or train with one of the named kernels."
        )
    header = {
        "svm_type": ["c_svc"],
        "kernel_type": ["rbf" if name == "gaussian" else name],
        "degree": [degree] * (name == "polynomial"),
        "gamma": [gamma] * (name != "linear"),
        "coef0": [coef0] * (name in ("polynomial", "sigmoid")),
        "nr_class": [len(machine.classes)],
        "total_sv": [len(machine.vectors)],
        "rho": (-machine.biases).tolist(),
        "label": _whole_numbers(machine.classes.tolist()),
        "probA": [] if machine.sigmoids is None else (-machine.sigmoids[:, 0]).tolist(),
        "probB": [] if machine.sigmoids is None else (-machine.sigmoids[:, 1]).tolist(),
        "nr_sv": machine.counts.tolist(),
    }
    libsvm.write_model(path, header, machine.sv_coef().T, *csr_parts(machine.vectors.x))


def _whole_numbers(classes: list[Any]) -> list[int]:
    if all(isinstance(c, int | float) and abs(c) < 2**31 and c == int(c) for c in classes):
        return [int(label) for label in classes]
    return list(range(len(classes)))
