"""From labelled clips to a model. One cross-validation both measures it and calibrates it."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from pycasp import PyCASPWarning
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.numerics import in_threads
from pycasp_apps.events import augmentation, classifier
from pycasp_apps.events.augmentation import N_WINDOWS, RECIPES, Negatives, Recipe, negatives
from pycasp_apps.events.classifier import (
    NONE,
    Calibration,
    Classifier,
    Model,
    Rows,
    candidates,
    faintness,
)
from pycasp_apps.events.features import (
    RELIABLE_SECONDS,
    WINDOW,
    Description,
    Features,
    check_audible,
    in_windows,
    levels,
    powers,
    samples_of,
)
from pycasp_apps.events.labels import Clip, Span
from pycasp_apps.speech.frames import RATE, Frames, Mask, Samples

# JOINED from examples.py:
# What a model learns from: the windows of each clip and of its copies, and what is in them.

Levels = NDArray[np.float32] | NDArray[np.int8]

MAX_SECONDS = 20  # Of one clip, so that a long one cannot outweigh the others.
_PIECES = 5  # Of a longer one.
_SALIENT_DB = 17  # A window that is further under the clip's loudest holds an echo or a pause.
_ABSENT_DB = 40
_RIM = WINDOW // 10


class Sample(NamedTuple):
    """A clip as it is, or one copy of it."""

    heard: Description
    has_event: Mask
    """For each window."""
    lacks_event: Mask
    """A window may be neither, if it has only the event's echo."""
    has_other: Mask
    """Whether the sound that it was put under is there."""
    under: str


class Task(NamedTuple):
    clip: Samples
    other: Samples | None
    """A clip of another label, to overlap it with."""
    n_copies: int


def cut(recording: tuple[Path, Sequence[Span | None]]) -> list[Samples | ValueError]:
    """Each of its clips, or what is wrong with it. It is decoded once for all."""
    path, spans = recording
    samples, clips = samples_of(path, None), list[Samples | ValueError]()
    for span in spans:
        try:
            clip = _shortened(samples if span is None else _part(samples, span))
            check_audible(levels(powers(clip)))
        except ValueError as error:
            clips.append(error)
        else:
            clips.append(clip)
    return clips


def _part(samples: Samples, span: Span) -> Samples:
    if span.start * RATE >= len(samples):
        raise ValueError(
            f"It ends at {len(samples) / RATE:.1f} s, before the clip at {span.start:g} s. "
            "Times are in seconds."
        )
    # A click is taken with what is around it.
    spare = max(RELIABLE_SECONDS - (span.end - span.start), 0) / 2
    return samples[round(max(span.start - spare, 0) * RATE) : round((span.end + spare) * RATE)]


