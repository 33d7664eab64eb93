"""Compiled functions against plain Python: generated ones, and each operator and `math` function.

Many functions share a build, as the branches of one that picks among them by its first argument.
"""

import itertools
import math
import random
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pycasp
from support import DEVICES, TARGETS, built_for

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 0.1, -2.5, 7.0, math.inf, -math.inf, math.nan]


@pytest.fixture(params=["openmp", "numpy", *DEVICES])
def engine(request, monkeypatch):
    monkeypatch.setenv("PYCASP_BACKEND", request.param)


def load(folder, sources, parameters):
    """The plain functions f0, f1, ..., and a compiled one that calls number `which` of them."""
    picks = "".join(
        f"    if which == {k}:\n        return f{k}({parameters})\n" for k in range(len(sources))
    )
    head = "import math\nfrom math import *\nfrom builtins import pow\n"
    head += "K, N, W = 0.75, 3, [2, -0.5, 1.25]\n"
    path = folder / "functions.py"
    path.write_text(
        "\n".join([head, *sources, f"def pick(which, {parameters}):\n{picks}    return 0"])
    )
    names = runpy.run_path(str(path))
    return [names[f"f{k}"] for k in range(len(sources))], pycasp.elementwise(names["pick"])


def in_python(function, *columns):
    """Its results, and where it has any."""
    values, answered = np.zeros(len(columns[0])), np.zeros(len(columns[0]), bool)
    for k, arguments in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        try:
            values[k], answered[k] = float(function(*arguments)), True
        except (ArithmeticError, ValueError, TypeError):  # The last is from a complex number.
            continue
    return values, answered


class FunctionGenerator:
    """Writes a random function of x, y and z from operations that are exact."""

    def __init__(self, seed, number):
        self.random, self.number = random.Random(f"{seed} {number}"), number

    def function(self):
        start = [f"def f{self.number}(x, y, z):", "    a, b = y, x"]
        return "\n".join(
            [*start, *self.block(1, 2, []), f"    return {self.value(2, [])} + a - b\n"]
        )

    def block(self, indent, depth, counters):
        pick, lines, pad = self.random.choice, [], "    " * indent
        for _ in range(self.random.randint(1 + (indent == 1), 3)):
            kind, name = (
                pick(["=", "+=", "if", "if", "for", "leave"][: 6 if depth else 2]),
                pick("abx"),
            )
            if kind == "if":
                for word in pick([["if"], ["if", "else"], ["if", "elif", "else"]]):
                    test = "" if word == "else" else f" {self.test(1, counters)}"
                    lines += [f"{pad}{word}{test}:", *self.block(indent + 1, depth - 1, counters)]
            elif kind == "for":
                counter, over = f"i{indent}", pick(["range(2)", "range(N - 1, 0, -1)", "(0, 2)"])
                lines.append(f"{pad}for {counter} in {over}:")
                lines += self.block(indent + 1, depth - 1, [*counters, counter])
                if self.random.random() < 0.3:
                    lines += [f"{pad}else:", *self.block(indent + 1, 0, counters)]
            elif kind == "leave":
                how = pick(
                    [f"return {self.value(1, counters)}", *["break", "continue"] * len(counters)]
                )
                lines += [f"{pad}if {self.test(0, counters)}:", f"{pad}    {how}"]
            else:
                operator = kind if kind == "=" else pick(["+=", "-=", "*="])
                lines.append(f"{pad}{name} {operator} {self.value(2, counters)}")
        return lines

    def value(self, depth, counters):
        pick = self.random.choice
        if not depth:
            known = ["2", "-1", "0.1", "K", "N", *counters, *(f"W[{each}]" for each in counters)]
            return pick([*"xyzab" * 3, *known])
        forms = ["{} + {}", "{} - {}", "{} * {}", "{} / {}"] * 3 + ["{} % {}", "{} // {}", "-{}"]
        forms += [
            "min({}, {})",
            "max({}, {}, {})",
            "abs({})",
            "sqrt(abs({}))",
            "{} and {}",
            "{} or {}",
        ]
        forms += ["floor({}) * 1.0", "round({}) / 1", "{} if {test} else {}", "({test}) * 1.5"]
        parts = [self.value(self.random.randrange(depth), counters) for _ in range(3)]
        return f"({pick(forms).format(*parts, test=self.test(0, counters))})"

    def test(self, depth, counters):
        pick = self.random.choice
        if depth and self.random.random() < 0.5:
            form = pick(["{} and {}", "{} or {}", "not ({} or {})"])
            return form.format(self.test(0, counters), self.test(0, counters))
        form = pick(
            [
                "{} < {}",
                "{} <= {}",
                "{} > {}",
                "{} >= {}",
                "{} == {}",
                "{} != {}",
                "{} < {} <= {}",
                "not {}",
            ]
        )
        return form.format(*(self.value(depth, counters) for _ in range(3)))


