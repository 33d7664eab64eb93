"""Transcripts as Whisper and whisper.cpp really write them."""

import io
import json
import pickle

import pytest

from media_support import film
from pycasp import Turn
from pycasp_apps.diarization import diarize
from pycasp_apps.transcripts import Transcript
from pycasp_apps.transcripts.cues import timestamp

TURNS = [Turn(0, 2, "Ann"), Turn(2, 4, "Bo")]


def item(text, start, end):
    return {"offsets": {"from": round(start * 1000), "to": round(end * 1000)}, "text": text}


def as_json(cues):
    return json.dumps({"transcription": [item(*cue) for cue in cues]}, ensure_ascii=False)


def as_srt(cues):
    return "".join(
        f"{n}\n{timestamp(start, ',')} --> {timestamp(end, ',')}\n{text}\n\n"
        for n, (text, start, end) in enumerate(cues, 1)
    )


def said(text, turns=TURNS, **options):
    transcript = Transcript(io.BytesIO(text.encode(errors="surrogateescape")))
    paragraphs = transcript.label(turns, format="txt", **options).split("\n\n")
    return [paragraph.strip().partition("] ")[2] for paragraph in paragraphs]


def cut(character, at):
    return [
        part.decode(errors="surrogateescape")
        for part in (character.encode()[:at], character.encode()[at:])
    ]


@pytest.fixture(scope="module")
def video(tmp_path_factory, conversation):
    """The demo, whose sound starts 6 s into the picture and stops for 9 s half-way."""
    path = tmp_path_factory.mktemp("video") / "talk.mkv"
    return film(path, conversation[0], "flac", rate=16000, sound=late_and_broken, seconds=121)


def late_and_broken(t):
    return t + 6 + 9 * (t > 50)


@pytest.mark.parametrize("clock", [float, late_and_broken], ids=["Whisper's", "the picture's"])
@pytest.mark.slow
def test_words_get_their_speakers_on_a_video_with_a_late_start_and_a_gap(
    video, conversation, clock, method
):
    _, truth = conversation
    cues = [{"start": clock(a), "end": clock(b), "text": f" {name}."} for a, b, name in truth]
    turns = pickle.loads(pickle.dumps(diarize(video, method=method)))  # As from a worker.
    for labelled in (
        Transcript(cues).label(turns),
        Transcript(cues).label(list(turns), recording=video),
    ):
        segments = json.loads(labelled)
        pairs = {(segment["text"], segment["speaker"]) for segment in segments}
        assert len(pairs) == len({speaker for _, speaker in pairs}) == 3
        assert [segment["start"] for segment in segments] == [cue["start"] for cue in cues]


def test_a_file_object_is_diarized_as_its_path_is(tmp_path, conversation):
    samples = conversation[0][: 20 * 16000]
    video = film(tmp_path / "a.mkv", samples, "flac", rate=16000, sound=late_and_broken, seconds=26)
    turns = diarize(video, method="hmm")
    assert diarize(io.BytesIO(video.read_bytes()), method="hmm") == turns != []


@pytest.mark.parametrize("start", [0, 30])
def test_tokens_that_were_timed_without_the_pauses_go_to_their_speakers(start):
    """With --vad, 10 s of silence within the segment, and any before it, are not counted."""
    words = [" one", " two", " three", " four", " five", " six"]
    tokens = [item(word, n / 2, (n + 1) / 2) for n, word in enumerate(words)]
    tokens = [item("[_BEG_]", 0, 0), *tokens, item("[_TT_150]", 3, 3)]
    segment = item("".join(words), start, start + 13) | {"tokens": tokens}
    turns = [Turn(start, start + 1, "Ann"), Turn(start + 11, start + 13, "Bo")]
    assert said(json.dumps({"transcription": [segment]}), turns) == [
        "Ann: one two",
        "Bo: three four five six",
    ]


@pytest.mark.parametrize("write", [as_json, as_srt])
def test_the_pieces_of_a_word_stay_together(write):
    cues = [("", 0, 0), (" It", 0, 0.5), (" is", 0.5, 1), (" un", 1, 1.5), ("believ", 1.5, 2)]
    cues += [("able", 2, 2.6), (",", 2.6, 3.2), (" I", 3.2, 3.5), (" know", 3.5, 4)]
    assert said(write(cues)) == ["Ann: It is unbelievable,", "Bo: I know"]


@pytest.mark.parametrize("write", [as_json, as_srt])
def test_characters_that_are_cut_between_cues_are_whole(write):
    pieces = ["你", *cut("好", 2), "。", *cut("晚", 1), "上", cut("安", 2)[0]]
    cues = [(text, n / 2, (n + 1) / 2) for n, text in enumerate(pieces)]
    first, second = said(write(cues))
    assert (first, second.replace(" ", "")) == ("Ann: 你好。", "Bo:晚上\ufffd")
    pieces = [" Gr", *cut("ü", 1), "n", " ist", " es", " hier", "."]
    cues = [(text, n / 2, (n + 1) / 2) for n, text in enumerate(pieces)]
    assert said(write(cues)) == ["Ann: Grün", "Bo: ist es hier."]


@pytest.mark.parametrize("write", [as_json, as_srt])
def test_a_cue_that_ends_before_it_starts_is_placed_by_its_start(write):
    cues = [(" Is it so?", 0, 2), (" It is so.", 3, 1)]
    assert said(write(cues)) == ["Ann: Is it so?", "Bo: It is so."]


@pytest.mark.parametrize("write", [as_json, as_srt])
@pytest.mark.filterwarnings("ignore:.*too little text to tell its encoding")
def test_windows_1252_is_not_taken_for_halves_of_characters(write):
    cues = [("Café olé, SÍ", 0, 2), ("¿Qué “es”?", 2, 4)]
    saved = write(cues).encode("cp1252").decode(errors="surrogateescape")
    assert said(saved) == ["Ann: Café olé, SÍ", "Bo: ¿Qué “es”?"]


def test_names_and_words_are_never_taken_for_srt_markup():
    turns = [Turn(0, 4, "<font color=red>{\\an8}A\x1b[2J")]
    result = Transcript([{"start": 0, "end": 2, "text": "<i>is a tag, 1 < 2"}]).label(
        turns, format="srt"
    )
    name, text = " ".join(result.splitlines()[2:4]).split("]: ")
    assert not set(name) & set("<>{}\\\x1b")
    assert text == "\uff1ci\uff1eis a tag, 1 < 2"
