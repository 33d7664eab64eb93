"""Diarizing a recording whose microphones hold different people, by any method.

Each microphone's own speech is diarized by itself, since two people may share one. Voices on
different microphones are different people, unless they sound so alike that one must have moved.
"""

import itertools
from typing import NamedTuple

import numpy as np

from pycasp import Network, Turn
from pycasp_apps.speech.clustering import Doubles, Pieces, similarities
from pycasp_apps.speech.detector import given_speech
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES, embed_pieces, filter_banks
from pycasp_apps.speech.frames import (
    HOP,
    RATE,
    Mask,
    Samples,
    bridged,
    frames_in,
    log_spectra,
    mask_of,
    runs,
    start_seconds,
)
from pycasp_apps.speech.hmm import BLOCK_FRAMES, Blocks, d_primes, ubm_for, whitened
from pycasp_apps.speech.methods import (
    DIM,
    MIN_FRAMES_PER_SPEAKER,
    Method,
    Options,
    SpeechFeatures,
    overlapping_turns,
)
from pycasp_apps.speech.microphones import Separation, spooled

CONTEXT_FRAMES = 25  # What a method gets on each side of the speech.
SAME_PERSON_SIMILARITY = 0.85  # Of embeddings. Two people on one telephone line reach 0.7.
# Without the speaker network, voices are compared by the hmm method's d'. It was up to 2 between
# most speakers' first and second halves, and about 4 between one speaker's chat and dictation. Most
# microphones have one person, so it takes a higher d' than usual to show a second.
SAME_PERSON_D_PRIME, SECOND_PERSON_D_PRIME = 2.0, 4.5
MAX_OVERLAP_OF_ONE_PERSON = 0.02
PIECES_COMPARED = 30


class _Voice(NamedTuple):
    """Some speech on one microphone: at first all of it, and later one person's."""

    samples: Samples
    """All of the microphone's samples."""
    frames: Mask


def diarize_separately(separation: Separation, method: Method, options: Options) -> list[Turn]:
    speech = separation.speech
    if options.speech is not None:
        speech = _assign_given_speech(frames_in(options.speech, speech.shape[1]), separation)
    whole = [
        _Voice(*pair) for pair in zip(separation.samples, speech, strict=True) if pair[1].any()
    ]
    voices = _diarize_each(whole, method, options.feasible(int(speech.sum())))
    return overlapping_turns(_link_across_microphones(voices, options), options)


def _assign_given_speech(given: Mask, separation: Separation) -> Mask:
    """Share out exactly the given speech. What no microphone claims goes to the loudest."""
    speech = separation.speech & given
    for start, stop in runs(given & ~speech.any(axis=0)).tolist():
        around = slice(max(start - 1, 0), stop + 1)
        neighbours = speech[:, around].any(axis=1)
        loudness = separation.loudness[:, start:stop].mean(axis=1)
        speech[np.lexsort([loudness, neighbours])[-1], start:stop] = True
    return speech


def _diarize_each(whole: list[_Voice], method: Method, options: Options) -> list[_Voice]:
    """Diarize each microphone. The counts in `options` hold for all of them together."""

    def exactly(k: int, count: int) -> list[_Voice]:
        return _diarize_one(
            whole[k], method, options._replace(min_speakers=count, max_speakers=count)
        )

    free = options._replace(min_speakers=1, max_speakers=options.max_speakers - len(whole) + 1)
    found = [_diarize_one(each, method, free) for each in whole]
    if options.models.speaker is None:
        found = list(map(_merge_similar, found))
    while sum(map(len, found)) > options.max_speakers:  # The one who says least goes first.
        shared = (k for k, own in enumerate(found) if len(own) > 1)
        k = min(shared, key=lambda k: min(voice.frames.sum() for voice in found[k]))
        found[k] = exactly(k, len(found[k]) - 1)
    for _ in range(options.min_speakers - sum(map(len, found))):
        k = max(range(len(found)), key=lambda k: whole[k].frames.sum() / len(found[k]))
        found[k] = exactly(k, len(found[k]) + 1)
    return list(itertools.chain(*found))


