"""Who gets which words, in the JSON of each recognizer, and in plain text."""

import copy
import json
import random
import re

import numpy as np
import pytest

from pycasp import PyCASPWarning, Turn
from pycasp_apps.transcripts import Transcript

TURNS = [Turn(0, 2, "Ann"), Turn(2, 4, "Bo")]
TEXT = " Is it, really? Yes: $5."
WORDS = [
    (" Is", 0, 0.6),
    (" it,", 0.6, 1.2),
    (" really?", 1.2, 1.9),
    (" Yes:", 2.1, 3),
    (" $5.", 3, 4),
]
SAID = "[00:00] Ann: Is it, really?\n\n[00:02] Bo: Yes: $5.\n"


def listed(words, key="word", clean=str):
    return [{key: clean(text), "start": start, "end": end} for text, start, end in words]


def segment(words, **fields):
    text = "".join(word[0] for word in words)
    return {
        "start": words[0][1],
        "end": words[-1][2],
        "text": text,
        "words": listed(words),
    } | fields


def cpp(text, start, end):
    return {"offsets": {"from": round(start * 1000), "to": round(end * 1000)}, "text": text}


def bare(text):
    return re.sub(r"\W", "", text)


PIECES = [("[_BEG_]", 0, 0), (" Is", 0, 1), (" it", 1, 1.2), (",", 1.2, 1.2), (" real", 1.2, 2)]
PIECES += [("ly", 2, 2.1), ("?", 2.1, 2.4), (" Yes", 2.4, 3), (":", 3, 3), (" $", 3, 3)]
PIECES += [("5", 3, 4), (".", 4, 4), ("[_TT_200]", 4, 4)]
ALIGNED = [*listed(WORDS[:-1], clean=str.strip), {"word": "$5."}]
SHAPES = {
    "openai-whisper": {"text": TEXT, "segments": [segment(WORDS, id=0, tokens=[50364, 1119])]},
    "faster-whisper": [segment(WORDS, id=1)],
    "faster-whisper without words": [segment(w) | {"words": None} for w in (WORDS[:3], WORDS[3:])],
    "whisper-timestamped": {"segments": [segment(WORDS) | {"words": listed(WORDS, "text")}]},
    "WhisperX": {"segments": [segment(WORDS) | {"words": ALIGNED}], "word_segments": ALIGNED},
    "API": {
        "text": TEXT,
        "segments": [{"start": 0, "end": 4, "text": TEXT}],
        "words": listed(WORDS, clean=bare),
    },
    "API without segments": {"text": TEXT, "segments": None, "words": listed(WORDS, clean=bare)},
    "whisper.cpp": {"transcription": [cpp(TEXT, 0, 4) | {"tokens": [cpp(*p) for p in PIECES]}]},
    "whisper.cpp by word": {"transcription": [cpp("", 0, 0), *(cpp(*word) for word in WORDS)]},
    "Hugging Face": {
        "chunks": [
            {"timestamp": [0, 1.9], "text": " Is it, really?"},
            {"timestamp": [2.1, None], "text": " Yes: $5."},
        ]
    },
    "Hugging Face by word": {"chunks": [{"text": t, "timestamp": [s, e]} for t, s, e in WORDS]},
}


def said(segments, turns=TURNS):
    result = json.loads(Transcript(segments).label(turns))
    return [(segment["speaker"], segment["text"]) for segment in result]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_recognizer_s_json_gives_the_same_dialogue(shape):
    assert Transcript(SHAPES[shape]).label(TURNS, format="txt") == SAID


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format", ["json", "srt", "vtt"])
def test_labelling_a_result_again_replaces_its_speakers(tmp_path, shape, format):
    others = [turn._replace(speaker=f"[old] <{turn.speaker}> ]: &") for turn in TURNS]
    (tmp_path / "once").write_text(Transcript(SHAPES[shape]).label(others, format=format))
    again = Transcript(tmp_path / "once")
    assert again.format == format
    assert again.label(TURNS) == Transcript(SHAPES[shape]).label(TURNS, format=format)
    assert again.label(TURNS, format="txt") == SAID


