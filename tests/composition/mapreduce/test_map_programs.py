"""Awkward programs, to which workers give the plain loop's result or a clear error."""

import array
import collections
import dataclasses
import functools
import itertools
import operator
import random
import sys
import types
import warnings

import numpy as np
import pytest
from numpy.testing import assert_equal
from scipy import sparse

import pycasp
from pycasp import GMM, SVM, KMeans, MapError, PyCASPWarning

X = np.random.default_rng(0).standard_normal((60, 3))
PROGRAMS = []
in_workers = functools.partial(pycasp.map, options={"workers": 2})


class Settings:
    @functools.cached_property
    def window(self):
        return np.hanning(5)


class Forgetful(list):
    def __reduce__(self):
        return Forgetful, ()


def plain_loop(function, data, **keywords):
    return [function(item, **keywords) for item in data]


def program(function):
    PROGRAMS.append(function)
    return function


@pytest.fixture(autouse=True)
def _without_compiling(reused_workers, monkeypatch):
    monkeypatch.setenv("PYCASP_BACKEND", "numpy")


@program
def models_and_arrays_in_items_are_changed(run):
    def change(item):
        if isinstance(item, tuple):
            item[1][:] *= 2
            return item[0].train(item[1])
        if isinstance(item, dict):
            item["own"].log.append(item["own"].svm.train(X, X[:, 0] > 0))
            item["again"] = item["own"]
            return None
        return item.train(X)

    gmm, pair, holder = GMM(2, 3), (KMeans(2), X.copy()), types.SimpleNamespace(svm=SVM(), log=[])
    svm, results = holder.svm, run(change, [gmm, pair, both := {"own": holder}])
    changed = gmm.means, pair[0].centers, pair[1], svm.coefficients, holder.log
    return results, changed, both["again"] is holder


@program
def each_item_is_a_generator_of_its_own(run):
    items = [np.random.default_rng(0), np.random.RandomState(1), random.Random(2)]
    return run(lambda rng: rng.random(), items), [rng.random() for rng in items]


@program
def the_function_spawns_from_its_item_s_generator(run):
    run(lambda rng: rng.spawn(2), [rng := np.random.default_rng(0)])
    return rng.spawn(1)[0].random()


@program
def the_function_seeds_numpy_for_each_item(run):
    def draw(seed):
        np.random.seed(seed)  # noqa: NPY002
        return np.random.rand()  # noqa: NPY002

    np.random.seed(9)  # noqa: NPY002
    results = run(draw, range(4))
    np.random.set_bit_generator(np.random.MT19937())
    return results


@program
def a_keyword_holds_a_generator_that_is_never_used(run):
    fitted = types.SimpleNamespace(gain=2, random_state=np.random.RandomState(0))
    return run(lambda x, model: x * model.gain, range(3), model=fitted)


@program
def the_items_are_the_rows_and_the_columns_of_arrays(run):
    rows, columns = X[:4].copy(), X.copy()
    run(np.ndarray.sort, [*rows, *columns.T])
    return rows, columns


@program
def overlapping_views_are_only_read(run):
    return run(np.sum, [X[k : k + 3] for k in range(4)])


@program
def masked_arrays_are_changed_and_masked(run):
    def change(row):
        row[0] += 1
        row[1] = np.ma.masked

    whole, bare = np.ma.array(X[:2].copy(), mask=False), np.ma.array([1.0, 2, 3])
    run(change, [*whole, bare])
    run(lambda row: row.__setitem__(2, np.ma.masked), [bare])
    return whole.data, whole.mask, bare.data, bare.mask


@program
def dataclasses_with_slots_are_changed(run):
    @dataclasses.dataclass(slots=True)
    class Job:
        rows: np.ndarray
        total: float = 0

    @dataclasses.dataclass(slots=True, frozen=True)
    class Frozen:
        rows: np.ndarray

    def change(job):
        job.rows[:] *= 2
        if isinstance(job, Job):
            job.total = job.rows.sum()

    rows = X[:3].copy()
    run(change, jobs := [Job(rows[0]), Job(rows[1]), Frozen(rows[2])])
    return rows, [job.total for job in jobs[:2]]


