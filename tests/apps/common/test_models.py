"""Getting the pretrained models, from a stand-in for the hub that serves stand-ins for them."""

import contextlib
import hashlib
import http.server
import importlib
import json
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import pycasp
from map_support import recordings
from onnx_support import dense, embedder, segmenter
from pycasp import PyCASPError, PyCASPWarning
from pycasp_apps.common import pretrained
from pycasp_apps.diarization import Models, diarize, load_models
from speech_support import RATE, speakers_of
from support import command, python

# The command, with the stand-ins' hashes pinned in place of the real ones.
PINNED = """
import json, os, sys
from pycasp_apps.common import pretrained as p
pins = json.loads(os.environ["PINS"])
p.MODELS = p.SEGMENTATION, p.SPEAKER = [m._replace(sha256=pins[m.role]) for m in p.MODELS]
p.PROBE_SECONDS = float(os.environ.get("PROBE_SECONDS", 60))
from pycasp_apps.cli import main
main(sys.argv[1:], "pycasp")
"""


class Hub(http.server.ThreadingHTTPServer):
    """`files` maps a role to its bytes, to a status, or to None for no answer at all.

    Like the real one, it offers each file by Xet, and otherwise redirects to a host for storage.
    """

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.closing = files, [], threading.Event()
        self.refusal = lambda verb, token: None
        self.retry_after = "0"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        paths = {f"/{m.repository}/resolve/{m.revision}/{m.filename}": m for m in pretrained.MODELS}
        hub, verb = self.server, "PROBE" if "Range" in self.headers else self.command
        model = paths.get(self.path.removeprefix("/storage"))
        content = hub.files[model.role] if model else 404
        if self.path.startswith("/storage"):
            hub.requests.append((verb, model.role))
            if content is None:
                hub.closing.wait()
            else:
                self.answer(200, {}, content)
        elif status := hub.refusal(verb, self.headers["Authorization"]):
            self.answer(status, {"Retry-After": hub.retry_after})
        elif isinstance(content, int):
            hub.requests.append((verb, self.path))
            self.answer(content, {})
        else:
            headers = {
                "Location": f"http://localhost:{hub.server_port}/storage{self.path}",
                "X-Repo-Commit": model.revision,
                "X-Linked-ETag": f'"{model.sha256}"',
                "X-Linked-Size": len(content or b""),
                "X-Xet-Hash": model.sha256,
                "X-Xet-Refresh-Route": f"http://127.0.0.1:{hub.server_port}/xet",
            }
            self.answer(302, headers)

    do_HEAD = do_GET

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # A probe hangs up.
            self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def files(tmp_path):
    return {
        "segmentation": segmenter(tmp_path / "a.onnx"),
        "speaker": embedder(tmp_path / "b.onnx"),
    }


@pytest.fixture
def hub(files):
    with Hub({role: path.read_bytes() for role, path in files.items()}) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def run(hub, files, tmp_path, conversation):
    recordings(tmp_path, conversation, ["in/a.wav", "in/b.wav"])
    pins = {role: hashlib.sha256(path.read_bytes()).hexdigest() for role, path in files.items()}
    usual = {
        "PINS": json.dumps(pins),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": tmp_path / "hub",
        "HF_HUB_OFFLINE": None,
        "HF_HUB_DISABLE_XET": None,
        "no_proxy": "127.0.0.1,localhost",
    }

    def run(line, **variables):
        result = python("-c", PINNED, *line.split(), cwd=tmp_path, **usual | variables)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture
def constants():
    """The client's settings. Importing it during collection would give it the user's own."""
    return importlib.import_module("huggingface_hub.constants")


@pytest.fixture
def model(hub, constants, tmp_path, monkeypatch):
    """For a program that has imported the hub's client already. Pauses are noted, not made."""
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": False,
        "HF_HUB_DISABLE_TELEMETRY": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    hub.pauses = []
    clock = SimpleNamespace(sleep=hub.pauses.append, monotonic=lambda: sum(hub.pauses))
    monkeypatch.setattr(pretrained, "time", clock)
    return pretrained.SPEAKER._replace(sha256=hashlib.sha256(hub.files["speaker"]).hexdigest())


@pytest.fixture
def named(files, monkeypatch):
    for role, path in files.items():
        monkeypatch.setenv(f"PYCASP_{role.upper()}_MODEL", str(path))
    return files


@pytest.fixture(autouse=True)
def _nothing_announced(monkeypatch):
    monkeypatch.setattr(pretrained, "_announced", set())


def count_speakers(result):
    """The stand-in for the speaker model hears one, and GMMs hear more."""
    return len({line.split()[7] for line in result.stdout.splitlines()})


