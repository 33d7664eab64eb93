"""Speaker embeddings: from an utterance to a unit vector for its voice, by the speaker network."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp import Turn
from pycasp.io import display_name, is_path_or_file
from pycasp_apps.common import pretrained
from pycasp_apps.common.numerics import unit
from pycasp_apps.speech.detector import ONSET_LOGIT, Speech, speech_in, voice_activity
from pycasp_apps.speech.frames import (
    HOP_SECONDS,
    RATE,
    FilterBanks,
    Frames,
    Mask,
    Samples,
    Source,
    at_16_khz,
    dilated,
    filter_centres,
    frames_in,
    log_spectra,
)

EMBEDDED_FRAMES, N_FILTERS = pretrained.SPEAKER.takes
MAX_EMBEDDED_FRAMES = 3 * EMBEDDED_FRAMES
_PIECES_AT_ONCE = 12

MIN_SECONDS = 0.5  # Of speech: two or three syllables.
MARGIN_FRAMES = 30  # Kept around the speech, since the network was trained on speech with pauses.
BRIEF_FRAMES = 300  # In a shorter clip, the detector has too little context to confirm speech.

# Anything 35 dB under a piece's mean power comes from the channel, such as the empty band above a
# telephone's. Masking it took the equal error rate between the telephone band and the whole band,
# on two seconds of read speech, from 6.6% to 3.2%, and cost nothing on clean speech.
_FLOOR = 10 ** (-35 / 10)
# Longer speech would lose useful detail under that floor, so only its empty bands are masked.
_EMPTY_BAND, _MIN_EMPTY_HZ = 10 ** (-30 / 10), 2000
# The network was trained with a floor at float32's epsilon, on samples within ±1 (3D-Speaker), and
# digital silence lies 21 nats under that floor. The floor lies this far below the mean power of
# speech at LibriSpeech's median level. We keep it relative to the level, to spare quiet recordings.
_TRAINING_FLOOR_NATS = 14.3


class Utterance(NamedTuple):
    """A recording, or one speaker's part of it, that is taken to be one voice."""

    name: str
    """What messages call it."""
    samples: Samples
    speech: Speech
    allowed: Mask
    """The frames that may be used."""

    @classmethod
    def of(cls, source: Source, rate: int | None) -> "Utterance":
        audio = at_16_khz(source, rate)
        samples = audio if isinstance(audio, np.ndarray) else pycasp.load_audio(audio, RATE)
        activity = voice_activity(log_spectra(samples, RATE))
        speech = speech_in(activity)
        if len(activity.logits) < BRIEF_FRAMES and speech.audible.sum() * HOP_SECONDS < MIN_SECONDS:
            speech = Speech(activity.logits > ONSET_LOGIT, activity.logits > ONSET_LOGIT)
        name = display_name(source) if is_path_or_file(source) else "The audio"
        return cls(name, samples, speech, np.ones(len(activity.logits), bool))

    def part_of(self, label: str, turns: Sequence[Turn]) -> "Utterance":
        """The part in which the speaker with this label talks alone."""
        own = frames_in((turn for turn in turns if turn.speaker == label), len(self.allowed))
        others = frames_in((turn for turn in turns if turn.speaker != label), len(self.allowed))
        name = f"{self.name}, where {label} talks alone,"
        return self._replace(name=name, allowed=own & ~others)

    def audible(self) -> Mask:
        """The frames in which the voice can be heard."""
        return self.speech.audible & self.allowed

    def around_speech(self) -> Mask:
        """The speech, with its short pauses and a margin."""
        return dilated(self.speech.turns, MARGIN_FRAMES) & self.allowed

    def seconds(self) -> float:
        return round(np.count_nonzero(self.audible()) * HOP_SECONDS, 2)

    def checked(self) -> "Utterance":
        """Raises ValueError if there is too little speech to tell a voice by."""
        if (seconds := self.seconds()) >= MIN_SECONDS:
            return self
        if seconds or len(self.allowed) * HOP_SECONDS <= MIN_SECONDS:
            raise ValueError(
                f"{self.name} is too short: it has {seconds:.2f} s of speech. "
                f"Give at least {MIN_SECONDS} s, and 3 s or more if you can."
            )
        raise ValueError(
            f"{self.name} has no speech. Check that it is the right audio, and is audible."
        )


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
    """An embedding of the middle two seconds of each piece. A piece is a list of frames."""
    middles = map(middle, pieces)
    groups = iter(lambda: list(itertools.islice(middles, _PIECES_AT_ONCE)), [])
    inputs = (each for group in groups for each in _normalised(banks[np.array(group)]))
    return unit(np.array(list(pretrained.run(pretrained.SPEAKER, network, inputs))))


