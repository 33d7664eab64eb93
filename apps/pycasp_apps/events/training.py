"""From labelled clips to a model. One cross-validation both measures it and calibrates it."""

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pycasp import PyCASPWarning
from pycasp_apps.common.batch import Batch
from pycasp_apps.events.classifier import Calibration, Classifier, Codes, Example, Model, Prediction
from pycasp_apps.events.features import (
    N_BANDS,
    SILENT,
    WINDOW,
    audible,
    powers,
    salient_windows,
    textures,
)
from pycasp_apps.speech.frames import RATE, Frames
from pycasp_apps.speech.masks import Mask

MAX_WINDOWS = 64  # Of one clip, so that a long one cannot outweigh the others.

NOISE_DECIBELS = 20, 50  # Under the clip's loudest frame.
NOISE_TILTS = -2, 9  # The logarithm of the highest band's power over the lowest's: brown to white.
MARGIN = WINDOW // 4  # Of noise at each end, so that some windows show the event begin and end.


N_FOLDS = 5  # When the list gives none.


class Clip(NamedTuple):
    path: Path
    label: str
    fold: str
    """Empty if the list has none."""


def train(clips: Sequence[Clip], batch: Batch) -> Model:
    examples = dict(batch.map(example, [clip.path for clip in clips]))
    usable = [k for k in range(len(clips)) if k in examples]
    if lost := {clip.label for clip in clips} - {clips[k].label for k in usable}:
        _warn(f"No clip of {_listed(lost)} could be used, so the model goes without.")
    return fit([clips[k] for k in usable], [examples[k] for k in usable])


def fit(clips: Sequence[Clip], examples: Sequence[Example]) -> Model:
    labels = sorted({clip.label for clip in clips})
    if len(labels) < 2:
        raise ValueError(
            f"Training needs usable clips of two labels or more, and has {len(labels)}. To find "
            "one kind of event, add clips of other sounds with the label none."
        )
    codes = np.array([labels.index(clip.label) for clip in clips])
    folds = _folds(clips, codes)
    predictions = _held_out(examples, codes, folds)
    found = np.array([prediction.code for prediction in predictions])
    confusion = np.zeros((len(labels),) * 2, np.int64)
    np.add.at(confusion, (codes, found), 1)

    # A label within one fold was unknown to the model that was tested on it, unlike the final one.
    was_known = np.array([len(set(folds[codes == code])) > 1 for code in range(len(labels))])
    if not was_known.all():
        _warn(
            f"The clips of {_listed({labels[code] for code in np.flatnonzero(~was_known)})} are in "
            "one fold, so cross-validation must get them wrong. Add clips in another."
        )
    fair = np.flatnonzero(was_known[codes])
    calibration = Calibration.fit([predictions[k] for k in fair], (found == codes)[fair])
    classifier = Classifier.train(examples, codes)
    return Model(tuple(labels), classifier, calibration, confusion, len(set(folds)))


def _folds(clips: Sequence[Clip], codes: Codes) -> Codes:
    """The list's own. Otherwise each label's clips are cut into runs, in the order of their paths,
    since clips from one recording tend to be neighbours there and must not be split up."""
    names, given = np.unique([clip.fold for clip in clips], return_inverse=True)
    if len(names) > 1:
        return given
    if names[0]:
        _warn(f"Every clip is in the fold {names[0]}, so they are dealt into {N_FOLDS} new ones.")
    folds = np.empty(len(clips), np.int64)
    for code in np.unique(codes):
        own = np.flatnonzero(codes == code)
        folds[own] = np.arange(len(own)) * N_FOLDS // len(own)
    return folds


def _held_out(examples: Sequence[Example], codes: Codes, folds: Codes) -> list[Prediction]:
    """Each clip's prediction by a classifier that took nothing, not even scales, from its fold."""
    predictions = {}
    for fold in np.unique(folds):
        others = np.flatnonzero(folds != fold).tolist()
        if len(set(codes[others])) < 2:
            raise ValueError(
                "Cross-validation needs two labels outside each fold. Give each label two clips "
                "or more, in different folds."
            )
        classifier = Classifier.train([examples[k] for k in others], codes[others])
        for k in np.flatnonzero(folds == fold).tolist():
            predictions[k] = classifier.predict(classifier.score_windows(examples[k].rows))
    return [predictions[k] for k in sorted(predictions)]


def _listed(labels: set[str]) -> str:
    return ", ".join(map(repr, sorted(labels)))


def _warn(message: str) -> None:
    warnings.warn(message, PyCASPWarning, stacklevel=3)


def example(path: Path) -> Example:
    power = powers(path, None)
    active = audible(power)
    if not active.any():
        raise ValueError(SILENT)
    return Example(_rows(power, active, 1), _rows(_noisy(power), np.pad(active, MARGIN), 2))


def _rows(power: Frames, active: Mask, stride: int) -> Frames:
    starts = salient_windows(power, active, 0, len(power))
    return textures(power, starts[:: stride * -(-len(starts) // MAX_WINDOWS)])


def _noisy(power: Frames) -> Frames:
    loudness = power.sum(axis=1)
    # Seeded by the clip itself, so neither its name nor its place in the list changes the model.
    rng = np.random.default_rng([len(power), int(loudness.argmax())])
    frames = rng.integers(len(_noise())) + np.arange(len(power) + 2 * MARGIN)
    tilt = np.exp(np.linspace(0, rng.uniform(*NOISE_TILTS), N_BANDS))
    gains = tilt / tilt.sum() * loudness.max() / 10 ** (rng.uniform(*NOISE_DECIBELS) / 10)
    noisy = _noise().take(frames, axis=0, mode="wrap") * gains.astype(np.float32)
    noisy[MARGIN:-MARGIN] += power
    return np.asarray(noisy)


@functools.cache
def _noise() -> Frames:
    """The band powers of Gaussian noise, each with a mean of 1."""
    power = powers(np.random.default_rng(0).standard_normal(10 * RATE, np.float32), RATE)
    return np.asarray(power / power.mean(axis=0))
