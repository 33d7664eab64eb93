"""Training and scoring many models in one call, which shares out the cost of calling."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from pycasp.backends.base import Backend
from pycasp.composition.pipeline import consumer
from pycasp.deferral import deferrable
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm.em import StoppingRule, run_em
from pycasp.specializers.gmm.mixtures import Mixtures
from pycasp.specializers.gmm.model import GMM
from pycasp.specializers.gmm.passes import Evaluation
from pycasp.specializers.gmm.records import Parameters
from pycasp.specializers.gmm.spec import GMMSpec
from pycasp.specializers.gmm.steps import passes_for_em
from pycasp.specializers.intervals import as_intervals
from pycasp.specializers.rows import Rows
from pycasp.specializers.sources import Data, Matrix


@consumer
def score_many(models: Iterable[GMM], X: Data) -> Matrix:
    """(K, N): each model's `score` of X."""
    models = _checked(models)
    rows = Rows.check(X, models[0].n_features)
    stacks = [model._mixtures() for model in models]
    groups = _grouped(models, stacks, [rows] * len(models), may_tune=False)
    scores = np.empty((len(models), rows.count), rows.source.dtype)
    for kernels, members in groups.items():
        part = Evaluation(*kernels, rows, Mixtures.joined([stacks[k] for k in members])).score()
        if len(groups) == 1:
            return part
        scores[members] = part
    return scores


@deferrable(changes_models=True)
def train_many(
    models: Iterable[GMM],
    X: ArrayLike,
    intervals: Iterable[ArrayLike],
    *,
    min_em_iters: int = 1,
    max_em_iters: int = 10,
    tolerance: float = 1e-4,
) -> Doubles:
    """(K,): each model's `train_on_subset`, on its own list of `intervals` of X.

    Each stops when it has settled. If one fails, all are left as they were.
    """
    rule = StoppingRule(min_em_iters, max_em_iters, tolerance)
    models = _checked(models)
    if len(set(map(id, models))) < len(models):
        raise ValueError("models holds one model twice. Train copies of it instead.")
    everything = Rows.check(X, models[0].n_features)
    given = list(intervals) if isinstance(intervals, Iterable) else []
    if len(given) != len(models):
        raise ValueError(
            f"intervals must have a list of (start, stop) pairs for each of the {len(models)} "
            f"models, but has {len(given)}."
        )
    subsets = [everything.within(as_intervals(each, everything.count)) for each in given]
    for k, rows in enumerate(subsets):
        if rows.count == 0:
            raise ValueError(f"intervals[{k}] has no rows to train on. Leave that model out.")

    stacks = [model._start(rows) for model, rows in zip(models, subsets, strict=True)]
    groups = _grouped(models, stacks, subsets, may_tune=True)
    likelihoods, trained = np.empty(len(models)), dict[int, Parameters]()
    for kernels, members in groups.items():
        mixtures = Mixtures.joined([stacks[k] for k in members])
        rows = everything.within(np.concatenate([subsets[k].intervals for k in members]))
        counts = [subsets[k].count for k in members]
        passes = passes_for_em(*kernels, rows, mixtures.sizes, counts)
        mixtures, means = run_em(mixtures, passes, rule)
        likelihoods[members] = means * counts
        trained.update(zip(members, mixtures.apart(), strict=True))
    for k, params in trained.items():
        models[k]._take(Mixtures(params, stacks[k].floors, stacks[k].sizes))
    return likelihoods


def _checked(given: object) -> Sequence[GMM]:
    models = list(given) if isinstance(given, Iterable) else []
    if not models or not all(isinstance(model, GMM) for model in models):
        raise ValueError("models must be a list of one or more GMMs.")
    if len(widths := {model.n_features for model in models}) > 1:
        raise ValueError(f"The models must have one feature count, but have {sorted(widths)}.")
    return models


def _grouped(
    models: Sequence[GMM], stacks: Sequence[Mixtures], rows: Sequence[Rows], *, may_tune: bool
) -> dict[tuple[Backend, GMMSpec], list[int]]:
    """The numbers of the models that can share launches, which is usually all of them."""
    groups: dict[tuple[Backend, GMMSpec], list[int]] = {}
    alike: dict[object, list[int]] = {}
    for k, model in enumerate(models):
        kind = model._backend, model._variant, model.cvtype, model.n_components
        if kind not in alike:
            kernels = model._kernels(stacks[k], rows[k], may_tune=may_tune)
            alike[kind] = groups.setdefault(kernels, [])
        alike[kind].append(k)
    return groups
