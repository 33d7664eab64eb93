"""The `neural` method of diarization: two pretrained networks, and Viterbi resegmentation.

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

from pycasp import Turn, gmm, single_threaded_blas
from pycasp_apps.common.numerics import in_background, in_threads
from pycasp_apps.common.pretrained import SPEAKER, preparing
from pycasp_apps.speech import detector, embeddings, hmm
from pycasp_apps.speech.clustering import Pieces, cluster, uncertainty
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES, embed_pieces
from pycasp_apps.speech.frames import (
    HOP,
    N_FILTERS,
    RATE,
    WINDOW,
    FilterBanks,
    Frames,
    Labels,
    Mask,
    Samples,
    Source,
    bridged,
    dilated,
    find_peaks,
    frames_in,
    log_spectra,
    mask_of,
    reduce_runs,
    runs,
    sample_blocks,
    stretches,
)
from pycasp_apps.speech.methods import (
    NOBODY,
    Options,
    Spans,
    SpeechFeatures,
    nearest_label,
    overlapping_turns,
)
from pycasp_apps.speech.segmentation import Chunk, Segmentation, place_windows, segment


def diarize(source: Source, rate: int | None, options: Options) -> list[Turn]:
    network = options.models.speaker
    with single_threaded_blas():
        with preparing(SPEAKER, network):
            audio = analyse(source, rate, options)
        if not audio.speech.any():
            return []
        options = options.feasible(int(audio.solo.sum()))
        if network is None or not audio.solo.any():  # The hmm method tells the voices apart.
            labels = np.full(len(audio), NOBODY)
            labels[audio.solo] = hmm.label_frames(audio.for_gmms(), options)
        else:
            options.begin("embedding the voices")
            embed = partial(embed_pieces, audio.banks, network=network)
            bounds = options.min_speakers, options.max_speakers
            turns = cut_turns(audio, options.min_speakers)
            clusters = cluster_sample(turns, embed, audio.clear, *bounds)
            labels = _resegment_sections(audio, clusters, options)
        masks = _assign_overlap(audio, labels)
    return overlapping_turns(masks, options)


# Segmentation, in one pass over the recording.

SECTION_FRAMES = 18_000  # Of solo speech. GMMs take one section at a time, so their cost is linear.
MIN_AGREEMENT = 0.25  # The share of the detector's stretch that the network must confirm.
MAX_DISTANCE_FRAMES = 1000  # Speech that only the network finds must be this near to agreed speech.
CLEARLY_SOLO = 0.7  # A probability.
NEAR_SPEECH_FRAMES = 100  # The network skips frames that are farther from any possible speech.

_FRAMES_AT_ONCE = 4096 - 2 * detector.MARGIN


@dataclass(frozen=True)
class Analysis:
    """What one pass over a recording finds, with a row for each frame. It can be sliced."""

    spectra: FilterBanks
    """The input of the speech detector and of the GMMs."""
    banks: FilterBanks
    """The input of the speaker network."""
    speech: Mask
    overlap: Mask
    solo: Mask
    """The frames in which exactly one voice can be heard. Unlike `speech`, it has no pauses."""
    clear: Mask
    """The frames that both networks are sure of, as they seldom are of a laugh or a cough."""
    segmentation: Segmentation

    @classmethod
    def of_frames(
        cls,
        spectra: FilterBanks,
        banks: FilterBanks,
        activity: detector.Activity,
        segmentation: Segmentation,
        spans: Spans | None = None,
    ) -> "Analysis":
        nobody, one, two = segmentation.counts().T
        voiced = nobody < 0.5
        clear = (activity.logits > detector.CONFIRM_LOGIT) & (one > CLEARLY_SOLO)
        n_frames = len(voiced)
        speech = _combined_speech(voiced, activity) if spans is None else frames_in(spans, n_frames)
        overlap = speech & (two > 0.5)
        solo = speech & voiced & ~overlap
        return cls(spectra, banks, speech, overlap, solo, clear, segmentation)

    def for_gmms(self) -> SpeechFeatures:
        """The cepstra of the solo frames."""
        return SpeechFeatures.of_spectra(self.spectra, detector.Speech(self.speech, self.solo))

    def sections(self) -> list[slice]:
        """Slices that cover the recording, with equal shares of its solo frames."""
        rows = np.flatnonzero(self.solo)
        parts = np.array_split(rows, len(rows) // SECTION_FRAMES + 1)
        starts = [int(part[0]) for part in parts[1:]]
        return list(map(slice, [0, *starts], [*starts, len(self)]))

    def __len__(self) -> int:
        return len(self.speech)

    def __getitem__(self, frames: slice) -> "Analysis":
        parts = {name: rows[frames] for name, rows in vars(self).items() if name != "segmentation"}
        return replace(self, **parts, segmentation=self.segmentation.section(frames))


def analyse(source: Source, rate: int | None, options: Options) -> Analysis:
    """Run the speech detector, and then the segmentation network wherever there may be speech.

    The recording is read once, and its samples are never all in memory.
    """
    blocks = sample_blocks(source, rate, options.progress)
    network, offsets = options.models.segmentation, list[int]()
    assert network is not None
    spectra, banks, logits = bytearray(), bytearray(), bytearray()  # They grow without a copy.

    def analysed(stretch: tuple[Samples, slice]) -> tuple[Chunk, list[NDArray[Any]]]:
        samples, own = stretch
        around = log_spectra(samples, RATE).astype(np.float16)
        activity = detector.voice_activity(around)
        parts: list[NDArray[Any]] = [around[own], np.column_stack(activity)[own]]
        if options.models.speaker is not None:
            parts.append(embeddings.filter_banks(samples)[: len(around)][own])
        wanted = dilated(activity.logits > detector.OFFSET_LOGIT, NEAR_SPEECH_FRAMES)
        wanted |= options.speech is not None
        hops = slice(own.start * HOP, own.stop and own.stop * HOP)
        return Chunk(samples[hops], wanted[own]), parts

    def chunks() -> Iterator[Chunk]:
        for chunk, parts in in_background(analysed, _with_margins(blocks)):
            for whole, part in zip((spectra, logits, banks), parts, strict=False):
                whole.extend(part.data)
            yield chunk

    def windows() -> Iterator[Samples]:
        for offset, samples in place_windows(chunks()):
            offsets.append(offset)
            yield samples

    probabilities = segment(windows(), network)
    activity = detector.Activity(*np.frombuffer(logits, np.float32).reshape(-1, 3).T)
    return Analysis.of_frames(
        np.frombuffer(spectra, np.float16).reshape(-1, N_FILTERS),
        np.frombuffer(banks, np.float16).reshape(-1, embeddings.N_FILTERS),
        activity,
        Segmentation(probabilities, np.array(offsets, np.int64), 0, len(activity.logits)),
        options.speech,
    )


def _with_margins(blocks: Iterator[Samples]) -> Iterator[tuple[Samples, slice]]:
    """Overlapping stretches of samples, each with the slice of its frames that is not context."""
    length = (_FRAMES_AT_ONCE + 2 * detector.MARGIN) * HOP + WINDOW - HOP
    found = itertools.chain(stretches(blocks, length, _FRAMES_AT_ONCE * HOP), [None])
    for number, (samples, following) in enumerate(itertools.pairwise(found)):
        assert samples is not None
        stop = None if following is None else detector.MARGIN + _FRAMES_AT_ONCE
        yield samples, slice(detector.MARGIN if number else 0, stop)


def _combined_speech(voiced: Mask, activity: detector.Activity) -> Mask:
    """What the detector or the segmentation network takes for speech, unless the other objects.

    The segmentation network is better with distant and overlapping voices. The detector knows
    better where speech ends, and what is a dog, an engine or a tune.
    """
    detected = runs(detector.speech_in(activity).turns)
    segmented = bridged(runs(voiced), detector.MAX_PAUSE_FRAMES)
    is_agreed = reduce_runs(np.add, voiced, detected) > MIN_AGREEMENT * np.diff(detected)[:, 0]
    detected = detected[is_agreed]
    peaks = reduce_runs(np.maximum, detector.speech_logits(activity), segmented)
    n_begun = detected[:, 0].searchsorted(segmented[:, 1] + MAX_DISTANCE_FRAMES)
    n_ended = detected[:, 1].searchsorted(segmented[:, 0] - MAX_DISTANCE_FRAMES)
    segmented = segmented[(peaks > detector.ONSET_LOGIT) & (n_begun > n_ended)]
    return mask_of(detected, len(voiced)) | (voiced & mask_of(segmented, len(voiced)))


# Embedding and clustering. The speaker network is the slowest step, so it gets only a sample.

_TurnPieces = list[Labels]
"""The frames of each piece, in a stretch where nothing suggests a change of speaker."""

MIN_PIECE, MAX_PAUSE_IN_PIECE = 40, 30  # In frames.
CHANGE_THRESHOLD = 0.3  # Low, since a needless cut costs less than a piece with two voices.
TURN_THRESHOLD = 0.1  # Lower still, since most pieces of a turn are never embedded.

# In pieces. With smaller samples, similar voices were merged in noise, by telephone and in crowds.
MIN_SAMPLE, MIN_FOR_A_SPEAKER, MIN_IF_UNCERTAIN = 64, 8, 32
MAX_TURN_PIECES = 8
MAX_ROUNDS = 3


class _Clustered(NamedTuple):
    pieces: list[Labels]
    speakers: Labels
    """The speaker of each piece."""
    cosines: Frames
    """The cosine of each piece with each speaker."""


def cut_turns(audio: Analysis, min_pieces: int) -> Iterator[_TurnPieces]:
    """The turns, in pieces of about two seconds of one person speaking alone."""
    held: list[_TurnPieces] = []
    for section in audio.sections():
        held += ([section.start + piece for piece in turn] for turn in _cut_section(audio[section]))
        if (count := sum(map(len, held))) >= min_pieces:
            yield from held
            held, min_pieces = [], min_pieces - count
    if min_pieces > 0:
        yield from ([piece] for piece in np.array_split(np.flatnonzero(audio.solo), min_pieces))


def _cut_section(audio: Analysis) -> list[_TurnPieces]:
    """Cut wherever the network, a pause or the GMMs suggest a new speaker."""
    rows, by_gmms = np.flatnonzero(audio.solo), hmm.label_frames(audio.for_gmms(), Options())
    changes = audio.segmentation.changes(rows)
    evidence = changes.copy()
    evidence[1:] += np.diff(rows) > MAX_PAUSE_IN_PIECE
    evidence[1:] += CHANGE_THRESHOLD * (np.diff(by_gmms) != 0)

    turns: list[_TurnPieces] = []
    last_middle, last_voice = 0, NOBODY
    cuts = find_peaks(evidence, CHANGE_THRESHOLD, MAX_PAUSE_IN_PIECE)
    for run in np.split(np.arange(len(rows)), cuts):
        if len(run) < MIN_PIECE:
            continue
        for piece in np.array_split(run, max(round(len(run) / EMBEDDED_FRAMES), 1)):
            middle, voice = piece[len(piece) // 2], int(np.bincount(by_gmms[piece]).argmax())
            if voice != last_voice or changes[last_middle:middle].max() > TURN_THRESHOLD:
                turns.append([])
            turns[-1].append(rows[piece])
            last_middle, last_voice = middle, voice
    return turns


def cluster_sample(
    turns: Iterable[_TurnPieces],
    embed: Callable[[Iterable[Labels]], Frames],
    clear: Mask,
    min_speakers: int,
    max_speakers: int,
) -> _Clustered:
    """Embed and cluster a sample of the pieces.

    One piece of every turn is embedded, so that a brief speaker is found too. More are embedded
    only where the speakers are uncertain. Any other piece goes with the nearest embedded one in its
    turn.
    """
    pieces, turn_of, firsts = list[Labels](), list[int](), list[int]()

    def one_of_each() -> Iterator[Labels]:  # The network runs while later turns are being found.
        for turn in turns:
            for part in np.array_split(np.arange(len(turn)), -(-len(turn) // MAX_TURN_PIECES)):
                lengths = np.array([min(len(turn[k]), EMBEDDED_FRAMES) for k in part])
                best = int((lengths - abs(part - part.mean()) / MAX_TURN_PIECES).argmax())
                turn_of.extend([len(firsts)] * len(part))
                firsts.append(len(pieces) + best)
                pieces.extend(turn[k] for k in part)
                yield pieces[firsts[-1]]

    found = embed(one_of_each())
    all_pieces = Pieces.of(pieces, np.zeros((len(pieces), found.shape[1]), np.float32), clear)
    is_embedded, turn_numbers = np.zeros(len(pieces), bool), np.array(turn_of)
    all_pieces.embeddings[firsts], is_embedded[firsts] = found, True

    wanted = _evenly_spaced(~is_embedded, max(MIN_SAMPLE, min_speakers) - len(firsts))
    for _ in range(MAX_ROUNDS + 1):
        if len(wanted):
            all_pieces.embeddings[wanted] = embed(pieces[k] for k in wanted)
            is_embedded[wanted] = True
        sample = all_pieces.take(is_embedded)
        speakers, cosines = cluster(sample, min_speakers, max_speakers)
        nearest = _nearest_embedded(is_embedded, turn_numbers)
        if is_embedded.all():
            break
        if not len(wanted := _still_needed(sample, speakers, nearest, is_embedded)):
            break
    return _Clustered(pieces, speakers[nearest], cosines[nearest])


def _still_needed(sample: Pieces, speakers: Labels, nearest: Labels, is_embedded: Mask) -> Labels:
    """The pieces that would bring each speaker's sample up to the size that it needs."""
    targets = (uncertainty(sample, speakers) * MIN_IF_UNCERTAIN).clip(MIN_FOR_A_SPEAKER)
    shortfalls = np.ceil(targets - np.bincount(speakers, sample.sizes)).astype(int)
    owners = np.where(is_embedded, -1, speakers[nearest])
    return np.concatenate([_evenly_spaced(owners == k, n) for k, n in enumerate(shortfalls)])


