"""Writing a transcript in another format than its own, from words, times and speakers alone."""

import html
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pycasp import Turn
from pycasp.io import format_csv, format_turns, printable
from pycasp_apps.common import extras
from pycasp_apps.transcripts.cues import Part, continues_word, ends_sentence, join_lines, timestamp
from pycasp_apps.transcripts.subtitles import as_srt_text, labelled, timing_line
from pycasp_apps.transcripts.whisper import dump_json

# Two lines of 42 characters is the usual limit of a subtitle.
_LINE = 42
# A longer silence between two words ends a subtitle, and a word is seldom longer.
_PAUSE_SECONDS = 1.0
# A long turn begins a new paragraph at the first sentence after this length.
_PARAGRAPH_CHARACTERS = 600
_NO_SPEAKER = "speech"  # The name of the tier, if the speakers are not known.


class Speech(NamedTuple):
    """What a writer is given."""

    phrases: Sequence[Part]
    words: Sequence[Part]
    """A cue whose words have no times counts as one word."""
    recording: Path | None


def _write_srt(speech: Speech) -> str:
    blocks = []
    for number, part in enumerate(_subtitles(speech, "srt"), 1):
        text = labelled(as_srt_text(part.text), part.speaker, "srt")
        blocks.append(f"{number}\n{timing_line(part, 'srt')}\n{text}\n\n")
    return "".join(blocks)


def _write_vtt(speech: Speech) -> str:
    blocks = ["WEBVTT"]
    for part in _subtitles(speech, "vtt"):
        text = labelled(html.escape(part.text, quote=False), part.speaker, "vtt")
        blocks.append(f"{timing_line(part, 'vtt')}\n{text}")
    return "\n\n".join(blocks) + "\n\n"


def _write_json(speech: Speech) -> str:
    segments = [
        {"id": n, "start": start, "end": end, "text": join_lines([text]), "speaker": speaker}
        for n, (start, end, text, speaker, *_) in enumerate(speech.phrases)
    ]
    text = join_lines(part.text for part in speech.phrases)
    return dump_json({"text": text, "segments": segments})


def _write_txt(speech: Speech) -> str:
    rows = _paragraphs(speech.phrases)
    return "\n".join(f"[{clock}] {name}{': ' * bool(name)}{text}\n" for clock, name, text in rows)


def _write_csv(speech: Speech) -> str:
    rows = [(*_turn(part), join_lines([part.text])) for part in speech.phrases]
    return format_csv([(*Turn._fields, "text"), *rows])


def _tiers(format: str) -> Callable[[Speech], str]:
    def write(speech: Speech) -> str:
        said: dict[Turn, str] = {}
        for part in speech.phrases:  # An interval needs a length, which a word may lack.
            turn = _turn(part._replace(end=max(part.end, part.start + 0.01)))
            said[turn] = printable(join_lines([said.get(turn, ""), part.text]))
        media = {"": speech.recording} if speech.recording else {}
        return format_turns({"": list(said)}, format, media, said=said)

    return write


def _turn(part: Part) -> Turn:
    name = printable(join_lines([part.speaker or _NO_SPEAKER]))
    return Turn(round(part.start, 3), round(part.end, 3), name)


WRITERS = {
    "txt": _write_txt,
    "srt": _write_srt,
    "vtt": _write_vtt,
    "json": _write_json,
    "csv": _write_csv,
    "eaf": _tiers("eaf"),
    "textgrid": _tiers("textgrid"),
}


# Word.


