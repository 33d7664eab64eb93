"""What the applications need of a recording besides its mono samples."""

from pycasp.io.audio import stream_blocks
from pycasp.io.containers import open_container

__all__ = ["open_container", "stream_blocks"]
