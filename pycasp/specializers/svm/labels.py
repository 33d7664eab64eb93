"""Class labels of any type, and what each row costs to get wrong."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp.composition.arrays import is_on_device
from pycasp.specializers.arguments import (
    Doubles,
    Indices,
    finite_number,
    greatest_weight,
    one_weight_each,
    real_array,
)

MAX_CLASSES = 1024  # Half a million pairs.

ClassWeight = Mapping[Any, float] | str | None


def as_labels(y: Any, n_rows: int) -> NDArray[Any]:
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


def encode(labels: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    """The classes in order, and the class of each row."""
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


def row_costs(
    classes: NDArray[Any],
    codes: Indices,
    cost: float,
    class_weight: ClassWeight,
    sample_weight: ArrayLike | None,
) -> tuple[Doubles, Doubles]:
    """Each row's own weight, and that times its class's and the cost."""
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


def accuracy(found: NDArray[Any], truth: NDArray[Any], classes: NDArray[Any]) -> float:
    if not len(truth):
        raise ValueError("There are no rows to measure an accuracy on. Pass at least one.")
    if isinstance(truth[0], str) != isinstance(classes[0], str) and not set(truth) & set(classes):
        raise ValueError(
            f"y has labels such as {truth[:1].tolist()[0]!r}, but the model's are like "
            f"{classes[:1].tolist()[0]!r}. Convert y to the type that it was trained with."
        )
    return float(np.mean(found == truth))


def _as_array(items: list[Any]) -> NDArray[Any]:
    """In one of NumPy's own types, unless that would change a label."""
    kinds = set(map(type, items))
    if len(kinds) == 1 and isinstance(items[0], np.generic):
        return np.array(items)
    if kinds <= {int, float} or kinds in ({str}, {bytes}, {bool}, {list}):
        labels = np.array(items)
        if labels.tolist() == items:
            return labels
    return np.fromiter(items, object, len(items))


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


def _unique_objects(labels: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    try:
        ordered = sorted(set(labels))
    except TypeError:  # Any order will do, so long as the order of the rows plays no part in it.
        ordered = sorted(set(labels), key=lambda label: (type(label).__name__, repr(label)))
    places = {label: place for place, label in enumerate(ordered)}
    codes = np.fromiter(map(places.__getitem__, labels), np.int64, len(labels))
    return np.fromiter(ordered, object, len(ordered)), codes
