"""The microphones of one recording (its channels, tracks and files), and who is on which.

A first pass measures each channel's level ten times a second, to find those that differ. If two
or more do, a second pass aligns them and finds when each one's own speakers talk. Every microphone
also picks up the others' speakers, more faintly. That crosstalk, or leakage, is measured from the
recording itself, so gains do not matter. Its delay shows how far the microphones are out of step.
Levels are in dB, with a row for each microphone.
"""

import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import PyCASPWarning, io  # `io` imports its slow decoders at first use.
from pycasp.io import File, MediaClock, display_name, watch_media_clock
from pycasp_apps.speech.detector import MAX_PAUSE_FRAMES, speech_in, voice_activity
from pycasp_apps.speech.frames import (
    HOP,
    HOP_SECONDS,
    N_FILTERS,
    RATE,
    FilterBanks,
    Frames,
    Mask,
    Samples,
    dilated,
    log_spectra,
    runs,
    sample_blocks,
)

Levels = NDArray[np.float32]
_Track = tuple[int, int]
"""The `file` and `track` of a `Microphone`."""
_Block = tuple[Samples, int]
"""Samples and their rate."""

MAX_MICROPHONES = 32

# The separation of two microphones is the sum of the attenuations from each to the other. Voices
# that are panned by 6 dB in ordinary stereo have 12 dB, and people at one table with a microphone
# each have 20 dB or more. The second limit applies when the user asks for separate channels.
MIN_SEPARATION_DB, MIN_FORCED_SEPARATION_DB = 14.0, 4.0
# A sound is a microphone's own if it exceeds the leakage by this share of the separation.
MARGIN_SHARE, MAX_MARGIN_DB = 0.35, 12.0
ABOVE_FLOOR_DB = 6.0
LOUD_ABOVE_FLOOR_DB, LOUD_BELOW_PEAK_DB = 12.0, 25.0
ECHO_FRAMES, LEAD_FRAMES, DECAY_DB = 30, 3, 0.4  # Leakage lingers, and falls by DECAY_DB a frame.
MAX_LINE_DELAY_FRAMES = 60  # The latest that the echo of a telephone line is taken to come.
MAX_DELAY_FRAMES = 100 + MAX_LINE_DELAY_FRAMES  # Clocks may also differ by a second, either way.
# When both people talk, loud leakage in one direction looks like faint leakage in the other. In
# simulated rooms, such a false path had up to 0.2 of the true one's strength, and a real one 0.29
# or more.
MIN_RETURN_SHARE = 0.25
SAME_SOUND_CORRELATION = 0.7
# Shares of all the speech. People take turns, but a dub speaks whenever its original does.
MAX_SIMULTANEOUS, MAX_SHARED = 0.5, 0.4
MIN_SPEECH_FRAMES = 100

# Two microphones conflict while they have different speech at once. Unrelated recordings did so for
# 45% or more of their speech. In three hours of labelled meetings, debates and calls, no stretch in
# which the share passed a third had over 22 s of conflict, even with the files a second apart.
MAX_CONFLICT_SHARE, MAX_CONFLICT_FRAMES = 0.4, 2500
WARNING_CONFLICT_FRAMES = 500  # Less may be one interruption.
FOREGROUND_DB = 20.0  # Talk that is further below a microphone's loudest second is background.
# `_coherence` was at most 5.4 in 467 half-minutes of unrelated recordings, and 23 or more for two
# microphones in one simulated room, with noise 10 dB down. The peak in `_path` was at most 4.6 in
# 840 comparisons of unrelated recordings, and 20 or more for leakage at -30 dB.
SAME_SOUND_DEVIATIONS = 7.0
COMPARED_FRAMES, MAX_OFFSET_FRAMES = 3000, 1000

_FRAMES_PER_SECOND = 10  # In the first pass, which has to be cheap.
_OPENING_SECONDS = 20
_SILENCE = 1e-10  # A power.
_SMOOTHING_FRAMES = 5
_LOWEST_BAND = 2  # The bands below it hold hum and rumble.


