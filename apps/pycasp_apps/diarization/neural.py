"""The neural method: two pretrained networks tell the voices, and GMMs and an HMM place each frame.

The segmentation network is good at how many people speak, but often takes two for one. The speaker
network is good at who, but needs a second or two of one voice. GMMs are weaker at both, but are
sharp in time and cost nearly nothing. So each does the step that it is good at.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import HMM, Turn, gmm, single_threaded_blas
from pycasp_apps.common.numerics import in_background, in_threads
from pycasp_apps.common.pretrained import SPEAKER, preparing
from pycasp_apps.diarization import hmm
from pycasp_apps.diarization.clustering import Pieces, cluster, voices_in_doubt
from pycasp_apps.diarization.recording import Options, Spans, SpeechFeatures
from pycasp_apps.diarization.speaker_models import Labels, voices, whitened
from pycasp_apps.diarization.turns import NOBODY, nearest_label, overlapping_turns
from pycasp_apps.speech import embeddings
from pycasp_apps.speech.detector import (
    CERTAIN,
    LIKELY,
    MARGIN,
    MAX_PAUSE_FRAMES,
    POSSIBLE,
    Activity,
    Speech,
    speech_in,
    speech_odds,
    voice_activity,
)
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES, embed_pieces
from pycasp_apps.speech.frames import (
    HOP,
    N_FILTERS,
    RATE,
    WINDOW,
    FilterBanks,
    Frames,
    Mask,
    Samples,
    Source,
    bridged,
    filled,
    frames_in,
    in_runs,
    log_spectra,
    peaks,
    runs,
    sample_blocks,
    stretches,
    widened,
)
from pycasp_apps.speech.segmentation import Chunk, Segmentation, place_windows, segment

# JOINED from analysis.py:
# The neural method's one pass over a recording, and the kinds of frame that it finds.

SECTION = 18_000  # Solo frames. GMMs work on one section at a time, so their cost is linear.
MIN_AGREEMENT = 0.25  # Of a stretch that our own detector finds, for the rest of it to count too.
REACH = 1000  # Frames. What only the network finds must be this near to what both do.
CLEARLY_SOLO = 0.7  # A probability.

NEAR_SPEECH = 100  # Frames. Any farther from what may be speech are not given to the network.

_FRAMES_AT_ONCE = 4096 - 2 * MARGIN


@dataclass(frozen=True)
class Analysis:
    """Each array has a row for each frame. A slice of frames gives the analysis of those."""

    spectra: FilterBanks
    """For our own detector and the GMMs."""
    banks: FilterBanks
    """For the speaker network."""
    speech: Mask
    overlap: Mask
    solo: Mask
    """Where one voice can be heard, without the pauses that `speech` has."""
    clear: Mask
    """Where both detectors are sure of that, as they seldom are of a laugh or a cough."""
    segmentation: Segmentation

    @classmethod
    def of(cls, source: Source, rate: int | None, options: Options) -> "Analysis":
        """A file is never all in memory."""
        blocks = sample_blocks(source, rate, options.progress)
        return cls.of_frames(*_one_pass(blocks, options), options.speech)

    @classmethod
    def of_frames(
        cls,
        spectra: FilterBanks,
        banks: FilterBanks,
        activity: Activity,
        segmentation: Segmentation,
        spans: Spans | None = None,
    ) -> "Analysis":
        nobody, one, two = segmentation.counts().T
        voiced = nobody < 0.5
        clear = (activity.odds > CERTAIN) & (one > CLEARLY_SOLO)
        speech = _agreed(voiced, activity) if spans is None else frames_in(spans, len(voiced))
        overlap = speech & (two > 0.5)
        solo = speech & voiced & ~overlap
        masks = speech, overlap, solo, clear
        return cls(spectra, banks, *masks, segmentation)

    def for_gmms(self) -> SpeechFeatures:
        """The cepstra of the solo frames."""
        return SpeechFeatures.of_spectra(self.spectra, Speech(self.speech, self.solo))

    def sections(self) -> list[slice]:
        """Slices that cover the recording, with equal shares of its solo frames."""
        rows = np.flatnonzero(self.solo)
        starts = [int(part[0]) for part in np.array_split(rows, len(rows) // SECTION + 1)[1:]]
        return list(map(slice, [0, *starts], [*starts, len(self)]))

    def __len__(self) -> int:
        return len(self.speech)

    def __getitem__(self, frames: slice) -> "Analysis":
        parts: dict[str, Any] = {
            name: value[frames]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, **parts, segmentation=self.segmentation.section(frames))


def _agreed(voiced: Mask, activity: Activity) -> Mask:
    """What either detector takes for speech, unless the other is against it.

    The segmentation network hears distant and overlapping voices better. Our own detector knows
    better where speech ends, and what is a dog, an engine or a tune.
    """
    ours, theirs = runs(speech_in(activity).turns), bridged(runs(voiced), MAX_PAUSE_FRAMES)
    ours = ours[in_runs(np.add, voiced, ours) > MIN_AGREEMENT * np.diff(ours)[:, 0]]
    is_likely = in_runs(np.maximum, speech_odds(activity), theirs) > LIKELY
    n_begun = ours[:, 0].searchsorted(theirs[:, 1] + REACH)
    n_ended = ours[:, 1].searchsorted(theirs[:, 0] - REACH)
    theirs = theirs[is_likely & (n_begun > n_ended)]
    return filled(ours, len(voiced)) | (voiced & filled(theirs, len(voiced)))


def _one_pass(
    blocks: Iterator[Samples], options: Options
) -> tuple[FilterBanks, FilterBanks, Activity, Segmentation]:
    """The features and our own detector go first, and say where the network need listen."""
    network, offsets = options.models.segmentation, list[int]()
    assert network is not None
    spectra, banks, odds = bytearray(), bytearray(), bytearray()  # Never in memory twice.

    def analysed(stretch: tuple[Samples, slice]) -> tuple[Chunk, list[NDArray[Any]]]:
        samples, own = stretch
        around = log_spectra(samples, RATE).astype(np.float16)
        activity = voice_activity(around)
        parts: list[NDArray[Any]] = [around[own], np.column_stack(activity)[own]]
        if options.models.speaker is not None:
            parts.append(embeddings.filter_banks(samples)[: len(around)][own])
        wanted = widened(activity.odds > POSSIBLE, NEAR_SPEECH) | (options.speech is not None)
        hops = slice(own.start * HOP, own.stop and own.stop * HOP)
        return Chunk(samples[hops], wanted[own]), parts

    def chunks() -> Iterator[Chunk]:
        for chunk, parts in in_background(analysed, _with_margins(blocks)):
            for whole, part in zip((spectra, odds, banks), parts, strict=False):
                whole.extend(part.data)
            yield chunk

    def windows() -> Iterator[Samples]:
        for offset, samples in place_windows(chunks()):
            offsets.append(offset)
            yield samples

    probabilities = segment(windows(), network)
    activity = Activity(*np.frombuffer(odds, np.float32).reshape(-1, 3).T)
    return (
        np.frombuffer(spectra, np.float16).reshape(-1, N_FILTERS),
        np.frombuffer(banks, np.float16).reshape(-1, embeddings.N_FILTERS),
        activity,
        Segmentation(probabilities, np.array(offsets, np.int64), 0, len(activity.odds)),
    )


def _with_margins(blocks: Iterator[Samples]) -> Iterator[tuple[Samples, slice]]:
    """Stretches of samples, and the frames in each that are its own. The rest are their context."""
    length = (_FRAMES_AT_ONCE + 2 * MARGIN) * HOP + WINDOW - HOP
    found = itertools.chain(stretches(blocks, length, _FRAMES_AT_ONCE * HOP), [None])
    for number, (samples, following) in enumerate(itertools.pairwise(found)):
        assert samples is not None
        stop = None if following is None else MARGIN + _FRAMES_AT_ONCE
        yield samples, slice(MARGIN if number else 0, stop)


# JOINED from sampling.py:
# Which pieces of speech the speaker network hears. It is the slowest step, so it hears a sample.
#
# Every turn is heard once, so that a brief speaker is heard too. The rest of a turn is heard only
# where the speakers are in doubt. Letting GMMs name whole turns saved little more, and took one
# turn in thirty by a newcomer for a known voice.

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


# JOINED from neural.py:
# The neural method: two pretrained networks tell the voices, and GMMs and an HMM place each frame.
#
# The segmentation network is good at how many people speak, but often takes two for one. The
# speaker network is good at who, but needs a second or two of one voice. GMMs are weaker at both,
# but are sharp in time and cost nearly nothing. So each does the step that it is good at.

# In frames of 10 ms.
MIN_PIECE, MAX_PAUSE_IN_PIECE = 40, 30
MIN_TURN, MIN_PAUSE = 20, 5  # In the HMM.
MIN_REPORTED_TURN, MAX_PAUSE_IN_TURN = 10, 50

CHANGE_THRESHOLD = 0.3  # Low, since a needless cut costs less than a piece with two voices.
TURN_THRESHOLD = 0.1  # Lower still, since most pieces of a turn are never embedded.

# A frame's score for a speaker, in log-likelihood: the GMM's, of which a stray frame can lose only
# so much, plus these weights times the cosine of its piece and the log of the network's activity.
MAX_GMM_PENALTY, EMBEDDING_WEIGHT, ACTIVITY_WEIGHT = 5.0, 3.0, 0.5
MIN_ACTIVITY = 0.1
CHANGE_COST, PAUSE_COST = 40.0, 4.0  # The second is paid on the way into a pause, and out of it.


def diarize(source: Source, rate: int | None, options: Options) -> list[Turn]:
    with single_threaded_blas():
        with preparing(SPEAKER, options.models.speaker):
            audio = Analysis.of(source, rate, options)
        if not audio.speech.any():
            return []
        labels = label_solo_frames(audio, options.feasible(int(audio.solo.sum())))
        first = np.where(audio.speech, nearest_label(labels), NOBODY)
        second = np.concatenate(
            [second_speakers(audio[each], labels[each], first[each]) for each in audio.sections()]
        )
    if options.speech is not None:  # Then the turns cover it exactly.
        return overlapping_turns(first, second, 1, 0)
    return overlapping_turns(first, second, MIN_REPORTED_TURN, MAX_PAUSE_IN_TURN)


def label_solo_frames(audio: Analysis, options: Options) -> Labels:
    """Without the speaker network, the hmm method tells the voices apart."""
    if (network := options.models.speaker) is None or not audio.solo.any():
        labels = np.full(len(audio), NOBODY)
        labels[audio.solo] = hmm.label_frames(audio.for_gmms(), options)
        return labels

    options.begin("embedding the voices")
    embed = partial(embed_pieces, audio.banks, network=network)
    bounds = options.min_speakers, options.max_speakers
    turns = cut_turns(audio, options.min_speakers)
    pieces, speakers, cosines = cluster_sample(turns, embed, audio.clear, *bounds)

    options.begin("placing the changes")
    owners = np.full(len(audio), NOBODY)
    for number, piece in enumerate(pieces):
        owners[piece] = number
    labels = np.concatenate(
        in_threads(lambda k: resegment(audio[k], owners[k], speakers, cosines), audio.sections())
    )
    if len(np.unique(labels[labels != NOBODY])) < options.min_speakers:  # More than can be heard.
        return np.where(owners == NOBODY, NOBODY, speakers[owners])
    return labels


def cut_turns(audio: Analysis, min_pieces: int) -> Iterator[TurnPieces]:
    """The turns, in pieces of about two seconds of one person speaking alone."""
    held: list[TurnPieces] = []
    for section in audio.sections():
        held += ([section.start + piece for piece in turn] for turn in _turns(audio[section]))
        if (count := sum(map(len, held))) >= min_pieces:
            yield from held
            held, min_pieces = [], min_pieces - count
    if min_pieces > 0:
        yield from ([piece] for piece in np.array_split(np.flatnonzero(audio.solo), min_pieces))


def _turns(audio: Analysis) -> list[TurnPieces]:
    """Pieces end where the network, a pause or the GMMs suggest a new speaker."""
    rows, by_gmms = np.flatnonzero(audio.solo), hmm.label_frames(audio.for_gmms(), Options())
    changes = audio.segmentation.changes(rows)
    evidence = changes.copy()
    evidence[1:] += np.diff(rows) > MAX_PAUSE_IN_PIECE
    evidence[1:] += CHANGE_THRESHOLD * (np.diff(by_gmms) != 0)

    turns: list[TurnPieces] = []
    last_middle, last_voice = 0, NOBODY
    for run in np.split(
        np.arange(len(rows)), peaks(evidence, CHANGE_THRESHOLD, MAX_PAUSE_IN_PIECE)
    ):
        if len(run) < MIN_PIECE:
            continue
        for piece in np.array_split(run, max(round(len(run) / EMBEDDED_FRAMES), 1)):
            middle, voice = piece[len(piece) // 2], int(np.bincount(by_gmms[piece]).argmax())
            if voice != last_voice or changes[last_middle:middle].max() > TURN_THRESHOLD:
                turns.append([])
            turns[-1].append(rows[piece])
            last_middle, last_voice = middle, voice
    return turns


def resegment(audio: Analysis, owners: Labels, speakers: Labels, cosines: Frames) -> Labels:
    """The speaker of each solo frame, by Viterbi decoding. `owners` gives each frame's piece."""
    in_piece, solo = owners != NOBODY, audio.solo
    labels = np.full(len(audio), NOBODY)
    present, labels[in_piece] = np.unique(speakers[owners[in_piece]], return_inverse=True)
    if (K := len(present)) < 2:
        return np.where(solo, present[0] if K else NOBODY, NOBODY)

    frames = whitened(audio.for_gmms().frames)
    likelihoods = gmm.score_many(voices(frames[in_piece[solo]], labels[in_piece], None), frames).T
    scores = ACTIVITY_WEIGHT * np.log(audio.segmentation.activities(labels, K) + MIN_ACTIVITY)
    scores[in_piece] += EMBEDDING_WEIGHT * cosines[:, present][owners[in_piece]]
    scores[solo] += (likelihoods - likelihoods.max(axis=1, keepdims=True)).clip(-MAX_GMM_PENALTY)

    # State K is a pause, which only frames without a lone voice can be in.
    scores = np.column_stack([scores * solo[:, None], np.where(solo, -np.inf, 0)])
    costs = np.pad(np.full((K, K), CHANGE_COST), (0, 1), constant_values=PAUSE_COST)
    transitions = np.exp(-costs * (1 - np.eye(K + 1)))
    transitions /= transitions.sum(axis=1, keepdims=True)
    path = HMM(transitions, min_duration=[MIN_TURN] * K + [MIN_PAUSE]).decode(scores)
    return np.where(solo, np.append(present, [NOBODY])[path], NOBODY)


def second_speakers(audio: Analysis, labels: Labels, first: Labels) -> Labels:
    """Where two speak at once, the one whom the network finds likeliest besides the first."""
    present = np.unique(labels[labels != NOBODY])
    if len(present) < 2:
        return np.full(len(audio), NOBODY)
    local = np.where(labels == NOBODY, NOBODY, present.searchsorted(labels))
    activities = audio.segmentation.activities(local, len(present))
    activities[first[:, None] == present] = -1
    return np.where(audio.overlap, present[activities.argmax(axis=1)], NOBODY)
