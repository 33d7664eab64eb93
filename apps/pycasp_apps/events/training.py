"""From labelled clips to a model. One cross-validation both measures it and calibrates it.

`train` decodes the clips and describes each with its degraded copies. `_fit` then trains one
classifier without each fold, and the final one on all the folds.
"""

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
from pycasp_apps.events import augmentation
from pycasp_apps.events.augmentation import N_WINDOWS, RECIPES, LabelsOfKind, Negatives, Recipe
from pycasp_apps.events.classifier import (
    NONE,
    Calibration,
    Candidate,
    Classifier,
    Doubles,
    Model,
    candidates,
)
from pycasp_apps.events.features import (
    RELIABLE_SECONDS,
    WINDOW,
    Description,
    Features,
    Rows,
    check_audible,
    in_windows,
    levels,
    powers,
    samples_of,
)
from pycasp_apps.events.labels import Clip, Span
from pycasp_apps.events.novelty import Codes, Exemplars
from pycasp_apps.speech.frames import RATE, Frames, Mask, Samples

Levels = NDArray[np.float32] | NDArray[np.int8]

_N_FOLDS = 5  # When the list gives none.
_MAX_HOURS = 6  # Of copies in all. Where there are more clips, each needs fewer.
_CLIPS_AT_ONCE = 8

# Scores are calibrated for videos with so many seconds of each kind for a second of trained events.
_PRIOR_SECONDS = {"speech": 2.0, "music": 0.5, "effects": 0.15, "noise": 0.5}

_MAX_SECONDS = 20  # Of one clip, so that a long one cannot outweigh the others.
_PIECES = 5  # A longer clip is sampled in so many places.
_SALIENT_DB = 17  # A window that is further under the clip's loudest holds an echo or a pause.
_ABSENT_DB = 40
_EDGE_FRAMES = WINDOW // 10


class Sample(NamedTuple):
    """A clip as it is, or one copy of it."""

    description: Description
    has_event: Mask
    """Whether each window holds the event."""
    lacks_event: Mask
    """A window may be neither, if it has only the event's echo."""
    has_other: Mask
    """Whether each window holds the sound that the clip was mixed with."""
    under: str


class Task(NamedTuple):
    clip: Samples
    other: Samples | None
    """A clip of another label, to overlap it with."""
    n_copies: int


class Example(NamedTuple):
    code: int
    fold: int
    samples: list[Sample]
    other: int
    """The label of the clip that some copies are mixed with."""
    unknown: list[int]
    """Labels that the recording has at the same time, and so may be in any window."""


class TrainingSet(NamedTuple):
    """Rows to train on, and for each its targets, its fold and whether nothing is mixed in."""

    rows: Rows
    targets: Frames
    folds: Codes
    is_plain: Mask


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
    n_copies, others = min(max(int(_MAX_HOURS / hours), 2), len(RECIPES)), _others(codes, folds)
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
    return _fit(labels, list(map(Example, codes, folds, samples, codes[others], unknown)), features)


