"""From a recording to turns: find the speech, cluster its frames, and place the changes."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral

import numpy as np

from pycasp import PyCASPWarning, Turn
from pycasp_apps.diarization import clustering, thesis
from pycasp_apps.diarization.background import background_for, whitened
from pycasp_apps.diarization.blocks import BLOCK_FRAMES, Blocks, Labels
from pycasp_apps.diarization.recording import Recording
from pycasp_apps.diarization.repeats import replayed
from pycasp_apps.diarization.resegmentation import resegmented, voices
from pycasp_apps.diarization.turns import turns_of
from pycasp_apps.speech import Source
from pycasp_apps.speech.frames import HOP_SECONDS

METHODS = ("hmm", "thesis")
FEWEST_FRAMES_PER_CLUSTER = 50

# A change is placed only to within about this, so a shorter turn beside a pause is its error.
SHORTEST_TURN_FRAMES = {"hmm": 30, "thesis": 50}
# People hear a pause this long as part of a turn, if the same voice goes on after it.
LONGEST_PAUSE_FRAMES = 70


def diarize(
    source: Source,
    *,
    rate: int | None = None,
    speakers: int | None = None,
    min_speakers: int | None = None,
    max_speakers: int | None = None,
    speech: Iterable[tuple[float, float] | Turn] | None = None,
    method: str | None = None,
    components: int | None = None,
    dim: int | None = None,
    clusters: int | None = None,
    progress: bool = False,
) -> list[Turn]:
    """Who spoke when in an audio, video or feature file, or in mono samples at `rate` Hz.

    Returns turns in order of time, with speakers named `speaker_1`, `speaker_2`, ... as they
    first speak; a recording without speech gives none. `speakers` is their number, if it is known.
    `speech`, as (start, end) in seconds, takes the place of speech detection. `method` is "hmm",
    the default, or "thesis". The search starts from `clusters` clusters, and its models have
    `components` Gaussians over `dim` features.
    """
    _check_counts(rate=rate, components=components, dim=dim, clusters=clusters)
    least, most = _bounds(speakers, min_speakers, max_speakers, clusters)
    if (method := "hmm" if method is None else method) not in METHODS:
        raise ValueError(f"method must be 'hmm' or 'thesis', not {method!r}.")
    recording = Recording.read(source, rate, speech, dim, progress)
    if not recording.speech.turns.any():
        return []

    n_frames = len(recording.frames)
    room = max(n_frames // FEWEST_FRAMES_PER_CLUSTER, 1)
    if room < least:
        warnings.warn(
            f"{n_frames * HOP_SECONDS:.1f} s of speech is too little to tell {least} speakers "
            f"apart, so the result has {room}.",
            PyCASPWarning,
            stacklevel=2,
        )
        least = room
    with _steps(progress) as begin:
        if min(room, most) == 1:
            labels = np.zeros(n_frames, np.int64)
        elif method == "thesis":
            begin("merging")
            n_first = min(clusters or thesis.usual_clusters(n_frames, least), room)
            labels = thesis.agglomerate(recording.frames, n_first, components, least, most)
        else:
            labels = _by_hmm(recording, clusters, components, least, most, begin)

    longest_pause = LONGEST_PAUSE_FRAMES if speech is None else 0
    turns = turns_of(recording.speech, labels, SHORTEST_TURN_FRAMES[method], longest_pause)
    if len({turn.speaker for turn in turns}) < least:  # One of those asked for has only slivers.
        return turns_of(recording.speech, labels, 1, longest_pause)
    return turns


def _by_hmm(
    recording: Recording,
    n_first: int | None,
    n_components: int | None,
    least: int,
    most: int,
    begin: Callable[[str], None],
) -> Labels:
    begin("modelling")
    frames = whitened(recording.frames)
    fresh = frames[~replayed(frames)]
    if len(fresh) < max(least, 2) * FEWEST_FRAMES_PER_CLUSTER:
        fresh = frames[: max(least, 2) * FEWEST_FRAMES_PER_CLUSTER]
    blocks = Blocks(fresh, background_for(fresh, is_mfcc=recording.is_mfcc))
    begin("merging")
    n_first = min(n_first or clustering.usual_clusters(blocks, least), len(blocks))
    labels = clustering.cluster(blocks, n_first, least, most).repeat(BLOCK_FRAMES)
    begin("placing the changes")
    return resegmented(frames, voices(fresh, labels[: len(fresh)], n_components), least)


@contextmanager
def _steps(shown: bool) -> Iterator[Callable[[str], None]]:
    """Gives a function that says on standard error which step has begun."""
    if not shown:
        yield lambda step: None
        return
    from tqdm import tqdm

    with tqdm(bar_format="{desc} [{elapsed}]", leave=False) as line:
        yield line.set_description_str


def _bounds(
    exact: int | None, least: int | None, most: int | None, clusters: int | None
) -> tuple[int, int]:
    _check_counts(speakers=exact, min_speakers=least, max_speakers=most)
    if exact and (least or most):
        raise ValueError("speakers is the exact number, so leave out min_ and max_speakers.")
    least, most = exact or least or 1, exact or most or sys.maxsize
    if least > most:
        raise ValueError(f"min_speakers, {least}, is more than max_speakers, {most}.")
    if clusters and clusters < least:
        raise ValueError(f"Merging {clusters} clusters cannot give {least} speakers. Add more.")
    return least, most


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and int(count) >= 1):
            raise ValueError(f"{name} must be a whole number, 1 or more, or None, not {count!r}.")