class Microphone(NamedTuple):
    file: int
    """The file's place among the recording's files, from 0."""
    track: int
    """Tracks and channels count from 1."""
    channel: int | None
    """None stands for the mix of the track's channels."""


_LevelsByMicrophone = dict[Microphone, Levels]


class Separation(NamedTuple):
    """The microphones that have speakers of their own. Arrays have a row for each."""

    microphones: list[Microphone]
    samples: list[Samples]
    speech: Mask
    """The frames in which the microphone's own speakers talk."""
    loudness: Levels
    clock: MediaClock
    """The clock of the first file, with which the samples and frames are aligned."""


class SeparateError(Exception):
    """Abandons a mix, because its channels have turned out to hold different people."""

    def __init__(self, separation: Separation) -> None:
        self.separation = separation


def ignore(message: str) -> None:
    """Stands in for the warning of damage, when a file is read a second time."""


def separate(
    files: Sequence[File],
    track: int | None = None,
    *,
    force: bool = False,
    progress: io.Progress = False,
) -> Separation | None:
    """Find the microphones that hold different people.

    Returns None if the main track's mix should be used, as for mono, ordinary stereo or a dubbed
    film. With `force`, microphones are kept apart even if they are much alike, or always talk at
    once.
    """
    tracks, damage = _tracks(files, track), list[str]()
    with watch_media_clock():  # This pass must not add to the caller's clock.
        levels = _measure_levels(files, tracks, progress)

    def samples_of(microphones: Sequence[Microphone]) -> tuple[list[Samples], MediaClock]:
        damage.clear()
        with watch_media_clock() as clock:
            return read(files, microphones, progress=progress, warn=damage.append), clock

    if found := _find_separation(levels, tracks[0], force, samples_of):
        for message in damage:  # Otherwise the caller's own reading reports it.
            warnings.warn(message, PyCASPWarning, stacklevel=3)
    return found


def mix(
    files: Sequence[File], track: int | None, channel: int | None, progress: io.Progress
) -> Iterator[Samples]:
    """The mean of the `chosen` microphones once aligned, at `RATE` and a block at a time."""
    if len(files) == 1 and track is None and channel is None:
        return sample_blocks(files[0], None, progress)
    samples = mean(read(files, chosen(files, track, channel), progress=progress))
    return sample_blocks(samples, RATE, progress=False)


def mix_unless_separate(
    files: Sequence[File], track: int | None, clock: MediaClock, force: bool, progress: io.Progress
) -> Iterator[Samples]:
    """Like `mix`, but raises SeparateError at the end if `separate` would find anything.

    A file with one sound track is measured while it is decoded. Its mix is yielded at once for as
    long as its channels seem alike, and the rest waits in a temporary file. Channels that differ
    or are out of step from the start are kept in temporary files too, which saves decoding them
    again. `clock` is the one that the caller is watching. Without `force`, files that plainly were
    not recorded together are a ValueError.
    """
    if len(tracks := _tracks(files, track)) > 1:
        found = separate(files, track, force=force, progress=progress)
        if not found and len(files) == 1:
            yield from mix(files, track, None, progress)
            return
        used = found.microphones if found else chosen(files, track, None)
        rows = found.samples if found else read(files, used, progress=progress)
        if not force:
            _check_simultaneous(files, used, rows)
        if found:
            raise SeparateError(found)
        yield from sample_blocks(mean(rows), RATE, progress=False)
        return

    meter, opening, kept = _LevelMeter(tracks[0]), [], dict[Microphone, Samples]()
    rest = map(meter.add, io.stream_blocks(files[0], mono=False, progress=progress, track=track))
    while meter.is_needed and meter.seconds < _OPENING_SECONDS and (block := next(rest, None)):
        opening.append(block)
    blocks, early, is_shifted = itertools.chain(opening, rest), meter.levels(), False
    if len(early) == 2 and not (_seem_alike(early, force) and _seem_in_step(*early.values())):
        *copies, last = itertools.tee(blocks, 3)
        picked = [_select_channel(*each, files) for each in zip(copies, early, strict=True)]
        *channels, held = _spooled_in_step([*picked, io.mix_down(last)])
        kept, is_shifted = dict(zip(early, channels, strict=True)), _align(channels, list(early))
    else:
        mixed, judged = io.resample_stream(io.mix_down(blocks), RATE), 0.0
        for samples in mixed:
            yield samples
            if meter.seconds > 2 * judged:
                if not _seem_alike(meter.levels(), force):
                    break
                judged = meter.seconds
        held = spooled(mixed)

    def samples_of(microphones: Sequence[Microphone]) -> tuple[list[Samples], MediaClock]:
        if kept:
            return [kept[each] for each in microphones], clock
        with watch_media_clock():
            return read(files, microphones, progress=progress, warn=ignore), clock

    if found := _find_separation(meter.levels(), tracks[0], force, samples_of):
        raise SeparateError(found)
    yield from sample_blocks(mean(channels) if is_shifted else held, RATE, progress=False)


