"""Sound from a pipe, as it arrives."""

import queue
import threading
from collections.abc import Iterator

import av
import numpy as np

from pycasp.io.channels import Samples

_MAX_BLOCKS_WAITING = 4096  # A minute or more. Past that, the writer waits.
_MAX_FAILURES_IN_A_ROW = 100
# FFmpeg would otherwise hold back five seconds, and believe a length that a WAV header made up.
_OPTIONS = {"protocol_whitelist": "fd", "analyzeduration": "500000", "ignore_length": "1"}


def stream_live(descriptor: int, rate: int, raw_rate: int | None = None) -> Iterator[Samples]:
    """Mono samples at `rate` Hz, from any stream that FFmpeg reads, or from raw 16-bit mono.

    A thread does the reading, which starts at once. So the writer is not held up while the caller
    works, and the caller can take Ctrl-C while nothing comes.
    """
    waiting = queue.Queue[Samples | Exception | None](_MAX_BLOCKS_WAITING)

    def read() -> None:
        try:
            for block in _decoded(descriptor, rate, raw_rate):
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


def _decoded(descriptor: int, rate: int, raw_rate: int | None) -> Iterator[Samples]:
    options = _OPTIONS | {"fd": str(descriptor)}
    if raw_rate:
        options |= {"sample_rate": str(raw_rate), "probesize": "32"}
    try:
        container = av.open("fd:", "r", "s16le" if raw_rate else None, container_options=options)
    except av.FFmpegError as error:
        raise OSError(
            f"The stream is empty, or in no known format ({error.strerror}). For raw 16-bit mono "
            "samples, give their rate with --rate."
        ) from error
    with container:
        if (stream := container.streams.best("audio")) is None:
            raise OSError("The stream has no sound track.")
        form, resampler, n_failures = None, av.AudioResampler("flt", "mono", rate), 0
        try:
            for packet in container.demux(stream):
                try:
                    frames, n_failures = packet.decode(), 0
                except av.FFmpegError:
                    if (n_failures := n_failures + 1) > _MAX_FAILURES_IN_A_ROW:
                        raise
                    seconds = (packet.duration or 0) * (packet.time_base or 0)
                    yield np.zeros(min(round(seconds * rate), rate), np.float32)
                    continue
                for frame in frames:
                    assert isinstance(frame, av.AudioFrame)
                    if form != (form := (frame.sample_rate, frame.layout.name, frame.format.name)):
                        resampler = av.AudioResampler("flt", "mono", rate)
                    for mono in resampler.resample(frame):
                        yield np.nan_to_num(mono.to_ndarray()[0], posinf=0, neginf=0)
        except av.FFmpegError as error:
            raise OSError(f"The stream cannot be read any further ({error.strerror}).") from error
