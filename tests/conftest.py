import gc
import os
from pathlib import Path

import pytest
from threadpoolctl import threadpool_limits

import pycasp
from pycasp import backends
from support import DEMO, DEVICES, ROOT, SeparateMemory, python

ORIGINAL_ENVIRONMENT = dict(os.environ)
MODEL_VARIABLES = ["PYCASP_SEGMENTATION_MODEL", "PYCASP_SPEAKER_MODEL", "PYCASP_MODEL_DIR"]


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """Keeps the tests from the user's settings, cache and models. CC stays, to test others."""
    run = tmp_path_factory.getbasetemp()
    run = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run  # The workers share kernels.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("PYCASP_CACHE_DIR", os.environ.get("PYCASP_TEST_CACHE") or str(run / "cache"))
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        patch.setenv("HF_HUB_OFFLINE", "1")  # Only `network_files` reaches the real hub.
        settings = (
            "PYCASP_BACKEND",
            "PYCASP_CONFIG",
            "PYCASP_ENCODING",
            "PYCASP_ASR_MODEL",
            "OMP_NUM_THREADS",
        )
        for name in (*settings, *MODEL_VARIABLES, "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _blas_on_one_thread():
    """Its threads only spin on the tests' small products, for seconds if tests share the cores."""
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture(autouse=True)
def _no_configuration():
    pycasp.configure(None)
    yield
    pycasp.configure(None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [i for i in items if not all(map(i.get_closest_marker, ["simulated", "large"]))]
    for item in items:
        if "data" in item.fixturenames:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk thousands of tests and their libraries.


@pytest.fixture(autouse=True)
def _skip_where_float64_is_lacking(request, monkeypatch):
    """Many GPUs lack it. PoCL does not."""
    on_opencl = request.node.get_closest_marker("opencl")
    if on_opencl and not backends.select("GMM", "opencl").target.has_float64:
        monkeypatch.setattr("pycasp.backends.gpu._no_float64", lambda *_: pytest.skip("No float64"))


@pytest.fixture(params=DEVICES)
def gpu(request, monkeypatch):
    """Runs a test with the simulator, OpenCL and a card in turn as the configured back end."""
    monkeypatch.setenv("PYCASP_BACKEND", request.param)
    return backends.select("GMM")


@pytest.fixture(params=["openmp", "numpy", "separate-memory", *DEVICES])
def backend(request, monkeypatch):
    """Runs a test with each back end as the configured one."""
    if request.param == "separate-memory":
        device = SeparateMemory(backends.select("GMM", "openmp"))
        monkeypatch.setattr(backends, "select", lambda component, name=None: device)
    else:
        monkeypatch.setenv("PYCASP_BACKEND", request.param)
    return backends.select("GMM")


@pytest.fixture(params=["diag", "full"])
def cvtype(request):
    return request.param


@pytest.fixture
def use(monkeypatch):
    """Makes every component run on the back end that it is called with."""
    return lambda backend: monkeypatch.setattr(backends, "select", lambda *_: backend)


@pytest.fixture(scope="session")
def data():
    """The folder of real recordings, which is not in the repository."""
    if "PYCASP_TEST_DATA" not in os.environ:
        pytest.skip("PYCASP_TEST_DATA does not name the folder of real recordings")
    folder = Path(os.environ["PYCASP_TEST_DATA"])
    assert folder.is_dir(), f"PYCASP_TEST_DATA is {folder}, which is not a folder"
    return folder


@pytest.fixture(scope="session")
def network_files():
    """Where the user's own settings find the two models, which are downloaded if need be."""
    result = python(
        ROOT / "tests/fetch_models.py", **dict.fromkeys(os.environ) | ORIGINAL_ENVIRONMENT
    )
    assert result.returncode == 0, result.stderr
    segmentation, speaker = files = result.stdout.splitlines()
    # Or whichever test came first would be told that they are being compiled.
    pycasp.Network(segmentation, precision="int8").prepare((1, 1, 160_000))
    for length in (200, 400, 600):
        pycasp.Network(speaker, precision="int8").prepare((1, length, 80))
    return files


@pytest.fixture
def networks(network_files, monkeypatch):
    """Names the pretrained models, for a test that is marked `models`."""
    for name, path in zip(MODEL_VARIABLES, network_files, strict=False):
        monkeypatch.setenv(name, path)


@pytest.fixture(scope="session")
def _whisper_folder():
    script, settings = (
        ROOT / "tests/fetch_models.py",
        dict.fromkeys(os.environ) | ORIGINAL_ENVIRONMENT,
    )
    result = python(script, "whisper", **settings)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


@pytest.fixture
def whisper(networks, _whisper_folder, monkeypatch):
    """Names the smallest Whisper too, for a test that is marked `models`."""
    monkeypatch.setenv("PYCASP_ASR_MODEL", _whisper_folder)
    return _whisper_folder


@pytest.fixture(params=["hmm", pytest.param("neural", marks=pytest.mark.models)])
def method(request):
    """Runs a test with each of the two main methods of diarization."""
    if request.param == "neural":
        request.getfixturevalue("networks")
    return request.param


@pytest.fixture(scope="session")
def conversation():
    """The demo's samples at 16 kHz, and its true turns."""
    samples = pycasp.load_audio(DEMO)
    samples.flags.writeable = False
    return samples, pycasp.read_rttm(DEMO.with_suffix(".rttm"))["conversation"]


@pytest.fixture(scope="session")
def _browser():
    import browser_support

    with browser_support.chromium() as browser:
        yield browser


@pytest.fixture
def chromium(_browser):
    """For a test that is marked `browser`. No earlier test's page can write to its log."""
    _browser.get("about:blank")
    _browser.get_log("browser")
    return _browser
