"""Turns in every format."""

import csv
import io
import json

import numpy as np
import pytest
from praatio import textgrid
from pyannote.database.util import load_rttm
from pympi import Eaf

from pycasp import Turn, read_turns, write_turns
from pycasp.io.turns import TURN_SUFFIXES, read_regions

NAMES = [
    *("Ann Lee", "Ann_Lee", "ann  lee", "Zoë", "李雷", "Speaker 1", "speakers", "default", "7"),
    *("=1+1", "'=1", "-", "@x", '"Q"', "Q", 'a "b", c', "a;;b", "a|b", "<b>&amp;", "100%20", "#1"),
    *("<NA>", "start", "Ann Lee+", "\\x", "0 30"),
]
TURNS = [Turn(0.5, 2.25, "Ann Lee"), Turn(2.0, 64.0, "Zoë"), Turn(65.0, 66.5, "Ann Lee")]
every_format = pytest.mark.parametrize("ending", TURN_SUFFIXES.values())


def saved(tmp_path, text, encoding="utf-8"):
    (tmp_path / "talk.any").write_bytes(text.encode(encoding))
    return tmp_path / "talk.any"


@every_format
@pytest.mark.parametrize("names", [NAMES, *([name] for name in NAMES)], ids=lambda n: str(n)[:20])
def test_a_round_trip_keeps_every_name_and_each_time_to_a_millisecond(tmp_path, ending, names):
    rng = np.random.default_rng(0)
    starts = np.sort(rng.uniform(0, 300, 60)) + 36_000 * (np.arange(60) > 50)
    turns = [
        Turn(a, a + rng.uniform(0.01, 20), names[k % len(names)]) for k, a in enumerate(starts)
    ]
    write_turns(tmp_path / f"talk{ending}", {"talk": turns})
    ((id, found),) = read_turns((tmp_path / f"talk{ending}").rename(tmp_path / "talk.any")).items()
    assert (id, [turn.speaker for turn in found]) == ("talk", [turn.speaker for turn in turns])
    np.testing.assert_allclose([t[:2] for t in found], [t[:2] for t in turns], rtol=0, atol=0.00051)


@every_format
def test_a_recording_in_which_nobody_speaks_can_be_saved(tmp_path, ending):
    write_turns(tmp_path / f"talk{ending}", {"talk": []})
    assert not any(read_turns(tmp_path / f"talk{ending}").values())


@every_format
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.filterwarnings("ignore:.*too little text to tell its encoding")
def test_any_encoding_and_line_end_will_do_also_for_speech_regions(tmp_path, ending, encoding):
    write_turns(path := tmp_path / f"talk{ending}", {"talk": TURNS})
    path = saved(tmp_path, path.read_text("utf-8-sig").replace("\n", "\r\n") + "\r\n", encoding)
    assert read_turns(path) == {"talk": TURNS}
    assert read_regions(path) == {"talk": [turn[:2] for turn in TURNS]}


