"""What the segmentation network says: how many people speak in each frame, and who, locally.

The network (Plaquet and Bredin, 2023) takes a window of 10 s. For each moment it gives the
probabilities of seven classes: nobody, each of three local speakers, and each pair of them. A local
speaker means nothing outside its window. Windows overlap by 3 s, and their answers are averaged.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import Network
from pycasp_apps.common import pretrained
from pycasp_apps.common.numerics import in_background, moving_sums, softmax
from pycasp_apps.speech.frames import HOP, HOP_SECONDS, WINDOW, Frames, Labels, Mask, Samples

# With under 3 s of overlap, overlapping speech is missed and voices are split. More gains nothing.
WINDOW_FRAMES, SHARED_FRAMES = 1000, 300

# Which local speakers each class holds, and whether that makes none, one or two.
_MEMBERS = np.array([[0, 0, 0], *np.eye(3), [1, 1, 0], [1, 0, 1], [0, 1, 1]], np.float32)
_COUNTS = np.eye(3, dtype=np.float32)[_MEMBERS.sum(axis=1).astype(int)]

# The network's frames are 270 samples apart and 991 long. This is the nearest to each 10 ms.
_NEAREST = ((np.arange(WINDOW_FRAMES) * HOP + (WINDOW - 991) / 2) / 270).round().astype(int)
_NEAREST = _NEAREST.clip(0, 588)
_WEIGHTS = np.hamming(WINDOW_FRAMES).astype(np.float32)  # Its ends are the least reliable.

_LEVEL = 0.1  # RMS. The network evens out levels itself, but only from about 0.003 up.
_CHANGE_FRAMES = 25  # Of speech on each side of a possible change of speaker.
_PRIOR = 0.02  # The weight of a speaker's share of the talk, where agreement has a weight of 1.


class _Window(NamedTuple):
    frames: slice
    probabilities: Frames
    """(frames, 7)."""
    weights: Frames


class Links(NamedTuple):
    pairs: Labels
    """(links, 2): the numbers of two pieces of speech."""
    seconds: Frames
    """(links, 2): the speech which says that they are one voice, and that they are two."""


class Segmentation(NamedTuple):
    """The network's output for the frames from `start` to `stop` of a recording.

    Its methods count frames from `start`.
    """

    probabilities: Frames
    """(windows, 589, 7), for the whole recording."""
    offsets: NDArray[np.int64]
    """Each window's first frame, in order. Nobody speaks where there is no window."""
    start: int
    stop: int

    def section(self, frames: slice) -> "Segmentation":
        return self._replace(start=self.start + frames.start, stop=self.start + frames.stop)

    def counts(self) -> Frames:
        """(frames, 3): the probabilities that nobody speaks, that one does, and that two do."""
        counts = self._averaged((window.probabilities @ _COUNTS for window in self._windows()), 3)
        counts[~counts.any(axis=1), 0] = 1
        return counts

    def changes(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        """For each of these single-speaker frames, the evidence that the speaker changes.

        It is the difference, from 0 to 1, between the local speakers before and after the frame. It
        is 1 where no window covers both sides.
        """
        totals, weights = np.zeros((2, len(rows)))
        for frames, probabilities, own_weights in self._windows():
            first, last = rows.searchsorted([frames.start, frames.stop])
            inside, n = rows[first:last] - frames.start, last - first
            padded = np.pad(probabilities[inside, 1:4], [(_CHANGE_FRAMES,) * 2, (0, 0)])
            shares, k = _shares(moving_sums(padded, _CHANGE_FRAMES)), np.arange(1, n)
            before, after = shares[1:n], shares[1 + _CHANGE_FRAMES : n + _CHANGE_FRAMES]
            weight = own_weights[inside[k]] * (np.minimum(k, n - k) / _CHANGE_FRAMES).clip(0, 1)
            totals[first + k] += weight * abs(before - after).sum(axis=1) / 2
            weights[first + k] += weight
        return np.divide(totals, weights, out=np.ones(len(rows)), where=weights > 0)

    def links(self, owners: Labels) -> Links:
        """What the local speakers say of pieces that share a window. `owners` has each frame's."""
        found = [Links(np.empty((0, 2), np.int64), np.empty((0, 2), np.float32))]
        for frames, probabilities, _ in self._windows():
            pieces = np.unique(own := owners[frames])
            pieces = pieces[pieces >= 0]
            local = (pieces[:, None] == own).astype(np.float32) @ probabilities[:, 1:4]
            pairs = np.argwhere(np.tri(len(pieces), k=-1))
            same = _shares(local)[pairs].prod(axis=1).sum(axis=1)
            seconds = local.sum(axis=1)[pairs].min(axis=1) * HOP_SECONDS
            found.append(Links(pieces[pairs], np.c_[same, 1 - same] * seconds[:, None]))
        return Links._make(map(np.concatenate, zip(*found, strict=True)))

    def activities(self, labels: Labels, n_speakers: int) -> Frames:
        """(frames, speakers): how likely each is to speak, given a label or -1 for each frame.

        In each window, a local speaker is shared out among the labels that it agrees with. One that
        is never heard alone is shared among those who talk around that window.
        """
        labelled = (labels[:, None] == np.arange(n_speakers)).astype(np.float32)
        overall = _shares(np.bincount(labels + 1, minlength=n_speakers + 1)[1:])

        def renamed(window: _Window) -> Frames:
            local, own = window.probabilities @ _MEMBERS, window.frames
            around = labels[max(own.start - WINDOW_FRAMES, 0) : own.stop + WINDOW_FRAMES]
            presence = overall + _shares(np.bincount(around + 1, minlength=n_speakers + 1)[1:])
            agreement = window.probabilities[:, 1:4].T @ labelled[window.frames]
            agreement += _PRIOR * np.outer(local.sum(axis=0), presence)
            return np.asarray(local @ _shares(agreement))

        return self._averaged(map(renamed, self._windows()), n_speakers)

    def _windows(self) -> Iterator[_Window]:
        for n in range(*self.offsets.searchsorted([self.start - WINDOW_FRAMES + 1, self.stop])):
            offset = int(self.offsets[n])
            start, stop = max(offset, self.start), min(offset + WINDOW_FRAMES, self.stop)
            own = slice(start - offset, stop - offset)
            frames = slice(start - self.start, stop - self.start)
            yield _Window(frames, self.probabilities[n].take(_NEAREST[own], 0), _WEIGHTS[own])

    def _averaged(self, values: Iterable[Frames], n_columns: int) -> Frames:
        totals = np.zeros((self.stop - self.start, n_columns), np.float32)
        weights = np.zeros((len(totals), 1), np.float32)
        for window, value in zip(self._windows(), values, strict=True):
            totals[window.frames] += window.weights[:, None] * value
            weights[window.frames, 0] += window.weights
        return np.asarray(totals / weights.clip(1e-9))


class Chunk(NamedTuple):
    """The next frames of a recording, and which of them the network must cover."""

    samples: Samples
    """One hop for each frame. The last chunk also has any samples that are left over."""
    wanted: Mask
    """The frames that may be speech, or lie near it."""


def segment(windows: Iterable[Samples], network: Network) -> Frames:
    """(windows, 589, 7): the probabilities for windows of up to 10 s at 16 kHz."""
    logits = pretrained.run(pretrained.SEGMENTATION, network, in_background(_levelled, windows))
    return np.fromiter(map(softmax, logits), np.dtype((np.float32, (589, 7))))


def place_windows(chunks: Iterable[Chunk]) -> Iterator[tuple[int, Samples]]:
    """The first frame and the samples of as few windows as will cover the wanted frames."""
    held = Chunk(np.empty(0, np.float32), np.empty(0, bool))
    offset = covered = 0  # `held` starts at this frame, and `covered` counts from there.
    for chunk in itertools.chain(chunks, [None]):
        if chunk is not None:
            held = Chunk._make(map(np.concatenate, zip(held, chunk, strict=True)))
        while held.wanted[covered:].any():
            start = covered + int(held.wanted[covered:].argmax())
            start -= SHARED_FRAMES * (start == covered > 0)
            if chunk is not None and start + WINDOW_FRAMES > len(held.wanted):
                break
            yield offset + start, held.samples[start * HOP :][: WINDOW_FRAMES * HOP]
            covered = start + WINDOW_FRAMES
        done = max(len(held.wanted) - WINDOW_FRAMES - SHARED_FRAMES, 0)
        held = Chunk(held.samples[done * HOP :], held.wanted[done:])
        offset, covered = offset + done, max(covered - done, 0)


def _levelled(samples: Samples) -> Samples:
    """Centre the samples, scale them to `_LEVEL`, and pad a short window with zeros."""
    window = np.empty((1, WINDOW_FRAMES * HOP), np.float32)
    window[0, len(samples) :] = 0
    centred = np.subtract(samples, samples.mean(), out=window[0, : len(samples)])
    centred /= max(centred.max(), -centred.min(), 1e-30)  # Then its squares fit in float32.
    centred *= _LEVEL / max(math.sqrt(centred @ centred / len(centred)), 1e-6)
    return window


def _shares(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(values / (values.sum(axis=-1, keepdims=True) + 1e-9))
