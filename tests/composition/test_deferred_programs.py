"""Awkward programs, each of which must give the same inside `pycasp.deferred()` as outside it."""

import contextlib
import dataclasses
import functools
import itertools
import json
import random
import sys
import threading
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_equal

import pycasp
from pycasp import GMM, defer
from pycasp.deferral import resolved

pure = defer(pure=True)
ignoring = contextlib.suppress
X = np.random.default_rng(0).standard_normal((60, 3), np.float32)
BAD = np.full((60, 3), np.nan, np.float32)
SCALE = 1
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def trained():
    (model := GMM(2, 3)).train(X)
    return model


def times_scale(x):
    return x * SCALE


@program
def a_function_reads_a_dictionary_and_a_list_that_the_loop_changes():
    settings, history, results = {}, [], []
    for k in range(3):
        settings["gain"] = k
        history.append(k)
        results += [mark(lambda: (settings["gain"], len(history)))() for mark in (defer, pure)]
    return results


@program
def a_function_reads_a_file_that_the_loop_rewrites():
    read, results = defer(Path("text").read_text), []
    for text in "abc":
        Path("text").write_text(text)
        results.append(read())
    return results


@program
def a_function_writes_a_file_that_the_program_loads():
    results = []
    for k in range(3):
        defer(np.save)("saved.npy", X + k)
        results.append(np.load("saved.npy"))
    return results


@program
def the_global_generators_are_seeded_before_each_call():
    results = []
    for seed in range(3):
        np.random.seed(seed)  # noqa: NPY002
        random.seed(seed)
        results.append(defer(lambda: (np.random.rand(), random.random()))())  # noqa: NPY002
    np.random.set_bit_generator(np.random.MT19937())
    return results


@program
def an_alias_of_suppress_is_around_a_call():
    for call in (defer(int), pure(int)):
        with ignoring(ValueError):
            call("x")
    with ignoring(ValueError):
        (model := GMM(2, 3)).train(BAD)
    return model.params


@program
def a_context_manager_of_its_own_catches_the_error():
    @contextlib.contextmanager
    def noting():
        try:
            yield
        except (ValueError, OSError) as error:
            caught.append(str(error))

    caught = []
    Path("junk.wav").write_text("not sound")
    with noting():
        pycasp.mfcc("junk.wav")
    return caught


@program
def a_handler_is_several_functions_up():
    def attempt(function):
        try:
            return function()
        except ValueError as error:
            return str(error)

    return attempt(lambda: [trained().score(rows) for rows in (X, BAD)])


@program
def a_handler_is_around_the_consumer_of_a_generator():
    scores, results = (trained().bic(rows) for rows in (X, BAD, X)), []
    with ignoring(ValueError):
        results.extend(scores)
    return results


@program
def a_handler_is_in_code_that_has_no_file():
    names = {"GMM": GMM, "BAD": BAD}
    exec("try: GMM(2, 3).train(BAD)\nexcept ValueError: caught = True", names)
    return names["caught"]


@program
def a_later_handler_does_not_catch_an_earlier_error():
    score = trained().bic(BAD)
    with ignoring(BaseException):
        float(score)
    return "went on"


@program
def warnings_are_caught_around_a_call():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.log(trained().score(X))
    return len(caught)


@program
def floating_point_errors_are_raised_around_a_call():
    scores = trained().score(X)
    with np.errstate(all="raise"), ignoring(FloatingPointError):
        return np.sqrt(scores)
    return "raised"


@program
def an_imported_function_reads_a_global_that_the_loop_changes():
    global SCALE
    results = []
    for SCALE in range(3):  # noqa: B007
        results += [pure(times_scale)(2), pure(lambda: times_scale(3))()]
    return results


@program
def an_attribute_of_a_module_changes():
    module, results = sys.modules[__name__], []
    for module.SCALE in range(3):
        results.append(pure(lambda: module.SCALE)())
    return results


@program
def an_attribute_of_a_class_changes():
    class Settings:
        gain = 0

    results = []
    for Settings.gain in range(3):
        results.append(pure(lambda: Settings.gain)())
    return results, Settings.gain


@program
def an_attribute_of_an_instance_changes():
    @dataclasses.dataclass(slots=True)
    class Settings:
        gain: int

    own, plain, results = Settings(0), types.SimpleNamespace(rows=[X.copy()]), []
    for own.gain in range(3):
        plain.rows[0] += 1
        results += [pure(lambda s: s.gain)(own), pure(lambda s: s.rows[0].sum())(plain)]
    return results


@program
def a_cached_function_reads_an_outer_name():
    @functools.cache
    def add(x):
        return x + gain

    results = []
    for gain in range(3):
        results.append(pure(lambda x: add(x))(gain))
    return results


@program
def defaults_partials_and_methods_hold_things_that_change():
    table, results = {"k": 0}, []
    for table["k"] in range(3):
        by_default = pure(lambda own=table: own["k"])
        results += [
            by_default(),
            pure(functools.partial(dict.get, table))("k"),
            pure(table.get)("k"),
        ]
    return results


