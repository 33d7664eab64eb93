import contextlib
import math
import re
import sqlite3
from statistics import median_low

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

import pycasp
from onnx_support import embedder
from pycasp import Turn
from pycasp_apps.speech import embed, embeddings
from pycasp_apps.verification import Speakers
from pycasp_apps.verification.gallery import Gallery
from pycasp_apps.verification.store import Tables
from pycasp_apps.verification.verifier import (
    Calibration,
    Embeddings,
    Score,
    Verifier,
    Voiceprint,
    corrected_cosine,
    impostor_quantile,
)
from support import DEMO
from verification_support import (
    CORI,
    JOHN,
    LJSPEECH,
    TURNS,
    demo,
    stored_copy,
    turn,
    without_advice,
    without_the_network,
)

pytestmark = [without_advice, without_the_network]

by_each_method = pytest.mark.parametrize(
    "speakers", ["thesis", pytest.param("neural", marks=pytest.mark.models)], indirect=True
)


@pytest.fixture(scope="module")
def stores():
    return {}


@pytest.fixture
def speakers(request, stores, tmp_path_factory):
    """As a podcaster makes it: the background is an episode, with the hosts in it.

    The tests share one object, which keeps its cohort, and each gets the file as it was made.
    """
    if (method := getattr(request, "param", "thesis")) == "neural":
        request.getfixturevalue("networks")
    if method not in stores:
        path, episode = tmp_path_factory.mktemp("speakers") / "store", demo()[: 54 * 16000]
        made = Speakers.create(path, episode, rate=16000, method=method)
        made.enroll_all(episode, [t for t in TURNS[:6] if t.speaker != "ljspeech"], rate=16000)
        stores[method] = made, path, path.read_bytes()
    made, path, content = stores[method]
    path.write_bytes(content)
    assert made.method == method
    return made


@pytest.fixture
def store(speakers, stores):
    """The path of that store."""
    return stores[speakers.method][1]


@by_each_method
def test_a_speaker_is_accepted_though_their_voice_is_in_the_background(speakers):
    assert speakers.background_voices == 3
    decisions = [speakers.test("john", turn(k), rate=16000) for k in (JOHN, CORI, LJSPEECH)]
    assert [decision.speaker for decision in decisions] == ["john", None, None]
    for decision in decisions:
        assert bool(decision) == decision.accepted == (decision.score > decision.threshold)


@by_each_method
def test_identify_gives_a_name_or_nobody(speakers):
    found = [speakers.identify(turn(k), rate=16000).speaker for k in (JOHN, CORI, LJSPEECH)]
    assert found == ["john", "cori", None]


def test_identify_shares_the_false_accept_rate_among_those_enrolled(speakers):
    clip = turn(JOHN)
    either = speakers.identify(clip, rate=16000, false_accept=0.02)
    assert either == speakers.test("john", clip, rate=16000, false_accept=0.01)
    assert either.threshold > speakers.test("john", clip, rate=16000, false_accept=0.02).threshold


@pytest.mark.parametrize("false_accept", [0, 1, 5, -0.1, math.nan])
def test_a_false_accept_rate_must_be_a_fraction(speakers, false_accept):
    with pytest.raises(ValueError, match="It is a fraction"):
        speakers.identify(turn(JOHN), rate=16000, false_accept=false_accept)


def test_neither_length_nor_loudness_nor_sample_rate_moves_a_score(speakers):
    clip = turn(LJSPEECH)
    expected = pytest.approx(speakers.scores(clip, rate=16000), abs=0.5)  # In deviations.
    assert speakers.scores(np.tile(clip, 25), rate=16000) == expected
    assert speakers.scores(clip / 3, rate=16000) == expected
    assert speakers.scores(resample_poly(clip, 3, 1), rate=48000) == expected


@by_each_method
def test_with_a_and_b_enrolled_a_is_named_and_c_is_unknown(speakers):
    turns = [t._replace(speaker=t.speaker[::-1]) for t in TURNS[6:] if t.speaker != "cori"]
    named = speakers.name_turns(DEMO, turns)
    assert [t.speaker for t in named] == ["john", "unknown_1", "john", "unknown_1"]
    assert [t[:2] for t in named] == [t[:2] for t in turns]


