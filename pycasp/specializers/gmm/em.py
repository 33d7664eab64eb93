"""The EM loop. It knows nothing of where the rows are, or of what visits them."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.arguments import Doubles, check_tolerance, whole_number
from pycasp.specializers.gmm.mixtures import Mixtures

Active = NDArray[np.bool_] | None
"""The mixtures that are still being trained, or None for all. Results for others mean nothing."""

Outcome = tuple[Doubles, Mixtures]
"""Of a pass: the mixtures' (K,) mean log-likelihoods, and what one EM step makes of them."""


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


class TrainingSet(ABC):
    """Some rows for each of K mixtures."""

    @abstractmethod
    def improve(self, mixtures: Mixtures, active: Active) -> Outcome: ...

    def assess(self, mixtures: Mixtures, active: Active) -> Doubles:
        """The likelihoods alone, which may be quicker."""
        return self.improve(mixtures, active)[0]

    def run_ahead(
        self, mixtures: Mixtures, active: Active, rule: StoppingRule, n_done: int
    ) -> list[Outcome]:
        """Those of some passes after `n_done` steps, if that is quicker than one by one."""
        return []


def run_em(
    mixtures: Mixtures,
    training_set: TrainingSet,
    rule: StoppingRule,
    wants_more: Callable[[int, Mixtures, Doubles], bool] | None = None,
) -> tuple[Mixtures, Doubles]:
    """Improve each mixture until it settles. Returns them, and their own mean log-likelihoods.

    `wants_more` is given the number and the results of each step.
    """
    ahead: deque[Outcome] = deque()

    def visit(mixtures: Mixtures, active: Active, n_done: int) -> Outcome:
        if not ahead:
            ahead.extend(training_set.run_ahead(mixtures, active, rule, n_done))
        if ahead:
            return ahead.popleft()
        if n_done == rule.max_em_iters:
            return training_set.assess(mixtures, active), mixtures
        return training_set.improve(mixtures, active)

    active: Active = None
    likelihoods, proposal = visit(mixtures, active, 0)
    for step in range(1, rule.max_em_iters + 1):
        mixtures = proposal if active is None else mixtures.replaced(proposal, active)
        before = likelihoods
        likelihoods, proposal = visit(mixtures, active, step)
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
