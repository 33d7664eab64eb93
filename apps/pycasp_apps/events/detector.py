"""The public class for trained events."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.common.batch import Batch
from pycasp_apps.events import model, timeline, training
from pycasp_apps.events.labels import read_labels
from pycasp_apps.events.model import MISS_RATE, TIMELINE_MISS_RATE, Model
from pycasp_apps.events.spectra import powers
from pycasp_apps.events.timeline import Event
from pycasp_apps.speech.frames import Source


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
        return cls(model.load(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """It replaces an earlier model, and no other file."""
        model.save(self._model, Path(path))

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
        least = self._model.calibration.least_typicality(miss_rate)
        return timeline.whole(self._model, powers(source, rate), least)

    def timeline(
        self, source: Source, *, rate: int | None = None, miss_rate: float = TIMELINE_MISS_RATE
    ) -> list[Event]:
        """The events, in order of time. Silence, background and strange sound give none."""
        least = self._model.calibration.least_typicality(miss_rate)
        return timeline.timeline(self._model, powers(source, rate), least)