def write_docx(speech: Speech) -> bytes:
    """A title, the facts, and a paragraph for each turn, with line and page numbers to cite."""
    extras.require("docx", "Writing a Word file")
    import docx
    from docx.enum.style import WD_STYLE_TYPE
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.oxml import OxmlElement
    from docx.oxml.ns import qn
    from docx.shared import Mm, Pt, RGBColor

    def element(tag: str, **attributes: str) -> Any:
        return OxmlElement(tag, {qn(f"w:{name}"): value for name, value in attributes.items()})

    document, rows = docx.Document(), list(_paragraphs(speech.phrases))
    title = _for_xml(speech.recording.stem) if speech.recording else "Transcript"
    document.core_properties.title, document.core_properties.author = title[:255], ""
    document.core_properties.comments = ""
    page, styles = document.sections[0], document.styles
    page.page_width, page.page_height = Mm(210), Mm(297)
    page.left_margin = page.right_margin = page.top_margin = page.bottom_margin = Mm(25)
    page._sectPr.find(qn("w:pgMar")).addnext(
        element("w:lnNumType", countBy="1", restart="continuous")
    )
    styles["Normal"].font.name, styles["Normal"].font.size = "Calibri", Pt(11)
    turn = styles.add_style("Turn", WD_STYLE_TYPE.PARAGRAPH)
    turn.base_style, layout = styles["Normal"], turn.paragraph_format
    layout.left_indent, layout.first_line_indent = Mm(19), Mm(-19)
    layout.space_after, layout.line_spacing = Pt(8), 1.15
    styles.add_style("Speaker", WD_STYLE_TYPE.CHARACTER).font.bold = True
    for style in "Time", "line number":
        font = styles.add_style(style, WD_STYLE_TYPE.CHARACTER, builtin=style != "Time").font
        font.name, font.size, font.color.rgb = "Calibri", Pt(9), RGBColor(0x66, 0x66, 0x66)

    front = [document.add_heading(title, 0)]
    facts = {
        "Recording": speech.recording and _for_xml(speech.recording.name),
        "Speakers": ", ".join(dict.fromkeys(_for_xml(name) for _, name, _ in rows if name)),
    }
    for name, value in facts.items():
        if value:
            front.append(paragraph := document.add_paragraph())
            paragraph.add_run(f"{name}: ", "Speaker")
            paragraph.add_run(value)
            paragraph.paragraph_format.space_after = Pt(2)
    front[-1].paragraph_format.space_after = Pt(18)
    for paragraph in front:
        paragraph._p.pPr.insert_element_before(element("w:suppressLineNumbers"), "w:spacing")

    for clock, name, text in rows:
        paragraph = document.add_paragraph(style=turn)
        paragraph.add_run(f"{clock}\t", "Time")
        paragraph.add_run(f"{_for_xml(name)}: " * bool(name), "Speaker")
        run = paragraph.add_run(_for_xml(text))
        directions = (x for x in map(unicodedata.bidirectional, text) if x in ("L", "R", "AL"))
        if next(directions, "L") != "L":
            run.font.rtl = True
            paragraph._p.get_or_add_pPr().append(element("w:bidi"))
    footer = page.footer.paragraphs[0]
    footer.alignment = WD_ALIGN_PARAGRAPH.CENTER
    footer._p.append(element("w:fldSimple", instr="PAGE"))
    document.save(content := io.BytesIO())
    return content.getvalue()


def _for_xml(text: str) -> str:
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", printable(text))


# Phrases, paragraphs and subtitles.


def in_phrases(by_cue: Sequence[Sequence[Part]]) -> list[Part]:
    """The parts that have text, trimmed. If each is a single word, they are made into phrases."""

    def is_full(run: list[Part], word: Part) -> bool:
        return (
            ends_sentence(run[-1].text)
            or _length([*run, word]) > 2 * _LINE
            or word.start - run[-1].end > _PAUSE_SECONDS
        ) and not (are_spaced and continues_word(run[-1].text, word.text))

    parts = [part for of_cue in by_cue for part in of_cue if part.text.strip()]
    n_brief = sum(part.end - part.start < _PAUSE_SECONDS for part in parts)
    if 2 * n_brief > len(parts) and all(len(part.text.split()) == 1 for part in parts):
        # Where words bring their own spaces, one without any is the rest of the word before.
        are_spaced = any(part.text != part.text.strip() for part in parts[1:])
        glue = "".join if are_spaced else join_lines
        parts = [
            run[0]._replace(end=run[-1].end, text=glue([word.text for word in run]))
            for run in _runs(parts, is_full)
        ]
    return [
        part._replace(text="\n".join(filter(None, map(str.strip, part.text.splitlines()))))
        for part in parts
    ]


