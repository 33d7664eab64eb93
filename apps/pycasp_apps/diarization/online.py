"""Telling voices apart in a stream, with a bounded memory of its past.

The memory is a sample of two-second pieces of everyone's speech. At each step, those and the newest
pieces are clustered afresh, as a whole recording's would be. So an early mistake spoils no later
turn. Clusters are numbered anew each time, and `Stream` matches them to its lasting labels.
"""

from abc import ABC, abstractmethod
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pycasp import Network
from pycasp_apps.diarization import clustering, neural
from pycasp_apps.diarization.agglomeration import Pieces, cluster
from pycasp_apps.diarization.analysis import Analysis
from pycasp_apps.diarization.background import background_for, whitened
from pycasp_apps.diarization.blocks import BLOCK_FRAMES, Blocks, Labels
from pycasp_apps.diarization.options import MIN_FRAMES_PER_SPEAKER
from pycasp_apps.diarization.recording import DIM
from pycasp_apps.diarization.resegmentation import resegmented, voices
from pycasp_apps.diarization.turns import NOBODY, nearest_label
from pycasp_apps.speech.detector import detect_speech
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES, embed_pieces, filter_banks
from pycasp_apps.speech.frames import HOP, RATE, Frames, Samples, cepstra_of, log_spectra
from pycasp_apps.speech.network import voice_activity
from pycasp_apps.speech.segmentation import WINDOW_FRAMES, Segmentation, segment

STEP_FRAMES = 200
N_WINDOWS = 6  # Of the segmentation network, a step apart, which cover the recent sound.
RECENT_FRAMES = WINDOW_FRAMES + (N_WINDOWS - 1) * STEP_FRAMES


@dataclass
class Piece:
    frames: Labels
    """Counted from the start of the stream."""
    features: Frames
    n_clear: int = 0
    cluster: int = NOBODY
    """At this step."""
    label: int = NOBODY
    """The lasting one, which it gets when it is remembered."""


class Hearing(NamedTuple):
    """The cluster that speaks in each recent frame, and any second one."""

    first: Labels
    second: Labels


