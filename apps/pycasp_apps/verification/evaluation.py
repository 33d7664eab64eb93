"""Evaluating verification: the lists of an evaluation, its error rates, and their DET curve.

A path in a list is relative to the list's folder, and may hold spaces.
"""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

from pycasp.io import PathListRow, quoted_excerpt, read_path_list, resolve_listed_path
from pycasp_apps.verification.verifier import checked_name, names_by_rttm_id

# The costs of NIST's evaluations up to 2008.
MISS_COST, FALSE_ACCEPT_COST, TARGET_PRIOR = 10, 1, 0.01

_TICKS_PERCENT = np.array([0.01, 0.1, 0.5, 1, 2, 5, 10, 20, 40, 60])
_ANSWERS = {"target": True, "nontarget": False, "non-target": False}


class Trial(NamedTuple):
    speaker: str
    written: str
    """The path as the list has it."""
    path: Path
    is_target: bool


def read_background(file: Path) -> list[Path]:
    """Lines of `path`, which may be a folder."""
    return [_path(file, row, 0) for row in _rows(file, "path")]


def read_enrolments(file: Path) -> dict[str, list[Path]]:
    """Lines of `speaker path`."""
    speakers: dict[str, list[Path]] = {}
    for row in _rows(file, "speaker path"):
        speakers.setdefault(_speaker(row), []).append(_path(file, row, 1))
    return speakers


def read_trials(file: Path, speakers: Collection[str]) -> list[Trial]:
    """Lines of `speaker path target|nontarget`. `Ann_Lee` may stand for `Ann Lee`."""
    trials, layout = [], "speaker path target|nontarget"
    whole = names_by_rttm_id(speakers)
    for row in _rows(file, layout):
        if (is_target := _ANSWERS.get(row.cells[2].lower())) is None:
            raise _unexpected(row, layout)
        if (speaker := whole.get(speaker := _speaker(row), speaker)) not in speakers:
            raise ValueError(f"{row.where}: {speaker!r} is not enrolled. Enrol them first.")
        trials.append(Trial(speaker, row.cells[1], _path(file, row, 1), is_target))
    return trials


def _rows(file: Path, layout: str) -> Iterator[PathListRow]:
    columns = layout.split()
    before = columns.index("path")
    if not (rows := read_path_list(file, before=before, after=len(columns) - before - 1)):
        raise ValueError(f"{file} lists nothing. Put one recording on each line.")
    for row in rows:
        if len(row.cells) != len(columns):
            raise _unexpected(row, layout)
        yield row


def _unexpected(row: PathListRow, layout: str) -> ValueError:
    return ValueError(f"{row.where}: expected `{layout}`, but found {quoted_excerpt(row.text)}.")


def _speaker(row: PathListRow) -> str:
    try:
        return checked_name(row.cells[0])
    except ValueError as error:
        raise ValueError(f"{row.where}: {error}") from None


def _path(file: Path, row: PathListRow, column: int) -> Path:
    written = row.cells[column]
    if written and os.path.lexists(path := resolve_listed_path(file, written)):
        return Path(path)
    raise FileNotFoundError(
        f"{row.where}: there is no file {quoted_excerpt(written)}. A path is relative to the "
        "list's own folder."
    )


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


def plot_det(file: BinaryIO, format: str, tradeoff: Tradeoff, title: str) -> None:
    """Draw the detection error trade-off curve, which needs the extra `plot`.

    Both axes are in normal deviates, on which Gaussian scores give a straight line.
    """
    from matplotlib.figure import Figure

    ticks, eer = ndtri(_TICKS_PERCENT / 100), tradeoff.equal_error_rate
    limits = ticks[0], ticks[-1]
    figure = Figure(figsize=(6, 6), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.plot(limits, limits, color="0.7", linestyle=":")
    # Rates of 0 and 1 are infinitely far, so they are drawn along the edges.
    axes.plot(*ndtri(tradeoff).clip(*limits), linewidth=2, clip_on=False, zorder=3)
    axes.plot(
        *ndtri([eer, eer]).clip(*limits), "o", label=f"EER {eer:.2%}", clip_on=False, zorder=4
    )
    labels = [f"{percent:g}" for percent in _TICKS_PERCENT]
    axes.set_xticks(ticks, labels)
    axes.set_yticks(ticks, labels)
    axes.set(xlim=limits, ylim=limits, xlabel="False accepts (%)", ylabel="Misses (%)")
    axes.set_title(title, parse_math=False)
    axes.grid(color="0.9")
    axes.legend(loc="upper right")
    figure.savefig(file, format=format)
