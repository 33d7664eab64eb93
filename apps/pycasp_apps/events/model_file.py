"""A trained model's SQLite file."""

import contextlib
import sqlite3
import tempfile
from pathlib import Path

import numpy as np

from pycasp import SVM, single_threaded_blas
from pycasp.io import replacing
from pycasp_apps.common.database import Arrays, Format, column, pack, unpack, version_of
from pycasp_apps.events import training
from pycasp_apps.events.classifier import USUAL_SIGMOID, Calibration, Classifier, Model
from pycasp_apps.events.description import WHOLE, Features
from pycasp_apps.events.negatives import negatives
from pycasp_apps.events.perceptron import Perceptron

FORMAT = Format(
    "event model",
    "pycasp events train",
    b"PCem",
    version=3,
    schema="CREATE TABLE model (arrays BLOB NOT NULL, network BLOB);",
    extractor="textures-1, foreground-1",
    extractor_in_1="textures-1",
    migrations={},  # A model is never changed, only replaced.
)
_ARRAYS_IN_1 = "labels", "confusion", "n_folds", "centre", "unit", "support_codes"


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
    arrays = {"labels": model.labels, "confusion": model.confusion, "n_folds": model.n_folds}
    arrays |= model.calibration._asdict()
    for name, perceptron in model.classifier._asdict().items():
        arrays |= {f"{name}_{field}": array for field, array in perceptron._asdict().items()}
    with tempfile.TemporaryDirectory(prefix="pycasp-") as folder:
        with FORMAT.creation(draft := Path(folder, "model")) as database:
            database.execute(
                "INSERT INTO model VALUES (?, ?)", [pack(arrays), model.features.network]
            )
        with replacing(path) as file:
            file.write(draft.read_bytes())


def load(path: Path) -> Model:
    with FORMAT.transaction(path) as database:
        arrays = unpack(column(database, "SELECT arrays FROM model")[0], _ARRAYS_IN_1)
        if version_of(database) < 3:
            features, parts = (
                Features(),
                _from_svm(column(database, "SELECT svm FROM model")[0], arrays),
            )
        else:
            features = Features(column(database, "SELECT network FROM model")[0])
            each = (arrays.record(Perceptron, f"{name}_") for name in Classifier._fields)
            parts = Classifier._make(each), arrays.record(Calibration)
        labels = tuple(arrays["labels"].tolist())
        return Model(labels, features, *parts, arrays["confusion"], int(arrays["n_folds"]))


def _from_svm(saved: bytes, arrays: Arrays) -> tuple[Classifier, Calibration]:
    """Formats 1 and 2 held an SVM. Its support vectors are labelled textures, so they can be
    learned again beside sound that is no event. They say nothing of a foreground."""
    with tempfile.TemporaryDirectory(prefix="pycasp-") as folder:
        (machine := Path(folder, "svm")).write_bytes(saved)
        try:
            rows = SVM.load(machine).get_support_vectors() * arrays["unit"] + arrays["centre"]
        except ValueError as error:
            raise sqlite3.DatabaseError("its SVM cannot be read") from error
    is_own = arrays["support_codes"][:, None] == np.arange(len(arrays["labels"]))
    against = negatives(None)
    emphasis = np.zeros_like(against.centre)
    emphasis[WHOLE] = 1
    whole = against._replace(pieces=against.pieces[..., WHOLE])
    is_like = training.likeness([[rows[own]] for own in is_own.T], whole)
    others, targets = training.as_rows(against, is_like)
    rows = np.pad(rows, [(0, 0), (0, len(emphasis) - rows.shape[1])]).astype(np.float16)
    with single_threaded_blas():
        one = Perceptron.train(np.vstack([rows, others]), np.vstack([is_own, targets]), emphasis)
    return Classifier(one, one), Calibration(
        USUAL_SIGMOID, np.zeros(1), np.sort(one.odds(rows)[is_own]).astype(float)
    )