class Listener(ABC):
    max_pieces: int

    def __init__(self, max_speakers: int) -> None:
        self.remembered: list[Piece] = []
        self._max_speakers, self._newest, self._end = max_speakers, list[Piece](), 0

    @abstractmethod
    def hear(self, samples: Samples, offset: int) -> Hearing:
        """The recent sound, which starts `offset` frames into the stream. Call it at each step."""

    def last_cluster(self) -> int:
        return max((piece.cluster for piece in self.remembered + self._newest), default=NOBODY)

    def remember(self, labels: dict[int, int], horizon: int) -> None:
        """Keep the pieces that end before the horizon. Whoever has most then gives one up."""
        for piece in self._newest:
            if piece.frames[-1] < horizon:
                piece.label, self._end = labels[piece.cluster], int(piece.frames[-1]) + 1
                self.remembered.append(piece)
        self._newest = []
        while len(self.remembered) > self.max_pieces:
            ((label, _),) = Counter(piece.label for piece in self.remembered).most_common(1)
            own = [k for k, piece in enumerate(self.remembered) if piece.label == label]
            older = own[: len(own) // 2 + 1]
            del self.remembered[min(older, key=lambda k: self._worth(self.remembered[k]))]

    @staticmethod
    def _worth(piece: Piece) -> int:
        return min(len(piece.frames), EMBEDDED_FRAMES * 3 // 4)


class NeuralListener(Listener):
    max_pieces = 240

    def __init__(self, max_speakers: int, segmentation: Network, speaker: Network) -> None:
        super().__init__(max_speakers)
        self._networks, self._windows = (segmentation, speaker), deque[Frames](maxlen=N_WINDOWS)
        self._latest = -1

    def hear(self, samples: Samples, offset: int) -> Hearing:
        audio = self._analysed(samples, offset)
        new = max(self._end - offset, 0)
        labels = np.full(len(audio), NOBODY)
        if audio.solo[new:].any() and (cut := [*neural.cut_turns(audio[new : len(audio)], 0)]):
            rows = [new + piece for turn in cut for piece in turn]
            embeddings = embed_pieces(audio.banks, rows, self._networks[1])
            self._newest = [
                Piece(offset + each, embedding, int(audio.clear[each].sum()))
                for each, embedding in zip(rows, embeddings, strict=True)
            ]
        if not audio.speech.any():
            return Hearing(labels, labels)
        if pieces := self.remembered + self._newest:
            speakers, cosines = cluster(_as_pieces(pieces), 1, self._max_speakers)
            owners = np.full(len(audio), NOBODY)
            for number, piece in enumerate(pieces):
                piece.cluster = int(speakers[number])
                owners[piece.frames[piece.frames >= offset] - offset] = number
            owners[~audio.solo] = NOBODY
            labels = neural.resegment(audio, owners, speakers, cosines)
        first = np.where(audio.speech, nearest_label(labels), NOBODY)
        return Hearing(first, neural.second_speakers(audio, labels, first))

    def _analysed(self, samples: Samples, offset: int) -> Analysis:
        spectra = log_spectra(samples, RATE).astype(np.float16)
        start = max(-((WINDOW_FRAMES - len(spectra)) // STEP_FRAMES), 0) * STEP_FRAMES
        if offset + start == self._latest:  # The first window is heard again as it fills.
            self._windows.pop()
        window = samples[start * HOP :][: WINDOW_FRAMES * HOP]
        self._windows.extend(segment([window], self._networks[0]))
        self._latest = offset + start
        offsets = STEP_FRAMES * np.arange(len(self._windows))
        segmentation = Segmentation(np.array(self._windows), offsets, 0, len(spectra))
        banks = filter_banks(samples)[: len(spectra)]
        return Analysis.of_frames(spectra, banks, voice_activity(spectra), segmentation)


def _as_pieces(pieces: list[Piece]) -> Pieces:
    return Pieces(
        np.array([piece.features for piece in pieces]),
        np.array([min(len(piece.frames) / EMBEDDED_FRAMES, 1) for piece in pieces]),
        np.array([piece.frames[0] for piece in pieces]),
        np.array([piece.n_clear for piece in pieces]),
    )


class GMMListener(Listener):
    """The `hmm` method, which needs no network."""

    max_pieces = 90

    def hear(self, samples: Samples, offset: int) -> Hearing:
        spectra = log_spectra(samples, RATE)
        speech, nobody = detect_speech(spectra), np.full(len(spectra), NOBODY)
        cepstra, rows = cepstra_of(spectra, DIM), np.flatnonzero(speech.audible)
        if not len(rows):
            return Hearing(nobody, nobody)
        new = rows[rows >= self._end - offset]
        parts = np.split(new, range(EMBEDDED_FRAMES, len(new), EMBEDDED_FRAMES))
        newest = [Piece(offset + each, cepstra[each]) for each in parts if len(each)]
        pieces = self.remembered + newest
        self._newest = [piece for piece in newest if len(piece.frames) == EMBEDDED_FRAMES]

        frames = np.concatenate([*(piece.features for piece in pieces), cepstra[rows]])
        frames, recent = np.split(whitened(frames), [-len(rows)])
        labels = nobody.copy()
        labels[rows], by_frame = 0, np.zeros(len(frames), np.int64)
        if min(len(frames) // MIN_FRAMES_PER_SPEAKER, self._max_speakers) > 1:
            blocks = Blocks(frames, background_for(frames, is_mfcc=True))
            clusters = _without_brief(blocks, clustering.cluster(blocks, None, 1))
            if clusters.max() >= self._max_speakers:
                clusters = clustering.merged(blocks, clusters, 1, self._max_speakers)
            by_frame = clusters.repeat(BLOCK_FRAMES)[: len(frames)]
            labels[rows] = resegmented(recent, voices(frames, by_frame, None), 1)
        for k, piece in enumerate(pieces):
            own = by_frame[k * EMBEDDED_FRAMES :][:EMBEDDED_FRAMES]
            piece.cluster = int(np.bincount(own).argmax())
        return Hearing(np.where(speech.turns, nearest_label(labels), NOBODY), nobody)


def _without_brief(blocks: Blocks, labels: Labels) -> Labels:
    """A second or two of one voice often stands apart by chance, and a label lasts for ever."""
    while labels.max() and (sizes := np.bincount(labels)).min() < clustering.GUEST_BLOCKS.start:
        is_brief = labels == sizes.argmin()
        scores = blocks.held_out_scores(labels)[is_brief].sum(axis=0)
        scores[sizes.argmin()] = -np.inf
        labels = np.unique(np.where(is_brief, scores.argmax(), labels), return_inverse=True)[1]
    return labels