# Reading the samples.


def chosen(files: Sequence[File], track: int | None, channel: int | None) -> list[Microphone]:
    """One microphone for each file, on its main track unless another is named."""
    return [Microphone(n, track or io.sound_tracks(f)[0], channel) for n, f in enumerate(files)]


def read(
    files: Sequence[File],
    microphones: Sequence[Microphone],
    *,
    progress: io.Progress = False,
    warn: Callable[[str], object] | None = None,
) -> list[Samples]:
    """Each microphone's samples at `RATE`, aligned with the first file and all of one length.

    They are mapped from temporary files.
    """
    if microphones[0].file:  # The first file sets the time, even if its sound is not wanted.
        first = chosen(files[:1], None, None)
        return read(files, [*first, *microphones], progress=progress, warn=warn)[1:]
    with ExitStack() as stack:
        spools = [stack.enter_context(tempfile.TemporaryFile()) for _ in microphones]
        groups = itertools.groupby(microphones, lambda each: (*each[:2], each.channel is None))
        for k, ((n, track, mono), group) in enumerate(groups):  # Each track is decoded once.
            file, own = files[n], list(group)
            blocks = io.stream_blocks(file, mono=mono, progress=progress, track=track, warn=warn)
            copies = zip(itertools.tee(blocks, len(own)), own, strict=True)
            streams = [_select_channel(*each, files) for each in copies]
            # Only the first track may add to the caller's clock.
            with watch_media_clock() if k else nullcontext():
                _write_in_step(streams, [spools[microphones.index(each)] for each in own])
        samples = _memory_mapped(spools)
    _align(samples, microphones)
    return samples


def mean(microphones: Sequence[Samples]) -> Samples:
    """Average the arrays that `read` returned. The result overwrites the first."""
    first, *others = microphones
    for other in others:
        first += other
    first /= len(microphones)
    return first


def spooled(blocks: Iterable[Samples]) -> Samples:
    """Join the blocks in a temporary file, so that a long recording need not fit in memory."""
    with tempfile.TemporaryFile() as spool:
        spool.writelines(np.ascontiguousarray(block).data for block in blocks)
        return _memory_mapped([spool])[0]


def _tracks(files: Sequence[File], track: int | None) -> list[_Track]:
    numbers = ([track] if track else io.sound_tracks(file) for file in files)
    return [(n, number) for n, some in enumerate(numbers) for number in some]


def _spooled_in_step(streams: Sequence[Iterable[_Block]]) -> list[Samples]:
    with ExitStack() as stack:
        spools = [stack.enter_context(tempfile.TemporaryFile()) for _ in streams]
        _write_in_step(streams, spools)
        return _memory_mapped(spools)


def _write_in_step(streams: Sequence[Iterable[_Block]], spools: Sequence[IO[bytes]]) -> None:
    """Write the streams at `RATE`. They share a decoder, so none may get far ahead."""
    for blocks in zip(*(io.resample_stream(each, RATE) for each in streams), strict=True):
        for spool, block in zip(spools, blocks, strict=True):
            spool.write(block.data)


