"""What the applications need of a recording besides all its mono samples at once."""

from pycasp.io.audio import (
    rereadable,
    resample,
    resampled,
    sound_tracks,
    stream_audio,
    stream_blocks,
)
from pycasp.io.channels import mixed_down
from pycasp.io.containers import NoSoundError, open_container
from pycasp.io.live import stream_live

__all__ = [
    "NoSoundError",
    "mixed_down",
    "open_container",
    "rereadable",
    "resample",
    "resampled",
    "sound_tracks",
    "stream_audio",
    "stream_blocks",
    "stream_live",
]
