"""Text tables as spreadsheets save them: semicolons, blank rows, and a title above a header."""

from pathlib import Path

import pytest

import pycasp
from pycasp.io.turns import read_regions
from pycasp_apps.cli.batch import find_inputs
from pycasp_apps.verification import evaluation

RTTM = [f"SPEAKER talk 1 {start} 2.5 <NA> <NA> Zoë <NA> <NA>".split() for start in (0, 3)]
UEM = [["talk", "1", "0", "2.5"], ["talk", "1", "3", "9"]]
FILES = "my clips/é.wav", "b.wav"
TABLES = {
    "rttm": (pycasp.read_rttm, "Type File Channel Start Duration - - Name", RTTM),
    "uem": (pycasp.read_uem, "File Channel Start End", UEM),
    "speech as rttm": (read_regions, "Type File Channel", RTTM),
    "speech as uem": (read_regions, "File Channel Start End", UEM),
    "libsvm": (
        lambda path: [part.tolist() for part in pycasp.read_libsvm(path)],
        "Label Features",
        [["1", "1:0.5", "3:2"], ["-1", "2:7", ""]],
    ),
    "files": (lambda path: find_inputs([], str(path)), "Path", [[name] for name in FILES]),
    "background": (evaluation.read_background, "File", [[name] for name in FILES]),
    "enrolments": (evaluation.read_enrolments, "Speaker Path", [["ann", name] for name in FILES]),
    "trials": (
        lambda path: evaluation.read_trials(path, ["ann"]),
        "Speaker Path Label",
        [["ann", FILES[0], "target"], ["ann", FILES[1], "NonTarget"]],
    ),
}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my clips").mkdir()
    for name in FILES:
        Path(name).touch()


def table(text, encoding="utf-8"):
    Path("table").write_bytes(text.encode(encoding))
    return Path("table")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("mark", " ;,\t")
@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.filterwarnings("ignore:.*too little text to tell its encoding")
def test_a_spreadsheet_s_table_reads_as_a_plain_one(kind, mark, encoding):
    read, header, rows = TABLES[kind]
    expected = read(table("".join(" ".join(row) + "\n" for row in rows)))
    blank = [""] * len(rows[0])
    saved = [["Our recordings", *blank[1:]], blank, header.split(), rows[0], blank, rows[1], blank]
    assert read(table("\r\n".join(map(mark.join, saved)), encoding)) == expected
    assert read(table("\r".join(map(mark.join, rows)))) == expected


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("rttm", "SPEKAER talk 1 0 1 <NA> <NA> a <NA> <NA>\n" + " ".join(RTTM[0])),
        ("rttm", "Only a title\n"),
        ("libsvm", "yes 1:1\n1 1:1"),
        ("background", "absent\nb.wav"),
        ("enrolments", "ann absent\nann b.wav"),
    ],
)
def test_a_first_row_that_is_mistyped_is_not_taken_for_a_title(kind, text):
    with pytest.raises((ValueError, OSError), match="line 1"):
        TABLES[kind][0](table(text))


def test_a_separator_may_be_part_of_a_name():
    Path("a;b.wav").touch()
    assert evaluation.read_enrolments(table("ann a;b.wav")) == {"ann": [Path("a;b.wav")]}
    assert evaluation.read_enrolments(table('"Lee, Ann",b.wav')) == {"Lee, Ann": [Path("b.wav")]}
