"""From labelled clips to a model. One cross-validation both measures it and calibrates it."""

import warnings
from collections.abc import Sequence

import numpy as np

from pycasp import PyCASPWarning
from pycasp_apps.common.batch import Batch
from pycasp_apps.events.classifier import Classifier, Codes, Verdict
from pycasp_apps.events.examples import Example, example
from pycasp_apps.events.labels import Clip
from pycasp_apps.events.model import Calibration, Model

N_FOLDS = 5  # When the list gives none.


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
    verdicts = _held_out(examples, codes, folds)
    found = np.array([verdict.code for verdict in verdicts])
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
    calibration = Calibration.fit([verdicts[k] for k in fair], (found == codes)[fair])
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


def _held_out(examples: Sequence[Example], codes: Codes, folds: Codes) -> list[Verdict]:
    """Each clip's verdict from a classifier that took nothing, not even scales, from its fold."""
    verdicts = {}
    for fold in np.unique(folds):
        others = np.flatnonzero(folds != fold).tolist()
        if len(set(codes[others])) < 2:
            raise ValueError(
                "Cross-validation needs two labels outside each fold. Give each label two clips "
                "or more, in different folds."
            )
        classifier = Classifier.train([examples[k] for k in others], codes[others])
        for k in np.flatnonzero(folds == fold).tolist():
            verdicts[k] = classifier.verdict(classifier.score_windows(examples[k].rows))
    return [verdicts[k] for k in sorted(verdicts)]


def _listed(labels: set[str]) -> str:
    return ", ".join(map(repr, sorted(labels)))


def _warn(message: str) -> None:
    warnings.warn(message, PyCASPWarning, stacklevel=3)
