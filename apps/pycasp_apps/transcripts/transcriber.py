"""`transcribe`: who said what, from one decoding of a recording."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pycasp import Turn
from pycasp.io import Diarization, File, Progress, turns_as_dicts
from pycasp_apps.diarization import diarize, diarizer
from pycasp_apps.speech.frames import RATE, Samples, Source, frames_in, runs, start_seconds
from pycasp_apps.transcripts import models
from pycasp_apps.transcripts.cues import ends_sentence
from pycasp_apps.transcripts.recognition import Word, chunks_of, recogniser
from pycasp_apps.transcripts.transcript import Transcript

_PAUSE_SECONDS = 1.5  # A longer one ends a segment, even in the middle of a sentence.

_MIN_SHARE = 0.1  # Of what someone says on their main microphone, for another to be theirs too.

_Microphone = tuple[Samples, list[tuple[float, float]], list[Turn]]
"""Its samples, the speech on it in seconds, and the turns of the people who use it."""


def transcribe(
    source: Source | Sequence[File],
    *,
    turns: Iterable[Turn] | None = None,
    language: str | None = None,
    model: str | os.PathLike[str] | None = None,
    vocabulary: Iterable[str] = (),
    progress: Progress = False,
    **options: Any,
) -> Transcript:
    """Who said what in a recording, which is given as for `diarize`.

    `turns` take the place of diarization, and `options` are otherwise those of `diarize`.
    `language` is a code such as "de", and is detected by default. `model` is a Whisper repository
    on the Hugging Face hub, or a folder. `vocabulary` lists names and terms, for their spelling.
    """
    terms = ", ".join([vocabulary] if isinstance(vocabulary, str) else vocabulary)
    whisper = recogniser(models.ready(models.chosen(model)))
    language = whisper.checked_language(language)
    with diarizer.keeping_sound() as sound:
        if turns is None:
            turns = diarize(source, progress=progress, **options)
        else:
            reading = {key: options[key] for key in ("rate", "channels", "track") if key in options}
            diarizer.read(source, progress=progress, **reading)
    turns = Diarization.of(turns)
    microphones = list(_microphones(sound, turns))
    sound.mix = bytearray()

    chunks = [list(chunks_of(samples, speech)) for samples, speech, _ in microphones]
    segments: list[dict[str, Any]] = []
    if everything := list(itertools.chain(*chunks)):
        with _bar(progress, sum(chunk.size() for chunk in everything) / RATE) as report:
            language = language or whisper.language_of(everything)
            found = iter(whisper.words(everything, language, terms, report))
        for own, (*_, speakers) in zip(chunks, microphones, strict=True):
            if words := list(itertools.chain(*itertools.islice(found, len(own)))):
                labelled = Transcript(list(_segments(words))).label(speakers)
                segments += json.loads(labelled)
    segments.sort(key=lambda segment: segment["start"])
    document = {
        "text": "".join(segment["text"] for segment in segments),
        "language": language,
        "segments": [{"id": number} | segment for number, segment in enumerate(segments)],
        "turns": [{k: x[k] for k in x if k != "id"} for x in turns_as_dicts("", turns)],
    }
    transcript = Transcript(document)
    transcript.turns = turns  # With their voices, which JSON does not hold.
    return transcript


def _microphones(sound: diarizer.Sound, turns: list[Turn]) -> Iterator[_Microphone]:
    """The mix, or else each separate microphone that has any of the turns."""
    if (found := sound.separation) is None:
        yield _compact(sound.samples()), [turn[:2] for turn in turns], list(turns)
        return
    n_frames = found.speech.shape[1]
    talk = {turn.speaker: np.zeros(n_frames, bool) for turn in turns}
    for name, frames in talk.items():
        frames |= frames_in([turn for turn in turns if turn.speaker == name], n_frames)
    # Overlapping speech is on both microphones, so what is said alone tells whose each is.
    alone = found.speech & (found.speech.sum(axis=0) == 1)
    shares = {
        name: alone[:, frames].sum(axis=1) + found.speech[:, frames].mean(axis=1)
        for name, frames in talk.items()
        if frames.any()
    }
    for k, (samples, speech) in enumerate(zip(found.samples, found.speech, strict=True)):
        users = [name for name, own in shares.items() if own[k] >= _MIN_SHARE * own.max()]
        if own := [turn for turn in turns if turn.speaker in users]:
            heard = runs(speech & np.any([talk[name] for name in users], axis=0)).tolist()
            yield samples, [(start_seconds(a), start_seconds(b)) for a, b in heard], own


def _compact(samples: Samples) -> Any:
    """In 16 bits, which saves 115 MB for each hour while Whisper runs."""
    peak = max(samples.max(initial=1e-9), -samples.min(initial=0))
    return np.multiply(samples, 32767 / peak, np.empty(len(samples), np.int16), casting="unsafe")


def _segments(words: Sequence[Word]) -> Iterator[dict[str, Any]]:
    """Sentences, in Whisper's layout."""
    pairs = enumerate(itertools.pairwise(words), 1)
    cuts = [k for k, (a, b) in pairs if ends_sentence(a.word) or b.start - a.end > _PAUSE_SECONDS]
    for first, stop in itertools.pairwise([0, *cuts, len(words)]):
        own = words[first:stop]
        yield {
            "start": own[0].start,
            "end": max(word.end for word in own),
            "text": "".join(word.word for word in own),
            "words": [word._asdict() for word in own],
        }


@contextlib.contextmanager
def _bar(progress: Progress, seconds: float) -> Iterator[Callable[[float], object]]:
    if callable(progress):
        yield lambda done: progress("transcribing", done)
        return
    from tqdm import tqdm

    layout = "transcribing {percentage:3.0f}%|{bar}| {remaining} left"
    with tqdm(
        total=seconds, bar_format=layout, leave=False, smoothing=0, disable=not progress
    ) as bar:
        yield lambda done: bar.update(done * seconds - bar.n)
