"""Decoding the sound of an untrusted and possibly damaged file with FFmpeg.

Damage is never passed over in silence. Each kind that is met is added to `faults`, an ordered set
of phrases, from which the caller makes one warning.

A bare stream, such as MP3, has no timestamps, and FFmpeg closes up any hole in it, which would make
all later times early. So its frames are followed from header to header, to find each hole and how
many frames it took.
"""

import contextlib
import functools
import itertools
import math
import mmap
import re
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from pycasp import limits
from pycasp.errors import warn
from pycasp.io.timing import Frame, Samples

# Older releases of PyAV fail on tags that are not UTF-8, unless they are given this option.
_TAG_OPTIONS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)

# A longer jump in the timestamps is a clock that was reset, not a stretch without sound.
_MAX_GAP_SECONDS = 3600
# Broadcasts are spliced at will. The ffmpeg command has the same limit (dts_delta_threshold).
_SPLICED, _MAX_SPLICED_GAP_SECONDS = ("mpeg", "mpegts"), 10
# Formats that may lack a length, in which case FFmpeg guesses one from the first few frames.
_LENGTH_GUESSED = ("mp3", "aac", "loas", "ac3", "eac3", "dts", *_SPLICED)
# Formats in which FFmpeg makes up the timestamps, by counting the packets that it finds.
_UNSTAMPED = ("avi", "wav", "w64", "amr", "truehd", "mlp")
# Codecs pad their ends, and a last picture may be shown for longer than its packet says.
_SOUND_SLACK_SECONDS, _PICTURE_SLACK_SECONDS = 0.2, 3.0
MAX_FAILURES_IN_A_ROW = 100
# The first page of an Ogg stream (RFC 3533): its flag, with position and sequence number 0.
_OGG_BEGINNING = re.compile(rb"OggS\0\x02\0{8}.{4}\0{4}", re.DOTALL)

_MAX_TRAILER_BYTES = 4096  # This many may lie outside the frames of an intact file.


class NoSoundError(OSError):
    """The `OSError` for a file that is undamaged but has no sound track, such as a mute video."""


class _Hole(NamedTuple):
    position: int
    """In bytes, in the stream without its holes."""
    n_frames: float
    """The number of frames that were lost in it, or 0 if that is unknown."""
    is_exact: bool
    """Whether the frames after it then have their true times."""


def open_container(file: IO[bytes], format: str | None = None) -> InputContainer:
    """Open a file with PyAV, so that FFmpeg can read no other file and cannot reach the network.

    `file` must be opened with `buffering=0`. Its content decides its format, unless `format` names
    one. Raises av.FFmpegError if the format is unknown.
    """
    # FFmpeg gets the descriptor, since Ctrl-C would be lost in its calls back to a Python object.
    # With no other protocol allowed, a playlist cannot make it open files or the network.
    options = {"fd": str(file.fileno()), "protocol_whitelist": "fd"}
    container: InputContainer = av.open(
        "fd:", "r", format, container_options=options, **_TAG_OPTIONS
    )
    return container


def decode_frames(
    file: IO[bytes], name: str, faults: dict[str, None], number: int | None = None
) -> Iterator[Frame]:
    """The frames of the sound track `number`, counted from 1, or else of the main track."""
    start = 0.0
    for place, link in enumerate(_ogg_links(file)):
        try:
            container = open_container(link)
        except av.FFmpegError as error:
            if not place:
                raise OSError(
                    f"{name} is not audio or video in a known format, or its header is damaged "
                    f"({error.strerror})."
                ) from error
            faults["some of it cannot be read"] = None
            continue
        with container, _without_holes(link, container, faults) as (intact, opened, holes):
            track = _Track(intact, opened, _choose_stream(opened, name, number), faults)
            yield from track.frames(start, holes)
            start += track.seconds
    if not start:
        faults["it ends before any sound"] = None


