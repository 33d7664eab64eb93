"""The channels, tracks and files of one recording, and which of them to listen to."""

import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import PyCASPWarning
from pycasp.io import File, MediaClock, display_name, watch_media_clock
from pycasp_apps.speech.detector import MAX_PAUSE_FRAMES, speech_in, voice_activity
from pycasp_apps.speech.frames import (
    HOP_SECONDS,
    RATE,
    FilterBanks,
    Mask,
    Samples,
    log_spectra,
    runs,
    sample_blocks,
    widened,
)

# JOINED from crosstalk.py:
# Whether some microphones hold different people, and when each one's own people speak.
#
# Every microphone also hears the others' speakers, but more faintly. That leakage is measured from
# the recording itself, so that gains do not matter. Levels are in dB, with a row for each
# microphone.

Levels = NDArray[np.float32]

# The separation of two microphones is their two leakages together. Voices that are panned by 6 dB
# in ordinary stereo have 12 dB, and people at one table with a microphone each have 20 dB or more.
MIN_SEPARATION_DB = 14.0
# A sound is a microphone's own if it passes what leaks in by this share of the separation.
MARGIN_SHARE, MAX_MARGIN_DB = 0.35, 12.0
ABOVE_FLOOR_DB = 6.0
LOUD_ABOVE_FLOOR_DB, LOUD_BELOW_PEAK_DB = 12.0, 25.0
ECHO_FRAMES, LEAD_FRAMES, DECAY_DB = 30, 3, 0.4  # Leakage lingers, and falls so much in a frame.
MAX_DELAY_FRAMES = 60
SAME_SOUND = 0.7  # A correlation of spectra.
# Shares of all the speech. People take turns, but a dub goes on whenever its original does.
MAX_SIMULTANEOUS, MAX_SHARED = 0.5, 0.4
MIN_SPEECH_FRAMES = 100

# Different speech at once, as a share of two microphones' speech. Unrelated recordings came to 0.45
# or more. In three hours of labelled meetings, debates and calls, no stretch with over a third had
# more than 22 s of it, whoever shared a microphone, and even a second out of step.
MAX_CLASHING_SHARE, MAX_CLASHING_FRAMES = 0.4, 2500
DOUBTFUL_CLASHING_FRAMES = 500  # Less is one interruption.
FOREGROUND_DB = 20.0  # Below a microphone's loudest second. Fainter talk is in the background.
# The peak of `_coherence`. It was at most 5.4 in 467 half-minutes of unrelated recordings, and 23
# or more for two microphones in one simulated room, with noise 10 dB down.
SAME_SOUND_DEVIATIONS = 7.0
COMPARED_FRAMES, MAX_OFFSET_FRAMES = 3000, 1000

_SMOOTHING_FRAMES = 5
_LOWEST_BAND = 2  # Below it are hum and rumble.


def distinct(levels: Levels, frames_per_second: int, min_separation: float) -> list[int]:
    """The microphones that are not silent, nor much the same as a louder one."""
    leakage, peaks = _leakage(levels, frames_per_second), _peaks(levels, frames_per_second)
    silent, kept = is_silent(levels, frames_per_second), list[int]()
    for k in np.argsort(-peaks, kind="stable").tolist():
        if not silent[k] and all(-leakage[j, k] - leakage[k, j] >= min_separation for j in kept):
            kept.append(k)
    return sorted(kept)


def is_silent(levels: Levels, frames_per_second: int) -> Mask:
    """Or has only steady noise."""
    return _peaks(levels, frames_per_second) < _floors(levels) + LOUD_ABOVE_FLOOR_DB


def are_simultaneous(a: Mask, b: Mask) -> bool:
    return bool((a & b).sum() > MAX_SIMULTANEOUS * (a | b).sum())


class Talk(NamedTuple):
    """What one microphone hears, up to the end of its file."""

    spectra: FilterBanks
    foreground: Mask
    """Its speech, without any that is faint."""

    @classmethod
    def of(cls, spectra: FilterBanks) -> "Talk":
        """The digital silence that pads a shorter file is left out."""
        spectra = spectra[: np.flatnonzero(np.ptp(spectra, axis=1)).max(initial=0) + 1]
        activity = voice_activity(spectra)
        if (speech := speech_in(activity).turns).any():
            (peak,) = _peaks(activity.decibels[None, speech], 100)
            speech = speech & widened(activity.decibels > peak - FOREGROUND_DB, MAX_PAUSE_FRAMES)
        return cls(spectra, speech)


