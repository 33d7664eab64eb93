"""Accuracy of event labels, search and timelines, on labelled clips and videos assembled from them.

FOLDER holds labels.csv, with folds. Whatever is scored comes from a fold that was not trained on.
--speech and --music name recordings of those alone, to be called none and to be laid over events.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from common import Table
from degradations import coded
from events_videos import (
    RATE,
    Placed,
    assemble,
    average_precision,
    clips_of,
    is_found,
    overlaps,
    trimmed,
    under,
    write_list,
    write_video,
)
from scipy.signal import fftconvolve, resample_poly

import pycasp
from pycasp_apps.common.files import media_files
from pycasp_apps.common.numerics import supervectors
from pycasp_apps.events import Detector, Index
from pycasp_apps.events.search import Vocabulary, find_clusters
from pycasp_apps.speech.simulation import room_response

Clips = Sequence[tuple[Path, str, str]]
Representation = Callable[[np.ndarray], np.ndarray]
"""From a mask of the training clips to a row for every clip."""
Truth = dict[Path, list[Placed]]
Sounds = dict[str, list[np.ndarray]]

EVENTS_IN_A_VIDEO = 4
MAX_OTHERS, OTHER_SECONDS = 80, 20


def reverberant(samples: np.ndarray) -> np.ndarray:
    """An echo that falls by 60 dB in 0.7 s, and is as strong as the direct sound."""
    noise = np.random.default_rng(len(samples)).standard_normal(11200)
    return fftconvolve(samples, room_response(noise, 1)) / 2


CHANNELS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "as recorded": lambda x: x,
    "at 8 kHz": lambda x: resample_poly(resample_poly(x, 1, 2), 2, 1),
    "AAC at 16 kbit/s": coded("matroska", "aac", 16000),
    "Opus at 8 kbit/s": coded("matroska", "libopus", 8000),
    "in a room": reverberant,
    "40 dB down, in 16 bits": lambda x: np.round(x * 327.68) / 32768,
}


def standardised(rows: np.ndarray) -> Representation:
    width = np.sqrt(rows.shape[1])
    return lambda known: (rows - rows[known].mean(axis=0)) / rows[known].std(axis=0) / width


def representations(paths: Sequence[Path]) -> dict[str, Representation]:
    """Those that the detector is compared with. Rows have a length of about 1."""
    tracks = [find_clusters(pycasp.load_audio(path)) for path in paths]
    cepstra = [pycasp.mfcc(path, n_coefficients=20, include_c0=True, deltas=1) for path in paths]

    def words(known: np.ndarray) -> np.ndarray:
        vocabulary = Vocabulary.learn([tracks[k] for k in np.flatnonzero(known)], None)
        return np.array([vocabulary.tf_idf(s, vocabulary.words(s)) for s in tracks])

    def adapted(known: np.ndarray) -> np.ndarray:
        loud = [c[c[:, 0] > c[:, 0].max() - 56, 1:] for c in cepstra]  # 50 dB, in units of c0.
        background = pycasp.GMM(32, 39, variance_floor=1e-3)
        background.train([loud[k] for k in np.flatnonzero(known)])
        rows = supervectors(background, loud)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    simplified = np.array([sounds.supervectors.mean(axis=0) for sounds in tracks])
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


def labels(clips: Clips, detectors: dict[str, Detector], others: Sounds) -> None:
    sounds = [(pycasp.load_audio(path), label, detectors[fold]) for path, label, fold in clips]
    table = Table("Clips", "channel".ljust(24), "right", "none", "given a second label")
    for name, channel in CHANNELS.items():
        found = [(d.detect_all(channel(x), rate=16000), label) for x, label, d in sounds]
        shares = [
            (own[0].label == label, own[0].label == "none", len(own) > 1) for own, label in found
        ]
        table.row(name, *(f"{share:.1%}" for share in np.mean(shares, axis=0)))
    table = Table("Called none", "sound", "recordings", "first 5 s", f"up to {OTHER_SECONDS} s")
    for name, own in others.items():
        pairs = list(zip(own, [*detectors.values()] * len(own), strict=False))
        each = (
            [d.detect(x[: n * RATE], rate=RATE).label for x, d in pairs] for n in (5, OTHER_SECONDS)
        )
        table.row(name, len(own), *(f"{found.count('none') / len(own):.1%}" for found in each))


def calibration(clips: Clips, work: Path) -> None:
    """Half of the labels are trained on, so half of what is scored is of no trained kind."""
    names, scored, answers = sorted({label for _, label, _ in clips}), [], {True: [], False: []}
    for fold in sorted({fold for *_, fold in clips}):
        for half in np.array_split(np.random.default_rng([*map(ord, fold)]).permutation(names), 2):
            known = [clip for clip in clips if clip[1] in half and clip[2] != fold]
            detector = Detector.train(write_list(work / "half.csv", known))
            for path, label, _ in (clip for clip in clips if clip[2] == fold):
                event = detector.detect(path, miss_rate=0)
                scored.append((event.score, event.label == label))
                wanted = label if label in half else "none"
                answers[label in half].append(detector.detect(path).label == wanted)
    print(
        f"\nWith half of the kinds unknown, {np.mean(answers[True]):.1%} of known clips are right, "
        f"and {np.mean(answers[False]):.1%} of the others are called none."
    )
    given, right = np.array(scored).T
    table = Table(
        "Scores, with half of the kinds unknown", "scores", "clips", "mean score", "right"
    )
    for low, high in (0, 0.3), (0.3, 0.6), (0.6, 0.9), (0.9, 1):
        own = (low < given) & (given <= high)
        table.row(f"{low} to {high}", own.sum(), *(f"{v[own].mean():.0%}" for v in (given, right)))


def videos(
    clips: Clips, folder: Path, mix: Callable[..., tuple[np.ndarray, list[Placed]]]
) -> Truth:
    """Every clip once, and no label twice in a video."""
    rng, by_label, truth = np.random.default_rng(0), {}, {}
    for path, label, _ in clips:
        by_label.setdefault(label, []).append((trimmed(path), label))
    folder.mkdir()
    while left := [own for own in by_label.values() if own]:
        left.sort(key=lambda own: rng.random() - len(own))
        chosen = [own.pop() for own in left[:EVENTS_IN_A_VIDEO]]
        sound, events = mix([chosen[k] for k in rng.permutation(len(chosen))], rng)
        path = folder / f"{len(truth)}{('.mp4', '.webm')[len(truth) % 2]}"
        truth[write_video(path, sound)] = events
    return truth


def indexed(truth: Truth) -> Index:
    index = Index(next(iter(truth)).with_name("index"), create=True)
    index.add(*truth)
    return index


def timelines(sets: dict[str, dict[str, Truth]], detectors: dict[str, Detector]) -> None:
    table = Table(
        "Timelines", "videos".ljust(16), "recall", "precision", "F1", "F1, both ends within 1 s"
    )
    for name, truths in sets.items():
        pairs = [
            (truth[Path(path)], found)
            for fold, truth in truths.items()
            for path, found in detectors[fold].timelines(indexed(truth)).items()
        ]
        (recall, precision), placed = (
            [np.mean([test(e, pair[1 - k]) for pair in pairs for e in pair[k]]) for k in (0, 1)]
            for test in (overlaps, is_found)
        )
        f1s = (2 * r * p / (r + p) for r, p in ((recall, precision), placed))
        table.row(name, *(f"{value:.2f}" for value in (recall, precision, *f1s)))


def searches(clips: Clips, sets: dict[str, dict[str, Truth]], methods: Sequence[str]) -> None:
    """Each fold's videos are searched with every third clip of the next fold."""
    table = Table(
        "Search",
        "videos".ljust(16),
        "method",
        "mean average precision",
        "like a dog",
        "good ones right",
        "right ones good",
    )
    for name, method in ((name, method) for name in sets for method in methods):
        truths, precisions, marks = sets[name], {}, []
        for fold, other in zip(truths, np.roll(list(truths), -1), strict=True):
            index = indexed(truths[fold])
            for k, (path, label, _) in enumerate(clip for clip in clips if clip[2] == other):
                if k % 3 == 0 or label == "dog":
                    matches = index.search(path, top=len(truths[fold]), method=method)
                    right = [
                        label in {e.label for e in truths[fold][Path(m.path)]} for m in matches
                    ]
                    precisions.setdefault(label, []).append(average_precision(right))
                    marks += zip(right, (match.is_good for match in matches), strict=True)
        is_right, is_good = np.array(marks).T
        means = {label: np.mean(own) for label, own in precisions.items()}
        shares = is_right[is_good].mean(), is_good[is_right].mean()
        table.row(
            name,
            method,
            *(f"{v:.2f}" for v in (np.mean([*means.values()]), means.get("dog", np.nan), *shares)),
        )


