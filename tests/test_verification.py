import math
import shutil
from statistics import median_low

import numpy as np
import pytest
from scipy.signal import resample_poly

import pycasp
from pycasp import Turn
from pycasp_apps.verification import Speakers
from pycasp_apps.verification.voiceprint import Voiceprint, score_all
from support import DEMO
from verification_support import CORI, JOHN, LJSPEECH, TURNS, demo, stored_copy, turn


@pytest.fixture(scope="module")
def episode_store(tmp_path_factory):
    """As a podcaster makes it: the background is an episode, with the hosts in it."""
    path = tmp_path_factory.mktemp("speakers") / "store"
    speakers = Speakers.create(path, demo(), rate=16000)
    for name in ("john", "cori"):
        speakers.enroll(name, demo(), rate=16000, turns=TURNS[:6])
    return path


@pytest.fixture
def speakers(episode_store, tmp_path):
    return Speakers(shutil.copyfile(episode_store, tmp_path / "episode"))


def test_a_speaker_is_accepted_though_their_voice_is_in_the_background(speakers):
    assert speakers.background_voices == 3
    decisions = [speakers.test("john", turn(k), rate=16000) for k in (JOHN, CORI, LJSPEECH)]
    assert [decision.speaker for decision in decisions] == ["john", None, None]
    for decision in decisions:
        assert bool(decision) == decision.accepted == (decision.score > decision.threshold)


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


def test_with_a_and_b_enrolled_a_is_named_and_c_is_unknown(speakers):
    turns = [t._replace(speaker=t.speaker[::-1]) for t in TURNS[6:] if t.speaker != "cori"]
    named = speakers.name_turns(DEMO, turns)
    assert [t.speaker for t in named] == ["john", "unknown_1", "john", "unknown_1"]
    assert [t[:2] for t in named] == [t[:2] for t in turns]


def test_two_who_talk_at_once_are_never_given_one_name(speakers):
    john = [t for t in TURNS if t.speaker == "john"][-2:]
    turns = [john[0]._replace(speaker="a"), john[1]._replace(speaker="b")]
    assert {t.speaker for t in speakers.name_turns(DEMO, turns)} == {"john"}
    turns.append(Turn(john[0].end - 0.3, john[0].end, "b"))
    assert {t.speaker for t in speakers.name_turns(DEMO, turns)} == {"john", "unknown_1"}


def test_unknown_voices_are_numbered_as_they_first_speak_even_if_too_brief_to_score(speakers):
    turns = [TURNS[LJSPEECH], TURNS[JOHN], Turn(2, 2.1, "cough"), Turn(900, 905, "past the end")]
    named = speakers.name_turns(demo(), turns, rate=16000)
    assert [t.speaker for t in named] == ["unknown_2", "john", "unknown_1", "unknown_3"]
    assert speakers.name_turns(np.zeros(0), [], rate=16000) == []


def test_speech_that_passes_for_someone_else_is_enrolled_with_a_warning(speakers):
    with pytest.warns(pycasp.PyCASPWarning, match="speech of Jack passes for john"):
        speakers.enroll("Jack", turn(JOHN), rate=16000)
    assert speakers.identify(turn(9), rate=16000).speaker in ("Jack", "john")


def voiceprint(direction):
    direction = np.array(direction, np.float32)
    return Voiceprint(direction, mean=0, deviation=0.05, centre=direction, n_pieces=50)


@pytest.mark.parametrize("n_speakers", [2, 3, 4, 7])
@pytest.mark.parametrize("shared", [-9, 9])
def test_what_the_other_speakers_score_too_is_taken_off(n_speakers, shared):
    voiceprints = dict(enumerate(map(voiceprint, np.eye(n_speakers))))
    alone = np.random.default_rng(0).normal(shared, size=n_speakers)
    others = [median_low(np.delete(alone, k)) for k in voiceprints]
    expected = alone - others if shared > 0 and n_speakers > 2 else alone
    assert list(score_all(voiceprints, alone[None] * 0.05).values()) == pytest.approx(expected)


def test_a_likeness_that_much_speech_does_not_bear_out_earns_no_name():
    speaker, piece = voiceprint([1, 0]), np.array([[0.3, 0.95]])
    assert speaker.is_borne_out(piece)
    assert not speaker.is_borne_out(piece.repeat(50, axis=0))


def test_enrolling_again_adds_what_is_new(speakers):
    before = speakers.enrolled()["john"]
    speakers.enroll("john", turn(JOHN), rate=16000)
    after = speakers.enrolled()
    assert 5 < after["john"] - before < 11
    speakers.enroll("john", turn(JOHN), rate=16000)
    assert speakers.enrolled() == after


@pytest.mark.filterwarnings("ignore:This speech of")
def test_turns_give_only_the_speech_in_which_their_speaker_is_alone(speakers):
    talk = Turn(10, 20, "host")
    speakers.enroll("alone", demo(), rate=16000, turns=[talk], label="host")
    speakers.enroll("less", demo(), rate=16000, turns=[talk, Turn(15, 25, "x")], label="host")
    assert speakers.enrolled()["less"] <= 5 < speakers.enrolled()["alone"]
    with pytest.raises(ValueError, match=r"No turn is labelled 'ann'.*'host'"):
        speakers.enroll("ann", demo(), rate=16000, turns=[talk])


@pytest.mark.parametrize("seconds", [0, 0.01, 0.3, 0.5, 1, 5])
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
    for name in {t.speaker for t in known_turns}:
        speakers.enroll(name, samples, rate=16000, turns=known_turns)
    pairs = zip(new_turns, speakers.name_turns(new, new_turns), strict=True)
    named = {(true.speaker, given.speaker) for true, given in pairs if given.speaker[:2] == "ls"}
    assert ("ls1867", "ls1867") in named
    assert all(true == given for true, given in named)
