"""Accuracy of event labels, search and timelines, on labelled clips and videos assembled from them.

FOLDER holds labels.csv, with folds. Whatever is scored comes from a fold that was not trained on.
With --strange, it also counts how often recordings of other things are called none.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from common import Table
from events_videos import (
    Placed,
    assemble,
    average_precision,
    clips_of,
    is_found,
    trimmed,
    write_list,
    write_video,
)

import pycasp
from pycasp_apps.common.files import media_files
from pycasp_apps.events import Detector, Index
from pycasp_apps.events.search import Vocabulary, soundtrack

Clips = Sequence[tuple[Path, str, str]]
Representation = Callable[[np.ndarray], np.ndarray]
"""From a mask of the training clips to a row for every clip."""

MISS_RATES = 0, 0.02, 0.05, 0.1
EVENTS_IN_A_VIDEO = 4


def standardised(rows: np.ndarray) -> Representation:
    width = np.sqrt(rows.shape[1])
    return lambda known: (rows - rows[known].mean(axis=0)) / rows[known].std(axis=0) / width


def representations(paths: Sequence[Path]) -> dict[str, Representation]:
    """Those that the detector is compared with. Rows have a length of about 1."""
    tracks = [soundtrack(path) for path in paths]
    cepstra = [pycasp.mfcc(path, n_coefficients=20, include_c0=True, deltas=1) for path in paths]

    def words(known: np.ndarray) -> np.ndarray:
        vocabulary = Vocabulary.learn([tracks[k] for k in np.flatnonzero(known)], None)
        return np.array([vocabulary.tf_idf(s, vocabulary.words(s)) for s, _ in tracks])

    def adapted(known: np.ndarray) -> np.ndarray:
        loud = [c[c[:, 0] > c[:, 0].max() - 56, 1:] for c in cepstra]  # 50 dB, in units of c0.
        background = pycasp.GMM(32, 39, variance_floor=1e-3)
        background.train([loud[k] for k in np.flatnonzero(known)])
        weights, means, variances = background.get_parameters()
        rows = np.vstack([background.supervector(frames) for frames in loud]) - means.ravel()
        rows *= np.sqrt(weights[:, None] / variances).ravel()
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    simplified = np.array([sounds.supervectors.mean(axis=0) for sounds, _ in tracks])
    simplified[:, 60:] = np.log(simplified[:, 60:])
    return {
        "thesis: TF-IDF of words": words,
        "thesis: simplified supervector": standardised(simplified),
        "background-model supervector": adapted,
        "MFCC means and deviations": standardised(
            np.array([np.append(c.mean(axis=0), c.std(axis=0)) for c in cepstra])
        ),
    }


def compare(clips: Clips, folder: Path) -> None:
    paths, labels, folds = map(np.array, zip(*clips, strict=True))
    table = Table("Cross-validated accuracy", "representation".ljust(32), "accuracy")
    for name, represent in representations(paths).items():
        n_right = 0
        for known in (folds != fold for fold in np.unique(folds)):
            rows, svm = represent(known), pycasp.SVM()
            svm.train(rows[known], labels[known], cost=10, gamma=1)
            n_right += (svm.classify(rows[~known]) == labels[~known]).sum()
        table.row(name, f"{n_right / len(clips):.1%}")
    table.row("texture", f"{Detector.train(folder / 'labels.csv').accuracy:.1%}")


def scores(clips: Clips, detectors: dict[str, Detector], strange: Sequence[Path]) -> None:
    """Each detector was calibrated within its own training folds."""
    sounds = [(pycasp.load_audio(path), label, detectors[fold]) for path, label, fold in clips]
    others = [
        [pycasp.load_audio(path)[: 5 * 16000] for path in media_files([folder])]
        for folder in strange
    ]
    names = (f"none, of {len(o)} in {f.name}" for f, o in zip(strange, others, strict=True))
    table = Table("Calling sound none", "miss rate", "right", "none", *names)
    for rate in MISS_RATES:
        found = [(d.detect(x, rate=16000, miss_rate=rate), label) for x, label, d in sounds]
        shares = [
            [event.label == label for event, label in found],
            [event.label == "none" for event, _ in found],
            *(
                [
                    detector.detect(x, rate=16000, miss_rate=rate).label == "none"
                    for detector in detectors.values()
                    for x in own
                ]
                for own in others
            ),
        ]
        table.row(str(rate), *(f"{np.mean(share):.1%}" for share in shares))
        if rate == 0:
            given, right = np.array([event.score for event, _ in found]), np.array(shares[0])
    table = Table("Calibration", "scores", "clips", "mean score", "right")
    for low, high in (0, 0.7), (0.7, 0.9), (0.9, 1):
        own = (low < given) & (given <= high)
        means = (f"{values[own].mean():.0%}" for values in (given, right))
        table.row(f"{low} to {high}", own.sum(), *means)


def videos(clips: Clips, folder: Path, seconds: float) -> dict[Path, list[Placed]]:
    """Every clip once, and no label twice in a video."""
    rng, by_label, truth = np.random.default_rng(0), {}, {}
    for path, label, _ in clips:
        by_label.setdefault(label, []).append((trimmed(path), label))
    folder.mkdir()
    while left := [own for own in by_label.values() if own]:
        left.sort(key=lambda own: rng.random() - len(own))
        chosen = [own.pop() for own in left[:EVENTS_IN_A_VIDEO]]
        sound, events = assemble([chosen[k] for k in rng.permutation(len(chosen))], rng, seconds)
        path = folder / f"{len(truth)}{('.mp4', '.webm')[len(truth) % 2]}"
        truth[write_video(path, sound)] = events
    return truth


def timelines(sets: dict[str, list[tuple[Detector, dict[Path, list[Placed]]]]]) -> None:
    table = Table("Timelines", "videos", "events", "found within 1 s", "reported", "those right")
    for name, parts in sets.items():
        pairs = [(own, d.timeline(path)) for d, truth in parts for path, own in truth.items()]
        hits = [is_found(event, found) for own, found in pairs for event in own]
        right = [is_found(event, own) for own, found in pairs for event in found]
        table.row(name, len(hits), f"{np.mean(hits):.1%}", len(right), f"{np.mean(right):.1%}")


def searches(clips: Clips, truths: dict[str, dict[Path, list[Placed]]], folder: Path) -> None:
    """Each fold's videos are searched with the next fold's clips."""
    results: dict[str, list[float]] = {}
    rng, folds = np.random.default_rng(0), list(truths)
    for fold, other in zip(folds, [*folds[1:], folds[0]], strict=True):
        labels = {str(path): {e.label for e in own} for path, own in truths[fold].items()}
        index = Index(folder / f"{fold}.index", create=True)
        index.add(*labels)
        for path, label, _ in (clip for clip in clips if clip[2] == other):
            samples, rankings = pycasp.load_audio(path), {"chance": rng.permutation(list(labels))}
            for method in ("thesis", "texture"):
                matches = index.search(samples, rate=16000, top=len(labels), method=method)
                rankings[method] = [match.path for match in matches]
            for method, ranking in rankings.items():
                relevant = [label in labels[video] for video in ranking]
                results.setdefault(method, []).append(average_precision(relevant))
    table = Table("Mean average precision", "method", "like a clip")
    for method, precisions in results.items():
        table.row(method, np.mean(precisions))


def main(folder: Path, strange: Sequence[Path]) -> None:
    clips = clips_of(folder.absolute())
    compare(clips, folder)
    with tempfile.TemporaryDirectory() as name:
        work, detectors, spaced, packed = Path(name), {}, {}, {}
        for fold in sorted({fold for *_, fold in clips}):
            listed = write_list(work / f"{fold}.csv", [c for c in clips if c[2] != fold])
            detectors[fold], own = Detector.train(listed), [c for c in clips if c[2] == fold]
            spaced[fold] = videos(own, work / f"spaced-{fold}", 60)
            packed[fold] = videos(own, work / f"packed-{fold}", 0)
        scores(clips, detectors, strange)
        sets = {"with pauses": spaced, "without pauses": packed}
        timelines({n: [(detectors[f], own[f]) for f in own] for n, own in sets.items()})
        searches(clips, spaced, work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--strange", nargs="+", type=Path, default=[], metavar="FOLDER")
    main(**vars(parser.parse_args()))
