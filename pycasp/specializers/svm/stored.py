"""A machine as a saved file, and as a model file for LIBSVM."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.io import libsvm, saved
from pycasp.specializers.arguments import Indices, finite_doubles, finite_number
from pycasp.specializers.custom.program import Program, Step
from pycasp.specializers.svm import custom
from pycasp.specializers.svm.kernel import NAMES, Kernel
from pycasp.specializers.svm.layout import compress
from pycasp.specializers.svm.machine import Machine
from pycasp.specializers.svm.pairs import all_pairs
from pycasp.specializers.svm.sums import Weights
from pycasp.specializers.svm.table import Tables

_VERSION = 1

Parts = tuple[dict[str, Any], dict[str, NDArray[Any]]]


def write(path: str | os.PathLike[str], machine: Machine) -> None:
    facts, arrays = take_apart(machine)
    if arrays["classes"].dtype.hasobject:
        facts["classes"] = [_to_json(label) for label in arrays.pop("classes")]
    if kernel := machine.kernel.custom:
        del facts["kernel"]["steps"]  # A file holds no code.
        arrays["fingerprint"] = kernel.fingerprint(machine.vectors)
    saved.write(path, "SVM", _VERSION, facts, arrays)


def read(path: str | os.PathLike[str], function: object = None) -> Machine:
    """`function` is the kernel, if that was the user's own."""
    facts, arrays = saved.read(path, "SVM", _VERSION)
    try:
        if "classes" in facts:
            arrays["classes"] = np.fromiter(map(_from_json, facts["classes"]), object)
        if isinstance(facts["kernel"], dict):
            facts["kernel"].pop("steps", None)  # None are ever taken from a file.
        machine = put_together(facts, arrays)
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
    if (program := custom.matches(function, machine.vectors, fingerprint)) is None:
        raise ValueError(
            f"{name} was trained with a function {kernel.name} that gave other values than this "
            "kernel does. Give the same function, with the same constants."
        )
    return replace(machine, kernel=Kernel.of_custom(kernel._replace(program=program)))


def take_apart(machine: Machine) -> Parts:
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


def put_together(facts: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> Machine:
    """Checks everything that a kernel will trust."""
    counts, support = _indices(arrays, "counts"), _indices(arrays, "support")
    if (x := arrays.get("vectors")) is None:
        from scipy.sparse import csr_array

        places = _indices(arrays, "vector_columns"), _indices(arrays, "vector_starts")
        x = csr_array((arrays["vector_values"], *places), (len(support), facts["n_features"]))
    vectors = Tables(x, facts["n_features"]).whole()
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


def export(path: str | os.PathLike[str], machine: Machine) -> None:
    (name, gamma, coef0, degree, own_kernel), weights = machine.kernel, machine.weights
    if own_kernel:
        raise ValueError(
            f"LIBSVM has no kernel like {own_kernel.name}, so it could not use this model. Use "
            "save, or train with one of the named kernels."
        )
    k, n_vectors = len(machine.classes), len(machine.vectors)
    header = {
        "svm_type": ["c_svc"],
        "kernel_type": [("linear", "polynomial", "rbf", "sigmoid")[NAMES.index(name)]],
        "degree": [degree] * (name == "polynomial"),
        "gamma": [gamma] * (name != "linear"),
        "coef0": [coef0] * (name in ("polynomial", "sigmoid")),
        "nr_class": [k],
        "total_sv": [n_vectors],
        "rho": (-machine.biases).tolist(),
        "label": _whole_numbers(machine.classes.tolist()),
        "probA": [] if machine.sigmoids is None else (-machine.sigmoids[:, 0]).tolist(),
        "probB": [] if machine.sigmoids is None else (-machine.sigmoids[:, 1]).tolist(),
        "nr_sv": machine.counts.tolist(),
    }
    # A support vector has a coefficient against each class but its own.
    first, second = all_pairs(k)[weights.row_numbers()].T
    own = np.repeat(np.arange(k), machine.counts)[weights.columns]
    coefficients = np.zeros((n_vectors, k - 1))
    coefficients[weights.columns, np.where(own == first, second - 1, first)] = weights.values
    libsvm.write_model(path, header, coefficients, *compress(machine.vectors.x))


def _kernel(name: str, **facts: Any) -> Kernel:
    if name != "custom":
        return Kernel.check(name, **facts)
    program = Program(tuple(Step(*step) for step in facts.get("steps", ())), 2)
    bound = finite_number("bound", facts["bound"], minimum=0)
    return Kernel.of_custom(custom.CustomKernel(str(facts["function"]), program, bound))


def _whole_numbers(classes: list[Any]) -> list[int]:
    if all(isinstance(c, int | float) and abs(c) < 2**31 and c == int(c) for c in classes):
        return [int(label) for label in classes]
    return list(range(len(classes)))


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
