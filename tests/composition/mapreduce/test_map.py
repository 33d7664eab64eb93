"""`pycasp.map` as its caller sees it, on the runners that need no Java."""

import functools
import math
import operator
import os
import pickle
import sqlite3
import sys
import threading
import time
import warnings

import numpy as np
import pytest

import pycasp
from pycasp import BackendError, ConfigurationError, MapError, PyCASPWarning
from pycasp.composition.runners import Options
from support import ROOT, python

INLINE = [pytest.param({}, id="inline"), pytest.param({"options": {"workers": 2}}, id="workers")]


@pytest.mark.usefixtures("reused_workers")
@pytest.mark.parametrize("where", INLINE)
def test_numpy_values_go_out_and_come_back_in_order_with_every_bit(where):
    rng = np.random.default_rng(0)
    items = [rng.random((2, 3), np.float32), rng.random(70_000), np.float32("nan"), np.int8(-3)]

    def slower_at_first(item, *, factor):
        time.sleep(0.05 * (item.ndim == 2))
        return item * factor

    results = pycasp.map(slower_at_first, iter(items), factor=np.int8(2), **where)
    for result, item in zip(results, items, strict=True):
        assert (type(result), result.dtype, result.shape) == (type(item), item.dtype, item.shape)
        assert result.tobytes() == (item * np.int8(2)).tobytes()


def test_reduce_is_folded_in_order_or_given_the_list():
    assert pycasp.map(str, range(4), reduce=operator.add) == "0123"
    assert pycasp.map(str, range(4), reduce=lambda a, b: b + a) == "3210"
    assert pycasp.map(abs, [-1, -2, 4], reduce=np.maximum) == 4
    assert pycasp.map(abs, [-1, -2, 4], reduce=sum) == 7
    assert pycasp.map(abs, [-1, -5, 4], reduce=max) == 5
    assert pycasp.map(np.ones, [1, 2], reduce=np.concatenate).tolist() == [1, 1, 1]
    assert pycasp.map(abs, [12, -18], reduce=math.gcd) == 6
    assert pycasp.map(abs, [3, 4], reduce=math.hypot) == 5
    assert pycasp.map(set, ["ab", "bc"], reduce=set.union) == {"a", "b", "c"}
    assert pycasp.map(set, ["ab"], reduce=set.intersection) == {"a", "b"}
    assert pycasp.map(str, ["a", "b"], reduce=os.path.join) == os.path.join("a", "b")  # noqa: PTH118
    assert pycasp.map(abs, [1, 2, 3], reduce=lambda *both: sum(both)) == 6
    assert pycasp.map(abs, [1, 3], reduce=functools.partial(np.maximum, dtype=float)) == 3
    assert pycasp.map(lambda k: (k, 1), ["a", "b"], reduce=dict) == {"a": 1, "b": 1}
    with pytest.raises(TypeError, match="unsupported operand"):
        pycasp.map(str, [1], reduce=sum)
    assert pycasp.map(abs, [], runner="local") == []
    with pytest.raises(ValueError, match="empty"):
        pycasp.map(abs, [], reduce=operator.add)


@pytest.mark.usefixtures("reused_workers")
@pytest.mark.parametrize("where", INLINE)
def test_a_failure_names_its_item_and_cause_and_the_rest_are_done(where):
    class PickyError(Exception):  # Pickle cannot make one from its args.
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def work(name):
        warnings.warn(f"about {name}", PyCASPWarning, stacklevel=1)
        if name == "picky.wav":
            raise PickyError(1, 2)
        return sys.exit(3) if name == "exit.wav" else 10 // len(name.removesuffix("zero.wav"))

    names = ["a", "zero.wav", "picky.wav", "exit.wav", "bc"]
    with pytest.warns(PyCASPWarning) as issued, pytest.raises(MapError) as raised:
        pycasp.map(work, names, **where)
    error = raised.value
    assert sorted(str(warning.message) for warning in issued) == [
        f"about {n}" for n in sorted(names)
    ]
    assert error.results == [10, None, None, None, 5]
    assert [(f.index, f.item) for f in error.failures] == list(enumerate(names))[1:4]
    assert isinstance(error.__cause__, ZeroDivisionError)
    for words in ("3 of 5", "zero.wav", "ZeroDivisionError", "PickyError: 1 and 2", "exit(3)"):
        assert words in str(error)
    if where:
        assert "in work" in str(error.__cause__.__cause__)
        assert pickle.loads(pickle.dumps(error)).results == error.results


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_one_item(tmp_path):
    def work(item):
        if item == "crashes" or (item == "crashes once" and not (tmp_path / item).exists()):
            (tmp_path / item).touch()
            os.kill(os.getpid(), 9)
        if item == "exits":
            if os.fork() == 0:  # A child that lives on must not hide the death.
                time.sleep(600)
            os._exit(7)
        time.sleep(600 * (item == "hangs"))
        return threading.Lock() if item == "locks" else item

    items = ["crashes", "first", "hangs", "crashes once", "exits", "locks", "last"]
    with pytest.raises(MapError) as raised:
        pycasp.map(work, items, options={"timeout": 1})
    assert list(filter(None, raised.value.results)) == ["first", "crashes once", "last"]
    crashed, hung, exited, locked = (str(failure.error) for failure in raised.value.failures)
    assert "SIGKILL" in crashed
    assert "time-out of 1 s" in hung
    assert "status 7" in exited
    assert "cannot be pickled" in locked


