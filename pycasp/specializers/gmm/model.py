"""The public GMM, and the calls that train or score many models at once or over many files."""

import copy
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pycasp
from pycasp import backends, config, limits
from pycasp.backends.base import Backend
from pycasp.backends.device import DeviceArray
from pycasp.composition.pipeline import adapter, consumer, producer, trainer
from pycasp.deferral import Model, deferrable
from pycasp.io import saved
from pycasp.specializers import arguments
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.feed import fit_with_offload, progress_bar
from pycasp.specializers.gmm import covariance, em
from pycasp.specializers.gmm.em import Evaluation, Passes, StoppingRule, TrainingSet
from pycasp.specializers.gmm.mixtures import Mixtures
from pycasp.specializers.gmm.records import Parameters, Statistics
from pycasp.specializers.gmm.spec import VARIANTS, GMMSpec
from pycasp.specializers.kmeans.model import Lloyd, Sample
from pycasp.specializers.rows import Data, Matrix, Rows

_LLOYD_STEPS = 5

_FORMAT_VERSION = 1
_SUM_TOLERANCE = 1e-3  # Room for weights that were printed to a few places.


@dataclass(frozen=True)
class Step:
    """What a callback is told after each EM step."""

    number: int
    log_likelihood: float
    model: "GMM"
    """A copy, as the step left it."""


