"""The channels, tracks and files of one recording, and which of them to listen to."""

import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import IO, NamedTuple

import numpy as np

from pycasp import PyCASPWarning
from pycasp_apps.common.clock import Clock, watched_clock
from pycasp_apps.common.files import File, name_of
from pycasp_apps.speech import crosstalk
from pycasp_apps.speech.frames import RATE, Samples, log_spectra
from pycasp_apps.speech.masks import Mask

Warn = Callable[[str], object]
"""What is told of damage, in place of a warning."""
Track = tuple[int, int]
"""The first two fields of a `Microphone`."""

MAX_MICROPHONES = 32

_FRAMES_PER_SECOND = 10  # In the first look, which has to be cheap.
_SILENCE = 1e-10  # A power.
_MIN_SEPARATION_IF_ASKED_DB = 4.0


class Microphone(NamedTuple):
    file: int
    """Its place among the recording's files."""
    track: int
    """From 1, as are channels."""
    channel: int | None
    """None is the track's mix."""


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


def separate(
    files: Sequence[File], track: int | None = None, *, insist: bool = False, progress: bool = False
) -> Separation | None:
    """None if the main track's mix is the thing to hear, as in mono, ordinary stereo or a dub.

    With `insist`, microphones are kept apart even if they are much alike, or always talk at once.
    """
    from pycasp_apps.common import media

    tracks = [
        (n, number)
        for n, file in enumerate(files)
        for number in ([track] if track else media.sound_tracks(file))
    ]
    with watched_clock():  # Only the next reading is to count.
        levels = _levels(files, tracks, progress)
    return _among(files, levels, tracks[0], insist, progress)


def _among(
    files: Sequence[File],
    levels: dict[Microphone, crosstalk.Levels],
    main_track: Track,
    insist: bool,
    progress: bool,
) -> Separation | None:
    if not 1 < len(levels) <= MAX_MICROPHONES:
        return None
    table = np.full((len(levels), max(map(len, levels.values()))), 10 * np.log10(_SILENCE), "f")
    for row, level in zip(table, levels.values(), strict=True):
        row[: len(level)] = level
    least = _MIN_SEPARATION_IF_ASKED_DB if insist else crosstalk.MIN_SEPARATION_DB
    candidates = [list(levels)[k] for k in crosstalk.distinct(table, _FRAMES_PER_SECOND, least)]
    # The main track may have only silence or music, with all the speech on another.
    main = table[[each[:2] == main_track for each in levels]]
    if len(candidates) < (1 if crosstalk.is_silent(main, _FRAMES_PER_SECOND).all() else 2):
        return None

    damage: list[str] = []
    with watched_clock() as clock:
        samples = read(files, candidates, progress=progress, warn=damage.append)
    own = crosstalk.OwnSpeech([log_spectra(each, RATE).astype(np.float16) for each in samples])
    kept = np.flatnonzero(own.masks.any(axis=1))
    if [candidates[k][:2] for k in kept] in ([], [main_track]):
        return None
    if not insist and (dub := _dub(own, candidates)):
        rest = {each: level for each, level in levels.items() if each[:2] != dub}
        return _among(files, rest, main_track, insist, progress)
    if not insist and len(kept) > 1 and own.is_mostly_shared():
        return None
    for message in damage:  # Otherwise the next reading tells of it.
        warnings.warn(message, PyCASPWarning, stacklevel=4)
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
    from pycasp_apps.common import media

    return [
        Microphone(n, track or media.sound_tracks(file)[0], channel) for n, file in enumerate(files)
    ]


def read(
    files: Sequence[File],
    microphones: Sequence[Microphone],
    *,
    progress: bool = False,
    warn: Warn | None = None,
) -> list[Samples]:
    """Each one's samples at `RATE`, all of one length. They lie in temporary files."""
    with ExitStack() as stack:
        spools = {each: stack.enter_context(tempfile.TemporaryFile()) for each in microphones}
        groups = itertools.groupby(microphones, lambda each: (*each[:2], each.channel is None))
        for n, (_, group) in enumerate(groups):
            with ExitStack() as first_only:
                if n:  # The caller may be watching the first one's clock.
                    first_only.enter_context(watched_clock())
                own = list(group)
                for blocks in _in_step(files, own, progress, warn):
                    for each, block in zip(own, blocks, strict=True):
                        spools[each].write(block.data)
        size = max(spool.tell() for spool in spools.values())
        return [_mapped(spool, size) for spool in spools.values()]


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
        return _mapped(spool, spool.tell())


def _mapped(spool: IO[bytes], size: int) -> Samples:
    spool.truncate(size)  # Zeros make up the length.
    return np.asarray(np.memmap(spool, np.float32, "r+")) if size else np.empty(0, np.float32)


def _in_step(
    files: Sequence[File], microphones: Sequence[Microphone], progress: bool, warn: Warn | None
) -> Iterator[tuple[Samples, ...]]:
    """A block for each of some microphones of one track, which is decoded once."""
    from pycasp_apps.common import media

    (n, track, channel), name = microphones[0], name_of(files[microphones[0].file])
    blocks = media.stream_blocks(
        files[n], mono=channel is None, progress=progress, track=track, warn=warn
    )

    def picked(copy: Iterable[tuple[Samples, int]], k: int | None) -> Iterator[tuple[Samples, int]]:
        for place, (samples, rate) in enumerate(copy):
            if k and k > samples.shape[1] and not place:
                raise ValueError(f"{name} has no channel {k}. It has {samples.shape[1]}.")
            # A broadcast may go over to fewer channels.
            yield samples[:, (k - 1) % samples.shape[1]].copy() if k else samples, rate

    copies = zip(itertools.tee(blocks, len(microphones)), microphones, strict=True)
    return zip(*(media.resampled(picked(c, m.channel), RATE) for c, m in copies), strict=True)


def _levels(
    files: Sequence[File], tracks: Sequence[Track], progress: bool
) -> dict[Microphone, crosstalk.Levels]:
    """Of every channel, ten times a second. A lone one is not read."""
    from pycasp_apps.common import media

    levels = {}
    for n, track in tracks:
        blocks = media.stream_blocks(
            files[n], mono=False, progress=progress, track=track, warn=ignore
        )
        try:
            first = next(blocks)
        except StopIteration:
            continue
        except OSError:
            if track == next(number for file, number in tracks if file == n):
                raise
            continue  # A spare track that was never recorded on.
        if not 1 < (n_channels := first[0].shape[1]) * len(tracks) <= MAX_MICROPHONES:
            return {}
        powers, seconds = [np.empty((0, n_channels), np.float32)], 0.0
        for samples, rate in itertools.chain([first], blocks):
            some = samples[:: max(rate // 8000, 1), np.arange(n_channels) % samples.shape[1]]
            before, seconds = seconds, seconds + len(samples) / rate
            n_frames = int(seconds * _FRAMES_PER_SECOND) - int(before * _FRAMES_PER_SECOND)
            if 0 < n_frames <= len(some):
                frames = some[: len(some) // n_frames * n_frames].T.clip(-1e6, 1e6, order="C")
                powers.append(frames.reshape(n_channels, n_frames, -1).var(axis=2).T)
        if len(power := np.concatenate(powers)):
            for k, level in enumerate(10 * np.log10(power.T + _SILENCE), 1):
                levels[Microphone(n, track, k)] = level
    return levels
