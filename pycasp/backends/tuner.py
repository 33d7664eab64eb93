"""Choosing among a problem's kernels, for any back end that compiles them."""

from collections.abc import Callable, Sequence
from typing import Any

from pycasp.backends.base import Choice, Hardware, Problem, SpecT
from pycasp.jit.tuning import Record, Records, race

_NOISE = 1.03  # The rule's choice stands unless another beats it by more than this.


class Tuner:
    def __init__(self, records: Records, target: Hardware) -> None:
        self.records, self._target = records, target
        self._choices: dict[Problem[Any], Choice[Any]] = {}

    def choose(self, problem: Problem[SpecT]) -> Choice[SpecT]:
        """The winner on record, or else the rule's choice. The disk is read once for a problem."""
        if (choice := self._choices.get(problem)) is None:
            choice = self._choices[problem] = self._look_up(problem)
        return choice

    def tune(
        self,
        problem: Problem[SpecT],
        trial: Callable[[SpecT], Callable[[], object]],
        build: Callable[[Sequence[SpecT]], None],
    ) -> Choice[SpecT]:
        candidates = self._candidates(problem)
        build(list(candidates.values()))
        seconds = race({name: trial(spec) for name, spec in candidates.items()})

        ruled, winner = str(problem.rule(self._target).spec), min(seconds, key=seconds.__getitem__)
        gain = seconds[ruled] / seconds[winner]
        reason = (
            f"tuned: the fastest of {len(seconds)}, {gain:.2f} times as fast as the rule's choice"
        )
        if gain <= _NOISE:
            winner, reason = ruled, f"tuned: none of {len(seconds)} clearly beat the rule's choice"
        self.records.keep(Record(str(problem), winner, reason, seconds))
        choice = self._choices[problem] = Choice(candidates[winner], reason, seconds)
        return choice

    def _look_up(self, problem: Problem[SpecT]) -> Choice[SpecT]:
        record = self.records.find(str(problem))
        if record and (spec := self._candidates(problem).get(record.winner)):
            return Choice(spec, record.reason, record.seconds)
        return problem.rule(self._target)

    def _candidates(self, problem: Problem[SpecT]) -> dict[str, SpecT]:
        return {str(spec): spec for spec in problem.candidates(self._target)}
