"""Speaker embeddings: a unit vector for two seconds of a voice, from the speaker network."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp_apps.common import pretrained
from pycasp_apps.speech.frames import RATE, FilterBanks, Frames, Samples

EMBEDDED_FRAMES, N_FILTERS = pretrained.SPEAKER.takes

# What lies 35 dB under a piece's mean power is the channel's, such as the empty band above a
# telephone's. Masking it took the equal error rate between the telephone band and the whole band,
# on two seconds of read speech, from 6.6% to 3.2%, and cost nothing on clean speech.
_FLOOR = 10 ** (-35 / 10)


def filter_banks(samples: Samples) -> FilterBanks:
    return pycasp.fbank(samples, RATE, n_filters=N_FILTERS).astype(np.float16)


def embed_pieces(
    banks: FilterBanks, pieces: Iterable[NDArray[np.int64]], network: pycasp.Network
) -> Frames:
    """A row for each piece, which lists its frames. The middle of a long one stands for it all."""
    inputs = (_normalised(banks[_middle(piece)]) for piece in pieces)
    rows = np.array(list(pretrained.run(pretrained.SPEAKER, network, inputs)), np.float32)
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30))


def _middle(piece: NDArray[np.int64]) -> NDArray[np.int64]:
    """A short piece is repeated."""
    return np.resize(piece[max(len(piece) - EMBEDDED_FRAMES, 0) // 2 :], EMBEDDED_FRAMES)


def _normalised(banks: FilterBanks) -> Frames:
    power = np.exp(banks - banks.max(), dtype=np.float32)
    logs = np.log(power + _FLOOR * power.mean())
    return np.asarray(logs - logs.mean(axis=0))