def _fit(labels: Sequence[str], given: Sequence[Example], features: Features) -> Model:
    codes, folds = np.array([example[:2] for example in given]).T
    negatives, n_folds = augmentation.negatives_for(features.network), int(folds.max()) + 1
    by_label: list[list[Rows]] = [[] for _ in labels]
    for code, _, (original, *_), *_ in given:
        by_label[code].append(original.description.rows[original.has_event])
    of_kind = negatives.labels_of_kind(by_label)
    piece_folds = _runs(negatives.kinds, n_folds).repeat(N_WINDOWS)
    is_noise = (negatives.kinds == "noise").repeat(N_WINDOWS)
    negative_set = TrainingSet(*negatives.rows_and_targets(of_kind), piece_folds, is_noise)
    parts = [_training_set(sample, each, of_kind) for each in given for sample in each.samples]
    parts += [_training_set(each.samples[0], each, of_kind) for each in given]  # These count twice.
    # The negatives are repeated until they are about a third of all the rows.
    n_rows = sum(len(each.rows) for each in parts)
    parts += [negative_set] * max(round(n_rows / len(negative_set.rows) / 2), 1)
    every = TrainingSet(*map(np.concatenate, zip(*parts, strict=True)))

    copies = [(example, sample) for example in given for sample in example.samples]
    sounds = [sample.description.rows[sample.has_event] for _, sample in copies]
    their_codes, their_folds = np.array([example[:2] for example, _ in copies]).T
    exemplars = Exemplars.of(sounds, their_codes, their_folds, negatives)

    def without(fold: int) -> Classifier:
        rows, targets, _, is_plain = (part[every.folds != fold] for part in every)
        own = exemplars.only(their_folds != fold)
        return Classifier.train(rows, targets, is_plain, features, own)

    *held_out, classifier = in_threads(without, range(n_folds + 1))

    # A label within one fold was unknown to the model that was tested on it, unlike the final one.
    is_unfair = [len(set(folds[codes == code])) == 1 for code in range(len(labels))]
    if any(is_unfair):
        _warn(
            f"The clips of {_listed({*itertools.compress(labels, is_unfair)})} are in one fold, so "
            "cross-validation must get them wrong. Add clips in another."
        )
    fair = [example for example in given if not is_unfair[example.code]]
    cases = np.array(list(_calibration_rows(held_out, fair, negative_set, negatives, of_kind)))
    calibration = Calibration.fit(cases[~np.isnan(cases).any(axis=1)])
    clean = [list(candidates(held_out[each.fold], each.samples[0].description)) for each in given]
    calibration = _with_evidences(calibration, clean, codes)[0].wary(len(labels))
    calibration, evidences, found = _with_evidences(calibration, clean, codes)

    if NONE in labels:
        found[evidences < calibration.threshold(None)] = labels.index(NONE)
    confusion = np.zeros((len(labels),) * 2, np.int64)
    np.add.at(confusion, (codes, found), 1)
    return Model(tuple(labels), features, classifier, calibration, confusion, n_folds)


def _with_evidences(
    calibration: Calibration, by_clip: Sequence[Sequence[Candidate]], codes: Codes
) -> tuple[Calibration, Doubles, Codes]:
    """It also gives the evidence and the label of each clip's best candidate."""
    best = [max(one.calibrated(calibration) for one in own) for own in by_clip]
    evidences, found = np.array([each.evidence for each in best]), np.array([b.code for b in best])
    return calibration._replace(evidences=np.sort(evidences[found == codes])), evidences, found


def _calibration_rows(
    held_out: Sequence[Classifier],
    given: Sequence[Example],
    negative_set: TrainingSet,
    negatives: Negatives,
    of_kind: LabelsOfKind,
) -> Iterator[tuple[float, float, float, float]]:
    """A row for `Calibration.fit` from each candidate in the held-out samples and negatives."""
    for example in given:
        for sample in example.samples:
            truth, classifier = _truth(sample, example, of_kind), held_out[example.fold]
            for evidence, code, *_, cover in candidates(classifier, sample.description):
                yield evidence, cover, truth[code], 1
    n_samples, counts = max(sum(len(each.samples) for each in given), 1), Counter(negatives.kinds)
    for k, (piece, kind) in enumerate(zip(negatives.pieces, negatives.kinds, strict=True)):
        fold, truth = negative_set.folds[k * N_WINDOWS], negative_set.targets[k * N_WINDOWS]
        for evidence, code, *_, cover in candidates(held_out[fold], piece):
            yield evidence, cover, truth[code], _PRIOR_SECONDS[kind] * n_samples / counts[kind]


def _truth(sample: Sample, example: Example, of_kind: LabelsOfKind) -> Frames:
    """For each label: 1 if it is somewhere in the sample, 0 if not, and NaN if it may be."""
    truth = np.zeros(len(of_kind["speech"]), np.float32)
    truth[example.unknown] = truth[of_kind.get(sample.under, [])] = np.nan
    truth[[example.code, *[example.other] * (sample.under == "event")]] = 1
    return truth


def _training_set(sample: Sample, example: Example, of_kind: LabelsOfKind) -> TrainingSet:
    """The windows that hold the event, and those that hold only what it was mixed with."""
    targets = np.tile(_truth(sample, example, of_kind), (len(sample.has_event), 1))
    targets[sample.lacks_event, example.code] = 0
    if sample.under == "event":
        targets[~sample.has_other, example.other] = np.nan
    kept = np.flatnonzero(sample.has_event | (sample.lacks_event & bool(sample.under)))
    alike = np.full(len(kept), example.fold), np.full(len(kept), not sample.under)
    return TrainingSet(sample.description.rows[kept], targets[kept], *alike)