@pytest.mark.parametrize(
    ("engine", "seed"),
    [
        *[("numpy", 0), ("numpy", 1), ("openmp", 0)],
        *(pytest.param(*device.values, 0, marks=device.marks) for device in DEVICES),
    ],
    indirect=["engine"],
)
def test_generated_functions_give_exactly_what_python_does(engine, seed, tmp_path):
    """Control flow is lowered alike for every back end, so only one seed is compiled."""
    sources = [FunctionGenerator(seed, number).function() for number in range(30)]
    functions, compiled = load(tmp_path, sources, "x, y, z")
    rng = np.random.default_rng(seed)
    columns = np.where(
        rng.random((3, 150)) < 0.3, rng.choice(SPECIAL, (3, 150)), rng.normal(0, 3, (3, 150))
    )
    results, n_compared = compiled(np.arange(len(sources))[:, None], *columns), 0
    for function, source, found in zip(functions, sources, results, strict=True):
        expected, answered = in_python(function, *columns)
        assert_allclose(found[answered], expected[answered], rtol=0, err_msg=source)
        n_compared += np.isfinite(expected[answered]).sum()
    assert n_compared > 0.6 * results.size


EXACT = ["x % y", "x // y", "x * y", "-x", "x and y", "x or y"]
EXACT += [f"{name}(x, y)" for name in ("fmod", "remainder", "copysign", "min", "max")]
EXACT += [f"{name}(x)" for name in ("floor", "ceil", "trunc", "round", "int", "sqrt", "abs")]
EXACT += [f"{name}(x)" for name in ("fabs", "isnan", "isinf", "isfinite", "bool")]
OF_ONE = (
    "exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
OF_ONE += " erf degrees radians" + " exp2 cbrt" * hasattr(math, "cbrt")
CLOSE = [f"{name}(x)" for name in OF_ONE.split()] + ["x ** y", "atan2(x, y)", "hypot(x, y)"]
CLOSE += ["log(x, y)", "math.pow(x, y)", "10 ** x"]
CLOSE += [f"x ** {n}" for n in (-2, -1, 0, 0.5, 1, 2, 3, 4, 5, 1.5)]
ROUGH = ["erfc(x)", "gamma(x)", "lgamma(x)"]  # Python's, SciPy's and C's all differ.
CASES = [*EXACT, *CLOSE, *ROUGH]


@pytest.fixture(scope="module")
def operations(tmp_path_factory):
    """The functions of CASES, and a compiled one that has those and then nextafter."""
    texts = [*CASES, "nextafter(x, y)"]
    sources = [f"def f{k}(x, y):\n    return {text}\n" for k, text in enumerate(texts)]
    return load(tmp_path_factory.mktemp("operations"), sources, "x, y")


def awkward_pairs(dtype, count):
    """All pairs of special numbers, and then random ones at every scale."""
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    edges = [limits.max, limits.tiny, limits.smallest_subnormal, 1.5, math.log(limits.max) - 0.01]
    edges += [math.log(limits.tiny) - 3, 1 / limits.eps - 0.5]
    special = np.array(list(itertools.product([*SPECIAL, *edges, -limits.max], repeat=2))).T
    scales = [
        1,
        10,
        300,
        10 ** rng.uniform(-7, 7, (2, count)),
        2 ** rng.uniform(-120, 120, (2, count)),
    ]
    near = [1 + rng.normal(0, 1e-3, (2, count)), rng.integers(-99, 99, (2, count)) * math.pi / 2]
    drawn = (scale * rng.normal(size=(2, count)) for scale in scales)
    return np.concatenate([special, *drawn, *near], axis=1).astype(dtype)


def assert_operations_agree(operations, dtype, count=40):
    (functions, compiled), (x, y) = operations, awkward_pairs(dtype, count)
    results, limits = compiled(np.arange(len(CASES), dtype=dtype)[:, None], x, y), np.finfo(dtype)
    for text, function, found in zip(CASES, functions[:-1], results, strict=True):
        expected, compared = in_python(function, x, y)
        with np.errstate(over="ignore"):
            expected = expected.astype(dtype)
        if text == "x // y" and dtype is np.float32:  # Its own rounding shows in large quotients.
            compared &= ~(abs(expected) > 2**21)
        found, expected = found[compared], expected[compared]
        units = 0 if text in EXACT else 4 if text in CLOSE else 1000
        least = units * (limits.eps / 100 if text in ROUGH else limits.smallest_subnormal)
        assert_allclose(found, expected, rtol=units * limits.eps, atol=least, err_msg=text)
        zeros = (found == 0) & (expected == 0) & (text not in ROUGH)
        assert (np.signbit(found) == np.signbit(expected))[zeros].all(), text


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_operator_and_function_is_pythons(engine, operations, dtype):
    assert_operations_agree(operations, dtype)


@pytest.mark.widths
@pytest.mark.large
@pytest.mark.parametrize(("target", "dtype"), [(TARGETS[0], np.float64), (TARGETS[2], np.float32)])
def test_so_they_are_at_other_vector_widths(use, operations, target, dtype):
    use(built_for(target))
    assert_operations_agree(operations, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_and_logarithms_are_exact_where_they_can_be(operations, dtype):
    def run(text, x, y=0):
        return operations[1](CASES.index(text), np.asarray(x, dtype), np.asarray(y, dtype)).tolist()

    pairs = [(a, n) for a in range(1, 200) for n in range(25) if a**n < 2 ** np.finfo(dtype).nmant]
    assert run("x ** y", *np.transpose(pairs)) == [a**n for a, n in pairs]
    assert run("log10(x)", 10 ** np.arange(11)) == list(range(11))
    assert run("log2(x)", 2.0 ** np.arange(-140, 120)) == list(range(-140, 120))


def test_nextafter_steps_in_the_arrays_own_precision(engine, operations):
    for dtype in (np.float32, np.float64):
        with np.errstate(over="ignore"):
            expected = np.nextafter(*(pairs := awkward_pairs(dtype, 9)))
        assert_allclose(operations[1](len(CASES), *pairs), expected, rtol=0)


def test_where_python_raises_the_result_is_numpys(engine, operations):
    inf, nan = math.inf, math.nan
    cases = [
        ("x % y", 1, 0, nan),
        ("x // y", -1, 0, -inf),
        ("x // y", 0, 0, nan),
        ("sqrt(x)", -1, 0, nan),
    ]
    cases += [
        ("log(x)", 0, 0, -inf),
        ("log(x)", -1, 0, nan),
        ("exp(x)", 999, 0, inf),
        ("asin(x)", 2, 0, nan),
    ]
    cases += [
        ("x ** y", -8, 0.5, nan),
        ("x ** y", 0, -1, inf),
        ("x ** -1", 0, 0, inf),
        ("sin(x)", inf, 0, nan),
    ]
    cases += [("floor(x)", inf, 0, inf), ("round(x)", nan, 0, nan), ("log1p(x)", -1, 0, -inf)]
    texts, x, y, expected = zip(*cases, strict=True)
    assert_allclose(operations[1]([CASES.index(text) for text in texts], x, y), expected, rtol=0)