def test_two_who_talk_at_once_are_never_given_one_name(speakers):
    john = [t for t in TURNS if t.speaker == "john"][-2:]
    turns = [john[0]._replace(speaker="a"), john[1]._replace(speaker="b")]
    assert {t.speaker for t in speakers.name_turns(demo(), turns, rate=16000)} == {"john"}
    turns.append(Turn(john[0].end - 0.3, john[0].end, "b"))
    assert {t.speaker for t in speakers.name_turns(demo(), turns, rate=16000)} == {
        "john",
        "unknown_1",
    }


def test_unknown_voices_are_numbered_as_they_first_speak_even_if_too_brief_to_score(speakers):
    turns = [TURNS[LJSPEECH], TURNS[JOHN], Turn(2, 2.1, "cough"), Turn(900, 905, "past the end")]
    named = speakers.name_turns(demo(), turns, rate=16000)
    assert [t.speaker for t in named] == ["unknown_2", "john", "unknown_1", "unknown_3"]
    assert speakers.name_turns(np.zeros(0), [], rate=16000) == []


def test_speech_that_passes_for_someone_else_is_enrolled_with_a_warning(speakers):
    with pytest.warns(pycasp.PyCASPWarning, match="speech of Jack passes for john"):
        speakers.enroll("Jack", turn(JOHN), rate=16000)
    assert speakers.identify(turn(9), rate=16000).speaker in ("Jack", "john")


def verifier_of(n_speakers, margin=0.0, calibration=()):
    """Speaker k's score is about 1,000 times the k-th element of a vector."""
    voiceprints = {
        k: Voiceprint(np.zeros((1, n_speakers + 1)), row, 0, 1e-3, margin, row, 50)
        for k, row in enumerate(np.eye(n_speakers + 1)[:-1])
    }
    return Verifier(None, voiceprints, Calibration(*calibration))


@pytest.mark.parametrize("n_speakers", [2, 3, 4, 7])
@pytest.mark.parametrize("shared", [-9, 9])
def test_what_the_other_speakers_score_too_raises_the_threshold(n_speakers, shared):
    alone = np.random.default_rng(0).normal(shared, size=n_speakers)
    others = [median_low(np.delete(alone, k)) for k in range(n_speakers)]
    verifier = verifier_of(n_speakers, margin=0.5)
    scores = verifier.score_speech(Embeddings(np.append(alone / 1000, [1])[None], 3)).values()
    assert [score.value for score in scores] == pytest.approx(alone, rel=1e-3)
    expected = others if shared > 0 and n_speakers > 2 else [0.5] * n_speakers
    found = [verifier.threshold(score, 0.01) - impostor_quantile(0.01) for score in scores]
    assert found == pytest.approx(expected, rel=1e-3)


def test_a_calibrated_threshold_lets_in_new_strangers_at_the_rate_that_was_asked():
    rng, rates = np.random.default_rng(0), []
    for _ in range(2000):
        calibration = Calibration.fit([Score(x, 1) for x in 5 + rng.random(59)], 0.05)
        rates.append(6 - verifier_of(1, calibration=calibration).threshold(Score(0, 1), 0.05))
    assert np.mean(rates) == pytest.approx(0.05, abs=0.002)  # Three standard errors.


def test_calibration_does_not_cover_a_channel_that_its_trials_lacked():
    verifier = verifier_of(1, calibration=Calibration.fit([Score(1, 0.5)] * 99, 0.01))
    thresholds = [verifier.threshold(Score(0, margin), 0.01) for margin in (0, 0.5, 2)]
    assert thresholds == pytest.approx([1, 1, 2.5])


def test_calibration_is_kept_and_can_be_undone(speakers, store):
    def threshold():
        opened = Speakers(store)
        return opened.test("john", turn(JOHN), rate=16000, false_accept=0.25).threshold

    strangers, before = [(turn(k), ["john", "cori"]) for k in (0, 3)], threshold()
    with pytest.raises(ValueError, match=r"4 nontarget trials cannot show .* Give 100 or more"):
        speakers.calibrate(strangers, rate=16000)
    speakers.calibrate(strangers, rate=16000, false_accept=0.25)
    scores = [s for clip, _ in strangers for s in speakers.scores(clip, rate=16000).values()]
    assert threshold() == pytest.approx(max(scores))
    speakers.calibrate(None)
    assert threshold() == before


def test_a_threshold_that_is_given_decides(speakers):
    score = speakers.scores(turn(CORI), rate=16000)["john"]
    found = [speakers.test("john", turn(CORI), rate=16000, threshold=score + d) for d in (-1, 1)]
    assert found == [("john", score, score - 1), (None, score, score + 1)]
    with pytest.raises(ValueError, match="finite"):
        speakers.identify(turn(CORI), rate=16000, threshold=math.nan)