@program
def pure_functions_call_themselves_and_each_other():
    @pure
    def factorial(n):
        return n * factorial(n - 1) if n else first

    results = []
    for first in (1, 2):  # noqa: B007
        results.append(pure(lambda: factorial(4) + 1)())
    return results


@program
def a_generator_and_an_iterator_are_arguments():
    rng, counter = np.random.default_rng(0), itertools.count()
    return [(pure(lambda g: g.random())(rng), pure(next)(counter)) for _ in range(3)]


@program
def a_lock_and_an_open_file_cannot_be_copied():
    Path("text").write_text("a\nb\n")
    file, lock = Path("text").open(), threading.Lock()  # noqa: SIM115
    results = [pure(lambda: (lock.locked(), file.readline()))() for _ in range(2)]
    file.close()
    return results


@program
def a_masked_array_changes_after_the_call():
    values = np.ma.array([1.0, 2, 4], mask=False)
    before = pure(np.ma.sum)(values)
    values[2] = np.ma.masked
    return before, pure(np.ma.sum)(values)


@program
def a_sentinel_keeps_its_identity():
    missing = object()
    return pure(lambda: [missing])()[0] is missing


@program
def a_repeated_call_gives_what_cannot_be_copied():
    squares = pure(lambda n: (k * k for k in range(n)))
    return [list(each) for each in (squares(3), squares(3))]


@program
def a_function_adds_to_a_list_that_holds_proxies():
    scores = [trained().bic(X)]
    defer(lambda own: own.append(json.dumps(own)))(scores)
    return scores


@program
def a_list_holds_itself_and_a_proxy():
    loop = [trained().bic(X)]
    loop.append(loop)
    return [mark(lambda own: own[1][1][0])(loop) for mark in (pure, defer)]


@program
def a_function_counts_its_calls_and_edits_its_argument():
    def step(rows):
        nonlocal count
        count += 1
        np.copyto(rows, rows * count)

    count, rows = 0, X.copy()
    return [(defer(step)(rows), count, rows.sum()) for _ in range(3)]


@program
def a_function_trains_a_model_inside_an_object():
    holder = types.SimpleNamespace(model=GMM(2, 3))
    holder.model.train(X, max_em_iters=1)
    defer(lambda: holder.model.train(X + 1, max_em_iters=1))()
    before = pure(lambda: holder.model.bic(X))()
    holder.model.train(X + 2, max_em_iters=1)
    return before, holder.model.means


@program
def a_model_that_a_function_made_is_trained_further():
    model = pure(trained)()
    before = pycasp.gmm.score_many([model], X)
    pycasp.gmm.train_many([model], X + 1, [[(0, 60)]])
    return before, pycasp.gmm.score_many([model], X), model.means


@program
def a_result_is_edited_between_two_uses():
    scores = trained().score(X)
    before = pure(np.sum)(scores)
    scores[:] = 1
    return before, pure(np.sum)(scores)


@program
def a_reduction_has_a_type_and_an_output_by_position():
    scores, out = trained().aposteriori(X), np.zeros(2)
    scores.sum(0, np.float64, out)
    return out.copy(), scores.mean(0, np.float64), divmod(7, trained().bic(X))


@program
def a_subclass_has_state_of_its_own():
    class Scaled(GMM):
        def __getattribute__(self, name):
            reads.append(step)
            return super().__getattribute__(name)

    reads, step = [], 0
    model, step = Scaled(2, 3), 1
    model.train(X)
    step = 2
    return model.means, 1 in reads, reads.count(2) < reads.count(1)


@program
def a_thread_uses_a_result():
    results, score = [], trained().bic(X)
    thread = threading.Thread(target=lambda: results.append(score + trained().bic(X)))
    thread.start()
    thread.join()
    return results


@program
def a_file_whose_name_is_behind_a_proxy_is_rewritten():
    name, results = pure(str)("sound.wav"), []
    for column in X.T:
        soundfile.write(str(name), column, 16000, "FLOAT")
        results.append(pycasp.load_audio(name))
    return results


@program
def a_function_exits():
    pure(sys.exit)(3)
    return "went on"


def outcome(function, block):
    try:
        with block():
            result = function()
    except (ValueError, SystemExit) as error:
        return repr(error)
    return resolved(result)


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_the_block_gives_the_plain_result_when(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_equal(outcome(function, pycasp.deferred), outcome(function, contextlib.nullcontext))


def test_a_module_is_the_user_s_although_a_standard_one_has_its_name(tmp_path, monkeypatch):
    (tmp_path / "tabnanny.py").write_text("def read(): return gain")
    monkeypatch.syspath_prepend(tmp_path)
    module, results = __import__("tabnanny"), []
    with pycasp.deferred():
        for module.gain in range(3):
            results.append(pure(module.read)())
    del sys.modules["tabnanny"]
    assert results == [0, 1, 2]


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 keeps these settings for each thread")
def test_a_call_is_made_again_once_numpy_is_told_to_raise():
    with np.errstate(all="ignore"), pytest.raises(FloatingPointError), pycasp.deferred():  # noqa: PT012
        np.sqrt(scores := trained().score(X))
        np.seterr(all="raise")
        np.sqrt(scores)
