"""Which frames are a replay of earlier ones, as in an advert, a prompt or a looped recording.

A replay is no new evidence about a voice. Counted as such, it makes a few words look like a speaker
of their own. So each frame gets a fingerprint, the signs of its slopes (after Haitsma and Kalker,
2002), and is compared in full with the last frame that had the same one.
"""

import numpy as np

from pycasp_apps.speech.frames import Frames
from pycasp_apps.speech.masks import Mask, widened

SLOPE_FRAMES = 8  # A slope is between the sums of twice so many, which evens out noise.
COLUMNS, SIGNS = 16, 10  # Of the features, those that are compared, and those in a fingerprint.
GAP = 12  # Signs are taken twice, so many frames apart.
COMPARED = np.arange(-16, 41, 8)
MIN_CORRELATION = 0.7  # A word that is said again seldom comes to this.
REACH = 50  # A match vouches for this many frames on each side, as most fingerprints have an error.

_MATCHES_AT_ONCE = 1000


def replayed(frames: Frames) -> Mask:
    """For whitened frames."""
    slopes = frames[SLOPE_FRAMES:, :COLUMNS] - frames[:-SLOPE_FRAMES, :COLUMNS]
    for width in (1, 2, 4):
        slopes = slopes[width:] + slopes[:-width]
    signs = slopes[:, :SIGNS] > 0
    halves = (signs @ 2 ** np.arange(signs.shape[1], dtype=np.float32)).astype(np.int64)
    places = np.arange(-COMPARED[0], len(slopes) - COMPARED[-1])
    prints = halves[places] << SIGNS | halves[places + GAP]
    prints, places = np.divmod(np.sort(prints * len(frames) + places), len(frames))
    matches = 1 + np.flatnonzero((np.diff(prints) == 0) & (np.diff(places) > 2 * REACH))

    found = np.zeros(len(frames), bool)
    for some in np.array_split(matches, len(matches) // _MATCHES_AT_ONCE + 1):
        now, then = (slopes.take(places[each, None] + COMPARED, 0) for each in (some, some - 1))
        agreement, power = _dots(now, then), (_dots(now, now) + _dots(then, then)) / 2
        found[places[some[agreement > MIN_CORRELATION * power]] + SLOPE_FRAMES] = True
    return widened(found, REACH)


def _dots(a: Frames, b: Frames) -> Frames:
    return np.asarray(np.einsum("nij,nij->n", a, b))
