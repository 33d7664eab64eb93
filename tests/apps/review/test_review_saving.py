"""What a file holds besides its turns is still there after they are corrected."""

import json
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pycasp import Turn, read_turns
from pycasp_apps.review.document import Document

SAID = [
    (Turn(1, 4, "a"), "first"),
    (Turn(3, 6, "b"), "second"),
    (Turn(7, 9, "a"), "third"),
    (Turn(10, 12, "b"), "fourth"),
    (Turn(13, 14, "a"), "fifth"),
]
TURNS = [turn for turn, _ in SAID]
# a is renamed. b's first turn is moved, and their second is given away. One is split, one deleted.
EDITED = [
    Turn(1, 4, "Zoë Lee"),
    Turn(3.5, 6.25, "b"),
    Turn(7, 8.5, "Zoë Lee"),
    Turn(8.5, 9, "b"),
    Turn(10, 12, "c"),
]


def lines(template):
    return "".join(
        template.format(a, b, name, said, duration=b - a, n=n)
        for n, ((a, b, name), said) in enumerate(SAID, 1)
    )


def textgrid(*more):
    tiers = []
    for name in "ab":
        done, intervals = 0, []
        for (start, end, speaker), said in SAID:
            if speaker == name:
                intervals += [f'{done} {start} ""', f'{start} {end} "{said}"']
                done = end
        intervals.append(f'{done} 20 ""')
        tiers.append(f'"IntervalTier" "{name}" 0 20 {len(intervals)}\n' + "\n".join(intervals))
    tiers += more
    head = 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0 20 <exists>'
    return f"{head} {len(tiers)}\n" + "\n".join(tiers) + "\n"


def eaf(more="", origin=500):
    slots = sorted({seconds for turn in TURNS for seconds in turn[:2]})
    order = "".join(
        f'<TIME_SLOT TIME_SLOT_ID="ts{t}" TIME_VALUE="{1000 * t - origin}"/>' for t in slots
    )
    tiers = "".join(
        f'<TIER LINGUISTIC_TYPE_REF="talk" TIER_ID="{name}">'
        + "".join(
            f'<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a{a}" TIME_SLOT_REF1="ts{a}" '
            f'TIME_SLOT_REF2="ts{b}"><ANNOTATION_VALUE>{said}</ANNOTATION_VALUE>'
            "</ALIGNABLE_ANNOTATION></ANNOTATION>"
            for (a, b, speaker), said in SAID
            if speaker == name
        )
        + "</TIER>"
        for name in "ab"
    )
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<ANNOTATION_DOCUMENT AUTHOR="kept"><HEADER>'
        f'<MEDIA_DESCRIPTOR MEDIA_URL="file:///talk.wav" TIME_ORIGIN="{origin}"/></HEADER>'
        f"<TIME_ORDER>{order}</TIME_ORDER>{tiers}{more}"
        '<LINGUISTIC_TYPE LINGUISTIC_TYPE_ID="talk"/></ANNOTATION_DOCUMENT>\n'
    )


GLOSS = (
    '<TIER LINGUISTIC_TYPE_REF="gloss" PARENT_REF="a" TIER_ID="gloss"><ANNOTATION>'
    '<REF_ANNOTATION ANNOTATION_ID="a99" ANNOTATION_REF="a1"><ANNOTATION_VALUE>kept'
    "</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION></TIER>"
)
ROWS = [{"id": n, "File": "talk.wav", **t._asdict(), "text": s} for n, (t, s) in enumerate(SAID)]
FILES = {
    "words.csv": "A title, kept\r\nID;Words;start;end;speaker;file\r\n"
    + lines('{n};"{3};\r\nmore";{0},0;{1},0;{2};talk.wav\r\n')
    + "9;kept;0,12345;2;a;other.wav\r\n",
    "durations.csv": "speaker,start,duration,note\n" + lines("{2},0:00:{0:02},{duration},{3}\n"),
    "words.json": json.dumps([*ROWS, ROWS[0] | {"id": 9, "File": "b.wav", "text": ["kept"]}]),
    "lines.json": "".join(json.dumps(row) + "\n" for row in ROWS),
    "labels.txt": lines("{0}\t{1}\t{2}\n\\\t100\t{3}\n"),
    "other.rttm": ";; kept\nSPKR-INFO talk 2 <NA> <NA> <NA> adult_female a <NA> <NA>\n"
    "SPEAKER other 1 0.12345 2 <NA> <NA> a <NA> <NA>\n"
    + lines("SPEAKER talk 2 {0} {duration} <NA> {3} {2} 0.{n} <NA>\n")
    + "LEXEME talk 2 1 0.5 kept lex a <NA> <NA>\n",
    "words.TextGrid": textgrid('"TextTier" "bells" 0 20 1\n5e-05 "kept ""so"""'),
    "words.eaf": eaf(GLOSS),
}


