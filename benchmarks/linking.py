"""The errors and the speed of `link`, on recordings that share speakers, beside their RTTM."""

import argparse
import itertools
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
from common import Table
from degradations import RATE, clean, mp3, noisy, opus, room, telephone
from diarization import labels_of

import pycasp
from pycasp.io import Diarization
from pycasp_apps.diarization import Turn, der, diarize, link

CHANNELS = room(0.3), opus, room(0.6), telephone, mp3, room(0.45), noisy, clean


def end_to_end(recordings: list[list[Turn]]) -> list[Turn]:
    """All the turns as one recording, so that a label must mean one person throughout."""
    starts = itertools.count(0, 100_000)
    pairs = zip(starts, recordings, strict=False)
    return [Turn(start + a, start + b, name) for start, turns in pairs for a, b, name in turns]


def owners(reference: list[Turn], found: list[Turn]) -> dict[str, str]:
    """For each label, the person who has most of its time."""
    shared = {turn.speaker: Counter[str]() for turn in found}
    for ours, true in itertools.product(found, reference):
        overlap = min(ours.end, true.end) - max(ours.start, true.start)
        shared[ours.speaker][true.speaker] += max(overlap, 0)
    return {label: seconds.most_common(1)[0][0] for label, seconds in shared.items()}


def accuracy(files: list[Path]) -> list[Diarization]:
    columns = (
        "DER as one set",
        "DER one by one",
        "people",
        "labels",
        "pairs joined wrongly",
        "pairs left apart",
    )
    table, references = Table("Linking", "recordings", *columns), [labels_of(x)[0] for x in files]
    for name, channels in ("as they are", [clean]), ("each in another channel", CHANNELS):
        sounds = zip(itertools.cycle(channels), map(pycasp.load_audio, files), strict=False)
        results = [diarize(spoil(samples), rate=RATE) for spoil, samples in sounds]
        found = [*link(dict(enumerate(results))).values()]
        voices = [
            each for pair in zip(references, found, strict=True) for each in owners(*pair).items()
        ]
        pairs = Counter((a[0] == b[0], a[1] == b[1]) for a, b in itertools.combinations(voices, 2))
        first, *others = map(der, references, found)
        rates = der(end_to_end(references), end_to_end(found)).rate, sum(others, first).rate
        counts = (len({x.speaker for turns in side for x in turns}) for side in (references, found))
        wrong = (f"{pairs[not x, x]} of {pairs[True, x] + pairs[False, x]}" for x in (False, True))
        table.row(name, *(f"{rate:.1%}" for rate in rates), *counts, *wrong)
    return results


def speed(results: list[Diarization], count: int) -> None:
    """The slowest case: nearly everyone is new, since each copy's voices are scrambled."""
    rng, many = np.random.default_rng(0), {}
    for number, turns in zip(range(count), itertools.cycle(results)):
        many[number] = copy = Diarization.of(turns)
        signs = rng.choice([-1, 1], size := len(next(iter(turns.embeddings.values()))))
        copy.voices = {k: np.append(x[:-size], x[-size:] * signs) for k, x in turns.voices.items()}
    start = time.perf_counter()
    found = link(many)
    seconds = time.perf_counter() - start
    tracemalloc.start()
    link(many)
    megabytes = tracemalloc.get_traced_memory()[1] // 10**6
    n_people = len({turn.speaker for turns in found.values() for turn in turns})
    Table("Speed", "recordings", "people", "seconds", "MB").row(count, n_people, seconds, megabytes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    speed(accuracy(parser.parse_args().files), 1000)