def test_the_first_run_downloads_both_and_a_later_one_asks_nothing(run, hub):
    first = run("diarize in")
    assert (first.returncode, count_speakers(first)) == (0, 1)
    assert "Downloading the speaker model (28 MB)" in first.stderr
    assert "Warning" not in first.stderr
    assert [role for verb, role in hub.requests if verb == "GET"] == ["segmentation", "speaker"]
    hub.requests.clear()
    second = run("diarize in --method neural")
    assert (second.stdout, second.stderr, hub.requests) == (first.stdout, "", [])


@pytest.mark.slow
def test_a_silent_hub_is_asked_once_in_a_batch_and_hmm_takes_over(run, hub):
    hub.files["segmentation"] = None
    result = run("diarize in --workers 2", PROBE_SECONDS=2)
    assert (result.returncode, result.stdout) == (0, run("diarize in --method hmm").stdout)
    assert hub.requests == [("PROBE", "segmentation")]
    (warning,) = result.stderr.splitlines()
    assert warning.startswith("Warning: Using the hmm method")
    assert "did not answer in 2 s). Run `pycasp models download FOLDER`" in warning


def test_without_the_speaker_model_auto_goes_on_and_neural_stops(run, hub):
    hub.files["speaker"] = 403
    result = run("diarize in")
    assert (result.returncode, result.stderr.count("Warning: Telling voices apart")) == (0, 1)
    assert count_speakers(result) > 1
    result = run("diarize in --method neural")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "Error: The speaker model cannot be downloaded (the hub answered 403)" in result.stderr


def test_the_hub_is_not_asked_offline_nor_when_there_is_no_audio(run, hub, tmp_path):
    assert "(HF_HUB_OFFLINE is set)" in run("diarize in", HF_HUB_OFFLINE=1).stderr
    np.save(tmp_path / "a.npy", np.random.default_rng(0).normal(size=(500, 5)))
    result = run("diarize a.npy absent.wav")
    assert (result.returncode, count_speakers(result), hub.requests) == (1, 1, [])


def test_a_folder_serves_a_closed_site_and_download_mends_it(run, hub, tmp_path):
    assert run("models list").stdout.count("not downloaded") == 2
    _, speaker = run("models download site/models").stdout.split()
    assert len(list((tmp_path / "site/models").iterdir())) == 2
    hub.requests.clear()
    site = {"PYCASP_MODEL_DIR": "site/models"}
    assert run("models list", **site).stdout.count("state   ready") == 2
    assert (count_speakers(run("diarize in", **site)), hub.requests) == (1, [])

    (tmp_path / speaker).write_bytes(b"")
    result = run("diarize in", **site)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"{speaker} is damaged: its hash is wrong. Run `pycasp models download" in result.stderr
    assert run("models download", **site).returncode == 0
    assert (tmp_path / speaker).read_bytes() == hub.files["speaker"]


def test_a_download_with_another_hash_is_never_run_and_can_be_replaced(run, hub, tmp_path):
    good, hub.files["segmentation"] = (
        hub.files["segmentation"],
        segmenter(tmp_path / "c", 1).read_bytes(),
    )
    result = run("diarize in")
    assert (result.returncode, result.stdout) == (1, "")
    assert "onnx/model.onnx is damaged" in result.stderr
    assert run("models download copy").returncode == 1
    assert [path.name[:7] for path in (tmp_path / "copy").iterdir()] == ["speaker"]
    hub.files["segmentation"] = good
    assert Path(run("models download").stdout.split()[0]).read_bytes() == good


def test_xet_is_off_for_our_download_alone(model, hub, constants):
    environment = dict(os.environ)
    assert pretrained.download(model, None).read_bytes() == hub.files["speaker"]
    assert hub.requests == [("PROBE", "speaker"), ("GET", "speaker")]
    assert (constants.HF_HUB_DISABLE_XET, constants.HF_HUB_DISABLE_TELEMETRY) == (False, False)
    assert dict(os.environ) == environment


def test_the_time_limit_covers_the_host_that_stores_the_file(model, hub, monkeypatch):
    monkeypatch.setattr(pretrained, "PROBE_SECONDS", 0.3)
    hub.files["speaker"] = None
    with pytest.raises(pretrained.NotDownloadedError, match=r"did not answer in 0\.3 s"):
        pretrained.load(model)


@pytest.mark.parametrize(
    ("without", "with_it"),
    [(None, 401), (401, None), (429, None)],
    ids=["stale", "private mirror", "shared address"],
)
def test_the_users_token_is_sent_only_if_it_is_needed(model, hub, monkeypatch, without, with_it):
    monkeypatch.setenv("HF_TOKEN", "hf_saved")
    hub.refusal = lambda verb, token: {None: without, "Bearer hf_saved": with_it}[token]
    assert (pretrained.download(model, None).read_bytes(), hub.pauses) == (hub.files["speaker"], [])


