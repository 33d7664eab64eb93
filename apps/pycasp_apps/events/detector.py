"""`Detector`, the public class for a trained event model, and the model's SQLite file."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp import PyCASPWarning
from pycasp.io import atomic_write
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.database import Format, column, pack, unpack
from pycasp_apps.common.numerics import Perceptron
from pycasp_apps.events import classifier, migrations, training
from pycasp_apps.events.classifier import Calibration, Classifier, Event, Model
from pycasp_apps.events.features import SILENCE, Description, Features, samples_of
from pycasp_apps.events.index import Index
from pycasp_apps.events.labels import read_labels
from pycasp_apps.speech.frames import Source

PathLike = str | os.PathLike[str]

FORMAT = Format(
    "event model",
    "pycasp events train",
    b"PCem",
    version=4,
    schema="CREATE TABLE model (arrays BLOB NOT NULL, network BLOB);",
    extractor="textures-1, foreground-1",
    extractor_in_1=migrations.MODEL_EXTRACTOR_IN_1,
    migrations={},  # A model is never changed, only replaced.
)


class Detector:
    """Names the events in recordings. Get one from `train` or `load`.

    A source is a path, or mono samples with their `rate`. An event is reported if it scores 0.35
    or more. With `miss_rate`, the threshold is set instead so that this fraction of true events is
    missed, as measured on the clips that cross-validation labelled correctly.
    """

    def __init__(self, trained: Model) -> None:
        if not isinstance(trained, Model):
            raise TypeError("Get a Detector from Detector.train(labels) or Detector.load(path).")
        self._model = trained

    @classmethod
    def train(
        cls,
        labels: PathLike | Iterable[PathLike],
        *,
        features: PathLike | None = None,
        runner: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> "Detector":
        """Learn from tables of clips, files of turns, or folders with a subfolder for each label.

        A clip that cannot be used is named in a warning. `features` is an ONNX network to use in
        place of textures. `runner` and `options` are `pycasp.map`'s.
        """
        sources = list(map(Path, [labels] if isinstance(labels, str | os.PathLike) else labels))
        if not sources:
            raise ValueError("labels is empty. Give a table, a file of turns or a folder.")
        batch = Batch(runner, options)
        return cls(training.train(read_labels(sources, batch.fail), Features.of(features), batch))

    @classmethod
    def load(cls, path: PathLike) -> "Detector":
        return cls(load(Path(path)))

    def save(self, path: PathLike) -> None:
        """Write the model. It may replace an earlier model, but no other kind of file."""
        save(self._model, Path(path))

    @property
    def labels(self) -> tuple[str, ...]:
        return self._model.labels

    @property
    def accuracy(self) -> float:
        """The cross-validated accuracy, from 0 to 1."""
        return self._model.accuracy

    @property
    def confusion(self) -> NDArray[np.int64]:
        """Cross-validated counts: a row for each true label, and a column for each one found."""
        return self._model.confusion.copy()

    def detect(
        self, source: Source, *, rate: int | None = None, miss_rate: float | None = None
    ) -> Event:
        """The likeliest label that occurs anywhere in the recording, or "none"."""
        return self.detect_all(source, rate=rate, miss_rate=miss_rate)[0]

    def detect_all(
        self, source: Source, *, rate: int | None = None, miss_rate: float | None = None
    ) -> list[Event]:
        """Each label that occurs anywhere, the likeliest first, or else just "none"."""
        threshold = self._model.calibration.threshold(miss_rate)
        description = describe(source, rate, self._model.features)
        return classifier.clip_events(self._model, description, threshold)

    def timeline(
        self, source: Source, *, rate: int | None = None, miss_rate: float | None = None
    ) -> list[Event]:
        """The events, in order of time. They may overlap."""
        threshold = self._model.calibration.threshold(miss_rate)
        description = describe(source, rate, self._model.features)
        return classifier.timeline(self._model, description, threshold)

    def timelines(self, index: Index, *, miss_rate: float | None = None) -> dict[str, list[Event]]:
        """The timeline of each video in an index, by its path. Nothing is decoded."""
        if not isinstance(index, Index):
            raise TypeError("index must be an Index, as in Index('videos.db').")
        model, threshold = self._model, self._model.calibration.threshold(miss_rate)
        videos = index._store.descriptions(model.features, Batch().fail)
        return {path: classifier.timeline(model, video, threshold) for path, video in videos}


def describe(source: Source, rate: int | None, features: Features) -> Description:
    description = features.describe(samples_of(source, rate))
    if description.levels.max() < SILENCE:
        warnings.warn("It is silent.", PyCASPWarning, stacklevel=3)
    return description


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
    for name, part in model.classifier._asdict().items():
        arrays |= {f"{name}_{field}": array for field, array in part._asdict().items()}
    with tempfile.TemporaryDirectory(prefix="pycasp-") as folder:
        with FORMAT.creation(draft := Path(folder, "model")) as database:
            row = pack(arrays), model.features.network
            database.execute("INSERT INTO model VALUES (?, ?)", row)
        with atomic_write(path) as file:
            file.write(draft.read_bytes())


def load(path: Path) -> Model:
    with FORMAT.transaction(path) as database:
        (blob,) = column(database, "SELECT arrays FROM model")
        arrays = unpack(blob, migrations.MODEL_ARRAYS_IN_1)
        if migrations.is_old(database):
            features, parts = Features(), migrations.classifier_from_svm(database, arrays)
        else:
            features = Features(column(database, "SELECT network FROM model")[0])
            mixed, plain = (arrays.record(Perceptron, name) for name in ("mixed_", "plain_"))
            exemplars = migrations.exemplars_of(database, arrays)
            parts = Classifier(mixed, plain, exemplars), arrays.record(Calibration)
        labels = tuple(arrays["labels"].tolist())
        return Model(labels, features, *parts, arrays["confusion"], int(arrays["n_folds"]))