class GMM(Model):
    """A mixture of `n_components` Gaussians over `n_features` features.

    Give its parameters as `params`, or as any of `weights` (M,), `means` (M, D) and `covars`,
    which are (M, D) for the `cvtype` "diag" and (M, D, D) for "full". Training estimates a start
    for those that are missing, and leaves no variance below `variance_floor`. `backend` and
    `variant` say what runs it, and None leaves that to the configuration and to PyCASP.

    Data, `X`, is an (N, D) array on the host or a GPU, a memory map or a collection of arrays.
    float32 and float64 are each computed in their own precision.
    """

    _state = "_values", "_stack"

    def __init__(
        self,
        n_components: int,
        n_features: int,
        params: tuple[ArrayLike, ArrayLike, ArrayLike] | None = None,
        *,
        cvtype: str = "diag",
        weights: ArrayLike | None = None,
        means: ArrayLike | None = None,
        covars: ArrayLike | None = None,
        variance_floor: float = 1e-6,
        seed: int | None = 0,
        backend: str | None = None,
        variant: str | None = None,
    ) -> None:
        if cvtype not in tuple(covariance.TYPES):
            raise ValueError(f"cvtype must be 'diag' or 'full', not {cvtype!r}.")
        if variant not in (None, *VARIANTS):
            raise ValueError(f"variant must be None or one of {VARIANTS}, not {variant!r}.")
        if not (arguments.is_number(variance_floor) and 0 < variance_floor < math.inf):
            raise ValueError(f"variance_floor must be a number above 0, not {variance_floor!r}.")
        self._n_components = arguments.whole_number("n_components", n_components, 1)
        self._n_features = arguments.whole_number("n_features", n_features, 1)
        limits.check_model(self._n_components, self._n_features, is_full=cvtype == "full")
        self._cvtype, self._variant = cvtype, variant
        self._variance_floor = float(variance_floor)
        self._seed = None if seed is None else arguments.whole_number("seed", seed, 0)
        self._backend = None if backend is None else config.backend_name(backend)

        given = {"weights": weights, "means": means, "covars": covars}
        if params is not None:
            if any(value is not None for value in given.values()):
                raise ValueError("Give either params or weights, means and covars, not both.")
            given = _named(params)
        self._values = self._checked({k: value for k, value in given.items() if value is not None})
        self._stack: Mixtures | None = None  # The same values, with what was derived from them.

    def __repr__(self) -> str:
        cvtype = "" if self.cvtype == "diag" else f", cvtype={self.cvtype!r}"
        return f"GMM(n_components={self.n_components}, n_features={self.n_features}{cvtype})"

    def __getstate__(self) -> dict[str, Any]:
        return self._settled() | {"_stack": None}

    @property
    def cvtype(self) -> str:
        return self._cvtype

    @property
    def n_components(self) -> int:
        return self._n_components

    @property
    def n_features(self) -> int:
        return self._n_features

    @property
    def weights(self) -> Doubles | None:
        """(M,), or None until set or trained. Like `means` and `covars`: assign, do not edit."""
        return self._view("weights")

    @weights.setter
    def weights(self, value: ArrayLike) -> None:
        self._assign({"weights": value})

    @property
    def means(self) -> Doubles | None:
        """(M, D)"""
        return self._view("means")

    @means.setter
    def means(self, value: ArrayLike) -> None:
        self._assign({"means": value})

    @property
    def covars(self) -> Doubles | None:
        """(M, D) variances, or (M, D, D) covariances."""
        return self._view("covars")

    @covars.setter
    def covars(self, value: ArrayLike) -> None:
        self._assign({"covars": value})

    @property
    def params(self) -> Parameters | None:
        """(weights, means, covars), or None until the model has all three."""
        return None if self._missing() else self.get_parameters()

    @params.setter
    def params(self, value: tuple[ArrayLike, ArrayLike, ArrayLike]) -> None:
        self._assign(_named(value))

    def get_parameters(self) -> Parameters:
        """(weights, means, covars). Raises ValueError unless the model has all three."""
        if missing := self._missing():
            raise ValueError(f"The model has no {', '.join(missing)}. Train it, or assign them.")
        return Parameters(*(arguments.read_only(self._values[name]) for name in Parameters._fields))

    @trainer
    def train(
        self,
        X: Data,
        *,
        min_em_iters: int = 1,
        max_em_iters: int = 10,
        tolerance: float = 1e-4,
        sample_weight: ArrayLike | None = None,
        callback: Callable[[Step], object] | None = None,
        progress: bool = False,
    ) -> float:
        """Fit by EM, and return the total log-likelihood of X under the result.

        It starts from the model's parameters, or else from seeded k-means++. After
        `min_em_iters` steps, it stops once the mean log-likelihood changes by less than
        `tolerance`, or when `callback` raises StopIteration. If it fails or is interrupted, the
        model is left as it was.
        """
        rule = StoppingRule(min_em_iters, max_em_iters, tolerance)
        rows = Rows.check(X, self.n_features, ..., sample_weight)
        return self._train(rows, rule, callback, progress)

    @trainer
    def train_on_subset(
        self,
        X: ArrayLike,
        intervals: ArrayLike,
        *,
        min_em_iters: int = 1,
        max_em_iters: int = 10,
        tolerance: float = 1e-4,
        sample_weight: ArrayLike | None = None,
        callback: Callable[[Step], object] | None = None,
        progress: bool = False,
    ) -> float:
        """`train` on the rows [start, stop) of each interval, without copying them."""
        rule = StoppingRule(min_em_iters, max_em_iters, tolerance)
        rows = Rows.check(X, self.n_features, intervals, sample_weight)
        return self._train(rows, rule, callback, progress)

    @consumer
    def score(self, X: Data) -> Matrix:
        """(N,): the log-likelihood of each row."""
        return self._evaluation(X).score().reshape(-1)

    @producer
    def aposteriori(self, X: Data) -> Matrix | DeviceArray:
        """(N, M): the probability that each row came from each component."""
        return self._evaluation(X).posteriors()

    @consumer
    def predict(self, X: Data) -> NDArray[np.int64]:
        """(N,): the likeliest component of each row."""
        return self._evaluation(X).predict()

    @consumer
    def bic(self, X: Data) -> float:
        """The Bayesian information criterion: -2 ln L + parameters ln N. Lower is better."""
        rows, mixtures, D = Rows.check(X, self.n_features), self._mixtures(), self.n_features
        if rows.count == 0:
            raise ValueError("The BIC of no rows is undefined. Pass at least one.")
        n_free = self.n_components * mixtures.form.n_cells(D) - 1
        (mean,) = self._passes(mixtures, rows).assess(mixtures, None)
        return -2 * float(mean) * rows.count + n_free * math.log(rows.count)

    def sample(self, n: int, *, seed: int | None = None) -> Doubles:
        """(n, D): rows drawn from the model, with this seed or else with its own."""
        seed = self._seed if seed is None else arguments.whole_number("seed", seed, 0)
        rng = np.random.default_rng(seed)
        return self._mixtures().sample(arguments.whole_number("n", n, 0), rng)

    @consumer
    def statistics(self, X: Data, *, sample_weight: ArrayLike | None = None) -> Statistics:
        """The E-step: sums over the rows, which add to those of other rows."""
        rows, mixtures = Rows.check(X, self.n_features, ..., sample_weight), self._mixtures()
        return self._passes(mixtures, rows).step(mixtures)[1]._scaled(rows.mean_weight)

    @deferrable(changes_models=True)
    def update(self, stats: Statistics) -> None:
        """The M-step: take the parameters that best explain `stats`."""
        if not isinstance(stats, Statistics) or stats.second.shape != self._shape("covars"):
            raise ValueError(f"update needs what statistics() gives for a model like {self!r}.")
        if stats.n_rows == 0:
            raise ValueError("These statistics cover no rows, so there is nothing to update from.")
        self.params = self._mixtures().maximised(stats, stats.counts.sum() / stats.n_rows).params

    @adapter
    def adapt(
        self,
        X: Data,
        *,
        relevance: float = 16.0,
        iterations: int = 1,
        parameters: str | Iterable[str] = "means",
    ) -> "GMM":
        """A new model, moved towards X by MAP adaptation (Reynolds et al., 2000).

        `parameters` names those that move: any of "weights", "means" and "covars". Each counts for
        `relevance` rows. Every iteration adapts this model, with the posteriors of the last result.
        """
        is_several = isinstance(parameters, Iterable) and not isinstance(parameters, str)
        names: list[Any] = (list(parameters) if is_several else []) or [parameters]
        which = [arguments.one_of("parameters", name, Parameters._fields) for name in names]
        passes = self._adaptation(X, relevance)
        n_steps = arguments.whole_number("iterations", iterations, 1)
        return copy.copy(self)._take(passes.adapted(self._mixtures(), relevance, n_steps, which))

    @producer
    def supervector(
        self, X: Data, *, relevance: float = 16.0, iterations: int = 1
    ) -> Doubles | DeviceArray:
        """(1, M x D): the means that `adapt` would give, as one row for an SVM."""
        passes, prior = self._adaptation(X, relevance), self._mixtures()
        n_steps = arguments.whole_number("iterations", iterations, 1)
        before_last = passes.adapted(prior, relevance, n_steps - 1, ["means"])
        return passes.adapted_means(before_last, prior, float(relevance))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to exactly this path. The file is complete or, on failure, unchanged."""
        arrays = self.get_parameters()._asdict()
        facts = {"cvtype": self.cvtype, "variance_floor": self._variance_floor, "seed": self._seed}
        saved.write(path, "GMM", _FORMAT_VERSION, facts, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, backend: str | None = None) -> "GMM":
        """Read a model that `save` wrote."""
        facts, arrays = saved.read(path, "GMM", _FORMAT_VERSION)
        try:
            n_components, n_features = arrays["means"].shape
            params = arrays["weights"], arrays["means"], arrays["covars"]
            settings = {name: facts[name] for name in ("cvtype", "variance_floor", "seed")}
            return cls(n_components, n_features, params, **settings, backend=backend)
        except (KeyError, ValueError) as error:
            raise saved.damaged(path, "GMM", error) from error

    def _train(
        self,
        rows: Rows,
        rule: StoppingRule,
        callback: Callable[[Step], object] | None,
        progress: bool,
    ) -> float:
        _check_callback(callback)
        rows.check_any()
        total_weight = rows.count * rows.mean_weight

        def fit(rows: Rows) -> float:
            with progress_bar(progress, "EM", (rule.max_em_iters + 1) * rows.count) as advance:
                mixtures = self._start(rows)
                kernels = self._kernels(mixtures, rows, may_tune=True)
                passes = em.training_passes(*kernels, rows, mixtures.sizes, [rows.count], advance)
                return self._fit(mixtures, passes, rule, callback, lambda: total_weight)

        work = 2 * self.n_components * covariance.TYPES[self.cvtype].n_cells(self.n_features)
        return fit_with_offload(fit, rows, "GMM", self._backend, work, rule.max_em_iters)

    def _fit(
        self,
        mixtures: Mixtures,
        training_set: TrainingSet,
        rule: StoppingRule,
        callback: Callable[[Step], object] | None,
        total_weight: Callable[[], float],
    ) -> float:
        def goes_on(number: int, mixtures: Mixtures, likelihoods: Doubles) -> bool:
            try:
                if callback is not None:
                    snapshot = copy.copy(self._take(mixtures))
                    callback(Step(number, float(likelihoods[0]) * total_weight(), snapshot))
            except StopIteration:
                return False
            return True

        before = self._values, self._stack
        try:
            mixtures, likelihoods = em.run_em(mixtures, training_set, rule, goes_on)
        finally:
            self._values, self._stack = before
        self._take(mixtures)
        return float(likelihoods[0]) * total_weight()

    def _adaptation(self, X: Data, relevance: float) -> Passes:
        if not (arguments.is_number(relevance) and 0 <= relevance < math.inf):
            raise ValueError(f"relevance must be a number, 0 or more, not {relevance!r}.")
        return self._passes(self._mixtures(), Rows.check(X, self.n_features))

    def _select(self, rows: Rows) -> Backend:
        return backends.select_near(rows.source.device, "GMM", self._backend)

    def _start(self, rows: Rows) -> Mixtures:
        if not self._missing():
            return self._mixtures()
        return Mixtures.of(self._kmeans_start(rows)._replace(**self._values), self._variance_floor)

    def _kmeans_start(self, rows: Rows) -> Parameters:
        """The parameters of k-means clusters in a seeded sample, or of those around given means."""
        backend, form = self._select(rows), covariance.TYPES[self.cvtype]
        n_components, means = self.n_components, self.means
        sample = Sample(backend, rows, n_components, self._seed)
        lloyd = Lloyd(backend, sample.rows, n_components)
        if means is None:
            means = lloyd.run(sample.seeds("components"), _LLOYD_STEPS - 1, -math.inf)[1].means
        labels = lloyd.predict(means)

        order, sizes = labels.argsort(kind="stable"), np.bincount(labels, minlength=n_components)
        x, weights, labels = (
            sample.x.take(order, 0),
            sample.weights[order].astype(float),
            labels[order],
        )
        counts = np.bincount(labels, weights, n_components)
        means, covars = means.copy(), np.empty((n_components, *form.shape(self.n_features)))
        shares, starts = weights / counts[labels], (sizes.cumsum() - sizes)[sizes > 0]
        means[sizes > 0], covars[sizes > 0] = form.moments(x, shares, starts)
        if sizes.min() < 2:
            covars[sizes < 2] = form.uncorrelated(sample.x.var(axis=0, dtype=np.float64))

        counts[counts == 0] = weights.mean()
        floors = np.full((n_components, 1), self._variance_floor)
        return Parameters(counts / counts.sum(), means, form.floored(covars, floors))

    def _kernels(
        self, mixtures: Mixtures, rows: Rows, *, may_tune: bool
    ) -> tuple[Backend, GMMSpec]:
        backend = self._select(rows)
        return backend, em.choose(backend, mixtures, rows, self._variant, may_tune=may_tune)

    def _passes(self, mixtures: Mixtures, rows: Rows) -> Passes:
        kernels = self._kernels(mixtures, rows, may_tune=True)
        return Passes(*kernels, rows, mixtures.sizes, [rows.count])

    def _evaluation(self, X: Data) -> Evaluation:
        rows, mixtures = Rows.check(X, self.n_features), self._mixtures()
        return Evaluation(*self._kernels(mixtures, rows, may_tune=False), rows, mixtures)

    def _mixtures(self) -> Mixtures:
        if self._stack is None:
            self._stack = Mixtures.of(self.get_parameters(), self._variance_floor)
        return self._stack

    def _take(self, mixtures: Mixtures) -> "GMM":
        self._values, self._stack = mixtures.params._asdict(), mixtures
        return self

    def _missing(self) -> list[str]:
        return [name for name in Parameters._fields if name not in self._values]

    def _view(self, name: str) -> Doubles | None:
        return arguments.read_only(self._values[name]) if name in self._values else None

    def _shape(self, name: str) -> tuple[int, ...]:
        covars = covariance.TYPES[self.cvtype].shape(self.n_features)
        of_one = {"weights": (), "means": (self.n_features,), "covars": covars}
        return self.n_components, *of_one[name]

    def _assign(self, given: dict[str, Any]) -> None:
        # A new dictionary, as a copy may share the old one.
        self._values, self._stack = self._values | self._checked(given), None

    def _checked(self, given: dict[str, Any]) -> dict[str, Doubles]:
        values = {}
        for name, value in given.items():
            values[name] = array = arguments.finite_doubles(name, value)
            if array.shape != (shape := self._shape(name)):
                raise ValueError(
                    f"{name} must have the shape {shape} for {self!r}, not {array.shape}."
                )
            if name == "covars":
                values[name] = covariance.TYPES[self.cvtype].checked(array)
            if name == "weights" and (array.min() < 0 or abs(array.sum() - 1) > _SUM_TOLERANCE):
                raise ValueError(
                    f"weights must be 0 or more and add up to 1, but the least is {array.min():g} "
                    f"and the sum is {array.sum():g}."
                )
        return values


def _check_callback(callback: object) -> None:
    if not (callback is None or callable(callback)):
        raise ValueError(f"callback must be a function of one Step, not {callback!r}.")


def _named(params: object) -> dict[str, Any]:
    if not isinstance(params, tuple | list) or len(params) != 3:
        raise ValueError("params must be (weights, means, covars), as in another's params.")
    return dict(zip(Parameters._fields, params, strict=True))


# Many models in one call, which share the cost of calling


@consumer
def score_many(models: Iterable[GMM], X: Data) -> Matrix:
    """(K, N): each model's `score` of X."""
    models = _checked_models(models)
    rows = Rows.check(X, models[0].n_features)
    stacks = [model._mixtures() for model in models]
    groups = _grouped(models, stacks, [rows] * len(models), may_tune=False)
    scores = np.empty((len(models), rows.count), rows.source.dtype)
    for kernels, group in groups.items():
        part = Evaluation(*kernels, rows, Mixtures.concatenate([stacks[k] for k in group])).score()
        if len(groups) == 1:
            return part
        scores[group] = part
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
    models = _checked_models(models)
    if len(set(map(id, models))) < len(models):
        raise ValueError("models holds one model twice. Train copies of it instead.")
    everything = Rows.check(X, models[0].n_features)
    given = list(intervals) if isinstance(intervals, Iterable) else []
    if len(given) != len(models):
        raise ValueError(
            f"intervals must have a list of (start, stop) pairs for each of the {len(models)} "
            f"models, but has {len(given)}."
        )
    subsets = [everything.within(arguments.as_intervals(each, everything.count)) for each in given]
    for k, rows in enumerate(subsets):
        if rows.count == 0:
            raise ValueError(f"intervals[{k}] has no rows to train on. Leave that model out.")

    stacks = [model._start(rows) for model, rows in zip(models, subsets, strict=True)]
    groups = _grouped(models, stacks, subsets, may_tune=True)
    likelihoods, trained = np.empty(len(models)), dict[int, Parameters]()
    for kernels, group in groups.items():
        mixtures = Mixtures.concatenate([stacks[k] for k in group])
        rows = everything.within(np.concatenate([subsets[k].intervals for k in group]))
        counts = [subsets[k].count for k in group]
        passes = em.training_passes(*kernels, rows, mixtures.sizes, counts)
        mixtures, means = em.run_em(mixtures, passes, rule)
        likelihoods[group] = means * counts
        trained.update(zip(group, mixtures.split(), strict=True))
    for k, params in trained.items():
        models[k]._take(Mixtures(params, stacks[k].floors, stacks[k].sizes))
    return likelihoods


def _checked_models(given: object) -> Sequence[GMM]:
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


# EM over more files than one machine holds: map them to statistics, add those, and update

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
    _check_callback(callback)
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

    def improve(self, mixtures: Mixtures, active: em.Active) -> tuple[Doubles, Mixtures]:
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
