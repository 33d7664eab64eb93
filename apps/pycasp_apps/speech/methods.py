"""What the methods of diarization share: their options, their features, and the making of turns.

A method is a function from a recording and `Options` to turns. The `neural` and `hmm` methods lie
in this package, since verification also needs them, to tell apart the voices in a recording.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pycasp
from pycasp import Network, PyCASPWarning, Turn
from pycasp.io import Diarization, Progress
from pycasp_apps.common.pretrained import SEGMENTATION, SPEAKER, load, load_if_possible
from pycasp_apps.speech.clustering import embeddings_of
from pycasp_apps.speech.detector import Speech, detect_speech, given_speech
from pycasp_apps.speech.frames import (
    HOP_SECONDS,
    N_FILTERS,
    Doubles,
    FilterBanks,
    Frames,
    Labels,
    Mask,
    Source,
    bridged,
    cepstra_of,
    frames_in,
    log_spectra,
    runs,
    start_seconds,
)

Spans = list[tuple[float, float]]

DIM = 19  # From the thesis.
MIN_FRAMES_PER_SPEAKER = 50
NOBODY = -1
# To a listener, a pause of this many frames is part of a turn if the same voice goes on after it.
MAX_BRIDGED_PAUSE = 70
# Where turns may overlap, each speaker's shorter turns are dropped, and shorter pauses bridged.
MIN_REPORTED_TURN, MAX_PAUSE_IN_TURN = 10, 50

_WORK_FOR_A_SECOND = 6e8  # Multiply-adds, in both networks, for a second of conversation.
_MAX_COLUMNS = 1024
_MAX_HOP_SECONDS = 0.25


class Models(NamedTuple):
    """The networks that `diarize` runs. None stands for one that is not available."""

    segmentation: Network | None
    speaker: Network | None

    def expecting(self, seconds: float) -> "Models":
        """The same networks, which `auto` runs on a card if so much sound repays opening it."""
        return Models._make(each and each.expecting(seconds * _WORK_FOR_A_SECOND) for each in self)


def load_models(*, required: bool = False) -> Models:
    """Find the networks, downloading them if need be.

    If the hub does not give one, this warns once and goes on without it, or raises PyCASPError if
    they are `required`. A model that is damaged, or was named and is missing, is always an error.
    """
    if required:
        return Models(load(SEGMENTATION), load(SPEAKER))
    fallback = "Using the hmm method, which is less accurate (choose it by name to skip this)."
    segmentation = load_if_possible(SEGMENTATION, fallback)
    # The speaker network is useless alone, but a mistake in naming it should still be reported.
    fallback = "Telling voices apart with GMMs, which is less accurate."
    speaker = load_if_possible(SPEAKER, fallback, may_download=segmentation is not None)
    return Models(segmentation, speaker)


class Options(NamedTuple):
    """The arguments of `diarize`, checked."""

    min_speakers: int = 1
    max_speakers: int = sys.maxsize
    speech: Spans | None = None
    models: Models = Models(None, None)
    clusters: int | None = None
    components: int | None = None
    dim: int | None = None
    progress: Progress = False
    """How the reading is shown."""
    report: Callable[[str, float], object] = lambda step, done: None
    """Called with the name of each later step, and the share of it that is done."""

    def feasible(self, n_frames: int) -> "Options":
        """Lower `min_speakers`, with a warning, to what so many frames of speech can show."""
        if (room := max(n_frames // MIN_FRAMES_PER_SPEAKER, 1)) < self.min_speakers:
            warnings.warn(
                f"{n_frames * HOP_SECONDS:.1f} s of speech is too little to tell "
                f"{self.min_speakers} speakers apart, so the result has {room}.",
                PyCASPWarning,
                stacklevel=4,
            )
        return self._replace(min_speakers=min(self.min_speakers, room))


Method = Callable[[Source, int | None, Options], list[Turn]]


class SpeechFeatures(NamedTuple):
    frames: Frames
    """The features of the audible frames only."""
    speech: Speech
    spectra: Frames | FilterBanks | None
    """The spectra of every frame, or None if the features came from a file."""

    @classmethod
    def of_spectra(
        cls, spectra: Frames | FilterBanks, speech: Speech, dim: int | None = None
    ) -> "SpeechFeatures":
        return cls(cepstra_of(spectra, dim or DIM)[speech.audible], speech, spectra)

    @classmethod
    def of(cls, source: Source, rate: int | None, options: Options) -> "SpeechFeatures":
        spans, dim = options.speech, options.dim
        if (features := features_in(source)) is not None:
            return cls.of_features(features, spans, dim)
        if dim and dim >= N_FILTERS:
            raise ValueError(f"dim can be at most {N_FILTERS - 1} for audio, not {dim}.")
        spectra = log_spectra(source, rate, progress=options.progress)
        if spans is None:
            return cls.of_spectra(spectra, detect_speech(spectra), dim)
        turns, audible = given_speech(spectra, frames_in(spans, len(spectra)))
        audible &= _differs_from_previous(spectra)
        return cls.of_spectra(spectra, Speech(turns, audible), dim)

    @classmethod
    def of_features(
        cls, file: pycasp.Utterances, spans: Spans | None, dim: int | None
    ) -> "SpeechFeatures":
        frames, hop = _only_matrix(file, dim), file.hop_seconds or HOP_SECONDS
        if hop > _MAX_HOP_SECONDS:
            raise ValueError(
                f"The frames are {hop:g} s apart, and diarization needs {_MAX_HOP_SECONDS} s "
                "or less. Make features with a shorter hop, or give the audio."
            )
        # The methods count in hundredths of a second, so frames are repeated or left out.
        step = HOP_SECONDS / hop
        rows = np.arange(step / 2, len(frames) - step / 4, step).astype(np.int64)
        if spans is None:
            warnings.warn(
                "Speech cannot be detected in features, so all the frames are taken to be speech. "
                "Say where it is with --speech, or speech= in Python.",
                PyCASPWarning,
                stacklevel=6,
            )
        turns = np.ones(len(rows), bool) if spans is None else frames_in(spans, len(rows))
        audible = turns & _differs_from_previous(frames)[rows]
        return cls(frames[rows[audible]], Speech(turns, audible), None)


def features_in(source: Source) -> pycasp.Utterances | None:
    """Read a feature file. Returns None for any other source."""
    if isinstance(source, str | os.PathLike) and Path(source).is_file():
        with contextlib.suppress(pycasp.FormatError):
            return pycasp.read_features(source)
    return None


def _only_matrix(file: pycasp.Utterances, dim: int | None) -> Frames:
    if len(file) != 1:
        raise ValueError(
            f"The file holds {len(file)} utterances. Save the recording's frames as one matrix."
        )
    frames = file[0]
    if dim and dim > frames.shape[1]:
        raise ValueError(f"dim is {dim}, but the file has only {frames.shape[1]} features.")
    if (dim or frames.shape[1]) > _MAX_COLUMNS:
        raise ValueError(
            f"The file has {len(frames)} frames of {frames.shape[1]} features, and at most "
            f"{_MAX_COLUMNS} features can be used. If the frames are its columns, transpose it."
        )
    with np.errstate(over="ignore"):
        frames = np.asarray(frames[:, :dim], np.float32)
    if len(wrong := np.flatnonzero(~(abs(frames) < 1e15).all(axis=1))):
        raise ValueError(
            f"Frame {wrong[0]} has a value that is NaN, infinite or huge. Replace such values."
        )
    return frames


def _differs_from_previous(frames: Frames) -> Mask:
    """The frames that differ from the one before, as those of digital silence do not."""
    return np.append(False, (frames[1:] != frames[:-1]).any(axis=1))[: len(frames)]


# From labels to turns.


def diarize_by(
    label_frames: Callable[[SpeechFeatures, Options], Labels],
    source: Source,
    rate: int | None,
    options: Options,
    min_frames: int,
) -> list[Turn]:
    """Run a method that gives one label to each audible frame."""
    recording = SpeechFeatures.of(source, rate, options)
    if not recording.speech.turns.any():
        return []
    options = options.feasible(len(recording.frames))
    labels = label_frames(recording, options)
    max_pause = MAX_BRIDGED_PAUSE if options.speech is None else 0
    turns = turns_of(recording.speech, labels, min_frames, max_pause)
    if len({turn.speaker for turn in turns}) < options.min_speakers:  # One had only short runs.
        return turns_of(recording.speech, labels, 1, max_pause)
    return turns


def turns_of(speech: Speech, labels: Labels, min_frames: int, max_pause: int) -> list[Turn]:
    """Turns from a label for each audible frame. Lengths are in frames.

    A turn under `min_frames` joins its neighbour in unbroken speech. One speaker's turns are joined
    if no more than `max_pause` lies between them.
    """
    by_frame = np.full(len(speech.turns), NOBODY)
    by_frame[speech.audible] = labels
    by_frame = nearest_label(by_frame)

    spans: list[list[int]] = []
    for offset, end in runs(speech.turns).tolist():
        for start, stop, label in _without_short_runs(by_frame[offset:end], min_frames):
            if spans and spans[-1][2] == label and offset + start - spans[-1][1] <= max_pause:
                spans[-1][1] = offset + stop
            else:
                spans.append([offset + start, offset + stop, label])
    return _named(spans)


class Person(NamedTuple):
    """One speaker in a recording."""

    talk: Frames | Mask
    """For each frame, whether they talk. It may be a confidence, which is 0 where they do not."""
    voice: Doubles | None = None
    """Their row of the clustering's statistics."""