def clashing_frames(a: Talk, b: Talk) -> tuple[int, int]:
    """In how many frames two microphones have different speech at once, and in how many any."""
    n_frames = min(len(a.spectra), len(b.spectra))
    x, y = a.foreground[:n_frames], b.foreground[:n_frames]
    edges = np.linspace(0, n_frames, max(n_frames // COMPARED_FRAMES, 1) + 1, dtype=int)
    n_clashing = sum(
        int(count)
        for part in map(slice, edges, edges[1:])
        if (count := (x[part] & y[part]).sum()) >= MIN_SPEECH_FRAMES
        and _coherence(a.spectra[part], b.spectra[part]) < SAME_SOUND_DEVIATIONS
    )
    return n_clashing, int((x | y).sum())


def _coherence(a: FilterBanks, b: FilterBanks) -> float:
    """How far the likeness of two sounds at their best offset stands out from that at others.

    It compares how the spectrum's shape changes, which survives another gain, colour or room.
    """
    transforms = []
    for spectra in (a, b):
        changes = spectra[_SMOOTHING_FRAMES:].astype(np.float32) - spectra[:-_SMOOTHING_FRAMES]
        signs = np.sign(changes - changes.mean(axis=1, keepdims=True))
        transforms.append(np.fft.rfft(signs.T, 2 * COMPARED_FRAMES))
    sums = np.fft.irfft((transforms[0] * transforms[1].conj()).sum(axis=0))
    reach = min(MAX_OFFSET_FRAMES, len(a) // 2)
    sums = sums[np.arange(-reach, reach + 1)]
    deviation = 1.48 * np.median(abs(sums))  # That of a Gaussian, whatever the peak's height.
    return float(sums.max() / max(deviation, 1))


class OwnSpeech:
    """From the log spectra of each microphone, which are of one length."""

    def __init__(self, spectra: Sequence[FilterBanks]) -> None:
        levels = np.array([_level(each) for each in spectra])
        self.loudness = levels - _peaks(levels, 100)[:, None]
        masks = []
        for each, is_own in zip(spectra, _above_leakage(levels), strict=True):
            activity = voice_activity(each)
            activity.odds[~is_own] = -np.inf
            masks.append(speech_in(activity).turns)
        self.masks: Mask = np.array(masks)
        """(microphones, frames)."""
        self._n_shared = 0
        for pair in itertools.combinations(range(len(spectra)), 2):
            self._settle_shared(spectra, *pair)
        self.masks[self.masks.sum(axis=1) < MIN_SPEECH_FRAMES] = False

    def is_mostly_shared(self) -> bool:
        """Whether so much speech is on two microphones alike that they are ordinary stereo."""
        return bool(self._n_shared > MAX_SHARED * self.masks.any(axis=0).sum())

    def _settle_shared(self, spectra: Sequence[FilterBanks], j: int, k: int) -> None:
        """Someone who sits between two microphones is loud in both, and is left to one of them."""
        for start, stop in runs(self.masks[j] & self.masks[k]).tolist():
            both = slice(start, stop)
            if _correlation(spectra[j][both], spectra[k][both]) > SAME_SOUND:
                lead = np.median(self.loudness[k, both] - self.loudness[j, both])
                self.masks[j if lead > ABOVE_FLOOR_DB else k, both] = False
                self._n_shared += stop - start


def _above_leakage(levels: Levels) -> Mask:
    bars = np.broadcast_to(_floors(levels)[:, None] + ABOVE_FLOOR_DB, levels.shape).copy()
    for j, k in itertools.permutations(range(len(levels)), 2):
        source = _delayed(levels[j], _delay(levels[j], levels[k]))
        (_, leakage), (back, _) = _leakage(np.array([source, levels[k]]), 100)
        margin = np.clip(MARGIN_SHARE * -(leakage + back), 0, MAX_MARGIN_DB)
        for lag in range(-LEAD_FRAMES, ECHO_FRAMES + 1):
            bar = _delayed(source, lag) + (leakage + margin - DECAY_DB * max(lag, 0))
            np.maximum(bars[k], bar, out=bars[k])
    return levels > bars


def _delay(source: Levels, other: Levels) -> int:
    """The frames by which the source's sounds reach the other later, as over a telephone line."""
    rises, later = np.diff(source).clip(0, 10), np.diff(other).clip(0, 10)
    rises *= (source - source.max() > other - other.max())[1:]
    return max(range(MAX_DELAY_FRAMES + 1), key=lambda lag: np.mean(_delayed(rises, lag) * later))


def _delayed(values: Levels, lag: int) -> Levels:
    return np.pad(values, (max(lag, 0), max(-lag, 0)), "edge")[max(-lag, 0) :][: len(values)]


def _leakage(levels: Levels, frames_per_second: int) -> Levels:
    """[j, k]: how much louder k is than j, when j's own people speak."""
    peaks, floors = _peaks(levels, frames_per_second), _floors(levels)
    is_loud = levels > np.maximum(floors + LOUD_ABOVE_FLOOR_DB, peaks - LOUD_BELOW_PEAK_DB)[:, None]
    leakage = peaks - peaks[:, None]
    for j, k in itertools.permutations(range(len(levels)), 2):
        differences = (levels[k] - levels[j])[is_loud[j]]
        if len(own := differences[differences < leakage[j, k]]) >= frames_per_second / 2:
            leakage[j, k] = np.median(own)
    return leakage


def _peaks(levels: Levels, frames_per_second: int) -> Levels:
    """The level of the loudest second, which even someone who says little can reach."""
    return np.sort(levels, axis=1)[:, -min(frames_per_second, levels.shape[1] // 4 + 1)]


def _floors(levels: Levels) -> Levels:
    return np.asarray(np.quantile(levels, 0.03, axis=-1), np.float32)


def _level(spectra: FilterBanks) -> Levels:
    power = np.exp(spectra[:, _LOWEST_BAND:], dtype=np.float32).sum(axis=1)
    smooth = np.convolve(power, np.ones(_SMOOTHING_FRAMES, np.float32))
    return np.asarray(10 * np.log10(smooth[_SMOOTHING_FRAMES // 2 :][: len(power)]))


def _correlation(a: FilterBanks, b: FilterBanks) -> float:
    """Of how the bands change over time, whatever the microphones' own colours."""
    x, y = (each - each.mean(axis=0, dtype=np.float32) for each in (a, b))
    return float((x * y).sum() / (np.linalg.norm(x) * np.linalg.norm(y) + 1e-9))


# JOINED from microphones.py:
# The channels, tracks and files of one recording, and which of them to listen to.

Warn = Callable[[str], object]
"""What is told of damage, in place of a warning."""
Track = tuple[int, int]
"""The first two fields of a `Microphone`."""
Block = tuple[Samples, int]
"""Samples and their rate."""

MAX_MICROPHONES = 32

_FRAMES_PER_SECOND = 10  # In the first look, which has to be cheap.
_OPENING_SECONDS = 20
_SILENCE = 1e-10  # A power.
_MIN_SEPARATION_IF_ASKED_DB = 4.0


class Microphone(NamedTuple):
    file: int
    """Its place among the recording's files."""
    track: int
    """From 1, as are channels."""
    channel: int | None
    """None is the track's mix."""


LevelsByMicrophone = dict[Microphone, Levels]


class Separation(NamedTuple):
    """The microphones that have people of their own, with a row for each."""

    microphones: list[Microphone]
    samples: list[Samples]
    speech: Mask
    """The frames in which its own people speak."""
    loudness: Levels
    clock: MediaClock
    """That of the first."""


def ignore(message: str) -> None:
    """For a file that is read more than once."""


class SeparateError(Exception):
    """A mix is abandoned, since its channels have turned out to hold different people."""

    def __init__(self, separation: Separation) -> None:
        self.separation = separation


def separate(
    files: Sequence[File], track: int | None = None, *, insist: bool = False, progress: bool = False
) -> Separation | None:
    """None if the main track's mix is the thing to hear, as in mono, ordinary stereo or a dub.

    With `insist`, microphones are kept apart even if they are much alike, or always talk at once.
    """
    tracks, damage = _tracks(files, track), list[str]()
    with watch_media_clock():  # Only the next reading is to count.
        levels = _levels(files, tracks, progress)

    def samples_of(microphones: Sequence[Microphone]) -> tuple[list[Samples], MediaClock]:
        damage.clear()
        with watch_media_clock() as clock:
            return read(files, microphones, progress=progress, warn=damage.append), clock

    if found := _among(levels, tracks[0], insist, samples_of):
        for message in damage:  # Otherwise the next reading tells of it.
            warnings.warn(message, PyCASPWarning, stacklevel=3)
    return found


def mix(
    files: Sequence[File], track: int | None, channel: int | None, progress: bool
) -> Iterator[Samples]:
    """The mean of what is `chosen`, at `RATE` and a block at a time."""
    if len(files) == 1 and track is None and channel is None:
        return sample_blocks(files[0], None, progress)
    samples = mean(read(files, chosen(files, track, channel), progress=progress))
    return sample_blocks(samples, RATE, progress=False)


def mix_unless_separate(
    files: Sequence[File], track: int | None, clock: MediaClock, *, insist: bool, progress: bool
) -> Iterator[Samples]:
    """The same, but it raises SeparateError at the end if `separate` would have found anything.

    A lone sound track is judged while it is decoded. Its mix is given at once for as long as its
    channels seem alike, and the rest waits in a temporary file. If they differ from the start, they
    are kept there too. `clock` is the one that the caller is watching. Without `insist`, files
    that plainly were not recorded together are a ValueError.
    """
    from pycasp.io import mix_down, resample_stream, stream_blocks

    if len(tracks := _tracks(files, track)) > 1:
        found = separate(files, track, insist=insist, progress=progress)
        if not found and len(files) == 1:
            yield from mix(files, track, None, progress)
            return
        heard = found.microphones if found else chosen(files, track, None)
        rows = found.samples if found else read(files, heard, progress=progress)
        if not insist:
            _check_simultaneous(files, heard, rows)
        if found:
            raise SeparateError(found)
        yield from sample_blocks(mean(rows), RATE, progress=False)
        return

    meter, opening, kept = _Meter(tracks[0]), [], dict[Microphone, Samples]()
    rest = map(meter.add, stream_blocks(files[0], mono=False, progress=progress, track=track))
    while meter.is_needed and meter.seconds < _OPENING_SECONDS and (block := next(rest, None)):
        opening.append(block)
    blocks, early = itertools.chain(opening, rest), meter.levels()
    if len(early) == 2 and not _seem_alike(early, insist):
        *copies, last = itertools.tee(blocks, 3)
        picked = [_picked(*each, files) for each in zip(copies, early, strict=True)]
        *channels, held = _spooled_in_step([*picked, mix_down(last)])
        kept = dict(zip(early, channels, strict=True))
    else:
        mixed, judged = resample_stream(mix_down(blocks), RATE), 0.0
        for samples in mixed:
            yield samples
            if meter.seconds > 2 * judged:
                if not _seem_alike(meter.levels(), insist):
                    break
                judged = meter.seconds
        held = spooled(mixed)

    def samples_of(microphones: Sequence[Microphone]) -> tuple[list[Samples], MediaClock]:
        if kept:
            return [kept[each] for each in microphones], clock
        with watch_media_clock():
            return read(files, microphones, progress=progress, warn=ignore), clock

    if found := _among(meter.levels(), tracks[0], insist, samples_of):
        raise SeparateError(found)
    yield from sample_blocks(held, RATE, progress=False)


def _check_simultaneous(
    files: Sequence[File], microphones: Sequence[Microphone], samples: Sequence[Samples]
) -> None:
    """Microphones that record one event either hear the same sound or take turns."""
    if len({each.file for each in microphones}) < 2:
        return
    talks = [Talk.of(log_spectra(each, RATE).astype(np.float16)) for each in samples]
    clashes = [
        (*clashing_frames(a, b), j.file, k.file)
        for (j, a), (k, b) in itertools.combinations(zip(microphones, talks, strict=True), 2)
        if j.file != k.file
    ]
    for n_clashing, n_speech, j, k in sorted(clashes, reverse=True):
        if n_clashing <= MAX_CLASHING_SHARE * n_speech:
            continue
        names = f"{display_name(files[j])} and {display_name(files[k])}"
        advice = (
            f"they have different speech at once for {n_clashing * HOP_SECONDS:.0f} s of "
            f"{n_speech * HOP_SECONDS:.0f} s. Diarize separate recordings one by one: leave out "
            "--together (in Python, use pycasp.map). If they are of one event, make them start at "
            "the same moment. If people do talk at once, as with an interpreter, add --channels "
            'separate (in Python, channels="separate").'
        )
        if n_clashing > MAX_CLASHING_FRAMES:
            raise ValueError(f"{names} are not microphones of one recording: {advice}")
        if n_clashing > DOUBTFUL_CLASHING_FRAMES:
            message = f"{names} may not be microphones of one recording: {advice}"
            warnings.warn(message, PyCASPWarning, stacklevel=2)
            return


def _tracks(files: Sequence[File], track: int | None) -> list[Track]:
    from pycasp.io import sound_tracks

    numbers = ([track] if track else sound_tracks(file) for file in files)
    return [(n, number) for n, some in enumerate(numbers) for number in some]


def _distinct(levels: LevelsByMicrophone, insist: bool) -> tuple[Levels, list[Microphone]]:
    """The levels as a table, and the microphones that are neither silent nor like a louder one."""
    table = np.full((len(levels), max(map(len, levels.values()))), 10 * np.log10(_SILENCE), "f")
    for row, level in zip(table, levels.values(), strict=True):
        row[: len(level)] = level
    least = _MIN_SEPARATION_IF_ASKED_DB if insist else MIN_SEPARATION_DB
    return table, [list(levels)[k] for k in distinct(table, _FRAMES_PER_SECOND, least)]


def _seem_alike(levels: LevelsByMicrophone, insist: bool) -> bool:
    """A guess from part of a recording, which changes only how soon the result comes."""
    if len(levels) < 2:
        return True
    table, distinct = _distinct(levels, insist)
    is_one_sided = len(levels) == 2 and np.ptp(table.max(axis=1)) > MIN_SEPARATION_DB
    return len(distinct) < 2 and not is_one_sided


def _among(
    levels: LevelsByMicrophone,
    main_track: Track,
    insist: bool,
    samples_of: Callable[[Sequence[Microphone]], tuple[list[Samples], MediaClock]],
) -> Separation | None:
    if not 1 < len(levels) <= MAX_MICROPHONES:
        return None
    table, candidates = _distinct(levels, insist)
    # The main track may have only silence or music, with all the speech on another.
    main = table[[each[:2] == main_track for each in levels]]
    if len(candidates) < (1 if is_silent(main, _FRAMES_PER_SECOND).all() else 2):
        return None

    samples, clock = samples_of(candidates)
    own = OwnSpeech([log_spectra(each, RATE).astype(np.float16) for each in samples])
    kept = np.flatnonzero(own.masks.any(axis=1))
    if [candidates[k][:2] for k in kept] in ([], [main_track]):
        return None
    if not insist and (dub := _dub(own, candidates)):
        rest = {each: level for each, level in levels.items() if each[:2] != dub}
        return _among(rest, main_track, insist, samples_of)
    if not insist and len(kept) > 1 and own.is_mostly_shared():
        return None
    microphones, samples = [candidates[k] for k in kept], [samples[k] for k in kept]
    return Separation(microphones, samples, own.masks[kept], own.loudness[kept], clock)


def _dub(own: OwnSpeech, microphones: Sequence[Microphone]) -> Track | None:
    """A track that talks at the same times as an earlier one of its file."""
    by_track: dict[Track, Mask] = {}
    for microphone, mask in zip(microphones, own.masks, strict=True):
        by_track[microphone[:2]] = by_track.get(microphone[:2], mask) | mask
    for j, k in itertools.combinations(by_track, 2):
        if j[0] == k[0] and are_simultaneous(by_track[j], by_track[k]):
            return k
    return None


def chosen(files: Sequence[File], track: int | None, channel: int | None) -> list[Microphone]:
    """One for each file, on its main track unless another is named."""
    from pycasp.io import sound_tracks

    return [Microphone(n, track or sound_tracks(file)[0], channel) for n, file in enumerate(files)]


def read(
    files: Sequence[File],
    microphones: Sequence[Microphone],
    *,
    progress: bool = False,
    warn: Warn | None = None,
) -> list[Samples]:
    """Each one's samples at `RATE`, all of one length. They lie in temporary files."""
    from pycasp.io import stream_blocks

    with ExitStack() as stack:
        spools = [stack.enter_context(tempfile.TemporaryFile()) for _ in microphones]
        groups = itertools.groupby(microphones, lambda each: (*each[:2], each.channel is None))
        for k, ((n, track, mono), group) in enumerate(groups):  # Each track is decoded once.
            with ExitStack() as first_only:
                if k:  # The caller may be watching the first one's clock.
                    first_only.enter_context(watch_media_clock())
                own = list(group)
                blocks = stream_blocks(
                    files[n], mono=mono, progress=progress, track=track, warn=warn
                )
                copies = zip(itertools.tee(blocks, len(own)), own, strict=True)
                _write_in_step(
                    [_picked(*each, files) for each in copies],
                    [spools[microphones.index(each)] for each in own],
                )
        return _mapped(spools)


def mean(microphones: Sequence[Samples]) -> Samples:
    """Of what `read` gave, in the place of the first."""
    first, *others = microphones
    for other in others:
        first += other
    first /= len(microphones)
    return first


def spooled(blocks: Iterable[Samples]) -> Samples:
    """Joined in a temporary file, so that a long recording need not fit in memory."""
    with tempfile.TemporaryFile() as spool:
        spool.writelines(np.ascontiguousarray(block).data for block in blocks)
        return _mapped([spool])[0]


def _spooled_in_step(streams: Sequence[Iterable[Block]]) -> list[Samples]:
    with ExitStack() as stack:
        spools = [stack.enter_context(tempfile.TemporaryFile()) for _ in streams]
        _write_in_step(streams, spools)
        return _mapped(spools)


def _write_in_step(streams: Sequence[Iterable[Block]], spools: Sequence[IO[bytes]]) -> None:
    """At `RATE`. They come from one decoder, so none may get far ahead of the others."""
    from pycasp.io import resample_stream

    for blocks in zip(*(resample_stream(each, RATE) for each in streams), strict=True):
        for spool, block in zip(spools, blocks, strict=True):
            spool.write(block.data)


def _mapped(spools: Sequence[IO[bytes]]) -> list[Samples]:
    """All as long as the longest, with zeros to make that up."""
    if not (size := max(spool.tell() for spool in spools)):
        return [np.empty(0, np.float32) for _ in spools]
    for spool in spools:
        spool.truncate(size)
    return [np.asarray(np.memmap(spool, np.float32, "r+")) for spool in spools]


def _picked(
    blocks: Iterable[Block], microphone: Microphone, files: Sequence[File]
) -> Iterator[Block]:
    """Its channel, unless it is a mix already."""
    name, k = display_name(files[microphone.file]), microphone.channel
    for place, (samples, rate) in enumerate(blocks):
        if k and k > samples.shape[1] and not place:
            raise ValueError(f"{name} has no channel {k}. It has {samples.shape[1]}.")
        # A broadcast may go over to fewer channels.
        yield samples[:, (k - 1) % samples.shape[1]].copy() if k else samples, rate


class _Meter:
    """Measures each channel of a track ten times a second, as its blocks go by."""

    def __init__(self, track: Track, n_tracks: int = 1) -> None:
        self.seconds, self.is_needed = 0.0, True
        self._track, self._n_tracks, self._n_channels = track, n_tracks, 0
        self._powers: list[Samples] = []

    def add(self, block: Block) -> Block:
        samples, rate = block
        n = self._n_channels = self._n_channels or samples.shape[1]
        self.is_needed = 1 < n * self._n_tracks <= MAX_MICROPHONES
        before, self.seconds = self.seconds, self.seconds + len(samples) / rate
        n_frames = int(self.seconds * _FRAMES_PER_SECOND) - int(before * _FRAMES_PER_SECOND)
        if self.is_needed:
            some = samples[:: max(rate // 8000, 1), np.arange(n) % samples.shape[1]]
            if 0 < n_frames <= len(some):
                frames = some[: len(some) // n_frames * n_frames].T.clip(-1e6, 1e6, order="C")
                self._powers.append(frames.reshape(n, n_frames, -1).var(axis=2).T)
        return block

    def levels(self) -> LevelsByMicrophone:
        rows = 10 * np.log10(np.concatenate(self._powers).T + _SILENCE) if self._powers else ()
        return {Microphone(*self._track, k): row for k, row in enumerate(rows, 1)}


def _levels(files: Sequence[File], tracks: Sequence[Track], progress: bool) -> LevelsByMicrophone:
    """Of every channel. A lone one is not read."""
    from pycasp.io import stream_blocks

    levels: LevelsByMicrophone = {}
    for n, track in tracks:
        meter = _Meter((n, track), len(tracks))
        blocks = stream_blocks(files[n], mono=False, progress=progress, track=track, warn=ignore)
        try:
            for block in blocks:
                meter.add(block)
                if not meter.is_needed:
                    return {}
        except OSError:
            # A spare track may never have been recorded on.
            if meter.seconds or track == next(number for file, number in tracks if file == n):
                raise
        levels |= meter.levels()
    return levels
