"""`diarize`: it checks the arguments, and runs a method on the mix or on each microphone.

If the microphones hold different people, each one's own speech is diarized by itself, since two
people may share one. Voices on different microphones are different people, unless they sound so
alike that one must have moved.
"""

import functools
import itertools
import math
import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pycasp import Turn, io, thread_count  # `io` imports its slow decoders at first use.
from pycasp.io import (
    Diarization,
    File,
    MediaClock,
    Progress,
    is_hdfs,
    is_path_or_file,
    watch_media_clock,
)
from pycasp_apps.common.files import files_in
from pycasp_apps.common.turns import with_clock
from pycasp_apps.diarization import thesis
from pycasp_apps.speech import hmm, microphones, neural
from pycasp_apps.speech.detector import given_speech
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES
from pycasp_apps.speech.frames import (
    HOP,
    RATE,
    Decoding,
    Doubles,
    Mask,
    Samples,
    Source,
    bridged,
    checked_source,
    frames_in,
    log_spectra,
    mask_of,
    runs,
    sample_blocks,
    start_seconds,
)
from pycasp_apps.speech.linking import odds_of_one_person
from pycasp_apps.speech.methods import (
    DIM,
    MIN_FRAMES_PER_SPEAKER,
    Method,
    Models,
    Options,
    Person,
    Spans,
    SpeechFeatures,
    features_in,
    load_models,
    overlapping_turns,
)
from pycasp_apps.speech.microphones import Separation

if TYPE_CHECKING:
    from pycasp_apps.verification.verifier import Verifier

_Regions = Iterable[tuple[float, float] | Turn]

_CHANNELS = ("auto", "mix", "separate")
_MAX_FILES_SAMPLED = 32
_SECONDS_WORTH_WORKERS = 3600  # They take a second to start.
_MAX_WORKERS = 8  # Each has its own copy of the networks, and its own share of any card.
_GMM_OPTIONS = ("components", "dim", "clusters")


@dataclass
class Sound:
    """What was read of a recording, for a caller who would otherwise have to decode it again."""

    mix: bytearray = field(default_factory=bytearray)
    separation: Separation | None = None
    given: tuple[Source, int | None] | None = None
    """The source and its rate, if it was not a file of sound."""

    def samples(self) -> Samples:
        """The mix, at `RATE`."""
        if self.separation is not None:
            return microphones.mean(self.separation.samples)
        if self.given is not None:
            return np.concatenate([np.empty(0, np.float32), *sample_blocks(*self.given, False)])
        return np.frombuffer(self.mix, np.float32)


_kept: ContextVar[Sound | None] = ContextVar("sound", default=None)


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
    known: "str | os.PathLike[str] | Verifier | None" = None,
    false_accept: float = 0.01,
    progress: Progress = False,
) -> Diarization:
    """Who spoke when in an audio, video or feature file, or in samples at `rate` Hz.

    Returns turns in order of their starts, with speakers named `speaker_1`, `speaker_2`, ... as
    they first speak; a recording without speech gives none. `speakers` is their number, if it is
    known. `speech`, as (start, end) in seconds, takes the place of speech detection. With the
    networks, the list's `confidences` give the probability that each turn's speaker is right.

    `method` is "neural", whose turns may overlap, or "hmm" or "thesis", which need no download.
    "auto" is "neural" if that can run. `models` are its networks, by default from `load_models`.
    The other two start from `clusters` clusters, with `components` Gaussians over `dim` features.

    `channels` is "auto", which notices channels or tracks that hold different people, "separate",
    "mix", or the number of one channel. `track` picks a sound track. Both count from 1. A list of
    files is one recording, with a file for each microphone. Files that plainly were not recorded
    together are a ValueError, unless `channels` says how to use them. Samples may
    have several channels, along either axis.

    `known` is a store of enrolled speakers, who then get their names. `false_accept` is the share
    of strangers who may wrongly get one. `progress` may be a function, which is called with the
    name of a step and the share of it that is done.
    """
    _check_counts(rate=rate, components=components, dim=dim, clusters=clusters, track=track)
    bounds = speaker_bounds(speakers, min_speakers, max_speakers, clusters)
    wants_networks = _wants_networks(method, components=components, dim=dim, clusters=clusters)
    spans = None if speech is None else _checked_spans(speech)
    verifier = None if known is None else verifier_of(known, false_accept)

    with ExitStack() as stack:
        source, rate = stack.enter_context(_channels_in_a_file(source, rate, channels))
        source, files = _checked_sources(source, rate, channels, track)
        networks = Models(None, None)
        if wants_networks:
            networks = _networks_for_source(source, files, method, models)
            seconds = len(source) / (rate or RATE) if isinstance(source, np.ndarray) else 0
            networks = networks.expecting(seconds + max(stated_seconds(files), default=0))
        run: Method = neural.diarize if networks.segmentation else hmm.diarize
        if method == "thesis":
            run = thesis.diarize

        report = stack.enter_context(_progress_line(progress))
        options = Options(*bounds, spans, networks, clusters, components, dim, progress, report)
        sound = None if verifier is None else stack.enter_context(keeping_sound())
        turns = _diarize(source, rate, files, channels, track, run, options)
        if verifier is None or sound is None:
            return turns
        return verifier.name_turns(sound.samples(), turns, RATE, false_accept)


