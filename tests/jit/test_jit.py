"""Compiling and caching."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pycasp
from pycasp import GMM, CompilerError, ConfigurationError, PyCASPWarning
from pycasp.jit import cache, compiler
from pycasp.jit.cache import Cache
from pycasp.jit.compiler import Compiler
from pycasp.jit.render import Source
from support import DEMO, ROOT, MockCompiler, command, invoke, python

SOURCE = "#define EXPORT\nEXPORT int answer(void) { return 42; }\n"
FLAGS = ("-shared", "-fPIC")
# The HMM's library is the quickest to build.
DECODE = "import pycasp; print(pycasp.HMM([[0.5, 0.5]] * 2).decode([[0, -1], [-1, 0]]))"
DECODED = "[0 1]\n"


@pytest.fixture
def mock(tmp_path):
    return MockCompiler(tmp_path)


def load(folder, mock, source=SOURCE, flags=FLAGS):
    return Cache(folder).load(
        "answer", Source.of_text(source), Compiler.find(str(mock.path)), flags
    )


@pytest.mark.slow
def test_a_first_diarization_compiles_few_libraries_and_a_second_never(tmp_path, mock, method):
    settings = {"CC": mock.path, "PYCASP_CACHE_DIR": tmp_path / "cache"}
    first = command("diarize", DEMO, "--method", method, **settings)
    first_calls = mock.calls
    second = command("diarize", DEMO, "--method", method, **settings)
    assert 1 <= first_calls <= (10 if method == "neural" else 8)  # A pretrained network takes two.
    assert mock.calls == first_calls
    assert (first.stderr.count("\n"), second.stderr) == (method == "neural", "")
    assert first.stderr.startswith("Compiling for this machine.") or method == "hmm"
    assert first.stdout == second.stdout != ""


def test_threads_that_want_one_library_wait_for_one_build(tmp_path, mock):
    script = "import concurrent.futures as f, pycasp; decode = pycasp.HMM([[1]]).decode\n"
    script += "pycasp.mfcc([0.0], 16000); list(f.ThreadPoolExecutor().map(decode, [[[0]]] * 4))"
    assert python("-c", script, CC=mock.path, PYCASP_CACHE_DIR=tmp_path / "cache").returncode == 0
    assert mock.calls == 2  # The other is the compiler's probe.


def test_the_key_covers_source_flags_compiler_and_processor(tmp_path, mock, monkeypatch):
    def builds(**changes):
        before = mock.calls
        assert load(tmp_path / "cache", mock, **changes).call("answer") == 42
        return mock.calls - before

    assert (builds(), builds()) == (1, 0)
    assert builds(source=SOURCE + "/* more */") == 1
    assert builds(flags=(*FLAGS, "-O1")) == 1
    mock.path.write_text(mock.path.read_text() + "# a new version\n")
    assert (builds(), builds()) == (1, 0)
    monkeypatch.setattr(cache, "this_processor", lambda: compiler.Processor("other", "sse2"))
    assert (builds(), builds()) == (1, 0)
    assert len(Cache(tmp_path / "cache").entries()) == 5


def test_a_processor_is_known_by_its_features_and_not_its_clock(tmp_path, monkeypatch):
    def features(text):
        (tmp_path / "cpuinfo").write_text(text)
        return compiler.this_processor.__wrapped__().features

    monkeypatch.setattr(compiler, "_CPUINFO", tmp_path / "cpuinfo")
    assert features("flags\t: avx2\ncpu MHz\t: 1") == features("flags\t: avx2\ncpu MHz\t: 2")
    assert features("flags\t: avx2") != features("flags\t: avx2 avx512f")
    assert features("Features\t: asimd") != features("Features\t: asimd sve")


def test_the_rendered_source_stays_beside_its_library(tmp_path, monkeypatch):
    monkeypatch.setenv("PYCASP_CACHE_DIR", str(tmp_path / "Zoë's cache"))
    pycasp.KMeans(1, centers=np.zeros((1, 7)), backend="openmp").predict(np.zeros((1, 7)))
    (library,) = tmp_path.glob("Zoë's cache/kmeans-*/kernel.so")
    source = library.with_suffix(".c").read_text()
    assert "in double, for D = 7 features" in source
    assert "${" not in source
    assert "fast-math" not in library.with_name("build.log").read_text()


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 3])


def swap_with_another(entry):
    other = next(path for path in entry.parent.iterdir() if path != entry)
    shutil.copytree(other, entry, dirs_exist_ok=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: cut_short(entry / "kernel.so"),
        lambda entry: cut_short(entry / "kernel.sha256"),
        lambda entry: cut_short(entry / "interface.py"),
        lambda entry: (entry / "kernel.so").unlink(),
        lambda entry: (entry / "kernel.so").unlink() or (entry / "kernel.so").mkdir(),
        lambda entry: [file.write_bytes(b"") for file in entry.iterdir()],
        lambda entry: shutil.rmtree(entry) or entry.write_text("a file"),
        lambda entry: shutil.rmtree(entry) or entry.symlink_to("nowhere"),
        swap_with_another,
    ],
)
def test_a_damaged_entry_is_built_again_once(tmp_path, mock, damage):
    load(tmp_path / "first", mock)
    (name,) = (entry.name for entry in (tmp_path / "first").iterdir())
    load(tmp_path / "first", mock, source=SOURCE.replace("42", "7"))
    shutil.copytree(
        tmp_path / "first", tmp_path / "copy"
    )  # This process has the first ones mapped.
    damage(tmp_path / "copy" / name)
    assert [load(tmp_path / "copy", mock).call("answer") for _ in range(2)] == [42, 42]
    assert mock.calls == 3


def test_folders_may_have_spaces_apostrophes_and_accents(tmp_path, mock):
    cache, temporary, working = folders = [
        tmp_path / f"Zoë's {n}" for n in ("cache", "tmp", "work")
    ]
    for folder in folders:
        folder.mkdir()
    settings = {"CC": mock.path, "PYCASP_CACHE_DIR": cache, "TMPDIR": temporary, "cwd": working}
    for _ in ("built", "loaded"):
        result = python("-c", DECODE, **settings)
        assert (result.stdout, result.stderr, mock.calls) == (DECODED, "", 2)


@pytest.mark.parametrize("home", ["unknown", "unwritable"])
def test_without_a_usable_home_a_private_folder_serves_with_one_warning(tmp_path, home):
    (tmp_path / "file").touch()  # Not even root can write beneath a file.
    no_account = "import pwd; pwd.getpwuid = lambda uid: {}[uid]; "
    result = python(
        "-c", no_account + DECODE,
        HOME=tmp_path / "file" if home == "unwritable" else None, TMPDIR=tmp_path, cwd=tmp_path,
        PYCASP_CACHE_DIR=None, XDG_CACHE_HOME=None, XDG_CONFIG_HOME=None,
    )  # fmt: skip
    assert result.stdout == DECODED, result.stderr
    assert result.stderr.count("Warning") == result.stderr.count("PYCASP_CACHE_DIR") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_cache_can_be_listed_and_cleared_and_other_files_are_left(tmp_path, mock, monkeypatch):
    monkeypatch.setenv("PYCASP_CACHE_DIR", str(folder := tmp_path / "cache"))
    assert invoke("cache", "list").stdout == ""
    library = load(folder, mock)
    with pytest.raises(CompilerError):
        load(folder, mock, source="#error oops\n")
    abandoned, in_use = (folder / f".building-{digit * 32}" for digit in "01")
    for path in (abandoned, in_use, folder / "thesis-draft"):
        path.mkdir()
    os.utime(abandoned, (0, 0))

    listed = invoke("cache", "list").stdout
    assert [name.split("-")[0] for name in re.findall(r"kB .*/(.*)", listed)] == [
        ".building", "answer", "answer"
    ]  # fmt: skip
    assert invoke("cache", "clear").exit_code == 0
    assert sorted(folder.iterdir()) == [in_use, folder / "thesis-draft"]
    assert library.call("answer") == 42


def test_a_full_cache_drops_what_was_unused_longest_and_keeps_notes(tmp_path, mock, monkeypatch):
    def answers():
        sources = [(entry / "kernel.c").read_text() for entry in cache.entries()]
        return sorted(int(re.search(r"return (\d+)", source)[1]) for source in sources)

    cache = Cache(tmp_path / "cache")
    libraries = [load(cache.folder, mock, SOURCE.replace("42", f"{n}")) for n in (10, 11, 12)]
    cache.write_note(note := f"tuning-{'0' * 24}", "{}")
    (mine := cache.folder / "thesis-draft").mkdir()
    for path in cache.folder.iterdir():
        os.utime(path, (0, 0))
    for n in (12, 10):
        load(cache.folder, mock, SOURCE.replace("42", f"{n}"))
    monkeypatch.setattr("pycasp.jit.cache.MAX_BYTES", 2.5 * cache.usage(cache.entries()[0])[1])

    load(cache.folder, mock)
    assert (answers(), cache.read_note(note), mine.exists()) == ([10, 12, 42], "{}", True)
    assert libraries[1].call("answer") == 11  # A program that has it loaded goes on.


@pytest.mark.slow
def test_processes_racing_on_an_empty_cache_leave_one_entry_for_each_kernel(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        results = list(
            pool.map(lambda _: python("-c", DECODE, PYCASP_CACHE_DIR=tmp_path), range(6))
        )
    assert {(result.stdout, result.stderr) for result in results} == {(DECODED, "")}
    assert sorted(entry.name.split("-")[0] for entry in tmp_path.iterdir()) == ["probe", "viterbi"]


def test_a_process_killed_while_compiling_blocks_nobody(tmp_path):
    slow = MockCompiler(tmp_path, before='sleep "${DELAY:-0}"')
    settings = {"CC": str(slow.path), "PYCASP_CACHE_DIR": str(tmp_path / "cache")}
    env = os.environ | settings | {"DELAY": "100"}
    with subprocess.Popen([sys.executable, "-c", DECODE], env=env, start_new_session=True) as child:
        while not slow.calls and child.poll() is None:
            time.sleep(0.02)
        os.killpg(child.pid, signal.SIGKILL)
    result = python("-c", DECODE, **settings)
    assert (result.stdout, result.stderr) == (DECODED, "")


def test_a_folder_whose_library_is_loaded_need_not_be_renamed(tmp_path, mock, monkeypatch):
    """Windows refuses to rename or remove such a folder."""
    loaded, library, rename, remove = set(), compiler.Library, Path.rename, cache._remove

    def refusing(path, to):
        if path in loaded:
            raise PermissionError("The file is being used by another process")
        return rename(path, to)

    with monkeypatch.context() as windows:
        windows.setattr(compiler, "Library", lambda *a: loaded.add(a[0].parent) or library(*a))
        windows.setattr(Path, "rename", refusing)
        windows.setattr(cache, "_remove", lambda path: path in loaded or remove(path))
        assert [load(tmp_path / "cache", mock).call("answer") for _ in range(2)] == [42, 42]
    assert mock.calls == 1
    (left,) = tmp_path.glob("cache/.building-*")
    os.utime(left, (0, 0))
    load(tmp_path / "cache", mock, SOURCE.replace("42", "7"))
    assert not left.exists()


def test_a_failed_build_shows_the_command_and_the_output_and_keeps_the_source(tmp_path, mock):
    with pytest.raises(CompilerError, match=r"(?s)mock-cc -shared.*error.*oops") as caught:
        load(tmp_path / "cache", mock, source="#error oops\n")
    (kept,) = tmp_path.glob("cache/*/kernel.c")
    assert str(kept) in str(caught.value)
    assert Cache(tmp_path / "cache").entries() == []


def test_an_unwritable_cache_gives_one_warning_and_still_works(tmp_path, mock):
    (tmp_path / "file").touch()
    with pytest.warns(PyCASPWarning, match="PYCASP_CACHE_DIR") as caught:
        answers = [load(tmp_path / "file" / "cache", mock).call("answer") for _ in range(2)]
    assert answers == [42, 42]
    assert len(caught) == 1


def test_a_folder_that_forbids_running_code_is_named(tmp_path, mock, monkeypatch):
    def refuse(*_):
        raise OSError("failed to map segment from shared object")

    monkeypatch.setattr("pycasp.jit.compiler.Library", refuse)
    with pytest.raises(CompilerError, match=r"cache: failed to map.*noexec.*PYCASP_CACHE_DIR"):
        load(tmp_path / "cache", mock)
    assert mock.calls == 1


def test_a_kernel_is_never_given_an_array_of_the_wrong_type_or_layout(tmp_path, mock):
    header = (ROOT / "pycasp/templates/openmp/arrays.h.mako").read_text()
    source = header + "EXPORT float last(float_array a) { return a.data[a.rows * a.columns - 1]; }"
    library, array = load(tmp_path, mock, source), np.arange(6, dtype=np.float32).reshape(2, 3)
    assert library.call("last", array) == 5
    for wrong in (array.astype(np.float64), array.T):
        with pytest.raises(TypeError):
            library.call("last", wrong)
    with pytest.raises(TypeError, match=r"array of float16\. Convert it to one of float32"):
        library.call("last", array.astype(np.float16))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32"])
def test_a_kernel_takes_narrow_integers_with_any_number_of_axes(tmp_path, mock, dtype):
    header = (ROOT / "pycasp/templates/openmp/arrays.h.mako").read_text()
    source = header + f"EXPORT int second({dtype}_array a) {{ return a.data[a.columns] * a.rows; }}"
    array = np.arange(24, dtype=dtype).reshape(2, 3, 4)
    assert load(tmp_path, mock, source).call("second", array) == 24


def test_a_key_covers_all_of_a_long_array_and_not_which_objects_are_shared():
    def key(**variables):
        return Source.of_template("openmp/probe.c.mako", variables).key

    a, b = np.zeros((2, 5000))
    b[2500] = 1e-12
    assert key(x=a) != key(x=b)
    assert key(x=a, y=a) == key(x=a.copy(), y=a.copy())
    assert "vector_bits" in key(x=lambda: 0)  # What cannot be pickled goes by the rendered text.


@pytest.mark.parametrize("name", ["fir2", "Conv-1d"])
def test_a_template_of_any_name_is_cleared(tmp_path, mock, name):
    cache = Cache(tmp_path / "cache")
    cache.load(name, Source.of_text(SOURCE), Compiler.find(str(mock.path)), FLAGS)
    assert (cache.clear(), list(cache.folder.iterdir())) == (1, [])


def test_templates_in_template_path_take_the_place_of_ours(tmp_path):
    model = GMM(1, 1, ([1], [[0]], [[1]]), backend="openmp")
    pycasp.configure({"GMM": {"template_path": tmp_path / "mine"}})
    with pytest.raises(ConfigurationError, match="mine, which is not a folder"):
        model.score([[0]])

    name = "openmp/gmm/posteriors.h.mako"
    text = (ROOT / "pycasp/templates" / name).read_text()
    (tmp_path / "mine/openmp/gmm").mkdir(parents=True)
    (tmp_path / "mine" / name).write_text("${no_such_variable}")
    with pytest.raises(CompilerError, match="no_such_variable"):
        model.score([[0]])
    (tmp_path / "mine" / name).write_text(text.replace("vlog(total[v]) - least[v]", "splat(7)"))
    assert model.score([[0]]) == [7]


def test_a_typedef_among_a_kernel_s_parameters_is_explained(tmp_path, mock):
    source = "#define EXPORT\ntypedef float real;\nEXPORT int answer(real x) { return 42; }\n"
    with pytest.raises(CompilerError, match="not typedefs"):
        load(tmp_path / "cache", mock, source)