@pytest.mark.parametrize(
    "text",
    [
        "Interview;;\n;;\nSpeaker;START;End\nAnn Lee;0,5;2,25\n;;\nZoë;2;64\nAnn Lee;65;66,5\n",
        "start\tduration\tspeaker\tnote\n.5\t1.75\tAnn Lee\thm\n2\t62\tZoë\n65\t1.5\tAnn Lee\n",
        "id,start,end,speaker\ntalk,0:00.5,0:02.25,Ann Lee\n,2,1:04,Zoë\ntalk,0:01:05,66.5,Ann Lee",
        "0,5\t2,25\tAnn Lee\n\\\t100,0\t900,0\n2\t64\tZoë\n\n65\t66,5\tAnn Lee\t\n",
        "id,start,end,speaker\ntalk,.5,2.25,Ann Lee\ntalk ,2,64,Zoë\ntalk,65,66.5,Ann\xa0Lee\n",
        "My labels\nfrom to who\n0.5 2.25 Ann Lee\n2 64 Zoë\n65 66.5 Ann Lee\n",
        "ID,start,end,speaker\n1,.5,2.25,Ann Lee\n2,2,64,Zoë\n3,65,66.5,Ann Lee\n",
        "id,start,end,speaker\n0.0,.5,2.25,Ann Lee\n1.0,2,64,Zoë\n2.0,65,66.5,Ann Lee\n",
        "id,file,start,end,speaker\n" + "".join(f"u{a},talk,{a},{b},{c}\n" for a, b, c in TURNS),
        "ID,start,end,speaker\n17,.5,2.25,Ann Lee\n20,2,64,Zoë\n21,65,66.5,Ann Lee\n",
        json.dumps([{"id": k, **turn._asdict()} for k, turn in enumerate(TURNS)]),
        "\n".join(f'{{"Start": {a}, "end": {b}, "speaker": "{c}"}}' for a, b, c in TURNS),
    ],
)
def test_turns_as_people_type_and_save_them(tmp_path, text):
    assert read_turns(saved(tmp_path, text)) == {"talk": TURNS}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("start,end,speaker\n5,2,Ann\n", r"line 2: A turn needs 0 <= start <= end"),
        ("start,end,speaker\n1,2,\n", r"line 2: A speaker's name"),
        ("start,end,speaker\n1,soon,Ann\n", r"line 2: expected seconds"),
        ("start,speaker\n1,Ann\n", "no column called end or duration"),
        ("id,start,end,speaker\na,1,2,x\nb,1,2,x\n,3,4,x\n", "line 4: the id is empty"),
        ("id,start,end,speaker\n70,1,2,x\n31,3,4,x\n", "line 2: each turn has a number"),
        ("#DIV/0!\t2\tAnn\n3\t4\tBob\n", "line 1: expected seconds"),
        ("0\t2\tAnn\n0\t1\xa0066\tBob\n", "line 2: expected seconds"),
        ("1\t2\tAnn\n3\t4\t\n", "line 2: expected a start, an end and a speaker"),
        ('[{"start": 1, "end": 2, "speaker": "Ann"}', "not valid JSON"),
        ('{"segments": []}', "turn 1: expected"),
        ('[{"start": 1, "end": NaN, "speaker": "Ann"}]', "turn 1: A turn needs"),
        ('File type = "ooTextFile"\nObject class = "Pitch 1"\n', "damaged TextGrid"),
        ("<ANNOTATION_DOCUMENT><TIER>", "damaged ELAN file"),
        ("Dear diary,\ntoday I talked.\n", "holds no turns in any format"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"talk.any.*{cause}"):
        read_turns(saved(tmp_path, text))


def test_a_textgrid_that_is_cut_short_is_refused(tmp_path):
    write_turns(path := tmp_path / "talk.TextGrid", {"talk": TURNS})
    for mark in ("item [2]", "intervals [3]"):
        with pytest.raises(ValueError, match="cut short"):
            read_turns(saved(tmp_path, path.read_text().rpartition(mark)[0]))


@pytest.mark.parametrize(
    ("header", "first", "second", "ids"),
    [
        ("file", "a.wav", "b c.wav", ["a", "b_c"]),
        ("Filename", "a", "b", ["a", "b"]),
        ("path", r"C:\mon\a.wav", r"C:\tue\a.wav", ["mon_a.wav", "tue_a.wav"]),
        ("ID,path", "1,x/a.wav", "2,x/b.wav", ["a", "b"]),
        ("ID,file", "1,a.wav", "1,b.wav", ["a", "b"]),
        ("id,path", "p,a.wav", "q,b.wav", ["p", "q"]),
        ("id", "101", "102", ["101", "102"]),  # They overlap, as turns in a row would not.
    ],
)
def test_a_table_s_recordings_are_kept_apart(tmp_path, header, first, second, ids):
    text = f"{header},start,end,speaker\n{first},0,2,x\n{second},1,3,x\n"
    found = read_turns(saved(tmp_path, text))
    assert found == dict(zip(ids, [[Turn(0, 2, "x")], [Turn(1, 3, "x")]], strict=True))