@program
def attributes_are_added_and_deleted(run):
    class Mixed:
        __slots__ = ("__dict__", "old")

    def change(item):
        item.new = [item.old]
        del item.old

    item = Mixed()
    item.old = 1
    run(change, [item])
    return vars(item), hasattr(item, "old")


@program
def containers_of_every_kind_are_changed(run):
    items = [
        (collections.deque([1, 2], 2), lambda each: each.append(3)),
        (collections.Counter("aab"), lambda each: each.update("b")),
        (collections.OrderedDict(a=1, b=2), lambda each: each.move_to_end("a")),
        (collections.defaultdict(list), lambda each: each["k"].append(1)),
        ({1, 2}, lambda each: each.add(3)),
        (bytearray(b"ab"), lambda each: each.reverse()),
    ]
    run(lambda pair: pair[1](pair[0]), items)
    return [repr(container) for container, _ in items]


@program
def keys_and_the_elements_of_object_arrays_keep_their_identity(run):
    class Key:
        pass

    inner, key, boxed = [], Key(), np.empty(1, object)
    boxed[0], table = inner, {key: 0}
    run(lambda pair: (pair[0][0].append(1), pair[1].update(other=1)), [(boxed, table)])
    return inner, boxed[0] is inner, key in table


@program
def items_share_a_sparse_matrix_and_only_read_it(run):
    tidy = sparse.csr_matrix(X)
    unsorted = sparse.csr_matrix(([1.0, 2, 3], [2, 0, 0], [0, 3]), (1, 3))
    by_keyword = run(lambda k, matrix: matrix.max() + k, range(2), matrix=unsorted.copy())
    items = [(tidy, unsorted, k) for k in range(4)]
    return run(lambda item: item[0].max() + item[1].max() + item[2], items), by_keyword


@program
def each_item_is_a_sparse_matrix_that_is_scaled(run):
    run(
        lambda matrix: operator.imul(matrix, 2),
        items := [sparse.csr_matrix(X), sparse.lil_matrix(X)],
    )
    return [matrix.toarray() for matrix in items]


@program
def items_share_an_object_with_a_cached_property(run):
    shared = Settings()
    return run(lambda pair: pair[0].window[pair[1]], [(shared, k) for k in range(4)])


@program
def the_function_returns_its_item(run):
    models = [GMM(2, 3), GMM(1, 3)]
    results = run(lambda model: [model.train(X), model], models)
    return [result[1] is model for result, model in zip(results, models, strict=True)]


@program
def a_result_is_a_view_of_a_keyword_and_is_then_edited(run):
    first, _ = run(lambda k, table: table[k], range(2), table=X.copy())
    first += 1
    return first


@program
def the_items_are_calls_of_a_model_s_method(run):
    models = GMM(2, 3), GMM(1, 3)
    run(lambda job: job(), [functools.partial(model.train, X) for model in models])
    return [model.means for model in models]


@program
def an_item_holds_itself_and_a_proxy(run):
    with pycasp.deferred():
        item = [pycasp.defer(abs, pure=True)(-1)]
    item.append(item)
    run(lambda own: own.append(own[1][0] + 1), [item])
    return item[2]


@program
def the_function_is_cached_and_recursive(run):
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    return run(fibonacci, [30, 40])


@program
def the_function_is_marked_by_defer(run):
    return run(pycasp.defer(lambda x: -x), range(2))


@program
def numpy_is_told_to_raise(run):
    def divide(x):
        try:
            return np.float64(1) / x
        except FloatingPointError:
            return "raised"

    with np.errstate(all="raise"):
        return run(divide, [0, 2])


@program
def a_shared_model_is_only_used(run):
    (model := GMM(2, 3)).train(X)
    return run(model.bic, [X, X + 1]), run(lambda rows, own: own.adapt(rows).means, [X], own=model)


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_workers_give_the_plain_loop_s_result_when(function):
    assert_equal(function(in_workers), function(plain_loop))


