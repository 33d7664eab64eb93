"""Variational inference for a mixture, as in chapter 10.2 of Bishop (2006).

Its E-step is a plain GMM's but for the weights, which are expectations of logarithms and do not add
up to 1. So it runs on the GMM's kernels, and only the M-step and the lower bound are its own.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, digamma, gammaln

from pycasp.sklearn.regularised import Recipe, Regularised, restored
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.gmm.covariance import FULL
from pycasp.specializers.gmm.records import Parameters, Statistics


class Posterior(NamedTuple):
    """What is believed of each component besides its mean and covariance."""

    concentrations: Doubles
    """(M,) of a Dirichlet distribution, or (2, M) of a Dirichlet process's beta distributions."""
    mean_precisions: Doubles
    degrees: Doubles
    """Of freedom."""

    def weights(self) -> Doubles:
        """Their expectations."""
        shares = self.concentrations
        if shares.ndim == 2:  # Each takes a share of the stick that the earlier ones have left.
            taken, left = shares / shares.sum(axis=0)
            shares = taken * np.append(1, left[:-1].cumprod())
        return np.asarray(shares / shares.sum())

    def log_weights(self) -> Doubles:
        """The expectations of their logarithms."""
        logs = digamma(self.concentrations) - digamma(self.concentrations.sum(axis=0))
        return np.asarray(logs if logs.ndim == 1 else logs[0] + np.append(0, logs[1, :-1].cumsum()))

    def log_normaliser(self) -> float:
        """That of the weights' distribution."""
        if self.concentrations.ndim == 2:
            return -float(betaln(*self.concentrations).sum())
        return float(gammaln(self.concentrations.sum()) - gammaln(self.concentrations).sum())


class Prior:
    """A model's, once scikit-learn has checked its parameters and filled in their defaults."""

    def __init__(self, model: Any) -> None:
        self.recipe = Recipe(model.covariance_type, model.reg_covar)
        self._is_process = model.weight_concentration_prior_type == "dirichlet_process"
        self._concentration = model.weight_concentration_prior_
        self._mean, self._mean_precision = model.mean_prior_, model.mean_precision_prior_
        self._covariance, self._degrees = model.covariance_prior_, model.degrees_of_freedom_prior_

    def estimate(self, counts: Doubles, means: Doubles, covars: Doubles) -> "Variational":
        """The posterior, from each component's own count, mean and covariance."""
        recipe, outer = self.recipe, self.recipe.form.outer
        counts, means, covars = recipe.pooled(counts, means, covars)
        concentrations = self._concentration + counts
        if self._is_process:
            later = np.append(counts[:0:-1].cumsum()[::-1], 0)
            concentrations = np.array([1 + counts, self._concentration + later])
        precisions, offsets = self._mean_precision + counts, means - self._mean
        means = self._mean + offsets * (counts / precisions)[:, None]

        shrunk = offsets * (self._mean_precision / precisions)[:, None]
        scatters = ((covars + outer(shrunk, offsets)).T * counts).T
        if recipe.covariance_type == "tied":
            scatters, counts = scatters.mean(axis=0), np.full(len(counts), counts.mean())
        elif recipe.covariance_type == "spherical":
            scatters = scatters.mean(axis=1)
        degrees = self._degrees + counts
        covars = (recipe.expanded(self._covariance + scatters, means.shape).T / degrees).T
        posterior = Posterior(concentrations, precisions, degrees)
        params = Parameters(posterior.weights(), means, np.ascontiguousarray(covars))
        return Variational(params, self, posterior).checked()


class Variational(Regularised):
    """A posterior. Its parameters are the expected weights and means, and the expected precisions'
    inverses."""

    def __init__(self, params: Parameters, prior: Prior, posterior: Posterior) -> None:
        super().__init__(params, prior.recipe)
        self._prior, self._posterior = prior, posterior

    @classmethod
    def from_attributes(cls, model: Any) -> "Variational":
        names = "weight_concentration_", "mean_precision_", "degrees_of_freedom_"
        concentrations, *others = (np.asarray(getattr(model, name), float) for name in names)
        M = concentrations.shape[-1]
        posterior = Posterior(concentrations, *(np.broadcast_to(each, M) for each in others))
        params, factors = restored(model, posterior.weights())
        mixtures = cls(params, Prior(model), posterior)
        mixtures.factors = factors
        return mixtures

    def attributes(self, dtype: np.dtype[Any]) -> dict[str, NDArray[Any]]:
        concentrations, precisions, degrees = (a.astype(dtype) for a in self._posterior)
        is_tied, is_process = self.recipe.covariance_type == "tied", concentrations.ndim == 2
        own: dict[str, Any] = {
            "weight_concentration_": tuple(concentrations) if is_process else concentrations,
            "mean_precision_": precisions,
            "degrees_of_freedom_": degrees[0] if is_tied else degrees,
        }
        return super().attributes(dtype) | own

    @cached_property
    def log_weights(self) -> Doubles:
        """With what the doubt about each mean and precision takes from its log-likelihood."""
        D, (_, precisions, degrees) = self.params.means.shape[1], self._posterior
        doubts = digamma(self._halves).sum(axis=0) + D * (np.log(2 / degrees) - 1 / precisions)
        return np.asarray(self._posterior.log_weights() + doubts / 2)

    def maximised(self, stats: Statistics, mean_weight: float = 1.0) -> "Variational":
        estimate = self._prior.estimate(*self.moments(stats))
        estimate.bound = self._entropy(stats) - estimate._log_normalisers()
        return estimate

    @property
    def _halves(self) -> Doubles:
        """(D, M): the arguments of the multivariate gamma function's factors."""
        return (self._posterior.degrees - np.arange(self.params.means.shape[1])[:, None]) / 2

    def _entropy(self, stats: Statistics) -> float:
        """That of the posteriors, whose logarithms are -cost - score as in `gmm.c.mako`."""
        means, scale = self.params.means, self.factors.scale
        half_precisions = scale.swapaxes(1, 2) @ scale if self.form is FULL else scale * scale
        squares = (half_precisions * stats._about(means)[1]).sum()
        biases = means.shape[1] / 2 * math.log(math.pi) - np.log(self.factors.diagonal).sum(axis=1)
        return float(stats.log_likelihood + squares + stats.counts @ (biases - self.log_weights))

    def _log_normalisers(self) -> float:
        """Those of the posterior's distributions, less the constants that scikit-learn drops."""
        D, (_, precisions, degrees) = self.params.means.shape[1], self._posterior
        log_roots = np.log(self.factors.diagonal).sum(axis=1) + D / 2 * np.log(4 / degrees)
        wisharts = -(degrees @ log_roots + gammaln(self._halves).sum())
        return float(wisharts + self._posterior.log_normaliser() + D / 2 * np.log(precisions).sum())
