"""What the applications need of a recording besides all its mono samples at once."""

from pycasp.io.audio import resample, stream_audio, stream_blocks
from pycasp.io.containers import open_container

__all__ = ["open_container", "resample", "stream_audio", "stream_blocks"]
