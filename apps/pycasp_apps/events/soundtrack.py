"""The step that runs for each video: diarize its sound, and describe what is found.

As in Gonina's thesis (sections 3.1 and 7.4), the clustering is that of speakers, with no speech
detection, and each cluster is summarised as a simplified supervector. Beside that, each unbroken
passage of a cluster gets a texture.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp_apps.diarization import thesis
from pycasp_apps.events.spectra import SILENT, WINDOW_SECONDS, audible, powers, stretches
from pycasp_apps.events.texture import WINDOW, salient_windows, textures
from pycasp_apps.speech.frames import RATE, Frames, Source, at_16_khz
from pycasp_apps.speech.masks import Intervals

N_COEFFICIENTS = 20  # With deltas and double deltas, the thesis's 60.
LONGEST_PIECE = 30_000  # Frames. Every five minutes get 16 clusters of their own.
FRAMES_PER_CLUSTER = 250  # At the start. Events are shorter than turns of speech.
SHORTEST_PASSAGE, LONGEST_PASSAGE = 100, 700  # Frames.


class Sounds(NamedTuple):
    """The clusters."""

    supervectors: Frames
    """(K, 120): the weighted sums of a GMM's means, and of its variances."""
    turns: Intervals
    """They cover the recording, in order."""
    owners: NDArray[np.int64]
    """Each turn's cluster."""


class Passages(NamedTuple):
    """The audible parts of the turns."""

    spans: Intervals
    textures: NDArray[np.float16]


class Soundtrack(NamedTuple):
    sounds: Sounds
    passages: Passages


def soundtrack(source: Source, rate: int | None = None) -> Soundtrack:
    sound = at_16_khz(source, rate)
    samples = sound if isinstance(sound, np.ndarray) else pycasp.load_audio(sound, RATE)
    power = powers(samples, RATE)
    if not (heard := audible(power)).any():
        raise ValueError(SILENT)
    sounds = diarized(samples)
    spans = np.array(list(_passages(stretches(heard), sounds.turns[1:, 0])))
    windows = [salient_windows(power, heard, a, b, WINDOW) for a, b in spans.tolist()]
    counts = np.array([len(own) for own in windows])
    sums = np.add.reduceat(textures(power, np.concatenate(windows)), counts.cumsum() - counts)
    return Soundtrack(sounds, Passages(spans, (sums / counts[:, None]).astype(np.float16)))


def diarized(samples: Frames) -> Sounds:
    features = pycasp.lfcc(
        samples,
        RATE,
        n_coefficients=N_COEFFICIENTS,
        window_seconds=WINDOW_SECONDS,
        include_c0=True,
        deltas=2,
    )
    supervectors, turns, offset = [], [], 0
    for frames in np.array_split(np.asarray(features), -(-len(features) // LONGEST_PIECE)):
        n_first = min(max(len(frames) // FRAMES_PER_CLUSTER, 1), thesis.CLUSTERS)
        centre, unit = thesis.standard_units(frames)
        for cluster in thesis.find_clusters(frames, n_first, None, 1, n_first):
            weights, means, variances = cluster.model.get_parameters()
            supervectors.append([*weights @ means * unit + centre, *weights @ variances * unit**2])
            turns.append(cluster.intervals + offset)
        offset += len(frames)
    owners, joined = np.arange(len(turns)).repeat([len(own) for own in turns]), np.vstack(turns)
    order = joined[:, 0].argsort()
    return Sounds(np.array(supervectors, np.float32), joined[order], owners[order])


def _passages(heard: Intervals, changes: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """These stretches, cut where the cluster changes, into parts of a useful length."""
    for start, stop in heard.tolist():
        cuts = [start]
        for change in changes[changes.searchsorted(start) : changes.searchsorted(stop)].tolist():
            if cuts[-1] + SHORTEST_PASSAGE <= change <= stop - SHORTEST_PASSAGE:
                cuts.append(change)
        for first, last in itertools.pairwise([*cuts, stop]):
            n_parts = -(-(last - first) // LONGEST_PASSAGE)
            yield from itertools.pairwise(np.linspace(first, last, n_parts + 1, dtype=int).tolist())
