"""SMO on a part of the rows at a time, for problems whose kernel rows are too long to cache.

Each round solves for a working set with the other variables held still, and then moves their
gradients by one fused product. The design follows ThunderSVM (Wen et al., 2018).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.svm.smo import Solver, State, Task

_ONE_PROBLEM = np.array([[0, 1]])

# A round ends once its gap is this share of the whole problem's, or after so many steps for each
# row. Going further would polish an answer that the next round spoils.
_ROUND_GAP, _ROUND_STEPS = 0.1, 100
_MIN_ROUGH_GAP = 1e-4
_SHRINK_TO = 0.8  # Of the active variables, or fewer.
_CHECK_GAP = 0.03  # Those set aside are looked at again each time that the gap falls to this share.


class _Aside(NamedTuple):
    """Variables that shrinking has set aside, and every beta as it was at the time."""

    positions: Indices
    beta: Doubles


def solve_in_sets(
    task: Task, members: Indices, start: State, size: int, max_steps: int
) -> tuple[State, Indices]:
    """The variables at the end, and the steps, as `Solver.solve` gives them for one problem.

    Where there is a rough task, that does most of the work, and this one puts it right.
    """
    problem = WorkingSets(task, members, start, size, max_steps)
    if rough := task.rough:
        size = max(size, (len(members) + 1) // 2) if len(members) <= rough.max_variables else size
        rough = replace(rough, tolerance=max(rough.tolerance, _MIN_ROUGH_GAP))
        problem.take_over(WorkingSets(rough, members, start, size, max_steps))
    return problem.solve(), np.array([problem.steps])


class WorkingSets:
    """One problem, whose variables in `state` belong to the rows `members`."""

    def __init__(
        self, task: Task, members: Indices, state: State, size: int, max_steps: int
    ) -> None:
        self._task, self._members, self._size, self._steps_left = task, members, size, max_steps
        self.steps = 0
        self._active = np.arange(len(members))
        self._all = self._state = state.take(self._active)
        self._aside: list[_Aside] = []
        self._rng = np.random.default_rng(0)

    def take_over(self, other: "WorkingSets") -> None:
        """Start from its solution, with gradients from our own kernel values."""
        beta, members = other.solve().beta, self._members
        self._all.gradient[:] -= self._task.effect(members, beta - self._all.beta, members)
        self._all.beta[:], self._steps_left, self.steps = beta, other._steps_left, other.steps

    def solve(self) -> State:
        tolerance, last_checked = self._task.tolerance, np.inf
        while True:
            up, down = self._task.extremes(self._state)
            high, low = up.max(), down.min()
            gap = float(high - low)
            finished = not (gap >= tolerance and self._steps_left > 0)
            if finished and not self._aside:
                return self._all
            if finished or (self._aside and gap < last_checked * _CHECK_GAP):
                self._catch_up()
                last_checked = gap if gap > 0 else last_checked
                continue
            kept = (up >= low) | (down <= high)
            if np.count_nonzero(kept) <= _SHRINK_TO * len(kept):
                last_checked = last_checked if self._aside else gap
                self._set_aside(kept)
                up, down = up[kept], down[kept]
            working = self._choose(up, down)
            is_whole = len(working) == len(self._members)
            steps = self._round(working, max(tolerance, 0 if is_whole else gap * _ROUND_GAP))
            self._steps_left = self._steps_left - steps if steps else 0  # Rounding has stopped it.
            self.steps += steps

    def _choose(self, up: Doubles, down: Doubles) -> Indices:
        """On each side, the worst offenders and a random draw from the rest.

        The worst tend to lie close together, so that a few steps would settle them all.
        """
        if len(up) <= 2 * self._size:
            return np.arange(len(up))
        n_worst, n_drawn = self._size // 8, 3 * self._size // 8
        chosen = [_greatest(up, n_worst), _greatest(-down, n_worst)]
        high, low = up[chosen[0]].min(), down[chosen[1]].max()
        middle = (high + low) / 2
        for offends in ((up > middle) & (up <= high), (down < middle) & (down >= low)):
            rest = np.flatnonzero(offends)
            chosen.append(self._rng.choice(rest, min(n_drawn, len(rest)), replace=False))
        return np.unique(np.concatenate(chosen))

    def _round(self, working: Indices, tolerance: float) -> int:
        """Returns the number of steps."""
        state, members, n = self._state, self._members[self._active[working]], len(working)
        before, limit = state.take(working), np.array([min(self._steps_left, _ROUND_STEPS * n)])
        solver = Solver(self._task, members, np.array([0, n, n]), shares=False)
        after, steps = solver.solve(_ONE_PROBLEM, before, tolerance, limit)
        others = np.ones(len(self._active), bool)
        others[working] = False
        if others.any():
            rows = self._members[self._active[others]]
            state.gradient[others] -= self._task.effect(members, after.beta - before.beta, rows)
        state.beta[working], state.gradient[working] = after.beta, after.gradient
        return int(steps[0])

    def _write_back(self) -> None:
        self._all.beta[self._active] = self._state.beta
        self._all.gradient[self._active] = self._state.gradient

    def _set_aside(self, kept: NDArray[np.bool_]) -> None:
        self._write_back()
        self._aside.append(_Aside(self._active[~kept], self._all.beta.copy()))
        self._active = self._active[kept]
        self._state = self._all.take(self._active)

    def _catch_up(self) -> None:
        """Make every variable active again, with its true gradient."""
        self._write_back()
        for positions, beta in self._aside:
            changes, rows = self._all.beta - beta, self._members[positions]
            self._all.gradient[positions] -= self._task.effect(self._members, changes, rows)
        self._state, self._active, self._aside = self._all, np.arange(len(self._members)), []


def _greatest(values: Doubles, count: int) -> Indices:
    """Where the greatest values above -inf are. Unlike argpartition, it settles ties by place."""
    limit = np.partition(values, -count)[-count]
    above = np.flatnonzero(values > limit)
    if limit == -np.inf:
        return above
    return np.concatenate([above, np.flatnonzero(values == limit)[: count - len(above)]])