@pytest.mark.parametrize("shape", SHAPES)
def test_without_any_turns_the_whole_transcript_is_still_given(shape):
    assert Transcript(SHAPES[shape]).label([], format="txt") == f"[00:00]{TEXT}\n"


def test_a_segment_that_is_split_keeps_its_other_fields_and_the_input_is_unchanged():
    document = {"mine": {"a": 1}, "segments": [segment(WORDS, id=0, tokens=[7, 8], mood="ok")]}
    document["segments"][0]["words"][3]["probability"] = np.float32(0.5)
    before = copy.deepcopy(document)
    result = json.loads(Transcript(document).label(TURNS))
    words = [part.pop("words") for part in result["segments"]]

    assert document == before
    assert result["mine"] == {"a": 1}
    assert [list(part.values()) for part in result["segments"]] == [
        [0, 1.9, " Is it, really?", 0, [7, 8], "ok", "Ann"],
        [2.1, 4, " Yes: $5.", 1, [], "ok", "Bo"],
    ]
    assert list(map(len, words)) == [3, 2]
    assert list(words[1][0].values()) == [" Yes:", 2.1, 3, 0.5, "Bo"]


@pytest.mark.parametrize(
    ("shape", "key"),
    [("WhisperX", "word_segments"), ("API", "words"), ("API without segments", "words")],
)
def test_words_beside_the_segments_get_speakers_too(shape, key):
    words = json.loads(Transcript(SHAPES[shape]).label(TURNS))[key]
    assert [word.pop("speaker") for word in words] == ["Ann"] * 3 + ["Bo"] * 2
    assert words == SHAPES[shape][key]


def test_whisper_cpp_is_split_between_words_and_in_its_own_units():
    first, second = json.loads(Transcript(SHAPES["whisper.cpp"]).label(TURNS))["transcription"]
    assert (first["text"], second["text"]) == (" Is it, really?", " Yes: $5.")
    assert second["offsets"] == {"from": 2400, "to": 4000}
    assert second["timestamps"] == {"from": "00:00:02,400", "to": "00:00:04,000"}
    assert [token["text"] for token in first["tokens"] + second["tokens"]] == [p[0] for p in PIECES]


def test_characters_that_whisper_cpp_cuts_between_tokens_are_whole_in_the_text(tmp_path):
    halves = "晚".encode()[:2], "晚".encode()[2:]
    pieces = ["你好", "。", *(half.decode(errors="surrogateescape") for half in halves), "上", "好"]
    tokens = [cpp(text, n * 0.6, n * 0.6 + 0.6) for n, text in enumerate(pieces)]
    document = {"transcription": [cpp("你好。晚上好", 0, 4) | {"tokens": tokens}]}
    text = json.dumps(document, ensure_ascii=False)
    (tmp_path / "t.json").write_bytes(text.encode(errors="surrogateescape"))
    assert Transcript(tmp_path / "t.json").label(TURNS, format="txt") == (
        "[00:00] Ann: 你好。\n\n[00:02] Bo: 晚上好\n"
    )


def test_text_without_spaces_is_split_and_joined_without_gaining_any():
    first = [("今日", 0, 1), ("は。", 1, 2), ("「はい", 2, 2.5), ("」、", 2.5, 3)]
    segments = [segment(first), segment([("そう", 3, 3.5), ("です", 3.5, 4)])]
    assert Transcript(segments).label(TURNS, format="txt") == (
        "[00:00] Ann: 今日は。\n\n[00:02] Bo: 「はい」、そうです\n"
    )


@pytest.mark.parametrize(
    ("start", "end", "speaker"),
    [(1, 2.5, "Ann"), (1, 9, "Bo"), (5, 5.5, "Bo"), (6.5, 7, "Ann"), (9, 12, "Ann"), (3, 3, "Bo")],
)
def test_a_cue_without_words_goes_to_the_most_overlap_or_else_the_nearest_turn(start, end, speaker):
    turns = [Turn(8, 8.5, "Ann"), *TURNS]
    assert said([{"start": start, "end": end, "text": "a b"}], turns) == [(speaker, "a b")]


