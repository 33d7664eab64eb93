"""`diarize`: its checks, and the choice of a method and of its models."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from numbers import Integral
from pathlib import Path
from typing import Any

from pycasp import Turn
from pycasp.io import File, MediaClock, is_hdfs, is_path_or_file, watch_media_clock
from pycasp_apps.common.files import files_in
from pycasp_apps.common.pretrained import SEGMENTATION, SPEAKER, load, load_if_possible
from pycasp_apps.common.turns import with_clock
from pycasp_apps.diarization import hmm, neural, thesis
from pycasp_apps.diarization.channels import Method, diarize as diarize_separately
from pycasp_apps.diarization.recording import Models, Options, Regions, features_in, spans_of
from pycasp_apps.speech import microphones
from pycasp_apps.speech.frames import RATE, Decoding, Samples, Source, checked

METHODS = {"neural": neural.diarize, "hmm": hmm.diarize, "thesis": thesis.diarize}
CHANNELS = ("auto", "mix", "separate")
GMM_OPTIONS = ("components", "dim", "clusters")

_kept: ContextVar[bytearray | None] = ContextVar("samples", default=None)


def diarize(
    source: Source | Sequence[File],
    *,
    rate: int | None = None,
    speakers: int | None = None,
    min_speakers: int | None = None,
    max_speakers: int | None = None,
    speech: Regions | None = None,
    method: str | None = "auto",
    channels: str | int = "auto",
    track: int | None = None,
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

    `channels` is "auto", which notices channels or tracks that hold different people, "separate",
    "mix", or the number of one channel. `track` picks a sound track. Both count from 1. A list of
    files is one recording, with a file for each microphone. Files that plainly were not recorded
    together are a ValueError, unless `channels` says how to use them.
    """
    _check_counts(rate=rate, components=components, dim=dim, clusters=clusters, track=track)
    bounds = speaker_bounds(speakers, min_speakers, max_speakers, clusters)
    wants_networks = _wants_networks(method, components=components, dim=dim, clusters=clusters)
    spans = None if speech is None else spans_of(speech)
    sources, networks = _sources(source, rate, channels, track), Models(None, None)
    files = [each for each in sources if is_path_or_file(each) and features_in(each) is None]
    if len(files) < len(sources) and is_path_or_file(sources[0]):
        if method == "neural":
            raise ValueError("The neural method needs audio, not features. Use the hmm method.")
    elif wants_networks:
        for file in files:
            if isinstance(file, str | os.PathLike):
                Path(file).stat()  # A mistyped name should not cost a download.
        networks = networks_for(method, models)
    name = "neural" if networks.segmentation else "thesis" if method == "thesis" else "hmm"

    with watch_media_clock() as clock, _steps(progress) as begin, ExitStack() as stack:
        options = Options(*bounds, spans, networks, clusters, components, dim, progress, begin)
        if not files:
            return METHODS[name](sources[0], rate, options)
        from pycasp.io import as_seekable  # Its decoders are slow to import.

        files = [stack.enter_context(as_seekable(file)) for file in files]
        return _by_channels(files, channels, track, METHODS[name], options, clock)


def _by_channels(
    files: list[File],
    channels: str | int,
    track: int | None,
    method: Method,
    options: Options,
    clock: MediaClock,
) -> list[Turn]:
    """Each microphone by itself if they hold different people, and otherwise their mix."""
    channel = None if isinstance(channels, str) else channels
    is_main_mix = len(files) == 1 and track is None and channel is None
    heard = () if is_main_mix else microphones.chosen(files, track, channel)
    if channels in ("auto", "separate"):
        insist, progress = channels == "separate", options.progress
        blocks = microphones.mix_unless_separate(
            files, track, clock, insist=insist, progress=progress
        )
    else:
        blocks = microphones.mix(files, track, channel, options.progress)
    kept = _kept.get()
    try:
        decoding = Decoding(blocks if kept is None else _copied(blocks, kept))
        return with_clock(method(decoding, RATE, options), clock, heard)
    except microphones.SeparateError as error:
        found = error.separation
    if 1 < len(found.microphones) <= options.max_speakers:
        turns = diarize_separately(found, method, options)
        samples = None if kept is None else microphones.mean(found.samples)
    else:  # There is one, or fewer people were asked for.
        turns = method(samples := microphones.mean(found.samples), RATE, options)
    if kept is not None and samples is not None:
        kept[:] = samples.data
    return with_clock(turns, found.clock, found.microphones)


