"""Writing a transcript in a format other than its own, from words, times and speakers alone."""

import html
from collections.abc import Callable, Iterator, Sequence

from pycasp.io import printable
from pycasp_apps.transcripts.cues import Part, timestamp
from pycasp_apps.transcripts.markup import as_srt_text, labelled
from pycasp_apps.transcripts.subtitles import timing
from pycasp_apps.transcripts.whisper_json import dumps
from pycasp_apps.transcripts.words import continues, ends_sentence, join

# Two lines of 42 characters is the usual limit of a subtitle.
SUBTITLE_CHARACTERS = 84
# A longer silence between two words ends a subtitle, and a word is seldom longer.
PAUSE_SECONDS = 1.0
# In plain text, a long turn begins a new paragraph at the first sentence after this many.
PARAGRAPH_CHARACTERS = 600


def _srt(parts: Sequence[Part]) -> str:
    blocks = []
    for number, part in enumerate(in_phrases(parts), 1):
        text = labelled(as_srt_text(part.text), part.speaker, "srt")
        blocks.append(f"{number}\n{timing(part, 'srt')}\n{text}\n\n")
    return "".join(blocks)


def _vtt(parts: Sequence[Part]) -> str:
    blocks = ["WEBVTT"]
    for part in in_phrases(parts):
        text = labelled(html.escape(part.text, quote=False), part.speaker, "vtt")
        blocks.append(f"{timing(part, 'vtt')}\n{text}")
    return "\n\n".join(blocks) + "\n\n"


def _json(parts: Sequence[Part]) -> str:
    phrases = in_phrases(parts)
    segments = [
        {"id": n, "start": p.start, "end": p.end, "text": join([p.text]), "speaker": p.speaker}
        for n, p in enumerate(phrases)
    ]
    return dumps({"text": join(part.text for part in phrases), "segments": segments})


def _txt(parts: Sequence[Part]) -> str:
    def is_full(run: list[Part], _: Part) -> bool:
        return ends_sentence(run[-1].text) and _length(run) > PARAGRAPH_CHARACTERS

    phrases = in_phrases(parts)
    hours = any(part.start >= 3600 for part in phrases)
    paragraphs = []
    for run in _runs(phrases, is_full):
        clock = timestamp(run[0].start, ".", hours=hours).partition(".")[0]
        name = f"{printable(join([run[0].speaker]))}: " if run[0].speaker else ""
        paragraphs.append(f"[{clock}] {name}{join(part.text for part in run)}\n")
    return "\n".join(paragraphs)


WRITERS = {"srt": _srt, "vtt": _vtt, "json": _json, "txt": _txt}


def in_phrases(parts: Sequence[Part]) -> list[Part]:
    """The parts that have text, trimmed. If each is a single word, they are made into phrases."""

    def is_full(run: list[Part], word: Part) -> bool:
        return (
            ends_sentence(run[-1].text)
            or _length([*run, word]) > SUBTITLE_CHARACTERS
            or word.start - run[-1].end > PAUSE_SECONDS
        ) and not (are_spaced and continues(run[-1].text, word.text))

    parts = [part for part in parts if part.text.strip()]
    n_brief = sum(part.end - part.start < PAUSE_SECONDS for part in parts)
    if 2 * n_brief > len(parts) and all(len(part.text.split()) == 1 for part in parts):
        # Where words bring their own spaces, one without any is the rest of the word before.
        are_spaced = any(part.text != part.text.strip() for part in parts[1:])
        glue = "".join if are_spaced else join
        parts = [
            run[0]._replace(end=run[-1].end, text=glue([word.text for word in run]))
            for run in _runs(parts, is_full)
        ]
    return [
        part._replace(text="\n".join(filter(None, map(str.strip, part.text.splitlines()))))
        for part in parts
    ]


def _runs(
    parts: Sequence[Part], is_full: Callable[[list[Part], Part], bool]
) -> Iterator[list[Part]]:
    """Runs of one speaker's parts, each ending early if it is too full to take the next."""
    run: list[Part] = []
    for part in parts:
        if run and (part.speaker != run[-1].speaker or is_full(run, part)):
            yield run
            run = []
        run.append(part)
    if run:
        yield run


def _length(run: Sequence[Part]) -> int:
    return sum(len(part.text) for part in run)
