"""Live diarization: turns from sound as it arrives, with a bounded memory of the past.

The memory is a sample of two-second pieces of everyone's speech. At each step, those pieces and the
newest ones are clustered afresh, as a whole recording's would be, so an early mistake spoils no
later turn. Clusters are numbered anew at each step, and `Stream` maps them to its stable labels.
"""

import itertools
import os
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp import Network, Turn, io, single_threaded_blas
from pycasp.io import Diarization
from pycasp_apps.diarization import diarizer
from pycasp_apps.speech import hmm, neural
from pycasp_apps.speech.clustering import cluster, shipped_model
from pycasp_apps.speech.detector import detect_speech, voice_activity
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES, filter_banks
from pycasp_apps.speech.frames import (
    HOP,
    RATE,
    WINDOW,
    Frames,
    Labels,
    Samples,
    cepstra_of,
    checked_source,
    log_spectra,
    runs,
    start_seconds,
)
from pycasp_apps.speech.methods import (
    DIM,
    MAX_PAUSE_IN_TURN,
    MIN_FRAMES_PER_SPEAKER,
    MIN_REPORTED_TURN,
    NOBODY,
    Models,
    nearest_label,
)
from pycasp_apps.speech.neural import Talk
from pycasp_apps.speech.segmentation import WINDOW_FRAMES, Segmentation, segment

STEP_FRAMES = 200
# A frame's label is final once this much sound has followed it. With a step, and the pause that
# ends a turn, a turn is reported at most 4.6 s after its end.
LOOKAHEAD_FRAMES = 200
N_WINDOWS = 6  # The segmentation network's windows, a step apart, that cover the recent sound.
RECENT_FRAMES = WINDOW_FRAMES + (N_WINDOWS - 1) * STEP_FRAMES
LONG_ENOUGH_FRAMES = EMBEDDED_FRAMES * 3 // 4  # Shorter pieces are the first to be forgotten.

_Turn = tuple[Turn, float]
"""A turn and its confidence."""


