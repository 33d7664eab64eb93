"""What the segmentation network says: how many people speak in each frame, and who, locally.

The network (Plaquet and Bredin, 2023) takes a window of 10 s. For each moment it gives the
probabilities of seven classes: nobody, each of three local speakers, and each pair of them. A local
speaker means nothing outside its window. Windows overlap by 3 s, and their answers are averaged.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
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

_WINDOWS_AT_ONCE = 40  # Those of a section, which still fit in the cache.
_LEVEL = 0.1  # RMS. The network evens out levels itself, but only from about 0.003 up.
_CHANGE_FRAMES = 25  # Of speech on each side of a possible change of speaker.
_PRIOR = 0.02  # The weight of a speaker's share of the talk, where agreement has a weight of 1.


class _Windows(NamedTuple):
    """Several windows at once, since NumPy's threads gain nothing on one. Each has a row."""

    frames: Labels
    """(windows, WINDOW_FRAMES), which may run past either end of a section."""
    probabilities: Frames
    """(windows, WINDOW_FRAMES, 7). They are 0 outside the section."""

    def take(self, values: NDArray[Any], outside: int) -> NDArray[Any]:
        """Each frame's value, from one for each frame of the section."""
        return np.asarray(np.append(values, outside)[self.frames.clip(-1, len(values))])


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
        counts = self._averaged(lambda windows: windows.probabilities @ _COUNTS, 3)
        counts[~counts.any(axis=1), 0] = 1
        return counts

    def changes(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        """For each of these single-speaker frames, the evidence that the speaker changes.

        It is the difference, from 0 to 1, between the local speakers before and after the frame. It
        is 1 where no window covers both sides.
        """
        totals, weights = np.zeros((2, len(rows)))
        numbers = np.full(self.stop - self.start, -1)
        numbers[rows] = np.arange(len(rows))
        for windows in self._windows():
            # Each window's rows are put end to end, with zeros between one window's and the next.
            window, frame = np.nonzero((own := windows.take(numbers, -1)) >= 0)
            places, lengths = np.arange(len(window)), np.bincount(window, minlength=len(own))
            k, n = places - (lengths.cumsum() - lengths)[window], lengths[window]
            line = np.zeros((len(places) + (len(own) + 1) * _CHANGE_FRAMES, 3), np.float32)
            places += window * _CHANGE_FRAMES
            line[places + _CHANGE_FRAMES] = windows.probabilities[window, frame, 1:4]
            shares = _shares(moving_sums(line, _CHANGE_FRAMES))
            moves = np.einsum("ik->i", abs(shares[_CHANGE_FRAMES:] - shares[:-_CHANGE_FRAMES])) / 2
            weight = _WEIGHTS[frame] * (np.minimum(k, n - k) / _CHANGE_FRAMES).clip(0, 1)
            totals += np.bincount(own[window, frame], weight * moves[places], len(rows))
            weights += np.bincount(own[window, frame], weight, len(rows))
        return np.divide(totals, weights, out=np.ones(len(rows)), where=weights > 0)

    def links(self, owners: Labels) -> Links:
        """What the local speakers say of pieces that share a window. `owners` has each frame's."""
        found = [Links(np.empty((0, 2), np.int64), np.empty((0, 2), np.float32))]
        for windows in self._windows():
            window, frame = np.nonzero((own := windows.take(owners, -1)) >= 0)
            keys, which = np.unique(own[window, frame] * len(own) + window, return_inverse=True)
            pieces, homes = np.divmod(keys, len(own))  # Each piece, once for each of its windows.
            alone = windows.probabilities[window, frame, 1:4].T
            local = np.column_stack([np.bincount(which, each, len(keys)) for each in alone])
            pairs = np.argwhere(np.tril(homes[:, None] == homes, -1))
            same = _shares(local)[pairs].prod(axis=1).sum(axis=1)
            seconds = local.sum(axis=1)[pairs].min(axis=1) * HOP_SECONDS
            both = np.c_[same, 1 - same] * seconds[:, None]
            found.append(Links(pieces[pairs], both.astype(np.float32)))
        return Links._make(map(np.concatenate, zip(*found, strict=True)))

    def activities(self, labels: Labels, n_speakers: int) -> Frames:
        """(frames, speakers): how likely each is to speak, given a label or -1 for each frame.

        In each window, a local speaker is shared out among the labels that it agrees with. One that
        is never heard alone is shared among those who talk around that window.
        """
        one_hot = np.eye(n_speakers + 1, n_speakers, dtype=np.float32)  # The last row is for -1.
        so_far = np.pad(one_hot.take(labels, 0).cumsum(axis=0), [(1, 0), (0, 0)])

        def renamed(windows: _Windows) -> Frames:
            local, edges = windows.probabilities @ _MEMBERS, windows.frames[:, [0, -1]] + [0, 1]
            near = edges.clip(0, len(labels)) + np.array([-1, 1]) * WINDOW_FRAMES
            before, after = so_far[near.clip(0, len(labels)).T]
            presence = _shares(so_far[-1]) + _shares(after - before)
            labelled = one_hot.take(windows.take(labels, -1), 0)
            agreement = windows.probabilities[:, :, 1:4].swapaxes(1, 2) @ labelled
            talk = np.ones(WINDOW_FRAMES, np.float32) @ local
            agreement += _PRIOR * talk[:, :, None] * presence[:, None]
            return np.asarray(local @ _shares(agreement))

        return self._averaged(renamed, n_speakers)

    def _windows(self) -> Iterator[_Windows]:
        first, last = self.offsets.searchsorted([self.start - WINDOW_FRAMES + 1, self.stop])
        for n in range(first, last, _WINDOWS_AT_ONCE):
            some = slice(n, min(n + _WINDOWS_AT_ONCE, last))
            frames = self.offsets[some, None] - self.start + np.arange(WINDOW_FRAMES)
            probabilities = self.probabilities[some].take(_NEAREST, 1)
            probabilities[(frames < 0) | (frames >= self.stop - self.start)] = 0
            yield _Windows(frames, probabilities)

    def _averaged(self, values_of: Callable[[_Windows], Frames], n_columns: int) -> Frames:
        totals = np.zeros((self.stop - self.start + 2 * WINDOW_FRAMES, n_columns), np.float32)
        weights = np.zeros(len(totals), np.float32)
        for windows in self._windows():
            values = values_of(windows) * _WEIGHTS[:, None]
            for first, value in zip(windows.frames[:, 0] + WINDOW_FRAMES, values, strict=True):
                totals[first : first + WINDOW_FRAMES] += value
                weights[first : first + WINDOW_FRAMES] += _WEIGHTS
        return np.asarray(totals / weights.clip(1e-9)[:, None])[WINDOW_FRAMES:-WINDOW_FRAMES]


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
    return np.asarray(values / (np.einsum("...k->...", values)[..., None] + 1e-9))
