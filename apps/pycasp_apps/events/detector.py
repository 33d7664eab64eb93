"""The public class for trained events."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp import PyCASPWarning
from pycasp_apps.common.batch import Batch
from pycasp_apps.events import model_file, timeline, training
from pycasp_apps.events.classifier import Model
from pycasp_apps.events.description import SILENCE, Description, Features, samples_of
from pycasp_apps.events.index import Index
from pycasp_apps.events.labels import read_labels
from pycasp_apps.events.timeline import Event
from pycasp_apps.speech.frames import Source

PathLike = str | os.PathLike[str]
Judge = Callable[[Model, Description, float], list[Event]]


class Detector:
    """Names the events in recordings. Get one from `train` or `load`.

    A source is a path, or mono samples with their `rate`. An event is reported if it scores 0.35.
    With `miss_rate`, the line is drawn instead where that share of the clips that were named
    rightly in cross-validation would be given up.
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
        return cls(model_file.load(Path(path)))

    def save(self, path: PathLike) -> None:
        """It replaces an earlier model, and no other file."""
        model_file.save(self._model, Path(path))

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
        self, source: Source, *, rate: int | None = None, miss_rate: float | None = None
    ) -> Event:
        """The likeliest label that occurs anywhere in the recording, or "none"."""
        return self.detect_all(source, rate=rate, miss_rate=miss_rate)[0]

    def detect_all(
        self, source: Source, *, rate: int | None = None, miss_rate: float | None = None
    ) -> list[Event]:
        """Each label that occurs anywhere, the likeliest first, or else just "none"."""
        threshold = self._model.calibration.threshold(miss_rate)
        return timeline.whole(self._model, hear(source, rate, self._model.features), threshold)

    def timeline(
        self, source: Source, *, rate: int | None = None, miss_rate: float | None = None
    ) -> list[Event]:
        """The events, in order of time. They may overlap."""
        threshold = self._model.calibration.threshold(miss_rate)
        return timeline.timeline(self._model, hear(source, rate, self._model.features), threshold)

    def timelines(self, index: Index, *, miss_rate: float | None = None) -> dict[str, list[Event]]:
        """That of each video in an index, by its path. Nothing is decoded."""
        if not isinstance(index, Index):
            raise TypeError("index must be an Index, as in Index('videos.db').")
        model, threshold = self._model, self._model.calibration.threshold(miss_rate)
        videos = index._store.descriptions(model.features, Batch().fail)
        return {path: timeline.timeline(model, heard, threshold) for path, heard in videos}


def hear(source: Source, rate: int | None, features: Features) -> Description:
    heard = features.describe(samples_of(source, rate))
    if heard.levels.max() < SILENCE:
        warnings.warn("It is silent.", PyCASPWarning, stacklevel=3)
    return heard
