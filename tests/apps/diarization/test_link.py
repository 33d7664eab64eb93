"""One label for each person over many recordings, in Python and with `--link`."""

import json
import shutil
import sqlite3
import stat

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

import pycasp
from pycasp import Turn
from pycasp.io import Diarization
from pycasp_apps.common.numerics import unit
from pycasp_apps.common.results import Results
from pycasp_apps.diarization import diarize, link
from pycasp_apps.diarization.series import Series
from pycasp_apps.speech import embed
from pycasp_apps.speech.clustering import Traits, shipped_model, statistics
from speech_support import RATE, speakers_of, voices
from support import ROOT, invoke

with_models = pytest.mark.usefixtures("networks")
DIRECTIONS = unit(np.random.default_rng(0).normal(size=(50, 192)))


def result(*people, seed=0):
    """A diarization in which these people talk in turn, for 20 s each, with made-up voices."""
    rng, ones = np.random.default_rng([seed, *people]), np.ones(10)
    turns = Diarization(Turn(20 * k, 20 * k + 20, f"speaker_{k + 1}") for k in range(len(people)))
    turns.confidences = [0.9] * len(turns)
    for turn, person in zip(turns, people, strict=True):
        voice = DIRECTIONS[person] + 0.3 * unit(rng.normal(size=192))
        vectors = unit(voice + 0.7 * unit(rng.normal(size=(10, 192))))
        traits = Traits(0 * ones, 0.6 * ones, 0.6 * ones, 0.9 * ones, 0.02 * ones)
        rows = statistics(vectors, 2 * ones, 0.9 * ones, traits, shipped_model().nuisances)
        turns.voices[turn.speaker] = rows.sum(axis=0)
    return turns


def labels(results):
    return [" ".join(speakers_of(turns)).replace("person_", "") for turns in results.values()]


def test_each_person_gets_one_label_and_the_results_are_left_as_they_are():
    results = {"a": result(7, 8), "b": result(9, 7), "silent": Diarization(), "c": result(8, 9, 7)}
    linked = link(results)
    assert labels(linked) == ["1 2", "3 1", "", "2 3 1"]
    assert linked["c"].confidences == [0.9] * 3
    assert speakers_of(results["b"]) == ["speaker_1", "speaker_2"]


def test_two_speakers_of_one_recording_are_never_joined():
    assert labels(link({"a": result(7), "b": result(7, 7, seed=1)})) in (["1", "1 2"], ["1", "2 1"])


def test_more_recordings_rename_nobody_and_a_name_spreads_to_earlier_ones():
    linked = link({"b": result(7, 8), "c": result(8, 9)})
    assert labels(link({"a": result(5, 9), **linked})) == ["4 3", "1 2", "2 3"]
    named = result(9, 7).renamed({"speaker_2": "Ann Lee"})
    assert labels(link({"a": result(7, 8), "b": named})) == ["Ann Lee 1", "2 Ann Lee"]


def test_turns_without_voices_are_refused():
    with pytest.raises(ValueError, match="for 'b' has no voices"):
        link({"a": result(7), "b": list(result(7))})
    with pytest.raises(ValueError, match="dictionary of results"):
        link([result(7)])


class Folder:
    """Runs as `--link` does, with made-up voices."""

    def __init__(self, path, **episodes):
        self.path = path
        self.run(**episodes)

    def run(self, model="one", **new):
        series, results = Series(self.path, model), Results(force=False)
        for name, turns in new.items():
            series.put(type(self.path)(f"{name}.rttm"), turns, "recipe", f"sound of {name}")
        series.link(sorted(series.episodes), results)
        for name, episode in series.episodes.items():
            if not results.was_changed(self.path / name):
                text = pycasp.io.format_turns({name.stem: episode.turns}, "rttm")
                results.write(self.path / name, text, "recipe")
        return labels({f: pycasp.read_turns(f)[f.stem] for f in sorted(self.path.glob("*.rttm"))})

    def retype(self, name, old, new):
        (file := self.path / f"{name}.rttm").write_text(file.read_text().replace(old, new))


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path, a=result(7, 8), b=result(8, 7), c=result(9, 7))


