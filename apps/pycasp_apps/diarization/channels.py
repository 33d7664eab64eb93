"""Diarizing a recording whose microphones hold different people, by any method.

Each microphone's own speech is diarized by itself, since two people may share one. Voices on
different microphones are different people, unless they sound so alike that one must have moved.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pycasp import Network, Turn
from pycasp_apps.diarization.clustering import Doubles, Pieces, separations, similarities
from pycasp_apps.diarization.recording import DIM, MIN_FRAMES_PER_SPEAKER, Options
from pycasp_apps.diarization.speaker_models import BLOCK_FRAMES, Blocks, background_for, whitened
from pycasp_apps.diarization.turns import turns_of_masks
from pycasp_apps.speech.detector import given_speech
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES, embed_pieces, filter_banks
from pycasp_apps.speech.frames import (
    HOP,
    RATE,
    Mask,
    Samples,
    Source,
    bridged,
    cepstra_of,
    filled,
    frames_in,
    log_spectra,
    runs,
    seconds,
)
from pycasp_apps.speech.microphones import Separation, spooled

Method = Callable[[Source, int | None, Options], list[Turn]]

CONTEXT_FRAMES = 25  # What a method hears on each side of the speech.
MIN_TURN_FRAMES, MAX_PAUSE_FRAMES = 10, 50
SAME_PERSON = 0.85  # A similarity of embeddings. Two people on one telephone line reach 0.7.
# Without those, GMMs give a d' as in `clustering`. It was up to 2 between most speakers' first and
# second halves, and about 4 between two of their ways of talking, such as chat and dictation. Most
# microphones have one person, so it takes more than usual to show a second.
SAME_PERSON_SEPARATION, SECOND_PERSON_SEPARATION = 2.0, 4.5
MAX_OVERLAP_OF_ONE_PERSON = 0.02
PIECES_COMPARED = 30


class Voice(NamedTuple):
    samples: Samples
    """Those of its microphone."""
    frames: Mask


def diarize(separation: Separation, method: Method, options: Options) -> list[Turn]:
    speech = separation.speech
    if options.speech is not None:
        speech = within(frames_in(options.speech, speech.shape[1]), separation)
    heard = [Voice(*pair) for pair in zip(separation.samples, speech, strict=True) if pair[1].any()]
    voices = by_microphone(heard, method, options.feasible(int(speech.sum())))
    masks = linked(voices, options)
    if options.speech is not None:
        return turns_of_masks(masks, 1, 0)
    return turns_of_masks(masks, MIN_TURN_FRAMES, MAX_PAUSE_FRAMES)


def within(given: Mask, separation: Separation) -> Mask:
    """Exactly the given speech. What no microphone has of it goes to the loudest."""
    speech = separation.speech & given
    for start, stop in runs(given & ~speech.any(axis=0)).tolist():
        around = slice(max(start - 1, 0), stop + 1)
        neighbours = speech[:, around].any(axis=1)
        loudness = separation.loudness[:, start:stop].mean(axis=1)
        speech[np.lexsort([loudness, neighbours])[-1], start:stop] = True
    return speech


def by_microphone(heard: list[Voice], method: Method, options: Options) -> list[Voice]:
    """The counts in `options` hold for all the microphones together."""

    def exactly(k: int, count: int) -> list[Voice]:
        return split(heard[k], method, options._replace(min_speakers=count, max_speakers=count))

    free = options._replace(min_speakers=1, max_speakers=options.max_speakers - len(heard) + 1)
    found = [split(each, method, free) for each in heard]
    if options.models.speaker is None:
        found = list(map(without_doubtful, found))
    while sum(map(len, found)) > options.max_speakers:  # The one who says least goes first.
        shared = (k for k, own in enumerate(found) if len(own) > 1)
        k = min(shared, key=lambda k: min(voice.frames.sum() for voice in found[k]))
        found[k] = exactly(k, len(found[k]) - 1)
    for _ in range(options.min_speakers - sum(map(len, found))):
        k = max(range(len(found)), key=lambda k: heard[k].frames.sum() / len(found[k]))
        found[k] = exactly(k, len(found[k]) + 1)
    return list(itertools.chain(*found))


def split(heard: Voice, method: Method, options: Options) -> list[Voice]:
    """The people on one microphone. The method is spared the time in which others speak."""
    if options.max_speakers == 1 or heard.frames.sum() < 2 * MIN_FRAMES_PER_SPEAKER:
        return [heard]
    padded = (runs(heard.frames) + np.array([-1, 1]) * CONTEXT_FRAMES).clip(0, len(heard.frames))
    parts = bridged(padded, 0)
    kept = filled(parts, len(heard.frames))
    samples = spooled(heard.samples[a * HOP : (b + 2 * (b == parts.max())) * HOP] for a, b in parts)
    speech = [(seconds(a), seconds(b)) for a, b in runs(heard.frames[kept]).tolist()]
    turns, voices = method(samples, RATE, options._replace(speech=speech)), []
    for speaker in dict.fromkeys(turn.speaker for turn in turns):
        frames = np.zeros_like(kept)
        frames[kept] = frames_in((t[:2] for t in turns if t.speaker == speaker), int(kept.sum()))
        voices.append(heard._replace(frames=frames))
    return voices or [heard]


def without_doubtful(voices: list[Voice]) -> list[Voice]:
    """Merge one microphone's voices until GMMs tell them clearly apart."""
    while len(voices) > 1:
        apart = _separations(voices)
        j, k = sorted(divmod(int(apart.argmin()), len(voices)))
        if apart[j, k] >= SECOND_PERSON_SEPARATION:
            break
        voices[j] = voices[j]._replace(frames=voices[j].frames | voices.pop(k).frames)
    return voices