def _folds(clips: Sequence[Clip], codes: Codes) -> Codes:
    """The list's own folds, or else runs of each label's clips in the order of their paths.

    Clips from one recording tend to be neighbours in that order, and must not be split up.
    """
    names, folds = np.unique([clip.fold for clip in clips], return_inverse=True)
    if len(names) == 1:
        if names[0]:
            _warn(f"Every clip is in the fold {names[0]}, so they are dealt into new ones.")
        folds = np.unique(_runs(codes, _N_FOLDS), return_inverse=True)[1]
    if not folds.any():
        raise ValueError("Cross-validation needs more clips. Give each label two or more.")
    return folds


def _runs(groups: NDArray[np.generic], count: int) -> Codes:
    """Cut each group's members, in order, into so many runs, and give each member's run."""
    runs = np.empty(len(groups), np.int64)
    for group in np.unique(groups):
        own = np.flatnonzero(groups == group)
        runs[own] = np.arange(len(own)) * count // len(own)
    return runs


def _others(codes: Codes, folds: Codes) -> list[int]:
    """For each clip, one of another label in its fold, or else -1."""
    rng = np.random.default_rng(0)
    each = (np.flatnonzero((codes != codes[k]) & (folds == folds[k])) for k in range(len(codes)))
    return [int(rng.choice(fitting)) if len(fitting) else -1 for fitting in each]


# Decoding the clips, and describing each with its copies.


def _decoded(clips: Sequence[Clip], batch: Batch) -> Iterator[tuple[Clip, Samples]]:
    groups = [list(own) for _, own in itertools.groupby(clips, lambda clip: clip.path)]
    recordings = [(own[0].path, [clip.span for clip in own]) for own in groups]
    for k, sounds in batch.map(cut, [path for path, _ in recordings], recordings):
        for clip, sound in zip(groups[k], sounds, strict=True):
            if isinstance(sound, ValueError):
                batch.fail(clip.name, sound)
            else:
                yield clip, sound


def cut(recording: tuple[Path, Sequence[Span | None]]) -> list[Samples | ValueError]:
    """Each clip of a recording, or the error that spoils it. The recording is decoded once."""
    path, spans = recording
    samples, clips = samples_of(path, None), list[Samples | ValueError]()
    for span in spans:
        try:
            clip = _shortened(samples if span is None else _part(samples, span))
            check_audible(levels(powers(clip)))
            clips.append(clip)
        except ValueError as error:
            clips.append(error)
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
    if len(clip) <= _MAX_SECONDS * RATE:
        return clip.copy()
    pieces, length = [], _MAX_SECONDS * RATE // _PIECES
    for part in np.array_split(clip, _PIECES):
        first = min(max(abs(part).argmax() - length // 2, 0), len(part) - length)
        pieces.append(part[first:][:length])
    return np.concatenate(pieces)


def samples_for(tasks: Sequence[Task], *, features: Features) -> list[list[Sample]]:
    return in_threads(lambda task: _samples(task, features), tasks)


def _samples(task: Task, features: Features) -> list[Sample]:
    """The clip and then its copies. The seed is a hash of the sound, so order does not matter."""
    rng = np.random.default_rng(xxhash.xxh3_64_intdigest(task.clip.data))
    original = features.describe(task.clip)
    samples = [_sample(original, original.levels, original.levels, "")]
    for k in rng.integers(len(RECIPES)) + np.arange(task.n_copies):
        recipe = RECIPES[k % len(RECIPES)]
        other = task.other if recipe.under == "event" else None
        recipe = Recipe() if recipe.under == "event" and other is None else recipe
        mixture, *parts = augmentation.degrade(task.clip, recipe, rng, other)
        event, other_levels = (levels(powers(part)) for part in parts)
        samples.append(_sample(features.describe(mixture), event, other_levels, recipe.under))
    return samples


def _sample(description: Description, event: Levels, other: Levels, under: str) -> Sample:
    own, others = (in_windows(x - np.float32(x.max()), description.starts) for x in (event, other))
    peak, other_peak = (each[:, _EDGE_FRAMES:-_EDGE_FRAMES].max(axis=1) for each in (own, others))
    has_event, lacks_event = peak >= min(-_SALIENT_DB, peak.max()), own.max(axis=1) < -_ABSENT_DB
    return Sample(description, has_event, lacks_event, other_peak >= -_SALIENT_DB, under)


def _listed(labels: set[str]) -> str:
    return ", ".join(map(repr, sorted(labels)))


def _warn(message: str) -> None:
    warnings.warn(message, PyCASPWarning, stacklevel=3)