def _ogg_links(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """The file itself or, for chained Ogg, each link. FFmpeg fails where two links differ."""
    is_ogg = file.read(4) == b"OggS"
    file.seek(0)
    if is_ogg:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            pages = [page.start() for page in _OGG_BEGINNING.finditer(data)]
            # The streams of one link, such as its picture and its sound, begin one after the other.
            starts = [b for a, b in itertools.pairwise(pages) if data.find(b"OggS", a + 1) != b]
            if starts:
                for start, stop in itertools.pairwise([0, *starts, len(data)]):
                    with tempfile.TemporaryFile(buffering=0) as link:
                        link.write(data[start:stop])
                        link.seek(0)
                        yield link
                return
    yield file


def header(file: IO[bytes]) -> tuple[list[int], float]:
    """The original sound tracks and the stated seconds, or none of either if it cannot be read."""
    with contextlib.suppress(av.FFmpegError), open_container(file) as container:
        return _original_tracks(container), max(container.duration or 0, 0) / av.time_base
    return [], 0


def _original_tracks(container: InputContainer) -> list[int]:
    """The numbers of the main sound track and of others that are not dubs or commentaries."""
    tracks, main = list(container.streams.audio), container.streams.best("audio")
    if main not in tracks:
        return []
    kinds = av.stream.Disposition
    version = kinds.dub | kinds.comment | kinds.visual_impaired | kinds.hearing_impaired
    others = [
        track
        for track in tracks
        if track is not main
        and track.codec_context is not None
        and not track.disposition & version
        and len({track.language, main.language} - {None, "und"}) < 2
    ]
    return [tracks.index(track) + 1 for track in (main, *others)]


def _choose_stream(container: InputContainer, name: str, number: int | None) -> av.AudioStream:
    tracks = list(container.streams.audio)
    if not tracks:
        raise NoSoundError(f"{name} has no sound track.")
    limits.check_track(name, number, len(tracks))
    stream = container.streams.best("audio") if number is None else tracks[number - 1]
    if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
        raise OSError(f"There is no decoder for the sound in {name}. Convert it to WAV.")
    limits.check_channels(name, stream.codec_context.layout.nb_channels)
    if number is None and len(tracks) > 1:
        warn(
            f"{name} has {len(tracks)} sound tracks, and only track {tracks.index(stream) + 1} is "
            "used. To use another, give --track, or export it to a file of its own."
        )
    return stream


class _Track:
    """A sound track, with what the rest of its file says about each jump in its timestamps.

    Time has really passed if another stream ran on meanwhile. Sound was lost if bytes were skipped,
    or could not be decoded.
    """

    def __init__(
        self,
        file: IO[bytes],
        container: InputContainer,
        stream: av.AudioStream,
        faults: dict[str, None],
    ) -> None:
        self.seconds = 0.0
        self._file, self._container, self._stream, self._faults = file, container, stream, faults
        self._format = container.format.name
        self._units = {each.index: float(each.time_base or 0) for each in container.streams}
        self._ends: dict[int, float] = {}  # Of each stream's latest packet.
        self._passed: dict[int, float] = {}  # In each other stream, since the last frame.
        self._lately = deque([0.0], 3)  # The most of those, by frame. A parser holds some back.
        self._position = self._expected = 0  # Of the latest packet, and of the next.
        self._skipped = 0  # The bytes before it that were in no packet.

    def frames(self, start: float, holes: deque[_Hole]) -> Iterator[Frame]:
        zero, has_failed = (self._container.start_time or 0) / av.time_base, False
        lost, passed = 0.0, list[tuple[float, _Hole]]()  # Each hole so far, and when it began.
        first_failure = first_skip = math.inf  # In seconds.
        # Making a converter takes several times as long as decoding a frame, so keep the last one.
        converter_for = functools.lru_cache(1)(lambda *form: av.AudioResampler("flt"))
        for packet in self._packets():
            self._account_for(packet)
            if self._skipped > _MAX_TRAILER_BYTES:
                first_skip = min(first_skip, self.seconds)
            if packet.stream is not self._stream:
                continue
            try:
                decoded = packet.decode()
            except av.FFmpegError:
                self._faults["some of it cannot be decoded"], has_failed = None, True
                first_failure = min(first_failure, self.seconds)
                continue
            for frame in decoded:
                while holes and self._position >= holes[0].position:
                    passed.append((self.seconds + lost, hole := holes.popleft()))
                    # The frame may be trimmed.
                    n_samples = max(frame.samples, self._stream.codec_context.frame_size)
                    lost += hole.n_frames * n_samples / max(frame.sample_rate, 1)
                    has_failed = True
                time = None if frame.time is None else frame.time - zero + start + lost
                samples = _frame_samples(frame, converter_for)
                yield Frame(samples, frame.sample_rate, time, *self._bounds(has_failed))
                self.seconds += frame.samples / max(frame.sample_rate, 1)
                has_failed = False
        n_unread = (self._container.size or 0) - self._expected
        if is_cut_short := self._is_cut_short():
            self._faults["it is shorter than its header says"] = None
        elif self._format == "ogg" and n_unread > _MAX_TRAILER_BYTES:
            self._faults["its end is missing"] = None  # It has no header that gives a length.
        # Bytes are passed over in a whole file too, such as those of an index.
        first_loss = min(first_failure, first_skip if is_cut_short else math.inf)
        if self._format in _UNSTAMPED and first_loss < self.seconds:
            passed.append((first_loss, _Hole(0, 0, is_exact=False)))
        if doubt := _doubtful_times(passed):
            self._faults[doubt] = None

    def _packets(self) -> Iterator[Any]:
        """The packets of every stream. An error need not be the end: a long hole gives many."""
        streams, n_failures = list(self._container.streams), 0
        farthest = 0
        while n_failures < MAX_FAILURES_IN_A_ROW:
            if self._file.tell() > farthest:
                farthest, n_failures = self._file.tell(), 0
            try:
                for packet in self._container.demux(*streams):
                    n_failures = 0
                    yield packet
                return
            except IndexError:  # PyAV's, for a stream that appears midway.
                n_failures += 1
            except av.FFmpegError:
                self._faults["some of it cannot be read"], n_failures = None, n_failures + 1

    def _account_for(self, packet: Any) -> None:
        if (position := packet.pos) is not None and position > self._position:
            self._skipped = position - self._expected if self._expected else 0
            self._position = self._expected = position
        self._expected += packet.size
        if (stamp := packet.pts) is not None:
            index = packet.stream_index
            end = (stamp + (packet.duration or 0)) * self._units[index]
            step = end - self._ends.get(index, end)
            self._ends[index] = end
            if packet.stream is not self._stream and abs(step) < _MAX_SPLICED_GAP_SECONDS:
                self._passed[index] = self._passed.get(index, 0) + step

    def _bounds(self, has_failed: bool) -> tuple[float, float]:
        """The next frame's `max_gap` and `loss`. Bit rates vary, so the loss is overestimated."""
        self._lately.append(max(self._passed.values(), default=0))
        passed, self._passed = max(self._lately), {}
        loss = 4 * self._skipped * self.seconds / max(self._position, 1)
        if has_failed or self._format == "flac":  # FLAC has no way to mark a pause.
            loss = math.inf
        max_gap = math.inf if self._format in _FRAMINGS else _MAX_GAP_SECONDS
        if self._format in _SPLICED:
            max_gap = min(_MAX_SPLICED_GAP_SECONDS + passed + (0 if has_failed else loss), max_gap)
        return max_gap, loss if has_failed or loss > 2 * passed else 0

    def _is_cut_short(self) -> bool:
        """A stated length may be the longest stream's, and count from 0 or from its start."""
        if self._format in _LENGTH_GUESSED or not self._container.duration:
            return False
        is_alone = len(self._ends) == 1 and self._format != "asf"
        slack = _SOUND_SLACK_SECONDS if is_alone else _PICTURE_SLACK_SECONDS
        reached = max([self.seconds, *self._ends.values()])
        return self._container.duration / av.time_base > reached + slack


def _frame_samples(
    frame: av.AudioFrame, converter_for: Callable[..., av.AudioResampler]
) -> Samples:
    """(samples, channels), with full scale at 1."""
    n_channels = frame.layout.nb_channels
    if frame.format.name not in ("flt", "fltp") or n_channels >= 8:
        # PyAV cannot reach the planes of eight channels or more, so those are interleaved too.
        converter = converter_for(frame.format.name, frame.layout.name, frame.sample_rate)
        (frame,) = converter.resample(frame)
    planes, n = frame.planes, frame.samples  # They are of one size, with padding at their ends.
    values = np.frombuffer(bytearray().join(planes), np.float32)
    if len(planes) > 1:
        return values.reshape(n_channels, -1)[:, :n].T
    return values[: n * n_channels].reshape(n, -1)


@contextlib.contextmanager
def _without_holes(
    file: IO[bytes], container: InputContainer, faults: dict[str, None]
) -> Iterator[tuple[IO[bytes], InputContainer, deque[_Hole]]]:
    """The file, its container and its holes. A bare stream with holes is copied without them."""
    format, holes = container.format.name, deque[_Hole]()
    codecs = [each.codec_context.name for each in container.streams.audio if each.codec_context]
    if is_wrapped := format == "wav" and any(name.startswith(("mp2", "mp3")) for name in codecs):
        format = "mp3"
    with contextlib.ExitStack() as stack:
        if format in _FRAMINGS:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                if runs := list(_FRAMINGS[format].runs(data)):
                    holes += _find_holes(data, runs, faults, is_wrapped=is_wrapped)
                if holes or len(runs) > 1:
                    copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))
                    with memoryview(data) as view, open(copy.fileno(), "wb", closefd=False) as out:
                        out.writelines(view[run.start : run.stop] for run in runs)
                    copy.seek(0)
                    with contextlib.suppress(av.FFmpegError):  # Too little of it may be whole.
                        file, container = copy, stack.enter_context(open_container(copy, format))
        yield file, container, holes


