"""Recordings made from the demo's three voices."""

import av
import numpy as np
from scipy import signal

from pycasp import Turn, read_rttm, read_uem

RATE = 16000


def speakers_of(turns):
    return list(dict.fromkeys(turn.speaker for turn in turns))


def labelled(files):
    """Each recording, with the turns and any scored regions that lie beside it."""
    for file in files:
        (turns,), uem = read_rttm(file.with_suffix(".rttm")).values(), file.with_suffix(".uem")
        yield file, turns, read_uem(uem)[file.stem] if uem.exists() else None


def opening(conversation, n_turns):
    """The samples and turns of the demo up to the end of so many turns. Three have one of each."""
    samples, turns = conversation
    return samples[: int((turns[n_turns - 1].end + 0.3) * RATE)], turns[:n_turns]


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


def stems(conversation):
    """Each speaker's samples alone, with silence while the others talk."""
    samples, turns = conversation
    own = {name: np.zeros_like(samples) for name in speakers_of(turns)}
    for start, end, name in turns:
        span = slice(int((start - 0.1) * RATE), int((end + 0.1) * RATE))
        own[name][span] = samples[span]
    return list(own.values())


def leaked(samples, decibels, delay=0.004):
    """As another microphone in the room hears them."""
    length = int(0.4 * RATE)
    room = np.random.default_rng(0).normal(size=length) * 10 ** (-3 * np.arange(length) / length)
    room[0] = np.linalg.norm(room)
    response = np.pad(room / np.linalg.norm(room), (int(delay * RATE), 0)) * 10 ** (decibels / 20)
    return signal.oaconvolve(samples, response)[: len(samples)]


def write_tracks(path, *tracks, languages=()):
    """A Matroska file with a mono sound track for each."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream("pcm_s16le", RATE, layout="mono") for _ in tracks]
        for stream, language in zip(streams, languages, strict=False):
            stream.metadata["language"] = language
        for start in range(0, len(tracks[0]), RATE):
            for stream, samples in zip(streams, tracks, strict=True):
                if not (second := np.float32([samples[start : start + RATE]])).size:
                    continue
                frame = av.AudioFrame.from_ndarray(second, "flt", "mono")
                frame.sample_rate, frame.pts = RATE, start
                container.mux(stream.encode(frame))
    return path