def test_a_long_turn_is_found_behind_the_short_ones_that_overlap_it():
    turns = [Turn(0, 50, "Ann"), Turn(1, 2, "Bo"), Turn(3, 4, "Bo"), Turn(60, 70, "Bo")]
    cues = [{"start": start, "end": start + 1, "text": "a b"} for start in (20, 51)]
    assert said(cues, turns) == [("Ann", "a b")] * 2


def test_a_change_of_speaker_moves_to_the_end_of_a_sentence_only_if_that_is_near():
    near = [(" Is", 0, 1), (" it?", 1, 1.4), (" I", 1.4, 2), (" think", 2, 3), (" so.", 3, 4)]
    far = [(" Is", 0, 0.5), (" it?", 0.5, 0.8), (" I", 0.8, 2), (" think", 2, 3), (" so.", 3, 4)]
    assert said([segment(near)]) == [("Ann", " Is it?"), ("Bo", " I think so.")]
    late = [(" Is", 0, 2), (" it?", 2, 2.4), (" I think so.", 2.4, 4)]
    assert said([segment(late)]) == said([segment(near)])
    assert said([segment(far)]) == [("Ann", " Is it? I"), ("Bo", " think so.")]


def test_a_word_without_a_time_stays_in_its_sentence():
    words = [*listed(WORDS[:3]), {"word": "2014"}, *listed([("too.", 3, 4)])]
    cue = {"start": 0, "end": 4, "text": "Is it, really? 2014 too.", "words": words}
    assert said([cue]) == [("Ann", "Is it, really?"), ("Bo", " 2014 too.")]


def test_a_segment_without_times_takes_those_of_its_words():
    cue = segment(WORDS, start=None, end=float("nan"))
    assert Transcript([cue]).label(TURNS, format="txt") == SAID


def test_text_that_was_corrected_wins_over_its_words():
    cue = segment(WORDS, text=" Was that so, Bo, really? Yes: $5 or more.")
    assert said([cue]) == [("Ann", " Was that so, Bo, really?"), ("Bo", " Yes: $5 or more.")]


@pytest.mark.parametrize("seed", range(40))
def test_no_word_is_lost_or_moved_whatever_the_times(tmp_path, seed):
    rng = random.Random(seed)
    vocabulary = [" a", " Aa.", "a", " (b)", "!", " ", "语", "。", " <", " &amp;", " İ", " $3", ""]

    def span():
        return sorted(round(rng.uniform(0, 9), 2) for _ in range(2))

    def noisy(word):
        return rng.choice([word, word, word, {"word": word["word"]}, word | {"word": "x"}])

    segments = []
    for start in range(6):
        words = [(" b", *span()), *((rng.choice(vocabulary), *span()) for _ in range(8))]
        segments.append(segment(words, start=start, end=start + 3))
        segments[-1]["words"] = list(map(noisy, segments[-1]["words"]))
    turns = [Turn(*span(), rng.choice("ABC")) for _ in range(6)]
    text = "".join(segment["text"] for segment in segments)

    result = json.loads(Transcript(segments).label(turns))
    assert "".join(part["text"] for part in result) == text
    assert all(part["start"] <= part["end"] for part in result)
    assert [w["word"] for part in result for w in part["words"]] == [
        w["word"] for segment in segments for w in segment["words"]
    ]
    for format in ("srt", "vtt"):
        (tmp_path / format).write_text(Transcript(segments).label(turns, format=format))
        back = json.loads(Transcript(tmp_path / format).label(turns, format="json"))
        assert "".join(back["text"].split()) == "".join(text.split())


def test_single_words_are_gathered_into_subtitles():
    assert Transcript(SHAPES["API without segments"]).label(TURNS, format="srt") == (
        "1\n00:00:00,000 --> 00:00:01,900\n[Ann]: Is it, really?\n\n"
        "2\n00:00:02,100 --> 00:00:04,000\n[Bo]: Yes: $5.\n\n"
    )


