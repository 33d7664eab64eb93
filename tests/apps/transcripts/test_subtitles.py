"""SRT and VTT come back as they were, but for the speakers."""

import json
import re

import pytest

from pycasp import Turn
from pycasp_apps.transcripts import Transcript

TURNS = [Turn(0, 2, "Ann"), Turn(2, 4, "Bo")]


@pytest.fixture
def label(tmp_path):
    def run(text, turns=TURNS, format=None, encoding="utf-8"):
        (tmp_path / "misnamed.json").write_bytes(text.encode(encoding))
        return Transcript(tmp_path / "misnamed.json").label(turns, format=format)

    return run


def srt(*cues):
    return "".join(
        f"{n}\n00:00:{start:06.3f} --> 00:00:{end:06.3f}\n".replace(".", ",") + f"{text}\n\n"
        for n, (start, end, text) in enumerate(cues, 1)
    )


def vtt(*cues):
    blocks = (f"00:{start:06.3f} --> 00:{end:06.3f}\n{text}\n\n" for start, end, text in cues)
    return "WEBVTT\n\n" + "".join(blocks)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n", " \n"])
def test_srt_keeps_its_text_however_it_was_saved(label, encoding, end):
    first, second = "<i>Zoë</i> & 1 < 2 --> \ufffd\non two lines", "42"
    saved = srt((0, 2, f" {first}"), (2, 3, ""), (3, 4, second)).replace("\n", end)
    expected = srt((0, 2, f"[Ann]: {first}"), (2, 3, "-"), (3, 4, f"[Bo]: {second}"))
    assert label(saved, encoding=encoding) == expected.replace("-\n", "")


def test_blank_lines_that_are_missing_or_stray_lose_no_text(label):
    typed = "1\n0:00:00.0-->0:00:02\none\n\ntwo\n2\n00:02,000 --> 00:04,000\nthree"
    assert label(typed) == srt((0, 2, "[Ann]: one\ntwo"), (2, 4, "[Bo]: three"))


def test_vtt_keeps_its_header_notes_styles_ids_and_settings(label):
    text = (
        "WEBVTT - A talk\nKind: captions\n\nSTYLE\n::cue(.x) { color: red }\n\n"
        "opening\n00:00.000 --> 00:02.000 line:0 align:start\n@A<c.x>NOTE</c> &amp; see\n\n"
        "NOTE\nchecked at\n00:01\n\n00:00:02.000 --> 00:00:04.000\n@BNOTE this\n\nNOTE The end\n\n"
    )
    expected = text.replace("@A", "<v Ann>").replace("@B", "<v Bo>")
    source = (
        text.replace("@A", "").replace("@BNOTE", "<v.loud Old>NOTE").replace("this", "this</v>")
    )
    assert label(source) == expected


def test_inline_times_split_a_cue_and_its_tags_stay_balanced(label):
    text = "<i>Is <00:01.000>it?<00:02.100><c> R&amp;D</c>\n<00:03.000>says</i> so."
    assert label(vtt((0, 4, text))) == vtt(
        (0, 2.1, "<v Ann><i>Is <00:01.000>it?</i>"),
        (2.1, 4, "<v Bo><i><c>R&amp;D</c>\n<00:03.000>says</i> so."),
    )
    assert label(vtt((0, 4, text)), format="txt").endswith("Bo: R&D says so.\n")


@pytest.mark.parametrize(("write", "tag"), [(srt, "[{}]: "), (vtt, "<v {}>")])
def test_highlighted_words_keep_their_times_and_show_only_their_own_speaker_s_text(
    label, write, tag
):
    source = write(
        (0, 1, "<u>Is</u> it? Yes."),
        (1, 1.8, "Is <u>it?</u> Yes."),
        (1.8, 2.2, "Is it? Yes."),
        (2.2, 3, "Is it? <u>Yes.</u>"),
        (3, 4, "<u>Yes.</u>"),
    )
    ann, bo = tag.format("Ann"), tag.format("Bo")
    expected = write(
        (0, 1, f"{ann}<u>Is</u> it?"),
        (1, 1.8, f"{ann}Is <u>it?</u>"),
        (1.8, 2.2, f"{ann}Is it?"),
        (2.2, 3, f"{bo}<u>Yes.</u>"),
        (3, 4, f"{bo}<u>Yes.</u>"),
    )
    assert label(source) == label(expected) == expected
    for text in (source, expected):
        assert label(text, format="txt") == "[00:00] Ann: Is it?\n\n[00:02] Bo: Yes. Yes.\n"


def test_whisperx_s_highlights_are_one_cue_though_it_spaces_them_differently(label):
    cues = [(0, 1, "<u>你</u> 好 吗"), (1, 1.2, "你好吗"), (1.2, 2, "你 <u>好</u> 吗")]
    source = srt(*((s, e, f"[SPEAKER_00]: {t}") for s, e, t in [*cues, (2, 4, "你 好 <u>吗</u>")]))
    assert label(source) == srt(
        (0, 1, "[Ann]: <u>你</u> 好"),
        (1, 1.2, "[Ann]: 你好"),
        (1.2, 2, "[Ann]: 你 <u>好</u>"),
        (2, 4, "[Bo]: <u>吗</u>"),
    )


def test_a_line_that_is_really_said_twice_stays_twice(label):
    assert label(srt((0, 1, "No, no."), (1, 2, "No, no.")), format="txt").count("No, no.") == 2