@pytest.mark.parametrize(
    "stream",
    [np.random.default_rng(0), np.random.RandomState(0), random.Random(0), itertools.count()],
    ids=lambda stream: type(stream).__name__,
)
def test_a_shared_generator_is_refused_wherever_it_lies(stream):
    def draw(own):
        return next(own) if hasattr(own, "__next__") else own.random()

    fix = "share, so each worker would repeat the same values. (Give each item its own|Put its)"
    with pytest.raises(ValueError, match=f"The keyword rng is .*{fix}"):
        in_workers(lambda _, rng: pytest.fail("it ran"), range(4), rng=stream)
    holder = types.SimpleNamespace(inner=[stream])
    for function, data, keywords in [
        (lambda _: draw(stream), range(4), {}),
        (lambda _, own: draw(own.inner[0]), range(4), {"own": holder}),
        (lambda pair: draw(pair[0]), [(stream, k) for k in range(4)], {}),
    ]:
        with pytest.raises(MapError, match=f"(?s)4 of 4.*{fix}"):
            in_workers(function, data, **keywords)


def test_drawing_from_numpy_s_own_generator_is_refused_once_it_is_seeded():
    def draw(_):
        return np.random.rand()  # noqa: NPY002

    np.random.seed(0)  # noqa: NPY002
    with pytest.raises(MapError, match=r"(?s)4 of 4.*Call np\.random\.seed in the function"):
        in_workers(draw, range(4))
    np.random.set_bit_generator(np.random.MT19937())
    assert len(set(in_workers(draw, range(4)))) == 4


def test_a_model_and_a_generator_in_an_imported_module_are_watched(tmp_path, monkeypatch):
    (tmp_path / "own_module.py").write_text(
        "import random, pycasp\n"
        "model, rng = pycasp.KMeans(1), random.Random(0)\n"
        "def work(rows): return model.train(rows) if len(rows) else rng.random()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MapError, match=r"(?s)copy of the KMeans.*a random generator"):
        in_workers(__import__("own_module").work, [X, []])
    del sys.modules["own_module"]


def refused():
    out, model, log = np.zeros(4), GMM(2, 3), []
    holder, read_only = types.SimpleNamespace(out=out), "read-only. Have the function return"
    shared, sort = "shared with another item or the function. Give each item", np.ndarray.sort
    return {
        "out": (lambda k, out: out.put(k, 1), range(4), {"out": out}, read_only),
        "out, inside": (lambda k, own: own[0].out.fill(k), [1], {"own": [holder]}, read_only),
        "out, outer": (lambda k: np.add(out, k, out=out), [1], {}, read_only),
        "out, default": (lambda k, own=out: own.fill(k), [1], {}, read_only),
        "out, by ufunc.at": (lambda k: np.add.at(out, k, 1), [1], {}, "outer name out|read-only"),
        "a list": (lambda k, log: log.append(k), [1], {"log": log}, "copy of the keyword log"),
        "outer model": (lambda rows: model.train(rows), [X], {}, "Put a model in each item"),
        "bound model": (model.train, [X], {}, "GMM that all the items share"),
        "shared model": (lambda pair: pair[0].train(pair[1]), [(model, X)] * 2, {}, shared),
        "overlap": (sort, [(rows := -np.arange(4.0))[:3], rows[1:]], {}, shared),
        "overlap in one": (lambda pair: pair[0].sort(), [(rows[:3], rows)], {}, shared),
        "overlap, keyword": (lambda row, whole: row.sort(), [rows[:2]], {"whole": rows}, shared),
        "another reads": (lambda p: p[1] or p[0].append(1), [(log, 0), (log, 1)], {}, shared),
        "opaque": (array.array.pop, [array.array("i", [1])], {}, "cannot be brought back"),
        "inexact": (lambda own: own.append(1), [Forgetful([[]])], {}, "does not copy exactly"),
        "a closure": (lambda job: job(), [lambda: log.append(1)], {}, "cannot be brought back"),
    }


@pytest.mark.parametrize("name", refused())
def test_a_change_that_would_be_lost_is_refused_with_its_fix(name):
    function, data, keywords, message = refused()[name]
    with pytest.raises(MapError, match=message):
        in_workers(function, data, **keywords)


def test_a_change_that_may_only_fill_a_cache_gives_its_results_and_a_warning():
    def square(x, holder):
        nonlocal count
        count, holder.last = count + 1, x
        return cache.setdefault(x, x * x)

    cache, count = {}, 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PyCASPWarning)
        assert in_workers(square, range(4), holder=types.SimpleNamespace()) == [0, 1, 4, 9]
    said = {str(each.message).partition(".")[0].rpartition(" ")[2] for each in caught}
    assert said == {"cache", "count", "holder"}
