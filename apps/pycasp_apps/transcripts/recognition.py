"""Words from speech, by faster-whisper.

Whisper costs the same for any sound of up to 30 s, and invents words where there are none. So the
speech alone is packed into full chunks, which end at pauses, and the words' times are mapped back.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pycasp import thread_count
from pycasp_apps.common.numerics import moving_sums
from pycasp_apps.common.pretrained import ModelError
from pycasp_apps.speech.frames import HOP, RATE, Samples, bridged
from pycasp_apps.transcripts import encoder

CHUNK = 30 * RATE
MARGIN = RATE // 5  # Kept on each side of the speech, so a pause of twice this stays whole.
MAX_SPARE = 3 * RATE  # With more room than this left in a chunk, it takes part of the next speech.
QUIET_FRAMES = 15  # That part ends in the quietest stretch of this length.
BATCH, MAX_WORKERS = 2, 2  # Each chunk that is being decoded takes 125 MB with the default model.

# Whisper's own signs that decoding went wrong, and a pace of speech that means dropped sentences.
MAX_COMPRESSION, MIN_LOG_PROBABILITY = 2.4, -1.0
MAX_WORDLESS_SECONDS = 5.0
_CAREFUL = {"beam_size": BATCH, "best_of": BATCH}  # It then needs no more memory than a batch.


class Word(NamedTuple):
    """As Whisper gives it, with its leading space."""

    word: str
    start: float
    end: float
    probability: float


class Chunk(NamedTuple):
    samples: Samples
    """All of one microphone's."""
    spans: list[tuple[int, int]]
    """The samples that Whisper hears, one stretch after another."""

    def size(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    def sound(self) -> Samples:
        """At full scale, since Whisper's features depend on the level."""
        sound = np.concatenate([self.samples[a:b] for a, b in self.spans], dtype=np.float32)
        return np.asarray(sound / max(abs(sound).max(), 1e-9))

    def placed(self, word: Word) -> Word:
        """The word at the recording's times. One that crosses a cut stays on its longer side."""
        starts, stops = np.array(self.spans).T / RATE
        edges = np.append(0, np.cumsum(stops - starts))
        k = (edges[1:].clip(max=word.end + 1e-3) - edges[:-1].clip(min=word.start)).argmax()
        times = (np.array([word.start, word.end]) - edges[k] + starts[k]).clip(starts[k], stops[k])
        start, end = times.round(2).tolist()
        return Word(word.word, start, end, round(float(word.probability), 3))


def chunks_of(samples: Samples, speech: Iterable[tuple[float, float]]) -> Iterator[Chunk]:
    """`speech` is in seconds, and may overlap."""
    padded = np.reshape(sorted(speech), (-1, 2)) * RATE + [-MARGIN, MARGIN]
    padded[:, 1] = np.maximum.accumulate(padded[:, 1])
    chunk = Chunk(samples, [])
    for start, stop in bridged(padded.clip(0, len(samples)).astype(np.int64), 0).tolist():
        while stop - start > (room := CHUNK - chunk.size()):
            if room > MAX_SPARE:
                cut = _quietest(samples, start + room - MAX_SPARE, start + room)
                chunk.spans.append((start, cut))
                start = cut
            yield chunk
            chunk = Chunk(samples, [])
        if start < stop:
            chunk.spans.append((start, stop))
    if chunk.spans:
        yield chunk


def _quietest(samples: Samples, start: int, stop: int) -> int:
    powers = np.square(samples[start:stop].reshape(-1, HOP), dtype=np.float32).sum(axis=1)
    return start + (int(moving_sums(powers, QUIET_FRAMES).argmin()) + QUIET_FRAMES // 2) * HOP


class Recogniser:
    """One Whisper model. Two workers with half the cores each are faster than one with all."""

    def __init__(self, folder: Path, n_threads: int) -> None:
        from faster_whisper import WhisperModel

        self._n_workers = min(n_threads, MAX_WORKERS)
        threads = {"cpu_threads": n_threads // self._n_workers, "num_workers": self._n_workers}
        try:
            self._model = WhisperModel(str(folder), "cpu", compute_type="int8", **threads)
            if (folder / encoder.FILE).exists():  # Unless someone else converted the model.
                self._model.encode = encoder.load(folder, threads["cpu_threads"])
        except Exception as error:  # CTranslate2 and the tokenizer raise no narrower kind.
            raise ModelError(
                f"The model in {folder} cannot be loaded ({error}). Delete that folder and get it "
                "again, or name another."
            ) from error

    def checked_language(self, language: str | None) -> str | None:
        """Whisper's code for a tag such as EN or pt-BR."""
        code = language and language.strip().lower().replace("_", "-").partition("-")[0]
        if code and code not in (known := self._model.supported_languages):
            raise ValueError(
                f"The model has no language {language!r}. Give one of these codes, or none to "
                f"detect it: {', '.join(sorted(known))}."
            )
        return code or None

    def language_of(self, chunks: Sequence[Chunk]) -> str:
        """Chunks from the middle outwards are heard until one language is clear."""
        if len(self._model.supported_languages) == 1:
            return str(self._model.supported_languages[0])
        votes: dict[str, float] = {}
        for place in dict.fromkeys(len(chunks) * k // 4 for k in (2, 1, 3)):
            language, chance, _ = self._model.detect_language(chunks[place].sound())
            votes[language] = votes.get(language, 0) + chance
            if votes[language] > 0.9:
                break
        return max(votes, key=votes.__getitem__)

    def words(
        self, chunks: Sequence[Chunk], language: str, terms: str, report: Callable[[float], object]
    ) -> list[list[Word]]:
        """Each chunk's words. `report` is told the share that is done."""
        options = {"language": language, "hotwords": terms or None, "word_timestamps": True}
        # Every worker gets as many batches, so that none is idle at the end.
        n_batches = -(-len(chunks) // (BATCH * self._n_workers)) * self._n_workers
        edges = sorted({len(chunks) * k // n_batches for k in range(n_batches + 1)})
        batches, found = [chunks[a:b] for a, b in itertools.pairwise(edges)], list[list[Word]]()
        pool = ThreadPoolExecutor(self._n_workers)
        try:
            for words in pool.map(functools.partial(self._batch, options=options), batches):
                found += words
                report(len(found) / len(chunks))
        finally:
            pool.shutdown(cancel_futures=True)
        return found

    def _batch(self, chunks: Sequence[Chunk], options: dict[str, Any]) -> list[list[Word]]:
        """Greedy decoding, and then Whisper's slow and careful way for any chunk that needs it."""
        from faster_whisper import BatchedInferencePipeline

        sounds, audio = [x.sound() for x in chunks], np.zeros((len(chunks), CHUNK), np.float32)
        for row, sound in zip(audio, sounds, strict=True):
            row[: len(sound)] = sound
        starts = (np.arange(len(chunks)) * (CHUNK // RATE)).tolist()
        clips = [
            {"start": t, "end": t + len(x) / RATE} for t, x in zip(starts, sounds, strict=True)
        ]
        segments, _ = BatchedInferencePipeline(self._model).transcribe(
            audio.ravel(), clip_timestamps=clips, batch_size=len(chunks), beam_size=1, **options
        )
        by_start = {k: [*own] for k, own in itertools.groupby(segments, lambda x: x.seek // 100)}
        found = []
        for chunk, sound, start in zip(chunks, sounds, starts, strict=True):
            words = _words_of(own := by_start.get(start, []), start)
            if _seems_wrong(own, words, len(sound) / RATE):
                words = _words_of(self._model.transcribe(sound, **options, **_CAREFUL)[0], 0)
            found.append(list(map(chunk.placed, words)))
        return found


def _words_of(segments: Iterable[Any], offset: float) -> list[Word]:
    words = (word for segment in segments for word in segment.words if word.word.strip())
    return [Word(x.word, x.start - offset, x.end - offset, x.probability) for x in words]


def _seems_wrong(segments: Sequence[Any], words: Sequence[Word], seconds: float) -> bool:
    """All of a chunk is speech, so a long time in which no word begins has been skipped."""
    if np.diff([0, *(word.start for word in words), seconds]).max() > MAX_WORDLESS_SECONDS:
        return True
    return any(
        each.compression_ratio > MAX_COMPRESSION or each.avg_logprob < MIN_LOG_PROBABILITY
        for each in segments
    )


_latest = functools.lru_cache(maxsize=1)(Recogniser)


def recogniser(folder: Path) -> Recogniser:
    """The model stays loaded from one recording to the next."""
    return _latest(folder, thread_count())
