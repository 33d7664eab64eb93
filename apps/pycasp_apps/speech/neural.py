"""The `neural` method of diarization: two pretrained networks, and Viterbi resegmentation.

The segmentation network is good at how many people speak, but often takes two for one. The speaker
network is good at who, but needs a second or two of one voice. GMMs are weaker at both, but are
sharp in time and cost nearly nothing. So each does the step that it is good at, and a fitted model
(see `clustering`) weighs what they say.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import Network, gmm, single_threaded_blas
from pycasp.io import Diarization
from pycasp_apps.common.numerics import (
    in_background,
    in_threads,
    moving_sums,
    sigmoid,
    softmax,
    unit,
)
from pycasp_apps.common.pretrained import SPEAKER, preparing
from pycasp_apps.speech import detector, embeddings, hmm
from pycasp_apps.speech.clustering import (
    Clustering,
    SpeakerModel,
    Traits,
    cluster,
    shipped_model,
    statistics,
)
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES, embed_pieces
from pycasp_apps.speech.frames import (
    HOP,
    HOP_SECONDS,
    N_FILTERS,
    RATE,
    WINDOW,
    Doubles,
    FilterBanks,
    Frames,
    Labels,
    Mask,
    Samples,
    Source,
    bridged,
    cepstra_of,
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
    DIM,
    MAX_PAUSE_IN_TURN,
    NOBODY,
    Options,
    Person,
    Spans,
    SpeechFeatures,
    nearest_label,
    overlapping_turns,
)
from pycasp_apps.speech.segmentation import (
    WINDOW_FRAMES,
    Chunk,
    Segmentation,
    place_windows,
    segment,
)


def diarize(source: Source, rate: int | None, options: Options) -> Diarization:
    network = options.models.speaker
    with single_threaded_blas():
        with preparing(SPEAKER, network):
            audio = analyse(source, rate, options)
        options = options.feasible(int(audio.solo.sum())) if audio.speech.any() else options
        if not audio.solo.any():
            return overlapping_turns([Person(audio.speech)], options)
        report = functools.partial(options.report, "embedding the voices")
        longest = int(np.clip(audio.solo.sum() / PIECES_WANTED, *MAX_PIECE))
        pieces = embedded_pieces(audio, network, longest, options.min_speakers, report)
        model = shipped_model(has_network=network is not None)
        turns = overlapping_turns(people_in(audio, pieces, model, options), options)
    if network is None:  # Supervectors mean nothing outside their recording.
        turns.voices, turns.embeddings = {}, {}
    return turns


def people_in(
    audio: "Analysis", pieces: "Pieces", model: SpeakerModel, options: Options
) -> Iterator[Person]:
    owners = pieces.owners(len(audio))
    rows, links = pieces.statistics(audio, model), audio.segmentation.links(owners)
    found = cluster(rows, links, model.judge, options.min_speakers, options.max_speakers)
    options.report("placing the changes", 0)
    parts = in_threads(lambda k: label_frames(audio[k], owners[k], found, model), audio.sections())
    talk = Talk._make(map(np.hstack, zip(*parts, strict=True)))
    options.report("placing the changes", 1)
    kept = np.bincount(talk.speakers[0] + 1, minlength=len(found.rows) + 1)[1:] >= MIN_TURN
    if kept.sum() < options.min_speakers:  # Resegmentation took away too many.
        lost = (owners != NOBODY) & ~kept[found.speakers[owners]]
        talk.speakers[0, lost] = found.speakers[owners[lost]]
        talk.confidences[0, lost] = 1 - talk.confidences[0, lost].clip(max=0.99)
    return (Person(talk.of(k), row) for k, row in enumerate(found.rows))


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
    counts: Frames
    """The probabilities that nobody speaks, that one does, and that two do."""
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
        nobody, one, two = (counts := segmentation.counts()).T
        voiced = nobody < 0.5
        clear = (activity.logits > detector.CONFIRM_LOGIT) & (one > CLEARLY_SOLO)
        n_frames = len(voiced)
        speech = _combined_speech(voiced, activity) if spans is None else frames_in(spans, n_frames)
        solo = speech & voiced & (two <= 0.5)
        return cls(spectra, banks, speech, counts, solo, clear, segmentation)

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
        rows = around, np.column_stack(activity), embeddings.filter_banks(samples)[: len(around)]
        wanted = dilated(activity.logits > detector.OFFSET_LOGIT, NEAR_SPEECH_FRAMES)
        wanted |= options.speech is not None
        hops = slice(own.start * HOP, own.stop and own.stop * HOP)
        return Chunk(samples[hops], wanted[own]), [each[own] for each in rows]

    def chunks() -> Iterator[Chunk]:
        for chunk, parts in in_background(analysed, _with_margins(blocks)):
            for whole, part in zip((spectra, logits, banks), parts, strict=True):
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


# Pieces of speech, and what the clustering needs to know of them.

MIN_PIECE = 40  # In frames.
# Short pieces are purer, and long ones are fewer to embed. So they grow with the amount of speech.
MAX_PIECE, PIECES_WANTED = (150, 300), 100
CHANGE_THRESHOLD = 0.1  # Low, since a needless cut costs less than a piece with two voices.
PITCH_FILTERS, PITCH_STEP = 40, 4  # The lowest filters show harmonics. Every fourth frame will do.
PITCHES = np.linspace(-1, 2.5, 36, dtype=np.float32)  # In octaves above 100 Hz. One more is none.


class Pieces(NamedTuple):
    frames: list[Labels]
    """The frames of each piece, in order of time."""
    embeddings: Frames

    def owners(self, n_frames: int) -> Labels:
        """Each frame's piece."""
        owners = np.full(n_frames, NOBODY)
        for number, piece in enumerate(self.frames):
            owners[piece] = number
        return owners

    def qualities(self, audio: Analysis) -> Frames:
        """The input of `reliability`: each piece's length, and how clearly it is one voice."""
        lengths, rows = np.array(list(map(len, self.frames))), np.concatenate(self.frames)
        values = np.column_stack([audio.clear[rows], audio.counts[rows, 2], audio.counts[rows, 0]])
        means = _means(values, lengths)
        return np.column_stack([means, np.log(lengths.clip(max=EMBEDDED_FRAMES) * HOP_SECONDS)])

    def statistics(self, audio: Analysis, model: SpeakerModel, offset: int = 0) -> Doubles:
        """A row for each piece. `audio` starts `offset` frames into the recording."""
        qualities, heard = self.qualities(audio), [piece[::PITCH_STEP] for piece in self.frames]
        chances = softmax(model.pitch.logits(harmonics(audio.banks[np.concatenate(heard)])))
        values = np.column_stack([chances[:, :-1] @ PITCHES, 1 - chances[:, -1]])
        octaves, voicing = _means(values, np.array(list(map(len, heard)))).T
        seconds = np.array([(offset + piece[0], len(piece)) for piece in self.frames]) * HOP_SECONDS
        pitch = (octaves + 0.01) / (voicing + 0.02)
        traits = Traits(seconds[:, 0] / 60, pitch, voicing, *qualities[:, :2].T)
        reliability = sigmoid(model.reliability.logits(qualities)[:, 0]).clip(0.1)
        return statistics(self.embeddings, seconds[:, 1], reliability, traits, model.nuisances)


