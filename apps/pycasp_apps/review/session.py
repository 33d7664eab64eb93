"""One recording under review: its files, which are found or made, and opened once."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from pycasp.io import (
    MediaClock,
    format_turns,
    looks_like_turns,
    read_text,
    rttm_id,
    sound_tracks,
    turn_format_for_path,
    watch_media_clock,
)
from pycasp_apps.common.files import Input
from pycasp_apps.common.results import Results, check_places, encoded
from pycasp_apps.common.turns import (
    TranscriptFinder,
    linked_folder,
    transcripts_beside,
    turns_beside,
)
from pycasp_apps.review.document import Document
from pycasp_apps.review.words import Words
from pycasp_apps.speech import microphones
from pycasp_apps.speech.frames import RATE, Samples, sample_blocks, stretches
from pycasp_apps.transcripts import Transcript

_PEAKS_PER_SECOND = 50
_MAX_SAMPLES = (1 << 31) - 1024  # What the header of a WAV file can count.


class Playback(NamedTuple):
    """A copy of a recording that any browser can play and seek in, and its waveform."""

    path: Path
    seconds: float
    peaks: bytes
    """The waveform's heights, from 0 to 255."""
    clock: MediaClock

    @classmethod
    def of(cls, files: list[Path], folder: Path) -> "Playback":
        """Write a mono WAV file in `folder`, with all microphones mixed, at the turns' times."""
        progress, hop = sys.stderr.isatty(), RATE // _PEAKS_PER_SECOND
        found = None
        if len(files) > 1 or len(sound_tracks(files[0])) > 1:
            found = microphones.separate(files, progress=progress)
        with watch_media_clock() as clock:
            source: Path | Samples = files[0]
            if found or len(files) > 1:
                chosen = microphones.chosen(files, None, None)
                signals = found.samples if found else microphones.read(files, chosen)
                source = microphones.mean(signals)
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
        clock = found.clock if found else clock
        return cls(path, seconds, np.uint8(255 * heights).tobytes(), clock)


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


class Session:
    """`files` are a recording's microphones. Its turns and transcript lie at `place` by default."""

    def __init__(
        self,
        files: list[Path],
        place: Path,
        folder: Path,
        tell: Callable[[str], object],
        turns: Path | None = None,
        transcript: Path | None = None,
    ) -> None:
        self.recording, self._files, self._folder = files[0], files, folder
        self._lock, self._playback = threading.Lock(), list[Playback]()
        path = turns or next(iter(turns_beside(place)), place.with_suffix(".rttm"))
        self.words = _words(transcript, [place, turns], tell)
        check_places([(files[0], path)], [*files, *filter(None, [transcript])])
        self._confidences: list[tuple[float, float, float]] = []
        if not path.exists():
            self._diarize(path, tell)
        self.document = Document(path, files[0])
        for copy in self.document.newer_copies():
            tell(f"{copy} holds later edits. To go on with those, name it after the recording.")

    def playback(self) -> Playback:
        with self._lock:
            if not self._playback:
                self._folder.mkdir(exist_ok=True)
                self._playback.append(Playback.of(self._files, self._folder))
            return self._playback[0]

    def release(self) -> None:
        """Delete the copy of the sound, which is made again when it is next wanted."""
        with self._lock:
            while self._playback:
                with contextlib.suppress(OSError):
                    self._playback.pop().path.unlink()

    def confidences(self) -> list[tuple[float, float, float]]:
        """The start, the end and the confidence of each turn, as diarization first gave them."""
        turns = self.words and self.words.transcript.turns
        given = zip(turns, turns.confidences, strict=False) if turns else ()
        return self._confidences or [(turn.start, turn.end, x) for turn, x in given if x == x]

    def offers(self) -> dict[str, str]:
        """For each linked label here, any name that the person has been given elsewhere."""
        from pycasp_apps.diarization.series import Series

        path = self.document.path.resolve()
        if folder := linked_folder(path):
            with contextlib.suppress(ValueError, OSError):
                name = path.relative_to(folder).with_suffix(".rttm")
                return Series(folder, "").offers(name, Results(force=False))
        return {}

    def _diarize(self, path: Path, tell: Callable[[str], object]) -> None:
        from pycasp_apps.diarization import diarize

        format, results, first = turn_format_for_path(path), Results(force=False), self.recording
        results.claim([path], {path: first})
        tell(f"There is no {path} yet, so diarizing {first} first.")
        with results.writing(path) as file:  # Opened first, in case the folder is read-only.
            turns, id = diarize(self._files, progress=sys.stderr.isatty()), rttm_id(first.stem)
            file.write(encoded(format_turns({id: turns}, format, {id: first}, path.parent)))
        self._confidences = [
            (*turn[:2], x) for turn, x in zip(turns, turns.confidences, strict=False)
        ]


def _words(
    given: Path | None, places: list[Path | None], tell: Callable[[str], object]
) -> Words | None:
    if given is not None:
        return Words(given, Transcript(given))
    for place in filter(None, places):
        finder = TranscriptFinder(
            place.parent, [file := Input(place, Path(place.name))], Results(force=False)
        )
        for path in dict.fromkeys([*transcripts_beside(place), *finder.matches(file)]):
            with contextlib.suppress(ValueError):  # It may be turns, or some other JSON.
                if not looks_like_turns(read_text(path)):
                    words = Words(path, Transcript(path))
                    tell(f"Showing the transcript {path}.")
                    return words
    return None