def _doubtful_times(holes: Sequence[tuple[float, _Hole]]) -> str | None:
    """The warning's phrase about uncertain times, given each hole and when it begins."""
    if not (doubtful := [k for k, (_, hole) in enumerate(holes) if not hole.is_exact]):
        return None
    first = holes[doubtful[0]][0]
    if not all(holes[k][1].n_frames for k in doubtful):
        return f"times from {first:.2f} s on may be early"
    last = holes[doubtful[-1] + 1][0]
    return f"times from {first:.2f} to {last:.2f} s may be early or late"


# Frames and holes in bare streams

# Random bytes pass for a header at under one place in 2,000, and so for three in a row at 1e-10.
_MIN_FRAMES_IN_A_ROW = 3
_PADDING_BYTES = 2  # Frames of one bit rate differ in size by a byte in MP3, and by two in AC-3.
_TAG_MARKS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
# In kbit/s, by MPEG version and layer (ISO/IEC 11172-3 and 13818-3), and for AC-3 (ATSC A/52).
_MP3_BIT_RATES = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_AC3_BIT_RATES = (*_MP3_BIT_RATES, 384, 448, 512, 576, 640)
_LOW_BIT_RATES = (8, 16, 24, *_MP3_BIT_RATES[:9], 144, 160)
_MPEG_BIT_RATES: dict[tuple[int, int], Sequence[int]] = {
    (1, 1): range(32, 449, 32),
    (1, 2): (32, *_MP3_BIT_RATES[2:], 384),
    (1, 3): _MP3_BIT_RATES,
    (2, 1): (32, *_MP3_BIT_RATES[2:9], 144, 160, 176, 192, 224, 256),
    (2, 2): _LOW_BIT_RATES,
    (2, 3): _LOW_BIT_RATES,
}
_MIN_MP3_FRAME_BYTES = 24  # At 8 kbit/s and 24 kHz.
_STUFFING = re.compile(rb"\0{1,23}")  # Zeros between frames, too few to have been a frame.
# The first frame of an MP3 may give the stream's frames and bytes. Xing's flags say that it does.
_XING = re.compile(
    rb"(?:Xing|Info)\0{3}[\x03\x07\x0b\x0f](?P<frames>.{4})(?P<bytes>.{4})", re.DOTALL
)
_VBRI = re.compile(rb"VBRI.{6}(?P<bytes>.{4})(?P<frames>.{4})", re.DOTALL)