def _memory_mapped(spools: Sequence[IO[bytes]]) -> list[Samples]:
    """Map the files into memory, each padded with zeros to the length of the longest."""
    if not (size := max(spool.tell() for spool in spools)):
        return [np.empty(0, np.float32) for _ in spools]
    for spool in spools:
        spool.truncate(size)
    return [np.asarray(np.memmap(spool, np.float32, "r+")) for spool in spools]


def _select_channel(
    blocks: Iterable[_Block], microphone: Microphone, files: Sequence[File]
) -> Iterator[_Block]:
    """The microphone's channel of each block, or the whole block if it is a mix already."""
    name, k = display_name(files[microphone.file]), microphone.channel
    for place, (samples, rate) in enumerate(blocks):
        if k and k > samples.shape[1] and not place:
            raise ValueError(f"{name} has no channel {k}. It has {samples.shape[1]}.")
        # A broadcast may switch to fewer channels part of the way through.
        yield samples[:, (k - 1) % samples.shape[1]].copy() if k else samples, rate


# Finding the microphones that differ.


class _LevelMeter:
    """Measures each channel of a track ten times a second, as its blocks go by."""

    def __init__(self, track: _Track, n_tracks: int = 1) -> None:
        self.seconds, self.is_needed = 0.0, True
        self._track, self._n_tracks, self._n_channels = track, n_tracks, 0
        self._powers: list[Samples] = []

    def add(self, block: _Block) -> _Block:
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

    def levels(self) -> _LevelsByMicrophone:
        rows = 10 * np.log10(np.concatenate(self._powers).T + _SILENCE) if self._powers else ()
        return {Microphone(*self._track, k): row for k, row in enumerate(rows, 1)}


def _measure_levels(
    files: Sequence[File], tracks: Sequence[_Track], progress: io.Progress
) -> _LevelsByMicrophone:
    """The levels of every channel. A recording with only one channel is not read."""
    levels: _LevelsByMicrophone = {}
    for n, track in tracks:
        meter = _LevelMeter((n, track), len(tracks))
        blocks = io.stream_blocks(files[n], mono=False, progress=progress, track=track, warn=ignore)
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


def _levels_of(samples: Samples) -> Levels:
    """What `_LevelMeter` measures, for a microphone that has been read."""
    meter = _LevelMeter((0, 1), n_tracks=2)
    for block in sample_blocks(samples, RATE, progress=False):
        meter.add((block[:, None], RATE))
    (levels,) = meter.levels().values()
    return levels


def _find_separation(
    levels: _LevelsByMicrophone,
    main_track: _Track,
    force: bool,
    samples_of: Callable[[Sequence[Microphone]], tuple[list[Samples], MediaClock]],
) -> Separation | None:
    if not 1 < len(levels) <= MAX_MICROPHONES:
        return None
    table, candidates = _distinct(levels, force)
    # The main track may have only silence or music, with all the speech on another.
    main = table[[each[:2] == main_track for each in levels]]
    if len(candidates) < (least := 1 if _is_silent(main).all() else 2):
        return None

    samples, clock = samples_of(candidates)
    # Microphones with the same sound seem to differ for as long as they are out of step.
    aligned = dict(zip(candidates, samples, strict=True))
    _, candidates = _distinct({each: _levels_of(x) for each, x in aligned.items()}, force)
    if len(candidates) < least:
        return None
    samples = [aligned[each] for each in candidates]
    speech, loudness, n_shared = _own_speech(samples)
    kept = np.flatnonzero(speech.any(axis=1))
    if [candidates[k][:2] for k in kept] in ([], [main_track]):
        return None
    if not force and (dub := _dubbed_track(speech, candidates)):
        rest = {each: level for each, level in levels.items() if each[:2] != dub}
        return _find_separation(rest, main_track, force, samples_of)
    if not force and len(kept) > 1 and n_shared > MAX_SHARED * speech.any(axis=0).sum():
        return None  # It is ordinary stereo.
    microphones, samples = [candidates[k] for k in kept], [samples[k] for k in kept]
    return Separation(microphones, samples, speech[kept], loudness[kept], clock)


