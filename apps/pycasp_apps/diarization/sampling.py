"""Which pieces of speech the speaker network hears. It is the slowest step, so it hears a sample.

Every turn is heard once, so that a brief speaker is heard too. The rest of a turn is heard only
where the speakers are in doubt. Letting GMMs name whole turns saved little more, and took one turn
in thirty by a newcomer for a known voice.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pycasp_apps.diarization.agglomeration import Pieces, cluster, voices_in_doubt
from pycasp_apps.diarization.blocks import Labels
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES
from pycasp_apps.speech.frames import Frames
from pycasp_apps.speech.masks import Mask

TurnPieces = list[Labels]
"""The frames of each piece, in a stretch where nothing suggests a change of speaker."""

# In pieces. With smaller samples, similar voices were merged in noise, by telephone and in crowds.
MIN_SAMPLE, MIN_FOR_A_SPEAKER, MIN_IN_DOUBT = 64, 8, 32
MAX_TURN = 8
MAX_ROUNDS = 3


class Clustered(NamedTuple):
    pieces: list[Labels]
    speakers: Labels
    """Each piece's."""
    cosines: Frames
    """Of each piece with each speaker."""


def cluster_sample(
    turns: Iterable[TurnPieces],
    embed: Callable[[Iterable[Labels]], Frames],
    clear: Mask,
    min_speakers: int,
    max_speakers: int,
) -> Clustered:
    """A piece that is not embedded goes with the nearest in its turn that is."""
    pieces, turn_of, firsts = list[Labels](), list[int](), list[int]()

    def one_of_each() -> Iterator[Labels]:  # The network runs while later turns are being found.
        for turn in turns:
            for part in np.array_split(np.arange(len(turn)), -(-len(turn) // MAX_TURN)):
                lengths = np.array([min(len(turn[k]), EMBEDDED_FRAMES) for k in part])
                best = int((lengths - abs(part - part.mean()) / MAX_TURN).argmax())
                turn_of.extend([len(firsts)] * len(part))
                firsts.append(len(pieces) + best)
                pieces.extend(turn[k] for k in part)
                yield pieces[firsts[-1]]

    found = embed(one_of_each())
    everyone = Pieces.of(pieces, np.zeros((len(pieces), found.shape[1]), np.float32), clear)
    is_embedded, turn_numbers = np.zeros(len(pieces), bool), np.array(turn_of)
    everyone.embeddings[firsts], is_embedded[firsts] = found, True

    wanted = _spread(~is_embedded, max(MIN_SAMPLE, min_speakers) - len(firsts))
    for _ in range(MAX_ROUNDS + 1):
        if len(wanted):
            everyone.embeddings[wanted] = embed(pieces[k] for k in wanted)
            is_embedded[wanted] = True
        sample = everyone.take(is_embedded)
        speakers, cosines = cluster(sample, min_speakers, max_speakers)
        nearest = _nearest(is_embedded, turn_numbers)
        if is_embedded.all() or not len(wanted := _more(sample, speakers, nearest, is_embedded)):
            break
    return Clustered(pieces, speakers[nearest], cosines[nearest])


def _more(sample: Pieces, speakers: Labels, nearest: Labels, is_embedded: Mask) -> Labels:
    """The pieces that would bring each speaker's sample up to the size that it needs."""
    targets = (voices_in_doubt(sample, speakers) * MIN_IN_DOUBT).clip(MIN_FOR_A_SPEAKER)
    lacks = np.ceil(targets - np.bincount(speakers, sample.sizes)).astype(int)
    owners = np.where(is_embedded, -1, speakers[nearest])
    return np.concatenate([_spread(owners == k, lack) for k, lack in enumerate(lacks)])


def _spread(mask: Mask, count: int) -> Labels:
    """Up to so many of the places where the mask is true, evenly spaced."""
    places = np.flatnonzero(mask)
    count = min(max(count, 0), len(places))
    return places.take(np.linspace(0, len(places) - 1, count).round().astype(np.int64))


def _nearest(is_embedded: Mask, turn_numbers: Labels) -> Labels:
    """For each piece, the number in the sample of the nearest embedded one in its turn."""
    places = np.arange(len(is_embedded)) + MAX_TURN * turn_numbers
    own = places[is_embedded]
    return np.asarray(((own[1:] + own[:-1]) / 2).searchsorted(places))