def test_brackets_that_are_not_labels_stay(label):
    source = srt((0, 1, "[Music] on [a]: b"), (1, 2, "[Laughs]: well"), (2, 4, "Bo: hm"))
    assert label(source, format="txt") == (
        "[00:00] Ann: [Music] on [a]: b [Laughs]: well\n\n[00:02] Bo: Bo: hm\n"
    )


def test_names_and_words_are_never_taken_for_vtt_markup(label):
    turns = [Turn(0, 4, "R&D <boss>\n\n-->")]
    result = label(srt((0, 2, "if a <b and c> d --> &lt;")), turns, "vtt")
    assert result.splitlines()[3] == (
        "<v R&amp;D &lt;boss&gt; --&gt;>if a &lt;b and c&gt; d --&gt; &amp;lt;"
    )


@pytest.mark.parametrize("text", [srt((0, 2, "[Al]: Hello")), vtt((0, 2, "<v A&amp;B>Hello"))])
def test_without_any_turns_the_labels_that_were_there_stay(label, text):
    assert label(text, []) == text


def rolling(*lines):
    """As YouTube shows (start, end, line): under the line before, and alone for its last 10 ms."""
    cues, above, reached = [], " ", None
    for start, end, line in lines:
        plain = re.sub("<.*?>", "", line)
        cues += [(start, end - 0.01, f"{above if start == reached else ' '}\n{line}")]
        cues += [(end - 0.01, end, f"{plain}\n ")]
        above, reached = plain, end
    return cues


CAPTIONS = [
    (0, 1, "is<00:00.400><c> it</c>"),
    (1, 2.5, "safe<00:01.400><c> now</c><00:02.000><c> no</c>"),
    (2.5, 2.8, "no"),
    (2.8, 3, "no"),
    (3.5, 4, "no"),
]


def test_rolling_captions_give_each_line_once_and_keep_the_times_of_words(label):
    expected = vtt(
        (0, 0.99, "<v Ann>is<00:00.400><c> it</c>"),
        (1, 2, "<v Ann>safe<00:01.400><c> now</c>"),
        (2, 2.49, "<v Bo><c>no</c>"),
        (2.5, 2.79, "<v Bo>no"),
        (2.8, 2.99, "<v Bo>no"),
        (3.5, 3.99, "<v Bo>no"),
    )
    assert label(vtt(*rolling(*CAPTIONS))) == label(expected) == expected


@pytest.mark.parametrize(
    "save",
    [
        lambda cues: vtt(*cues).replace("\n \n", "\n\n").replace("\n", "\r\n"),
        lambda cues: vtt((0, 0, " \n "), *cues),
        lambda cues: vtt(
            *((s, e, "<c.colorCCCCCC>" + t.replace("\n", "\n</c>")) for s, e, t in cues)
        ),
        lambda cues: srt(*((s, e, re.sub("<.*?>", "", t)) for s, e, t in cues)),
    ],
    ids=["trimmed by an editor", "after a blank cue", "in colour", "as SRT"],
)
def test_rolling_captions_give_the_same_words_however_they_were_saved(label, save):
    source = save(rolling(*CAPTIONS))
    again = label(label(source), [Turn(0, 4, "Ann")], "txt")
    assert again == "[00:00] Ann: is it safe now no no no no\n"


def test_a_single_rolling_line_is_given_once(label):
    assert label(vtt(*rolling(CAPTIONS[0])), format="txt") == "[00:00] Ann: is it\n"


def test_captions_that_roll_up_through_three_rows_give_each_line_once(label):
    texts = ["a", "a\nb", "a\nb\nc", "b\nc\nd"]
    source = srt(*((n, n + 1, text) for n, text in enumerate(texts)))
    assert label(source, format="txt") == "[00:00] Ann: a b\n\n[00:02] Bo: c d\n"


def test_a_refrain_or_a_stutter_of_the_recognizer_is_not_taken_for_rolling(label):
    source = srt((0, 1, "Row,\nrow,"), (1, 1.5, "row,\non."), (1.5, 1.51, "on."), (1.51, 2, "on."))
    assert label(source, format="txt") == "[00:00] Ann: Row, row, row, on. on. on.\n"


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ("0:0:0.0 0:0:1.5 0:0:2.80 0:0:3.430", [0, 1.005, 2.08, 3.43]),
        ("0:0:1.50 0:0:2.80", [1.05, 2.08]),
        ("0:10:12.50 0:10:13.250", [612.05, 613.25]),
        ("0:0:1.50 0:0:2.430 00:00:03.000 00:00:04.050", [1.05, 2.43, 3, 4.05]),
        # These are decimal fractions.
        ("0:0:1.5 0:0:2.25", [1.5, 2.25]),
        ("0:00:01.50 0:10:12.50", [1.5, 612.5]),
        ("0:0:1.05 0:0:2.50", [1.05, 2.5]),
        ("0:1.5 0:2.250", [1.5, 2.25]),
    ],
)
def test_the_unpadded_times_of_teams_count_milliseconds(label, times, seconds):
    text = "WEBVTT\n\n" + re.sub(
        r"(\S+) (\S+) ?", r"\1 --> \2\n<v Room>Hello there.</v>\n\n", times
    )
    segments = json.loads(label(text, [], "json"))["segments"]
    assert [segment[edge] for segment in segments for edge in ("start", "end")] == seconds