def _evenly_spaced(mask: Mask, count: int) -> Labels:
    """Up to `count` of the places where the mask is true, evenly spaced."""
    places = np.flatnonzero(mask)
    count = min(max(count, 0), len(places))
    return places.take(np.linspace(0, len(places) - 1, count).round().astype(np.int64))


def _nearest_embedded(is_embedded: Mask, turn_numbers: Labels) -> Labels:
    """For each piece, the number in the sample of the nearest embedded one in its turn."""
    places = np.arange(len(is_embedded)) + MAX_TURN_PIECES * turn_numbers
    own = places[is_embedded]
    return np.asarray(((own[1:] + own[:-1]) / 2).searchsorted(places))


# Resegmentation, and overlapping speech.

MIN_TURN, MIN_PAUSE = 20, 5  # In frames.
# A frame's score for a speaker is the GMM's log-likelihood, at most MAX_GMM_PENALTY below the best,
# plus these weights times the cosine of its piece and the log of the network's activity.
MAX_GMM_PENALTY, EMBEDDING_WEIGHT, ACTIVITY_WEIGHT = 5.0, 3.0, 0.5
MIN_ACTIVITY = 0.1
CHANGE_COST, PAUSE_COST = 40.0, 4.0  # The second is paid on the way into a pause, and out of it.