def embedded_pieces(
    audio: Analysis,
    network: Network | None,
    longest: int,
    min_pieces: int = 0,
    report: Callable[[float], object] = lambda done: None,
) -> Pieces:
    """Cut the solo speech, and embed every piece. If they are too few, it is cut evenly instead."""
    frames = list[Labels]()

    def pieces() -> Iterator[Labels]:  # The network runs while later pieces are being cut.
        cuts = in_background(lambda k: list(_cut(audio[k], longest)), sections := audio.sections())
        for section, found in zip(sections, cuts, strict=True):
            report(section.start / len(audio))
            frames.extend(cut := [section.start + piece for piece in found])
            yield from cut

    def embed(some: Iterable[Labels]) -> Frames:
        return embed_pieces(audio.banks, some, network) if network else supervectors(audio, [*some])

    found = embed(pieces())
    if len(frames) < min_pieces:
        found = embed(frames := np.array_split(np.flatnonzero(audio.solo), min_pieces))
    report(1)
    return Pieces(frames, found)


def supervectors(audio: Analysis, pieces: list[Labels]) -> Frames:
    """What stands in for embeddings when there is no speaker network."""
    if not pieces:
        return np.empty(0, np.float32)
    spectra = audio.spectra[np.concatenate(list(map(embeddings.middle, pieces)))]
    frames, n = hmm.whitened(cepstra_of(spectra, DIM)), EMBEDDED_FRAMES // hmm.BLOCK_FRAMES
    rows = hmm.Blocks(frames, hmm.ubm_for(frames)).supervectors(np.arange(len(pieces)) * n, n)
    # They are centred on the recording's mean, so a lone voice needs a direction of its own.
    return unit(np.column_stack([unit(rows), np.ones(len(rows))]))


