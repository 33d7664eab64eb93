"""The scorer, against pyannote.metrics and by hand."""

import tracemalloc

import numpy as np
import pytest
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.diarization import DiarizationErrorRate, JaccardErrorRate

from pycasp import Turn, read_rttm, write_rttm
from pycasp_apps.diarization import Errors, der
from support import invoke

pytestmark = pytest.mark.filterwarnings("ignore:'uem' was approximated")


def annotations(reference, system):
    sides = Annotation(), Annotation()
    for side, turns in zip(sides, (reference, system), strict=True):
        for track, (start, end, speaker) in enumerate(turns):
            side[Segment(start, end), track] = speaker
    return sides


def pyannote(reference, system, collar, skip_overlap, regions):
    sides = annotations(reference, system)
    uem = regions and Timeline([Segment(*region) for region in regions]).support()
    metric = DiarizationErrorRate(collar=2 * collar, skip_overlap=skip_overlap)  # Both sides.
    parts = metric(*sides, uem=uem, detailed=True)
    return [parts[name] for name in ("total", "missed detection", "false alarm", "confusion")]


def random_turns(rng, n_turns):
    """Turns that overlap freely, a speaker's own included."""
    starts, lengths = rng.uniform(0, 100, n_turns).round(2), rng.exponential(3, n_turns).round(2)
    speakers = rng.integers(rng.integers(1, 7), size=n_turns)
    return [Turn(a, a + b, f"s{c}") for a, b, c in zip(starts, lengths, speakers, strict=True)]


@pytest.mark.parametrize("collar", [0, 0.25])
@pytest.mark.parametrize("skip_overlap", [False, True])
@pytest.mark.parametrize("regions", [None, [(5, 40), (30, 50), (70, 200)]])
def test_every_part_agrees_with_pyannote(collar, skip_overlap, regions):
    rng = np.random.default_rng(0)
    for n_guessed in range(0, 25, 3):
        reference, system = random_turns(rng, 25), random_turns(rng, 2 * n_guessed)
        errors = der(reference, system, collar=collar, skip_overlap=skip_overlap, regions=regions)
        expected = pyannote(reference, system, collar, skip_overlap, regions)
        parts = errors.speech, errors.missed, errors.false_alarm, errors.confusion
        assert parts == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("collar", "skip_overlap"), [(0, False), (0.25, False), (0.25, True)])
def test_the_jaccard_error_rate_agrees_with_pyannote_by_recording_and_in_all(collar, skip_overlap):
    rng, total = np.random.default_rng(1), Errors()
    metric = JaccardErrorRate(collar=2 * collar, skip_overlap=skip_overlap)
    for n_guessed in range(0, 25, 3):
        reference, system = random_turns(rng, 25), random_turns(rng, 2 * n_guessed)
        total += (errors := der(reference, system, collar=collar, skip_overlap=skip_overlap))
        assert errors.jaccard == pytest.approx(metric(*annotations(reference, system)), abs=1e-6)
    assert total.jaccard == pytest.approx(abs(metric), abs=1e-6)


def test_the_command_agrees_with_pyannote_on_nist_s_example(data):
    paths = [data / f"formats/rttm/nist_sd_test1.{side}.rttm" for side in ("ref", "sys")]
    speech, *parts = pyannote(*(read_rttm(p)["sd_test1"] for p in paths), 0.25, False, None)
    printed = [float(line.split()[-1][:-1]) for line in invoke("der", *paths).stdout.splitlines()]
    assert printed == pytest.approx(100 * np.array([sum(parts), *parts]) / speech, abs=0.005)


def test_a_small_case_by_hand():
    reference = [Turn(0, 10, "a"), Turn(10, 20, "b")]
    errors = der(reference, [Turn(1, 13, "x"), Turn(13, 22, "y")], collar=0)
    assert errors == Errors(speech=20, missed=1, false_alarm=2, confusion=3)
    assert errors.rate == (errors + errors).rate == 0.3
    assert (der([], []).rate, der([], reference).rate, der(reference, []).rate) == (0, 1, 1)


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(system, *options, uem="a 1 0 5\nb 1 0 40"):
        reference = {"a": [Turn(0, 10, "p")], "b": [Turn(0, 30, "p")]}
        write_rttm(tmp_path / "reference", reference)
        write_rttm(tmp_path / "system", system)
        (tmp_path / "uem").write_text(uem)
        return invoke("der", "reference", "system", "--collar", 0, *options)

    return run


def test_the_command_weighs_recordings_by_their_speech(score):
    system = {"a": [Turn(0, 6, "x"), Turn(6, 10, "y")], "b": [Turn(2, 31, "y")]}
    assert score(system).stdout.splitlines() == [
        "DER           17.50%",
        "missed         5.00%",
        "false alarm    2.50%",
        "confusion     10.00%",
    ]
    assert score(system, "--uem", "uem").stdout.split()[1] == f"{3 / 35:.2%}"


def test_the_command_says_when_recordings_do_not_match(score):
    result = score({"b": [Turn(0, 30, "x")], "c": [Turn(0, 1, "x")]})
    assert result.stdout.split()[1] == "25.00%"
    assert "a is not in system" in result.stderr
    assert "c is not in reference" in result.stderr
    for failed, cause in [
        (score({"c": [Turn(0, 1, "x")]}), "no recording in common"),
        (score({}, "--uem", "uem", uem="a 1 0 5"), "no region for b"),
        (score({}, "--collar", 99), "left to score"),
    ]:
        assert (failed.exit_code, failed.stdout) == (1, "")
        assert cause in failed.stderr


def test_thousands_of_speakers_need_little_memory():
    reference = [Turn(3 * k, 3 * k + 2, f"s{k % 2000}") for k in range(6000)]
    system = [Turn(start + 0.5, end, f"other {who}") for start, end, who in reference]
    der(reference[:1], system[:1])  # For its imports.
    tracemalloc.start()
    try:
        assert der(reference, system, collar=0).rate == 0.25
        assert tracemalloc.get_traced_memory()[1] < 120e6  # One dense table would be 290 MB.
    finally:
        tracemalloc.stop()