def test_names_typed_in_different_files_reach_each_other_and_nothing_else_changes(folder):
    folder.retype("a", "person_1", "Ann")
    folder.retype("b", "person_2", "Bob")
    folder.retype("b", "SPEAKER b 1 0.000 20.000", ";; checked\nSPEAKER b 1 1.500 18.500")
    assert folder.run(d=result(8, 6)) == ["Ann Bob", "Bob Ann", "3 Ann", "Bob 4"]
    assert (folder.path / "b.rttm").read_text().startswith(";; checked\nSPEAKER b 1 1.500 18.500")
    assert folder.run() == ["Ann Bob", "Bob Ann", "3 Ann", "Bob 4"]


def test_a_name_can_be_changed_again_or_swapped_where_it_was_typed(folder):
    folder.retype("a", "person_1", "Ann")
    folder.retype("a", "person_2", "Bob")
    folder.run()
    for old, new in ("Ann", "?"), ("Bob", "Ann"), ("?", "Bob"):
        folder.retype("a", old, new)
    assert folder.run() == ["Bob Ann", "Ann Bob", "3 Bob"]


def test_mending_a_wrong_name_in_one_file_leaves_the_person_who_has_it(folder):
    folder.retype("a", "person_1", "Ann")
    folder.run()
    folder.retype("c", "Ann", "Eve")
    first, second, third = folder.run()
    assert (first, third, second in ("2 Ann", "2 Eve")) == ("Ann 2", "3 Eve", True)


def test_one_name_for_two_people_never_joins_them_within_a_recording(folder):
    folder.retype("a", "person_2", "Ann")
    folder.retype("c", "person_1", "Ann")
    assert folder.run() == ["1 Ann", "Ann 1", "3 Ann"]


def test_a_name_may_be_given_in_another_format_beside_the_result(folder):
    invoke("convert", folder.path / "c.rttm", folder.path / "c.csv", "--rename", "person_1=Zoë Li")
    assert folder.run() == ["Zoë Li 2", "2 Zoë Li", "3 Zoë Li"]


def test_another_model_keeps_the_labels_and_compares_no_old_voice(folder):
    folder.retype("a", "person_1", "Ann")
    folder.run()
    found = folder.run(model="two", a=result(17, 18), d=result(17, 9))
    assert found == ["Ann 2", "2 Ann", "3 Ann", "Ann 4"]


def test_the_voices_are_private_and_damage_is_explained(folder):
    file = folder.path / ".pycasp-voices"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with sqlite3.connect(file) as database:
        database.execute("UPDATE recordings SET facts = '{}'")
    with pytest.raises(ValueError, match="is damaged"):
        folder.run()


def test_format_1_opens(tmp_path):
    shutil.copy(ROOT / "tests/stored/linked-1.voices", tmp_path / ".pycasp-voices")
    first, second = Series(tmp_path, "any").episodes.values()
    assert (first.speakers(), first.typed) == (["Ann", "person_2"], {"Ann"})
    assert second.turns == [Turn(0, 20, "person_2"), Turn(20, 40, "Ann")]
    assert first.turns.embeddings["Ann"] @ second.turns.embeddings["Ann"] > 0.8


def test_stats_adds_up_people_but_not_those_of_folders_that_were_linked_apart(tmp_path):
    for name in "xy":
        (tmp_path / name).mkdir()
        Folder(tmp_path / name, **{f"{name}1": result(7, 8), f"{name}2": result(7)})

    def seconds(*paths):
        rows = json.loads(invoke("stats", *paths, "--total", "--format", "json").stdout)
        return [(row["id"][-3:].strip("/")[-1], row["speaker"], row["seconds"]) for row in rows]

    assert seconds(tmp_path / "x") == [("l", "person_1", 40), ("l", "person_2", 20)]
    assert seconds(tmp_path)[::2] == [("x", "person_1", 40), ("y", "person_1", 40)]


