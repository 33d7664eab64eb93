import itertools

import numpy as np
import pytest
from scipy.signal import lfilter, resample_poly

import pycasp
from pycasp import GMM, PyCASPWarning, Turn
from pycasp_apps.diarization import Errors, clustering, der, diarize

RATE = 16000


def speakers_of(turns):
    return list(dict.fromkeys(turn.speaker for turn in turns))


def voices(conversation, *names):
    """The turns of some of the demo's speakers, each with a little of the pause on either side."""
    samples, turns = conversation
    spans = [(start - 0.15, end + 0.15) for start, end, speaker in turns if speaker in names]
    return np.concatenate([samples[int(start * RATE) : int(end * RATE)] for start, end in spans])


@pytest.mark.large
def test_the_demo_s_three_voices_are_found_on_every_back_end(backend, conversation):
    samples, reference = conversation
    turns = diarize(samples, rate=RATE)
    assert speakers_of(turns) == ["speaker_1", "speaker_2", "speaker_3"]
    assert der(reference, turns).rate < 0.01
    assert all(a.end <= b.start for a, b in itertools.pairwise(turns))
    assert min(turn.end - turn.start for turn in turns) > 0.5


def test_the_assembled_conversations_score_at_most_12_percent(data):
    files = sorted((data / "speech/diarization").glob("assembled_*.opus"))
    assert len(files) == 8
    total = Errors()
    for file in files:
        total += der(pycasp.read_rttm(file.with_suffix(".rttm"))[file.stem], diarize(file))
    assert total.rate <= 0.12


def test_back_ends_agree_to_one_percent_on_real_speech(data, monkeypatch):
    file = data / "speech/diarization/assembled_4spk.opus"
    compiled = diarize(file)
    monkeypatch.setenv("PYCASP_BACKEND", "numpy")
    assert der(compiled, diarize(file), collar=0).rate <= 0.01


@pytest.mark.parametrize("rate", [8000, 44100])
def test_another_rate_gives_the_same_turns(conversation, rate):
    samples, reference = conversation
    assert der(reference, diarize(resample_poly(samples, rate, RATE), rate=rate)).rate < 0.02


def test_loudness_and_sample_type_make_no_difference(conversation):
    samples, reference = conversation
    for form in (samples / 30, (samples * 30000).astype(np.int16), samples + 0.2):
        assert der(reference, diarize(form, rate=RATE)).rate < 0.01


def test_long_silences_leave_the_times_true(conversation):
    samples, reference = conversation
    silence = np.zeros(600 * RATE, np.float32)
    shifted = [Turn(start + 600, end + 600, speaker) for start, end, speaker in reference]
    assert der(shifted, diarize(np.concatenate([silence, samples, silence]), rate=RATE)).rate < 0.01


@pytest.mark.parametrize("names", [["john"], ["ljspeech", "cori"]])
def test_one_voice_gives_one_speaker_and_two_give_two(conversation, names):
    assert len(speakers_of(diarize(voices(conversation, *names), rate=RATE))) == len(names)


@pytest.mark.parametrize("speakers", [1, 2, 3, 5, 20])
def test_a_stated_count_is_obeyed(conversation, speakers):
    assert len(speakers_of(diarize(conversation[0], rate=RATE, speakers=speakers))) == speakers


def test_too_little_speech_for_the_stated_count_is_a_warning(conversation):
    with pytest.warns(PyCASPWarning, match="too little to tell 9 speakers"):
        assert (
            1 <= len(speakers_of(diarize(conversation[0][: 3 * RATE], rate=RATE, speakers=9))) < 9
        )


@pytest.mark.parametrize(
    "sizes", [{"components": 2, "dim": 12, "clusters": 6}, {"components": 8, "dim": 60}], ids=str
)
def test_the_model_s_sizes_can_be_chosen(conversation, monkeypatch, sizes):
    shapes = []
    monkeypatch.setattr(clustering, "GMM", lambda *a, **k: shapes.append(a) or GMM(*a, **k))
    assert diarize(conversation[0], rate=RATE, **sizes)
    assert shapes.count((sizes["components"], sizes["dim"])) == sizes.get("clusters", 16)


@pytest.mark.parametrize(("seconds", "n_speakers"), [(0, 0), (0.01, 0), (0.5, 1), (5, 1)])
def test_a_short_clip_has_at_most_one_speaker(conversation, seconds, n_speakers):
    clip = voices(conversation, "john")[: int(seconds * RATE)]
    assert len(speakers_of(diarize(clip, rate=RATE))) == n_speakers


@pytest.mark.parametrize("kind", ["zeros", "offset", "hiss", "rumble", "hum", "click"])
def test_a_recording_without_speech_has_no_turns(kind):
    noise, t = np.random.default_rng(0).normal(0, 1e-3, 20 * RATE), np.arange(20 * RATE) / RATE
    samples = {
        "zeros": 0 * t,
        "offset": 0 * t + 0.5,
        "hiss": noise * (t > 5),
        "rumble": lfilter([1], [1, -0.995], noise),
        "hum": noise + 0.1 * np.sin(2 * np.pi * 50 * t),
        "click": noise + (t == 10),
    }[kind]
    assert diarize(samples, rate=RATE) == []


def test_pairs_are_ranked_by_their_true_divergence():
    """Between single Gaussians, it has a closed form and the unscented transform is exact."""
    rng = np.random.default_rng(0)
    means, covars = rng.normal(size=(6, 1, 3)), rng.uniform(0.3, 3, (6, 1, 3))

    def divergence(pair):
        p, q = pair
        gap = (means[p] - means[q]) ** 2
        return ((covars[p] + gap) / covars[q] + (covars[q] + gap) / covars[p]).sum()

    models = [GMM(1, 3, ([1], mean, covar)) for mean, covar in zip(means, covars, strict=True)]
    expected = sorted(itertools.combinations(range(6), 2), key=divergence)
    assert clustering._pairs_by_divergence(models) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": np.zeros((RATE, 2))}, "mono samples"),
        ({"source": np.full(RATE, np.nan), "rate": 8000}, "Sample 0 is NaN"),
        ({"source": None}, "must be a path"),
        ({"source": "a.wav"}, "rate goes with samples"),
        ({"rate": None}, "need their rate"),
        ({"speakers": 0}, "speakers must be"),
        ({"dim": 1.5}, "dim must be"),
        ({"speakers": 4, "clusters": 2}, "cannot give 4 speakers"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        diarize(**{"source": np.zeros(RATE), "rate": RATE, **arguments})
