"""How well scores tell targets from non-targets, whatever the threshold."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

# The costs of NIST's evaluations up to 2008.
MISS_COST, FALSE_ACCEPT_COST, TARGET_PRIOR = 10, 1, 0.01


class Tradeoff(NamedTuple):
    """The two error rates at every threshold, from accepting nothing to accepting everything."""

    false_accepts: NDArray[np.float64]
    misses: NDArray[np.float64]

    @classmethod
    def of(cls, scores: ArrayLike, is_target: ArrayLike) -> "Tradeoff":
        scores, is_target = np.asarray(scores, float), np.asarray(is_target, bool)
        targets, others = np.sort(scores[is_target]), np.sort(scores[~is_target])
        thresholds = np.append([np.inf], np.unique(scores)[::-1])
        return cls(
            1 - others.searchsorted(thresholds) / len(others),
            targets.searchsorted(thresholds) / len(targets),
        )

    @property
    def equal_error_rate(self) -> float:
        """Where the rates cross, with straight lines between thresholds."""
        return float(np.interp(0, self.false_accepts - self.misses, self.misses))

    @property
    def min_dcf(self) -> float:
        """minDCF, as a share of the cost of the better of always and never accepting."""
        miss, false_accept = MISS_COST * TARGET_PRIOR, FALSE_ACCEPT_COST * (1 - TARGET_PRIOR)
        costs = miss * self.misses + false_accept * self.false_accepts
        return float(costs.min() / min(miss, false_accept))
