"""`diarize`: its checks, and the choice of a method."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

from pycasp import PyCASPWarning, Turn
from pycasp_apps.common.clock import watched_clock, with_clock
from pycasp_apps.common.files import is_hdfs
from pycasp_apps.common.pretrained import SPEAKER, warming_up
from pycasp_apps.common.threads import small_products
from pycasp_apps.diarization import hmm, neural, thesis
from pycasp_apps.diarization.analysis import Analysis
from pycasp_apps.diarization.models import Models, load_models
from pycasp_apps.diarization.recording import (
    MIN_FRAMES_PER_SPEAKER,
    Regions,
    Spans,
    SpeechFeatures,
    features_in,
    spans_of,
)
from pycasp_apps.diarization.turns import turns_of
from pycasp_apps.speech.frames import HOP_SECONDS, Source, checked

METHODS = ("auto", "neural", "hmm", "thesis")
GMM_OPTIONS = ("components", "dim", "clusters")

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
    speech: Regions | None = None,
    method: str | None = "auto",
    models: Models | None = None,
    components: int | None = None,
    dim: int | None = None,
    clusters: int | None = None,
    progress: bool = False,
) -> list[Turn]:
    """Who spoke when in an audio, video or feature file, or in mono samples at `rate` Hz.

    Returns turns in order of their starts, with speakers named `speaker_1`, `speaker_2`, ... as
    they first speak; a recording without speech gives none. `speakers` is their number, if it is
    known. `speech`, as (start, end) in seconds, takes the place of speech detection.

    `method` is "neural", whose turns may overlap, or "hmm" or "thesis", which need no download.
    "auto" is "neural" if that can run. `models` are its networks, by default from `load_models`.
    The other two start from `clusters` clusters, with `components` Gaussians over `dim` features.
    """
    _check_counts(rate=rate, components=components, dim=dim, clusters=clusters)
    least, most = _bounds(speakers, min_speakers, max_speakers, clusters)
    wants_networks = _wants_networks(method, components=components, dim=dim, clusters=clusters)
    spans = None if speech is None else spans_of(speech)
    source = checked(source, rate)

    with watched_clock() as clock:
        if (features := features_in(source)) is not None:
            if method == "neural":
                raise ValueError("The neural method needs audio, not features. Use the hmm method.")
            recording = SpeechFeatures.of_features(features, spans, dim)
        elif wants_networks and (models := _networks(source, method, models)).segmentation:
            turns = _with_networks(source, rate, spans, models, least, most, progress)
            return with_clock(turns, clock)
        else:
            recording = SpeechFeatures.of_audio(source, rate, spans, dim, progress)
    if not recording.speech.turns.any():
        return []

    least = _feasible(least, len(recording.frames))
    method = "thesis" if method == "thesis" else "hmm"
    with _steps(progress) as begin:
        label_frames = thesis.label_frames if method == "thesis" else hmm.label_frames
        labels = label_frames(recording, least, most, clusters, components, begin)
    longest_pause = LONGEST_PAUSE_FRAMES if speech is None else 0
    turns = turns_of(recording.speech, labels, SHORTEST_TURN_FRAMES[method], longest_pause)
    if len({turn.speaker for turn in turns}) < least:  # One of those asked for has only slivers.
        turns = turns_of(recording.speech, labels, 1, longest_pause)
    return with_clock(turns, clock)


def _with_networks(
    source: Source,
    rate: int | None,
    spans: Spans | None,
    models: Models,
    least: int,
    most: int,
    progress: bool,
) -> list[Turn]:
    with small_products():
        with warming_up(SPEAKER, models.speaker):
            audio = Analysis.of(source, rate, spans, models, progress)
        if not audio.speech.any():
            return []
        least = _feasible(least, int(audio.solo.sum()), stacklevel=4)
        with _steps(progress) as begin:
            return neural.diarize(audio, models.speaker, least, most, begin)


def prepare_map(sources: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """`pycasp.map` asks for these keywords once, so that no node has to get the models."""
    method, options = keywords.get("method"), {name: keywords.get(name) for name in GMM_OPTIONS}
    if keywords.get("models") or not _wants_networks(method, **options):
        return {}
    if not any(map(_may_be_audio, sources)):
        return {}
    return {"models": load_models(required=method == "neural")}


diarize.prepare_map = prepare_map  # type: ignore[attr-defined]


def _wants_networks(method: str | None, **gmm_options: int | None) -> bool:
    if method not in (*METHODS, None):
        raise ValueError(f"method must be 'auto', 'neural', 'hmm' or 'thesis', not {method!r}.")
    given = [name for name, value in gmm_options.items() if value is not None]
    if method == "neural" and given:
        raise ValueError(f"{given[0]} is for the hmm and thesis methods. Leave it out.")
    return method not in ("hmm", "thesis") and not given


def _networks(source: Source, method: str | None, given: Models | None) -> Models:
    if isinstance(source, str | os.PathLike):
        Path(source).stat()  # A mistyped name should not cost a download.
    if not isinstance(given, Models | None):
        raise ValueError(f"models must be what load_models() returns, not {given!r}.")
    if given is None or (method == "neural" and None in given):
        return load_models(required=method == "neural")
    return given


def _may_be_audio(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike) or is_hdfs(source):
        return True
    try:
        return Path(source).exists() and features_in(source) is None
    except (OSError, ValueError):  # It will fail in its turn.
        return False


def _feasible(least: int, n_frames: int, stacklevel: int = 3) -> int:
    """The fewest speakers to find, given so many frames of speech."""
    room = max(n_frames // MIN_FRAMES_PER_SPEAKER, 1)
    if room < least:
        warnings.warn(
            f"{n_frames * HOP_SECONDS:.1f} s of speech is too little to tell {least} speakers "
            f"apart, so the result has {room}.",
            PyCASPWarning,
            stacklevel=stacklevel,
        )
    return min(least, room)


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
