"""`pycasp.map`'s journal is never stale and runs nobody's code, and its warnings are its own."""

import contextlib
import hashlib
import os
import pickle
import runpy
import shutil
import sqlite3
import sys
import threading
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import pycasp
from pycasp import Turn
from pycasp.composition.journal import load_data
from support import ROOT, python

OPTIONS = {"resume": "kept"}
SCRIPT = """
import dataclasses, functools, pycasp, helpers

SCALE, WORDS, unused = 2, {"a", "b", "c", "d"}, 1

@dataclasses.dataclass
class Result:
    value: int

    @property
    def more(self):
        return self.value + 10

@functools.cache
def inner(x):
    return x + 100

def work(x, offset=1000):
    import lazy
    print("ran")
    return Result(Result(inner(x)).more * SCALE + offset + len(WORDS) + helpers.f() + lazy.N)

(result,) = pycasp.map(work, [1], options={"resume": "kept"})
assert isinstance(result, Result)
print(result)
"""


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_main(tmp_path, monkeypatch, capsys):
    """Runs main.py in this process, and gives the words that it printed."""

    def run():
        runpy.run_path("main.py", run_name="__main__")
        for name in ("helpers", "lazy"):
            sys.modules.pop(name, None)
        return capsys.readouterr().out.split()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return run


def test_a_result_is_kept_until_any_code_or_constant_behind_it_is_edited(run_main):
    files = {"main.py": SCRIPT, "helpers.py": "def f(): return 7\ndef g(): 1", "lazy.py": "N = 5"}

    def run(name, old, new):
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new, 1))
        return run_main()

    for name, text in files.items():
        Path(name).write_text(text)
    _, first = python("-B", "main.py").stdout.split()  # Another process has other hashes and ids.
    assert run("main.py", "unused = 2, {", "unused =  2, {") == [first]
    assert run("main.py", "def work", "# A comment.\n\ndef work") == [first]
    assert run("helpers.py", "g(): 1", "g(): 2") == [first]
    seen = {first}
    for edit in [
        ("main.py", "* SCALE +", "* SCALE -"),
        ("main.py", "=  2,", "= 3,"),
        ("main.py", "offset=1000", "offset=2000"),
        ("main.py", "x + 100", "x + 200"),
        ("main.py", "value + 10", "value + 20"),
        ("helpers.py", "7", "8"),
        ("lazy.py", "5", "6"),
    ]:
        ran, result = run(*edit)
        assert (ran, result in seen) == ("ran", False), edit
        seen.add(result)


def test_files_count_by_their_content_wherever_an_item_or_a_keyword_names_them():
    def run():
        return pycasp.map(read, [{"in": ["a"]}], options=OPTIONS, model=Path("model"))

    def read(item, model):
        return Path(item["in"][0]).read_text() + model.read_text(), os.urandom(8)

    def put(name, text):
        Path(name).write_text(text)
        os.utime(name, (1, 1))

    put("a", "1")
    put("model", "x")
    first = run()
    os.utime("a")
    assert run() == first
    put("a", "2")
    assert run()[0][0] == "2x"
    put("model", "y")
    assert (last := run())[0][0] == "2y"
    pycasp.configure({"encoding": "windows-1251"})  # Their text may then be read differently.
    assert run() != last


@pytest.mark.parametrize("form", [str, Path, lambda name: {"deep": [(Path(name),)]}])
def test_a_folder_counts_by_all_the_files_below_it(form):
    def read(*_, **__):
        return [path.read_text() for path in sorted(Path("data/a").iterdir())], os.urandom(8)

    def run():
        by_keyword = pycasp.map(read, [1], options=OPTIONS, folder=form("data"))
        return by_keyword + pycasp.map(read, [form("data")], options=OPTIONS)

    Path("data/a").mkdir(parents=True)
    Path("data/a/1").write_text("old")
    assert run() == run()
    Path("data/a/1").write_text("newer")
    assert [texts for texts, _ in run()] == [["newer"]] * 2
    Path("data/a/2").write_text("added")
    assert [texts for texts, _ in run()] == [["newer", "added"]] * 2


def test_a_keyword_s_folder_may_hold_links_the_journal_and_the_function_s_output(tmp_path_factory):
    def run():
        return pycasp.map(work, ["a", "b"], options=OPTIONS, folder=".")

    def work(name, folder):
        Path(folder, f"{name}.out").write_text("output")
        return os.urandom(8)

    Path("link").symlink_to(elsewhere := tmp_path_factory.mktemp("elsewhere"))
    Path("loop").symlink_to(".")
    assert (first := run()) == run()
    (elsewhere / "new").touch()
    assert run() != first


def test_a_keyword_s_file_in_hdfs_counts_by_its_size_and_time(monkeypatch):
    def run():
        return pycasp.map(lambda _, model: os.urandom(8), [1], options=OPTIONS, model="hdfs:///m")

    listing = {"hdfs:///m": (5, 1)}
    monkeypatch.setattr("pycasp.io.files._hdfs_stamps", lambda *_: listing)
    assert (first := run()) == run()
    listing["hdfs:///m"] = 5, 2
    assert run() != first


def test_an_item_that_the_function_changes_is_not_skipped():
    for _ in range(2):
        pycasp.map(list.clear, [item := [1]], options=OPTIONS)
        assert item == []