def _dubbed_track(speech: Mask, microphones: Sequence[Microphone]) -> _Track | None:
    """A track that has speech at the same times as an earlier one of its file."""
    by_track: dict[_Track, Mask] = {}
    for microphone, mask in zip(microphones, speech, strict=True):
        by_track[microphone[:2]] = by_track.get(microphone[:2], mask) | mask
    for (j, a), (k, b) in itertools.combinations(by_track.items(), 2):
        if j[0] == k[0] and (a & b).sum() > MAX_SIMULTANEOUS * (a | b).sum():
            return k
    return None


def _seem_alike(levels: _LevelsByMicrophone, force: bool) -> bool:
    """A guess from part of a recording. It changes how soon the result comes, and no more."""
    if len(levels) < 2:
        return True
    table, distinct = _distinct(levels, force)
    is_one_sided = len(levels) == 2 and np.ptp(table.max(axis=1)) > MIN_SEPARATION_DB
    return len(distinct) < 2 and not is_one_sided


def _seem_in_step(a: Levels, b: Levels) -> bool:
    """Whether two channels' levels rise and fall together. It is far cheaper than `_align`."""
    sums = np.correlate(np.diff(a, prepend=a[0]), np.diff(b, prepend=b[0]), "full")
    return bool(sums[len(a) - 1] == sums.max())


def _distinct(levels: _LevelsByMicrophone, force: bool) -> tuple[Levels, list[Microphone]]:
    """The levels as a table, and the microphones that are neither silent nor like a louder one."""
    table = np.full((len(levels), max(map(len, levels.values()))), 10 * np.log10(_SILENCE), "f")
    for row, level in zip(table, levels.values(), strict=True):
        row[: len(level)] = level
    least = MIN_FORCED_SEPARATION_DB if force else MIN_SEPARATION_DB
    leakage, is_silent, kept = _leakage(table, _FRAMES_PER_SECOND), _is_silent(table), list[int]()
    for k in np.argsort(-_peaks(table, _FRAMES_PER_SECOND), kind="stable").tolist():
        if not is_silent[k] and all(-leakage[j, k] - leakage[k, j] >= least for j in kept):
            kept.append(k)
    return table, [list(levels)[k] for k in sorted(kept)]


def _is_silent(levels: Levels) -> Mask:
    """Whether each microphone has only silence or steady noise."""
    return _peaks(levels, _FRAMES_PER_SECOND) < _floors(levels) + LOUD_ABOVE_FLOOR_DB


# Aligning microphones that are out of step.


class _Fingerprint(NamedTuple):
    """What is needed to find one microphone's sound in another, frame by frame."""

    signs: NDArray[np.int8]
    """(N, 40): the result of `_spectral_signs`."""
    loudness: Levels
    """The level, relative to that of the loudest second."""


class _Path(NamedTuple):
    """The way by which one microphone's speakers reach another microphone."""

    delay: int
    """In frames. It is negative if the leakage seems to come before its source."""
    strength: float
    """The correlation of the leakage with its source."""


_NO_PATH = _Path(0, 0.0)
_Paths = dict[tuple[int, int], _Path]


