"""`diarize`: it checks the arguments, chooses a method, and looks for separate microphones."""

import functools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from numbers import Integral
from pathlib import Path
from typing import Any

from pycasp import Turn
from pycasp.io import File, MediaClock, is_hdfs, is_path_or_file, watch_media_clock
from pycasp_apps.common.files import files_in
from pycasp_apps.common.turns import with_clock
from pycasp_apps.diarization import thesis
from pycasp_apps.diarization.channels import diarize_separately
from pycasp_apps.speech import hmm, microphones, neural
from pycasp_apps.speech.frames import RATE, Decoding, Samples, Source, checked_source
from pycasp_apps.speech.methods import Method, Models, Options, Spans, features_in, load_models

_Regions = Iterable[tuple[float, float] | Turn]

_METHODS = ("auto", "neural", "hmm", "thesis")
_CHANNELS = ("auto", "mix", "separate")
_GMM_OPTIONS = ("components", "dim", "clusters")

_kept: ContextVar[bytearray | None] = ContextVar("samples", default=None)


def diarize(
    source: Source | Sequence[File],
    *,
    rate: int | None = None,
    speakers: int | None = None,
    min_speakers: int | None = None,
    max_speakers: int | None = None,
    speech: _Regions | None = None,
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
    spans = None if speech is None else _checked_spans(speech)
    source, files = _checked_sources(source, rate, channels, track)

    networks = Models(None, None)
    if wants_networks:
        networks = _networks_for_source(source, files, method, models)
    run = _choose_method(method, networks)

    with watch_media_clock() as clock, _progress_line(progress) as begin, ExitStack() as stack:
        options = Options(*bounds, spans, networks, clusters, components, dim, progress, begin)
        if not files:
            return run(source, rate, options)
        from pycasp.io import as_seekable  # The decoders are slow to import.

        files = [stack.enter_context(as_seekable(file)) for file in files]
        return _diarize_files(files, channels, track, run, options, clock)


def _choose_method(method: str | None, networks: Models) -> Method:
    if method == "thesis":
        return thesis.diarize
    return neural.diarize if networks.segmentation else hmm.diarize


def _diarize_files(
    files: list[File],
    channels: str | int,
    track: int | None,
    method: Method,
    options: Options,
    clock: MediaClock,
) -> list[Turn]:
    """Diarize each microphone by itself if they hold different people, and else their mix."""
    channel = None if isinstance(channels, str) else channels
    is_main_mix = len(files) == 1 and track is None and channel is None
    used = () if is_main_mix else microphones.chosen(files, track, channel)
    if channels in ("auto", "separate"):
        force, progress = channels == "separate", options.progress
        blocks = microphones.mix_unless_separate(
            files, track, clock, force=force, progress=progress
        )
    else:
        blocks = microphones.mix(files, track, channel, options.progress)
    kept = _kept.get()
    try:
        decoding = Decoding(blocks if kept is None else _copied(blocks, kept))
        return with_clock(method(decoding, RATE, options), clock, used)
    except microphones.SeparateError as error:
        found = error.separation
    if 1 < len(found.microphones) <= options.max_speakers:
        turns = diarize_separately(found, method, options)
        samples = None if kept is None else microphones.mean(found.samples)
    else:  # Only one microphone has speech, or there are more than the speakers allowed.
        turns = method(samples := microphones.mean(found.samples), RATE, options)
    if kept is not None and samples is not None:
        kept[:] = samples.data
    return with_clock(turns, found.clock, found.microphones)


@contextmanager
def keeping_samples() -> Iterator[bytearray]:
    """Collect the float32 samples of the file that is diarized in this block.

    A caller that needs them afterwards is spared decoding the file again.
    """
    token = _kept.set(kept := bytearray())
    try:
        yield kept
    finally:
        _kept.reset(token)


def _copied(blocks: Iterator[Samples], kept: bytearray) -> Iterator[Samples]:
    for block in blocks:
        kept += block.data
        yield block


@contextmanager
def _progress_line(shown: bool) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows on standard error which step has begun."""
    if not shown:
        yield lambda step: None
        return
    from tqdm import tqdm

    with ExitStack() as stack:  # The line starts with the first step, after the bar for reading.
        line = functools.cache(
            lambda: stack.enter_context(tqdm(bar_format="{desc} [{elapsed}]", leave=False))
        )
        yield lambda step: line().set_description_str(step)


# The networks.


def _networks_for_source(
    source: Source, audio_files: list[File], method: str | None, given: Models | None
) -> Models:
    if is_path_or_file(source) and not audio_files:
        if method == "neural":
            raise ValueError("The neural method needs audio, not features. Use the hmm method.")
        return Models(None, None)
    for file in audio_files:
        if isinstance(file, str | os.PathLike):
            Path(file).stat()  # A mistyped name should not cost a download.
    return networks_for(method, given)


def networks_for(method: str | None, given: Models | None) -> Models:
    """The networks that a method needs: those that were given, or else `load_models`'s."""
    if not _wants_networks(method):
        return Models(None, None)
    if not isinstance(given, Models | None):
        raise ValueError(f"models must be what load_models() returns, not {given!r}.")
    if given is None or (method == "neural" and None in given):
        return load_models(required=method == "neural")
    return given


def prepare_map(sources: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Load the models once for `pycasp.map`, so that no worker has to find them."""
    method, options = keywords.get("method"), {name: keywords.get(name) for name in _GMM_OPTIONS}
    if keywords.get("models") or not _wants_networks(method, **options):
        return {}
    if not any(map(_may_be_audio, sources)):
        return {}
    return {"models": load_models(required=method == "neural")}


diarize.prepare_map = prepare_map  # type: ignore[attr-defined]


def _wants_networks(method: str | None, **gmm_options: int | None) -> bool:
    if method not in (*_METHODS, None):
        raise ValueError(f"method must be 'auto', 'neural', 'hmm' or 'thesis', not {method!r}.")
    given = [name for name, value in gmm_options.items() if value is not None]
    if method == "neural" and given:
        raise ValueError(f"{given[0]} is for the hmm and thesis methods. Leave it out.")
    return method not in ("hmm", "thesis") and not given


def _may_be_audio(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike) or is_hdfs(source):
        return True
    try:
        return Path(source).exists() and features_in(source) is None
    except (OSError, ValueError):  # `diarize` will report it.
        return False


# The checks of the arguments.


def _checked_sources(
    source: Any, rate: int | None, channels: object, track: int | None
) -> tuple[Source, list[File]]:
    """The first source, and all the audio files. Samples and features have no such files."""
    if channels not in _CHANNELS and not (isinstance(channels, Integral) and int(channels) >= 1):
        raise ValueError(
            f"channels must be 'auto', 'mix', 'separate' or a number from 1, not {channels!r}."
        )
    sources: list[Source] = [checked_source(each, rate) for each in files_in(source) or [source]]
    is_plain = len(sources) == 1 and channels in ("auto", "mix") and track is None
    files = [each for each in sources if is_path_or_file(each) and features_in(each) is None]
    if not is_plain and len(files) < len(sources):
        raise ValueError(
            "Channels, tracks and a file for each microphone need audio or video files, and not "
            "samples or features."
        )
    return sources[0], files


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


def _checked_spans(regions: _Regions) -> Spans:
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
