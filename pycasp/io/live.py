"""A live stream, such as a pipe, as mono samples at one rate."""

import os
import queue
import re
import threading
from collections.abc import Iterator

import av
import numpy as np

from pycasp import errors
from pycasp.io import containers
from pycasp.io.timing import Samples

_MAX_BLOCKS_WAITING = 4096  # A minute or more. Past that, the writer waits.
# FFmpeg would otherwise hold back five seconds. With no protocol, a playlist cannot make it open
# files or the network.
_PIPE_OPTIONS = {"protocol_whitelist": "none", "analyzeduration": "500000"}
_HEAD_BYTES = 4096  # Three frames of MP3 at 320 kbit/s, and a quarter of a second at 8 kHz.
# How the formats that are piped begin. FFmpeg's own guess may take raw samples for any format.
_SIGNATURES = re.compile(
    rb"(RIFF|RIFX|RF64|BW64)....(WAVE|AVI )|riff\x2e\x91|FORM....AIF|\.snd|caff|NIST_1A|fLaC|OggS"
    rb"|ID3[\2-\4]\0|\x1aE\xdf\xa3|....ftyp|FLV\1|#!AMR|wvpk|0&\xb2u|nut/|\0\0\1\xba"
    rb"|G[\x40-\x5f].{186}(G.{187}){15}",
    re.DOTALL,
)


def stream_live(descriptor: int, rate: int, raw_rate: int | None = None) -> Iterator[Samples]:
    """Yield mono samples at `rate` Hz from a file descriptor, such as a pipe, as they arrive.

    The stream may be in any format that FFmpeg reads. For raw 16-bit mono samples, give their rate
    as `raw_rate`. It is ignored if the stream states a rate of its own.

    A thread does the reading, and starts at once. So the writer is not held up while the caller
    works, and the caller can take Ctrl-C while nothing arrives.
    """
    waiting = queue.Queue[Samples | Exception | None](_MAX_BLOCKS_WAITING)

    def read() -> None:
        try:
            for block in _decoded_pipe(descriptor, rate, raw_rate):
                waiting.put(block)
            waiting.put(None)
        except Exception as error:
            waiting.put(error)

    def arrivals() -> Iterator[Samples]:
        while (item := waiting.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item

    threading.Thread(target=read, daemon=True).start()
    return arrivals()


class _PeekedPipe:
    """A pipe whose first bytes can be looked at, and are then read all the same."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self.head = descriptor, b""
        while len(self.head) < _HEAD_BYTES and (more := os.read(descriptor, _HEAD_BYTES)):
            self.head += more

    def read(self, size: int) -> bytes:
        data, self.head = self.head[:size], self.head[size:]
        return data or os.read(self._descriptor, size)


def _decoded_pipe(descriptor: int, rate: int, raw_rate: int | None) -> Iterator[Samples]:
    pipe, options, format = _PeekedPipe(descriptor), _PIPE_OPTIONS, None
    if raw_rate and not (_SIGNATURES.match(pipe.head) or containers.begins_bare_stream(pipe.head)):
        options, format = options | {"sample_rate": str(raw_rate), "probesize": "32"}, "s16le"
    elif pipe.head[8:12] == b"WAVE":  # Whatever wrote its header could not know the length.
        options = options | {"ignore_length": "1"}
    try:
        container = av.open(pipe, "r", format, container_options=options)
    except av.FFmpegError as error:
        raise OSError(
            f"The stream is empty, or in no known format ({error.strerror}). For raw 16-bit mono "
            "samples, give their rate with --rate."
        ) from error
    with container:
        if not isinstance(stream := container.streams.best("audio"), av.AudioStream):
            raise OSError("The stream has no sound track.")
        if raw_rate and (own_rate := stream.codec_context.sample_rate) not in (0, raw_rate):
            errors.warn(f"The stream says that its rate is {own_rate} Hz, so --rate is ignored.")
        form, resampler, n_failures = None, av.AudioResampler("flt", "mono", rate), 0
        seconds_read, has_warned = 0.0, False
        try:
            for packet in container.demux(stream):
                try:
                    frames, n_failures = packet.decode(), 0
                except av.FFmpegError:
                    if (n_failures := n_failures + 1) > containers.MAX_FAILURES_IN_A_ROW:
                        raise
                    # A failure at the start is no damage: a broadcast may be joined mid-frame.
                    if seconds_read and not has_warned:
                        doubt = f"times from {seconds_read:.2f} s on may be early"
                        errors.warn(f"The stream is damaged: {doubt}.")
                        has_warned = True
                    seconds = (packet.duration or 0) * (packet.time_base or 0)
                    yield np.zeros(min(round(seconds * rate), rate), np.float32)
                    continue
                for frame in frames:
                    assert isinstance(frame, av.AudioFrame)
                    seconds_read += frame.samples / max(frame.sample_rate, 1)
                    if form != (form := (frame.sample_rate, frame.layout.name, frame.format.name)):
                        resampler = av.AudioResampler("flt", "mono", rate)
                    for mono in resampler.resample(frame):
                        yield np.nan_to_num(mono.to_ndarray()[0], posinf=0, neginf=0)
        except av.FFmpegError as error:
            raise OSError(f"The stream cannot be read any further ({error.strerror}).") from error