def opened(folder, name, text, encoding="utf-8"):
    (path := folder / name).write_bytes(text.encode(encoding))
    return Document(path, folder / "talk.wav")


def save(document, turns):
    return document.save(turns, document.read().digest)


def words(path):
    """The turn that has each, found by deleting all the others from the text."""
    text, found = path.read_text("utf-8-sig"), {}
    for turn in (turns := sorted(Document(path, Path("talk.wav")).read().turns)):
        document = opened(path.parent, f"one{path.suffix}", text)
        assert save(document, sorted({turns[0], turn, Turn(18, 19, "b")})).path == document.path
        for _, said in SAID:
            if said in document.path.read_text("utf-8-sig"):
                found.setdefault(said, turn)
    return found


@pytest.mark.parametrize("name", FILES)
def test_words_follow_their_turns_and_the_rest_stays(tmp_path, name):
    document = opened(tmp_path, name, FILES[name])
    before = read_turns(document.path)
    assert (sorted(document.read().turns), document.read().is_annotated) == (TURNS, True)
    assert save(document, EDITED).path == document.path

    text, after = document.path.read_text("utf-8-sig"), read_turns(document.path)
    (id,) = (id for id in before if sorted(before[id]) == TURNS)
    assert after | {id: sorted(after[id])} == before | {id: EDITED}
    assert text.count("kept") == FILES[name].count("kept")
    assert [text.count(said) for _, said in SAID] == [1, 1, 1, 1, 0]
    expected = {"first": 0, "second": 1, "third": 2, "fourth": 4}
    assert words(document.path) == {said: EDITED[k] for said, k in expected.items()}

    save(document, TURNS)
    assert document.path.read_bytes() == FILES[name].encode()


@pytest.mark.parametrize("name", FILES)
def test_any_edits_are_saved_in_the_file_itself(tmp_path, name):
    text = FILES[name].replace(GLOSS, "")
    document, rng = opened(tmp_path, name, text), random.Random(0)
    names = ["a", "b", "c", 'Ann, "the" <first>; =1', "=1", "李"]
    for _ in range(15):
        turns = [turn for turn in TURNS if rng.random() < 0.8]
        for _ in range(rng.randrange(1, 6)):
            start = rng.randrange(500, 25000)
            new = Turn(start / 1000, (start + rng.randrange(10, 5000)) / 1000, rng.choice(names))
            if turns and rng.random() < 0.6:
                old = turns.pop(rng.randrange(len(turns)))
                new = old._replace(speaker=new.speaker, end=round(old.end + rng.choice([0, 3]), 3))
            turns.append(new)
        assert save(document, turns).path == document.path, turns
        assert sorted(Document(document.path, Path("talk.wav")).read().turns) == sorted(turns)


def test_only_the_edited_cells_of_a_table_change(tmp_path):
    text = "file;start;end;speaker;Words\r\ntalk.wav;0,12345;2;a;café\r\ntalk.wav;3;4; b;'x'\r\n"
    with pytest.warns(UserWarning, match="read as Windows-1252, which gives 'café'"):
        document = opened(tmp_path, "talk.csv", text, "cp1252")
    save(document, [Turn(0.123, 2.5, "Zoé"), Turn(3, 4, "b"), Turn(5, 6, "b")])
    expected = text.replace("2;a", "2,500;Zoé") + "talk.wav;5,000;6,000;b;\r\n"
    assert document.path.read_bytes() == expected.encode("cp1252")