def test_a_similarity_that_much_speech_does_not_bear_out_counts_for_less():
    speaker, piece = Embeddings(np.array([[1.0, 0]]), 150), np.array([[0.3, 0.95]])
    brief, long = (corrected_cosine(speaker, Embeddings(piece, s), 9) for s in (3, 150))
    assert long < 0.4 < brief


@by_each_method
def test_someone_elses_clip_is_refused_by_its_name_unless_forced_and_can_be_removed(
    speakers, store, tmp_path
):
    soundfile.write(wrong := tmp_path / "wrong.wav", turn(LJSPEECH), 16000)
    soundfile.write(right := tmp_path / "right.wav", turn(JOHN), 16000)
    content, scores = store.read_bytes(), speakers.scores(right)
    with pytest.raises(ValueError, match=r"^\S*wrong.wav does not sound like john in their earl"):
        speakers.enroll("john", right, wrong)
    assert store.read_bytes() == content

    speakers.enroll("john", wrong, force=True)
    assert {clip.source for clip in speakers.clips("john")} == {None, str(wrong)}
    speakers.remove("john", clip=wrong)
    assert speakers.scores(right) == pytest.approx(scores, abs=1e-3)
    assert b"wrong.wav" not in store.read_bytes()
    with pytest.raises(ValueError, match="john has no clips called"):
        speakers.remove("john", clip=wrong)
    speakers.remove("john", clip=speakers.clips("john")[0].id)
    assert list(speakers.enrolled()) == ["cori"]


def test_the_odd_one_among_a_new_speakers_clips_is_named(speakers):
    with pytest.raises(ValueError, match=r"^Clip 1 does not sound like Linda in Clip [23]"):
        speakers.enroll("Linda", turn(CORI), turn(0), turn(3), rate=16000)


@by_each_method
def test_a_clip_with_two_voices_is_refused(speakers):
    both = np.concatenate([turn(LJSPEECH), turn(JOHN)])
    with pytest.raises(ValueError, match="Clip 1 has two voices") as error:
        speakers.enroll("Linda", both, rate=16000)
    second = float(re.search(r"and ([\d.]+) s", str(error.value))[1])
    assert second == pytest.approx(len(turn(LJSPEECH)) / 16000, abs=0.5)
    assert "Linda" not in speakers.enrolled()


def test_names_are_found_as_rttm_has_them_and_anonymous_labels_are_passed_over(speakers):
    speakers.enroll("Ann Lee", demo(), rate=16000, turns=[TURNS[0]._replace(speaker="Ann_Lee")])
    labels = {3: "Ann_Lee", JOHN: "john", CORI: "speaker_2", 9: "unknown_1", 10: "SPEAKER_00"}
    before = speakers.enrolled()
    speakers.enroll_all(
        demo(), [TURNS[k]._replace(speaker=name) for k, name in labels.items()], rate=16000
    )
    after = speakers.enrolled()
    assert [name for name in after if after[name] != before[name]] == ["Ann Lee", "john"]


def test_one_wrong_name_in_the_turns_enrols_nobody(speakers):
    before = speakers.enrolled()
    turns = [TURNS[0]._replace(speaker="Ann"), TURNS[CORI]._replace(speaker="john")]
    with pytest.raises(ValueError, match="where john talks alone, does not sound like john"):
        speakers.enroll_all(demo(), turns, rate=16000)
    assert speakers.enrolled() == before


@pytest.mark.models
@pytest.mark.usefixtures("networks")
def test_embeddings_are_unit_vectors_that_tell_voices_apart(tmp_path):
    soundfile.write(tmp_path / "john.wav", resample_poly(turn(JOHN), 3, 1) / 4, 48000)
    john, same, again, other = (
        embed(tmp_path / "john.wav"),
        *(embed(turn(k), rate=16000) for k in (JOHN, 4, CORI)),
    )
    assert (john.shape, john @ john) == ((192,), pytest.approx(1))
    assert john @ same > 0.98 > john @ again > 0.7 > 0.4 > john @ other
    with pytest.raises(ValueError, match="has no speech"):
        embed(np.zeros(48_000), rate=16000)