def _align(samples: Sequence[Samples], microphones: Sequence[Microphone]) -> bool:
    """Shift the samples in place to the first microphone's time, and say whether any moved.

    Each microphone is aligned with the one that it shares most sound with, along a maximum spanning
    tree (Prim, 1957), so it need not share any with the first.
    """
    if len(samples) < 2 or len(samples[0]) < MIN_SPEECH_FRAMES * HOP:
        return False
    paths = _paths([_fingerprint(log_spectra(each, RATE)) for each in samples])
    offsets = {0: 0}
    while pairs := [(j, k) for j, k in paths if j in offsets and k not in offsets]:
        j, k = max(pairs, key=lambda pair: paths[pair].strength + paths[pair[::-1]].strength)
        is_one_file = microphones[j].file == microphones[k].file
        offsets[k] = offsets[j] + _offset(paths[j, k], paths[k, j], is_one_file)
        if (n := offsets[k] * HOP) > 0:
            samples[k][:-n], samples[k][-n:] = samples[k][n:], 0
        elif n < 0:
            samples[k][-n:], samples[k][:-n] = samples[k][:n], 0
    return any(offsets.values())


def _offset(there: _Path, back: _Path, is_one_file: bool) -> int:
    """By how many frames a second microphone is late, from the paths to it and back from it.

    An offset adds to one path's delay what it takes from the other's, so half their difference is
    the offset, and an echo that is equally late both ways cancels. A single path could show either.
    The tracks of one file normally share a clock, so they stay in place if echoes explain them.
    """
    is_echo = all(-LEAD_FRAMES <= path.delay <= MAX_LINE_DELAY_FRAMES for path in (there, back))
    if is_one_file and is_echo:
        return 0
    return round((there.delay - back.delay) / (2 if there.strength and back.strength else 1))


def _fingerprint(spectra: FilterBanks | Frames) -> _Fingerprint:
    levels = _frame_levels(spectra)
    return _Fingerprint(_spectral_signs(spectra), levels - _peaks(levels[None], 100))


def _spectral_signs(spectra: FilterBanks | Frames) -> NDArray[np.int8]:
    """Whether each band rises more than the average. This survives another gain, filter or room."""
    changes = np.subtract(spectra, np.roll(spectra, _SMOOTHING_FRAMES, axis=0), dtype=np.float32)
    changes -= changes.mean(axis=1, keepdims=True)
    return np.sign(changes, out=changes).astype(np.int8)


def _paths(fingerprints: Sequence[_Fingerprint]) -> _Paths:
    """The path from each microphone to each other one."""
    paths = {}
    for (j, a), (k, b) in itertools.combinations(enumerate(fingerprints), 2):
        there, back = _path(a, b), _path(b, a)
        least = MIN_RETURN_SHARE * max(there.strength, back.strength)
        paths[j, k], paths[k, j] = (p if p.strength > least else _NO_PATH for p in (there, back))
    return paths