def _paragraphs(parts: Sequence[Part]) -> Iterator[tuple[str, str, str]]:
    """The time, the speaker and the text of each."""

    def is_full(run: list[Part], _: Part) -> bool:
        return ends_sentence(run[-1].text) and _length(run) > _PARAGRAPH_CHARACTERS

    hours = any(part.start >= 3600 for part in parts)
    for run in _runs(parts, is_full):
        clock = timestamp(run[0].start, ".", hours=hours).partition(".")[0]
        name = printable(join_lines([run[0].speaker or ""]))
        yield clock, name, join_lines(part.text for part in run)


def _subtitles(speech: Speech, format: str) -> Iterator[Part]:
    """The phrases, cut and wrapped if they are too long. SRT has the name in the first line."""
    starts = np.array([word.start for word in speech.words])
    for part in speech.phrases:
        label = len(labelled(".", part.speaker, format)) - 1 if format == "srt" else 0
        indent, lines = min(label, _LINE - 12), part.text.split("\n")
        if len(lines) <= 2 and max(indent + len(lines[0]), len(lines[-1])) <= _LINE:
            yield part
            continue
        near = np.flatnonzero((starts >= part.start) & (starts < part.end)).tolist()
        words = [speech.words[k] for k in near if speech.words[k].speaker == part.speaker]
        texts = list(_fitted(join_lines(lines), indent))
        # Time passes evenly along the letters of each word.
        places = np.cumsum([0, *(_n_letters(word.text) for word in words or [part])])
        times = [part.start, *(word.start for word in words[1:]), part.end]
        cuts = np.cumsum([0, *map(_n_letters, texts)])
        edges = np.interp(cuts / cuts[-1] * places[-1], places, times).tolist()
        for text, (start, end) in zip(texts, itertools.pairwise(edges), strict=True):
            yield part._replace(start=start, end=end, text=text)


def _fitted(text: str, indent: int) -> Iterator[str]:
    """Subtitles of one or two lines, of which the first is shorter by `indent`."""
    if indent + len(text) <= _LINE:
        yield text
        return
    places = [
        k
        for k in range(1, len(text))
        if not continues_word(text[k - 1], text[k]) and text[k] != " "
    ]
    fitting = [k for k in places if indent + len(text[:k].rstrip()) <= _LINE >= len(text) - k]
    if fitting:
        k = _best_break(text, fitting, (len(text) - indent) / 2)
        yield f"{text[:k].rstrip()}\n{text[k:]}"
        return
    count = max(-(-len(text) // (2 * _LINE - indent - 8)), 2)
    k = _best_break(text, places or range(1, len(text)), len(text) * (count // 2) / count)
    yield from _fitted(text[:k].rstrip(), indent)
    yield from _fitted(text[k:], indent)


def _best_break(text: str, places: Sequence[int], wanted: float) -> int:
    """Near the wanted place, best after punctuation, and not after a word such as "the" or "of"."""

    def cost(k: int) -> float:
        last = text[max(k - 12, 0) : k].rstrip().rpartition(" ")[2]
        if last and unicodedata.category(last[-1])[0] == "P":
            return abs(k - wanted) - _LINE * (0.7 if ends_sentence(last) else 0.45)
        return abs(k - wanted) + _LINE * 0.2 * (len(last) <= 3)

    return min(places, key=cost)


def _n_letters(text: str) -> int:
    return max(len("".join(text.split())), 1)


def _runs(
    parts: Sequence[Part], is_full: Callable[[list[Part], Part], bool]
) -> Iterator[list[Part]]:
    """Runs of one speaker's parts. A run ends early if `is_full(run, next_part)`."""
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