@pytest.mark.filterwarnings("ignore:This speech of")
def test_an_earlier_release_s_voiceprint_is_replaced_only_if_its_speech_has_digital_silence(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PYCASP_SPEAKER_MODEL", str(embedder(tmp_path / "model.onnx")))
    path, speech = stored_copy(tmp_path, 3), turn(LJSPEECH)
    with monkeypatch.context() as earlier:
        earlier.setattr(embeddings, "_TRAINING_FLOOR_NATS", 100)
        gated = speech * (np.arange(len(speech)) % 8000 > 1600)
        Speakers(path, method="neural").enroll("Gated", gated, rate=16000, force=True)
    before = Gallery(path, "neural").verifier().voiceprints
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM records WHERE kind = 'Floored'")

    after = (gallery := Gallery(path, "neural")).verifier().voiceprints
    changed = [name for name in after if (after[name].centre != before[name].centre).any()]
    assert (changed, gallery.n_unsaved) == (["Gated"], 1)
    Speakers(path, method="neural").update()
    monkeypatch.setattr(Tables, "clips", None)  # Nobody's speech is read again.
    saved = Gallery(path, "neural").verifier().voiceprints
    assert (saved["Gated"].centre == after["Gated"].centre).all()


def test_enrolling_again_adds_what_is_new(speakers):
    before = speakers.enrolled()["john"]
    speakers.enroll("john", turn(JOHN), rate=16000)
    after = speakers.enrolled()
    assert 5 < after["john"] - before < 11
    speakers.enroll("john", turn(JOHN), rate=16000)
    assert speakers.enrolled() == after


@pytest.mark.filterwarnings("ignore:This speech of")
def test_turns_give_only_the_speech_in_which_their_speaker_is_alone(speakers):
    audio, talk = demo()[: 25 * 16000], Turn(10, 20, "host")
    speakers.enroll("alone", audio, rate=16000, turns=[talk], label="host")
    speakers.enroll("less", audio, rate=16000, turns=[talk, Turn(15, 25, "x")], label="host")
    assert speakers.enrolled()["less"] <= 5 < speakers.enrolled()["alone"]
    with pytest.raises(ValueError, match=r"No turn is labelled 'ann'.*'host'"):
        speakers.enroll("ann", audio, rate=16000, turns=[talk])


@pytest.mark.parametrize("seconds", [0, 0.01, 0.3, 0.5, 1, 5])
@by_each_method
def test_a_short_clip_gets_a_finite_score_or_is_called_too_short(speakers, seconds):
    clip = turn(JOHN)[: int(seconds * 16000)]
    if seconds > 0.5:
        assert math.isfinite(speakers.test("john", clip, rate=16000).score)
    else:
        with pytest.raises(ValueError, match="too short"):
            speakers.test("john", clip, rate=16000)


@pytest.mark.parametrize("level", [0, 1e-3])
def test_silence_and_faint_noise_have_no_speech(speakers, level):
    with pytest.raises(ValueError, match="has no speech"):
        speakers.identify(np.random.default_rng(0).normal(0, level, 80_000), rate=16000)


def test_an_enrolment_that_fails_adds_nothing(tmp_path):
    path = stored_copy(tmp_path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="no speech"):
        Speakers(path).enroll("Zoë", turn(CORI), np.zeros(80_000), rate=16000)
    with pytest.raises(ValueError, match="too short to enrol Ann"):
        Speakers(path).enroll("Ann", turn(LJSPEECH)[:24_000], rate=16000)
    assert path.read_bytes() == before


def test_a_background_needs_enough_speech_and_a_second_voice(tmp_path):
    with pytest.raises(ValueError, match="needs at least 30 s"):
        Speakers.create(tmp_path / "store", turn(0), turn(1), rate=16000)
    john = np.concatenate([turn(k) for k in (1, 4, 6, 9)])
    with pytest.raises(ValueError, match="all one voice"):
        Speakers.create(tmp_path / "store", john, rate=16000)
    assert not any(tmp_path.iterdir())


def test_real_voices_in_one_episode_are_named_in_another(data, tmp_path):
    known, new = (data / f"speech/diarization/assembled_{n}.opus" for n in ("3spk", "8spk"))
    (known_turns,), (new_turns,) = (
        pycasp.read_rttm(path.with_suffix(".rttm")).values() for path in (known, new)
    )
    samples = pycasp.load_audio(known)
    speakers = Speakers.create(tmp_path / "store", samples, rate=16000)
    speakers.enroll_all(samples, known_turns, rate=16000)
    pairs = zip(new_turns, speakers.name_turns(new, new_turns), strict=True)
    named = {(true.speaker, given.speaker) for true, given in pairs if given.speaker[:2] == "ls"}
    assert ("ls1867", "ls1867") in named
    assert all(true == given for true, given in named)
