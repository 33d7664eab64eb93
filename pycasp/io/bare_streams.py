"""Finding the holes in a bare stream such as MP3, and how many frames each one took.

Such a stream has no timestamps, and FFmpeg closes up any hole in it. So its frames are followed
from header to header.
"""

import functools
import itertools
import mmap
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

MAX_TRAILER_BYTES = 4096  # So many may lie outside the frames of an intact file.

# Random bytes pass for a header at under one place in 2,000, and so for three in a row at 1e-10.
_MIN_FRAMES_IN_A_ROW = 3
_PADDING_BYTES = 2  # By which frames of one bit rate differ: a byte in MP3, and two in AC-3.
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
_STUFFING = re.compile(rb"\0{1,23}")  # Between frames. It is too short to have been one.
# The first frame of an MP3 may give the stream's frames and bytes. Xing's flags say that it does.
_XING = re.compile(
    rb"(?:Xing|Info)\0{3}[\x03\x07\x0b\x0f](?P<frames>.{4})(?P<bytes>.{4})", re.DOTALL
)
_VBRI = re.compile(rb"VBRI.{6}(?P<bytes>.{4})(?P<frames>.{4})", re.DOTALL)


_Data = bytes | mmap.mmap


class Hole(NamedTuple):
    position: int
    """In bytes, in the stream without its holes."""
    n_frames: float
    """That it took, or 0 if nothing tells."""
    is_exact: bool
    """Whether the frames after it then have their true times."""


def doubtful_times(holes: Sequence[tuple[float, Hole]]) -> str | None:
    """For the warning, from each hole and the time at which it begins."""
    if not (doubtful := [k for k, (_, hole) in enumerate(holes) if not hole.is_exact]):
        return None
    first = holes[doubtful[0]][0]
    if not all(holes[k][1].n_frames for k in doubtful):
        return f"times from {first:.2f} s on may be early"
    last = holes[doubtful[-1] + 1][0]
    return f"times from {first:.2f} to {last:.2f} s may be early or late"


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
    """Of a frame, from so many of its first bytes, or 0 if they are no header."""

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
FRAMINGS = {
    "mp3": _Framing(rb"\xff[\xe2-\xff][\x10-\xef]", 3, _mpeg_size),
    "aac": _Framing(rb"\xff[\xf0\xf1\xf8\xf9]", 6, lambda header: _bits(header, 30, 13)),
    "loas": _Framing(rb"\x56[\xe0-\xff]", 3, lambda header: _bits(header, 11, 13) + 3),
    "dts": _Framing(rb"\x7f\xfe\x80\x01", 8, lambda header: _bits(header, 46, 14) + 1),
    "ac3": _AC3,
    "eac3": _AC3,
}


def begins_bare_stream(data: bytes) -> bool:
    """Whether these bytes start with frames of MP3 or the like."""
    runs = (next(framing.runs(data), _Run(0, [])) for framing in FRAMINGS.values())
    return any(not run.start and len(run.sizes) >= _MIN_FRAMES_IN_A_ROW for run in runs)


def find_holes(
    data: _Data, runs: list[_Run], faults: dict[str, None], *, is_wrapped: bool
) -> list[Hole]:
    """The frame in which a hole begins is taken out of its run. Damage goes in `faults`."""
    first, end = runs[0].start, runs[-1].stop
    header = data[first : first + min(runs[0].sizes[0], 64)]
    stated = _XING.search(header) or _VBRI.search(header)
    ends_whole = end == len(data) or _is_tag(data, end)

    lengths = Counter[int]()  # In bytes, by position.
    if not is_wrapped and not stated and first - _after_id3(data, 0) > MAX_TRAILER_BYTES:
        lengths[0] = first - _after_id3(data, 0)
    position = 0
    for run, following in itertools.pairwise(runs):
        position += sum(run.sizes)
        if not _is_tag(data, run.stop):
            position -= run.sizes.pop()
            lengths[position] += following.start - run.stop
    if lengths:
        faults["some of it is missing"] = None
    if not is_wrapped and not ends_whole and len(data) - end > MAX_TRAILER_BYTES:
        faults["its end is missing"] = None

    # The first frame is left out, since an encoder may give its own header another size.
    sizes = list(itertools.chain(*(run.sizes for run in runs)))[1:]
    counts = _frames_at_constant_rate(list(lengths.values()), sizes, len(runs))
    holes = [Hole(at, count, count > 0) for at, count in zip(lengths, counts, strict=True)]
    if stated is None or not sizes:
        return holes

    # What the header states and the file lacks belongs to the holes, unless the file was cut short.
    n_lost = int.from_bytes(stated["frames"], "big") - len(sizes) - sum(counts)
    shortfall = int.from_bytes(stated["bytes"], "big") - (min(end, len(data)) - first)
    unknown = {at: lengths[at] for at, count, _ in holes if not count}
    is_short = shortfall > MAX_TRAILER_BYTES
    # Where bytes were dropped, and not overwritten, only the ends of a few frames remain.
    has_splice = bool(unknown) and min(unknown.values()) <= _MIN_FRAMES_IN_A_ROW * max(sizes)
    is_credible = 0 < n_lost * _MIN_MP3_FRAME_BYTES <= sum(unknown.values()) + shortfall
    if unknown and ends_whole and shortfall >= 0 and is_credible and (has_splice or not is_short):
        return _shared_out(n_lost, holes, unknown)
    if is_short and n_lost > 0:
        faults["it is shorter than its header says"] = None
        if ends_whole and not unknown:  # Whole frames may have been taken from anywhere.
            holes.insert(0, Hole(0, 0, is_exact=False))
    return holes


def _shared_out(n_frames: int, holes: list[Hole], unknown: dict[int, int]) -> list[Hole]:
    """By the bytes of the `unknown` holes, so that times are right again after the last one."""
    first, last, share = min(unknown), max(unknown), n_frames / sum(unknown.values())
    return [Hole(at, n or share * unknown[at], not first <= at < last) for at, n, _ in holes]


def _frames_at_constant_rate(lengths: list[int], sizes: list[int], n_runs: int) -> list[int]:
    """How many frames each hole of so many bytes took, or 0 unless they fill it exactly."""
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
    """Past any ID3v2 tags, whose lengths have seven bits in each byte."""
    while (header := data[position : position + 10]).startswith(b"ID3") and len(header) == 10:
        position += 10 + functools.reduce(
            lambda total, byte: total << 7 | byte & 127, header[6:], 0
        )
    return position
