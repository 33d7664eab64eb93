"""The features of sound that is no event, which every model and every search is held against.

For textures they are shipped, and come from hours of speech, music and effects. `training/` makes
them. For a user's network they are worked out from the few minutes in `backgrounds`.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.common.threads import in_threads
from pycasp_apps.events import augmentation, backgrounds
from pycasp_apps.events.description import Features
from pycasp_apps.speech.frames import Frames, Samples
from pycasp_apps.speech.network import weights_in

N_WINDOWS = 6


class Negatives(NamedTuple):
    pieces: NDArray[np.float16]
    """(pieces, windows, features). Neighbours may come from one recording."""
    kinds: NDArray[np.str_]
    centre: Frames
    projection: Frames
    """Rows less the centre, times this, are where search compares them. It may be a diagonal."""


@functools.lru_cache(maxsize=2)
def negatives(network: bytes | None) -> Negatives:
    if network is None:
        shipped = weights_in(__name__)
        pieces = (shipped["codes"] * shipped["steps"] + shipped["centre"]).astype(np.float16)
        kinds = np.array(backgrounds.KINDS).repeat(shipped["counts"].astype(int))
        return Negatives(pieces, kinds, shipped["centre"], shipped["projection"])
    sounds = [(kind, piece) for kind in backgrounds.KINDS for piece in backgrounds.pieces(kind)]
    features = Features(network)
    pieces = np.array(in_threads(lambda k: piece_of(sounds[k][1], features, k), range(len(sounds))))
    rows = np.concatenate(pieces, dtype=np.float32)
    scales = 1 / (rows.std(axis=0) + rows.std(axis=0).mean() + 1e-12)
    return Negatives(pieces, np.array([kind for kind, _ in sounds]), rows.mean(axis=0), scales)


def piece_of(sound: Samples, features: Features, seed: int) -> NDArray[np.float16]:
    """The rows of a copy that is degraded as a clip's are. Some begin or end in silence."""
    rng = np.random.default_rng(seed)
    channel = rng.choice(["", "narrow", "libopus", "libmp3lame"], p=[0.7, 0.16, 0.07, 0.07])
    recipe = augmentation.Recipe(str(rng.choice(["", "speech"], p=[0.8, 0.2])), str(channel))
    if rng.random() < 0.2:
        sound = np.pad(sound, rng.permutation([len(sound) // 4, 0]))
    rows = features.describe(augmentation.copy(sound, recipe, rng).samples).rows
    return rows[rng.integers(len(rows) - N_WINDOWS + 1) :][:N_WINDOWS]
