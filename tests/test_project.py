"""The shape of the project: which way imports run, what is public, and that the docs run."""

import ast
import configparser
import functools
import graphlib
import importlib
import inspect
import re
import shutil

import pytest

import pycasp
from events_support import labelled, story, write
from music_support import tune, write_song
from support import DEMO, DEVICES, ROOT, python

# A module may import from its own layer or a lower one.
LAYERS = [
    "errors",
    "limits",
    "deferral",
    "config",
    "jit",
    "backends",
    "io",
    "composition",
    "specializers",
    "gmm",
    "svm",
    "experimental",
    "sklearn",
    "hmmlearn",
]
# An application may import from itself or an earlier one.
APPLICATIONS = [
    "common",
    "speech",
    "denoising",
    "music",
    "verification",
    "diarization",
    "pyannote",
    "events",
    "transcripts",
    "review",
    "cli",
    "__main__",
]
PUBLIC_MODULES = [
    "pycasp",
    "pycasp.gmm",
    "pycasp.hmmlearn",
    "pycasp.io",
    "pycasp.sklearn",
    "pycasp.svm",
    "pycasp_apps.diarization",
    "pycasp_apps.events",
    "pycasp_apps.music",
    "pycasp_apps.pyannote",
    "pycasp_apps.speech",
    "pycasp_apps.transcripts",
    "pycasp_apps.verification",
]


@functools.cache
def imported_names(path):
    """With those inside functions, and each name that is taken from `pycasp` as an attribute."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Import():
                names |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
            case ast.Attribute(ast.Name("pycasp"), name) if not name.startswith("__"):
                names.add(f"pycasp.{name}")
    return names - {"pycasp.__version__"}


def source_modules():
    """Each module's name, and the path of its source."""
    return {
        ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path
        for base, package in ((ROOT, "pycasp"), (ROOT / "apps", "pycasp_apps"))
        for path in (base / package).rglob("*.py")
    }


@pytest.mark.parametrize(("package", "order"), [("pycasp", LAYERS), ("pycasp_apps", APPLICATIONS)])
def test_imports_run_one_way(package, order):
    public = {f"pycasp.{name}" for name in pycasp.__all__ if name not in LAYERS}
    for module, path in source_modules().items():
        if module.startswith(f"{package}."):
            layer = order.index(module.split(".")[1])
            for name in imported_names(path) - public:
                assert package == "pycasp_apps" or not name.startswith("pycasp_apps"), path
                if name.startswith(f"{package}."):
                    assert order.index(name.split(".")[1]) <= layer, f"{path} imports {name}"


def test_no_modules_import_each_other_even_inside_functions():
    modules = source_modules()
    graph = {
        module: {
            name if name in modules else name.rpartition(".")[0] for name in imported_names(path)
        }
        for module, path in modules.items()
    }
    assert "pycasp.config" in graph["pycasp.backends"]
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the modules of a cycle.


def test_applications_use_only_public_names():
    public = {
        f"{module}.{name}"
        for module in PUBLIC_MODULES
        for name in importlib.import_module(module).__all__
    }
    for path in (ROOT / "apps").rglob("*.py"):
        used = {name for name in imported_names(path) if name.startswith("pycasp.")}
        if path.parent.name == "cli":  # It has the commands that show and tune the kernels.
            used = {name for name in used if not name.startswith("pycasp.experimental")}
        assert used <= public, path


def test_no_component_asks_what_kind_of_back_end_it_has():
    asking = re.compile(r"backend\.device|isinstance\([\w.]*target, GPU\)")
    paths = [*(ROOT / "pycasp/specializers").rglob("*.py"), *(ROOT / "pycasp/sklearn").glob("*.py")]
    assert ROOT / "pycasp/specializers/rows.py" in paths
    assert [path for path in paths if asking.search(path.read_text())] == []


NEW_BACKEND = """
from pycasp.backends.numpy_backend import NumPyBackend
class BACKEND(NumPyBackend):
    name = "new-card"
"""
USING_THEM = """
import pycasp.backends
pycasp.configure({"PLDA": {"name_of_backend_to_use": "new-card"}})
print(pycasp.backends.select("PLDA").name, pycasp.backends.select("GMM").name)
print(pycasp.GMM(1, 1, ([1], [[0]], [[1]]), backend="new-card").predict([[0]]))
"""