def test_a_function_s_own_cache_log_and_output_do_not_undo_its_results():
    cache = {}

    def work(pair, log):
        with log.open("a") as file:
            file.write(pair[0])
        return cache.setdefault(pair[0], Path(pair[1]).write_text("out"))

    for names in ("ab", "abc", "abc"):
        pycasp.map(work, [(n, f"{n}.out") for n in names], options=OPTIONS, log=Path("log"))
    assert Path("log").read_text() == "abc"


def test_an_input_that_changes_during_its_turn_is_done_again():
    def read(name):
        text = Path(name).read_text()
        if text == "old":
            Path(name).write_text("newer")
        return text

    Path("a").write_text("old")
    assert [pycasp.map(read, ["a"], options=OPTIONS) for _ in range(2)] == [["old"], ["newer"]]


class Touches:
    def __reduce__(self):
        return os.mkdir, ("touched",)


def message(value):
    return cloudpickle.dumps((value, None, "", (), "node"))


def test_a_journal_that_someone_else_wrote_runs_no_code(monkeypatch, tmp_path):
    def run():
        return pycasp.map(os.urandom, [8], options=OPTIONS)

    first = run()
    with monkeypatch.context() as patch:  # Plain data is taken from anyone.
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
        assert run() == first
    with contextlib.closing(sqlite3.connect("kept")) as database, database:
        database.execute("UPDATE results SET outcome = ?", [message(Touches())])
    assert len(run()[0]) == 8
    assert not Path("touched").exists()


def test_with_no_home_no_key_is_kept_in_the_working_folder(monkeypatch):
    monkeypatch.setattr("platformdirs.user_state_path", lambda *_, **__: Path("~/state"))
    first = pycasp.map(os.urandom, [8], options=OPTIONS)
    assert pycasp.map(os.urandom, [8], options=OPTIONS) == first
    assert list(Path().iterdir()) == [Path("kept")]


def test_data_is_loaded_whole_and_nothing_else_is():
    arrays = [
        np.arange(6.0).reshape(2, 3).T,
        np.array([1, 2], ">i2"),
        np.array(["é"]),
        np.float32(2),
    ]
    plain = [Turn(0, 1, "a"), {1: {2}}, Path("a"), 1j, b"x"]
    loaded, others = load_data(pickle.dumps((arrays, plain), 5))
    assert (repr(loaded), others) == (repr(arrays), plain)
    for value in (Touches(), np.array([None]), print, lambda: 1, np.zeros(1, [("a", "O")])):
        with pytest.raises((LookupError, pickle.UnpicklingError)):
            load_data(cloudpickle.dumps(value))


@pytest.mark.parametrize(("version", "kept"), [(1, "848751ee"), (2, "0a17a50d")])
def test_a_journal_of_each_format_is_resumed(version, kept):
    shutil.copy(ROOT / f"tests/stored/map-{version}.sqlite", "kept")
    for _ in range(2):
        assert pycasp.map(os.urandom, [4], options=OPTIONS) == [bytes.fromhex(kept)]


def format_1(function, item, value):
    """A journal as the first release wrote one, with that release's key."""
    shutil.copy(ROOT / "tests/stored/map-1.sqlite", "kept")
    job = f"{function}".encode() + cloudpickle.dumps(((), []), protocol=5)
    key = hashlib.sha256(job + cloudpickle.dumps((item, [None]), protocol=5)).digest()
    with contextlib.closing(sqlite3.connect("kept")) as database, database:
        database.execute("INSERT INTO done VALUES (?, ?)", [key, message(value)])


@pytest.mark.parametrize(
    ("value", "age", "expected"),
    [("kept", -60, "kept"), ("kept", 60, "new"), (Touches(), -60, "new")],
)
def test_format_1_counts_only_if_it_is_data_and_newer_than_the_function(
    value, age, expected, run_main
):
    Path("main.py").write_text(
        "import pycasp\ndef work(x): return 'new'\n"
        "print(*pycasp.map(work, [1], options={'resume': 'kept'}))"
    )
    format_1("__main__.work", 1, value)
    os.utime("main.py", (0, Path("kept").stat().st_mtime + age))
    assert [run_main() for _ in range(2)] == [[expected]] * 2
    assert not Path("touched").exists()


def test_threads_get_their_own_warnings_and_leave_the_rest_alone():
    """The first to begin is the first to end, which `warnings.catch_warnings` cannot bear."""
    began, ended, found = [threading.Event() for _ in "ab"], threading.Event(), {}

    def work(n):
        began[n].set()
        assert began[1].wait(60)
        assert n == 0 or ended.wait(60)
        warnings.warn(f"from {n}", stacklevel=1)

    def run(n):
        (outcome,) = pycasp.map_outcomes(work, [n])
        found[n] = outcome.error, list(map(str, outcome.warnings))

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        first, second = (threading.Thread(target=run, args=[n]) for n in (0, 1))
        first.start()
        began[0].wait()
        second.start()
        first.join()
        warnings.warn("meanwhile", stacklevel=1)
        ended.set()
        second.join()
        warnings.warn("afterwards", stacklevel=1)
    assert found == {0: (None, ["from 0"]), 1: (None, ["from 1"])}
    assert [str(each.message) for each in shown] == ["meanwhile", "afterwards"]
