"""The public class, with its checks of labels and weights, its saved files and its pickles."""

import os
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp import backends, config
from pycasp.backends.device import DeviceArray
from pycasp.composition.memory import adopt, cached, is_on_device
from pycasp.composition.pipeline import consumer, trainer
from pycasp.deferral import Model
from pycasp.io import libsvm, saved
from pycasp.specializers.arguments import (
    Doubles,
    Indices,
    finite_doubles,
    finite_number,
    greatest_weight,
    one_of,
    one_weight_each,
    read_only,
    real_array,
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
from pycasp.specializers.svm.table import MAX_CLASSES, TableReader, csr_parts
from pycasp.specializers.svm.training import MAX_STEPS, Options, Training

if TYPE_CHECKING:
    from pycasp.specializers.custom.functions import Elementwise

ClassWeight = Mapping[Any, float] | str | None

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
        classes, codes = _encode_labels(_as_labels(y, reader.n_rows))
        own, costs = _row_costs(classes, codes, cost, class_weight, sample_weight)
        backend = backends.select_near(reader.device, "SVM", self._backend)
        table = reader.whole(backend)
        if not callable(kernel):
            gamma = 1 / table.n_features if gamma is None else gamma
            function = Kernel.check(kernel, gamma, coef0, degree)
        elif (gamma, coef0, degree) == (None, 0, 3):
            function = Kernel("custom", custom=CustomKernel.of(kernel, table))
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
        truth = None if y is None else _as_labels(y, reader.n_rows)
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
        facts, arrays = _to_arrays(machine := self._trained())
        if arrays["classes"].dtype.hasobject:
            facts["classes"] = [_to_json(label) for label in arrays.pop("classes")]
        if kernel := machine.kernel.custom:
            del facts["kernel"]["steps"]  # A file holds no code.
            arrays["fingerprint"] = kernel.fingerprint(machine.vectors)
        saved.write(path, "SVM", _VERSION, facts, arrays)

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
        machine = self._trained()
        name, gamma, coef0, degree, own_kernel = machine.kernel
        if own_kernel:
            raise ValueError(
                f"LIBSVM has no kernel like {own_kernel.name}, so it could not use this model. Use "
                "save, or train with one of the named kernels."
            )
        labels = machine.classes.tolist()
        if not all(isinstance(c, int | float) and abs(c) < 2**31 and c == int(c) for c in labels):
            labels = range(len(labels))
        header = {
            "svm_type": ["c_svc"],
            "kernel_type": ["rbf" if name == "gaussian" else name],
            "degree": [degree] * (name == "polynomial"),
            "gamma": [gamma] * (name != "linear"),
            "coef0": [coef0] * (name in ("polynomial", "sigmoid")),
            "nr_class": [len(machine.classes)],
            "total_sv": [len(machine.vectors)],
            "rho": (-machine.biases).tolist(),
            "label": list(map(int, labels)),
            "probA": [] if machine.sigmoids is None else (-machine.sigmoids[:, 0]).tolist(),
            "probB": [] if machine.sigmoids is None else (-machine.sigmoids[:, 1]).tolist(),
            "nr_sv": machine.counts.tolist(),
        }
        libsvm.write_model(path, header, machine.sv_coef().T, *csr_parts(machine.vectors.x))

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


# ---- Labels and costs ----


def _as_labels(y: Any, n_rows: int) -> NDArray[Any]:
    """One label for each row. Labels of mixed types keep their types."""
    if is_on_device(y):
        labels = real_array("y", y)
    elif hasattr(y, "__array__"):
        if isinstance(y, np.ma.MaskedArray) and np.any(y.mask):
            raise ValueError("y has masked labels. Remove those rows first.")
        labels = np.asarray(y)
    elif isinstance(y, Iterable) and not isinstance(y, str | bytes | Mapping | Set):
        labels = _as_array(list(y))
    else:
        raise ValueError(f"y must be a sequence of labels, not a {type(y).__name__}.")
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        advice = " For one-hot rows, pass y.argmax(axis=1)." * (labels.ndim == 2)
        raise ValueError(
            f"y must have one label for each of the {n_rows} rows of X, not the shape "
            f"{labels.shape}.{advice}"
        )
    return labels.ravel()


def _encode_labels(labels: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    """The distinct labels in order, and for each row the index of its label."""
    try:
        if labels.dtype == object:
            classes, codes = _unique_objects(labels)
        else:
            classes, codes = np.unique(labels, return_inverse=True)
        missing = np.flatnonzero(classes != classes)
    except TypeError as error:
        raise ValueError(f"y has a label that cannot be compared with others: {error}.") from None
    if len(missing):
        row = np.flatnonzero(np.isin(codes, missing))[0]
        raise ValueError(f"y has NaN in row {row}. Remove the rows that have no label.")
    if len(classes) < 2:
        found = f"only the class {classes.tolist()[0]!r}" if len(classes) else "no rows"
        raise ValueError(f"Training needs at least two classes, but y has {found}.")
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes)} different labels, and the limit is {MAX_CLASSES}. If they are "
            "measurements, put them in bins. Otherwise train one model for each against the rest."
        )
    return classes, codes