def _resegment_sections(audio: Analysis, clusters: _Clustered, options: Options) -> Labels:
    options.begin("placing the changes")
    pieces, speakers, cosines = clusters
    owners = np.full(len(audio), NOBODY)
    for number, piece in enumerate(pieces):
        owners[piece] = number
    labels = np.concatenate(
        in_threads(lambda k: resegment(audio[k], owners[k], speakers, cosines), audio.sections())
    )
    if len(np.unique(labels[labels != NOBODY])) < options.min_speakers:  # It dropped too many.
        return np.where(owners == NOBODY, NOBODY, speakers[owners])
    return labels


def resegment(audio: Analysis, owners: Labels, speakers: Labels, cosines: Frames) -> Labels:
    """The speaker of each solo frame, by Viterbi decoding. `owners` gives each frame's piece."""
    in_piece, solo = owners != NOBODY, audio.solo
    labels = np.full(len(audio), NOBODY)
    present, labels[in_piece] = np.unique(speakers[owners[in_piece]], return_inverse=True)
    if (K := len(present)) < 2:
        return np.where(solo, present[0] if K else NOBODY, NOBODY)

    frames = hmm.whitened(audio.for_gmms().frames)
    models = hmm.train_speaker_gmms(frames[in_piece[solo]], labels[in_piece], None)
    likelihoods = gmm.score_many(models, frames).T
    scores = ACTIVITY_WEIGHT * np.log(audio.segmentation.activities(labels, K) + MIN_ACTIVITY)
    scores[in_piece] += EMBEDDING_WEIGHT * cosines[:, present][owners[in_piece]]
    scores[solo] += (likelihoods - likelihoods.max(axis=1, keepdims=True)).clip(-MAX_GMM_PENALTY)

    # State K is a pause, which only frames without a lone voice can be in.
    scores = np.column_stack([scores * solo[:, None], np.where(solo, -np.inf, 0)])
    costs = np.pad(np.full((K, K), CHANGE_COST), (0, 1), constant_values=PAUSE_COST)
    path = hmm.turn_hmm(K + 1, [MIN_TURN] * K + [MIN_PAUSE], costs).decode(scores)
    return np.where(solo, np.append(present, [NOBODY])[path], NOBODY)


def _assign_overlap(audio: Analysis, labels: Labels) -> Iterator[Mask]:
    """From the speaker of each solo frame to all the frames in which each speaker talks."""
    first = np.where(audio.speech, nearest_label(labels), NOBODY)
    second = np.concatenate(
        [second_speakers(audio[each], labels[each], first[each]) for each in audio.sections()]
    )
    return ((first == k) | (second == k) for k in range(first.max() + 1))


def second_speakers(audio: Analysis, labels: Labels, first: Labels) -> Labels:
    """Where two talk at once, the speaker whom the network finds likeliest besides the first."""
    present = np.unique(labels[labels != NOBODY])
    if len(present) < 2:
        return np.full(len(audio), NOBODY)
    local = np.where(labels == NOBODY, NOBODY, present.searchsorted(labels))
    activities = audio.segmentation.activities(local, len(present))
    activities[first[:, None] == present] = -1
    return np.where(audio.overlap, present[activities.argmax(axis=1)], NOBODY)
