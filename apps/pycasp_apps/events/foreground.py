"""What is left of a soundtrack without its speech and its music.

A network of the speech detector's design, but wider, gives the share of each band's power that is
neither: a ratio mask (Wang, Narayanan and Wang, 2014). `training/` makes its weights. Stored
indexes and models depend on them, so new weights need a new version of both formats.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pycasp_apps.speech import network
from pycasp_apps.speech.frames import Frames
from pycasp_apps.speech.network import CONTEXT, STEP

KEPT = 1e-4
"""This share of everything stays. Any less would only be the network's noise."""


def foreground(power: Frames) -> Frames:
    """The band powers of (N, 64) band powers' foreground."""
    left = np.empty_like(power)

    def fill(frames: slice, steps: Frames, _: Frames) -> None:
        log_odds = odds(network.weights_in(__name__), steps)[: len(left[frames])]
        shares = (1 + KEPT) / 2 + (1 - KEPT) / 2 * np.tanh(log_odds / 2)
        np.multiply(power[frames], shares, out=left[frames])

    network.in_stretches(np.log(power), fill)
    return left


def odds(weights: Mapping[str, Any], steps: Any) -> Any:
    """(S, 4 x 64) -> (4 (S - 2 CONTEXT), 64): the log-odds of the foreground in each band.

    The first of a step's outputs say how fast each band's odds fall as it gets louder. So the
    network need not carry a voice's every harmonic through its layers to fill in what lies under.
    """
    n_bands = steps.shape[1] // STEP
    outputs = network.forward(weights, steps).reshape(-1, 1 + STEP, n_bands)
    spectra = steps[CONTEXT:-CONTEXT].reshape(-1, STEP, n_bands)
    return (outputs[:, 1:] - outputs[:, :1] * spectra).reshape(-1, n_bands)
