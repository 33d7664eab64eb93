"""From a label for each frame to turns."""

import numpy as np

from pycasp import Turn
from pycasp_apps.diarization.blocks import Labels
from pycasp_apps.speech.detector import Speech
from pycasp_apps.speech.frames import seconds
from pycasp_apps.speech.masks import bridged, runs

NOBODY = -1


def turns_of(speech: Speech, labels: Labels, shortest: int, longest_pause: int) -> list[Turn]:
    """Lengths are in frames. A turn under `shortest` joins its neighbour in unbroken speech, and
    one speaker's turns with no more than `longest_pause` between them are one."""
    heard = np.flatnonzero(speech.audible)
    changes = np.flatnonzero(np.diff(labels)) + 1
    middles = (heard[changes - 1] + heard[changes] + 1) // 2
    lengths = np.diff(middles, prepend=0, append=len(speech.turns))
    by_frame = np.append(labels[:1] if len(labels) else [0], labels[changes]).repeat(lengths)

    spans: list[list[int]] = []
    for offset, end in runs(speech.turns).tolist():
        for start, stop, label in _without_slivers(by_frame[offset:end], shortest):
            if spans and spans[-1][2] == label and offset + start - spans[-1][1] <= longest_pause:
                spans[-1][1] = offset + stop
            else:
                spans.append([offset + start, offset + stop, label])
    return _named(spans)


def overlapping_turns(
    first: Labels, second: Labels, shortest: int, longest_pause: int
) -> list[Turn]:
    """From two labels for each frame, either of which may be NOBODY."""
    spans = []
    for label in range(max(first.max(initial=-1), second.max(initial=-1)) + 1):
        own = bridged(runs((first == label) | (second == label)), longest_pause)
        spans += [[start, stop, label] for start, stop in own.tolist() if stop - start >= shortest]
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


def _without_slivers(labels: Labels, shortest: int) -> list[tuple[int, int, int]]:
    """(start, stop, label) for each run in unbroken speech."""
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    lengths = np.diff(starts, append=len(labels))
    starts = starts[lengths >= min(shortest, lengths.max())]
    starts = starts[np.diff(labels[starts], prepend=-1) != 0]
    edges = [0, *starts[1:].tolist(), len(labels)]
    return list(zip(edges[:-1], edges[1:], labels[starts].tolist(), strict=True))