def _cut(audio: Analysis, longest: int) -> Iterator[Labels]:
    """Cut wherever the network, a pause or GMMs suggest a new speaker, and then in equal parts."""
    evidence = audio.segmentation.changes(rows := np.flatnonzero(audio.solo))
    # The network misses changes without a pause. A long piece could hide one, so GMMs look too.
    if longest > EMBEDDED_FRAMES and len(rows) > longest:
        frames = hmm.whitened(audio.for_gmms().frames)
        voices = hmm.cluster_blocks(hmm.Blocks(frames, hmm.ubm_for(frames)), None, 1)
        evidence[hmm.BLOCK_FRAMES * (1 + np.flatnonzero(np.diff(voices)))] += 2 * CHANGE_THRESHOLD
    evidence[1:] += np.diff(rows) > MAX_PAUSE_IN_TURN
    for run in np.split(rows, find_peaks(evidence, CHANGE_THRESHOLD, MIN_PIECE)):
        if len(run) >= MIN_PIECE:
            yield from np.array_split(run, -(-len(run) // longest))


def harmonics(banks: FilterBanks) -> Frames:
    """The input of `pitch`: the ripple of the low filters, without the slope of the spectrum."""
    return np.asarray(np.tanh(np.diff(banks[:, :PITCH_FILTERS].astype(np.float32)) / 2))


def _means(values: Frames, lengths: Labels) -> Frames:
    return np.asarray(np.add.reduceat(values, lengths.cumsum() - lengths) / lengths[:, None])


# Resegmentation, overlapping speech and confidence.

MIN_TURN, MIN_PAUSE = 20, 5  # In frames.
# A frame's score for a speaker is the GMM's log-likelihood, at most MAX_GMM_PENALTY below the best,
# plus these weights times the cosine of its piece and the log of the network's activity.
MAX_GMM_PENALTY, EMBEDDING_WEIGHT, ACTIVITY_WEIGHT = 5.0, 1.5, 0.25
MIN_ACTIVITY = 0.1
CHANGE_COST, PAUSE_COST = 40.0, 4.0  # The second is paid on the way into a pause, and out of it.
TALK_STEP = 4  # In frames.
ECHO_FRAMES, ECHO_DELAYS = 2048, slice(8, 60)
# Where two people talk, a wrong second name is no more error than none, but it misleads more.
WRONG_NAME_COST = 0.15


class Talk(NamedTuple):
    """Who talks in each frame. Each array has a row for the first speaker and one for a second."""

    speakers: Labels
    confidences: Frames

    def of(self, speaker: int) -> Frames:
        """The confidence in each frame where this speaker talks, and 0 elsewhere."""
        return np.asarray(((self.speakers == speaker) * self.confidences).max(axis=0))


def label_frames(audio: Analysis, owners: Labels, found: Clustering, model: SpeakerModel) -> Talk:
    """Label a section. `owners` gives each frame's piece."""
    speakers, evidence = candidates(audio, owners, found)
    chances = softmax(model.talk.logits(evidence)).T.reshape(3, 2, -1)
    right, someone_else, nobody = chances.repeat(TALK_STEP, axis=2)[:, :, : len(audio)]
    has_second = (right > nobody + WRONG_NAME_COST * someone_else)[1] & (speakers[1] != NOBODY)
    is_replaced = has_second & (right[0] < 0.5) & (right[0] < right[1])
    speakers[:, is_replaced], right[0, is_replaced] = (
        speakers[1, is_replaced],
        right[1, is_replaced],
    )
    speakers[1, is_replaced | ~has_second] = NOBODY
    return Talk(np.where(audio.speech, speakers, NOBODY), right.clip(0.01))


def candidates(audio: Analysis, owners: Labels, found: Clustering) -> tuple[Labels, Frames]:
    """(2, frames): the first speaker and the likeliest second. And the input of `talk` for both."""
    in_piece, labels = owners != NOBODY, np.full(len(audio), NOBODY)
    present, labels[in_piece] = np.unique(found.speakers[owners[in_piece]], return_inverse=True)
    present = present if len(present) else found.speakers[-1:]
    cosines, K = found.cosines[:, present], len(present)
    if K > 1:
        labels = _resegmented(audio, labels, cosines[owners] * in_piece[:, None])
    first, activities = nearest_label(labels), audio.segmentation.activities(labels, K)
    second = np.where(first[:, None] == np.arange(K), -1, activities).argmax(axis=1)

    at, two = np.arange(0, len(audio), TALK_STEP), audio.counts[:, 2]
    overlap_rates = np.bincount(first, two, K) / (np.bincount(first, audio.speech, K) + 100)
    nearby = [moving_sums(np.pad(two, n, "edge"), 2 * n + 1)[at] / (2 * n + 1) for n in (25, 500)]
    echoes = np.array([_echo(audio.spectra[audio.speech & (first == k)]) for k in range(K)])
    shared = [
        *audio.counts[at].T,
        *nearby,
        in_piece[at],
        overlap_rates[first[at]],
        echoes[first[at]],
    ]
    cosines, rows = cosines[nearest_label(owners)[at]], []
    for rank, who in enumerate([first[at], second[at]]):
        is_own, distance = who[:, None] == np.arange(K), np.full(len(at), float(WINDOW_FRAMES))
        for k in np.unique(labels[labels != NOBODY]):  # From where the speaker is heard alone.
            nearest = nearest_label(np.where(labels[at] == k, at, NOBODY))
            distance[who == k] = abs(nearest - at)[who == k].clip(max=WINDOW_FRAMES)
        own = [activities[at][is_own], cosines[is_own], np.where(is_own, 0, cosines).max(axis=1)]
        own += [np.log1p(distance), overlap_rates[who], found.doubts[present[who]]]
        own += [found.rows[present[who], 0] ** -0.5, *np.outer([rank, 1 / K], np.ones(len(at)))]
        rows.append(np.column_stack(shared + own))
    return np.array([present[first], np.where(K > 1, present[second], NOBODY)]), np.vstack(rows)


def _echo(spectra: FilterBanks) -> float:
    """How clearly one voice's changes of spectrum come again after a fixed delay."""
    changes = np.diff(spectra[:ECHO_FRAMES].astype(np.float32), axis=0).clip(-2, 2)
    power = (abs(np.fft.rfft(changes.T, ECHO_FRAMES)) ** 2).sum(axis=0)
    correlations = np.fft.irfft(power)
    peak = correlations[ECHO_DELAYS].max() / (correlations[0] + 1e-9)
    return float(np.log1p(max(peak, 0) * len(changes) ** 0.5))


def _resegmented(audio: Analysis, labels: Labels, cosines: Frames) -> Labels:
    """The speaker of each solo frame, by Viterbi decoding, from those of the frames in pieces."""
    in_piece, solo, K = labels != NOBODY, audio.solo, cosines.shape[1]
    frames = hmm.whitened(audio.for_gmms().frames)
    models = hmm.train_speaker_gmms(frames[in_piece[solo]], labels[in_piece], None)
    likelihoods = gmm.score_many(models, frames).T
    scores = ACTIVITY_WEIGHT * np.log(audio.segmentation.activities(labels, K) + MIN_ACTIVITY)
    scores += EMBEDDING_WEIGHT * cosines
    scores[solo] += (likelihoods - likelihoods.max(axis=1, keepdims=True)).clip(-MAX_GMM_PENALTY)

    # State K is a pause, which only frames without a lone voice can be in.
    scores = np.column_stack([scores * solo[:, None], np.where(solo, -np.inf, 0)])
    costs = np.pad(np.full((K, K), CHANGE_COST), (0, 1), constant_values=PAUSE_COST)
    path = hmm.turn_hmm(K + 1, [MIN_TURN] * K + [MIN_PAUSE], costs).decode(scores)
    return np.where(solo, path, NOBODY)
