"""Bytes become the text that was saved, or a message says what was assumed."""

import codecs
import io

import pytest

import pycasp
from pycasp import PyCASPWarning
from pycasp.io.text import read_text
from support import python

RUSSIAN = "Доброе утро, давайте начнём.", "Вчера я ходил на мост и осмотрел все доски."
FRENCH = (
    "Bonjour à tous, ça va être très bref.",
    "J'ai déjà vérifié le pont, près du château, et il a besoin de réparations.",
    "Nous allons décider des détails de la dépense après la réunion.",
)
ENGLISH = (
    "“It isn't safe,” she said, and we're going to have to close the other bridge…",
    "I'd say that it's the one that they have been working on for the last three years.",
    "That's where the meeting was, and there's nothing more to be said about it.",
)
SAID = [
    ("cp1251", RUSSIAN),
    ("koi8-r", RUSSIAN),
    ("cp1250", ("Dzień dobry, proszę usiąść.", "Wczoraj obejrzałem każdą deskę na moście.")),
    ("iso8859-2", ("Dzień dobry, proszę usiąść.", "Wczoraj obejrzałem każdą deskę na moście.")),
    ("cp1250", ("Dobré ráno, můžeme začít.", "Včera jsem přešel most a prohlédl všechna prkna.")),
    ("cp1252", FRENCH),
    ("cp1252", [line.replace("'", "\u2019") for line in ENGLISH]),
    ("cp1253", ("Καλημέρα σε όλους, ας αρχίσουμε.", "Χθες πήγα στη γέφυρα και είδα τις σανίδες.")),
    ("gbk", ("大家早上好。我们现在开始开会。", "昨天我去看了那座桥。有一些问题需要解决。")),
    ("big5", ("大家早安。我們現在開始開會。", "昨天我去看了那座橋。有一些問題需要解決。")),
    ("cp932", ("おはようございます。始めましょう。", "昨日、橋の表面を見に行きました。")),
    ("euc_kr", ("여러분 안녕하세요. 회의를 시작하겠습니다.", "어제 다리를 보러 갔습니다.")),
]


def srt(lines):
    return "".join(f"1\r\n00:00:01,000 --> 00:00:02,000\r\n{line}\r\n\r\n" for line in lines)


def read(content):
    return read_text(io.BytesIO(content))


@pytest.mark.parametrize(("encoding", "lines"), SAID, ids=[encoding for encoding, _ in SAID])
def test_subtitles_in_a_code_page_are_read_as_they_were_saved(encoding, lines):
    assert read(srt(lines).encode(encoding)) == srt(lines)


def test_text_is_detected_however_much_ascii_comes_first():
    text = srt(["Good morning."] * 6000 + list(RUSSIAN))
    assert read(text.encode("cp1251")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_is_read_whatever_the_setting(encoding):
    pycasp.configure({"encoding": "cp1251"})
    assert read("\ufeffZoë\n\ufeff晚".encode(encoding)) == "Zoë\n晚"


@pytest.mark.parametrize("n_lines", [1, 300])
def test_a_few_letters_are_read_as_windows_1252_and_shown_until_the_setting_is_made(n_lines):
    text = "".join(f"{n}.0,{n}.5,Michał\n" for n in range(n_lines))
    with pytest.warns(PyCASPWarning, match="Windows-1252.*'Micha³'.*`encoding` setting"):
        assert read(text.encode("cp1250")) == text.replace("ł", "³")
    pycasp.configure({"encoding": "windows-1250"})
    assert read(text.encode("cp1250")) == text


def test_names_from_many_languages_are_not_taken_for_another_code_page():
    names = ["Søren", "Núñez", "João", "Chloé", "Åsa", "Niccolò", "Anaïs", "Jürgen", "Hélène"]
    text = "".join(f"SPEAKER talk 1 0 1 <NA> <NA> {name} <NA> <NA>\n" for name in names)
    with pytest.warns(PyCASPWarning, match="Windows-1252"):
        assert read(text.encode("cp1252")) == text


def test_foreign_names_in_english_are_not_misread_in_silence():
    names = ["Michał and Dvořák", "Jiří and Paweł", "Erdős and Čapek"]
    lines = [f"{name}: {line}" for name, line in zip(names, ENGLISH, strict=True)]
    with pytest.warns(PyCASPWarning, match="`encoding` setting"):
        read(srt(lines).encode("cp1250"))


def test_the_mark_of_utf_8_is_no_part_of_a_file_that_is_not_utf_8():
    with pytest.warns(PyCASPWarning, match="'Zoë'"):
        assert read(codecs.BOM_UTF8 + b"Ann\nZo\xeb") == "Ann\nZoë"


def test_the_setting_wins_over_detection():
    pycasp.configure({"encoding": "koi8-r"})
    content = srt(RUSSIAN).encode("cp1251")
    assert read(content) == content.decode("koi8-r")


def test_a_file_that_does_not_fit_the_setting_is_refused():
    pycasp.configure({"encoding": "gbk"})
    with pytest.raises(ValueError, match="nor gbk, which the `encoding` setting names"):
        read("Zoë ".encode("cp1252"))


@pytest.mark.parametrize(
    "content", [b"RIFF\0\0", "。".encode("cp932"), "Zoë".encode("utf-16")[:-1]]
)
def test_what_is_no_text_in_any_likely_encoding_is_refused(content):
    with pytest.raises(ValueError, match=r"not UTF-8 text.*`encoding` setting"):
        read(content)


def test_reading_utf_8_does_not_import_the_detector():
    script = (
        "import sys, pycasp.io.text as t; t.decode_text(b'\\xc3\\xab', ''); print(*sys.modules)"
    )
    loaded = python("-c", script).stdout.split()
    assert "pycasp.io.text" in loaded
    assert not {"chardet", "yaml"} & set(loaded)
