"""Cutting a recording by its turns, in one pass and at its own rate."""

import re
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import numpy as np

from pycasp import Turn
from pycasp.io import sound_tracks
from pycasp_apps.common.audio_files import AudioStream, Samples
from pycasp_apps.speech import microphones
from pycasp_apps.speech.frames import frames_in

Clips = dict[str, list[Turn]]
"""The turns that go into each file, by the file's name without its ending."""
_Writer = Callable[[str], AbstractContextManager[Callable[[Samples], None]]]

_MAX_NAME_BYTES = 80
_SLACK_SECONDS = 0.5  # People round the end of the last turn, and codecs differ in their padding.


def clips_of(recording: Path, turns: Sequence[Turn], by: str) -> Clips:
    """Name the files. Each name begins with the recording's, so recordings can share a folder."""
    stem, names, taken = file_name(recording.stem), {}, set[str]()
    for speaker in dict.fromkeys(turn.speaker for turn in turns):
        name = file_name(speaker)
        while name.casefold() in taken:  # Many disks ignore case.
            name += "_"
        names[speaker] = name
        taken.add(name.casefold())
    clips: Clips = {}
    for number, turn in enumerate(turns, 1):
        place = f"_{number:0{max(len(str(len(turns))), 4)}}" if by == "turn" else ""
        clips.setdefault(f"{stem}{place}_{names[turn.speaker]}", []).append(turn)
    return clips


def tracks_of(recording: Path, turns: Sequence[Turn]) -> dict[str, int | None]:
    """Each speaker's sound track, or None unless the tracks hold different people."""
    tracks: dict[str, int | None] = dict.fromkeys(turn.speaker for turn in turns)
    if len(sound_tracks(recording)) > 1 and (found := microphones.separate([recording])):
        for speaker in tracks:
            own = frames_in((t for t in turns if t.speaker == speaker), found.speech.shape[1])
            shares = (found.speech & own).sum(axis=1) / (found.speech | own).sum(axis=1)
            tracks[speaker] = found.microphones[shares.argmax()].track
    return tracks


def cut(
    sound: AudioStream, clips: Mapping[str, Sequence[Turn]], writer: _Writer
) -> tuple[int, list[Turn]]:
    """Write each clip, whose turns must not overlap.

    Returns how many clips were written, and the turns that reach past the end of the sound. A file
    is open only from its first turn to its last, so there may be any number of files.
    """
    spans = deque(
        sorted(
            (round(start * sound.rate), round(end * sound.rate), name)
            for name, turns in clips.items()
            for start, end, _ in turns
        )
    )
    n_left, n_written, seconds = Counter(name for *_, name in spans), 0, 0.0
    files: dict[str, tuple[ExitStack, Callable[[Samples], None]]] = {}
    current: list[tuple[int, int, str]] = []
    with ExitStack() as everything:
        for offset, block in _with_offsets(sound.blocks):
            while spans and spans[0][0] < offset + len(block):
                current.append(spans.popleft())
            for start, stop, name in current:
                if name not in files:
                    stack = everything.enter_context(ExitStack())
                    files[name] = stack, stack.enter_context(writer(name))
                    n_written += 1
                files[name][1](np.ascontiguousarray(block[max(start - offset, 0) : stop - offset]))
                n_left[name] -= stop <= offset + len(block)
                if not n_left[name]:
                    files.pop(name)[0].close()
            current = [span for span in current if span[1] > offset + len(block)]
            seconds = (offset + len(block)) / sound.rate
    turns = (turn for own in clips.values() for turn in own)
    return n_written, [t for t in turns if t.start >= seconds or t.end > seconds + _SLACK_SECONDS]


def _with_offsets(blocks: Iterable[Samples]) -> Iterator[tuple[int, Samples]]:
    offset = 0
    for block in blocks:
        yield offset, block
        offset += len(block)


def file_name(name: str) -> str:
    """Make a name safe as a file's name on any system, and in a shell."""
    composed = unicodedata.normalize("NFC", name)
    kept = "".join(c if c in "-." or unicodedata.category(c)[0] in "LMN" else "_" for c in composed)
    return re.sub(r"^[-.]", "_", kept.encode()[:_MAX_NAME_BYTES].decode(errors="ignore"))
