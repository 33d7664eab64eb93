"""A copy of a recording that any browser can play and seek in, and its waveform."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from pycasp.io import Clock, sound_tracks, watched_clock
from pycasp_apps.speech import microphones
from pycasp_apps.speech.frames import RATE, Samples, sample_blocks, stretches

PEAKS_PER_SECOND = 50

_MAX_SAMPLES = (1 << 31) - 1024  # What the header of a WAV file can count.


class Playback(NamedTuple):
    path: Path
    seconds: float
    peaks: bytes
    """From 0 to 255."""
    clock: Clock

    @classmethod
    def of(cls, files: list[Path], folder: Path) -> "Playback":
        """A mono WAV file in the folder, on the turns' own clock, with everyone in it."""
        progress, hop = sys.stderr.isatty(), RATE // PEAKS_PER_SECOND
        found = None
        if len(files) > 1 or len(sound_tracks(files[0])) > 1:
            found = microphones.separate(files, progress=progress)
        with watched_clock() as clock:
            source: Path | Samples = files[0]
            if found or len(files) > 1:
                heard = microphones.chosen(files, None, None)
                source = microphones.mean(
                    found.samples if found else microphones.read(files, heard)
                )
            blocks = sample_blocks(source, None if source is files[0] else RATE, progress)
            path, peaks = folder / "sound.wav", [np.zeros(0, np.float32)]
            with _writing(path) as sound:
                for block in stretches(blocks, 1000 * hop, 1000 * hop):
                    if sound.frames + len(block) > _MAX_SAMPLES:
                        raise ValueError(f"{files[0]} is too long to review. Split it at 37 hours.")
                    sound.write(block.clip(-1, 1))
                    peaks.append(np.maximum.reduceat(abs(block), range(0, len(block), hop)))
                seconds = sound.frames / RATE
        if not seconds:
            raise ValueError(f"{files[0]} holds no sound.")
        heights = np.concatenate(peaks)
        heights = (heights / max(float(np.quantile(heights, 0.995)), 1e-4)).clip(0, 1)
        return cls(
            path, seconds, np.uint8(255 * heights).tobytes(), found.clock if found else clock
        )


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(path, "w", RATE, 1, "PCM_16") as sound:
            yield sound
    except (soundfile.LibsndfileError, AssertionError) as error:  # It asserts that all was written.
        raise OSError(
            f"Cannot write a copy of the sound in {path.parent.parent}. It takes 115 MB for each "
            "hour. Make room there, or set TMPDIR to another folder."
        ) from error
