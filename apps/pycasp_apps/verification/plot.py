"""The detection error trade-off curve, as a picture. Needs the extra `plot`."""

from typing import BinaryIO

import numpy as np
from matplotlib.figure import Figure
from scipy.special import ndtri

from pycasp_apps.verification.evaluation import Tradeoff

TICKS_PERCENT = np.array([0.01, 0.1, 0.5, 1, 2, 5, 10, 20, 40, 60])


def plot_det(file: BinaryIO, format: str, tradeoff: Tradeoff, title: str) -> None:
    """Both axes are in normal deviates, on which Gaussian scores give a straight line."""
    ticks, eer = ndtri(TICKS_PERCENT / 100), tradeoff.equal_error_rate
    limits = ticks[0], ticks[-1]
    figure = Figure(figsize=(6, 6), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.plot(limits, limits, color="0.7", linestyle=":")
    # Rates of 0 and 1 are infinitely far, so they are drawn along the edges.
    axes.plot(*ndtri(tradeoff).clip(*limits), linewidth=2, clip_on=False, zorder=3)
    axes.plot(
        *ndtri([eer, eer]).clip(*limits), "o", label=f"EER {eer:.2%}", clip_on=False, zorder=4
    )
    labels = [f"{percent:g}" for percent in TICKS_PERCENT]
    axes.set_xticks(ticks, labels)
    axes.set_yticks(ticks, labels)
    axes.set(xlim=limits, ylim=limits, xlabel="False accepts (%)", ylabel="Misses (%)")
    axes.set_title(title, parse_math=False)
    axes.grid(color="0.9")
    axes.legend(loc="upper right")
    figure.savefig(file, format=format)
