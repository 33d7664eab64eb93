"""What every method of diarization is given besides the recording."""

import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

from pycasp import Network, PyCASPWarning
from pycasp_apps.speech.frames import HOP_SECONDS

Spans = list[tuple[float, float]]

MIN_FRAMES_PER_SPEAKER = 50


class Models(NamedTuple):
    """The networks that `diarize` runs. None stands for one that could not be had."""

    segmentation: Network | None
    speaker: Network | None


class Options(NamedTuple):
    """The arguments of `diarize`, checked."""

    min_speakers: int = 1
    max_speakers: int = sys.maxsize
    speech: Spans | None = None
    models: Models = Models(None, None)
    clusters: int | None = None
    components: int | None = None
    dim: int | None = None
    progress: bool = False
    begin: Callable[[str], None] = lambda step: None
    """It is told of each step after the reading."""

    def feasible(self, n_frames: int) -> "Options":
        """With no more speakers asked for than so many frames of speech can show."""
        if (room := max(n_frames // MIN_FRAMES_PER_SPEAKER, 1)) < self.min_speakers:
            warnings.warn(
                f"{n_frames * HOP_SECONDS:.1f} s of speech is too little to tell "
                f"{self.min_speakers} speakers apart, so the result has {room}.",
                PyCASPWarning,
                stacklevel=4,
            )
        return self._replace(min_speakers=min(self.min_speakers, room))
