"""The diarization error rate, and the Jaccard error rate."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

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
    """Score a system's turns against the reference, pairing their speakers in the best way.

    It leaves out `collar` seconds on each side of each boundary in the reference, the reference's
    overlapping speech if `skip_overlap` is set, and whatever lies outside `regions` if they are
    given.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import, and needed only here.

    if not 0 <= collar < math.inf:
        raise ValueError(f"The collar must be a number of seconds, 0 or more, not {collar}.")
    truths, guesses = _by_speaker(reference), _by_speaker(system)
    collars = [(t - collar, t + collar) for spans in truths for span in spans for t in span]
    wanted = None if regions is None else _checked(regions)

    # Nothing changes between one edge and the next, so the times are exact.
    everything = *truths, *guesses, collars, wanted or []
    edges = np.unique([t for spans in everything for span in spans for t in span])
    truth, guess = _cover(edges, truths), _cover(edges, guesses)
    n_true, n_guessed = truth.sum(axis=0), guess.sum(axis=0)
    seconds = np.diff(edges) * (_cover(edges, [collars]).sum(axis=0) == 0)
    if wanted is not None:
        seconds *= _cover(edges, [wanted]).sum(axis=0) > 0
    if skip_overlap:
        seconds *= n_true < 2

    shared = (truth.multiply(seconds) @ guess.T).toarray()
    rows, columns = linear_sum_assignment(shared, maximize=True)
    right = truth[rows].minimum(guess[columns])
    n_right, both = right.sum(axis=0), right.sign() @ seconds
    either = truth[rows].maximum(guess[columns]).sign() @ seconds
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


def _cover(edges: NDArray[np.float64], groups: Sequence[_Spans]) -> Any:
    """(groups, edges - 1): how many of each group's spans cover each stretch between edges.

    It is sparse, since few of many speakers talk at any moment.
    """
    from scipy.sparse import csr_array

    firsts, stops = edges.searchsorted(np.reshape([*itertools.chain(*groups)], (-1, 2))).T
    counts = stops - firsts
    rows = np.arange(len(groups)).repeat(np.array(list(map(len, groups)), int)).repeat(counts)
    columns = np.arange(counts.sum()) + (stops - counts.cumsum()).repeat(counts)
    shape = len(groups), max(len(edges) - 1, 0)
    return csr_array((np.ones(len(rows)), (rows, columns)), shape)
