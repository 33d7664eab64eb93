"""The EM loop. It knows nothing of where the rows are, or of what visits them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.arguments import Doubles, check_tolerance, whole_number
from pycasp.specializers.gmm.mixtures import Mixtures

Active = NDArray[np.bool_] | None
"""The mixtures that are still being trained, or None for all. Results for others mean nothing."""


@dataclass(frozen=True)
class StoppingRule:
    min_em_iters: int
    max_em_iters: int
    tolerance: float

    def __post_init__(self) -> None:
        low = whole_number("min_em_iters", self.min_em_iters, 0)
        high = whole_number("max_em_iters", self.max_em_iters, 0)
        if low > high:
            raise ValueError(
                f"min_em_iters is {low}, but max_em_iters is {high}. Make them equal for "
                "exactly that many steps."
            )
        check_tolerance(self.tolerance)


class TrainingSet(Protocol):
    """Some rows for each of K mixtures."""

    def improve(self, mixtures: Mixtures, active: Active) -> tuple[Doubles, Mixtures]:
        """The mixtures' (K,) mean log-likelihoods, and what one EM step makes of them."""

    def assess(self, mixtures: Mixtures, active: Active) -> Doubles:
        """The same likelihoods alone, which is quicker."""


def run_em(
    mixtures: Mixtures,
    training_set: TrainingSet,
    rule: StoppingRule,
    wants_more: Callable[[int, Mixtures, Doubles], bool] | None = None,
) -> tuple[Mixtures, Doubles]:
    """Improve each mixture until it settles. Returns them, and their own mean log-likelihoods.

    `wants_more` is given the number and the results of each step.
    """
    if rule.max_em_iters == 0:
        return mixtures, training_set.assess(mixtures, None)
    active: Active = None
    likelihoods, proposal = training_set.improve(mixtures, active)
    for step in range(1, rule.max_em_iters + 1):
        mixtures = proposal if active is None else mixtures.replaced(proposal, active)
        before = likelihoods
        if step == rule.max_em_iters:
            likelihoods = training_set.assess(mixtures, active)
        else:
            likelihoods, proposal = training_set.improve(mixtures, active)
        if active is not None:
            likelihoods = np.where(active, likelihoods, before)
        if wants_more and not wants_more(step, mixtures, likelihoods):
            break
        if step >= rule.min_em_iters:
            moving = np.abs(likelihoods - before) >= rule.tolerance
            n_moving = np.count_nonzero(moving)
            if n_moving == 0:
                break
            active = moving if n_moving < len(moving) else None
    return mixtures, likelihoods
