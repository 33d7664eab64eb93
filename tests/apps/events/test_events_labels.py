"""The ways to say which clips have which label."""

import pytest

import pycasp
from events_support import RATE, story, write
from pycasp.io import TURN_SUFFIXES
from pycasp_apps.events import Detector
from pycasp_apps.events.labels import Clip, Span, read_labels
from pycasp_apps.events.training import cut


def read(*sources):
    return read_labels(sources, pytest.fail)


@pytest.mark.parametrize(
    "text",
    [
        "path,label\ndeep/a é.wav,dog\nb.wav,cat",
        "\ufeffMy clips;;\r\n\r\nLabel;Note;PATH\r\ndog;;deep\\a é.wav\r\n;;\r\ncat;x,y;b.wav\r\n",
        '"path"\t"label"\n"deep/a e\u0301.wav"\t dog \nb.wav\tcat\npath\tlabel\nb.wav\tCat',
    ],
)
def test_labels_read_the_same_however_they_were_saved(tmp_path, text):
    (tmp_path / "deep").mkdir()
    expected = [(tmp_path / "b.wav", "cat"), (tmp_path / "deep/a é.wav", "dog")]
    for path, *_ in expected:
        path.touch()
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert read(tmp_path / "labels.csv") == [Clip(*each) for each in expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.wav,dog", "line 1: expected a header"),
        ("path,label\na.wav,", "line 2: the label is empty"),
        ("path,label\na.wav,dog\na.wav,cat", "line 3: a.wav has another label or fold in .*line 2"),
        ("path,label\na,b.wav,dog", "line 2: it has more cells"),
        ('path,label\n"a.wav,dog\nb.wav,cat', "line 2: a quotation mark"),
        ("path,label\na.wav,dog", "line 2: there is no file"),
        ("path,label\na.wav,\x1b[1mdog", "line 2: the label .* has a control character"),
        ("path,label,start,end\na.wav,dog,3,", "line 2: the end is empty"),
        ("path,label,start,end\na.wav,dog,3,2", "line 2: a clip needs 0 <= start < end"),
        ("path,label,start,end\na.wav,dog,soon,2", "line 2: expected seconds"),
        ("path,label,fold\na.wav,dog,1\nb.wav,dog,", "line 3: the fold is empty"),
        ("path,label", "lists no clips"),
    ],
)
def test_a_fault_in_the_labels_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Detector.train(tmp_path / "labels.csv")


def test_subfolders_are_labels(tmp_path):
    names = "Dog/a.wav", "Dog/deep/b.mp4", "sea waves/c.wav"
    for name in (*names, "loose.wav", "Dog/notes.txt", ".hidden/d.wav"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert read(tmp_path) == [Clip(tmp_path / name, name.split("/")[0]) for name in names]
    with pytest.raises(ValueError, match=r"has no labels\. Put each label's clips in a subfolder"):
        read(tmp_path / "sea waves")


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize("walk", ["walk.wav", "dog/walk.wav"])
def test_a_label_file_among_subfolders_labels_only_its_own_recording(tmp_path, walk):
    touch(tmp_path, "cat/a.wav", "dog/b.wav", walk)
    (tmp_path / walk).with_suffix(".txt").write_text("1\t2\tdog\n")
    assert read(tmp_path) == [
        Clip(tmp_path / "cat/a.wav", "cat"),
        Clip(tmp_path / "dog/b.wav", "dog"),
        Clip(tmp_path / walk, "dog", span=Span(1, 2)),
    ]


def test_a_subfolder_of_pairs_is_no_label_until_it_has_a_recording_without_turns(tmp_path):
    touch(tmp_path, "monday/a.wav", "monday/quiet.wav", "monday/quiet.rttm")
    (tmp_path / "monday/a.txt").write_text("1\t2\tdog\n")
    assert [clip.label for clip in read(tmp_path)] == ["dog"]
    touch(tmp_path, "monday/b.wav")
    with pytest.warns(pycasp.PyCASPWarning, match=r"label 'monday' .* such as b\.wav"):
        assert [clip.label for clip in read(tmp_path)] == ["dog", "monday"]


@pytest.mark.parametrize("format", [*TURN_SUFFIXES, "table"])
def test_turns_and_rows_with_times_label_parts_of_a_recording(tmp_path, format):
    (video := tmp_path / "A walk.mp4").touch()
    file = video.with_suffix(TURN_SUFFIXES.get(format, ".csv"))
    if format == "table":
        rows = "0:01,5;3;dog", "2;60;rain", "1:10;1:12;dog"
        file.write_text("Start;End;Label;Path\n" + "".join(f"{r};A walk.mp4\n" for r in rows))
    else:
        pycasp.write_turns(file, {"A_walk": [(1.5, 3, "dog"), (2, 60, "rain"), (70, 72, "dog")]})
        assert read(tmp_path) == read(file)
    assert read(file) == [
        Clip(video, "dog", "", Span(1.5, 3), ("rain",)),
        Clip(video, "rain", "", Span(2, 60), ("dog",)),
        Clip(video, "dog", "", Span(70, 72)),
    ]


def test_each_part_is_cut_or_else_explained(tmp_path):
    path = write(tmp_path / "a.wav", story(3, "beep", 30))
    spans = Span(3, 5), Span(4, 4.1), None, Span(0, 2), Span(4000, 5000)
    *clips, silent, late = cut((path, spans))
    assert [len(clip) / RATE for clip in clips] == [2, 1, 20]
    assert (str(silent), "It ends at 36.0 s" in str(late)) == ("It is silent.", True)
