"""The `hmm` method: cluster the frames with adapted GMMs, and place the changes with an HMM."""

import numpy as np

from pycasp import Turn
from pycasp_apps.diarization import clustering
from pycasp_apps.diarization.recording import DIM, MIN_FRAMES_PER_SPEAKER, Options, SpeechFeatures
from pycasp_apps.diarization.speaker_models import (
    BLOCK_FRAMES,
    Blocks,
    Labels,
    background_for,
    resegmented,
    voices,
    whitened,
)
from pycasp_apps.diarization.turns import turns_by
from pycasp_apps.speech.frames import FilterBanks, Frames, Mask, Source, cepstra_of, widened

# JOINED from repeats.py:
# Which frames are a replay of earlier ones, as in an advert, a prompt or a looped recording.
#
# A replay is no new evidence about a voice. Counted as such, it makes a few words look like a
# speaker of their own. So each frame gets a fingerprint, the signs of its slopes (after Haitsma and
# Kalker, 2002), and is compared in full with the last frame that had the same one.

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


# JOINED from hmm.py:
# The `hmm` method: cluster the frames with adapted GMMs, and place the changes with an HMM.

MIN_TURN_FRAMES = 30  # A change is placed only to within about this.
MIN_CHANGED_SHARE = 0.6  # A change of conditions befalls everyone.
NOISE_QUANTILE = 0.1  # Of a band's power over time.
MIN_NOISE_CHANGE = 2.3  # In the natural logarithm of that power, in some band: 10 dB.
MIN_CONTRAST = 0.65  # A cosine. At 0.5, 2 of 15 pairs of different conversations were joined.


def diarize(source: Source, rate: int | None, options: Options) -> list[Turn]:
    recording = SpeechFeatures.of(source, rate, options)
    return turns_by(label_frames, recording, options, MIN_TURN_FRAMES)


def label_frames(recording: SpeechFeatures, options: Options) -> Labels:
    min_speakers, max_speakers, begin = options.min_speakers, options.max_speakers, options.begin
    if min(len(recording.frames) // MIN_FRAMES_PER_SPEAKER, max_speakers) <= 1:
        return np.zeros(len(recording.frames), np.int64)
    begin("modelling")
    frames = whitened(recording.frames)
    rows = np.flatnonzero(~replayed(frames))
    if len(rows) < max(min_speakers, 2) * MIN_FRAMES_PER_SPEAKER:
        rows = np.arange(len(frames))[: max(min_speakers, 2) * MIN_FRAMES_PER_SPEAKER]
    fresh = frames[rows]
    blocks = Blocks(fresh, background_for(fresh, is_mfcc=recording.spectra is not None))

    begin("merging")
    labels = clustering.cluster_clustering(blocks, options.clusters, min_speakers)
    pairs = same_people(recording, rows, blocks, labels)
    people = clustering.joined(pairs, labels.max() + 1)
    if people.max() + 1 > max_speakers:
        labels = clustering.merged(blocks, people[labels], min_speakers, max_speakers)
    if not min_speakers <= people.max() + 1 <= max_speakers:
        people = np.arange(labels.max() + 1)

    begin("placing the changes")
    models = voices(fresh, labels.repeat(BLOCK_FRAMES)[: len(fresh)], options.components)
    return people[resegmented(frames, models, min_speakers)]


def same_people(
    recording: SpeechFeatures, rows: Labels, blocks: Blocks, labels: Labels
) -> list[clustering.Pair]:
    """The pairs of clusters that are one person, before and after a change of conditions.

    `rows` are the recording's frames that make up the blocks.
    """
    times = np.flatnonzero(recording.speech.audible)[rows]
    change = clustering.turnover(labels, times[::BLOCK_FRAMES])
    if change is None or change.share < MIN_CHANGED_SHARE:
        return []
    pairs = _by_contrast(blocks.mean_shifts(labels), change)
    if recording.spectra is None or (masked := _masked(recording.spectra, times, change)) is None:
        return pairs
    frames = whitened(cepstra_of(masked, DIM))
    scores = Blocks(frames, background_for(frames, is_mfcc=True)).held_out_scores(labels)
    distances = clustering.separations(scores, labels)
    return max(change.matches(-distances, -clustering.SEPARATION), pairs, key=len)


def _by_contrast(voices: Frames, change: clustering.Turnover) -> list[clustering.Pair]:
    """Two or more pairs, if the voices on both sides differ from each other in the same way."""
    for side in (change.is_before, change.is_after):  # A side's mean is mostly its channel's.
        voices[side] -= voices[side].mean(axis=0)
    if len(pairs := change.matches(voices @ voices.T, 0)) < 2:
        return []
    sides = voices[np.transpose(pairs)]
    before, after = sides - sides.mean(axis=1, keepdims=True)
    cosine = (before * after).sum() / np.linalg.norm(before) / np.linalg.norm(after)
    return pairs if cosine > MIN_CONTRAST else []


def _masked(
    spectra: Frames | FilterBanks, times: Labels, change: clustering.Turnover
) -> Frames | None:
    """The spectra at these times with the same noise throughout, or None if it hardly changes.

    This is noise masking (Klatt, 1976). Each band gets twice the louder side's noise.
    """
    sides = np.split(spectra, [change.time])
    floors = np.array(
        [np.quantile(side[::4].astype(float), NOISE_QUANTILE, axis=0) for side in sides]
    )
    if np.ptp(floors, axis=0).max() < MIN_NOISE_CHANGE:
        return None
    added = (2 * np.exp(floors.max(axis=0)) - np.exp(floors)).astype(np.float32)
    power = np.exp(spectra[times], dtype=np.float32) + added[(times >= change.time).astype(int)]
    return np.asarray(np.log(power), np.float32)
