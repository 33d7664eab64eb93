"""`transcribe` and its command: first with stand-ins for the networks, and then with Whisper."""

import difflib
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import soundfile

import pycasp
from pycasp import Turn
from pycasp.io import audio
from pycasp_apps.common.pretrained import ModelError
from pycasp_apps.speech.methods import Models
from pycasp_apps.transcripts import models, search, transcribe
from pycasp_apps.transcripts.recognition import CHUNK, Chunk, Word, chunks_of
from speech_support import RATE, opening, speakers_of, voices
from support import DEMO, invoke


def test_chunks_are_full_hold_all_the_speech_and_no_silence_and_end_where_it_is_quiet():
    samples = np.random.default_rng(0).normal(size=200 * RATE).astype(np.float32)
    samples[int(38.5 * RATE) : int(38.8 * RATE)] = 0
    chunks = list(chunks_of(samples, [(60, 150), (1, 11), (21, 50), (25, 26), (199, 205)]))
    assert all(27 * RATE <= chunk.size() <= CHUNK for chunk in chunks[:-1])
    assert 38.5 < chunks[0].spans[-1][1] / RATE < 38.8
    heard = np.zeros(len(samples), int)
    for start, stop in (span for chunk in chunks for span in chunk.spans):
        heard[start:stop] += 1
    edges = np.flatnonzero(np.diff(heard)) + 1
    assert (edges / RATE).tolist() == pytest.approx(
        [0.8, 11.2, 20.8, 50.2, 59.8, 150.2, 198.8], abs=1e-3
    )
    assert list(chunks_of(samples, [])) == []


def test_a_word_goes_back_to_the_stretch_that_holds_most_of_it():
    chunk = Chunk(np.empty(0), [(10 * RATE, 12 * RATE), (50 * RATE, 53 * RATE)])
    spans = [(0.5, 1), (1.8, 2.5), (1.5, 2.1), (3, 3), (4.9, 6)]
    placed = [chunk.placed(Word("a", *span, 1))[1:3] for span in spans]
    assert placed == [(10.5, 11), (50, 50.5), (11.5, 12), (51, 51), (52.9, 53)]


class Parrot:
    """In place of Whisper, it hears a word in each second."""

    def __init__(self):
        self.heard = []

    def checked_language(self, language):
        return language

    def language_of(self, chunks):
        return "xx"

    def words(self, chunks, language, terms, report):
        self.heard.append(terms)
        seconds = (range(chunk.size() // RATE) for chunk in chunks)
        pairs = zip(chunks, seconds, strict=True)
        return [[x.placed(Word(f" w{t}.", t + 0.3, t + 0.7, 0.9)) for t in own] for x, own in pairs]


@pytest.fixture
def parrot(conversation, tmp_path, monkeypatch):
    bird = Parrot()
    monkeypatch.setattr(models, "ready", Path)
    for module in "recognition", "transcriber":
        monkeypatch.setattr(f"pycasp_apps.transcripts.{module}.recogniser", lambda _: bird)
    monkeypatch.setattr(
        "pycasp_apps.diarization.diarizer.load_models", lambda **_: Models(None, None)
    )
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    soundfile.write("in/a.wav", opening(conversation, 3)[0], RATE)
    return bird


def run(line):
    return invoke("transcribe", *shlex.split(line))


def retype(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.mark.parametrize("turns", [None, [Turn(1, 9, "Ann"), Turn(10, 20, "Bob")]])
def test_the_sound_is_decoded_once_and_every_word_has_its_speaker(parrot, turns, monkeypatch):
    calls, real = [], audio._decoded_audio
    monkeypatch.setattr(audio, "_decoded_audio", lambda *given: calls.append(1) or real(*given))
    transcript = transcribe("in/a.wav", turns=turns, vocabulary=["Zoë", "larch"])
    assert (len(calls), parrot.heard) == (1, ["Zoë, larch"])
    assert speakers_of(transcript.words()) == speakers_of(turns or transcript.turns)
    document = json.loads(transcript.export("json"))
    assert document["language"] == "xx"
    assert all(w["speaker"] == s["speaker"] for s in document["segments"] for w in s["words"])


def test_a_folder_gets_words_and_turns_and_a_second_run_recognises_only_what_is_new(parrot):
    assert run("in -o out").exit_code == 0
    assert sorted(x.name for x in Path("out").glob("a.*")) == ["a.json", "a.rttm", "a.txt"]
    assert Path("out/a.txt").read_text() == run("in/a.wav").stdout
    soundfile.write("in/b.wav", np.zeros(RATE), RATE)
    Path("in/c.wav").touch()
    parrot.heard.clear()
    result = run("in -o out --format csv")
    assert (result.exit_code, parrot.heard) == (1, [])
    assert "Found no speech in in/b.wav" in result.stderr
    assert "c.wav" in Path("out/failures.list").read_text()
    assert Path("out/a.csv").read_text().startswith("start,end,speaker,text")
    run("in/a.wav -o out --language de")
    assert len(parrot.heard) == 1


def test_corrected_words_and_turns_reach_every_format_and_are_never_replaced(parrot):
    run("in -o out --format eaf")
    retype("out/a.json", "w1.", "Hello.")
    retype("out/a.rttm", "speaker_1", "Ann")
    corrected = [Path(f"out/a.{ending}").read_bytes() for ending in ("json", "rttm")]
    for _ in range(2):
        assert run("in -o out --language de").exit_code == 0
    assert re.match(r"\[00:0\d\] Ann: w0\. Hello\. ", Path("out/a.txt").read_text())
    assert [Path(f"out/a.{ending}").read_bytes() for ending in ("json", "rttm")] == corrected
    assert [hit.speaker for hit in search("out", "hello")] == ["Ann"]
    retype("out/a.txt", "Hello", "Hullo")
    assert "Keeping out/a.txt" in run("in -o out").stderr
    assert ("Hullo" in Path("out/a.txt").read_text(), len(parrot.heard)) == (True, 1)


def test_turns_beside_the_recording_are_used(parrot):
    pycasp.write_turns("in/a.csv", {"a": [Turn(2, 6, "Ann")]})
    result = run("in/a.wav")
    assert (result.stdout, result.stderr) == (
        "[00:02] Ann: w0. w1. w2. w3.\n",
        "Using the turns in in/a.csv.\n",
    )


@pytest.mark.parametrize("mine", ["out/a.json", "out/a.txt"])
def test_a_file_of_the_user_s_own_stops_the_run_before_any_work(parrot, mine):
    Path("out").mkdir()
    Path(mine).write_text("mine")
    assert (run("in -o out").exit_code, Path(mine).read_text(), parrot.heard) == (2, "mine", [])


def test_the_vocabulary_may_be_saved_by_any_editor(parrot):
    Path("terms.txt").write_text(" Zoë Li \r\n\r\nlarch\r\n", "utf-16")
    assert run("in/a.wav --vocabulary terms.txt -o a.docx").exit_code == 0
    assert (parrot.heard, Path("a.docx").read_bytes()[:2]) == (["Zoë Li, larch"], b"PK")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("in/a.wav --format docx", "cannot be printed"),
        ("in/a.wav b.wav", "Add -o DIR"),
        ("in/a.wav --link", "Add -o DIR"),
        ("in/a.wav -o a.rttm", "but not rttm"),
        ("in/a.wav --model small", "as in openai/whisper-small"),
    ],
)
def test_what_cannot_work_is_refused(parrot, line, message):
    result = run(line)
    assert (result.exit_code > 0, message in result.stderr) == (True, True), result.stderr


def test_a_closed_site_is_told_how_to_get_the_model(tmp_path, monkeypatch):
    with pytest.raises(
        ModelError, match=r"HF_HUB_OFFLINE.*download --asr openai/whisper-small FOLDER"
    ):
        models.ready(models.DEFAULT)
    monkeypatch.setenv("PYCASP_MODEL_DIR", str(tmp_path))
    with pytest.raises(ModelError, match="lacks the model openai/whisper-small"):
        models.ready(models.DEFAULT)


def test_a_folder_with_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ModelError, match="it is of the type bert"):
        models.ready(models.chosen(tmp_path))