def read(
    source: Source | Sequence[File],
    *,
    rate: int | None = None,
    channels: str | int = "auto",
    track: int | None = None,
    progress: Progress = False,
) -> None:
    """Only read the recording as `diarize` would, for `keeping_sound`."""

    def listen(sound: Source, rate: int | None, options: Options) -> list[Turn]:
        deque(sound.blocks if isinstance(sound, Decoding) else (), 0)
        return []

    with _channels_in_a_file(source, rate, channels) as (given, rate):
        first, files = _checked_sources(given, rate, channels, track)
        _diarize(first, rate, files, channels, track, listen, Options(1, 1, progress=progress))


def _diarize(
    source: Source,
    rate: int | None,
    files: list[File],
    channels: str | int,
    track: int | None,
    method: Method,
    options: Options,
) -> Diarization:
    if not files:
        if (sound := _kept.get()) is not None:
            sound.given = source, rate
        return Diarization.of(method(source, rate, options))
    with watch_media_clock() as clock, ExitStack() as stack:
        files = [stack.enter_context(io.as_seekable(file)) for file in files]
        return _diarize_files(files, channels, track, method, options, clock)


def verifier_of(known: "str | os.PathLike[str] | Verifier", false_accept: float) -> "Verifier":
    """Everyone who is enrolled in a store. The rate is checked now, before any slow work."""
    from pycasp_apps.verification import gallery, verifier  # Slow to import.

    verifier.impostor_quantile(false_accept)
    if isinstance(known, verifier.Verifier):
        return known
    if not isinstance(known, str | os.PathLike):
        raise ValueError(f"known must be the path of a speaker store, not {known!r}.")
    return gallery.Gallery(Path(known)).everyone()


@contextmanager
def _channels_in_a_file(
    source: Any, rate: int | None, channels: object
) -> Iterator[tuple[Any, int | None]]:
    """Samples with several channels go into a file, where they are treated as any file's are."""
    shape: Sequence[int] = getattr(source, "shape", ())
    if len(shape) != 2 or (min(shape) < 2 and channels in ("auto", "mix")):
        yield source, rate
        return
    if min(shape) > microphones.MAX_MICROPHONES:
        raise ValueError(
            f"An array of shape {tuple(shape)} is not samples, which have at most "
            f"{microphones.MAX_MICROPHONES} channels. To diarize features, save them with np.save."
        )
    import soundfile

    rows = np.asarray(source).T if shape[0] > shape[1] else np.asarray(source)
    samples = np.column_stack([np.asarray(checked_source(row, rate)) for row in rows])
    samples /= max(samples.max(), -samples.min(), 1)
    with tempfile.TemporaryDirectory(prefix="pycasp-") as folder:
        soundfile.write(path := Path(folder, "samples"), samples, rate, "FLOAT", format="RF64")
        del samples
        yield path, None


