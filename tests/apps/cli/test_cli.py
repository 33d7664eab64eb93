import fcntl
import json
import os
import struct
import subprocess
import sys
import termios

import click
import numpy as np
import pytest
import soundfile

from pycasp import format_rttm, read_rttm
from pycasp_apps.cli import main
from pycasp_apps.diarization import diarize
from support import DEMO, ROOT, command, invoke


@pytest.fixture
def clip(tmp_path, conversation):
    """Writes a few seconds of speech under a name."""

    def write(name):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            soundfile.write(file, conversation[0][:64000], 16000, format="WAV")
        return name

    return write


def ids(rttm):
    return list(dict.fromkeys(line.split()[1] for line in rttm.splitlines()))


def test_diarize_prints_the_rttm_and_nothing_else():
    result = command("diarize", DEMO, "--speakers", 2, "--method", "hmm")
    expected = format_rttm({"conversation": diarize(DEMO, speakers=2, method="hmm")})
    assert (result.returncode, result.stdout, result.stderr) == (0, expected, "")


def test_a_batch_does_its_good_files_and_names_the_others(tmp_path, clip):
    soundfile.write(tmp_path / "silent.wav", np.zeros(320_000), 16000)
    (tmp_path / "junk.wav").write_text("not sound")
    files = ["absent.wav", "junk.wav", "silent.wav", clip("my talk.v2.wav")]
    result = command("diarize", *files, "-o", "out/new", "--method", "hmm", cwd=tmp_path)

    assert (result.returncode, result.stdout) == (1, "")
    absent, junk, silent = result.stderr.splitlines()
    assert absent == "Error: absent.wav: No such file or directory."
    assert junk.startswith("Error: junk.wav is not audio")
    assert silent == "Warning: Found no speech in silent.wav."
    written = {path.name: list(read_rttm(path)) for path in tmp_path.glob("out/new/[!.]*")}
    assert written == {"silent.rttm": [], "my talk.v2.rttm": ["my_talk.v2"]}


def test_silence_and_nan_succeed_with_a_warning_and_no_turns(tmp_path):
    soundfile.write(tmp_path / "nan.wav", np.full(32000, np.nan), 16000, "FLOAT")
    result = command("diarize", tmp_path / "nan.wav")
    assert (result.returncode, result.stdout) == (0, "")
    assert "NaN" in result.stderr
    assert "no speech" in result.stderr


def test_ids_are_single_words_and_never_shared(tmp_path, clip):
    names = ["a/x.wav", "b/x.wav", "y z.wav", "y_z.wav", "Zoë;;\n.wav", os.fsdecode(b"\xff.wav")]
    result = command("diarize", *map(clip, names), cwd=tmp_path)
    assert ids(result.stdout) == ["a_x.wav", "b_x.wav", "y_z.wav", "y_z.wav_", "Zoë___", "_"]


def test_a_transcript_gets_the_speakers_of_its_recording(tmp_path, conversation):
    script = [line.split(": ", 1) for line in DEMO.with_suffix(".txt").read_text().splitlines()]
    segments = [
        {"start": turn.start, "end": turn.end, "text": text}
        for turn, (_, text) in zip(conversation[1], script, strict=True)
    ]
    (tmp_path / "conversation.json").write_text(json.dumps({"segments": segments}))
    result = command("diarize", DEMO, "--transcript", tmp_path, "--format", "txt")

    labels = {"ljspeech": "speaker_1", "john": "speaker_2", "cori": "speaker_3"}
    paragraphs = [text.partition("] ")[2] for text in result.stdout.strip().split("\n\n")]
    assert paragraphs == [f"{labels[name]}: {text}" for name, text in script]


def test_a_terminal_shows_progress_for_a_list_from_standard_input(tmp_path, clip):
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with os.fdopen(screen, "rb", buffering=0) as shown:
        result = subprocess.run(
            [sys.executable, "-m", "pycasp_apps", "diarize", "--files-from", "-"],
            input=f"{clip('a.wav')}\r\n{clip('-b.wav')}\r\n".encode("utf-16"),
            stdout=subprocess.PIPE,
            stderr=terminal,
            cwd=tmp_path,
        )
        os.close(terminal)
        assert b"0/2" in shown.read(4096)
    assert (result.returncode, ids(result.stdout.decode())) == (0, ["a", "-b"])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["diarize"], 2, "Missing argument"),
        (["diarize", DEMO, "--speakers", 0], 2, "--speakers"),
        (["diarize", DEMO, "-o", "typo.yaml"], 2, "is a file"),
        (["diarize", "--live", "--method", "thesis"], 2, "cannot run live"),
        (["diarize", "."], 1, "no audio, video or feature files in the folder"),
        (["diarize", DEMO, "--backend", "opnmp"], 2, "Did you mean 'openmp'"),
        (["diarize", DEMO, "--backend", "cuda"], 1, "CUDA"),
        (["diarize", DEMO, "--config", "typo.yaml"], 1, "Did you mean 'threads'"),
        (["info", "--config", "absent.yaml"], 1, "absent.yaml"),
        (["der", "absent.rttm", "absent.rttm"], 1, "absent.rttm: No such file"),
        (["der", DEMO, DEMO], 1, "not UTF-8 text"),
    ],
)
def test_a_user_s_error_gets_a_message_and_a_status(tmp_path, arguments, status, message):
    (tmp_path / "typo.yaml").write_text("treads: 2")
    result = invoke(*arguments, cwd=tmp_path)
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr


def test_info_shows_what_the_options_select_on_either_side_of_the_subcommand():
    def info(*arguments, **variables):
        lines = command(*arguments, **variables).stdout.splitlines()
        return {line[:15].strip(): line[15:] for line in lines}

    config = ROOT / "configs/numpy.yaml"
    default = info("info")
    assert default["back end"] == "openmp (chosen by auto)"
    assert default["cache"].startswith(os.environ["PYCASP_CACHE_DIR"])
    assert info("--config", config, "info")["back end"] == "numpy"
    assert info("info", "--config", config)["configuration"] == str(config)
    assert info("info", "--backend", "openmp", PYCASP_BACKEND="numpy")["back end"] == "openmp"


def commands_below(group, *path):
    for name, each in group.commands.items():
        yield (*path, name), each
        if isinstance(each, click.Group):
            yield from commands_below(each, *path, name)


def test_help_lists_every_command_with_its_whole_summary_and_explains_every_option():
    commands = dict(commands_below(main))
    assert ("verify", "enroll") in commands
    for path, each in commands.items():
        summary = " ".join(each.help.split("\n\n")[0].split())
        assert f"{path[-1]} {summary}" in " ".join(invoke(*path[:-1], "--help").stdout.split())
        assert all(option.help for option in each.params if isinstance(option, click.Option)), path


@pytest.mark.parametrize("name", ["diarize", "denoise", "stats", "convert", "cut", "der"])
def test_only_a_command_that_runs_kernels_offers_a_back_end(name):
    assert ("--backend" in invoke(name, "--help").stdout) == (name in ("diarize", "denoise"))