def test_a_new_component_and_a_new_back_end_need_only_their_own_files(tmp_path):
    package = shutil.copytree(ROOT / "pycasp", tmp_path / "pycasp")
    (package / "specializers/plda").mkdir()
    (package / "specializers/plda/__init__.py").touch()
    (package / "backends/new_card_backend.py").write_text(NEW_BACKEND)
    result = python("-c", USING_THEM, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("new-card openmp\n[0]\n", "")


def test_the_public_names_are_those_in_the_api_page():
    listed = set(re.findall(r"^\| `([\w.]+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    public = set()
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            public.add(f"{module.__name__}.{name}")
            value = getattr(module, name)
            if inspect.isclass(value) and not module.__name__.endswith("learn"):  # Theirs are its.
                members = [*vars(value), *inspect.get_annotations(value)]
                members += getattr(value, "_fields", ())
                public |= {f"{name}.{member}" for member in members if member[0] != "_"}
    assert listed == public


def test_every_package_is_in_the_wheel():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {
        ".".join(path.parent.relative_to(base).parts)
        for base in (ROOT, ROOT / "apps")
        for path in base.glob("pycasp*/**/__init__.py")
    }
    assert set(setup["options"]["packages"].split()) == found


def test_importing_the_package_or_its_command_loads_nothing_heavy(tmp_path):
    script = "import sys, pycasp, pycasp_apps.cli; print(*sys.modules)"
    loaded = python("-c", script, PYCASP_CACHE_DIR=tmp_path).stdout.split()
    assert "pycasp" in loaded
    assert not {"numpy", "scipy", "av", "mako", "cffi"} & set(loaded)
    assert not any(tmp_path.iterdir())


AS_ON_WINDOWS = """
import os, signal, sys
import concurrent.futures.thread, multiprocessing, random, shutil, subprocess, tempfile, uuid
import ctypes, numpy, threadpoolctl  # These look at the platform itself, which is not Windows.
for name in ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"):
    sys.modules[name] = None
for name in "fork getuid killpg register_at_fork sched_getaffinity setsid uname wait4".split():
    delattr(os, name)
del signal.SIGKILL, signal.SIGHUP, signal.SIGPIPE
from pycasp_apps.cli import main
main(["diarize", "--method", "hmm", "--backend", "numpy", sys.argv[1]])
"""


def test_the_numpy_back_end_needs_nothing_that_windows_lacks():
    result = python("-c", AS_ON_WINDOWS, DEMO)
    assert (result.stderr, "speaker_3" in result.stdout) == ("", True)


NEED_MODELS = "linking.md", "pyannote.md"


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.models] * (page.name in NEED_MODELS))
        for page in filter(examples, [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
    ],
    ids=lambda p: p.name,
)
@pytest.mark.slow
def test_the_python_in_the_docs_runs(page, tmp_path, request):
    if page.name in NEED_MODELS:
        request.getfixturevalue("networks")
    for folder in ("demo", "configs"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    if page.name == "music.md":
        for title in ("Dawn", "Rain"):
            write_song(tmp_path / f"Music/Bells - {title}.flac", tune("Bells", ord(title[0])))
    if page.name == "events.md":
        labelled(tmp_path, 2)
        write(tmp_path / "Videos/walk.wav", story("beep", 2, "knock"))
    # With no models at hand, the default method says that it falls back.
    quiet = "-Wignore:Using the hmm method", "-Wignore:Verifying with the thesis method"
    result = python(*quiet, "-c", "\n".join(examples(page)), cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("name", ["numpy", *DEVICES])
def test_the_example_of_a_specializer_runs_on_the_other_back_ends(name, tmp_path):
    script = "\n".join(examples(ROOT / "docs/specializers.md"))
    result = python("-c", script, cwd=tmp_path, PYCASP_BACKEND=name)
    assert (result.returncode, result.stderr) == (0, "")
