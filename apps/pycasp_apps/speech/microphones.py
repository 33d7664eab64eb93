"""The channels, tracks and files of one recording, and which of them to listen to."""

import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import IO, NamedTuple

import numpy as np

from pycasp import PyCASPWarning
from pycasp.io import Clock, File, name_of, watched_clock
from pycasp_apps.speech import crosstalk
from pycasp_apps.speech.frames import HOP_SECONDS, RATE, Samples, log_spectra, sample_blocks
from pycasp_apps.speech.masks import Mask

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


LevelsByMicrophone = dict[Microphone, crosstalk.Levels]


class Separation(NamedTuple):
    """The microphones that have people of their own, with a row for each."""

    microphones: list[Microphone]
    samples: list[Samples]
    speech: Mask
    """The frames in which its own people speak."""
    loudness: crosstalk.Levels
    clock: Clock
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
    with watched_clock():  # Only the next reading is to count.
        levels = _levels(files, tracks, progress)

    def samples_of(microphones: Sequence[Microphone]) -> tuple[list[Samples], Clock]:
        damage.clear()
        with watched_clock() as clock:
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
    files: Sequence[File], track: int | None, clock: Clock, *, insist: bool, progress: bool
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

    def samples_of(microphones: Sequence[Microphone]) -> tuple[list[Samples], Clock]:
        if kept:
            return [kept[each] for each in microphones], clock
        with watched_clock():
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
    talks = [crosstalk.Talk.of(log_spectra(each, RATE).astype(np.float16)) for each in samples]
    clashes = [
        (*crosstalk.clashing_frames(a, b), j.file, k.file)
        for (j, a), (k, b) in itertools.combinations(zip(microphones, talks, strict=True), 2)
        if j.file != k.file
    ]
    for n_clashing, n_speech, j, k in sorted(clashes, reverse=True):
        if n_clashing <= crosstalk.MAX_CLASHING_SHARE * n_speech:
            continue
        names = f"{name_of(files[j])} and {name_of(files[k])}"
        advice = (
            f"they have different speech at once for {n_clashing * HOP_SECONDS:.0f} s of "
            f"{n_speech * HOP_SECONDS:.0f} s. Diarize separate recordings one by one: leave out "
            "--together (in Python, use pycasp.map). If they are of one event, make them start at "
            "the same moment. If people do talk at once, as with an interpreter, add --channels "
            'separate (in Python, channels="separate").'
        )
        if n_clashing > crosstalk.MAX_CLASHING_FRAMES:
            raise ValueError(f"{names} are not microphones of one recording: {advice}")
        if n_clashing > crosstalk.DOUBTFUL_CLASHING_FRAMES:
            message = f"{names} may not be microphones of one recording: {advice}"
            warnings.warn(message, PyCASPWarning, stacklevel=2)
            return


def _tracks(files: Sequence[File], track: int | None) -> list[Track]:
    from pycasp.io import sound_tracks

    numbers = ([track] if track else sound_tracks(file) for file in files)
    return [(n, number) for n, some in enumerate(numbers) for number in some]


def _distinct(
    levels: LevelsByMicrophone, insist: bool
) -> tuple[crosstalk.Levels, list[Microphone]]:
    """The levels as a table, and the microphones that are neither silent nor like a louder one."""
    table = np.full((len(levels), max(map(len, levels.values()))), 10 * np.log10(_SILENCE), "f")
    for row, level in zip(table, levels.values(), strict=True):
        row[: len(level)] = level
    least = _MIN_SEPARATION_IF_ASKED_DB if insist else crosstalk.MIN_SEPARATION_DB
    return table, [list(levels)[k] for k in crosstalk.distinct(table, _FRAMES_PER_SECOND, least)]


def _seem_alike(levels: LevelsByMicrophone, insist: bool) -> bool:
    """A guess from part of a recording, which changes only how soon the result comes."""
    if len(levels) < 2:
        return True
    table, distinct = _distinct(levels, insist)
    is_one_sided = len(levels) == 2 and np.ptp(table.max(axis=1)) > crosstalk.MIN_SEPARATION_DB
    return len(distinct) < 2 and not is_one_sided


def _among(
    levels: LevelsByMicrophone,
    main_track: Track,
    insist: bool,
    samples_of: Callable[[Sequence[Microphone]], tuple[list[Samples], Clock]],
) -> Separation | None:
    if not 1 < len(levels) <= MAX_MICROPHONES:
        return None
    table, candidates = _distinct(levels, insist)
    # The main track may have only silence or music, with all the speech on another.
    main = table[[each[:2] == main_track for each in levels]]
    if len(candidates) < (1 if crosstalk.is_silent(main, _FRAMES_PER_SECOND).all() else 2):
        return None

    samples, clock = samples_of(candidates)
    own = crosstalk.OwnSpeech([log_spectra(each, RATE).astype(np.float16) for each in samples])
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


def _dub(own: crosstalk.OwnSpeech, microphones: Sequence[Microphone]) -> Track | None:
    """A track that talks at the same times as an earlier one of its file."""
    by_track: dict[Track, Mask] = {}
    for microphone, mask in zip(microphones, own.masks, strict=True):
        by_track[microphone[:2]] = by_track.get(microphone[:2], mask) | mask
    for j, k in itertools.combinations(by_track, 2):
        if j[0] == k[0] and crosstalk.are_simultaneous(by_track[j], by_track[k]):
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
                    first_only.enter_context(watched_clock())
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
    name, k = name_of(files[microphone.file]), microphone.channel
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