def _diarize_files(
    files: list[File],
    channels: str | int,
    track: int | None,
    method: Method,
    options: Options,
    clock: MediaClock,
) -> Diarization:
    """Diarize each microphone by itself if they hold different people, and else their mix."""
    channel = None if isinstance(channels, str) else channels
    is_main_mix = len(files) == 1 and track is None and channel is None
    used = () if is_main_mix else microphones.chosen(files, track, channel)
    force, progress = channels == "separate", options.progress
    if channels in ("auto", "separate"):
        blocks = microphones.mix_unless_separate(files, track, clock, force, progress)
    else:
        blocks = microphones.mix(files, track, channel, progress)
    kept = _kept.get()
    try:
        decoding = Decoding(blocks if kept is None else _copied(blocks, kept.mix))
        return with_clock(method(decoding, RATE, options), clock, used)
    except microphones.SeparateError as error:
        found = error.separation
    if kept is not None:
        kept.mix, kept.separation = bytearray(), found
    if 1 < len(found.microphones) <= options.max_speakers:
        turns = _diarize_separately(found, method, options)
    else:  # Only one microphone has speech, or there are more than the speakers allowed.
        turns = method(microphones.mean(found.samples), RATE, options)
    return with_clock(turns, found.clock, found.microphones)


@contextmanager
def keeping_sound() -> Iterator[Sound]:
    """Collect the sound of the recording that is diarized in this block."""
    token = _kept.set(sound := _kept.get() or Sound())
    try:
        yield sound
    finally:
        _kept.reset(token)


def _copied(blocks: Iterator[Samples], kept: bytearray) -> Iterator[Samples]:
    for block in blocks:
        kept += block.data
        yield block


@contextmanager
def _progress_line(progress: Progress) -> Iterator[Callable[[str, float], object]]:
    """Yield the caller's function, or one that shows on standard error which step has begun."""
    if callable(progress) or not progress:
        yield progress or (lambda step, done: None)
        return
    from tqdm import tqdm

    with ExitStack() as stack:  # The line starts with the first step, after the bar for reading.
        line = functools.cache(
            lambda: stack.enter_context(tqdm(bar_format="{desc} [{elapsed}]", leave=False))
        )
        yield lambda step, done: line().set_description_str(step)


# Microphones that hold different people.

CONTEXT_FRAMES = 25  # What a method gets on each side of the speech.
# Without the speaker network, voices are compared by the hmm method's d'. It was up to 2 between
# most speakers' first and second halves, and about 4 between one speaker's chat and dictation. Most
# microphones have one person, so it takes a higher d' than usual to show a second.
SAME_PERSON_D_PRIME, SECOND_PERSON_D_PRIME = 2.0, 4.5
MAX_OVERLAP_OF_ONE_PERSON = 0.02
PIECES_COMPARED = 30


class _Voice(NamedTuple):
    """Some speech on one microphone: at first all of it, and later one person's."""

    samples: Samples
    """All of the microphone's samples."""
    frames: Mask
    person: Person | None = None
    """What the fitted model says of this speech, if the networks have heard it."""


def _diarize_separately(separation: Separation, method: Method, options: Options) -> list[Turn]:
    speech = separation.speech
    if options.speech is not None:
        speech = _assign_given_speech(frames_in(options.speech, speech.shape[1]), separation)
    whole = [voice for voice in map(_Voice, separation.samples, speech) if voice.frames.any()]
    voices = _diarize_each(whole, method, options.feasible(int(speech.sum())))
    return overlapping_turns(_link_across_microphones(voices, options), options)


