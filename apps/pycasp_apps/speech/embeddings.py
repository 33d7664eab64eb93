"""Speaker embeddings: a unit vector for a voice, from the speaker network."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp_apps.common import pretrained
from pycasp_apps.common.vectors import unit
from pycasp_apps.speech.frames import RATE, FilterBanks, Frames, Samples, Source, filter_centres
from pycasp_apps.speech.utterance import Utterance

EMBEDDED_FRAMES, N_FILTERS = pretrained.SPEAKER.takes
MAX_EMBEDDED_FRAMES = 3 * EMBEDDED_FRAMES

# What lies 35 dB under a piece's mean power is the channel's, such as the empty band above a
# telephone's. Masking it took the equal error rate between the telephone band and the whole band,
# on two seconds of read speech, from 6.6% to 3.2%, and cost nothing on clean speech.
_FLOOR = 10 ** (-35 / 10)
# Longer speech has detail to lose under that floor. There only the empty bands are masked.
_EMPTY_BAND, _MIN_EMPTY_HZ = 10 ** (-30 / 10), 2000
# The network was trained with a floor at float32's epsilon, on samples within ±1 (3D-Speaker), and
# digital silence lies 21 nats under that. This is how far that floor is below the mean power of
# speech at a usual level, LibriSpeech's median. It follows the level, to spare quiet recordings.
_TRAINING_FLOOR_NATS = 14.3


def embed(source: Source, *, rate: int | None = None) -> Frames:
    """A vector of length 1 for the voice in a file, or in mono samples at `rate` Hz.

    The dot product of two is higher for one person than for two. It rises with any microphone, room
    or line that they share, so no fixed threshold is safe: `Speakers` sets one that is.
    """
    utterance = Utterance.of(source, rate)
    banks = filter_banks(utterance.samples)[np.flatnonzero(utterance.checked().around_speech())]
    (rows,) = embed_stretches([banks], pretrained.load(pretrained.SPEAKER))
    return unit(rows.mean(axis=0))


def filter_banks(samples: Samples) -> FilterBanks:
    return pycasp.fbank(samples, RATE, n_filters=N_FILTERS).astype(np.float16)


def embed_pieces(
    banks: FilterBanks, pieces: Iterable[NDArray[np.int64]], network: pycasp.Network
) -> Frames:
    """A row for each piece, which lists its frames. Its middle two seconds stand for it all."""
    inputs = (_normalised(banks[_middle(piece)]) for piece in pieces)
    return unit(np.array(list(pretrained.run(pretrained.SPEAKER, network, inputs))))


def embed_stretches(
    stretches: Sequence[NDArray[np.floating]], network: pycasp.Network
) -> list[Frames]:
    """For each stretch of filter banks, a row for every six seconds or less."""
    ((_, fixed_length, _),) = network.inputs.values()
    longest = fixed_length or MAX_EMBEDDED_FRAMES
    parts = [np.array_split(banks, -(-len(banks) // longest)) for banks in stretches]
    flat, found = [part for some in parts for part in some], dict[int, Frames]()
    lengths = np.array([-(-len(part) // EMBEDDED_FRAMES) for part in flat])
    for length in np.unique(lengths):  # The network is compiled for each.
        places = np.flatnonzero(lengths == length).tolist()
        inputs = (_filled(without_empty_bands(_floored(flat[k]))) for k in places)
        found.update(zip(places, pretrained.run(pretrained.SPEAKER, network, inputs), strict=True))
    rows = np.array([found[k] for k in range(len(flat))])
    return np.split(unit(rows), np.cumsum(list(map(len, parts)))[:-1])


def has_digital_silence(banks: NDArray[np.floating]) -> bool:
    """Whether any whole frame lies under the floor that the network was trained with."""
    return bool(banks.max(axis=1).min() < _training_floor(banks))


def without_empty_bands(spectra: NDArray[np.floating], hertz: Frames | None = None) -> Frames:
    """Log spectra in which the high bands that hold next to nothing are steady.

    What is left in such a band comes from the filter or the resampler, and not from the voice.
    `hertz` are the filters' centres, if they are not the network's.
    """
    hertz = filter_centres(N_FILTERS) if hertz is None else hertz
    power = np.exp(spectra - spectra.max(), dtype=np.float32)
    means = power.mean(axis=0)
    floor = _EMPTY_BAND * means.max()
    return np.asarray(np.log(power + floor * ((means < floor) & (hertz > _MIN_EMPTY_HZ))))


def _middle(piece: NDArray[np.int64]) -> NDArray[np.int64]:
    """A short piece is repeated."""
    return np.resize(piece[max(len(piece) - EMBEDDED_FRAMES, 0) // 2 :], EMBEDDED_FRAMES)


def _normalised(banks: FilterBanks) -> Frames:
    logs = banks.astype(np.float32)  # NumPy is slow to compute in half precision.
    power = np.exp(logs - logs.max())
    logs = np.log(power + _FLOOR * power.mean())
    return np.asarray(logs - logs.mean(axis=0))


def _floored(banks: NDArray[np.floating]) -> NDArray[np.floating]:
    """Speech without digital silence is left as it is, so that its stored voiceprints hold.

    Stores keep their banks without this floor, so it is applied on the way to the network.
    """
    if not has_digital_silence(banks):
        return banks
    return np.maximum(banks.astype(np.float32), _training_floor(banks))


def _training_floor(banks: NDArray[np.floating]) -> float:
    peak = float(banks.max())
    return peak + math.log(np.exp(banks.astype(np.float32) - peak).mean()) - _TRAINING_FLOOR_NATS


def _filled(banks: Frames) -> Frames:
    """Repeated up to a length that the network takes, and less their mean."""
    filled = np.resize(banks, (len(banks) + -len(banks) % EMBEDDED_FRAMES, N_FILTERS))
    return np.asarray(filled - filled.mean(axis=0))