@pytest.mark.parametrize("ending", [".rttm", ".json", ".csv"])
def test_numbered_recordings_of_one_turn_each_come_back_apart(tmp_path, ending):
    recordings = {"0": [Turn(0, 1, "x")], "1": [Turn(2, 3, "x")]}
    write_turns(tmp_path / f"talk{ending}", recordings)
    assert read_turns(tmp_path / f"talk{ending}") == recordings


@pytest.mark.parametrize("text", ["1.5\t2\t\n3\t4\t\n", "1.5\t2\n\\\t9\t99\n3\t4\tx\n"])
def test_labels_without_names_mark_speech(tmp_path, text):
    assert read_regions(saved(tmp_path, text)) == {"talk": [(1.5, 2), (3, 4)]}


def test_rttm_has_only_the_lines_that_every_scorer_takes(tmp_path):
    """lhotse and dscore want ten columns with numbers for the times, and dscore no empty turn."""
    turns = [Turn(k, k + 1, name) for k, name in enumerate(NAMES)]
    write_turns(path := tmp_path / "talk.rttm", {"talk": [*turns, Turn(99, 99.0001, "x")]})
    rows = list(map(str.split, path.read_text().splitlines()))
    assert {(len(row), row[0], float(row[4])) for row in rows} == {(10, "SPEAKER", 1)}
    retyped = read_turns(saved(tmp_path, path.read_text().replace(" Ann_Lee_ ", " Bob ")))
    assert retyped["talk"][0].speaker == "Bob"


def test_the_names_in_an_earlier_release_s_rttm_are_read(tmp_path):
    text = "SPKR-INFO talk 1 <NA> <NA> Ann%20Lee unknown Ann_Lee <NA> <NA>\n"
    text += "SPEAKER talk 1 0.500 1.750 <NA> <NA> Ann_Lee <NA> <NA>\n"
    assert read_turns(saved(tmp_path, text)) == {"talk": TURNS[:1]}


def grid(path, form, **tiers):
    textgrids = textgrid.Textgrid(-3, 70)
    for name, intervals in tiers.items():
        textgrids.addTier(textgrid.IntervalTier(name, intervals, -3, 70))
    textgrids.save(path, f"{form}_textgrid", includeBlankSpaces=True)
    return path


@pytest.mark.parametrize("form", ["long", "short"])
def test_a_textgrid_may_have_any_times_and_texts(tmp_path, form):
    said = [(-3, -2, "before"), (-1, 5e-05, 'see item [2]: "x" ! 4'), (1, 2, "intervals: size = 9")]
    path = grid(tmp_path / "talk.TextGrid", form, Ann=said)
    text = path.read_text()
    assert "5e-05" in text
    assert read_turns(path) == {"talk": [Turn(0, 5e-05, "Ann"), Turn(1, 2, "Ann")]}
    for n_lines in range(4, text.count("\n")):
        with pytest.raises(ValueError, match="cut short"):
            read_turns(saved(tmp_path, "\n".join(text.splitlines()[:n_lines])))


def test_only_what_praat_found_sounding_is_speech(tmp_path):
    found, path = [(0, 1, "silent"), (1, 2, "sounding"), (2, 3, "silent")], tmp_path / "a.TextGrid"
    assert read_regions(grid(path, "long", silences=found)) == {"a": [(1, 2)]}
    grid(path, "long", silences=found, Ann=found, Bo=[(5, 6, "silent"), (6, 7, "night")])
    assert read_turns(path)["a"] == [Turn(1, 2, "Ann"), Turn(5, 6, "Bo"), Turn(6, 7, "Bo")]


