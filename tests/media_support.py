"""Media files whose timestamps and bytes have gone wrong as real ones do."""

from fractions import Fraction

import av
import numpy as np

RATE = 48000
_QUICKEST_ENCODING = {
    "aac": {"aac_coder": "fast", "aac_pns": "0", "aac_tns": "0"},
    "libmp3lame": {"compression_level": "9"},
    "libopus": {"compression_level": "0"},
}


def ticks(seconds, every=5, rate=RATE):
    """Faint noise, with a loud tenth of a second 1 s after the start of every period."""
    samples = np.random.default_rng(0).normal(0, 0.01, seconds * rate)
    tick = 0.5 * np.sin(2 * np.pi * 1000 * np.arange(rate // 10) / rate)
    for start in range(rate, len(samples), every * rate):
        samples[start : start + len(tick)] += tick
    return samples


def tick_times(samples, rate=16000):
    loud = np.flatnonzero(np.abs(samples) > 0.25) / rate
    return loud[np.diff(loud, prepend=-1) > 0.5]


def film(
    path, samples, codec, *, rate=RATE, sound=float, picture=float, seconds=None, video="mpeg4"
):
    """`sound` and `picture` give the timestamp of each moment, or None to leave it out."""
    with av.open(str(path), "w") as container:
        tracks = [container.add_stream(codec, rate, _QUICKEST_ENCODING.get(codec), layout="mono")]
        tracks[0].codec_context.bit_rate = 96000
        frame = av.AudioFrame.from_ndarray(np.float32([samples]), "flt", "mono")
        frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        timed = [(packet, sound) for packet in tracks[0].encode(frame) + tracks[0].encode(None)]
        if picture is not None:
            tracks.append(container.add_stream(video, 5, width=32, height=32))
            for n in range(round(5 * (seconds or len(samples) / rate))):
                black = av.VideoFrame.from_ndarray(np.zeros((48, 32), np.uint8), "yuv420p")
                black.pts, black.time_base = n, Fraction(1, 5)
                timed += [(packet, picture) for packet in tracks[1].encode(black)]
        packets = []
        for packet, clock in timed:
            if (time := clock(float(packet.pts * packet.time_base))) is not None:
                packet.pts = packet.dts = round(time / packet.time_base)
                packets.append((time, packet))
        for _, packet in sorted(packets, key=lambda pair: pair[0]):
            container.mux(packet)
    return path


def zeroed(path, start, stop):
    """The file with zeros between these fractions of its length, as a failed download leaves it."""
    data = bytearray(path.read_bytes())
    first, last = int(start * len(data)), int(stop * len(data))
    data[first:last] = bytes(last - first)
    path.write_bytes(data)
    return path


def with_one_bad_timestamp(path, seconds):
    """A transport stream in which one packet of sound, half-way, is this much too late."""
    data = bytearray(path.read_bytes())
    at = data.index(b"\0\0\1\xc0", len(data) // 2) + 9  # The PTS: 3, 15 and 15 bits, with marks.
    field = int.from_bytes(data[at : at + 5], "big")
    pts = (field >> 33 & 7) << 30 | (field >> 17 & 0x7FFF) << 15 | field >> 1 & 0x7FFF
    pts += round(seconds * 90_000)
    bits = (pts >> 30 & 7) << 33 | (pts >> 15 & 0x7FFF) << 17 | (pts & 0x7FFF) << 1
    data[at : at + 5] = (field & 0xF1_0001_0001 | bits).to_bytes(5, "big")
    path.write_bytes(data)
    return path
