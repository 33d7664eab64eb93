"""Diarization of calls with a channel for each side, as they are, with crosstalk and out of step.

REFERENCES is a folder with an RTTM file for each call.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import soundfile
from common import Table, best_times
from degradations import RATE, noisy, room

import pycasp
from pycasp_apps.diarization import Errors, der, diarize
from pycasp_apps.speech.microphones import Microphone, read

METHODS = "neural", "hmm"


def as_file(channels: list[np.ndarray]) -> io.BytesIO:
    soundfile.write(file := io.BytesIO(), np.transpose(channels), RATE, "FLOAT", format="WAV")
    return file


def with_crosstalk(sides: list[np.ndarray], decibels: float) -> list[np.ndarray]:
    """Each hears the other through a room, and the second's gain is 12 dB lower."""
    a, b = (side / side.std() / 30 for side in sides)
    leak_a, leak_b = (x / x.std() / 30 * 10 ** (decibels / 20) for x in map(room(0.4), (a, b)))
    return [noisy(a + leak_b, 35), noisy(b + leak_a, 35) / 4]


def out_of_step(channels: list[np.ndarray], seconds: float) -> list[np.ndarray]:
    """The second is late by this much, or early if it is negative."""
    (first, second), n = channels, round(seconds * RATE)
    return [first, np.pad(second, (max(n, 0), max(-n, 0)))[max(-n, 0) :][: len(first)]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("references", type=Path)
    parser.add_argument("calls", nargs="+", type=Path)
    arguments = parser.parse_args()
    sides = [read([call], [Microphone(0, 1, 1), Microphone(0, 1, 2)]) for call in arguments.calls]
    truths = [pycasp.read_rttm(arguments.references / f"{c.stem}.rttm") for c in arguments.calls]
    rows = {"as they are": arguments.calls}
    rows |= {
        f"crosstalk at {d} dB": [as_file(with_crosstalk(s, d)) for s in sides] for d in (-20, -10)
    }
    for name, seconds in {"0.3 s late": 0.3, "1 s early": -1}.items():
        calls = [out_of_step(with_crosstalk(s, -20), seconds) for s in sides]
        rows[f"channels, {name}"] = [as_file(call) for call in calls]
        rows[f"files, {name}"] = [[as_file([side]) for side in call] for call in calls]
    table = Table("DER", "calls", *(f"{m}, {c}" for m in METHODS for c in ("mix", "auto")))
    for name, files in rows.items():
        cells = []
        for method in METHODS:
            for channels in ("mix", "auto"):
                found = [diarize(file, method=method, channels=channels) for file in files]
                errors = [der(*truth.values(), t) for truth, t in zip(truths, found, strict=True)]
                cells.append(f"{sum(errors, Errors()).rate:.1%}")
        table.row(name, *cells)

    mix = np.concatenate([a + b for a, b in sides])
    stereo, table = as_file([mix, mix]), Table("Ordinary stereo WAV", "method", "auto over mix")
    for method in METHODS:
        auto, plain = best_times(
            *(lambda c=c, m=method: diarize(stereo, method=m, channels=c) for c in ("auto", "mix"))
        )
        table.row(method, auto / plain)