_Data = bytes | mmap.mmap


def _mpeg_size(header: bytes) -> int:
    version, layer = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3)
    bit_rate, rate, padding = header[2] >> 4, header[2] >> 2 & 3, header[2] >> 1 & 1
    if version == 1 or layer == 4 or rate == 3 or not 0 < bit_rate < 15:
        return 0
    bits = 1000 * _MPEG_BIT_RATES[1 if version == 3 else 2, layer][bit_rate - 1]
    hertz = (44100, 48000, 32000)[rate] >> (2, 0, 1, 0)[version]
    if layer == 1:
        return 4 * (12 * bits // hertz + padding)
    return (72 if layer == 3 and version != 3 else 144) * bits // hertz + padding


def _ac3_size(header: bytes) -> int:
    if header[5] >> 3 > 10:  # E-AC-3, which counts its words.
        return 2 * (_bits(header, 21, 11) + 1)
    rate, code = header[4] >> 6, header[4] & 63
    if rate == 3 or code // 2 >= len(_AC3_BIT_RATES):
        return 0
    words = 96_000 * _AC3_BIT_RATES[code // 2] // (48000, 44100, 32000)[rate]
    return 2 * (words + (rate == 1) * (code % 2))


def _bits(header: bytes, first: int, count: int) -> int:
    return int.from_bytes(header, "big") >> 8 * len(header) - first - count & (1 << count) - 1


class _Run(NamedTuple):
    """Frames that follow one another with nothing between them."""

    start: int
    sizes: list[int]

    @property
    def stop(self) -> int:
        return self.start + sum(self.sizes)


class _Framing(NamedTuple):
    """How the frames of a bare stream are found."""

    sync: bytes
    """A pattern for the start of a header."""
    n_bytes: int
    size: Callable[[bytes], int]
    """Gives a frame's size from its first `n_bytes` bytes, or 0 if they are not a header."""

    def runs(self, data: _Data) -> Iterator[_Run]:
        sync, n, position = re.compile(self.sync), self.n_bytes, 0

        @functools.lru_cache(1 << 14)
        def size_of(header: bytes) -> int:
            size = self.size(header) if len(header) == n and sync.match(header) else 0
            return size * (size > n)

        while found := sync.search(data, expected := _after_id3(data, position)):
            position, sizes = found.start(), []
            while True:
                while size := size_of(data[position : position + n]):
                    sizes.append(size)
                    position += size
                stuffing = _STUFFING.match(data, position)
                if not (sizes and stuffing and size_of(data[stuffing.end() : stuffing.end() + n])):
                    break
                sizes[-1], position = sizes[-1] + len(stuffing[0]), stuffing.end()
            if len(sizes) >= (1 if found.start() == expected else _MIN_FRAMES_IN_A_ROW):
                yield _Run(found.start(), sizes)
            else:
                position = found.start() + 1


_AC3 = _Framing(rb"\x0b\x77", 6, _ac3_size)
_FRAMINGS = {
    "mp3": _Framing(rb"\xff[\xe2-\xff][\x10-\xef]", 3, _mpeg_size),
    "aac": _Framing(rb"\xff[\xf0\xf1\xf8\xf9]", 6, lambda header: _bits(header, 30, 13)),
    "loas": _Framing(rb"\x56[\xe0-\xff]", 3, lambda header: _bits(header, 11, 13) + 3),
    "dts": _Framing(rb"\x7f\xfe\x80\x01", 8, lambda header: _bits(header, 46, 14) + 1),
    "ac3": _AC3,
    "eac3": _AC3,
}


def begins_bare_stream(data: bytes) -> bool:
    """Whether these bytes start with frames of MP3 or the like."""
    runs = (next(framing.runs(data), _Run(0, [])) for framing in _FRAMINGS.values())
    return any(not run.start and len(run.sizes) >= _MIN_FRAMES_IN_A_ROW for run in runs)


def _find_holes(
    data: _Data, runs: list[_Run], faults: dict[str, None], *, is_wrapped: bool
) -> list[_Hole]:
    """The holes between the runs. The frame in which a hole begins is removed from its run."""
    first, end = runs[0].start, runs[-1].stop
    header = data[first : first + min(runs[0].sizes[0], 64)]
    stated = _XING.search(header) or _VBRI.search(header)
    ends_whole = end == len(data) or _is_tag(data, end)

    lengths = Counter[int]()  # In bytes, by position.
    if not is_wrapped and not stated and first - _after_id3(data, 0) > _MAX_TRAILER_BYTES:
        lengths[0] = first - _after_id3(data, 0)
    position = 0
    for run, following in itertools.pairwise(runs):
        position += sum(run.sizes)
        if not _is_tag(data, run.stop):
            position -= run.sizes.pop()
            lengths[position] += following.start - run.stop
    if lengths:
        faults["some of it is missing"] = None
    if not is_wrapped and not ends_whole and len(data) - end > _MAX_TRAILER_BYTES:
        faults["its end is missing"] = None

    # The first frame is left out, since an encoder may give its own header another size.
    sizes = list(itertools.chain(*(run.sizes for run in runs)))[1:]
    counts = _frames_at_constant_rate(list(lengths.values()), sizes, len(runs))
    holes = [_Hole(at, count, count > 0) for at, count in zip(lengths, counts, strict=True)]
    if stated is None or not sizes:
        return holes

    # What the header states and the file lacks belongs to the holes, unless the file was cut short.
    n_lost = int.from_bytes(stated["frames"], "big") - len(sizes) - sum(counts)
    shortfall = int.from_bytes(stated["bytes"], "big") - (min(end, len(data)) - first)
    unknown = {at: lengths[at] for at, count, _ in holes if not count}
    is_short = shortfall > _MAX_TRAILER_BYTES
    # Where bytes were dropped, and not overwritten, only the ends of a few frames remain.
    has_splice = bool(unknown) and min(unknown.values()) <= _MIN_FRAMES_IN_A_ROW * max(sizes)
    is_credible = 0 < n_lost * _MIN_MP3_FRAME_BYTES <= sum(unknown.values()) + shortfall
    if unknown and ends_whole and shortfall >= 0 and is_credible and (has_splice or not is_short):
        return _shared_out(n_lost, holes, unknown)
    if is_short and n_lost > 0:
        faults["it is shorter than its header says"] = None
        if ends_whole and not unknown:  # Whole frames may have been taken from anywhere.
            holes.insert(0, _Hole(0, 0, is_exact=False))
    return holes


def _shared_out(n_frames: int, holes: list[_Hole], unknown: dict[int, int]) -> list[_Hole]:
    """Share the lost frames among the `unknown` holes by size, so that later times are right."""
    first, last, share = min(unknown), max(unknown), n_frames / sum(unknown.values())
    return [_Hole(at, n or share * unknown[at], not first <= at < last) for at, n, _ in holes]


def _frames_at_constant_rate(lengths: list[int], sizes: list[int], n_runs: int) -> list[int]:
    """How many frames fill each hole of these lengths, or 0 if they do not fill it exactly."""
    if not lengths or not sizes or max(sizes) - min(sizes) > _PADDING_BYTES:
        return [0] * len(lengths)
    mean = sum(sizes) / len(sizes)
    counts = [round(length / mean) for length in lengths]
    # Padding keeps each run within a step of the true rate, and so bounds the error of the mean.
    return [
        n * (abs(length - n * mean) < _PADDING_BYTES * (1 + n * n_runs / len(sizes)))
        for length, n in zip(lengths, counts, strict=True)
    ]


def _is_tag(data: _Data, position: int) -> bool:
    return data[position : position + 16].startswith(_TAG_MARKS)


def _after_id3(data: _Data, position: int) -> int:
    """The position after any ID3v2 tags here. Their lengths have seven bits in each byte."""
    while (header := data[position : position + 10]).startswith(b"ID3") and len(header) == 10:
        position += 10 + functools.reduce(
            lambda total, byte: total << 7 | byte & 127, header[6:], 0
        )
    return position