def _assign_given_speech(given: Mask, separation: Separation) -> Mask:
    """Share out exactly the given speech. What no microphone claims goes to the loudest."""
    speech = separation.speech & given
    for start, stop in runs(given & ~speech.any(axis=0)).tolist():
        around = slice(max(start - 1, 0), stop + 1)
        neighbours = speech[:, around].any(axis=1)
        loudness = separation.loudness[:, start:stop].mean(axis=1)
        speech[np.lexsort([loudness, neighbours])[-1], start:stop] = True
    return speech


def _diarize_each(whole: list[_Voice], method: Method, options: Options) -> list[_Voice]:
    """Diarize each microphone. The counts in `options` hold for all of them together."""

    def exactly(k: int, count: int) -> list[_Voice]:
        exact = options._replace(min_speakers=count, max_speakers=count)
        return _diarize_one(whole[k], method, exact)

    free = options._replace(min_speakers=1, max_speakers=options.max_speakers - len(whole) + 1)
    found = [_diarize_one(each, method, free) for each in whole]
    if options.models.segmentation is None:
        found = list(map(_merge_similar, found))
    while sum(map(len, found)) > options.max_speakers:  # The one who says least goes first.
        shared = (k for k, own in enumerate(found) if len(own) > 1)
        k = min(shared, key=lambda k: min(voice.frames.sum() for voice in found[k]))
        found[k] = exactly(k, len(found[k]) - 1)
    for _ in range(options.min_speakers - sum(map(len, found))):
        k = max(range(len(found)), key=lambda k: whole[k].frames.sum() / len(found[k]))
        found[k] = exactly(k, len(found[k]) + 1)
    return list(itertools.chain(*found))


def _diarize_one(whole: _Voice, method: Method, options: Options) -> list[_Voice]:
    """Find the people on one microphone. The time in which others talk is cut out first."""
    is_alone = options.max_speakers == 1 or whole.frames.sum() < 2 * MIN_FRAMES_PER_SPEAKER
    if is_alone and options.models.segmentation is None:
        return [whole]
    padded = (runs(whole.frames) + np.array([-1, 1]) * CONTEXT_FRAMES).clip(0, len(whole.frames))
    parts = bridged(padded, 0)
    kept = mask_of(parts, len(whole.frames))
    excerpts = (whole.samples[a * HOP : (b + 2 * (b == parts.max())) * HOP] for a, b in parts)
    samples = microphones.spooled(excerpts)
    speech = [(start_seconds(a), start_seconds(b)) for a, b in runs(whole.frames[kept]).tolist()]
    turns, voices = Diarization.of(method(samples, RATE, options._replace(speech=speech))), []
    for speaker in dict.fromkeys(turn.speaker for turn in turns):
        talk, own = np.zeros(len(kept), np.float32), np.zeros(kept.sum(), np.float32)
        for turn, confidence in zip(turns, turns.confidences or [1] * len(turns), strict=True):
            if turn.speaker == speaker:
                own[frames_in([turn], len(own))] = confidence
        talk[kept] = own
        person = Person(talk, turns.voices.get(speaker)) if turns.confidences else None
        voices.append(_Voice(whole.samples, talk > 0, person))
    return voices or [whole]


def _merge_similar(voices: list[_Voice]) -> list[_Voice]:
    """Merge one microphone's voices until GMMs tell them clearly apart."""
    while len(voices) > 1:
        apart = _d_primes(voices)
        j, k = sorted(divmod(int(apart.argmin()), len(voices)))
        if apart[j, k] >= SECOND_PERSON_D_PRIME:
            break
        voices[j] = voices[j]._replace(frames=voices[j].frames | voices.pop(k).frames)
    return voices


