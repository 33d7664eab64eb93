"""Diarizing sound as it arrives."""

import itertools
import os
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from pycasp import Turn, single_threaded_blas
from pycasp.io import is_file
from pycasp_apps.diarization import diarizer
from pycasp_apps.diarization.neural import MAX_PAUSE_IN_TURN, MIN_REPORTED_TURN
from pycasp_apps.diarization.online import (
    RECENT_FRAMES,
    STEP_FRAMES,
    GMMListener,
    Hearing,
    Listener,
    NeuralListener,
)
from pycasp_apps.diarization.options import Models
from pycasp_apps.diarization.turns import NOBODY
from pycasp_apps.speech.frames import HOP, RATE, WINDOW, Samples, checked, seconds
from pycasp_apps.speech.masks import runs

if TYPE_CHECKING:
    from pycasp_apps.verification.naming import LiveNames

# A frame is settled once this much has been heard after it. With a step, and the pause that ends a
# turn, a turn comes at most 4.6 s after its end.
LOOKAHEAD_FRAMES = 200


class Stream:
    """Give `feed` mono samples at `rate` Hz as they come, and call `close` at the end.

    Each returns the turns that have been settled, which are never revised. `method` is "auto",
    "neural" or "hmm". `known` is a store of enrolled speakers, who then get their names.
    """

    def __init__(
        self,
        rate: int = RATE,
        *,
        max_speakers: int | None = None,
        method: str | None = "auto",
        models: Models | None = None,
        known: str | os.PathLike[str] | None = None,
        false_accept: float = 0.01,
    ) -> None:
        checked([0], rate)
        if method == "thesis":
            raise ValueError("The thesis method needs a whole recording. Use neural or hmm.")
        _, self._max_speakers = diarizer.speaker_bounds(None, None, max_speakers, None)
        self._names: LiveNames | None = None
        if known is not None:
            from pycasp_apps.verification import naming

            self._names = naming.LiveNames(known, false_accept)
        segmentation, speaker = diarizer.networks_for(method, models)
        self._listener: Listener = GMMListener(self._max_speakers)
        if segmentation is not None and speaker is not None:
            self._listener = NeuralListener(self._max_speakers, segmentation, speaker)

        self._rate, self._resampler, self._is_closed = rate, _Resampler(rate), False
        self._samples = np.empty(0, np.float32)  # From the frame `_offset` on.
        self._offset = self._heard = self._horizon = 0
        self._settled = np.empty(0, np.int64)  # The first label of each frame, up to the horizon.
        self._open: dict[int, list[int]] = {}  # By label, the start and stop of its latest turn.
        self._numbers: dict[int, int] = {}
        self._n_labels = 0

    def feed(self, samples: ArrayLike) -> list[Turn]:
        """How the samples are divided between calls makes no difference."""
        if self._is_closed:
            raise ValueError("The stream is closed. Make a new Stream for more sound.")
        if is_file(samples):
            raise ValueError("feed takes samples. For a file, use diarize.")
        block = np.asarray(checked(samples, self._rate))
        turns, length = [], STEP_FRAMES * HOP
        for start in range(0, len(block), length):
            turns += self._advance(self._resampler.convert(block[start : start + length]))
        return turns

    def close(self) -> list[Turn]:
        """The turns that remain."""
        if self._is_closed:
            return []
        self._is_closed, turns = True, self._advance(self._resampler.flush())
        if (n_frames := self._n_frames()) > self._horizon:
            turns += self._step(n_frames, n_frames)
        return turns + self._ended(n_frames + MAX_PAUSE_IN_TURN + 1)

    def _n_frames(self) -> int:
        return self._offset + max((len(self._samples) - WINDOW) // HOP + 1, 0)

    def _advance(self, block: Samples) -> list[Turn]:
        self._samples, turns = np.concatenate([self._samples, block]), []
        while self._n_frames() >= (heard := self._heard + STEP_FRAMES):
            turns += self._step(heard, heard - LOOKAHEAD_FRAMES)
        return turns

    def _step(self, heard: int, horizon: int) -> list[Turn]:
        """Listen up to one frame, and settle up to another."""
        old = max(heard + -heard % STEP_FRAMES - RECENT_FRAMES - self._offset, 0)
        self._samples, self._settled = self._samples[old * HOP :], self._settled[old:]
        self._offset, self._heard = self._offset + old, heard
        recent = self._samples[: (heard - self._offset - 1) * HOP + WINDOW]
        with single_threaded_blas():
            hearing = self._listener.hear(recent, self._offset)
        labels = self._lasting_labels(hearing)
        self._listener.remember(labels, horizon)

        new = slice(self._horizon - self._offset, horizon - self._offset)
        first, second = (np.array([labels[k] for k in each[new].tolist()], int) for each in hearing)
        turns: list[Turn] = []
        for label in sorted({*first.tolist(), *second.tolist()} - {NOBODY}):
            if self._names is not None:
                hops = recent[new.start * HOP : new.stop * HOP].reshape(-1, HOP)
                self._names.hear(label, hops[(first == label) & (second == NOBODY)].ravel())
            for start, stop in (
                self._horizon + runs((first == label) | (second == label))
            ).tolist():
                if label in self._open and start - self._open[label][1] > MAX_PAUSE_IN_TURN:
                    turns += self._turn(label)
                self._open.setdefault(label, [start, stop])[1] = stop
        self._settled, self._horizon = np.append(self._settled, first), horizon
        return sorted(turns + self._ended(horizon), key=lambda turn: turn.end)

    def _lasting_labels(self, hearing: Hearing) -> dict[int, int]:
        """For each cluster, the label that its settled speech has had most, or else a new one."""
        from scipy.optimize import linear_sum_assignment  # Slow to import.

        n_clusters = 1 + max(hearing.first.max(), self._listener.last_cluster())
        votes = [(p.cluster, p.label, len(p.frames)) for p in self._listener.remembered]
        votes += zip(hearing.first.tolist(), self._settled.tolist(), itertools.repeat(1))
        clusters, labels, weights = np.array([(NOBODY, NOBODY, 0), *votes]).T
        agreement = np.zeros((n_clusters + 1, self._n_labels + 1))  # NOBODY's come last.
        np.add.at(agreement, (clusters, labels), weights)
        rows, columns = linear_sum_assignment(agreement[:-1, :-1], maximize=True)
        pairs = dict(zip(rows.tolist(), columns.tolist(), strict=True))
        lasting = {NOBODY: NOBODY}
        for k in range(n_clusters):
            if k in pairs and (agreement[k, pairs[k]] or self._n_labels >= self._max_speakers):
                lasting[k] = pairs[k]
            else:
                lasting[k], self._n_labels = self._n_labels, self._n_labels + 1
        return lasting

    def _ended(self, horizon: int) -> list[Turn]:
        over = [k for k, (_, stop) in self._open.items() if horizon - stop > MAX_PAUSE_IN_TURN]
        return [
            turn for k in sorted(over, key=lambda k: self._open[k][1]) for turn in self._turn(k)
        ]

    def _turn(self, label: int) -> Iterator[Turn]:
        """Close the label's turn, which is dropped if it is a sliver."""
        start, stop = self._open.pop(label)
        if stop - start < MIN_REPORTED_TURN:
            return
        if self._names is None:
            name = f"speaker_{self._numbers.setdefault(label, len(self._numbers) + 1)}"
        else:
            name = self._names.name(label)
        yield Turn(seconds(start), seconds(stop), name)


class _Resampler:
    """`resample`, which asks for its blocks, for blocks that are handed in."""

    def __init__(self, rate: int) -> None:
        self._waiting, self._results = deque[Samples](), None
        if rate != RATE:
            from pycasp.io import resample  # Its decoders are slow to import.

            self._results = resample(self._blocks(), int(rate), RATE)

    def convert(self, block: Samples) -> Samples:
        if self._results is None:
            return block
        self._waiting.append(block)
        return next(self._results)

    def flush(self) -> Samples:
        return np.empty(0, np.float32) if self._results is None else next(self._results)

    def _blocks(self) -> Iterator[Samples]:
        while self._waiting:
            yield self._waiting.popleft()