def _row_costs(
    classes: NDArray[Any],
    codes: Indices,
    cost: float,
    class_weight: ClassWeight,
    sample_weight: ArrayLike | None,
) -> tuple[Doubles, Doubles]:
    """Each row's sample weight, and its C: the product of that, its class's weight and `cost`."""
    own = np.ones(len(codes))
    if sample_weight is not None:
        greatest_weight(own := one_weight_each(sample_weight, len(codes)).astype(np.float64))
    totals = np.bincount(codes, own)
    if isinstance(class_weight, str) and class_weight == "balanced":
        factors = totals.mean() / np.where(totals > 0, totals, np.inf)
    elif class_weight is None or isinstance(class_weight, Mapping):
        factors = _class_factors(classes, class_weight or {})
    else:
        raise ValueError(
            f'class_weight must map labels to weights, or be "balanced", not {class_weight!r}.'
        )
    with np.errstate(over="ignore"):
        costs = own * factors[codes] * cost
    for label in classes[np.bincount(codes, costs) == 0].tolist():
        raise ValueError(
            f"Every row of the class {label!r} has a weight of 0. Give it some weight, or leave "
            "its rows out."
        )
    return own, costs


def _as_array(items: list[Any]) -> NDArray[Any]:
    """An array of one of NumPy's own types, or of objects if that would change a label."""
    kinds = set(map(type, items))
    if len(kinds) == 1 and isinstance(items[0], np.generic):
        return np.array(items)
    if kinds <= {int, float} or kinds in ({str}, {bytes}, {bool}, {list}):
        labels = np.array(items)
        if labels.tolist() == items:
            return labels
    return np.fromiter(items, object, len(items))


def _unique_objects(labels: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    try:
        ordered = sorted(set(labels))
    except TypeError:  # Any order will do, so long as the order of the rows plays no part in it.
        ordered = sorted(set(labels), key=lambda label: (type(label).__name__, repr(label)))
    places = {label: place for place, label in enumerate(ordered)}
    codes = np.fromiter(map(places.__getitem__, labels), np.int64, len(labels))
    return np.fromiter(ordered, object, len(ordered)), codes


def _class_factors(classes: NDArray[Any], class_weight: Mapping[Any, float]) -> Doubles:
    factors = np.ones(len(classes))
    places = {label: place for place, label in enumerate(classes)} if class_weight else {}
    for label, weight in class_weight.items():
        if label not in places:
            raise ValueError(
                f"class_weight has the label {label!r}, which is not in y. Its classes include "
                f"{', '.join(map(repr, classes[:5].tolist()))}."
            )
        factors[places[label]] = finite_number(f"class_weight[{label!r}]", weight, minimum=0)
    return factors


# ---- Saved files and pickles ----


def _read(path: str | os.PathLike[str], function: object) -> Machine:
    """`function` is the kernel, if that was the user's own."""
    facts, arrays = saved.read(path, "SVM", _VERSION)
    try:
        if "classes" in facts:
            arrays["classes"] = np.fromiter(map(_from_json, facts["classes"]), object)
        if isinstance(facts["kernel"], dict):
            facts["kernel"].pop("steps", None)  # Code is never taken from a file.
        machine = _from_arrays(facts, arrays)
        if kernel := machine.kernel.custom:
            fingerprint = finite_doubles("fingerprint", arrays["fingerprint"])
    except (KeyError, TypeError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise saved.damaged(path, "SVM", error) from error
    name = os.fspath(path)
    if kernel is None:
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
    return replace(machine, kernel=Kernel("custom", custom=restored))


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
    return Kernel(name, custom=CustomKernel(str(facts["function"]), program, bound))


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
