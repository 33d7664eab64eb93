"""A trained event model: its labels, its classifier, what its margins mean, and its file."""

import contextlib
import sqlite3
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from pycasp import SVM
from pycasp_apps.common.database import Format, column, pack, unpack
from pycasp_apps.common.files import replacing
from pycasp_apps.events.classifier import Classifier, Doubles, Verdict, WindowScores
from pycasp_apps.speech.masks import Mask

NONE = "none"
MISS_RATE = 0.02
TIMELINE_MISS_RATE = 0.05  # A long recording gives many more chances of a false event.

# Far from every example, an SVM's margin is only its bias. So a sound is none at this many times
# the distance of the farthest clip that was held out.
TOO_FAR = 3.0

_SCHEMA = "CREATE TABLE model (svm BLOB NOT NULL, arrays BLOB NOT NULL);"
FORMAT = Format(
    "event model",
    "pycasp events train",
    b"PCem",
    version=2,
    schema=_SCHEMA,
    extractor="textures-1",
    extractor_in_1="textures-1",
    migrations={},
)
_ARRAYS_IN_1 = (
    *("labels", "confusion", "n_folds", "centre", "unit", "support_codes"),
    *("sigmoid", "typicalities", "farthest"),
)


class Calibration(NamedTuple):
    """Learned from the verdicts on clips that were held out."""

    sigmoid: Doubles
    """(slope, offset), from a margin to the probability that the label is right."""
    typicalities: Doubles
    """Of the right verdicts, in order."""
    farthest: Doubles
    """The greatest distance, or 1, which is that of an average row from the mean."""

    @classmethod
    def fit(cls, verdicts: Sequence[Verdict], is_right: Mask) -> "Calibration":
        """Platt's (1999) method, whose smoothed targets keep a few clips from giving certainty."""
        from scipy.optimize import minimize  # Slow to import, and needed only here.

        _, margins, distances = np.array(verdicts).reshape(-1, 3).T
        typicalities = np.array([verdict.typicality for verdict in verdicts])
        n_right, n_wrong = is_right.sum(), (~is_right).sum()
        targets = np.where(is_right, (n_right + 1) / (n_right + 2), 1 / (n_wrong + 2))
        # One more case, a tie that is right half of the time, gives a slope even with no errors.
        x = np.column_stack([np.append(margins, [0]), np.ones(len(margins) + 1)])
        targets = np.append(targets, [0.5])

        def loss(theta: Doubles) -> tuple[float, Doubles]:
            z = x @ theta
            return (np.logaddexp(0, z) - targets * z).sum(), (expit(z) - targets) @ x

        best = minimize(loss, np.zeros(2), jac=True, bounds=[(0, None), (None, None)])
        return cls(best.x, np.sort(typicalities[is_right]), distances.max(initial=1))

    def score(self, margin: float) -> float:
        return float(expit(self.sigmoid @ [margin, 1]))

    def least_typicality(self, miss_rate: float) -> float:
        """A new clip falls below the k-th of n with probability k / (n + 1)."""
        if not (isinstance(miss_rate, int | float | np.floating) and 0 <= miss_rate < 1):
            raise ValueError(f"miss_rate must be from 0 to under 1, as in 0.05, not {miss_rate!r}.")
        known = np.append([0], self.typicalities)
        return float(np.interp(miss_rate * len(known), np.arange(len(known)), known))


class Model(NamedTuple):
    labels: tuple[str, ...]
    classifier: Classifier
    calibration: Calibration
    confusion: NDArray[np.int64]
    """Of the cross-validation: a row for each true label."""
    n_folds: int

    @property
    def accuracy(self) -> float:
        return float(self.confusion.trace() / self.confusion.sum())

    def judge(self, window_scores: WindowScores, least_typicality: float) -> tuple[str, float]:
        """A label or `NONE`, and the score of the likeliest label."""
        verdict = self.classifier.verdict(window_scores)
        is_too_far = verdict.distance > TOO_FAR * self.calibration.farthest
        is_known = (0 if is_too_far else verdict.typicality) >= least_typicality
        score = round(self.calibration.score(verdict.margin), 4)
        return self.labels[verdict.code] if is_known else NONE, score


def check_destination(path: Path) -> None:
    """A model may replace an earlier one, and nothing else."""
    if path.is_file():
        with contextlib.suppress(ValueError), FORMAT.transaction(path):
            return
    if path.exists():
        raise FileExistsError(
            f"{path} already exists, and is not an event model that can be replaced. Choose "
            "another name, or delete it yourself."
        )
    FORMAT.check_vacant(path)


def save(model: Model, path: Path) -> None:
    check_destination(path)
    centre, unit, svm, support_codes = model.classifier
    arrays = {"labels": model.labels, "confusion": model.confusion, "n_folds": model.n_folds}
    arrays |= {"centre": centre, "unit": unit, "support_codes": support_codes}
    with tempfile.TemporaryDirectory(prefix="pycasp-") as folder:
        svm.save(machine := Path(folder, "svm"))
        with FORMAT.creation(draft := Path(folder, "model")) as database:
            row = machine.read_bytes(), pack(arrays | model.calibration._asdict())
            database.execute("INSERT INTO model VALUES (?, ?)", row)
        with replacing(path) as file:
            file.write(draft.read_bytes())


def load(path: Path) -> Model:
    with FORMAT.transaction(path) as database:
        arrays = unpack(column(database, "SELECT arrays FROM model")[0], _ARRAYS_IN_1)
        svm = _svm(column(database, "SELECT svm FROM model")[0])
        return Model(
            tuple(arrays["labels"].tolist()),
            Classifier(arrays["centre"], arrays["unit"], svm, arrays["support_codes"]),
            arrays.record(Calibration),
            arrays["confusion"],
            int(arrays["n_folds"]),
        )


def _svm(saved: bytes) -> SVM:
    with tempfile.TemporaryDirectory(prefix="pycasp-") as folder:
        (machine := Path(folder, "svm")).write_bytes(saved)
        try:
            return SVM.load(machine)
        except ValueError as error:
            raise sqlite3.DatabaseError("its SVM cannot be read") from error