def one_kind(clips: Clips, talk: Sequence[np.ndarray], work: Path, label: str = "dog") -> None:
    """Videos of talk, half with a clip of the label, are searched with the other folds' clips."""
    rng, precisions, own = np.random.default_rng(0), [], [c for c in clips if c[1] == label]
    for fold in sorted({fold for *_, fold in own}):
        (folder := work / f"{label} {fold}").mkdir()
        truth = {}
        for events in ([(trimmed(c[0]), label)] * n for c in own if c[2] == fold for n in (0, 1)):
            sound, placed = under(talk, events, rng)
            truth[write_video(folder / f"{len(truth)}.mp4", sound)] = placed
        index = indexed(truth)
        for matches in (index.search(c[0], top=len(truth)) for c in own if c[2] != fold):
            precisions.append(average_precision([bool(truth[Path(m.path)]) for m in matches]))
    print(f"\nMean average precision in talk with and without a {label}: {np.mean(precisions):.2f}")


def recordings(paths: Sequence[Path]) -> list[np.ndarray]:
    files = [file for file in media_files(paths) if file.suffix != ".h5"]
    some = [files[k] for k in np.unique(np.linspace(0, len(files) - 1, MAX_OTHERS, dtype=int))]
    return [pycasp.load_audio(file, RATE)[: OTHER_SECONDS * RATE].copy() for file in some]