def _path(source: _Fingerprint, other: _Fingerprint) -> _Path:
    """Cross-correlate the fingerprints over the frames in which the source is the louder."""
    loud = np.flatnonzero(source.loudness > -LOUD_BELOW_PEAK_DB)
    loud = loud[:: len(loud) // COMPARED_FRAMES + 1]  # An hour then costs no more than a minute.
    lags = np.arange(-MAX_DELAY_FRAMES, MAX_DELAY_FRAMES + 1)
    heard = (loud + lags[:, None]) % len(other.signs)
    is_own = source.loudness[loud] >= other.loudness[heard]
    products = np.einsum("fb,lfb->lf", source.signs[loud], other.signs.take(heard, axis=0))
    sums = (products * is_own).sum(axis=1) / N_FILTERS
    sums -= np.median(sums)
    best = sums.argmax()
    n_own = max(is_own[best].sum(), 1)
    # Digital silence hides how much the sums vary by chance: at least as much as random signs do.
    if _deviations(sums, np.sqrt(n_own / N_FILTERS)) < SAME_SOUND_DEVIATIONS:
        return _NO_PATH
    return _Path(int(lags[best]), float(sums[best] / n_own))


def _deviations(correlations: NDArray[np.float64], least_deviation: float = 1) -> float:
    """The peak of a cross-correlation, in robust standard deviations of its other values."""
    return float(correlations.max() / max(1.48 * np.median(abs(correlations)), least_deviation))


# Telling a microphone's own speech from crosstalk.


def _own_speech(samples: Sequence[Samples]) -> tuple[Mask, Levels, int]:
    """When each microphone's own speakers talk, from samples that are all of one length.

    Also returns each one's loudness, and how many frames of speech two microphones shared.
    """
    spectra = [log_spectra(each, RATE).astype(np.float16) for each in samples]
    levels = np.array([_frame_levels(each) for each in spectra])
    loudness = levels - _peaks(levels, 100)[:, None]
    paths = _paths([_fingerprint(each) for each in spectra])
    masks, n_shared = np.empty(levels.shape, bool), 0
    for k, is_own in enumerate(_above_leakage(levels, paths)):
        activity = voice_activity(spectra[k])
        activity.logits[~is_own] = -np.inf
        masks[k] = speech_in(activity).turns
    # A loud echo, or the speech of someone who sits between two microphones, goes to just one.
    for j, k in itertools.combinations(range(len(spectra)), 2):
        lags = {0, paths[j, k].delay, -paths[k, j].delay}
        for start, stop in runs(masks[j] & masks[k]).tolist():
            both = np.arange(start, stop)
            sources = (spectra[j].take(both - lag, axis=0, mode="clip") for lag in lags)
            if any(_correlation(x, spectra[k][both]) > SAME_SOUND_CORRELATION for x in sources):
                lead = np.median(loudness[k, both] - loudness[j, both])
                masks[j if lead > ABOVE_FLOOR_DB else k, both] = False
                n_shared += stop - start
    masks[masks.sum(axis=1) < MIN_SPEECH_FRAMES] = False
    return masks, loudness, n_shared


def _above_leakage(levels: Levels, paths: _Paths) -> Mask:
    thresholds = np.broadcast_to(_floors(levels)[:, None] + ABOVE_FLOOR_DB, levels.shape).copy()
    for j, k in itertools.permutations(range(len(levels)), 2):
        source = _delayed(levels[j], paths[j, k].delay)
        (_, leakage), (back, _) = _leakage(np.array([source, levels[k]]), 100)
        margin = np.clip(MARGIN_SHARE * -(leakage + back), 0, MAX_MARGIN_DB)
        for lag in range(-LEAD_FRAMES, ECHO_FRAMES + 1):
            threshold = _delayed(source, lag) + (leakage + margin - DECAY_DB * max(lag, 0))
            np.maximum(thresholds[k], threshold, out=thresholds[k])
    return levels > thresholds


def _leakage(levels: Levels, frames_per_second: int) -> Levels:
    """[j, k]: how much louder k is than j, when j's own speakers talk."""
    peaks, floors = _peaks(levels, frames_per_second), _floors(levels)
    is_loud = levels > np.maximum(floors + LOUD_ABOVE_FLOOR_DB, peaks - LOUD_BELOW_PEAK_DB)[:, None]
    leakage = peaks - peaks[:, None]
    for j, k in itertools.permutations(range(len(levels)), 2):
        differences = (levels[k] - levels[j])[is_loud[j]]
        if len(own := differences[differences < leakage[j, k]]) >= frames_per_second / 2:
            leakage[j, k] = np.median(own)
    return leakage


def _delayed(values: Levels, lag: int) -> Levels:
    return np.pad(values, (max(lag, 0), max(-lag, 0)), "edge")[max(-lag, 0) :][: len(values)]


def _peaks(levels: Levels, frames_per_second: int) -> Levels:
    """The level of the loudest second, which even someone who says little can reach."""
    return np.sort(levels, axis=1)[:, -min(frames_per_second, levels.shape[1] // 4 + 1)]


def _floors(levels: Levels) -> Levels:
    return np.asarray(np.quantile(levels, 0.03, axis=-1), np.float32)


def _frame_levels(spectra: FilterBanks | Frames) -> Levels:
    power = np.exp(spectra[:, _LOWEST_BAND:], dtype=np.float32).sum(axis=1)
    smooth = np.convolve(power, np.ones(_SMOOTHING_FRAMES, np.float32))
    return np.asarray(10 * np.log10(smooth[_SMOOTHING_FRAMES // 2 :][: len(power)]))


def _correlation(a: FilterBanks, b: FilterBanks) -> float:
    """How alike the bands change over time. Each microphone's frequency response cancels."""
    x, y = (each - each.mean(axis=0, dtype=np.float32) for each in (a, b))
    return float((x * y).sum() / (np.linalg.norm(x) * np.linalg.norm(y) + 1e-9))


# Checking that separate files are of one event.


def _check_simultaneous(
    files: Sequence[File], microphones: Sequence[Microphone], samples: Sequence[Samples]
) -> None:
    """Refuse unrelated files. Microphones at one event have the same sound, or take turns."""
    if len({each.file for each in microphones}) < 2:
        return
    foregrounds = [_foreground(each) for each in samples]
    conflicts = [
        (*_conflicting_frames(*a, *b), j.file, k.file)
        for (j, a), (k, b) in itertools.combinations(zip(microphones, foregrounds, strict=True), 2)
        if j.file != k.file
    ]
    for n_conflicting, n_speech, j, k in sorted(conflicts, reverse=True):
        if n_conflicting <= MAX_CONFLICT_SHARE * n_speech:
            continue
        names = f"{display_name(files[j])} and {display_name(files[k])}"
        advice = (
            f"they have different speech at once for {n_conflicting * HOP_SECONDS:.0f} s of "
            f"{n_speech * HOP_SECONDS:.0f} s. Diarize separate recordings one by one: leave out "
            "--together (in Python, use pycasp.map). If they are of one event, make them start at "
            "the same moment. If people do talk at once, as with an interpreter, add --channels "
            'separate (in Python, channels="separate").'
        )
        if n_conflicting > MAX_CONFLICT_FRAMES:
            raise ValueError(f"{names} are not microphones of one recording: {advice}")
        if n_conflicting > WARNING_CONFLICT_FRAMES:
            message = f"{names} may not be microphones of one recording: {advice}"
            warnings.warn(message, PyCASPWarning, stacklevel=2)
            return


def _foreground(samples: Samples) -> tuple[FilterBanks, Mask]:
    """A microphone's spectra, and its speech that is not faint. A short file's padding is cut."""
    spectra = log_spectra(samples, RATE).astype(np.float16)
    spectra = spectra[: np.flatnonzero(np.ptp(spectra, axis=1)).max(initial=0) + 1]
    activity = voice_activity(spectra)
    if (speech := speech_in(activity).turns).any():
        (peak,) = _peaks(activity.decibels[None, speech], 100)
        speech = speech & dilated(activity.decibels > peak - FOREGROUND_DB, MAX_PAUSE_FRAMES)
    return spectra, speech


def _conflicting_frames(a: FilterBanks, in_a: Mask, b: FilterBanks, in_b: Mask) -> tuple[int, int]:
    """Count the frames in which both have speech that differs, and in which either has speech."""
    n_frames = min(len(a), len(b))
    x, y = in_a[:n_frames], in_b[:n_frames]
    edges = np.linspace(0, n_frames, max(n_frames // COMPARED_FRAMES, 1) + 1, dtype=int)
    n_conflicting = sum(
        int(count)
        for part in map(slice, edges, edges[1:])
        if (count := (x[part] & y[part]).sum()) >= MIN_SPEECH_FRAMES
        and _coherence(a[part], b[part]) < SAME_SOUND_DEVIATIONS
    )
    return n_conflicting, int((x | y).sum())


def _coherence(a: FilterBanks, b: FilterBanks) -> float:
    """The peak of the cross-correlation of two sounds, in deviations of its other values."""
    x, y = (np.fft.rfft(_spectral_signs(each).T, 2 * COMPARED_FRAMES) for each in (a, b))
    sums = np.fft.irfft((x * y.conj()).sum(axis=0))
    reach = min(MAX_OFFSET_FRAMES, len(a) // 2)
    return _deviations(sums[np.arange(-reach, reach + 1)])
