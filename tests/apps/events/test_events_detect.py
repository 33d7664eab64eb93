"""Trained detectors: their answers and their timelines."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import resample_poly

import pycasp
from events_support import KINDS, RATE, embedder, labelled, sound, story, videos, write
from pycasp_apps.events import Detector, Index, augmentation, training
from pycasp_apps.events.augmentation import background_pieces
from pycasp_apps.events.classifier import Calibration, candidates
from pycasp_apps.events.novelty import Exemplars
from support import ROOT


def train_briefly(labels, minutes):
    """With so many minutes of degraded copies in all, and only some of the shipped negatives."""
    every, some = augmentation.negatives_for(None), slice(None, None, 4)
    fewer = every._replace(pieces=every.pieces[some], kinds=every.kinds[some])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "_MAX_HOURS", minutes / 60)
        patch.setattr(augmentation, "negatives_for", lambda network: fewer)
        return Detector.train(labels)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return train_briefly(labelled(tmp_path_factory.mktemp("clips")), minutes=3)


def labels(events):
    return [event.label for event in events]


def test_new_clips_get_their_labels_at_any_volume_and_other_sound_gets_none(detector):
    assert (detector.labels, detector.accuracy) == (KINDS, 1)
    assert detector.confusion.tolist() == (4 * np.eye(3)).tolist()
    for kind in KINDS:
        (event,) = detector.detect_all(sound(kind, 50) / 300, rate=RATE)
        assert (event.label, event.score > 0.7) == (kind, True)
    hiss = np.append(story(2), np.random.default_rng(0).normal(0, 0.003, 3 * RATE))
    for other in (sound("siren", 0), hiss, *background_pieces("speech")[::12]):
        assert detector.detect(other, rate=RATE).label == "none"
    assert detector.detect(hiss, rate=RATE, miss_rate=0).label in KINDS
    with pytest.warns(pycasp.PyCASPWarning, match="silent"):
        assert detector.detect(story(2), rate=RATE).label == "none"


def test_a_sound_unlike_the_labels_clips_loses_evidence(detector):
    model = detector._model
    unwary = model.classifier._replace(exemplars=Exemplars.empty())

    def loss(samples):
        description = model.features.describe(samples)
        before, after = (max(candidates(each, description)) for each in (unwary, model.classifier))
        return before.evidence - after.evidence

    swells = sound("hiss", 7, 4) * np.sin(np.arange(4 * RATE) * (5 / RATE), dtype=np.float32) ** 4
    assert 0 <= loss(sound("hiss", 7, 4)) < 0.5 < 1.5 < min(loss(swells), loss(sound("siren", 0)))


@pytest.mark.parametrize(
    ("usual", "n_labels", "least"), [(9, 2, 2.7), (9, 10, 1.66), (2.5, 5, 2.5), (0, 5, 1.38)]
)
def test_the_threshold_rises_against_unknown_kinds_as_far_as_known_ones_allow(
    usual, n_labels, least
):
    fitted = Calibration(np.array([1.0, -2]), np.zeros(1), np.full(50, usual, float))
    assert fitted.wary(n_labels).threshold(None) == pytest.approx(least, abs=0.01)


def test_a_timeline_places_events_with_pauses_and_without(detector):
    events = detector.timeline(story(2, "beep", "hiss", 3, "siren", 2, "knock", 1), rate=RATE)
    assert labels(events) == ["beep", "hiss", "knock"]
    assert_allclose([event[:2] for event in events], [(2, 5), (5, 8), (16, 19)], atol=0.4)


def test_events_overlap_and_are_heard_under_talk(detector):
    samples = story(2, "knock", "knock", "knock", 2) + story(5, "beep", 5) / 5
    events = detector.timeline(samples, rate=RATE)
    assert labels(events) == ["knock", "beep"]
    assert events[0].start < events[1].start < events[1].end < events[0].end
    talk = background_pieces("speech")[:3].ravel()
    events = detector.detect_all(talk + story(2, "hiss", 5, "beep", 2) / 4, rate=RATE)
    assert sorted(labels(events)) == ["beep", "hiss"]


def test_an_index_gives_the_timelines_of_its_videos_without_them(detector, tmp_path):
    files = [
        write(tmp_path / "a.wav", story(1, "beep", 2, "hiss")),
        write(tmp_path / "b.wav", story(2)),
    ]
    (index := Index(tmp_path / "index", create=True)).add(*files)
    expected = detector.timeline(files[0])
    files[0].unlink()
    assert detector.timelines(index) == {str(files[0]): expected, str(files[1]): []}
    assert labels(expected) == ["beep", "hiss"]
    with pytest.warns(pycasp.PyCASPWarning, match="earlier release kept too little"):
        assert detector.timelines(Index(ROOT / "tests/stored/events-2.index")) == {}


def test_one_label_is_enough_and_may_be_speech(tmp_path):
    talk = background_pieces("speech")
    clips = [(write(tmp_path / f"{k}.wav", talk[6 * k]), "talk", k % 2) for k in range(6)]
    detector = train_briefly(videos.write_list(tmp_path / "l.csv", clips), minutes=2)
    assert (detector.labels, detector.confusion.sum(axis=1).tolist()) == (("none", "talk"), [0, 6])
    found = [detector.detect(x, rate=RATE) for x in (talk[3], background_pieces("music")[0])]
    assert labels(found) == ["talk", "none"]


def test_a_network_of_the_users_takes_the_place_of_textures(detector, tmp_path):
    network = embedder(tmp_path / "bands.onnx")
    Detector.train(labelled(tmp_path, 2), features=network).save(tmp_path / "model")
    Index(tmp_path / "index", create=True, features=network)
    network.unlink()  # Both have a copy.
    own, index = Detector.load(tmp_path / "model"), Index(tmp_path / "index")
    assert own._model.classifier.mixed.hidden.shape[0] == 24 + 2
    assert labels(own.detect(sound(kind, 50) / 30, rate=RATE) for kind in KINDS) == list(KINDS)
    index.add(*(tmp_path / kind / "0.wav" for kind in KINDS))
    assert [labels(events) for events in own.timelines(index).values()] == [[k] for k in KINDS]
    assert index.search(sound("hiss", 9), rate=RATE)[0].path.endswith("hiss/0.wav")
    with pytest.raises(ValueError, match="made with different features"):
        detector.timelines(index)
    with pytest.raises(ValueError, match="was made with other features"):
        Index(tmp_path / "index", features=embedder(network, 12))
    with pytest.raises(ValueError, match=r"must take \(batch, samples\) at 16 kHz"):
        Detector.train(tmp_path / "labels.csv", features=embedder(network, shape=["n", 1, 20480]))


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


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_model_of_each_format_opens_and_is_not_taken_in_by_talk(version):
    detector = Detector.load(ROOT / f"tests/stored/events-{version}.model")
    sounds = *(sound(kind, 0) for kind in KINDS), background_pieces("speech")[0]
    assert labels(detector.detect(x, rate=RATE) for x in sounds) == [*KINDS, "none"]


def test_the_folds_are_the_lists_own(tmp_path):
    """A label that is all in one fold cannot be known when that fold is tested."""
    path = labelled(tmp_path, 2)
    path.write_text(path.read_text().replace("knock,1", "knock,0"))
    with pytest.warns(pycasp.PyCASPWarning, match="'knock' are in one fold"):
        right = Detector.train(path, features=embedder(tmp_path / "net.onnx")).confusion.diagonal()
    assert right.tolist() == [2, 2, 0]


@pytest.fixture(scope="module")
def esc_10(data, tmp_path_factory):
    """A detector trained on two folds with the real defaults, and the clips of the third fold."""
    clips, path = videos.clips_of(data / "events"), tmp_path_factory.mktemp("esc") / "labels.csv"
    videos.write_list(path, [clip for clip in clips if clip[2] != "3"])
    return Detector.train(path), sorted(clip[:2] for clip in clips if clip[2] == "3")


@pytest.mark.slow
def test_real_clips_are_named_at_8_khz_too_and_real_talk_and_music_are_not(data, esc_10):
    detector, held_out = esc_10
    assert detector.accuracy >= 0.85  # Of half the clips, tested on the other half.
    sounds = [(pycasp.load_audio(path), label) for path, label in held_out]
    assert np.mean([detector.detect(x, rate=RATE).label == label for x, label in sounds]) >= 0.87
    narrow = [detector.detect(resample_poly(x, 1, 2), rate=8000).label == k for x, k in sounds]
    assert np.mean(narrow) >= 0.8
    for pattern, step in ("music/*/*.opus", 2), ("speech/verification/*/*/*.opus", 10):
        found = labels(map(detector.detect, sorted(data.glob(pattern))[::step]))
        assert found.count("none") >= 0.85 * len(found)


@pytest.mark.slow
def test_search_and_timelines_in_real_mp4_and_webm_under_talk(data, esc_10, tmp_path):
    """Ten videos of four events each, from every second clip of the fold, as loud as the talk."""
    (detector, held_out), rng, truth = esc_10, np.random.default_rng(0), {}
    readers = sorted(data.glob("speech/verification/*/*/*.opus"))[::20]
    talk = [pycasp.load_audio(path, videos.RATE) for path in readers]
    for k in range(10):
        events = [(videos.trimmed(path), label) for path, label in held_out[2 * k :: 20]]
        samples, placed = videos.under(talk, events, rng, 36)
        path = tmp_path / f"{k}.{('mp4', 'webm')[k % 2]}"
        truth[str(videos.write_video(path, samples))] = placed

    (index := Index(tmp_path / "index", create=True)).add(*truth)
    found = detector.timelines(index)
    recall, precision = (
        np.mean([videos.overlaps(event, b[path]) for path in a for event in a[path]])
        for a, b in ((truth, found), (found, truth))
    )
    assert 2 * recall * precision / (recall + precision) >= 0.7
    precisions = [
        videos.average_precision([label in labels(truth[m.path]) for m in index.search(path)])
        for path, label, fold in videos.clips_of(data / "events")[::4]
        if fold != "3"
    ]
    assert np.mean(precisions) > 0.7  # Chance is 0.53.


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_model_of_any_format_answers_the_same_when_saved_again(version, tmp_path):
    old = Detector.load(ROOT / f"tests/stored/events-{version}.model")
    old.save(tmp_path / "new")
    for kind in KINDS:
        event = old.detect(story(kind), rate=RATE)
        assert event.label == kind
        assert Detector.load(tmp_path / "new").detect(story(kind), rate=RATE) == event