ELAN = """<ANNOTATION_DOCUMENT><LICENSE>CC0</LICENSE>
<HEADER><MEDIA_DESCRIPTOR MEDIA_URL="file:///talk.wav" TIME_ORIGIN="8000"/></HEADER>
<TIME_ORDER><TIME_SLOT TIME_SLOT_ID="a" TIME_VALUE="1000"/><TIME_SLOT TIME_SLOT_ID="b"/>
<TIME_SLOT TIME_SLOT_ID="c" TIME_VALUE="4000"/></TIME_ORDER><TIER TIER_ID="Ann">
<ANNOTATION><ALIGNABLE_ANNOTATION TIME_SLOT_REF1="a" TIME_SLOT_REF2="b"/></ANNOTATION>
<ANNOTATION><ALIGNABLE_ANNOTATION TIME_SLOT_REF1="b" TIME_SLOT_REF2="c"/></ANNOTATION>
</TIER></ANNOTATION_DOCUMENT>"""


def test_elan_s_turns_are_on_the_recording_s_clock_even_where_a_slot_has_no_time(tmp_path):
    wanted = {"talk": [Turn(9, 10.5, "Ann"), Turn(10.5, 12, "Ann")]}
    assert read_turns(saved(tmp_path, ELAN)) == wanted
    with_video = ELAN.replace("<HEADER>", '<HEADER><MEDIA_DESCRIPTOR MEDIA_URL="camera.mp4"/>')
    with pytest.warns(UserWarning, match="follow talk.wav"):
        assert read_turns(saved(tmp_path, with_video)) == wanted


def test_other_programs_read_what_is_written(tmp_path):
    for ending in TURN_SUFFIXES.values():
        write_turns(tmp_path / f"talk{ending}", {"talk": TURNS})
    grid = textgrid.openTextgrid(tmp_path / "talk.TextGrid", includeEmptyIntervals=False)
    assert [tuple(entry) for entry in grid.getTier("Ann Lee").entries] == TURNS[::2]
    assert Eaf(tmp_path / "talk.eaf").get_annotation_data_for_tier("Zoë") == [(2000, 64000, "Zoë")]
    assert load_rttm(tmp_path / "talk.rttm")["talk"].labels() == ["Ann_Lee", "Zoë"]


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
def test_a_tier_is_a_speaker_unless_its_labels_are(tmp_path, form):
    grid = textgrid.Textgrid(0, 70)
    grid.addTier(textgrid.IntervalTier("Ann Lee", [(0.5, 2.25, "Well,\nhello.")], 0, 70))
    grid.addTier(textgrid.IntervalTier("Speaker", TURNS[1:], 0, 70))
    grid.addTier(textgrid.PointTier("coughs", [(1, "x")], 0, 70))
    grid.save(tmp_path / "talk.TextGrid", form, includeBlankSpaces=True)
    assert read_turns(tmp_path / "talk.TextGrid") == {"talk": TURNS}


def test_elan_s_participants_are_the_speakers_and_dependent_tiers_are_not(tmp_path):
    document = Eaf()
    for tier, name in (("a", "Ann Lee"), ("z", "Zoë")):
        document.add_tier(tier, part=name)
    for start, end, name in TURNS:
        document.add_annotation(name[0].lower(), int(start * 1000), int(end * 1000), "words")
    document.add_tier("translation", parent="a")
    document.add_ref_annotation("translation", "a", 600, "mots")
    document.to_file(tmp_path / "talk.eaf")
    assert read_turns(tmp_path / "talk.eaf") == {"talk": TURNS}


def test_no_cell_is_a_formula_in_a_spreadsheet(tmp_path):
    write_turns(tmp_path / "t.csv", {"=id": [Turn(0, 1, name) for name in NAMES]})
    rows = csv.reader(io.StringIO((tmp_path / "t.csv").read_text("utf-8-sig")))
    assert not [cell for row in rows for cell in row if cell[0] in "=+-@"]


@pytest.mark.parametrize(
    ("name", "recordings", "cause"),
    [
        ("t.eaf", {"a": TURNS, "b": TURNS}, "holds one recording"),
        ("t.txt", {"a": [Turn(0, 1, "two\nlines")]}, "one line of text"),
        ("t.doc", {"a": TURNS}, "names no format"),
    ],
)
def test_what_cannot_be_written_leaves_the_old_file(tmp_path, name, recordings, cause):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=cause):
        write_turns(tmp_path / name, recordings)
    assert (tmp_path / name).read_text() == "old"
