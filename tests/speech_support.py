"""Recordings made from the demo's three voices."""

import numpy as np

from pycasp import Turn, read_rttm, read_uem

RATE = 16000


def speakers_of(turns):
    return list(dict.fromkeys(turn.speaker for turn in turns))


def labelled(files):
    """Each recording, with the turns and any scored regions that lie beside it."""
    for file in files:
        (turns,), uem = read_rttm(file.with_suffix(".rttm")).values(), file.with_suffix(".uem")
        yield file, turns, read_uem(uem)[file.stem] if uem.exists() else None


def voices(conversation, *names):
    """The turns of some of the demo's speakers, each with a little of the pause on either side."""
    samples, turns = conversation
    spans = [(start - 0.15, end + 0.15) for start, end, speaker in turns if speaker in names]
    return np.concatenate([samples[int(start * RATE) : int(end * RATE)] for start, end in spans])


def dialogue(conversation, names, *, turn_seconds, pause):
    """Samples and turns, in which these voices alternate until one has no more to say."""
    length, silence = int(turn_seconds * RATE), np.zeros(int(pause * RATE), np.float32)
    speech = {name: voices(conversation, name) for name in names}
    pieces, turns = [], []
    for first in range(0, min(map(len, speech.values())) - length, length):
        for name in names:
            start = sum(map(len, pieces)) / RATE
            pieces += [speech[name][first : first + length], silence]
            turns.append(Turn(start, start + length / RATE, name))
    return np.concatenate(pieces), turns
