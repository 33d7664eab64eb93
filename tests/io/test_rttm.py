import io

import pytest

from pycasp import Turn, format_rttm, read_rttm, read_uem, write_rttm

LINE = "SPEAKER talk 1 0.500 2.250 <NA> <NA> Zoë <NA> <NA>\n"
TURNS = {"talk": [Turn(0.5, 2.75, "Zoë")]}


def test_what_is_written_is_read_back(tmp_path):
    assert format_rttm(TURNS) == LINE
    recordings = {**TURNS, "other": [Turn(0.1, 0.3, "a"), Turn(0.2, 36000.001, "b")]}
    write_rttm(tmp_path / "a.rttm", recordings)
    assert read_rttm(tmp_path / "a.rttm") == recordings


@pytest.mark.parametrize(
    "content",
    [
        LINE.encode("utf-8-sig"),
        LINE.encode("utf-16"),
        LINE.encode("cp1252"),
        LINE.replace(".", ",").encode(),
        LINE.replace(".", ",").replace(" ", ";").encode("cp1252"),
        LINE.replace(" ", ";").replace("<NA>", "").encode(),
        LINE.replace(" ", ",").encode(),
        LINE.replace("\n", ";;;\n").encode(),
        LINE.replace("\n", "\r\n\r\n").encode(),
        LINE.replace(" ", "\t ").encode(),
        LINE.replace("SPEAKER", "speaker").encode(),
        LINE.replace("<NA> <NA>\n", "0.9").encode(),
        LINE.replace("\n", " ;; a remark").encode(),
        f";; title\n# more\nSPKR-INFO talk 1 <NA> <NA> <NA> unknown Zoë <NA>\n{LINE}".encode(),
    ],
)
@pytest.mark.filterwarnings("ignore:.*too little text to tell its encoding")
def test_other_spellings_read_the_same(tmp_path, content):
    (tmp_path / "a.rttm").write_bytes(content)
    assert read_rttm(tmp_path / "a.rttm") == TURNS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE.replace("0.500", "0,500"), "'0,500' has a comma, and other times have a point"),
        (LINE.replace("2.250", "-1"), "seconds.*'-1'"),
        (LINE.replace("2.250", "nan"), "seconds.*'nan'"),
        (LINE.strip() + LINE, "expected `SPEAKER"),
        (LINE.replace("talk", "talk 2"), "no spaces"),
        (LINE.replace("talk", "a talk"), "no spaces"),
        (LINE.replace("SPEAKER", "SPEKAER"), "expected `SPEAKER"),
        (LINE[:28], "expected `SPEAKER"),
    ],
)
def test_a_faulty_line_is_named(tmp_path, line, message):
    (tmp_path / "a.rttm").write_text(LINE + line, encoding="utf-8")
    with pytest.raises(ValueError, match=rf"a\.rttm, line 2: .*{message}"):
        read_rttm(tmp_path / "a.rttm")


@pytest.mark.parametrize("after", ["", " <NA>", " <NA> <NA>"])
@pytest.mark.parametrize(
    "names",
    [
        ["Speaker 1", "Speaker 2", "Speaker 1"],
        ["Speaker 0", "Speaker 1"],
        ["Host 1", "Guest 1", "Guest 2", "Ann"],
        ["Ann Lee", "Ann Ray"],
    ],
)
def test_names_with_spaces_stay_whole_and_apart(names, after):
    text = "".join(f"SPEAKER a 1 0 1 <NA> <NA> {name}{after}\n" for name in names)
    assert [turn.speaker for turn in read_rttm(io.StringIO(text))["a"]] == names


def test_a_confidence_is_no_part_of_a_name():
    def names(*ends):
        text = "".join(f"SPEAKER a 1 0 1 <NA> <NA> {end}\n" for end in ends)
        return [turn.speaker for turn in read_rttm(io.StringIO(text))["a"]]

    assert names("Ann 1", "Bo 1 <NA>") == names("Ann 1", "Bo 0.5") == ["Ann", "Bo"]
    assert names("Ann 1", "Ann 0.9") == ["Ann", "Ann"]
    with pytest.raises(ValueError, match="line 1: 87 may be the end of the name Ann, or a conf"):
        names("Ann 87", "Ann 100", "Bo 95")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("my talk,1,0,2.5\nmy talk,1,3,9", "my talk"),
        ("Id;Channel;Start;End\ntalk;1;0;2,5\ntalk;1;3,0;9", "talk"),
        ('talk,1,0,"2,5"\ntalk,1,3,9', "talk"),
        ("# id 1 2 3\n# 1 0 4\n#notes\n#12_show 1 0 2.5\n#12_show 1 3 9", "#12_show"),
    ],
)
def test_no_row_of_a_uem_is_lost(text, name):
    assert read_uem(io.BytesIO(text.encode())) == {name: [(0, 2.5), (3, 9)]}


@pytest.mark.parametrize(
    "recordings",
    [{"a b": [Turn(0, 1, "x")]}, {"a": [Turn(0, 1, "x\ny")]}, {"a": [Turn(2, 1, "x")]}],
)
def test_what_could_not_be_read_back_is_not_written(recordings):
    with pytest.raises(ValueError, match=r"one word|start <= end"):
        format_rttm(recordings)


def test_uem_regions_are_read_and_checked(tmp_path):
    path = tmp_path / "a.uem"
    path.write_text(";; scored\ntalk 1 0 30\ntalk 1 40.5 50\n")
    assert read_uem(path) == {"talk": [(0, 30), (40.5, 50)]}
    for text, message in [("talk 1 30 0", "before it starts"), ("talk 0 30", "id channel")]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_uem(path)


@pytest.mark.parametrize(("name", "n_turns"), [("ami_ES2005a", 76), ("voxconverse_afjiv", 28)])
def test_real_references_are_read_whole(data, name, n_turns):
    (turns,) = read_rttm(data / "formats/rttm" / f"{name}.rttm").values()
    assert len(turns) == n_turns
