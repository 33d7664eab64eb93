"""The diarization error rate, and the Jaccard error rate."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field

import numpy as np
from numpy.typing import NDArray

from pycasp import Turn

_Spans = Sequence[tuple[float, float]]

_MIN_SECONDS = 1e-6  # Less is rounding.


@dataclass(frozen=True)
class Errors:
    """Seconds of each kind of error. Where two people talk at once, each second counts twice.

    `a + b` covers the recordings of both.
    """

    speech: float = 0.0
    """The reference's speech in the part that was scored."""
    missed: float = 0.0
    false_alarm: float = 0.0
    confusion: float = 0.0
    _n_speakers: int = field(default=0, compare=False, repr=False)
    _jaccard_sum: float = field(default=0.0, compare=False, repr=False)

    @property
    def rate(self) -> float:
        """The diarization error rate, as a fraction. With no speech, any error makes it 1."""
        wrong = self.missed + self.false_alarm + self.confusion
        return wrong / self.speech if self.speech else float(wrong > 0)

    @property
    def jaccard(self) -> float:
        """The Jaccard error rate (Ryant et al., 2019), in which each true speaker counts alike."""
        return self._jaccard_sum / self._n_speakers if self._n_speakers else self.rate

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def der(
    reference: Iterable[Turn],
    system: Iterable[Turn],
    *,
    collar: float = 0.25,
    skip_overlap: bool = False,
    regions: Iterable[tuple[float, float]] | None = None,
) -> Errors:
    """Compare two accounts of one recording, pairing their speakers in the best way.

    Left out are `collar` seconds on each side of each boundary in the reference, its overlapping
    speech if `skip_overlap`, and whatever lies outside `regions` if they are given.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import, and needed only here.

    if not 0 <= collar < math.inf:
        raise ValueError(f"The collar must be a number of seconds, 0 or more, not {collar}.")
    truths, guesses = _by_speaker(reference), _by_speaker(system)
    collars = [(t - collar, t + collar) for spans in truths for span in spans for t in span]
    wanted = None if regions is None else _checked(regions)

    # Nothing changes between one edge and the next, so the times are exact.
    edges = np.unique(
        [t for spans in (*truths, *guesses, collars, wanted or []) for span in spans for t in span]
    )
    truth, guess = _cover(edges, truths), _cover(edges, guesses)
    n_true, n_guessed = truth.sum(axis=0), guess.sum(axis=0)
    seconds = np.diff(edges) * (_cover(edges, [collars])[0] == 0)
    if wanted is not None:
        seconds *= _cover(edges, [wanted])[0] > 0
    if skip_overlap:
        seconds *= n_true < 2

    rows, columns = linear_sum_assignment((truth * seconds) @ guess.T, maximize=True)
    n_right = np.minimum(truth[rows], guess[columns]).sum(axis=0)
    both = ((truth[rows] > 0) & (guess[columns] > 0)) @ seconds
    either = ((truth[rows] > 0) | (guess[columns] > 0)) @ seconds
    n_speakers = int((truth @ seconds > _MIN_SECONDS).sum())
    return Errors(
        speech=float(seconds @ n_true),
        missed=float(seconds @ np.maximum(n_true - n_guessed, 0)),
        false_alarm=float(seconds @ np.maximum(n_guessed - n_true, 0)),
        confusion=float(seconds @ (np.minimum(n_true, n_guessed) - n_right)),
        _n_speakers=n_speakers,
        _jaccard_sum=n_speakers - float((both / either.clip(_MIN_SECONDS)).sum()),
    )


def _by_speaker(turns: Iterable[Turn]) -> list[_Spans]:
    spans: dict[str, list[tuple[float, float]]] = {}
    for start, end, speaker in turns:
        spans.setdefault(speaker, []).append((start, end))
    return [_checked(own) for own in spans.values()]


def _checked(spans: Iterable[tuple[float, float]]) -> _Spans:
    """The spans that are not empty."""
    kept = [(start, end) for start, end in spans if start != end]
    for start, end in kept:
        if not -math.inf < start < end < math.inf:
            raise ValueError(f"Times must be finite, with start <= end, not {start} and {end}.")
    return kept


def _cover(edges: NDArray[np.float64], groups: Sequence[_Spans]) -> NDArray[np.int64]:
    """(groups, edges - 1): how many of each group's spans cover each stretch between edges."""
    steps = np.zeros((len(groups), len(edges)), np.int64)
    for row, spans in zip(steps, groups, strict=True):
        np.add.at(row, edges.searchsorted([start for start, _ in spans]), 1)
        np.add.at(row, edges.searchsorted([end for _, end in spans]), -1)
    return steps.cumsum(axis=1)[:, :-1]