def plain(text):
    return re.findall(r"[a-z']+", text.lower())


def share_found(expected, found):
    blocks = difflib.SequenceMatcher(None, expected, found, False).get_matching_blocks()
    return sum(block.size for block in blocks) / max(len(expected), len(found))


def script(name):
    lines = (line.partition(":") for line in DEMO.with_suffix(".txt").read_text().splitlines())
    return plain(" ".join(text for who, _, text in lines if who == name))


@pytest.mark.models
def test_whisper_finds_the_language_and_who_said_what(whisper, conversation):
    steps = []
    transcript = transcribe(DEMO, progress=lambda *step: steps.append(step))
    assert (json.loads(transcript.export("json"))["language"], steps[-1]) == (
        "en",
        ("transcribing", 1),
    )
    for label, name in zip(
        speakers_of(transcript.turns), speakers_of(conversation[1]), strict=True
    ):
        said = "".join(word.text for word in transcript.words() if word.speaker == label)
        assert share_found(script(name), plain(said)) > 0.75
    with pytest.raises(ValueError, match="no language 'german'"):
        transcribe(DEMO, language="german")


@pytest.mark.models
def test_two_microphones_keep_what_is_said_at_once(whisper, conversation):
    john, cori = (voices(conversation, name)[: 20 * RATE] for name in ("john", "cori"))
    channels = np.array([np.pad(john, (0, 14 * RATE)), np.pad(cori, (14 * RATE, 0))])
    transcript = transcribe(channels, rate=RATE, language="EN-gb")
    renamed = transcript.turns.renamed({"speaker_1": "john", "speaker_2": "cori"})
    during = [word for word in transcript.words(renamed) if 14.5 < word.start < 19.5]
    for name in "john", "cori":
        said = plain("".join(word.text for word in during if word.speaker == name))
        assert sum(word in script(name) for word in said) > max(8, 0.7 * len(said))


@pytest.mark.models
def test_silence_noise_and_music_give_no_words(whisper, data):
    noise = np.random.default_rng(0).normal(0, 0.1, 60 * RATE)
    songs = [pycasp.load_audio(file) for file in sorted(data.glob("music/westlund/*.opus"))[:4]]
    for samples in 0 * noise, noise, np.concatenate(songs)[: 60 * RATE]:
        assert transcribe(samples, rate=RATE).words() == []


@pytest.mark.models
def test_a_name_typed_once_reaches_the_linked_transcripts(whisper, conversation, tmp_path):
    (tmp_path / "in").mkdir()
    for name, samples in zip("ab", np.array_split(voices(conversation, "john"), 2), strict=True):
        soundfile.write(tmp_path / f"in/{name}.wav", samples, RATE)
    command = "transcribe", tmp_path / "in", "-o", tmp_path / "out", "--link"
    assert invoke(*command, "--workers", 2).exit_code == 0
    retype(tmp_path / "out/a.rttm", "person_1", "John")
    assert "words that are there for 2 of 2" in invoke(*command).stderr
    assert "] John: " in (tmp_path / "out/b.txt").read_text()
    assert "person_1" not in (tmp_path / "out/b.json").read_text()
