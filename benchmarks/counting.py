"""The count of speakers, the DER and the confidences, on long simulated meetings.

The turn-taking is real. The model was fitted on other voices, rooms, timings and music.
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import Table
from diarization import RATE, labels_of
from scipy.optimize import linear_sum_assignment

import pycasp
from pycasp.io import Diarization
from pycasp_apps.diarization import Errors, Turn, der, diarize
from pycasp_apps.speech.frames import bridged, frames_in, runs

sys.path.append(str(Path(__file__).parents[1] / "training"))
from meetings import CONDITIONS, Meetings, Voice

MIN_SECONDS = 2  # A person who says less may be missed or invented without counting.
MIN_SHARED = 0.2  # Of the lesser one's speech, for a label to stand for a person.
BINS = (0, 0.5, 0.7, 0.85, 0.95, 1.01)
FIRST_SEED = 1_000_000  # The training meetings have the seeds from 0.

Recording = tuple[np.ndarray, list[Turn]]


class Score(NamedTuple):
    errors: Errors
    is_count_right: bool
    missed: int
    invented: int
    turns: np.ndarray
    """For each turn that was found: its seconds, its confidence, and the share that is right."""


def scored(reference: list[Turn], found: Diarization) -> Score:
    n_frames = round(100 * max(turn.end for turn in [*reference, *found]))
    people, labels = ([*{turn.speaker for turn in side}] for side in (reference, found))
    truth, guess = (
        np.float32([frames_in([x for x in side if x.speaker == k], n_frames) for k in names])
        for side, names in ((reference, people), (found, labels))
    )
    rows, columns = linear_sum_assignment(shared := truth @ guess.T, maximize=True)
    least = np.minimum(truth.sum(axis=1)[rows], guess.sum(axis=1)[columns])
    rows, columns = (each[shared[rows, columns] > MIN_SHARED * least] for each in (rows, columns))
    missed, invented = (
        int((np.delete(side, paired, axis=0).sum(axis=1) >= 100 * MIN_SECONDS).sum())
        for side, paired in ((truth, rows), (guess, columns))
    )
    right, turns = np.zeros_like(guess), []
    right[columns] = truth[rows]
    for turn, confidence in zip(found, found.confidences, strict=True):
        # A confidence is about who speaks, so a pause within a turn counts neither way.
        heard = frames_in([turn], n_frames) & truth.any(axis=0)
        if heard.any():
            share = right[labels.index(turn.speaker), heard].mean()
            turns.append((heard.sum() / 100, confidence, share))
    is_right = len(people) == len(labels)
    return Score(der(reference, found), is_right, missed, invented, np.array(turns))


def read_voices(files: list[Path]) -> list[Voice]:
    """Each person's speech from the one recording in which they say most, the longest first."""
    voices: dict[str, Voice] = {}
    for file in files:
        samples, clips = pycasp.load_audio(file), defaultdict(list)
        for start, end, speaker in labels_of(file)[0]:
            clips[speaker].append(samples[round(start * RATE) : round(end * RATE)])
        for speaker, voice in zip(clips, map(Voice.of, clips.values()), strict=True):
            voices[speaker] = max(voices.get(speaker, voice), voice, key=lambda x: len(x.samples))
    return sorted(voices.values(), key=lambda voice: -len(voice.samples))


def simulated(data: Path, minutes: float) -> Iterator[tuple[str, Iterator[Recording]]]:
    voices = read_voices(sorted(data.glob("speech/diarization/assembled_*.opus")))
    sounds = {
        kind: [(1, [pycasp.load_audio(file) for file in sorted(data.glob(pattern))[::4]])]
        for kind, pattern in (("music", "music/*/*.opus"), ("effect", "events/sneezing/*.opus"))
    }

    def recordings(conditions: set[str]) -> Iterator[Recording]:
        for seed, timing in enumerate(sorted(data.glob("speech/timing/*.rttm")), FIRST_SEED):
            turns = sorted(labels_of(timing)[0])
            turns = [turn for turn in turns if turn.start < turns[0].start + 60 * minutes]
            talk = Counter[str]()
            for start, end, speaker in turns:
                talk[speaker] += round(100 * (end - start))
            pool = np.random.default_rng(seed).permutation(min(2 * len(talk), len(voices)))
            chosen = zip(talk.most_common(), sorted(pool[: len(talk)]), strict=True)
            cast = {name: voices[k] for (name, _), k in chosen}
            samples, speaking = Meetings(sounds, seed).simulate(turns, cast, conditions)
            spans = zip(cast, (bridged(runs(row), 50) / 100 for row in speaking), strict=True)
            yield samples, [Turn(*span, name) for name, own in spans for span in own.tolist()]

    return ((name, recordings({"room", name})) for name in CONDITIONS)


def main(paths: list[Path], minutes: float) -> None:
    kinds = [("as given", ((pycasp.load_audio(file), labels_of(file)[0]) for file in paths))]
    columns = "DER", "count right", "people missed", "people invented", "DER with the count given"
    table, turns = Table("Meetings", "condition", *columns), []
    for name, recordings in simulated(paths[0], minutes) if paths[0].is_dir() else kinds:
        scores, stated = [], Errors()
        for samples, reference in recordings:
            scores.append(scored(reference, found := diarize(samples, rate=RATE, method="neural")))
            if not scores[-1].is_count_right:
                found = diarize(samples, rate=RATE, speakers=len({x.speaker for x in reference}))
            stated += der(reference, found)
        errors, rights, missed, invented, own = zip(*scores, strict=True)
        rates = (f"{each.rate:.1%}" for each in (sum(errors, Errors()), stated))
        counts = f"{sum(rights)} of {len(rights)}", sum(missed), sum(invented)
        table.row(name, next(rates), *counts, next(rates))
        turns += own

    seconds, confidences, rights = np.concatenate(turns).T
    table = Table("Confidence", "turns", "share of the speech", "mean confidence", "right")
    for k in np.unique(bins := np.digitize(confidences, BINS)):
        weights = seconds * (bins == k)
        means = (np.average(each, weights=weights) for each in (confidences, rights))
        shares = (f"{each:.1%}" for each in (weights.sum() / seconds.sum(), *means))
        table.row(f"{BINS[k - 1]} to {min(BINS[k], 1)}", *shares)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    about = "the folder of test data to simulate from, or else recordings beside their RTTM"
    parser.add_argument("paths", nargs="+", type=Path, help=about)
    parser.add_argument("--minutes", type=float, default=10, help="of each simulated meeting")
    main(**vars(parser.parse_args()))