def test_a_task_that_dies_on_the_local_runner_keeps_what_it_had_done(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def work(item):
        return os.kill(os.getppid(), 9) if item == 1 else item

    with pytest.raises(MapError, match="The local job failed") as raised:
        pycasp.map(work, [5, 1], runner="local", options={"tasks": 1})
    assert raised.value.results == [5, None]
    (kept,) = tmp_path.iterdir()
    assert str(kept) in str(raised.value)
    with pytest.raises(BackendError, match="no-such-python"):
        pycasp.map(abs, [1], runner="local", options={"python_bin": "no-such-python"})


SCRIPT = """
import dataclasses, pathlib, sys, pycasp
sys.path.insert(0, "my code")
from own.tools import double
sys.path.remove("my code")  # As on a node without the shared disk.

@dataclasses.dataclass
class Result:
    value: int

    def scaled(self):
        return self.value * SCALE

SCALE = 1

def work(name):
    print("noise")
    return Result(double(int(pathlib.Path(name).read_text())))

assert pycasp.map(work, ["input"], runner="local") == [Result(42)]
SCALE = 2
assert Result(1).scaled() == 2  # The class that came back has not overwritten this one.
"""


def test_a_script_s_functions_classes_and_modules_go_with_the_job(tmp_path):
    (tmp_path / "my code/own").mkdir(parents=True)
    (tmp_path / "my code/own/tools.py").write_text("def double(x): return 2 * x")
    (tmp_path / "input").write_text("21")
    (scratch := tmp_path / "temporary é's").mkdir()
    result = python("-c", SCRIPT, cwd=tmp_path, TMPDIR=scratch)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not any(scratch.iterdir())


def test_resuming_does_only_what_is_missing_or_changed(tmp_path):
    files = [tmp_path / name for name in "abc"]
    options, calls = {"resume": tmp_path / "kept"}, []

    def read(path, times):
        calls.append(path.name)
        return path.read_text() * times

    def run(times=1):
        calls.clear()
        return pycasp.map(read, files, options=options, times=times), "".join(calls)

    files[0].write_text("A")
    files[2].write_text("C")
    with pytest.raises(MapError):
        run()
    files[1].write_text("B")
    assert run() == (["A", "B", "C"], "b")
    files[2].write_text("new")
    assert run() == (["A", "B", "new"], "c")
    assert run(times=0) == (["", "", ""], "abc")
    assert pycasp.map(lambda x: x + 1, [1], options=options) == [2]
    assert pycasp.map(lambda x: x + 2, [1], options=options) == [3]


def test_resume_never_writes_over_another_file(tmp_path):
    (tmp_path / "notes").write_text("precious " * 100)
    database = sqlite3.connect(tmp_path / "database")
    database.execute("CREATE TABLE theirs (x)")
    database.close()
    for path in tmp_path.iterdir():
        before = path.read_bytes()
        with pytest.raises(OSError, match=f"Cannot keep results in .*{path.name}"):
            pycasp.map(abs, [1], options={"resume": path})
        assert path.read_bytes() == before


def test_the_configuration_chooses_the_runner_and_an_argument_overrides_it():
    pycasp.configure(ROOT / "configs/mapreduce.yaml")
    assert Options.check(None, None).runner == "local"
    assert Options.check("inline", None).runner == "inline"


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"runner": "hadop"}, ConfigurationError, "'hadoop'"),
        ({"options": {"timout": 3}}, ConfigurationError, "'timeout'"),
        ({"options": {"spark_mastr": "x"}}, ConfigurationError, "'spark_master'"),
        ({"options": {"workers": 0}}, ConfigurationError, "above 0"),
        ({"options": {"timeout": "1h"}}, ConfigurationError, "seconds"),
        ({"options": {"resume": True}}, ConfigurationError, "a file"),
        ({"progress": True}, TypeError, "options="),
        ({"data": "a.wav"}, ValueError, r"\['a.wav'\]"),
        ({"data": [threading.Lock()], "runner": "local"}, ValueError, "Item 0 cannot be sent"),
        ({"reduce": "sum"}, ValueError, "reduce"),
        ({"reduce": lambda a, b, c: a}, ValueError, "one or two arguments"),
        ({"runner": "hadoop"}, BackendError, "HADOOP_HOME"),
    ],
)
def test_a_mistake_is_named_before_any_work(keywords, error, words, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("HADOOP_HOME", raising=False)
    with pytest.raises(error, match=words):
        pycasp.map(lambda item: pytest.fail("it ran"), **{"data": [1], **keywords})


def test_only_the_other_runners_need_mrjob():
    script = (
        "import sys; sys.modules['mrjob'] = None; import pycasp\n"
        "print(pycasp.map(abs, [-1, -2], options={'workers': 2, 'progress': True}))\n"
        "pycasp.map(abs, [-1], runner='local')"
    )
    result = python("-c", script)
    assert result.stdout == "[1, 2]\n"
    assert "0/2" in result.stderr
    assert result.stderr.endswith('run: pip install ".[cluster]"\n')


@pytest.mark.parametrize("runner", ["inline", "local"])
def test_a_worker_imports_nothing_from_the_working_folder(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    (tmp_path / "colorsys.py").write_text("raise ImportError('the working folder')")
    (name,) = pycasp.map(
        lambda name: __import__(name).__name__, ["colorsys"], runner=runner, options={"timeout": 60}
    )
    assert name == "colorsys"