def linked(voices: list[Voice], options: Options) -> list[Mask]:
    """Each person's frames, on whichever microphones they were heard."""
    masks = dict(enumerate(voice.frames for voice in voices))
    pairs = [
        (j, k)
        for j, k in itertools.combinations(masks, 2)
        if voices[j].samples is not voices[k].samples and _could_be_one(masks[j], masks[k])
    ]
    if (network := options.models.speaker) is None:
        margins = [
            SAME_PERSON_SEPARATION - _separations([voices[j], voices[k]])[0, 1] for j, k in pairs
        ]
    else:
        rows = {k: _embedded(voices[k], network) for k in set(itertools.chain(*pairs))}
        margins = [similarities(rows[j], rows[k]).item() - SAME_PERSON for j, k in pairs]
    for margin, (j, k) in sorted(zip(margins, pairs, strict=True), reverse=True):
        if margin > 0 and j in masks and k in masks and len(masks) > options.min_speakers:
            masks[j] = masks[j] | masks.pop(k)
    return list(masks.values())


def _could_be_one(a: Mask, b: Mask) -> bool:
    least = min(a.sum(), b.sum())
    return bool(least >= EMBEDDED_FRAMES and (a & b).sum() <= MAX_OVERLAP_OF_ONE_PERSON * least)


def _excerpts(voice: Voice) -> Samples:
    """From all over its speech, joined."""
    rows = np.flatnonzero(voice.frames)
    pieces = np.array_split(rows, max(len(rows) // EMBEDDED_FRAMES, 1))
    rows = np.concatenate(pieces[:: -(-len(pieces) // PIECES_COMPARED)])
    return voice.samples[: len(voice.frames) * HOP].reshape(-1, HOP)[rows].ravel()


def _embedded(voice: Voice, network: Network) -> Doubles:
    """As a row of `agglomeration`'s statistics."""
    banks = filter_banks(_excerpts(voice))
    pieces = np.array_split(np.arange(len(banks)), round(len(banks) / EMBEDDED_FRAMES))
    embedded = Pieces.of(pieces, embed_pieces(banks, pieces, network), np.ones(len(banks), bool))
    return np.asarray(embedded.statistics().sum(axis=0, keepdims=True))


def _separations(voices: list[Voice]) -> Doubles:
    parts = []
    for voice in voices:
        samples = _excerpts(voice)
        spectra = log_spectra(np.resize(samples, max(len(samples), RATE)), RATE)
        cepstra = cepstra_of(spectra, DIM)[
            given_speech(spectra, np.ones(len(spectra), bool)).audible
        ]
        parts.append(np.resize(cepstra, (len(cepstra) + -len(cepstra) % BLOCK_FRAMES, DIM)))
    frames = whitened(np.concatenate(parts))
    labels = np.arange(len(parts)).repeat([len(part) // BLOCK_FRAMES for part in parts])
    scores = Blocks(frames, background_for(frames, is_mfcc=True)).held_out_scores(labels)
    return separations(scores, labels) + np.diag(np.full(len(voices), np.inf))
