"""Where a compiled function's source and values come from, and what is refused."""

import pickle
import re
import runpy
import types

import numpy as np
import pytest

import pycasp
from support import python

SETTINGS = types.SimpleNamespace(scale=2.0)

REFUSED = {
    "while x > 1: x /= 2": "a while loop",
    "x = [x, x][0]": "a list, set or dict",
    "x = np.exp(x)": "Use math.exp",
    "print(x)": "print cannot be called",
    "x = f(x)": "recursion",
    "x = x & 1": "a bitwise operator",
    "for k in range(x): pass": "range needs constant whole numbers",
    "for k in range(10**9): x += 1": "iterations",
    "x = x[0]": "write a stencil",
    "x = x + 'a'": "'a'",
    "x = y; y = 1": "y may have no value",
    "x = undefined": "'undefined' is not defined",
    "x = math.tua": "tua",
    "if x: return x, x": "tuple",
    "import os": "an import",
}


@pytest.fixture(autouse=True)
def _no_builds(monkeypatch):
    monkeypatch.setenv("PYCASP_BACKEND", "numpy")


def defined(path, body):
    path.write_text(f"import math, numpy as np\ndef f(x):\n    {body}\n    return x\n")
    return runpy.run_path(str(path))["f"]


@pytest.mark.parametrize(("line", "reason"), REFUSED.items())
def test_a_refusal_gives_the_file_the_line_and_the_reason(tmp_path, line, reason):
    function = defined(path := tmp_path / "mine.py", line)
    expected = rf"{re.escape(str(path))}, line 3: cannot compile f: .*{re.escape(reason)}"
    with pytest.raises(pycasp.CompilerError, match=expected):
        pycasp.elementwise(function)(1.0)


def test_a_function_that_may_return_nothing_is_refused():
    with pytest.raises(pycasp.CompilerError, match="Return one on every path"):

        @pycasp.elementwise
        def positive(x):
            if x > 0:
                return x


def test_a_file_that_was_edited_is_never_compiled_in_place_of_the_function(tmp_path):
    function = defined(path := tmp_path / "mine.py", "x += 1")
    path.write_text(path.read_text().replace("+= 1", "-= 100"))
    with pytest.raises(pycasp.CompilerError, match="not what Python is running"):
        pycasp.elementwise(function)


def test_two_lambdas_on_one_line_are_told_apart():
    plus, minus = map(pycasp.elementwise, [lambda x: x + 1, lambda x: x - 1])
    assert (plus(5), minus(5)) == (6, 4)


def test_names_and_text_of_the_users_stay_out_of_the_c():
    @pycasp.elementwise(backend="openmp")
    def double(float, größe=2):
        """*/ #error ${1 / 0} <% raise %>"""
        return float * größe

    assert double([1, 2]).tolist() == [2, 4]


def test_captured_values_are_read_at_every_call_with_no_new_build(monkeypatch):
    offsets, floor = np.array([0.5, 1.5]), 0.25

    @pycasp.elementwise
    def shifted(x):
        return max(x * SETTINGS.scale + offsets[1], floor)

    assert shifted([1, -9]).tolist() == [3.5, 0.25]
    program = shifted._current().lowered.program
    offsets[1], floor = 2.5, 0.75
    monkeypatch.setattr(SETTINGS, "scale", 3.0)
    assert shifted([1, -9]).tolist() == [5.5, 0.75]
    assert shifted._current().lowered.program == program


def test_a_function_goes_to_a_process_that_lacks_its_source(tmp_path):
    compiled = pycasp.elementwise(defined(path := tmp_path / "mine.py", "x = math.sqrt(x)"))
    path.unlink()
    assert pycasp.map(compiled, [4, [9, 16]], options={"workers": 2})[1].tolist() == [3, 4]
    assert pickle.loads(pickle.dumps(compiled))(25) == 5


NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell
cells = "import math, pycasp", "def root(x):\\n  return math.sqrt(x)", {!r}, "print(f(16))"
for cell in (*cells, "def root(x):\\n  return x ** 0.25", cells[-1]):
    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
"""


def test_it_works_in_a_notebook_and_follows_a_cell_that_is_run_again(tmp_path):
    script = NOTEBOOK.format("@pycasp.elementwise\ndef f(x):\n  return root(x) + 1")
    assert python("-c", script, IPYTHONDIR=tmp_path).stdout.split() == ["5.0", "3.0"]


def test_a_function_with_no_source_says_where_to_define_it():
    with pytest.raises(pycasp.CompilerError, match="Define it in a file"):
        pycasp.elementwise(eval("lambda x: x * 12345"))
