"""The public class for trained events, and its two files: the labels and the model."""

import contextlib
import os
import sqlite3
import tempfile
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp import SVM
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.database import Format, column, pack, unpack
from pycasp_apps.common.files import replacing
from pycasp_apps.common.text import locate, named_columns, read_text
from pycasp_apps.events import timeline, training
from pycasp_apps.events.classifier import (
    NONE,
    Calibration,
    Classifier,
    Model,
)
from pycasp_apps.events.features import powers
from pycasp_apps.events.timeline import Event
from pycasp_apps.events.training import Clip
from pycasp_apps.speech.frames import Source

MISS_RATE = 0.02
TIMELINE_MISS_RATE = 0.05  # A long recording gives many more chances of a false event.


COLUMNS = "path", "label", "fold"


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


class Detector:
    """Names the events in recordings. Get one from `train` or `load`.

    A source is a path, or mono samples with their `rate`. `miss_rate` is the share of right labels
    that may be given up, so that strange sound is called "none".
    """

    def __init__(self, trained: Model) -> None:
        if not isinstance(trained, Model):
            raise TypeError("Get a Detector from Detector.train(labels) or Detector.load(path).")
        self._model = trained

    @classmethod
    def train(
        cls,
        labels: str | os.PathLike[str],
        *,
        runner: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> "Detector":
        """Learn from a CSV file with the columns path, label and perhaps fold.

        A clip that cannot be used is named in a warning. `runner` and `options` are `pycasp.map`'s.
        """
        batch = Batch(runner, options)
        return cls(training.train(read_labels(Path(labels), batch.fail), batch))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Detector":
        return cls(load(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """It replaces an earlier model, and no other file."""
        save(self._model, Path(path))

    @property
    def labels(self) -> tuple[str, ...]:
        return self._model.labels

    @property
    def accuracy(self) -> float:
        """Cross-validated, from 0 to 1."""
        return self._model.accuracy

    @property
    def confusion(self) -> NDArray[np.int64]:
        """Cross-validated counts: a row for each true label, and a column for each one found."""
        return self._model.confusion.copy()

    def detect(
        self, source: Source, *, rate: int | None = None, miss_rate: float = MISS_RATE
    ) -> Event:
        """One label for the whole recording."""
        threshold = self._model.calibration.threshold(miss_rate)
        return timeline.whole(self._model, powers(source, rate), threshold)

    def timeline(
        self, source: Source, *, rate: int | None = None, miss_rate: float = TIMELINE_MISS_RATE
    ) -> list[Event]:
        """The events, in order of time. Silence, background and strange sound give none."""
        threshold = self._model.calibration.threshold(miss_rate)
        return timeline.timeline(self._model, powers(source, rate), threshold)


def read_labels(file: Path, missing: Callable[[Path, Exception], None]) -> list[Clip]:
    """The clips in the order of their paths, each once. `missing` is told of those not there."""
    clips: dict[Path, tuple[int, Clip]] = {}
    spellings = {NONE: NONE}  # Labels that differ only in case are one, as it is first written.
    absent: list[tuple[Path, Exception]] = []
    rows = list(named_columns(read_text(file), str(file), COLUMNS[:2], optional=COLUMNS[2:]))
    has_folds = any(fold for _, (*_, fold) in rows)
    for line, (written, label, fold) in rows:
        where, number = line.where, line.number
        for name, value in zip(COLUMNS, (written, label, fold or not has_folds), strict=True):
            if not value:
                raise ValueError(f"{where}: the {name} is empty. Fill it in, or delete the row.")
        label = " ".join(unicodedata.normalize("NFC", label).split())
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise ValueError(f"{where}: the label {label!r} has a control character. Retype it.")
        label = spellings.setdefault(label.casefold(), label)
        clip = Clip(Path(locate(file, written)), label, _fold(fold))
        first, earlier = clips.setdefault(clip.path, (number, clip))
        if earlier != clip:
            raise ValueError(
                f"{where}: {written} has another label or fold on line {first}. Keep one of them."
            )
        if first == number and not os.path.lexists(clip.path):
            advice = "A path is relative to the list's own folder."
            error = FileNotFoundError(f"{where}: there is no file {clip.path}. {advice}")
            absent.append((clip.path, error))
    if not clips:
        raise ValueError(f"{file} lists no clips. Put one on each row, below the header.")
    if len(absent) == len(clips):
        raise absent[0][1]
    for path, cause in absent:
        missing(path, cause)
        del clips[path]
    return [clips[path][1] for path in sorted(clips)]


def _fold(written: str) -> str:
    """A spreadsheet may write 1 as 1.0 or 1,0."""
    try:
        return repr(float(written.replace(",", "."))).removesuffix(".0")
    except ValueError:
        return written.casefold()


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