class Stream:
    """Give `feed` mono samples at `rate` Hz as they come, and call `close` at the end.

    Each returns the turns that have become final, which are never revised. `method` is "auto",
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
        checked_source([0], rate)
        if method == "thesis":
            raise ValueError("The thesis method needs a whole recording. Use neural or hmm.")
        _, self._max_speakers = diarizer.speaker_bounds(None, None, max_speakers, None)
        self._names = None
        if known is not None:
            from pycasp_apps.verification import verifier  # Slow to import.

            enrolled = diarizer.verifier_of(known, false_accept)
            self._names = verifier.OnlineIdentifier(enrolled, false_accept)
        segmentation, speaker = diarizer.networks_for(method, models)
        self._clusterer: OnlineClusterer = GMMClusterer(self._max_speakers)
        if segmentation is not None and speaker is not None:
            self._clusterer = NeuralClusterer(self._max_speakers, segmentation, speaker)

        self._rate, self._resampler, self._is_closed = rate, _Resampler(rate), False
        self._samples = np.empty(0, np.float32)  # They start at the frame `_offset`.
        self._offset = self._end = self._horizon = 0
        self._final = np.empty(0, np.int64)  # Each frame's first label, up to the horizon.
        self._open: dict[int, _OpenTurn] = {}  # Each label's latest turn.
        self._numbers: dict[int, int] = {}
        self._n_labels = 0

    def feed(self, samples: ArrayLike) -> Diarization:
        """Return the turns that are now final. How the samples are divided makes no difference."""
        if self._is_closed:
            raise ValueError("The stream is closed. Make a new Stream for more sound.")
        if io.is_path_or_file(samples):
            raise ValueError("feed takes samples. For a file, use diarize.")
        block = np.asarray(checked_source(samples, self._rate))
        turns, length = [], STEP_FRAMES * HOP
        for start in range(0, len(block), length):
            turns += self._advance(self._resampler.convert(block[start : start + length]))
        return self._reported(turns)

    def close(self) -> Diarization:
        """Return the turns that remain."""
        if self._is_closed:
            return Diarization()
        self._is_closed, turns = True, self._advance(self._resampler.flush())
        if (n_frames := self._n_frames()) > self._horizon:
            turns += self._step(n_frames, n_frames)
        return self._reported(turns + self._ended(n_frames + MAX_PAUSE_IN_TURN + 1))

    def _n_frames(self) -> int:
        return self._offset + max((len(self._samples) - WINDOW) // HOP + 1, 0)

    def _advance(self, block: Samples) -> list[_Turn]:
        self._samples, turns = np.concatenate([self._samples, block]), []
        while self._n_frames() >= (end := self._end + STEP_FRAMES):
            turns += self._step(end, end - LOOKAHEAD_FRAMES)
        return turns

    def _step(self, end: int, horizon: int) -> list[_Turn]:
        """Analyse the sound up to the frame `end`, and make its labels final up to `horizon`."""
        old = max(end + -end % STEP_FRAMES - RECENT_FRAMES - self._offset, 0)
        self._samples, self._final = self._samples[old * HOP :], self._final[old:]
        self._offset, self._end = self._offset + old, end
        recent = self._samples[: (end - self._offset - 1) * HOP + WINDOW]
        with single_threaded_blas():
            found = self._clusterer.update(recent, self._offset)
        labels = self._stable_labels(found)
        self._clusterer.remember(labels, horizon)

        new = slice(self._horizon - self._offset, horizon - self._offset)
        talk = Talk(labels[found.speakers[:, new]], found.confidences[:, new])
        (first, second), turns = talk.speakers, list[_Turn]()
        for label in sorted(set(talk.speakers.ravel().tolist()) - {NOBODY}):
            if self._names is not None:
                hops = recent[new.start * HOP : new.stop * HOP].reshape(-1, HOP)
                self._names.update(label, hops[(first == label) & (second == NOBODY)].ravel())
            for start, stop in runs((first == label) | (second == label)).tolist():
                own = self._open.get(label)
                if own and self._horizon + start - own.stop > MAX_PAUSE_IN_TURN:
                    turns += self._turn(label)
                own = self._open.setdefault(label, _OpenTurn(self._horizon + start))
                own.extend(self._horizon + stop, talk.of(label)[start:stop])
        self._final, self._horizon = np.append(self._final, first), horizon
        return sorted(turns + self._ended(horizon), key=lambda each: each[0].end)

    def _stable_labels(self, found: Talk) -> Labels:
        """For each cluster, and then NOBODY: the label of most of its past speech, or a new one."""
        from scipy.optimize import linear_sum_assignment  # Slow to import.

        n_clusters = 1 + max(found.speakers.max(), self._clusterer.last_cluster())
        votes = [(p.cluster, p.label, len(p.frames)) for p in self._clusterer.remembered]
        votes += zip(found.speakers[0].tolist(), self._final.tolist(), itertools.repeat(1))
        clusters, labels, weights = np.array([(NOBODY, NOBODY, 0), *votes]).T
        agreement = np.zeros((n_clusters + 1, self._n_labels + 1))  # NOBODY's come last.
        np.add.at(agreement, (clusters, labels), weights)
        rows, columns = linear_sum_assignment(agreement[:-1, :-1], maximize=True)
        pairs = dict(zip(rows.tolist(), columns.tolist(), strict=True))
        stable = np.full(n_clusters + 1, NOBODY)
        for k in range(n_clusters):
            if k in pairs and (agreement[k, pairs[k]] or self._n_labels >= self._max_speakers):
                stable[k] = pairs[k]
            else:
                stable[k], self._n_labels = self._n_labels, self._n_labels + 1
        return stable

    def _ended(self, horizon: int) -> list[_Turn]:
        over = [k for k, turn in self._open.items() if horizon - turn.stop > MAX_PAUSE_IN_TURN]
        over.sort(key=lambda k: self._open[k].stop)
        return [turn for k in over for turn in self._turn(k)]

    def _turn(self, label: int) -> Iterator[_Turn]:
        """Close the label's turn, which is dropped if it is very short."""
        turn = self._open.pop(label)
        if turn.stop - turn.start < MIN_REPORTED_TURN:
            return
        if self._names is None:
            name = f"speaker_{self._numbers.setdefault(label, len(self._numbers) + 1)}"
        else:
            name = self._names.name(label)
        confidence = round(turn.total_confidence / turn.n_frames, 3)
        yield Turn(start_seconds(turn.start), start_seconds(turn.stop), name), confidence

    def _reported(self, turns: list[_Turn]) -> Diarization:
        result = Diarization(turn for turn, _ in turns)
        if isinstance(self._clusterer, NeuralClusterer):
            result.confidences = [confidence for _, confidence in turns]
        return result