@contextmanager
def keeping_samples() -> Iterator[bytearray]:
    """Gives the float32 samples of the file that is diarized in this block, to save decoding it."""
    token = _kept.set(kept := bytearray())
    try:
        yield kept
    finally:
        _kept.reset(token)


def _copied(blocks: Iterator[Samples], kept: bytearray) -> Iterator[Samples]:
    for block in blocks:
        kept += block.data
        yield block


def _sources(source: Any, rate: int | None, channels: object, track: int | None) -> list[Source]:
    if channels not in CHANNELS and not (isinstance(channels, Integral) and int(channels) >= 1):
        raise ValueError(
            f"channels must be 'auto', 'mix', 'separate' or a number from 1, not {channels!r}."
        )
    sources: list[Source] = [checked(each, rate) for each in files_in(source) or [source]]
    is_plain = len(sources) == 1 and channels in ("auto", "mix") and track is None
    if not is_plain and not all(
        is_path_or_file(each) and features_in(each) is None for each in sources
    ):
        raise ValueError(
            "Channels, tracks and a file for each microphone need audio or video files, and not "
            "samples or features."
        )
    return sources


def load_models(*, required: bool = False) -> Models:
    """Find the networks, downloading them if need be.

    If the hub does not give one, this warns once and goes on without it, or raises PyCASPError if
    they are `required`. A model that is damaged, or was named and is missing, is always an error.
    """
    if required:
        return Models(load(SEGMENTATION), load(SPEAKER))
    fallback = "Using the hmm method, which is less accurate (choose it by name to skip this)."
    segmentation = load_if_possible(SEGMENTATION, fallback)
    # Without the first the second is of no use, but a mistake in naming it should still show.
    fallback = "Telling voices apart with GMMs, which is less accurate."
    speaker = load_if_possible(SPEAKER, fallback, may_download=segmentation is not None)
    return Models(segmentation, speaker)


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
    if method not in (*METHODS, "auto", None):
        raise ValueError(f"method must be 'auto', 'neural', 'hmm' or 'thesis', not {method!r}.")
    given = [name for name, value in gmm_options.items() if value is not None]
    if method == "neural" and given:
        raise ValueError(f"{given[0]} is for the hmm and thesis methods. Leave it out.")
    return method not in ("hmm", "thesis") and not given


def networks_for(method: str | None, given: Models | None) -> Models:
    if not _wants_networks(method):
        return Models(None, None)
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


@contextmanager
def _steps(shown: bool) -> Iterator[Callable[[str], None]]:
    """Gives a function that says on standard error which step has begun."""
    if not shown:
        yield lambda step: None
        return
    from tqdm import tqdm

    with ExitStack() as stack:  # The line starts with the first step, after the bar for reading.
        line = functools.cache(
            lambda: stack.enter_context(tqdm(bar_format="{desc} [{elapsed}]", leave=False))
        )
        yield lambda step: line().set_description_str(step)


def speaker_bounds(
    exact: int | None, low: int | None, high: int | None, clusters: int | None
) -> tuple[int, int]:
    _check_counts(speakers=exact, min_speakers=low, max_speakers=high)
    if exact and (low or high):
        raise ValueError("speakers is the exact number, so leave out min_ and max_speakers.")
    low, high = exact or low or 1, exact or high or sys.maxsize
    if low > high:
        raise ValueError(f"min_speakers, {low}, is more than max_speakers, {high}.")
    if clusters and clusters < low:
        raise ValueError(f"Merging {clusters} clusters cannot give {low} speakers. Add more.")
    return low, high


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and int(count) >= 1):
            raise ValueError(f"{name} must be a whole number, 1 or more, or None, not {count!r}.")
