"""A transcript whose times lie outside the turns is refused, and an ordinary one is not."""

import io
import json
import random

import numpy as np
import pytest
import soundfile

from pycasp import PyCASPWarning, Turn
from pycasp.io import MediaClock
from pycasp_apps.common.turns import with_clock
from pycasp_apps.transcripts import Transcript


def talk(seconds, seed=0):
    rng, turns, start = random.Random(seed), [], 0.5
    while start < seconds:
        end = start + rng.uniform(1, 7)
        turns.append(Turn(start, end, ("Ann", "Bo")[len(turns) % 2]))
        start = end + rng.uniform(0, 0.5)
    return turns


def segments(turns, time=float):
    return [
        {"start": time(start), "end": time(end), "text": f" {name} makes point number {n}."}
        for n, (start, end, name) in enumerate(turns)
    ]


def speakers(cues, turns, **options):
    return [segment["speaker"] for segment in json.loads(Transcript(cues).label(turns, **options))]


def silence(seconds):
    soundfile.write(file := io.BytesIO(), np.zeros(seconds * 1000), 1000, format="WAV")
    return file


TURNS = talk(100)
NAMES = [turn.speaker for turn in TURNS]


@pytest.mark.parametrize(
    ("seconds", "time", "cause"),
    [
        (100, lambda t: t + 3600, "from 01:00:00.500 .* from 00:00:00.500 .* starts at 01:00:00"),
        (100, lambda t: t + 35990, "timecode that starts at 10:00:00"),
        (15000, lambda t: t + 3600, "timecode that starts at 01:00:00"),
        (100, lambda t: t * 1000, "milliseconds"),
        (4000, lambda t: t * 1000, "milliseconds"),
        (100, lambda t: t + 600, "another recording"),
        (100, lambda t: t + 5000, "another recording"),
    ],
)
def test_times_outside_the_turns_are_refused_with_the_likely_cause(seconds, time, cause):
    turns = talk(seconds)
    with pytest.raises(ValueError, match=cause):
        speakers(segments(turns, time), turns)


def test_the_transcript_of_a_longer_recording_is_refused_by_its_name(tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(segments(talk(600, seed=1))))
    with pytest.raises(ValueError, match=r"other\.json runs .* another recording"):
        Transcript(tmp_path / "other.json").label(TURNS)


def test_the_length_of_the_recording_decides_where_it_is_known():
    with pytest.raises(ValueError, match=r"ends at 00:01:50\.000.* another recording"):
        speakers(segments(talk(600)), TURNS, recording=silence(110))
    with pytest.warns(PyCASPWarning, match="words outside the turns"):
        speakers(segments(talk(600, seed=1)), TURNS, recording=silence(610))


@pytest.mark.parametrize("part", [slice(2), slice(25), slice(50, 75), slice(-25, None)])
def test_turns_for_a_part_of_the_recording_label_that_part(part):
    turns = talk(600)
    with pytest.warns(PyCASPWarning, match="words outside the turns"):
        found = speakers(segments(turns), turns[part])
    assert found[part] == [turn.speaker for turn in turns[part]]


def test_a_transcript_of_only_the_second_hour_is_not_taken_for_a_timecode():
    turns = talk(7200)
    later = [turn for turn in turns if turn.start > 3600]
    assert speakers(segments(later), turns) == [turn.speaker for turn in later]


def test_a_transcript_may_run_a_little_past_the_last_turn():
    assert speakers(segments(talk(125)), TURNS)[: len(TURNS)] == NAMES


def test_words_that_whisper_invents_in_a_long_silence_are_no_obstacle():
    invented = [
        {
            "start": start,
            "end": start + 30,
            "text": (" you", " Thanks for watching!")[start % 7 == 0],
        }
        for start in range(120, 3600, 30)
    ]
    assert speakers(segments(TURNS) + invented, TURNS) == NAMES + NAMES[-1:] * len(invented)


def test_the_phrases_of_the_review_page_survive_any_edit_of_the_turns():
    found = Transcript(segments(TURNS)).phrases([Turn(500, 501, "Cy")])
    assert [part.speaker for part in found] == ["Cy"] * len(TURNS)


def test_the_phrases_survive_deleting_every_turn_of_a_recording_whose_sound_starts_late():
    (clock := MediaClock())._shift(0, 2)
    found = Transcript(segments(TURNS)).phrases(with_clock([], clock))
    assert [start for start, *_ in found] == pytest.approx([turn.start + 2 for turn in TURNS])