def main(folder: Path, speech: Sequence[Path], music: Sequence[Path]) -> None:
    clips, others = (
        clips_of(folder.absolute()),
        {"speech": recordings(speech), "music": recordings(music)},
    )
    mixes = {
        "with pauses": assemble,
        "without pauses": lambda own, rng: assemble(own, rng, 0),
        "under speech": lambda own, rng: under(others["speech"], own, rng),
        "under music": lambda own, rng: under(others["music"], own, rng),
    }
    compare(clips, folder)
    with tempfile.TemporaryDirectory() as temporary:
        work, detectors, sets = Path(temporary), {}, {name: {} for name in mixes}
        for fold in sorted({fold for *_, fold in clips}):
            listed = write_list(work / f"{fold}.csv", [c for c in clips if c[2] != fold])
            detectors[fold], own = Detector.train(listed), [c for c in clips if c[2] == fold]
            for name, mix in mixes.items():
                sets[name][fold] = videos(own, work / f"{name} {fold}", mix)
        labels(clips, detectors, others)
        calibration(clips, work)
        timelines(sets, detectors)
        del sets["without pauses"]
        searches(clips, sets, ["texture", "thesis"])
        one_kind(clips, others["speech"], work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name in ("--speech", "--music"):
        parser.add_argument(name, nargs="+", type=Path, required=True, metavar="PATH")
    main(**vars(parser.parse_args()))