@dataclass
class _OpenTurn:
    """A turn that may still grow. It counts in frames."""

    start: int
    stop: int = 0
    total_confidence: float = 0
    n_frames: int = 0

    def extend(self, stop: int, confidences: Frames) -> None:
        self.stop, self.n_frames = stop, self.n_frames + len(confidences)
        self.total_confidence += float(confidences.sum())


class _Resampler:
    """Lets a caller push blocks into `resample`, which pulls them from an iterator."""

    def __init__(self, rate: int) -> None:
        self._waiting = deque[Samples]()
        self._results = None if rate == RATE else io.resample(self._blocks(), int(rate), RATE)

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


# Online clustering.


@dataclass
class _Piece:
    frames: Labels
    """Counted from the start of the stream."""
    features: NDArray[np.floating]
    """Its row of the clustering's statistics, or else the cepstra of its frames."""
    cluster: int = NOBODY
    """Its cluster at the current step."""
    label: int = NOBODY
    """Its stable label, which it gets when it is remembered."""


def _one_at_a_time(labels: Labels) -> Talk:
    """Talk without overlap, from a method that gives no confidence."""
    speakers = np.array([labels, np.full_like(labels, NOBODY)])
    return Talk(speakers, np.zeros(speakers.shape, np.float32))


class OnlineClusterer(ABC):
    max_pieces: int

    def __init__(self, max_speakers: int) -> None:
        self.remembered: list[_Piece] = []
        self._max_speakers, self._newest, self._end = max_speakers, list[_Piece](), 0

    @abstractmethod
    def update(self, samples: Samples, offset: int) -> Talk:
        """Label the recent sound, which starts `offset` frames into the stream."""

    def last_cluster(self) -> int:
        return max((piece.cluster for piece in self.remembered + self._newest), default=NOBODY)

    def remember(self, labels: Labels, horizon: int) -> None:
        """Keep the pieces that end before the horizon, and trim the speaker who has most."""
        for piece in self._newest:
            if piece.frames[-1] < horizon:
                piece.label, self._end = int(labels[piece.cluster]), int(piece.frames[-1]) + 1
                self.remembered.append(piece)
        self._newest = []
        while len(self.remembered) > self.max_pieces:
            ((label, _),) = Counter(piece.label for piece in self.remembered).most_common(1)
            own = [k for k, piece in enumerate(self.remembered) if piece.label == label]
            older = own[: len(own) // 2 + 1]
            lengths = [min(len(self.remembered[k].frames), LONG_ENOUGH_FRAMES) for k in older]
            del self.remembered[older[lengths.index(min(lengths))]]


class NeuralClusterer(OnlineClusterer):
    max_pieces = 240

    def __init__(self, max_speakers: int, segmentation: Network, speaker: Network) -> None:
        super().__init__(max_speakers)
        self._networks, self._windows = (segmentation, speaker), deque[Frames](maxlen=N_WINDOWS)
        self._latest = -1

    def update(self, samples: Samples, offset: int) -> Talk:
        audio, model = self._analysed(samples, offset), shipped_model()
        new = max(self._end - offset, 0)
        unheard = audio[new : len(audio)]
        cut = neural.embedded_pieces(unheard, self._networks[1], EMBEDDED_FRAMES)
        if cut.frames:
            rows = cut.statistics(unheard, model, offset + new)
            self._newest = list(map(_Piece, (offset + new + each for each in cut.frames), rows))
        if not (pieces := self.remembered + self._newest) or not audio.speech.any():
            return _one_at_a_time(np.where(audio.speech, 0, NOBODY))
        owners = np.full(len(audio), NOBODY)
        for number, piece in enumerate(pieces):
            owners[piece.frames[piece.frames >= offset] - offset] = number
        owners[~audio.solo] = NOBODY
        rows, links = np.array([x.features for x in pieces]), audio.segmentation.links(owners)
        found = cluster(rows, links, model.judge, 1, self._max_speakers)
        for piece, speaker in zip(pieces, found.speakers.tolist(), strict=True):
            piece.cluster = speaker
        return neural.label_frames(audio, owners, found, model)

    def _analysed(self, samples: Samples, offset: int) -> neural.Analysis:
        spectra = log_spectra(samples, RATE).astype(np.float16)
        start = max(-((WINDOW_FRAMES - len(spectra)) // STEP_FRAMES), 0) * STEP_FRAMES
        if offset + start == self._latest:  # The first window is run again as it fills.
            self._windows.pop()
        window = samples[start * HOP :][: WINDOW_FRAMES * HOP]
        self._windows.extend(segment([window], self._networks[0]))
        self._latest = offset + start
        offsets = STEP_FRAMES * np.arange(len(self._windows))
        segmentation = Segmentation(np.array(self._windows), offsets, 0, len(spectra))
        banks = filter_banks(samples)[: len(spectra)]
        return neural.Analysis.of_frames(spectra, banks, voice_activity(spectra), segmentation)


class GMMClusterer(OnlineClusterer):
    """The `hmm` method, which needs no network."""

    max_pieces = 90

    def update(self, samples: Samples, offset: int) -> Talk:
        spectra = log_spectra(samples, RATE)
        speech, nobody = detect_speech(spectra), np.full(len(spectra), NOBODY)
        cepstra, rows = cepstra_of(spectra, DIM), np.flatnonzero(speech.audible)
        if not len(rows):
            return _one_at_a_time(nobody)
        new = rows[rows >= self._end - offset]
        parts = np.split(new, range(EMBEDDED_FRAMES, len(new), EMBEDDED_FRAMES))
        newest = [_Piece(offset + each, cepstra[each]) for each in parts if len(each)]
        pieces = self.remembered + newest
        self._newest = [piece for piece in newest if len(piece.frames) == EMBEDDED_FRAMES]

        frames = np.concatenate([*(piece.features for piece in pieces), cepstra[rows]])
        frames, recent = np.split(hmm.whitened(frames), [-len(rows)])
        labels = nobody.copy()
        labels[rows], by_frame = 0, np.zeros(len(frames), np.int64)
        if min(len(frames) // MIN_FRAMES_PER_SPEAKER, self._max_speakers) > 1:
            blocks = hmm.Blocks(frames, hmm.ubm_for(frames))
            clusters = _without_short_clusters(blocks, hmm.cluster_blocks(blocks, None, 1))
            if clusters.max() >= self._max_speakers:
                clusters = hmm.merge_clusters(blocks, clusters, 1, self._max_speakers)
            by_frame = clusters.repeat(hmm.BLOCK_FRAMES)[: len(frames)]
            models = hmm.train_speaker_gmms(frames, by_frame, None)
            labels[rows] = hmm.resegment_frames(recent, models, 1)
        for k, piece in enumerate(pieces):
            own = by_frame[k * EMBEDDED_FRAMES :][:EMBEDDED_FRAMES]
            piece.cluster = int(np.bincount(own).argmax())
        return _one_at_a_time(np.where(speech.turns, nearest_label(labels), NOBODY))


def _without_short_clusters(blocks: hmm.Blocks, labels: Labels) -> Labels:
    """Dissolve clusters of a second or two, which often arise by chance. A label is permanent."""
    while labels.max() and (sizes := np.bincount(labels)).min() < hmm.SHORT_TURN_BLOCKS.start:
        is_short = labels == sizes.argmin()
        scores = blocks.held_out_scores(labels)[is_short].sum(axis=0)
        scores[sizes.argmin()] = -np.inf
        labels = np.unique(np.where(is_short, scores.argmax(), labels), return_inverse=True)[1]
    return labels