@pytest.mark.parametrize("limited", ["PROBE", "HEAD"])
def test_download_sits_out_a_rate_limit(model, hub, limited, monkeypatch):
    pretrained.download(model, None).write_bytes(b"damaged")
    monkeypatch.setenv("HF_TOKEN", "hf_stale")
    monkeypatch.setattr("huggingface_hub.utils._http.time", pretrained.time)
    hub.retry_after = "100"
    hub.refusal = lambda verb, token: 401 if token else 429 * (verb == limited and not hub.pauses)
    assert pretrained.download(model, None).read_bytes() == hub.files["speaker"]
    assert len(hub.pauses) == 1


@pytest.mark.parametrize(("asked", "pauses"), [("0", [1, 2]), ("3", [3]), ("100", [])])
def test_an_ordinary_run_gives_a_rate_limit_four_seconds(model, hub, asked, pauses):
    hub.refusal, hub.retry_after = lambda verb, token: 429, asked
    with pytest.raises(pretrained.NotDownloadedError, match=r"too many requests\)\. Try again"):
        pretrained.load(model)
    assert hub.pauses == pauses


def test_an_unwritable_cache_is_named_and_a_folder_needs_none(model, hub, constants, tmp_path):
    (tmp_path / "file").touch()  # Not even root can write beneath a file.
    constants.HF_HUB_CACHE = str(tmp_path / "file" / "hub")
    message = r"\(cannot write in .*hub: Not a directory\)\. Set HF_HUB_CACHE"
    with pytest.raises(pretrained.NotDownloadedError, match=message):
        pretrained.load(model)
    assert pretrained.download(model, tmp_path / "models").read_bytes() == hub.files["speaker"]


@pytest.mark.parametrize(
    ("role", "spoil", "message"),
    [
        ("speaker", Path.unlink, r"Cannot read .*b\.onnx: No such file.*PYCASP_SPEAKER_MODEL"),
        ("speaker", lambda path: path.write_text("<html>"), r"b\.onnx is damaged"),
        (
            "speaker",
            lambda path: embedder(path, 40),
            r"b\.onnx is not a speaker.*\(None, None, 40\)",
        ),
        ("speaker", segmenter, r"b\.onnx is not a speaker model"),
        ("segmentation", embedder, r"a\.onnx is not a segmentation model"),
        ("segmentation", lambda path: dense(path, np.eye(7, dtype="f4")), r"a\.onnx is not a seg"),
        ("segmentation", lambda path: segmenter(path, np.nan), r"a\.onnx gave NaN"),
    ],
)
def test_a_model_that_the_user_names_is_never_replaced(named, conversation, role, spoil, message):
    clip = conversation[0][: 5 * RATE]
    assert speakers_of(diarize(clip, rate=RATE)) == ["speaker_1"]
    spoil(named[role])
    with pytest.raises(PyCASPError, match=message):
        diarize(clip, rate=RATE)


def test_models_are_named_relative_to_the_configuration(files, tmp_path):
    (tmp_path / "c.yaml").write_text("Segmentation_Model: a.onnx\nspeaker_model: b.onnx\n")
    listed = command("models", "list", "--config", tmp_path / "c.yaml").stdout
    assert all(f"file    {path}\n  state   ready, as named" in listed for path in files.values())


def test_auto_warns_once_and_is_hmm_unasked_for_options_that_only_gmms_have(conversation):
    clip = conversation[0][: 30 * RATE]
    for options in ({"dim": 19}, {"components": 4}, {"clusters": 6}):
        expected = diarize(clip, rate=RATE, method="hmm", **options)
        assert diarize(clip, rate=RATE, **options) == expected
    with pytest.warns(PyCASPWarning, match="Using the hmm method") as caught:
        results = [diarize(clip, rate=RATE, method=method) for method in ("auto", None, "hmm")]
    assert (len(caught), results[0], results[1]) == (1, results[2], results[2])
    with pytest.raises(PyCASPError, match="segmentation model cannot be downloaded"):
        diarize(clip, rate=RATE, method="neural", models=Models(None, None))


@pytest.mark.parametrize("runner", ["inline", "local"])
@pytest.mark.slow
def test_workers_receive_the_models_from_the_caller(
    named, runner, tmp_path, conversation, monkeypatch
):
    paths = recordings(tmp_path, conversation, ["a.wav", "b.wav"])
    expected, loaded = [diarize(path) for path in paths], []

    def load_and_remove(**options):
        loaded.append(load_models(**options))
        for path in named.values():
            path.unlink()
        return loaded[0]

    monkeypatch.setattr("pycasp_apps.diarization.diarizer.load_models", load_and_remove)
    assert pycasp.map(diarize, paths, runner=runner, options={"workers": 2}) == expected
    assert len(loaded) == 1
