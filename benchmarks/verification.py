"""Accuracy and speed of speaker verification, beside sherpa-onnx's extractor and a plain cosine.

FOLDER holds background.txt, enroll.txt and trials*.txt, as `pycasp verify evaluate` takes them.
Every system gets the same samples, and sherpa-onnx gets the same network. With --episodes, it names
the voices in recordings that lie beside their RTTM files instead.
"""

import argparse
import functools
import os
import shutil
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import sherpa_onnx
from common import Table, print_machine
from degradations import RATE, clean, clipped, mp3, noisy, opus, reverberant, room, telephone

import pycasp
from pycasp_apps.common import pretrained
from pycasp_apps.common.numerics import unit
from pycasp_apps.speech.embeddings import Utterance
from pycasp_apps.verification import Speakers, evaluation
from pycasp_apps.verification.evaluation import Tradeoff
from pycasp_apps.verification.gallery import Gallery
from pycasp_apps.verification.pieces import pieces_of
from pycasp_apps.verification.verifier import Verifier

METHODS = "neural", "thesis"
load = functools.cache(pycasp.load_audio)
one_room = room(0.6)


def shortened(samples: np.ndarray) -> np.ndarray:
    return samples[len(samples) // 2 - 3 * RATE // 4 :][: 3 * RATE // 2]


def bad_call(samples: np.ndarray) -> np.ndarray:
    return telephone(noisy(one_room(samples), 20))


# The channels of the background, the enrolment and the test.
ROWS = {
    "as recorded": (clean, clean, clean),
    "test: cut to 1.5 s": (clean, clean, shortened),
    "test: reverberation": (clean, clean, reverberant),
    "test: telephone band": (clean, clean, telephone),
    "test: white noise": (clean, clean, noisy),
    "both: telephone band": (clean, telephone, telephone),
    "both: white noise": (clean, noisy, noisy),
    "both: one room": (clean, one_room, one_room),
    "both: room, noise and telephone": (clean, bad_call, bad_call),
    "both: MP3 at 24 kbit/s": (clean, mp3, mp3),
    "both: Opus at 8 kbit/s": (clean, opus, opus),
    "both: clipped hard": (clean, clipped, clipped),
    "background too: telephone band": (telephone, telephone, telephone),
    "background too: white noise": (noisy, noisy, noisy),
    "background only: telephone band": (telephone, clean, clean),
}


@functools.cache
def degraded(path: Path, degrade: Callable) -> np.ndarray:
    return np.float32(degrade(load(path)))


class Sherpa:
    """A speaker is the mean of the embeddings of their clips."""

    def __init__(self) -> None:
        model = str(pretrained.load(pretrained.SPEAKER).path)
        config = sherpa_onnx.SpeakerEmbeddingExtractorConfig(model, len(os.sched_getaffinity(0)))
        self._extractor = sherpa_onnx.SpeakerEmbeddingExtractor(config)
        self.embed = functools.cache(self._embed)

    def scores(self, enrolments: dict, trials: list, enrolled: Callable, tested: Callable) -> list:
        speakers = {
            name: unit(sum(self.embed(path, enrolled) for path in paths))
            for name, paths in enrolments.items()
        }
        return [speakers[trial.speaker] @ self.embed(trial.path, tested) for trial in trials]

    def _embed(self, path: Path, degrade: Callable) -> np.ndarray:
        stream = self._extractor.create_stream()
        stream.accept_waveform(RATE, degraded(path, degrade))
        stream.input_finished()
        return unit(np.array(self._extractor.compute(stream)))


def create(scratch: Path, recordings: Sequence[np.ndarray], method: str) -> Path:
    path = Path(tempfile.mkdtemp(dir=scratch), "store")
    Speakers.create(path, *recordings, rate=RATE, method=method)
    return path


def embed_all(verifier: Verifier, trials: list, degrade: Callable) -> dict:
    """A clip with too little speech is left out, and so is rejected."""
    speech = {}
    for path in dict.fromkeys(trial.path for trial in trials):
        try:
            pieces = pieces_of(Utterance.of(degraded(path, degrade), RATE))
        except ValueError:
            continue
        (speech[path],) = verifier.method.embed([pieces])
    return speech


def try_in_groups(verifier: Verifier, size: int, trials: list, speech: dict) -> np.ndarray:
    """The score and the threshold of each trial, when so many are enrolled at a time."""
    names, found = list(verifier.voiceprints), {}
    for first in range(0, len(names), size):
        group = {name: verifier.voiceprints[name] for name in names[first : first + size]}
        few = Verifier(verifier.method, group, verifier.calibration)
        for path, each in speech.items():
            for name, score in few.score_speech(each).items():
                found[name, path] = score.value, few.threshold(score, 0.01)
    return np.array([found.get((trial.speaker, trial.path), (-99, 0)) for trial in trials]).T


def identify_all(verifier: Verifier, trials: list, speech: dict) -> tuple[float, float]:
    """The shares of clips that get a name without their speaker enrolled, and none with them."""
    names, targets = set(verifier.voiceprints), [t for t in trials if t.is_target]
    named = missed = 0
    for speaker, _, path, _ in targets:
        named += path in speech and bool(verifier.best(speech[path], [*names - {speaker}])[1])
        missed += path not in speech or verifier.best(speech[path], [*names])[1].speaker != speaker
    return 100 * named / len(targets), 100 * missed / len(targets)


def accuracy(folder: Path, scratch: Path, rows: Sequence[str], methods: Sequence[str]) -> None:
    background = evaluation.read_background(folder / "background.txt")
    enrolments = evaluation.read_enrolments(folder / "enroll.txt")
    trials = {
        f.name: evaluation.read_trials(f, enrolments) for f in sorted(folder.glob("trials*.txt"))
    }
    sherpa, seconds = Sherpa(), {}

    def timed(step: tuple, function: Callable, *arguments: object) -> object:
        began, result = time.perf_counter(), function(*arguments)
        seconds.setdefault(step, time.perf_counter() - began)
        return result

    @functools.cache
    def empty(method: str, degrade: Callable) -> Path:
        recordings = [degraded(path, degrade) for path in background]
        return timed((method, "init"), create, scratch, recordings, method)

    @functools.cache
    def enrolled(method: str, of_background: Callable, degrade: Callable) -> Verifier:
        speakers = Speakers(path := shutil.copy(empty(method, of_background), scratch / "store"))
        clips = {name: [degraded(p, degrade) for p in paths] for name, paths in enrolments.items()}
        enroll = functools.partial(speakers.enroll, rate=RATE, force=True)
        timed((method, "enrol"), lambda: [enroll(name, *clips[name]) for name in clips])
        return Gallery(path).verifier()

    table = Table(
        "Errors in percent. False accepts are at the default of 1%, with 1, 3 or all enrolled.\n"
        "worst is for the one speaker with most. named and unnamed are the errors of identify.",
        *("trials".ljust(42), "method", "sherpa EER", "EER", "minDCF", "misses"),
        *("FA 1", "FA 3", "FA all", "worst", "named", "unnamed"),
    )

    def report(name: str, verifier: Verifier, listed: list, speech: dict, peer: list) -> None:
        is_target, who = (np.array([t[k] for t in listed]) for k in (3, 0))
        results = [try_in_groups(verifier, n, listed, speech) for n in (1, 3, len(enrolments))]
        accepted = [scores > thresholds for scores, thresholds in results]
        tradeoff = Tradeoff.of(results[0][0], is_target)
        table.row(
            *(name, verifier.method.name),
            f"{100 * Tradeoff.of(peer, is_target).equal_error_rate:.2f}" if peer else "",
            f"{100 * tradeoff.equal_error_rate:.2f}",
            f"{tradeoff.min_dcf:.3f}",
            100 * max(np.mean(~each[is_target]) for each in accepted),
            *(f"{100 * np.mean(each[~is_target]):.2f}" for each in accepted),
            100 * max(np.mean(accepted[0][~is_target & (who == each)]) for each in enrolments),
            *identify_all(verifier, listed, speech),
        )

    for row in rows:
        of_background, of_enrolment, of_test = ROWS[row]
        for method in methods:
            verifier = enrolled(method, of_background, of_enrolment)
            speech = timed((method, "test"), embed_all, verifier, trials["trials.txt"], of_test)
            for file in trials if row == "as recorded" else ["trials.txt"]:
                arguments = enrolments, trials[file], of_enrolment, of_test
                peer = method == "neural" and timed(("sherpa", "all"), sherpa.scores, *arguments)
                name = row if file == "trials.txt" else file
                report(name, verifier, trials[file], speech, peer)

    table = Table("Seconds for the first row.", "system".ljust(12), "step".ljust(6), "seconds")
    for (system, step), taken in seconds.items():
        table.row(system, step, taken)


def name_voices(speakers: Speakers, known: Sequence[Path], others: Sequence[Path]) -> Counter:
    """Enrol everyone in the known episodes, and name the true turns of the others."""
    turns = {}
    for episode in [*known, *others]:
        (turns[episode],) = pycasp.read_rttm(episode.with_suffix(".rttm")).values()
    for episode in known:
        speakers.enroll_all(load(episode), turns[episode], rate=RATE, force=True)
    counts, enrolled = Counter(), speakers.enrolled()
    for episode in others:
        named = speakers.name_turns(load(episode), turns[episode], rate=RATE)
        for true, given in {(a[2], b[2]) for a, b in zip(turns[episode], named, strict=True)}:
            if given in enrolled:
                counts["right" if given == true else "wrong"] += 1
            else:
                counts["missed" if true in enrolled else "strangers unnamed"] += 1
    return counts


def podcasts(episodes: Sequence[Path], folder: Path, scratch: Path, methods: Sequence[str]) -> None:
    """Each episode in turn is the background and the enrolment.

    FA is of `test` at 1%, on 4 s of each recording in background.txt, who are all strangers.
    """
    strangers = [load(p)[: 4 * RATE] for p in evaluation.read_background(folder / "background.txt")]
    outcomes = ["right", "missed", "wrong", "strangers unnamed"]
    table = Table("Voices named in the other episodes.", "method", "voices", *outcomes, "FA")
    for method in methods:
        counts, sizes, accepted = Counter(), [], []
        for episode in episodes:
            try:
                speakers = Speakers(path := create(scratch, [load(episode)], method))
            except ValueError:  # Only one voice.
                continue
            counts += name_voices(speakers, [episode], [e for e in episodes if e != episode])
            verifier = Gallery(path).verifier()
            scores = [score for x in strangers for score in verifier.score(x, RATE).values()]
            accepted += [score.value > verifier.threshold(score, 0.01) for score in scores]
            sizes.append(speakers.background_voices)
        span = f"{min(sizes)} to {max(sizes)}"
        table.row(method, span, *(counts[each] for each in outcomes), 100 * np.mean(accepted))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--episodes", type=Path, nargs="+", metavar="FILE")
    options = parser.parse_args()
    print_machine()
    warnings.filterwarnings("ignore", "This speech of|The audio has little")
    with tempfile.TemporaryDirectory() as scratch:
        if options.episodes:
            podcasts(options.episodes, options.folder, Path(scratch), options.methods)
        else:
            accuracy(options.folder, Path(scratch), options.rows, options.methods)
