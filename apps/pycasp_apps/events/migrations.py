"""All that reads or upgrades earlier formats of the event index and the event model."""

import sqlite3
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pycasp import SVM, single_threaded_blas
from pycasp_apps.common.database import COLUMNS, SCHEMA, Arrays, column, version_of
from pycasp_apps.events.augmentation import Negatives, negatives_for
from pycasp_apps.events.classifier import Calibration, Classifier, train_perceptron
from pycasp_apps.events.features import FOREGROUND, MIXTURE, SHARES, Rows
from pycasp_apps.events.novelty import Exemplars
from pycasp_apps.speech.frames import Intervals

# Format 1 named neither its extractor nor its arrays, which it stored in these orders.
INDEX_EXTRACTOR_IN_1, MODEL_EXTRACTOR_IN_1 = "lfcc-supervectors-1, textures-1", "textures-1"
SOUNDTRACK_ARRAYS_IN_1 = "supervectors", "turns", "owners", "spans", "textures"
MODEL_ARRAYS_IN_1 = "labels", "confusion", "n_folds", "centre", "unit", "support_codes"

# The releases that wrote SVMs refused only 2% of the clips of known kinds, and so does this.
_LENIENT_SIGMOID = np.array([1.0, -0.75])

INDEX_STEPS = {
    # Format 1 had absolute paths, and stamps such as "12 bytes, changed at 34 ns".
    1: (
        "ALTER TABLE videos RENAME TO videos_1",
        f"CREATE TABLE videos ({COLUMNS}, soundtrack BLOB NOT NULL)",
        "INSERT INTO videos SELECT path, CAST(stamp AS INTEGER),"
        " CAST(substr(stamp, instr(stamp, ' at ') + 4) AS INTEGER), soundtrack FROM videos_1",
        "DROP TABLE videos_1",
        *SCHEMA,
    ),
    2: (
        "ALTER TABLE videos ADD description BLOB",
        "CREATE TABLE features (network BLOB)",
        "INSERT INTO features VALUES (NULL)",
        "UPDATE extractor SET name = 'lfcc-supervectors-1, textures-1, foreground-1'",
    ),
}
OUTDATED_VIDEOS = "description IS NULL"
"""The condition for videos that an upgraded index must decode once more."""


def is_old(database: sqlite3.Connection) -> bool:
    """An old file has no network, and an old index has no descriptions."""
    return version_of(database) < 3


def exemplars_of(database: sqlite3.Connection, arrays: Arrays) -> Exemplars:
    """A model of format 3 kept none."""
    return arrays.record(Exemplars, "exemplars_") if version_of(database) > 3 else Exemplars.empty()


class Passages(NamedTuple):
    """What an old index kept of a video in place of its description."""

    spans: Intervals
    textures: Rows

    def rows(self, negatives: Negatives) -> Rows:
        """Rows of today's layout. The sound is taken to be all foreground."""
        rows = np.tile(negatives.centre.astype(np.float16), (len(self.textures), 1))
        rows[:, MIXTURE], rows[:, FOREGROUND], rows[:, SHARES] = self.textures, self.textures, 0
        return rows


def classifier_from_svm(
    database: sqlite3.Connection, arrays: Arrays
) -> tuple[Classifier, Calibration]:
    """An old model is an SVM. Its support vectors are labelled textures, so a perceptron is trained
    on them and on the negatives. It cannot use the foreground, which they do not describe."""
    with tempfile.TemporaryDirectory(prefix="pycasp-") as folder:
        (file := Path(folder, "svm")).write_bytes(column(database, "SELECT svm FROM model")[0])
        try:
            rows = SVM.load(file).get_support_vectors() * arrays["unit"] + arrays["centre"]
        except ValueError as error:
            raise sqlite3.DatabaseError("its SVM cannot be read") from error
    is_own = arrays["support_codes"][:, None] == np.arange(len(arrays["labels"]))
    negatives = negatives_for(None)
    emphasis = np.zeros_like(negatives.centre)
    emphasis[MIXTURE] = 1
    mixtures = negatives._replace(pieces=negatives.pieces[..., MIXTURE])
    of_kind = mixtures.labels_of_kind([[rows[own]] for own in is_own.T])
    others, targets = negatives.rows_and_targets(of_kind)
    rows = np.pad(rows, [(0, 0), (0, len(emphasis) - rows.shape[1])]).astype(np.float16)
    with single_threaded_blas():
        one = train_perceptron(np.vstack([rows, others]), np.vstack([is_own, targets]), emphasis)
    evidences = np.sort(one.logits(rows)[is_own]).astype(float)
    calibration = Calibration(_LENIENT_SIGMOID, np.zeros(1), evidences)
    return Classifier(one, one, Exemplars.empty()), calibration
