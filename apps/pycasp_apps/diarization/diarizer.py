"""From a recording to turns: find the speech, describe it with MFCCs, and cluster the frames."""

import os
import warnings
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

import pycasp
from pycasp import Turn
from pycasp_apps.diarization.clustering import Labels, agglomerate
from pycasp_apps.speech import Speech, cepstra, detect_speech, frames_in
from pycasp_apps.speech.masks import runs

# From the thesis: 19 MFCCs from 30 ms every 10 ms, and 16 clusters of 5 Gaussians.
RATE, WINDOW, HOP = 16000, 480, 160
DIM, CLUSTERS, COMPONENTS = 19, 16, 5

# A short recording starts with fewer clusters, so that each has enough frames to describe a voice
# and not just a few words. A count that the user asks for is held only to the smaller figure.
USUAL_FRAMES_PER_CLUSTER = 500
FEWEST_FRAMES_PER_CLUSTER = 50

# The vote finds a change of speaker only to within about this, so a shorter turn is its error.
SHORTEST_TURN_FRAMES = 50


def diarize(
    source: str | os.PathLike[str] | ArrayLike,
    *,
    rate: int | None = None,
    speakers: int | None = None,
    min_speakers: int | None = None,
    max_speakers: int | None = None,
    speech: list[tuple[float, float]] | None = None,
    method: str | None = None,
    components: int | None = None,
    dim: int | None = None,
    clusters: int | None = None,
    progress: bool = False,
) -> list[Turn]:
    """Who spoke when in an audio or video file, or in mono samples at `rate` Hz.

    Returns turns in order of time, with speakers named `speaker_1`, `speaker_2`, ... as they
    first speak; a recording without speech gives none. `speakers` is their number, if it is known.
    The search starts from `clusters` models of `components` Gaussians over `dim` MFCCs.
    """
    _check_counts(rate=rate, speakers=speakers, components=components, dim=dim, clusters=clusters)
    if speakers and clusters and clusters < speakers:
        raise ValueError(f"Merging {clusters} clusters cannot give {speakers} speakers. Add more.")
    features = cepstra(source, rate)
    if speech is None:
        found = detect_speech(features)
    else:
        found = Speech(*[frames_in(speech, len(features))] * 2)
    frames = features[found.audible, 1 : 1 + (dim or DIM)]
    if len(frames) == 0:
        return []

    components = min(components or COMPONENTS, len(frames))
    if clusters is None:
        usual = min(CLUSTERS, len(frames) // USUAL_FRAMES_PER_CLUSTER)
        clusters = max(usual, 2 * (speakers or 0))
    clusters = max(min(clusters, len(frames) // max(components, FEWEST_FRAMES_PER_CLUSTER)), 1)
    if speakers and clusters < speakers:
        warnings.warn(
            f"{len(frames) * HOP / RATE:.1f} s of speech is too little to tell {speakers} speakers "
            f"apart, so the result has {clusters}.",
            pycasp.PyCASPWarning,
            stacklevel=2,
        )
    if clusters == 1 or speakers == 1:
        labels = np.zeros(len(frames), np.int64)
    else:
        labels = agglomerate(frames, clusters, components, speakers)

    turns = _turns(found, labels, SHORTEST_TURN_FRAMES)
    if speakers and len({turn.speaker for turn in turns}) < speakers:
        return _turns(found, labels, 1)  # One of those asked for has only short turns.
    return turns


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and int(count) >= 1):
            raise ValueError(f"{name} must be a whole number, 1 or more, or None, not {count!r}.")


def _turns(speech: Speech, labels: Labels, shortest: int) -> list[Turn]:
    """`labels` has one entry for each audible frame. Any other goes with the one before it."""
    by_frame = labels[np.maximum(np.cumsum(speech.audible) - 1, 0)]
    names: dict[int, str] = {}
    turns = []
    for start, stop in runs(speech.turns).tolist():
        for first, last, label in _without_slivers(by_frame[start:stop], shortest):
            name = names.setdefault(label, f"speaker_{len(names) + 1}")
            turns.append(Turn(_seconds(start + first), _seconds(start + last), name))
    return turns


def _without_slivers(labels: Labels, shortest: int) -> list[tuple[int, int, int]]:
    """(start, stop, label) for each run in unbroken speech. Short runs join a neighbour."""
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    lengths = np.diff(starts, append=len(labels))
    starts = starts[lengths >= min(shortest, lengths.max())]
    starts = starts[np.diff(labels[starts], prepend=-1) != 0]
    edges = [0, *starts[1:].tolist(), len(labels)]
    return list(zip(edges[:-1], edges[1:], labels[starts].tolist(), strict=True))


def _seconds(frame: int) -> float:
    """When a frame starts, if it stands for the hop in the middle of its window."""
    return (frame * HOP + (WINDOW - HOP) // 2) / RATE
