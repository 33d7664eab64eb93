"""SRT and VTT come back as they were, but for the speakers."""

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
