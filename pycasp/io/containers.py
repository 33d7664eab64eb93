"""Opening a file that nobody vouches for with FFmpeg."""

import os
from typing import Any, BinaryIO

import av

# With no protocols, a playlist cannot make FFmpeg open other files or the network.
_OPENING: dict[str, Any] = {"options": {"protocol_whitelist": "none"}}
if int(av.__version__.split(".")[0]) < 19:  # These fail on tags that are not UTF-8, unless told.
    _OPENING["metadata_errors"] = "replace"


def open_container(file: BinaryIO) -> av.container.InputContainer:
    """By its content alone. Raises av.FFmpegError if that is in no known format."""
    container: av.container.InputContainer = av.open(_Nameless(file), "r", **_OPENING)
    return container


class _Nameless:
    """A file without its name, from which FFmpeg would guess a format."""

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.tell, self._seek = file.read, file.tell, file.seek

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # A damaged header; C expects -1.
            return -1