def embed_stretches(
    stretches: Sequence[NDArray[np.floating]], network: pycasp.Network
) -> list[Frames]:
    """For each stretch of filter banks, an embedding of every six seconds or less."""
    ((_, fixed_length, _),) = network.inputs.values()
    longest = fixed_length or MAX_EMBEDDED_FRAMES
    parts = [np.array_split(banks, -(-len(banks) // longest)) for banks in stretches]
    flat, found = [part for some in parts for part in some], dict[int, Frames]()
    lengths = np.array([-(-len(part) // EMBEDDED_FRAMES) for part in flat])
    for length in np.unique(lengths):  # The network is compiled for each length.
        places = np.flatnonzero(lengths == length).tolist()
        inputs = (_tiled(without_empty_bands(_floored(flat[k]))) for k in places)
        found.update(zip(places, pretrained.run(pretrained.SPEAKER, network, inputs), strict=True))
    rows = np.array([found[k] for k in range(len(flat))])
    return np.split(unit(rows), np.cumsum(list(map(len, parts)))[:-1])


def has_digital_silence(banks: NDArray[np.floating]) -> bool:
    """Whether any whole frame lies under the floor that the network was trained with."""
    return bool(banks.max(axis=1).min() < _training_floor(banks))


def without_empty_bands(spectra: NDArray[np.floating], hertz: Frames | None = None) -> Frames:
    """Put a steady floor under the high bands of log spectra that are nearly empty.

    What is left in such a band comes from a filter or a resampler, and not from the voice. `hertz`
    are the filters' centres, if they are not the network's.
    """
    hertz = filter_centres(N_FILTERS) if hertz is None else hertz
    power = np.exp(spectra - spectra.max(), dtype=np.float32)
    means = power.mean(axis=0)
    floor = _EMPTY_BAND * means.max()
    return np.asarray(np.log(power + floor * ((means < floor) & (hertz > _MIN_EMPTY_HZ))))


def middle(piece: NDArray[np.int64]) -> NDArray[np.int64]:
    """The middle frames of a long piece, or the frames of a short one, repeated."""
    return np.resize(piece[max(len(piece) - EMBEDDED_FRAMES, 0) // 2 :], EMBEDDED_FRAMES)


def _normalised(banks: FilterBanks) -> Frames:
    """It takes (..., frames, filters)."""
    logs = banks.astype(np.float32)  # NumPy is slow to compute in half precision.
    logs -= logs.max(axis=(-2, -1), keepdims=True)
    power = np.exp(logs, out=logs)
    power += _FLOOR * power.mean(axis=(-2, -1), keepdims=True)
    logs = np.log(power, out=power)
    logs -= logs.mean(axis=-2, keepdims=True)
    return logs


def _floored(banks: NDArray[np.floating]) -> NDArray[np.floating]:
    """Raise digital silence to the floor that the network was trained with.

    Speech that has none is left as it is, so that its stored voiceprints stay valid. Stores keep
    their filter banks without this floor, so it is applied on the way to the network.
    """
    if not has_digital_silence(banks):
        return banks
    return np.maximum(banks.astype(np.float32), _training_floor(banks))


def _training_floor(banks: NDArray[np.floating]) -> float:
    peak = float(banks.max())
    return peak + math.log(np.exp(banks.astype(np.float32) - peak).mean()) - _TRAINING_FLOOR_NATS


def _tiled(banks: Frames) -> Frames:
    """Repeat the banks up to a length that the network takes, and subtract their mean."""
    filled = np.resize(banks, (len(banks) + -len(banks) % EMBEDDED_FRAMES, N_FILTERS))
    return np.asarray(filled - filled.mean(axis=0))