@pytest.fixture
def episodes(conversation, tmp_path):
    """John is in both, with other words in each."""
    (tmp_path / "in").mkdir()
    john, others = (
        voices(conversation, "john"),
        [x for x in speakers_of(conversation[1]) if x != "john"],
    )
    first, second = (voices(conversation, name)[: 12 * RATE] for name in others)
    soundfile.write(tmp_path / "in/a.wav", np.append(john[: 12 * RATE], first), RATE)
    soundfile.write(tmp_path / "in/b.flac", np.append(second, john[-12 * RATE :]), RATE)
    return tmp_path / "in"


@pytest.mark.models
@with_models
def test_embeddings_are_near_those_of_embed_and_are_written_only_on_request(episodes, tmp_path):
    turns = diarize(episodes / "a.wav")
    vectors = np.array([*turns.embeddings.values()])
    assert_allclose(np.linalg.norm(vectors, axis=1), 1, 1e-5)
    john = embed(pycasp.load_audio(episodes / "a.wav")[: 12 * RATE], rate=RATE)
    assert vectors[0] @ john > 0.75 > 0.4 > vectors[1] @ john

    invoke("diarize", episodes / "a.wav", "-o", tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"a.rttm", ".pycasp-results"}
    invoke("diarize", episodes / "a.wav", "-o", tmp_path / "out", "--embeddings")
    with np.load(tmp_path / "out/a.npz") as saved:
        assert saved["speakers"].tolist() == ["speaker_1", "speaker_2"]
        assert_allclose(saved["embeddings"], vectors)


@pytest.mark.models
@with_models
@pytest.mark.parametrize("runner", ["inline", "local", "dask"])
def test_the_command_links_on_any_runner(episodes, runner):
    printed = invoke("diarize", episodes, "--link", "--runner", runner, "--format", "json").stdout
    found = dict.fromkeys((row["id"], row["speaker"]) for row in json.loads(printed))
    assert [*found] == [("a", "person_1"), ("a", "person_2"), ("b", "person_3"), ("b", "person_1")]


@pytest.mark.models
@with_models
def test_the_next_run_spreads_a_name_and_diarizes_only_what_is_new(episodes, tmp_path, monkeypatch):
    from pycasp_apps.speech import neural

    (episodes / "a.wav").rename(tmp_path / "a.wav")
    command = "diarize", episodes, "-o", tmp_path / "out", "--link"
    invoke(*command)
    corrected = (b := tmp_path / "out/b.rttm").read_text().replace("person_2", "John")
    b.write_text(corrected)
    (tmp_path / "a.wav").rename(episodes / "a.wav")

    calls, analyse = [], neural.analyse
    monkeypatch.setattr(neural, "analyse", lambda *given: calls.append(1) or analyse(*given))
    assert "kept for 1 of 2" in invoke(*command).stderr
    assert speakers_of(pycasp.read_turns(tmp_path / "out/a.rttm")["a"]) == ["John", "person_2"]
    assert (b.read_text(), len(calls)) == (corrected, 1)
    written = (tmp_path / "out/a.rttm").stat().st_mtime_ns
    invoke(*command)
    assert ((tmp_path / "out/a.rttm").stat().st_mtime_ns, len(calls)) == (written, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--link", "--method", "hmm"], "--link needs the neural method"),
        (["--link", "-o", "a.rttm"], "Give -o a folder"),
        (["--embeddings"], "Add -o DIR"),
    ],
)
def test_options_that_cannot_work_are_refused(episodes, options, message):
    refused = invoke("diarize", episodes / "a.wav", *options)
    assert (refused.exit_code, message in refused.stderr) == (2, True)
