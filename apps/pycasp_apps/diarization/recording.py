"""What is diarized: the frames of some audio or of a feature file, and where its speech is."""

import contextlib
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pycasp
from pycasp import Network, PyCASPWarning
from pycasp_apps.speech.detector import Speech, detect_speech, given_speech
from pycasp_apps.speech.frames import (
    HOP_SECONDS,
    N_FILTERS,
    FilterBanks,
    Frames,
    Mask,
    Source,
    cepstra_of,
    frames_in,
    log_spectra,
)

# JOINED from options.py:
# What every method of diarization is given besides the recording.

Spans = list[tuple[float, float]]

MIN_FRAMES_PER_SPEAKER = 50


class Models(NamedTuple):
    """The networks that `diarize` runs. None stands for one that could not be had."""

    segmentation: Network | None
    speaker: Network | None


class Options(NamedTuple):
    """The arguments of `diarize`, checked."""

    min_speakers: int = 1
    max_speakers: int = sys.maxsize
    speech: Spans | None = None
    models: Models = Models(None, None)
    clusters: int | None = None
    components: int | None = None
    dim: int | None = None
    progress: bool = False
    begin: Callable[[str], None] = lambda step: None
    """It is told of each step after the reading."""

    def feasible(self, n_frames: int) -> "Options":
        """With no more speakers asked for than so many frames of speech can show."""
        if (room := max(n_frames // MIN_FRAMES_PER_SPEAKER, 1)) < self.min_speakers:
            warnings.warn(
                f"{n_frames * HOP_SECONDS:.1f} s of speech is too little to tell "
                f"{self.min_speakers} speakers apart, so the result has {room}.",
                PyCASPWarning,
                stacklevel=4,
            )
        return self._replace(min_speakers=min(self.min_speakers, room))


# JOINED from recording.py:
# What is diarized: the frames of some audio or of a feature file, and where its speech is.

Regions = Iterable[tuple[float, float] | pycasp.Turn]

DIM = 19  # From the thesis.

_MAX_COLUMNS = 1024
_MAX_HOP_SECONDS = 0.25


class SpeechFeatures(NamedTuple):
    frames: Frames
    """Only the audible ones."""
    speech: Speech
    spectra: Frames | FilterBanks | None
    """Those of every frame, if the frames are our own cepstra and not a file's."""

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
        return cls.of_spectra(spectra, Speech(turns, audible & _changes(spectra)), dim)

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
        # All that follows counts in hundredths of a second, so frames are repeated or left out.
        step = HOP_SECONDS / hop
        rows = np.arange(step / 2, len(frames) - step / 4, step).astype(np.int64)
        if spans is None:
            warnings.warn(
                "Speech cannot be detected in features, so all the frames are taken to be speech. "
                "Say where it is with --speech, or speech= in Python.",
                pycasp.PyCASPWarning,
                stacklevel=5,
            )
        turns = np.ones(len(rows), bool) if spans is None else frames_in(spans, len(rows))
        audible = turns & _changes(frames)[rows]
        return cls(frames[rows[audible]], Speech(turns, audible), None)


def features_in(source: Source) -> pycasp.Utterances | None:
    """None unless it is the path of a feature file."""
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


def _changes(frames: Frames) -> Mask:
    """The frames that differ from the one before, as those of digital silence do not."""
    return np.append(False, (frames[1:] != frames[:-1]).any(axis=1))[: len(frames)]


def spans_of(regions: Regions) -> Spans:
    try:
        spans = [(float(start), float(end)) for start, end, *_ in regions]
    except (TypeError, ValueError):
        raise ValueError(
            "speech must be a list of turns, or of (start, end) in seconds. For a file, use "
            "pycasp.read_rttm or pycasp.read_uem."
        ) from None
    for start, end in spans:
        if not (math.isfinite(start) and start <= end):
            raise ValueError(f"A region of speech must have start <= end, not {start} and {end}.")
    return spans
