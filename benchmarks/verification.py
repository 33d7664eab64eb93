"""Accuracy and speed of speaker verification, beside a plain GMM-UBM.

FOLDER holds background.txt, enroll.txt and trials*.txt, as `pycasp verify evaluate` takes them.
With --episodes, it also names the voices in recordings that lie beside their RTTM files.
"""

import argparse
import functools
import itertools
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from common import Table, print_machine
from degradations import RATE, clean, noisy, reverberant, telephone

import pycasp
from pycasp_apps.speech import detect_speech, log_spectra
from pycasp_apps.verification import Speakers, lists
from pycasp_apps.verification.detection import Tradeoff
from pycasp_apps.verification.voiceprint import threshold

load = functools.cache(pycasp.load_audio)


def shortened(samples: np.ndarray) -> np.ndarray:
    return samples[len(samples) // 2 - 3 * RATE // 4 :][: 3 * RATE // 2]


DEGRADATIONS = {
    "white noise at 15 dB": noisy,
    "reverberation": reverberant,
    "telephone band": telephone,
    "cut to 1.5 s": shortened,
}


class Plain:
    """32 Gaussians over 19 MFCCs and their slopes, less their means, and a likelihood ratio."""

    def __init__(self, background: Sequence[np.ndarray]) -> None:
        self.background, self.models = pycasp.GMM(32, 38), {}
        self.background.train(self._frames(background, RATE), max_em_iters=20)

    def enroll(self, name: str, *clips: np.ndarray, rate: int) -> None:
        self.models[name] = self.background.adapt(self._frames(clips, rate))

    def scores(self, clip: np.ndarray, rate: int) -> dict[str, float]:
        models = [self.background, *self.models.values()]
        base, *own = pycasp.gmm.score_many(models, self._frames([clip], rate)).mean(axis=1)
        return dict(zip(self.models, np.array(own) - base, strict=True))

    @staticmethod
    def _frames(clips: Sequence[np.ndarray], rate: int) -> np.ndarray:
        parts = [
            pycasp.mfcc(x, rate, deltas=1)[detect_speech(log_spectra(x, rate)).audible]
            for x in clips
        ]
        parts = [part - part.mean(axis=0) for part in parts if len(part)]
        return np.concatenate(parts, dtype=np.float32)  # ValueError if there is no speech.


def create(scratch: Path, recordings: Sequence[np.ndarray]) -> Speakers:
    return Speakers.create(Path(tempfile.mkdtemp(dir=scratch), "store"), *recordings, rate=RATE)


def timed(function: Callable, *arguments: object) -> tuple[object, float]:
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def enroll_all(system: Speakers | Plain, enrolments: dict, degrade: Callable = clean) -> None:
    for name, paths in enrolments.items():
        system.enroll(name, *(degrade(load(path)) for path in paths), rate=RATE)


def score_all(system: Speakers | Plain, trials: list, degrade: Callable = clean) -> np.ndarray:
    """A clip with too little speech is rejected."""
    by_file = {}
    for path in dict.fromkeys(trial.path for trial in trials):
        try:
            by_file[path] = system.scores(degrade(load(path)), rate=RATE)
        except ValueError:
            by_file[path] = {}
    return np.array([by_file[trial.path].get(trial.speaker, -99) for trial in trials])


def accuracy(folder: Path, scratch: Path) -> Speakers:
    background = [load(path) for path in lists.read_background(folder / "background.txt")]
    enrolments = lists.read_enrolments(folder / "enroll.txt")
    trials = lists.read_trials(folder / "trials.txt", enrolments)
    for path in [*(trial.path for trial in trials), *itertools.chain(*enrolments.values())]:
        load(path)
    enroll_all(create(scratch, background), dict([next(iter(enrolments.items()))]))  # Compiles.

    table, systems = Table("Seconds, after decoding", "system", "init", "enrol", "test"), []
    for name, make in {"PyCASP": functools.partial(create, scratch), "plain": Plain}.items():
        system, to_make = timed(make, background)
        to_enroll, to_test = timed(enroll_all, system, enrolments), timed(score_all, system, trials)
        table.row(name, to_make, to_enroll[1], to_test[1])
        systems.append(system)

    table = Table(
        "Errors in percent. The last three are at the threshold for 1% or 0.1% false accepts.",
        *("trials".ljust(44), "plain EER", "EER", "minDCF", "misses", "FA at 1%", "FA at 0.1%"),
    )

    def row(name: str, systems: Sequence, trials: list, degrade: Callable) -> None:
        ours, plain = (score_all(system, trials, degrade) for system in systems)
        is_target = np.array([trial.is_target for trial in trials])
        tradeoff = Tradeoff.of(ours, is_target)
        table.row(
            name,
            100 * Tradeoff.of(plain, is_target).equal_error_rate,
            100 * tradeoff.equal_error_rate,
            f"{tradeoff.least_cost:.3f}",
            100 * np.mean(ours[is_target] <= threshold(0.01)),
            *(100 * np.mean(ours[~is_target] > threshold(rate)) for rate in (0.01, 0.001)),
        )

    for file in sorted(folder.glob("trials*.txt")):
        row(file.name, systems, lists.read_trials(file, enrolments), clean)
    for name, degrade in DEGRADATIONS.items():
        row(f"test: {name}", systems, trials, degrade)
    for name, of_background, degrade in [
        ("enrolment and test: white noise", clean, noisy),
        ("enrolment and test: telephone band", clean, telephone),
        ("background too: white noise", noisy, noisy),
        ("background too: telephone band", telephone, telephone),
    ]:
        recordings = list(map(of_background, background))
        others = create(scratch, recordings), Plain(recordings)
        for system in others:
            enroll_all(system, enrolments, degrade)
        row(name, others, trials, degrade)

    # Without a clip's own speaker, it is a stranger to all the others.
    scores, is_target = score_all(systems[0], trials), np.array([t.is_target for t in trials])
    passed = scores > threshold(0.01, len(enrolments) - 1)
    named = {trial.path for trial, wrong in zip(trials, passed & ~is_target, strict=True) if wrong}
    print(
        f"\nidentify at 1%: {len(named)} of {len({trial.path for trial in trials})} strangers are "
        f"given a name, and {np.sum(is_target & ~passed)} of {is_target.sum()} speakers are missed."
    )
    return systems[0]


def name_voices(speakers: Speakers, known: Sequence[Path], others: Sequence[Path]) -> Counter:
    """Enrol everyone in the known episodes, and name the true turns of the others."""
    turns = {}
    for episode in [*known, *others]:
        (turns[episode],) = pycasp.read_rttm(episode.with_suffix(".rttm")).values()
    for name in speakers.enrolled():
        speakers.remove(name)
    for episode in known:
        for name in {turn.speaker for turn in turns[episode]}:
            speakers.enroll(name, load(episode), rate=RATE, turns=turns[episode])
    counts, enrolled = Counter(), speakers.enrolled()
    for episode in others:
        named = speakers.name_turns(load(episode), turns[episode], rate=RATE)
        for true, given in {(a[2], b[2]) for a, b in zip(turns[episode], named, strict=True)}:
            if given in enrolled:
                counts["right" if given == true else "wrong"] += 1
            else:
                counts["missed" if true in enrolled else "strangers unnamed"] += 1
    return counts


def podcasts(episodes: Sequence[Path], large: Speakers, folder: Path, scratch: Path) -> None:
    """FA is of `test` at 1%, on 4 s of each recording in background.txt, who are all strangers."""
    strangers = [
        load(path)[: 4 * RATE] for path in lists.read_background(folder / "background.txt")
    ]
    outcomes = ["right", "missed", "wrong", "strangers unnamed"]
    table = Table(
        "Voices named in the other episodes, over each run of so many episodes.",
        *("background".ljust(34), "voices", *outcomes, "FA"),
    )
    for n_known in (1, 3):
        own, given, sizes, scores = Counter(), Counter(), [], []
        for first in range(len(episodes)):
            order = [*episodes[first:], *episodes[:first]]
            known, others = order[:n_known], order[n_known:]
            try:
                speakers = create(scratch, list(map(load, known)))
            except ValueError:  # Only one voice.
                continue
            own += name_voices(speakers, known, others)
            given += name_voices(large, known, others)
            scores += [s for clip in strangers for s in speakers.scores(clip, rate=RATE).values()]
            sizes.append(speakers.background_voices)
        span = f"{min(sizes)} to {max(sizes)}"
        false_accepts = 100 * np.mean(np.array(scores) > threshold(0.01))
        table.row(f"the {n_known} enrolled from", span, *(own[o] for o in outcomes), false_accepts)
        table.row("background.txt", large.background_voices, *(given[o] for o in outcomes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=Path, nargs="+", metavar="FILE")
    options = parser.parse_args()
    print_machine()
    warnings.filterwarnings("ignore", "This speech of|The audio has little")
    with tempfile.TemporaryDirectory() as scratch:
        large = accuracy(options.folder, Path(scratch))
        if options.episodes:
            podcasts(options.episodes, large, options.folder, Path(scratch))
