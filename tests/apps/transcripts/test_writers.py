"""Transcripts in other formats, their corrections, and the search of a folder of them."""

import csv
import io
import json
import re

import docx
import pytest
from praatio import textgrid
from pympi import Elan

import pycasp
from pycasp import Turn
from pycasp_apps.transcripts import Transcript, search
from support import invoke

LONG = (
    "The stone piers are sound, but about a third of the planks are rotten, and the handrail of "
    "the old bridge moves whenever you lean on it."
)
TURNS = [Turn(0, 15, "Ann Lee"), Turn(20, 30, "=Zoë <B>")]


def segment(text, start):
    """A word every half second."""
    words = [
        {"word": f" {word}", "start": start + k / 2, "end": start + k / 2 + 0.4, "probability": 0.5}
        for k, word in enumerate(text.split())
    ]
    return {"start": start, "end": words[-1]["end"], "text": f" {text}", "words": words}


@pytest.fixture
def talk():
    segments = [segment(LONG, 0), segment('Café "A" & <b>.', 20)]
    return Transcript({"text": "".join(x["text"] for x in segments), "segments": segments})


def cues(text):
    found = re.findall(r"00:00:(\d\d[.,]\d+) --> .*\n((?:.+\n)+)", text)
    return [(float(start.replace(",", ".")), lines.splitlines()) for start, lines in found]


def test_subtitles_have_two_lines_of_42_and_break_at_phrases_at_their_words_times(talk):
    found = cues(talk.label(TURNS, format="srt"))[:-1]
    assert all(len(lines) <= 2 and max(map(len, lines)) <= 42 for _, lines in found)
    texts = [" ".join(lines).removeprefix("[Ann Lee]: ") for _, lines in found]
    assert (" ".join(texts), all(text[-1] in ",." for text in texts)) == (LONG, True)
    assert [start for start, _ in found] == [len(LONG[: LONG.index(x)].split()) / 2 for x in texts]


@pytest.mark.parametrize("text", ["天气很好" * 40, "a" * 200, "word " * 100])
def test_any_text_fits_a_subtitle_even_without_word_times(text):
    found = cues(Transcript([{"start": 0, "end": 10, "text": text}]).export("vtt").decode())
    assert "".join(x for _, lines in found for x in lines).replace(" ", "") == text.replace(" ", "")
    assert all(len(lines) <= 2 and max(map(len, lines)) <= 42 for _, lines in found)


def test_the_word_file_has_a_title_and_a_styled_paragraph_for_each_turn(talk):
    document = docx.Document(io.BytesIO(talk.export("docx", TURNS, recording="in/talk 1.mp3")))
    assert [each.text for each in document.paragraphs] == [
        "talk 1",
        "Recording: talk 1.mp3",
        "Speakers: Ann Lee, =Zoë <B>",
        f"00:00\tAnn Lee: {LONG}",
        '00:20\t=Zoë <B>: Café "A" & <b>.',
    ]
    assert [run.style.name for run in document.paragraphs[-1].runs][:2] == ["Time", "Speaker"]


def test_convert_writes_tables_and_tiers_that_their_own_readers_open(talk, tmp_path):
    talk.save(tmp_path / "talk.json")
    pycasp.write_turns(tmp_path / "talk.rttm", {"talk": TURNS})
    for name in "a.csv", "a.eaf", "a.TextGrid", "a.docx":
        assert (
            invoke(
                "convert", "talk.rttm", name, "--transcript", "talk.json", cwd=tmp_path
            ).exit_code
            == 0
        )
    last = 'Café "A" & <b>.'
    rows = list(csv.reader(io.StringIO((tmp_path / "a.csv").read_text("utf-8-sig"))))
    assert rows[::2] == [["start", "end", "speaker", "text"], ["20.0", "21.9", "'=Zoë <B>", last]]
    assert Elan.Eaf(tmp_path / "a.eaf").get_annotation_data_for_tier("=Zoë <B>") == [
        (20_000, 21_900, last)
    ]
    grid = textgrid.openTextgrid(tmp_path / "a.TextGrid", False)
    assert [entry.label for entry in grid.getTier("Ann Lee").entries] == [LONG]


def test_a_correction_may_add_or_remove_words_and_keeps_the_times(talk):
    corrected = talk.corrected({1: " old granite", 2: "", 4: " safe,"})
    assert [x[::2][:2] for x in corrected.words()[:4]] == [
        (0, " The"),
        (0.5, " old granite"),
        (1.5, " are"),
        (2, " safe,"),
    ]
    assert corrected.probabilities()[:3] == [0.5, 1, 0.5]
    assert json.loads(corrected.export("json"))["text"].startswith(" The old granite are safe, but")
    assert talk.words()[1].text == " stone"


def test_corrected_subtitles_keep_their_cues_and_speakers():
    text = "1\n00:00:01,000 --> 00:00:02,000\nOne.\n\n2\n00:00:03,000 --> 00:00:04,000\nTwo.\n"
    corrected = Transcript(io.BytesIO(text.encode())).corrected({1: "Too."})
    assert [word[:3] for word in corrected.words()] == [(1, 2, "One."), (3, 4, "Too.")]


@pytest.fixture
def folder(talk, tmp_path):
    (tmp_path / "may").mkdir()
    talk.save(tmp_path / "may/a.json", TURNS)
    talk.save(tmp_path / "may/a.srt", TURNS)
    Transcript([segment("The bridges are old. 天气很好。", 5)]).save(tmp_path / "b.vtt")
    (tmp_path / "settings.json").write_text('{"volume": 3}')
    return tmp_path


@pytest.mark.parametrize(
    ("words", "speaker", "starts"),
    [
        ("BRIDGE old", None, [0]),
        ("bridge*", None, [5, 0]),
        ('"old bridge"', None, [0]),
        ('"bridge old"', None, []),
        ("cafe", None, [20]),
        ("很好", None, [5]),
        ("old", "ann", [0]),
        ("old", "an", []),
        ("cafe", "=zoe", [20]),
        ('planks OR "NEAR( text:', None, []),
    ],
)
def test_search(folder, words, speaker, starts):
    assert [hit.start for hit in search(folder, words, speaker=speaker)] == starts


def test_search_follows_corrections_and_deletions_and_outlives_a_damaged_index(folder):
    printed = invoke("search", ".", "old bridge", "--speaker", "Ann Lee", cwd=folder).stdout
    assert printed == f"may/a.json [0:00.0] Ann Lee: {LONG}\n"
    pycasp.write_turns(folder / "may/a.rttm", {"a": [Turn(0, 30, "Bo")]})
    (folder / "b.vtt").unlink()
    for _ in range(2):
        (hit,) = json.loads(invoke("search", folder, "old", "--json").stdout)
        assert (hit["speaker"], hit["file"]) == ("Bo", str(folder / "may/a.json"))
        (folder / ".pycasp-search").write_bytes(b"damaged" * 1000)


def test_search_says_what_is_missing(folder):
    (folder / "empty").mkdir()
    for place, words, message in [
        ("empty", "a", "no transcripts"),
        ("x", "a", "no folder"),
        (".", "?", "nothing to"),
    ]:
        with pytest.raises(ValueError, match=message):
            search(folder / place, words)