def _shortened(clip: Samples) -> Samples:
    """The loudest few seconds of each fifth of a long one."""
    if len(clip) <= MAX_SECONDS * RATE:
        return clip.copy()
    pieces, length = [], MAX_SECONDS * RATE // _PIECES
    for part in np.array_split(clip, _PIECES):
        pieces.append(
            part[min(max(abs(part).argmax() - length // 2, 0), len(part) - length) :][:length]
        )
    return np.concatenate(pieces)


def samples_for(tasks: Sequence[Task], *, features: Features) -> list[list[Sample]]:
    return in_threads(lambda task: _samples(task, features), tasks)


def _samples(task: Task, features: Features) -> list[Sample]:
    """The clip's own first. It seeds the rest, so its name and place in the list change nothing."""
    rng = np.random.default_rng(xxhash.xxh3_64_intdigest(task.clip.data))
    samples = [_sample(heard := features.describe(task.clip), heard.levels, heard.levels, "")]
    for k in rng.integers(len(RECIPES)) + np.arange(task.n_copies):
        recipe = RECIPES[k % len(RECIPES)]
        other = task.other if recipe.under == "event" else None
        recipe = Recipe() if recipe.under == "event" and other is None else recipe
        mixture, *parts = augmentation.copy(task.clip, recipe, rng, other)
        event, other_levels = (levels(powers(part)) for part in parts)
        samples.append(_sample(features.describe(mixture), event, other_levels, recipe.under))
    return samples


def _sample(heard: Description, event: Levels, other: Levels, under: str) -> Sample:
    own, others = (in_windows(x - np.float32(x.max()), heard.starts) for x in (event, other))
    has_event, has_other = (each[:, _RIM:-_RIM].max(axis=1) for each in (own, others))
    is_salient = has_event >= min(-_SALIENT_DB, has_event.max())
    return Sample(
        heard, is_salient, own.max(axis=1) < -_ABSENT_DB, has_other >= -_SALIENT_DB, under
    )


# JOINED from training.py:
# From labelled clips to a model. One cross-validation both measures it and calibrates it.

Codes = NDArray[np.int64]
"""Places in a list of labels, or of folds."""
Likeness = dict[str, Mask]
"""For speech and for music, the labels that are of that kind. For those it must not be a no."""

N_FOLDS = 5  # When the list gives none.
MAX_HOURS = 6  # Of copies. Where there are more clips, each needs fewer.
_CLIPS_AT_ONCE = 8

# A label is itself speech or music if its mean is this near theirs, as a share of its variance.
# Talk and music that were not trained on are at 0.15, and the nearest of ESC-10's kinds at 0.47.
_SAME_KIND = 0.3
# The scores hold for videos that have so many seconds of each for a second of the trained events.
_HOW_COMMON = {"speech": 2.0, "music": 0.5, "effects": 0.15, "noise": 0.5}


class Example(NamedTuple):
    code: int
    fold: int
    samples: list[Sample]
    other: int
    """The label of the clip that some copies are under."""
    unknown: list[int]
    """Labels that the recording has at the same time, and so may be in any window."""


def train(clips: Sequence[Clip], features: Features, batch: Batch) -> Model:
    sounds = dict(_decoded(clips, batch))
    if not sounds:
        raise ValueError("None of the clips could be used, so there is nothing to train on.")
    if lost := {clip.label for clip in clips} - {clip.label for clip in sounds}:
        _warn(f"No clip of {_listed(lost)} could be used, so the model goes without.")
    clips = [clip for clip in clips if clip in sounds]
    labels = sorted({clip.label for clip in clips})
    if labels == [NONE]:
        raise ValueError("Every clip has the label none. Add clips of the events to find.")
    labels = sorted([*labels, NONE]) if len(labels) == 1 else labels
    codes = np.array([labels.index(clip.label) for clip in clips])
    folds = _folds(clips, codes)

    hours = sum(map(len, sounds.values())) / RATE / 3600
    n_copies, others = min(max(int(MAX_HOURS / hours), 2), len(RECIPES)), _others(codes, folds)
    tasks = [
        Task(sounds[clip], None if other < 0 else sounds[clips[other]], n_copies)
        for clip, other in zip(clips, others, strict=True)
    ]
    firsts = range(0, len(tasks), _CLIPS_AT_ONCE)
    paths, groups = [clips[k].path for k in firsts], [tasks[k : k + _CLIPS_AT_ONCE] for k in firsts]
    made = dict(batch.map(samples_for, paths, groups, features=features))
    if len(made) < len(groups):
        raise list(batch.failures.values())[-1]
    samples = [own for k in sorted(made) for own in made[k]]
    unknown = [[labels.index(each) for each in clip.beside if each in labels] for clip in clips]
    return fit(labels, list(map(Example, codes, folds, samples, codes[others], unknown)), features)


class Lesson(NamedTuple):
    """Rows to learn from, and for each its targets, its fold and whether it is under nothing."""

    rows: Rows
    targets: Frames
    folds: Codes
    is_plain: Mask


def fit(labels: Sequence[str], given: Sequence[Example], features: Features) -> Model:
    codes, folds = np.array([example[:2] for example in given]).T
    against, n_folds = negatives(features.network), int(folds.max()) + 1
    by_label: list[list[Rows]] = [[] for _ in labels]
    for code, _, (clean, *_), *_ in given:
        by_label[code].append(clean.heard.rows[clean.has_event])
    is_like = likeness(by_label, against)
    piece_folds = _runs(against.kinds, n_folds).repeat(N_WINDOWS)
    no_events = Lesson(
        *as_rows(against, is_like), piece_folds, (against.kinds == "noise").repeat(N_WINDOWS)
    )
    lessons = [_lesson(sample, each, is_like) for each in given for sample in each.samples]
    lessons += [_lesson(each.samples[0], each, is_like) for each in given]  # These count twice.
    lessons += [no_events] * _times(no_events, lessons)
    every = Lesson(*map(np.concatenate, zip(*lessons, strict=True)))

    def without(fold: int) -> Classifier:
        rows, targets, _, is_plain = (part[every.folds != fold] for part in every)
        return Classifier.train(rows, targets, is_plain, features)

    *held_out, classifier = in_threads(without, range(n_folds + 1))

    # A label within one fold was unknown to the model that was tested on it, unlike the final one.
    is_unfair = [len(set(folds[codes == code])) == 1 for code in range(len(labels))]
    if any(is_unfair):
        _warn(
            f"The clips of {_listed({*itertools.compress(labels, is_unfair)})} are in one fold, so "
            "cross-validation must get them wrong. Add clips in another."
        )
    fair = [example for example in given if not is_unfair[example.code]]
    cases = np.array(list(_cases(held_out, fair, no_events, against, is_like)))
    calibration = Calibration.fit(cases[~np.isnan(cases).any(axis=1)])
    best = [
        max(one.calibrated(calibration) for one in _found(held_out[each.fold], each.samples[0]))
        for each in given
    ]
    evidences, found = np.array([each.evidence for each in best]), np.array([b.code for b in best])
    calibration = calibration._replace(evidences=np.sort(evidences[found == codes]))

    if NONE in labels:
        found[evidences < calibration.threshold(None)] = labels.index(NONE)
    confusion = np.zeros((len(labels),) * 2, np.int64)
    np.add.at(confusion, (codes, found), 1)
    return Model(tuple(labels), features, classifier, calibration, confusion, n_folds)


def _times(no_events: Lesson, lessons: Sequence[Lesson]) -> int:
    """How often those must be repeated, to be about a third of all the rows."""
    return max(round(sum(len(each.rows) for each in lessons) / len(no_events.rows) / 2), 1)


def _found(classifier: Classifier, sample: Sample) -> Iterator[classifier.Candidate]:
    return candidates(classifier, sample.heard.rows, faintness(sample.heard))


def _cases(
    held_out: Sequence[Classifier],
    given: Sequence[Example],
    no_events: Lesson,
    against: Negatives,
    is_like: Likeness,
) -> Iterator[tuple[float, float, float, float]]:
    """Those of `Calibration.fit`, for each candidate in what was held out."""
    for example in given:
        for sample in example.samples:
            truth = _truth(sample, example, is_like)
            for evidence, code, *_, cover in _found(held_out[example.fold], sample):
                yield evidence, cover, truth[code], 1
    n_samples, counts = max(sum(len(each.samples) for each in given), 1), Counter(against.kinds)
    for k, (piece, kind) in enumerate(zip(against.pieces, against.kinds, strict=True)):
        fold, truth = no_events.folds[k * N_WINDOWS], no_events.targets[k * N_WINDOWS]
        for evidence, code, *_, cover in classifier.candidates(held_out[fold], piece):
            yield evidence, cover, truth[code], _HOW_COMMON[kind] * n_samples / counts[kind]


def likeness(by_label: Sequence[Sequence[Rows]], against: Negatives) -> Likeness:
    unit, found = against.pieces.std(axis=(0, 1), dtype=np.float32) + 1e-6, {}
    for kind in ("speech", "music"):
        centre = against.pieces[against.kinds == kind].mean(axis=(0, 1), dtype=np.float32)
        each = ((np.vstack(own or [centre + unit]) - centre) / unit for own in by_label)
        found[kind] = np.array(
            [(z.mean(axis=0) ** 2).sum() < _SAME_KIND * z.var(axis=0).sum() for z in each]
        )
    return found


def as_rows(against: Negatives, is_like: Likeness) -> tuple[Rows, Frames]:
    """With their targets."""
    targets = np.zeros((len(against.kinds), len(is_like["speech"])), np.float32)
    for kind, labels in is_like.items():
        targets[np.ix_(against.kinds == kind, labels)] = np.nan
    return np.concatenate(against.pieces), targets.repeat(N_WINDOWS, axis=0)


def _truth(sample: Sample, example: Example, is_like: Likeness) -> Frames:
    """For each label: 1 if it is somewhere in the sample, 0 if not, and NaN if it may be."""
    truth = np.zeros(len(is_like["speech"]), np.float32)
    truth[example.unknown] = truth[is_like.get(sample.under, [])] = np.nan
    truth[[example.code, *[example.other] * (sample.under == "event")]] = 1
    return truth


def _lesson(sample: Sample, example: Example, is_like: Likeness) -> Lesson:
    """The windows that hold the event, and those that hold only what it was put under."""
    targets = np.tile(_truth(sample, example, is_like), (len(sample.has_event), 1))
    targets[sample.lacks_event, example.code] = 0
    if sample.under == "event":
        targets[~sample.has_other, example.other] = np.nan
    kept = np.flatnonzero(sample.has_event | (sample.lacks_event & bool(sample.under)))
    alike = np.full(len(kept), example.fold), np.full(len(kept), not sample.under)
    return Lesson(sample.heard.rows[kept], targets[kept], *alike)


def _decoded(clips: Sequence[Clip], batch: Batch) -> Iterator[tuple[Clip, Samples]]:
    groups = [list(own) for _, own in itertools.groupby(clips, lambda clip: clip.path)]
    recordings = [(own[0].path, [clip.span for clip in own]) for own in groups]
    for k, sounds in batch.map(cut, [path for path, _ in recordings], recordings):
        for clip, sound in zip(groups[k], sounds, strict=True):
            if isinstance(sound, ValueError):
                batch.fail(clip.name, sound)
            else:
                yield clip, sound


def _folds(clips: Sequence[Clip], codes: Codes) -> Codes:
    """The list's own. Otherwise each label's clips are cut into runs, in the order of their paths,
    since clips from one recording tend to be neighbours there and must not be split up."""
    names, folds = np.unique([clip.fold for clip in clips], return_inverse=True)
    if len(names) == 1:
        if names[0]:
            _warn(f"Every clip is in the fold {names[0]}, so they are dealt into new ones.")
        folds = np.unique(_runs(codes, N_FOLDS), return_inverse=True)[1]
    if not folds.any():
        raise ValueError("Cross-validation needs more clips. Give each label two or more.")
    return folds


def _runs(groups: NDArray[np.generic], count: int) -> Codes:
    """Each group's members are cut, in order, into so many runs. Each one's run."""
    runs = np.empty(len(groups), np.int64)
    for group in np.unique(groups):
        own = np.flatnonzero(groups == group)
        runs[own] = np.arange(len(own)) * count // len(own)
    return runs


def _others(codes: Codes, folds: Codes) -> list[int]:
    """For each clip, one of another label in its fold, or else -1."""
    rng = np.random.default_rng(0)
    each = (
        np.flatnonzero((codes != code) & (folds == fold))
        for code, fold in zip(codes, folds, strict=True)
    )
    return [int(rng.choice(fitting)) if len(fitting) else -1 for fitting in each]


def _listed(labels: set[str]) -> str:
    return ", ".join(map(repr, sorted(labels)))


def _warn(message: str) -> None:
    warnings.warn(message, PyCASPWarning, stacklevel=3)
