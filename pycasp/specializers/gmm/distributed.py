"""EM over more files than one machine holds: map them to statistics, add those, and update."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

import pycasp
from pycasp import backends
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm.em import Active, StoppingRule, TrainingSet
from pycasp.specializers.gmm.mixtures import Mixtures
from pycasp.specializers.gmm.model import GMM, Step, check_callback
from pycasp.specializers.gmm.records import Statistics
from pycasp.specializers.rows import Data, Matrix, Rows

_MIN_SAMPLED, _SAMPLED_PER_COMPONENT = 50_000, 200


def train_distributed(
    model: GMM,
    data: Iterable[Any],
    *,
    load: Callable[[Any], Data] | None = None,
    runner: str | None = None,
    options: Mapping[str, Any] | None = None,
    min_em_iters: int = 1,
    max_em_iters: int = 10,
    tolerance: float = 1e-4,
    callback: Callable[[Step], object] | None = None,
) -> float:
    """`model.train` on the rows of `load(item)` for all the items, which no process holds at once.

    `load` is `read_features` unless it is given, and `runner` and `options` are those of `map`.
    If any item cannot be used, its error is raised and the model is left as it was.
    """
    from pycasp.composition.mapreduce import items_in, partitioned
    from pycasp.composition.runners import Options

    rule = StoppingRule(min_em_iters, max_em_iters, tolerance)
    check_callback(callback)
    if not isinstance(model, GMM):
        raise ValueError(f"The first argument must be a GMM, not {type(model).__name__}.")
    if not (load is None or callable(load)):
        raise ValueError(f"load must be a function, such as pycasp.mfcc, not {load!r}.")
    if not (items := items_in(data)):
        raise ValueError("There are no files to train on. Pass at least one.")

    arrays = functools.partial(_arrays, load or pycasp.read_features)
    with partitioned(arrays, items, Options.check(runner, options)) as total:
        training_set = _DistributedSet(model, total)
        start = training_set.start() if model.params is None else model._mixtures()
        return model._fit(start, training_set, rule, callback, lambda: training_set.n_rows)


def _arrays(load: Callable[[Any], Data], item: Any) -> Any:
    """Read the whole item now, since its file may be a copy that is about to be removed."""
    loaded = load(item)
    return list(loaded) if isinstance(loaded, pycasp.Utterances) else loaded


class _DistributedSet(TrainingSet):
    """A training set of rows that lie in other processes."""

    def __init__(self, model: GMM, total: Callable[[Callable[[int, Any], Any]], Any]) -> None:
        self._model, self._total = model, total
        self.n_rows = 0

    def start(self) -> Mixtures:
        """Start from an even sample, which is the same however the files are shared out."""
        M, D, seed = self._model.n_components, self._model.n_features, self._model._seed
        n_rows = self._total(functools.partial(_count, D))
        share = max(_MIN_SAMPLED, _SAMPLED_PER_COMPONENT * M) / max(n_rows, 1)
        sample = self._total(functools.partial(_sample, D, share, seed))
        rows = Rows.check(np.concatenate(sample), D)
        rows.check_any()
        return self._model._start(rows)

    def improve(self, mixtures: Mixtures, active: Active) -> tuple[Doubles, Mixtures]:
        model = copy.copy(self._model)._take(mixtures)
        stats: Statistics = self._total(functools.partial(_statistics, model))
        if stats.n_rows == 0:
            raise ValueError("The files hold no rows to train on.")
        self.n_rows = stats.n_rows
        return np.array([stats.log_likelihood / stats.n_rows]), mixtures.maximised(stats)


def _count(n_features: int, _: int, X: Data) -> int:
    return Rows.check(X, n_features).count


def _sample(n_features: int, share: float, seed: int | None, index: int, X: Data) -> list[Matrix]:
    rows = Rows.check(X, n_features)
    rng = np.random.default_rng(None if seed is None else [seed, index])
    if (count := rng.binomial(rows.count, min(share, 1))) == 0:
        return [np.empty((0, n_features), np.float32)]
    return [rows.sample(backends.select("GMM", "numpy"), count, rng)[0]]


def _statistics(model: GMM, _: int, X: Data) -> Statistics:
    return model.statistics(X)
