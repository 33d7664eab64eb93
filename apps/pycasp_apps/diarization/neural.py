"""The neural method: two pretrained networks tell the voices, and GMMs and an HMM place each frame.

The segmentation network is good at how many people speak, but often takes two for one. The speaker
network is good at who, but needs a second or two of one voice. GMMs are weaker at both, but are
sharp in time and cost nearly nothing. So each does the step that it is good at.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from pycasp import HMM, Turn, gmm, single_threaded_blas
from pycasp_apps.common.pretrained import SPEAKER, preparing
from pycasp_apps.common.threads import in_threads
from pycasp_apps.diarization import hmm
from pycasp_apps.diarization.analysis import Analysis
from pycasp_apps.diarization.background import whitened
from pycasp_apps.diarization.blocks import Labels
from pycasp_apps.diarization.options import Options
from pycasp_apps.diarization.resegmentation import voices
from pycasp_apps.diarization.sampling import TurnPieces, cluster_sample
from pycasp_apps.diarization.turns import NOBODY, nearest_label, overlapping_turns
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES, embed_pieces
from pycasp_apps.speech.frames import Frames, Source
from pycasp_apps.speech.masks import peaks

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
