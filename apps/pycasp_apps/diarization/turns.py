"""From a label for each frame to turns."""

from collections.abc import Callable, Iterable

import numpy as np

from pycasp import Turn
from pycasp_apps.diarization.recording import Options, SpeechFeatures
from pycasp_apps.diarization.speaker_models import Labels
from pycasp_apps.speech.detector import Speech
from pycasp_apps.speech.frames import Mask, bridged, runs, seconds

NOBODY = -1
# People hear a pause this long as part of a turn, if the same voice goes on after it.
MAX_PAUSE_FRAMES = 70


def turns_by(
    label_frames: Callable[[SpeechFeatures, Options], Labels],
    recording: SpeechFeatures,
    options: Options,
    min_frames: int,
) -> list[Turn]:
    """For a method that gives one label to each audible frame."""
    if not recording.speech.turns.any():
        return []
    options = options.feasible(len(recording.frames))
    labels = label_frames(recording, options)
    max_pause = MAX_PAUSE_FRAMES if options.speech is None else 0
    turns = turns_of(recording.speech, labels, min_frames, max_pause)
    if len({turn.speaker for turn in turns}) < options.min_speakers:  # One has only slivers.
        return turns_of(recording.speech, labels, 1, max_pause)
    return turns


def turns_of(speech: Speech, labels: Labels, min_frames: int, max_pause: int) -> list[Turn]:
    """Lengths are in frames. A turn under `min_frames` joins its neighbour in unbroken speech, and
    one speaker's turns with no more than `max_pause` between them are one."""
    audible = np.flatnonzero(speech.audible)
    changes = np.flatnonzero(np.diff(labels)) + 1
    middles = (audible[changes - 1] + audible[changes] + 1) // 2
    lengths = np.diff(middles, prepend=0, append=len(speech.turns))
    by_frame = np.append(labels[:1] if len(labels) else [0], labels[changes]).repeat(lengths)

    spans: list[list[int]] = []
    for offset, end in runs(speech.turns).tolist():
        for start, stop, label in _without_slivers(by_frame[offset:end], min_frames):
            if spans and spans[-1][2] == label and offset + start - spans[-1][1] <= max_pause:
                spans[-1][1] = offset + stop
            else:
                spans.append([offset + start, offset + stop, label])
    return _named(spans)


def overlapping_turns(first: Labels, second: Labels, min_frames: int, max_pause: int) -> list[Turn]:
    """From two labels for each frame, either of which may be NOBODY."""
    labels = range(max(first.max(initial=-1), second.max(initial=-1)) + 1)
    return turns_of_masks(((first == k) | (second == k) for k in labels), min_frames, max_pause)


def turns_of_masks(masks: Iterable[Mask], min_frames: int, max_pause: int) -> list[Turn]:
    """From the frames in which each person speaks."""
    spans = [
        [start, stop, label]
        for label, mask in enumerate(masks)
        for start, stop in bridged(runs(mask), max_pause).tolist()
        if stop - start >= min_frames
    ]
    return _named(sorted(spans))


def nearest_label(labels: Labels) -> Labels:
    """The labels, with the nearest one in place of each NOBODY, or 0 if there is none."""
    if not len(rows := np.flatnonzero(labels != NOBODY)):
        return np.zeros_like(labels)
    middles = (rows[1:] + rows[:-1] + 1) // 2
    return np.asarray(labels[rows].repeat(np.diff(middles, prepend=0, append=len(labels))))


def _named(spans: list[list[int]]) -> list[Turn]:
    """From [start, stop, label], in order of time."""
    numbers = {label: n for n, label in enumerate(dict.fromkeys(span[2] for span in spans), 1)}
    return [
        Turn(seconds(start), seconds(stop), f"speaker_{numbers[label]}")
        for start, stop, label in spans
    ]


def _without_slivers(labels: Labels, min_frames: int) -> list[tuple[int, int, int]]:
    """(start, stop, label) for each run in unbroken speech."""
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    lengths = np.diff(starts, append=len(labels))
    starts = starts[lengths >= min(min_frames, lengths.max())]
    starts = starts[np.diff(labels[starts], prepend=-1) != 0]
    edges = [0, *starts[1:].tolist(), len(labels)]
    return list(zip(edges[:-1], edges[1:], labels[starts].tolist(), strict=True))