def test_a_long_speech_is_set_in_paragraphs_of_whole_sentences():
    cues = [{"start": n * 60, "end": n * 60 + 9, "text": " So it goes on."} for n in range(100)]
    paragraphs = Transcript(cues).label(TURNS[:1], format="txt").split("\n\n")
    assert [text[:18] for text in paragraphs] == [
        "[00:00:00] Ann: So",
        "[00:43:00] Ann: So",
        "[01:26:00] Ann: So",
    ]


@pytest.mark.parametrize("content", ["", "WEBVTT\n", '{"text": "", "segments": []}'])
def test_the_transcript_of_silence_is_accepted_with_a_warning(tmp_path, content):
    (tmp_path / "t").write_text(content)
    with pytest.warns(PyCASPWarning, match="no words in"):
        assert Transcript(tmp_path / "t").label(TURNS, format="txt") == ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "Hello"}', "verbose_json"),
        (b'{"text": "Hello", "segments": []}', "Transcribe with timestamps"),
        (b'{"segments": [\n{"start": 0,', "line 2, column 13: this is not valid JSON"),
        (b'{"segments": [{"text": "a"}]}', "no start times"),
        (b'{"segments": [{"start": "soon", "text": "a"}]}', "a number.*'soon'"),
        (b'{"segments": [{"start": 0, "text": "a", "words": [3]}]}', "but found 3"),
        (b'[{"start": 0, "end": 1, "speaker": "a"}]', "expected a segment"),
        (b"Just the words.", "line 1: expected times.*must be SRT, VTT"),
        (b"[00:01] Ann: Hello.", "line 1: expected times"),
        (b"00:01,000 --> 00:02,000\n\xc3\xa9t\xc3\xa9 \xe0 deux", "mixes UTF-8 with another"),
        (b"00:01,000 --> 00:02,000\na\n\n2\n00:02,000 -> 00:03,000\nb", "line 5: expected times"),
    ],
)
def test_a_faulty_transcript_is_refused_with_its_name_and_the_cause(tmp_path, content, message):
    (tmp_path / "faulty").write_bytes(content)
    with pytest.raises(ValueError, match=f"faulty.*{message}"):
        Transcript(tmp_path / "faulty")


def test_an_unknown_format_or_an_impossible_turn_is_refused():
    transcript = Transcript(SHAPES["API"])
    with pytest.raises(ValueError, match="txt, srt, vtt, json, csv"):
        transcript.label(TURNS, format="doc")
    with pytest.raises(ValueError, match="start <= end"):
        transcript.label([Turn(2, 1, "Ann")])


@pytest.mark.parametrize(
    ("turns", "said"),
    [
        # Bo begins while Ann is still talking.
        ([(0, 5, "Ann"), (3, 9, "Bo")], [(0, 3, "Ann"), (3, 9, "Bo")]),
        # Bo's whole sentence lies inside Ann's turn.
        ([(0, 20, "Ann"), (5.9, 8.1, "Bo")], [(0, 6, "Ann"), (6, 8, "Bo"), (8, 20, "Ann")]),
        # Bo only murmurs under Ann's sentence, and the transcript has no words for that.
        ([(0, 20, "Ann"), (5, 6.5, "Bo")], [(0, 9, "Ann"), (9, 20, "Ann")]),
        # Ann's short sentence lies inside the time when both talk at length.
        ([(0, 20, "Ann"), (5, 30, "Bo")], [(7, 8, "Ann"), (19, 30, "Bo")]),
    ],
)
def test_where_turns_overlap_a_word_goes_with_its_sentence(turns, said):
    words = [
        (f" {name}" + "." * (n == 2 * end - 1), n / 2, (n + 1) / 2)
        for start, end, name in said
        for n in range(2 * start, 2 * end)
    ]
    parts = json.loads(Transcript({"segments": [segment(words)]}).label(turns))["segments"]
    found = [(bare(word["word"]), part["speaker"]) for part in parts for word in part["words"]]
    assert len(found) == len(words)
    assert all(said_by == given for said_by, given in found)
