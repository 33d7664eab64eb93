"""Trained detectors: their labels file, their answers and their timelines."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pycasp
from events_support import KINDS, RATE, labelled, sound, story, videos
from pycasp_apps.events import Detector, Index
from pycasp_apps.events.detector import read_labels
from support import ROOT


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return Detector.train(labelled(tmp_path_factory.mktemp("clips"), 8))


def test_new_clips_get_their_labels_at_any_volume_and_strange_sound_gets_none(detector):
    assert (detector.labels, detector.accuracy) == (KINDS, 1)
    assert detector.confusion.tolist() == (8 * np.eye(3)).tolist()
    for kind in KINDS:
        event = detector.detect(sound(kind, 50) / 10, rate=RATE, miss_rate=0)
        assert (event.label, event.score > 0.7) == (kind, True)
    assert detector.detect(sound("siren", 0), rate=RATE).label == "none"
    with pytest.warns(pycasp.PyCASPWarning, match="silent"):
        assert detector.detect(story(2), rate=RATE).label == "none"


def test_a_timeline_places_events_with_pauses_and_without(detector):
    events = detector.timeline(story(2, "beep", "hiss", 3, "siren", 2, "knock", 1), rate=RATE)
    assert [event.label for event in events] == ["beep", "hiss", "knock"]
    assert_allclose([event[:2] for event in events], [(2, 5), (5, 8), (16, 19)], atol=0.4)


def test_a_model_replaces_only_a_model(detector, tmp_path):
    for _ in range(2):
        detector.save(tmp_path / "model")
    answers = (
        d.detect(story("hiss"), rate=RATE) for d in (detector, Detector.load(tmp_path / "model"))
    )
    assert len({*answers}) == 1
    (tmp_path / "labels.csv").write_text("precious")
    with pytest.raises(FileExistsError, match="not an event model"):
        detector.save(tmp_path / "labels.csv")


def test_a_model_of_format_1_opens():
    detector = Detector.load(ROOT / "tests/stored/events-1.model")
    found = [detector.detect(sound(kind, 0), rate=RATE, miss_rate=0).label for kind in KINDS]
    assert found == list(KINDS)


def test_the_folds_are_the_lists_own(tmp_path):
    """A label that is all in one fold cannot be known when that fold is tested."""
    path = labelled(tmp_path)
    path.write_text(path.read_text().replace("knock,1", "knock,0"))
    with pytest.warns(pycasp.PyCASPWarning, match="'knock' are in one fold"):
        right = Detector.train(path).confusion.diagonal()
    assert right.tolist() == [4, 4, 0]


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
    expected = [(tmp_path / "b.wav", "cat", ""), (tmp_path / "deep/a é.wav", "dog", "")]
    for path, *_ in expected:
        path.touch()
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.csv", pytest.fail) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.wav,dog", "line 1: expected a header"),
        ("path,label\na.wav,", "line 2: the label is empty"),
        ("path,label\na.wav,dog\na.wav,cat", "line 3: a.wav has another label or fold on line 2"),
        ("path,label\na,b.wav,dog", "line 2: it has more cells"),
        ('path,label\n"a.wav,dog\nb.wav,cat', "line 2: a quotation mark"),
        ("path,label\na.wav,dog", "line 2: there is no file"),
        ("path,label\na.wav,\x1b[1mdog", "line 2: the label .* has a control character"),
        ("path,label", "lists no clips"),
    ],
)
def test_a_fault_in_the_labels_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Detector.train(tmp_path / "labels.csv")


def test_esc_10_cross_validated_by_its_folds(data):
    detector = Detector.train(data / "events/labels.csv")
    assert detector.confusion.sum() == 240
    assert detector.accuracy >= 0.84


def test_search_and_timelines_in_real_mp4_and_webm(data, tmp_path):
    """Ten videos of four events each, from every second clip of a fold that is not trained on."""
    clips, rng = videos.clips_of(data / "events"), np.random.default_rng(0)
    detector = Detector.train(
        videos.write_list(tmp_path / "labels.csv", [clip for clip in clips if clip[2] != "3"])
    )
    held_out, truth = sorted(clip[:2] for clip in clips if clip[2] == "3"), {}
    for k in range(10):
        events = [(videos.trimmed(path), label) for path, label in held_out[2 * k :: 20]]
        samples, placed = videos.assemble(events, rng, 61)
        path = tmp_path / f"{k}.{('mp4', 'webm')[k % 2]}"
        truth[str(videos.write_video(path, samples))] = placed

    found = {path: detector.timeline(path) for path in truth}
    pairs = [(event, found[path]) for path in truth for event in truth[path]]
    n_named, n_placed = (sum(videos.is_found(*pair, within) for pair in pairs) for within in (5, 1))
    assert n_placed >= 0.75 * len(pairs)  # Recall.
    assert n_placed >= 0.75 * sum(map(len, found.values()))  # Precision.
    assert n_placed >= 0.9 * n_named

    (index := Index(tmp_path / "index", create=True)).add(*truth)
    for k, (path, placed) in enumerate(truth.items()):
        # Another clip from the same recording may come first.
        (match,) = (m for m in index.search(held_out[2 * k][0], top=2) if m.path == path)
        assert any(start < placed[0].end and placed[0].start < end for start, end in match.times)
    precisions = [
        videos.average_precision([label in {e.label for e in truth[m.path]} for m in matches])
        for path, label, fold in clips[::4]
        if fold != "3"
        for matches in [index.search(path)]
    ]
    assert np.mean(precisions) > 0.65  # Chance is 0.53.