def test_an_rttm_file_s_other_lines_take_a_new_name_too(tmp_path):
    document = opened(tmp_path, "talk.rttm", FILES["other.rttm"])
    save(document, [turn._replace(speaker=turn.speaker.replace("a", "Ann")) for turn in TURNS])
    expected = re.sub(r"(?m)^(\S+ talk .*) a ", r"\1 Ann ", FILES["other.rttm"])
    assert document.path.read_text() == expected


def test_a_name_that_an_earlier_release_spelled_out_can_be_changed(tmp_path):
    text = (
        "SPKR-INFO talk 1 <NA> <NA> Ann%20Lee unknown Ann_Lee <NA> <NA>\n"
        "SPEAKER talk 1 1.000 2.000 <NA> <NA> Ann_Lee <NA> <NA>\n"
    )
    document = opened(tmp_path, "talk.rttm", text)
    save(document, [Turn(1, 3, "Bo Li")])
    assert read_turns(document.path) == {"talk": [Turn(1, 3, "Bo Li")]}
    assert "Ann" not in document.path.read_text()


def test_people_who_speak_at_the_same_times_keep_their_own_words(tmp_path):
    text = "start,end,speaker,text\n1,2,a,mine\n1,2,b,yours\n3,4,a,again\n5,6,b,too\n"
    document = opened(tmp_path, "talk.csv", text)
    save(document, [Turn(1, 2, "x"), Turn(1, 2, "y"), Turn(3, 4, "y"), Turn(5, 6, "x")])
    assert document.path.read_text() == text.replace(",a,", ",y,").replace(",b,", ",x,")


def test_an_elan_tier_is_renamed_with_what_depends_on_it(tmp_path):
    document = opened(tmp_path, "talk.eaf", eaf(GLOSS))
    save(document, EDITED)
    root = ElementTree.parse(document.path).getroot()
    tiers = [(tier.get("TIER_ID"), tier.get("PARENT_REF")) for tier in root.iter("TIER")]
    assert tiers == [("Zoë Lee", None), ("b", None), ("gloss", "Zoë Lee"), ("c", None)]
    times = [int(slot.get("TIME_VALUE")) for slot in root.iter("TIME_SLOT")]
    ids = [node.get("ANNOTATION_ID") for node in root.iterfind(".//*[@ANNOTATION_ID]")]
    assert (times, len(set(ids))) == (sorted(times), 6)


@pytest.mark.parametrize(
    "first",
    [Turn(1, 4, "b"), Turn(0.25, 4, "a")],
    ids=["a gloss would lose its tier", "it would start before ELAN's clock"],
)
def test_edits_that_the_file_has_no_place_for_are_saved_beside_it(tmp_path, first):
    document = opened(tmp_path, "talk.eaf", eaf(GLOSS))
    version = document.read().digest
    saved = document.save([first, *TURNS[1:3]], version)
    saved = document.save(turns := [first, *TURNS[1:]], saved.version, saved.written)
    assert (saved.version, document.path.read_text()) == (version, eaf(GLOSS))
    assert read_turns(saved.path) == {"talk.copy": turns}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["talk.copy.eaf", "talk.eaf"]
    assert document.newer_copies() == [saved.path]
    assert document.save(turns[:4], version).path.name == "talk.copy.2.eaf"  # Another editor's.


def test_deleting_all_its_turns_does_not_take_over_another_recording(tmp_path):
    document = opened(tmp_path, "all.csv", "id,start,end,speaker\nother,1,2,a\ntalk,3,4,b\n")
    save(document, [])
    assert document.read().turns == []
    save(document, [Turn(5, 6, "c")])
    assert read_turns(document.path) == {"other": [Turn(1, 2, "a")], "talk": [Turn(5, 6, "c")]}
