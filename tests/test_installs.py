"""PyCASP in clean environments outside the checkout, on other versions of Python."""

import configparser
import re
import shutil
import subprocess
import sys

import pytest

import pycasp
from onnx_support import segmenter
from pycasp_apps.diarization import der
from support import DEMO, ROOT, find_tests

pytestmark = pytest.mark.installs

DROP_INS = "checks", "mixture", "bayesian", "kmeans", "svc", "svr"
JOBS = """
import pycasp
for runner in ("inline", "local"):
    print(pycasp.map(lambda x: -x, [1], runner=runner))
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What to give pip, by its kind. They are made from a copy, since a build leaves files."""
    copy, built = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("dist")
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, copy, ignore=left_out, dirs_exist_ok=True)
    author = "-c", "user.name=PyCASP", "-c", "user.email="
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message=All"]):
        run("git", *arguments, cwd=copy)
    run(sys.executable, "-m", "build", "--installer=uv", "--outdir", built, cwd=copy)
    (wheel,), (sdist,) = built.glob("*.whl"), built.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{copy.as_uri()}"}


def install(version, folder, *requirements, with_pip=False):
    """The folder of programs in a new environment. uv makes the same one as pip, and sooner."""
    found = shutil.which(f"python{version}")
    assert found, f"Put python{version} on the PATH."
    run(found, "-m", "venv", "--without-pip", "env", cwd=folder)
    python = "--python", "env/bin/python"
    installer = (
        ["pip", *python, "install", "--no-compile"]
        if with_pip
        else ["uv", "pip", "install", *python]
    )
    run(sys.executable, "-m", *installer, *requirements, cwd=folder)
    return folder / "env/bin"


def lowest_versions():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    wanted = setup["options"]["install_requires"] + setup["options.extras_require"]["sklearn"]
    return wanted.replace(">=", "==").split()


@pytest.mark.parametrize(
    ("kind", "version", "more"),
    [
        ("wheel", "3.13", []),
        pytest.param(
            "sdist", "3.10", [*lowest_versions(), "pandas", "pytest"], id="lowest versions"
        ),
        ("git", "3.12", []),
    ],
)
def test_a_plain_install_diarizes_a_file(
    kind, version, more, sources, conversation, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYCASP_SEGMENTATION_MODEL", str(segmenter(tmp_path / "stand-in.onnx")))
    programs = install(version, tmp_path, sources[kind], *more, with_pip=kind == "wheel")
    done = run(programs / "pycasp", "diarize", "--backend", "openmp", DEMO, "-o", ".", cwd=tmp_path)
    # The stand-in has ONNX Runtime run, and the missing model the hub's client.
    (warning,) = done.stderr.splitlines()
    assert "speaker model cannot be downloaded (HF_HUB_OFFLINE is set)" in warning
    (turns,) = pycasp.read_rttm(tmp_path / "conversation.rttm").values()
    assert der(conversation[1], turns).rate < 0.05
    if more:  # Reading files and the drop-ins lean the most on what libraries do.
        tests = find_tests("timestamps", "rttm", "tables", "resume")
        tests += find_tests(*(f"sklearn_{name}" for name in DROP_INS))
        options = "-p", "no:cacheprovider", "-m", "not (simulated or opencl or gpu or large)"
        options += "-k", "not (numpy or separate)"
        run(programs / "pytest", *options, *tests, cwd=tmp_path)

    (packages,) = programs.parent.glob("lib/*/site-packages")
    for base, name in ((ROOT, "pycasp"), (ROOT / "apps", "pycasp_apps")):
        assert (packages / name / "py.typed").exists()
        assert files_in(packages / name) == files_in(base / name)
    shutil.rmtree(tmp_path / "env")


def files_in(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in found if "__pycache__" not in path.parts}


@pytest.mark.parametrize("version", ["3.12", "3.13"])
def test_mrjob_runs_on_the_pythons_that_lack_what_it_imports(version, sources, tmp_path):
    python = install(version, tmp_path, f"{sources['wheel']}[cluster]") / "python"
    done = run(python, "-c", JOBS, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("[-1]\n[-1]\n", "")
    shutil.rmtree(tmp_path / "env")


def test_the_gpu_kit_runs_on_the_simulator_with_no_network(tmp_path):
    run(sys.executable, ROOT / "gpu/make_kit.py", "kit", cwd=tmp_path)
    # A plugin on the machine, which fails under the kit's pytest.
    python = install("3.12", tmp_path, "numpy") / "python"
    (packages,) = python.parent.parent.glob("lib/*/site-packages")
    (plugin := packages / "newer-1.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: newer\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[pytest11]\nnewer = no_such_module\n")
    offline = "unshare", "--map-root-user", "--net", python
    stages = "The back end", "Device arrays"
    run(*offline, "kit/run.py", "--backend", "cuda-sim", "--only", *stages, cwd=tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert "'back end': 'cuda-sim'" in report
    assert re.search(r"^[1-9]\d* passed", report, re.MULTILINE)