def _diarize_one(whole: _Voice, method: Method, options: Options) -> list[_Voice]:
    """Find the people on one microphone. The time in which others talk is cut out first."""
    if options.max_speakers == 1 or whole.frames.sum() < 2 * MIN_FRAMES_PER_SPEAKER:
        return [whole]
    padded = (runs(whole.frames) + np.array([-1, 1]) * CONTEXT_FRAMES).clip(0, len(whole.frames))
    parts = bridged(padded, 0)
    kept = mask_of(parts, len(whole.frames))
    samples = spooled(whole.samples[a * HOP : (b + 2 * (b == parts.max())) * HOP] for a, b in parts)
    speech = [(start_seconds(a), start_seconds(b)) for a, b in runs(whole.frames[kept]).tolist()]
    turns, voices = method(samples, RATE, options._replace(speech=speech)), []
    for speaker in dict.fromkeys(turn.speaker for turn in turns):
        frames = np.zeros_like(kept)
        frames[kept] = frames_in((t for t in turns if t.speaker == speaker), int(kept.sum()))
        voices.append(whole._replace(frames=frames))
    return voices or [whole]


def _merge_similar(voices: list[_Voice]) -> list[_Voice]:
    """Merge one microphone's voices until GMMs tell them clearly apart."""
    while len(voices) > 1:
        apart = _d_primes(voices)
        j, k = sorted(divmod(int(apart.argmin()), len(voices)))
        if apart[j, k] >= SECOND_PERSON_D_PRIME:
            break
        voices[j] = voices[j]._replace(frames=voices[j].frames | voices.pop(k).frames)
    return voices


def _link_across_microphones(voices: list[_Voice], options: Options) -> list[Mask]:
    """Each person's frames, on whichever microphones they spoke."""
    masks = dict(enumerate(voice.frames for voice in voices))
    pairs = [
        (j, k)
        for j, k in itertools.combinations(masks, 2)
        if voices[j].samples is not voices[k].samples and _could_be_one(masks[j], masks[k])
    ]
    if (network := options.models.speaker) is None:
        margins = [SAME_PERSON_D_PRIME - _d_primes([voices[j], voices[k]])[0, 1] for j, k in pairs]
    else:
        rows = {k: _embedded(voices[k], network) for k in set(itertools.chain(*pairs))}
        margins = [similarities(rows[j], rows[k]).item() - SAME_PERSON_SIMILARITY for j, k in pairs]
    for margin, (j, k) in sorted(zip(margins, pairs, strict=True), reverse=True):
        if margin > 0 and j in masks and k in masks and len(masks) > options.min_speakers:
            masks[j] = masks[j] | masks.pop(k)
    return list(masks.values())


def _could_be_one(a: Mask, b: Mask) -> bool:
    least = min(a.sum(), b.sum())
    return bool(least >= EMBEDDED_FRAMES and (a & b).sum() <= MAX_OVERLAP_OF_ONE_PERSON * least)


def _excerpts(voice: _Voice) -> Samples:
    """Join excerpts from all over the speech."""
    rows = np.flatnonzero(voice.frames)
    pieces = np.array_split(rows, max(len(rows) // EMBEDDED_FRAMES, 1))
    rows = np.concatenate(pieces[:: -(-len(pieces) // PIECES_COMPARED)])
    return voice.samples[: len(voice.frames) * HOP].reshape(-1, HOP)[rows].ravel()


def _embedded(voice: _Voice, network: Network) -> Doubles:
    """The speech as one cluster: a row of statistics that `similarities` takes."""
    banks = filter_banks(_excerpts(voice))
    pieces = np.array_split(np.arange(len(banks)), round(len(banks) / EMBEDDED_FRAMES))
    embedded = Pieces.of(pieces, embed_pieces(banks, pieces, network), np.ones(len(banks), bool))
    return np.asarray(embedded.statistics().sum(axis=0, keepdims=True))


def _d_primes(voices: list[_Voice]) -> Doubles:
    parts = []
    for voice in voices:
        samples = _excerpts(voice)
        spectra = log_spectra(np.resize(samples, max(len(samples), RATE)), RATE)
        speech = given_speech(spectra, np.ones(len(spectra), bool))
        cepstra = SpeechFeatures.of_spectra(spectra, speech).frames
        parts.append(np.resize(cepstra, (len(cepstra) + -len(cepstra) % BLOCK_FRAMES, DIM)))
    frames = whitened(np.concatenate(parts))
    labels = np.arange(len(parts)).repeat([len(part) // BLOCK_FRAMES for part in parts])
    scores = Blocks(frames, ubm_for(frames)).held_out_scores(labels)
    return d_primes(scores, labels) + np.diag(np.full(len(voices), np.inf))
