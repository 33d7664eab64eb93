"""The `thesis` method: agglomerative clustering of GMMs by the Bayesian information criterion.

This is the algorithm of Gonina's thesis (sections 3.1 and 7.2), which is `pycasp.Agglomerative`.
"""

import numpy as np

from pycasp import Agglomerative, Turn
from pycasp_apps.speech.frames import Frames, Labels, Source
from pycasp_apps.speech.methods import MIN_FRAMES_PER_SPEAKER, Options, SpeechFeatures, diarize_by

CLUSTERS, COMPONENTS = 16, 5  # From the thesis.

# A short recording starts with fewer clusters, so that each describes a voice and not a few words.
FRAMES_PER_CLUSTER = 500

MIN_TURN_FRAMES = 50  # A change is placed only to within about this.
VARIANCE_FLOOR = 0.01  # Of the variance of all the frames, which is scaled to 1.


def diarize(source: Source, rate: int | None, options: Options) -> list[Turn]:
    return diarize_by(_label_frames, source, rate, options, MIN_TURN_FRAMES)


def _label_frames(recording: SpeechFeatures, options: Options) -> Labels:
    min_speakers, max_speakers = options.min_speakers, options.max_speakers
    frames, room = recording.frames, len(recording.frames) // MIN_FRAMES_PER_SPEAKER
    if min(room, max_speakers) <= 1:
        return np.zeros(len(frames), np.int64)
    options.report("merging", 0)
    fewest = 2 * min_speakers if min_speakers > 1 else 1
    usual = max(min(CLUSTERS, len(frames) // FRAMES_PER_CLUSTER), fewest)
    n_first = min(options.clusters or usual, room)
    centre, unit = standard_units(frames)
    size = options.components or COMPONENTS
    clustering = Agglomerative(
        n_first,
        size,
        min_clusters=min_speakers,
        max_clusters=max_speakers,
        variance_floor=VARIANCE_FLOOR,
    )
    return clustering.train((frames - centre) / unit)


def standard_units(frames: Frames) -> tuple[Frames, Frames]:
    """Each column's mean and deviation."""
    return frames.mean(axis=0), np.maximum(frames.std(axis=0), 1e-6)