def _link_across_microphones(voices: list[_Voice], options: Options) -> list[Person]:
    """Each person's speech, on whichever microphones they spoke."""
    kind = bool if options.models.segmentation is None else np.float32
    people = {k: x.person or Person(x.frames.astype(kind)) for k, x in enumerate(voices)}

    def margin(j: int, k: int) -> float:
        """It is positive if the two are one person."""
        if voices[j].samples is voices[k].samples or not _could_be_one(
            voices[j].frames, voices[k].frames
        ):
            return -math.inf
        a, b = people[j].voice, people[k].voice
        if a is None or b is None:
            return float(SAME_PERSON_D_PRIME - _d_primes([voices[j], voices[k]])[0, 1])
        return float(odds_of_one_person(a[None], b[None])[0])

    margins = {pair: margin(*pair) for pair in itertools.combinations(people, 2)}
    for j, k in sorted(margins, key=margins.__getitem__, reverse=True):
        if margins[j, k] > 0 and j in people and k in people and len(people) > options.min_speakers:
            (talk, a), (more, b) = people[j], people.pop(k)
            people[j] = Person(np.maximum(talk, more), None if a is None or b is None else a + b)
    return list(people.values())


def _could_be_one(a: Mask, b: Mask) -> bool:
    least = min(a.sum(), b.sum())
    return bool(least >= EMBEDDED_FRAMES and (a & b).sum() <= MAX_OVERLAP_OF_ONE_PERSON * least)


def _excerpts(voice: _Voice) -> Samples:
    """Join excerpts from all over the speech."""
    rows = np.flatnonzero(voice.frames)
    pieces = np.array_split(rows, max(len(rows) // EMBEDDED_FRAMES, 1))
    rows = np.concatenate(pieces[:: -(-len(pieces) // PIECES_COMPARED)])
    return voice.samples[: len(voice.frames) * HOP].reshape(-1, HOP)[rows].ravel()


def _d_primes(voices: list[_Voice]) -> Doubles:
    parts = []
    for voice in voices:
        samples = _excerpts(voice)
        spectra = log_spectra(np.resize(samples, max(len(samples), RATE)), RATE)
        speech = given_speech(spectra, np.ones(len(spectra), bool))
        cepstra = SpeechFeatures.of_spectra(spectra, speech).frames
        parts.append(np.resize(cepstra, (len(cepstra) + -len(cepstra) % hmm.BLOCK_FRAMES, DIM)))
    frames = hmm.whitened(np.concatenate(parts))
    labels = np.arange(len(parts)).repeat([len(part) // hmm.BLOCK_FRAMES for part in parts])
    scores = hmm.Blocks(frames, hmm.ubm_for(frames)).held_out_scores(labels)
    return hmm.d_primes(scores, labels) + np.diag(np.full(len(voices), np.inf))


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
    """Load the models and any store once for `pycasp.map`, so that no worker has to find them."""
    method, options = keywords.get("method"), {name: keywords.get(name) for name in _GMM_OPTIONS}
    loaded: dict[str, Any] = {}
    if keywords.get("known") is not None:
        loaded["known"] = verifier_of(keywords["known"], keywords.get("false_accept", 0.01))
    are_wanted = not keywords.get("models") and _wants_networks(method, **options)
    if are_wanted and any(map(_may_be_audio, sources)):
        loaded["models"] = load_models(required=method == "neural").expecting(
            sum(stated_seconds(sources))
        )
    return loaded


def stated_seconds(sources: Sequence[Any]) -> list[float]:
    """About how long each is, going by a sample. Only files on a disk count."""
    lengths, step = list[float](), len(sources) // _MAX_FILES_SAMPLED + 1
    for source in sources[::step]:
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):  # noqa: PTH113
            with suppress(OSError):  # `diarize` will report it.
                lengths += [io.stated_seconds(source)] * step
    return lengths


def workers_for(sources: Sequence[Any]) -> int:
    """How many of these to diarize at once, in processes of their own.

    Python's share of one recording cannot keep many cores busy, nor a card. But a long recording
    must not be left with one core while the other workers wait.
    """
    if (total := sum(lengths := stated_seconds(sources))) < _SECONDS_WORTH_WORKERS:
        return 1
    return min(round(total / max(lengths)), thread_count(), _MAX_WORKERS)


diarize.prepare_map = prepare_map  # type: ignore[attr-defined]


def _wants_networks(method: str | None, **gmm_options: int | None) -> bool:
    if method not in ("auto", "neural", "hmm", "thesis", None):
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