def overlapping_turns(people: Iterable[Person], options: Options) -> Diarization:
    """Turns from the frames in which each person talks. Speech that was given is kept exactly."""
    shortest, pause = (MIN_REPORTED_TURN, MAX_PAUSE_IN_TURN) if options.speech is None else (1, 0)
    spans, confidences, voices = list[list[int]](), list[float](), list[Doubles | None]()
    for label, (talk, voice) in enumerate(people):
        own = bridged(runs(talks := talk > 0), pause)
        own = own[own[:, 1] - own[:, 0] >= shortest]
        spans += ([start, stop, label] for start, stop in own.tolist())
        voices.append(voice)
        if talk.dtype != bool:
            confidences += (float(talk[a:b][talks[a:b]].mean()) for a, b in own.tolist())
    order = sorted(range(len(spans)), key=spans.__getitem__)
    result = Diarization(_named([spans[k] for k in order]))
    result.confidences = [round(confidences[k], 3) for k in order if confidences]
    named = ((turn.speaker, voices[spans[k][2]]) for turn, k in zip(result, order, strict=True))
    result.voices = {speaker: voice for speaker, voice in named if voice is not None}
    result.embeddings = embeddings_of(result.voices)
    return result


def nearest_label(labels: Labels) -> Labels:
    """Replace each NOBODY with the nearest label, or with 0 if there is none."""
    if not len(rows := np.flatnonzero(labels != NOBODY)):
        return np.zeros_like(labels)
    middles = (rows[1:] + rows[:-1] + 1) // 2
    return np.asarray(labels[rows].repeat(np.diff(middles, prepend=0, append=len(labels))))


def _named(spans: list[list[int]]) -> list[Turn]:
    """Turns from [start, stop, label] in order of time, with speakers numbered as they appear."""
    numbers = {label: n for n, label in enumerate(dict.fromkeys(span[2] for span in spans), 1)}
    return [
        Turn(start_seconds(start), start_seconds(stop), f"speaker_{numbers[label]}")
        for start, stop, label in spans
    ]


def _without_short_runs(labels: Labels, min_frames: int) -> list[tuple[int, int, int]]:
    """(start, stop, label) for each run in unbroken speech. Short runs join a neighbour."""
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    lengths = np.diff(starts, append=len(labels))
    starts = starts[lengths >= min(min_frames, lengths.max())]
    starts = starts[np.diff(labels[starts], prepend=-1) != 0]
    edges = [0, *starts[1:].tolist(), len(labels)]
    return list(zip(edges[:-1], edges[1:], labels[starts].tolist(), strict=True))
