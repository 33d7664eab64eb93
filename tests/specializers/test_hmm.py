"""The HMM against brute force and a textbook decoder, and C against the twins."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from pycasp import HMM, backends
from pycasp.specializers.hmm import model
from support import TARGETS, built_for

ROUNDING = 2.0**-23  # The most that a row and its transition can cost a path by being rounded.


def log(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def sticky(n_states, stay=0.9):
    return np.where(np.eye(n_states), stay, (1 - stay) / (n_states - 1))


def problem(rng, n_rows, n_states, longest, barred=0.0):
    """Log-likelihoods and a model, of which the share `barred` is impossible."""
    x = rng.normal(-30, 2, (n_rows, n_states))
    x[rng.random(x.shape) < barred / 4] = -np.inf
    odds = rng.random((n_states + 1, n_states)) * (rng.random((n_states + 1, n_states)) >= barred)
    odds[~odds.any(axis=1), 0] = 1
    odds /= odds.sum(axis=1, keepdims=True)
    return x, odds[1:], odds[0], rng.integers(1 + longest // 3, longest + 1, n_states)


def decode(x, transitions, initial, durations, backend=None):
    return HMM(transitions, initial=initial, min_duration=durations, backend=backend).decode(x)


def score(path, x, transitions, initial, durations):
    visits = [(state, len(list(rows))) for state, rows in itertools.groupby(path)]
    if any(length < durations[state] for state, length in visits):
        return -np.inf
    steps = [(k, k) for k, length in visits for _ in range(length - durations[k])]
    steps += itertools.pairwise(state for state, _ in visits)
    odds = [initial[path[0]], *(transitions[step] for step in steps)]
    return log(odds).sum() + x[np.arange(len(x)), path].sum()


def textbook_score(x, transitions, initial, durations):
    """The best score, with each state expanded into a chain as long as its minimum."""
    owners, lasts = np.arange(len(initial)).repeat(durations), durations.cumsum() - 1
    firsts, chain = lasts - durations + 1, np.eye(len(owners), k=1)
    chain[lasts] = 0
    chain[np.ix_(lasts, firsts)] = transitions * (1 - np.eye(len(initial)))
    chain[lasts, lasts] = transitions.diagonal()
    scores, steps = np.full(len(owners), -np.inf), log(chain)
    scores[firsts] = log(initial) + x[0]
    for row in x[1:]:
        scores = (scores[:, None] + steps).max(axis=0) + row[owners]
    return scores[lasts].max()


def assert_reaches(best, *case):
    if best == -np.inf:
        with pytest.raises(ValueError, match="No path"):
            decode(*case)
    else:
        assert score(decode(*case), *case) == pytest.approx(best, abs=len(case[0]) * ROUNDING)


def test_no_path_at_all_is_better_on_tiny_cases(backend):
    rng = np.random.default_rng(0)
    for _ in range(120):
        K, N = rng.integers(1, 4), rng.integers(3, 7)
        case = problem(rng, N, K, rng.integers(1, 4), rng.choice([0, 0.4]))
        paths = itertools.product(range(K), repeat=N)
        assert_reaches(max(score(path, *case) for path in paths), *case)


@pytest.mark.parametrize(
    ("n_states", "longest"), [(1, 5), (2, 60), (3, 1), (7, 9), (16, 4), (17, 1), (33, 3)]
)
@pytest.mark.parametrize("barred", [0, 0.1])
def test_it_does_as_well_as_a_decoder_of_expanded_states(
    backend, monkeypatch, n_states, longest, barred
):
    monkeypatch.setattr(model, "_VALUES_AT_ONCE", 200)
    case = problem(np.random.default_rng(n_states), 401, n_states, longest, barred)
    assert_reaches(textbook_score(*case), *case)


@pytest.mark.widths
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_template_serves_every_vector_width(use, target):
    use(built_for(target))
    for n_states in (1, 5, 16, 19):
        case = problem(np.random.default_rng(0), 200, n_states, 4, 0.1)
        assert_reaches(textbook_score(*case), *case)


@pytest.mark.parametrize("min_duration", [1, 7, [3, 9, 4, 4, 20]], ids=str)
def test_ties_break_the_same_way_in_c_and_in_the_twin(min_duration):
    levels = np.random.default_rng(0).choice([-0.1, -0.7, -3.3], (300, 5))
    x = levels.repeat(11, axis=0)  # Many paths tie, and none of these sums is exact as it stands.
    paths = [decode(x, sticky(5), None, min_duration, name) for name in ("openmp", "numpy")]
    assert_array_equal(*paths)
    assert len(set(paths[0])) == 5


def test_a_tie_goes_to_the_first_state_and_then_to_the_earliest_change(backend):
    hmm = HMM(np.full((3, 3), 1 / 3))
    assert hmm.decode(np.zeros((4, 3))).tolist() == [0] * 4
    assert hmm.decode([[0, 0, -9], [0, 0, 0], [-9, -9, 0]]).tolist() == [0, 2, 2]


def test_the_first_and_the_last_visit_last_their_minimum(backend):
    x = np.array([[0, -99]] + [[-1, 0]] * 10 + [[0, -99]])
    assert HMM(sticky(2), min_duration=3).decode(x).tolist() == [0] * 3 + [1] * 6 + [0] * 3


def test_without_self_transitions_every_visit_lasts_exactly_its_minimum(backend):
    hmm = HMM([[0, 1], [1, 0]], initial=[1, 0], min_duration=[2, 3])
    assert hmm.decode(np.zeros((7, 2))).tolist() == [0, 0, 1, 1, 1, 0, 0]
    with pytest.raises(ValueError, match=r"No path through these 6 rows.*Lower min_duration"):
        hmm.decode(np.zeros((6, 2)))


def test_rows_too_few_for_any_visit_get_the_best_single_state(backend):
    x = [[0, -1, -9], [-3, -1, 0]]
    assert HMM(sticky(3), min_duration=10**30).decode(x).tolist() == [1, 1]
    assert HMM(sticky(3), initial=[0.5, 0, 0.5], min_duration=3).decode(x).tolist() == [0, 0]
    assert HMM(sticky(3), min_duration=[3, 10**12, 2]).decode(x).tolist() == [2, 2]
    assert HMM(sticky(3)).decode(np.empty((0, 3))).shape == (0,)


@pytest.mark.parametrize("floor", [-1e12, -1e30, np.finfo(np.float64).min])
def test_a_huge_penalty_acts_as_minus_infinity_and_costs_other_rows_no_digits(backend, floor):
    x, *model = problem(np.random.default_rng(1), 500, 6, 8)
    barred = np.random.default_rng(2).random(x.shape) < 0.02
    x[100], barred[100] = 0, False
    expected = decode(np.where(barred, -np.inf, x), *model)
    x[100] = floor
    assert_array_equal(decode(np.where(barred, floor, x), *model), expected)


def test_any_layout_and_type_gives_the_same_path_and_is_left_unchanged(backend):
    x = np.random.default_rng(0).integers(-9, 0, (300, 4))
    hmm = pickle.loads(pickle.dumps(HMM(sticky(4), min_duration=np.int32(3))))
    expected = hmm.decode(x)
    assert expected.dtype == np.int64
    for given in (x.astype("f4", order="F"), x.astype(">f8"), x.repeat(2, axis=0)[::2] * 1.0):
        assert_array_equal(hmm.decode(given), expected)
        assert_array_equal(given, x)


def test_memory_is_two_bytes_for_each_row_and_state(backend):
    x, hmm = np.zeros((32, 100_000), np.float32).T, HMM(sticky(32), min_duration=250)
    hmm.decode(x[:1])
    tracemalloc.start()
    hmm.decode(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * x.size + 6e6  # The path, and one launch's tables.


@pytest.mark.parametrize("name", ["cuda", "cuda-sim"])
def test_under_a_gpu_back_end_the_host_decodes(name):
    assert HMM([[1]], backend=name).decode([[0]]).tolist() == [0]
    pycasp.configure({"backend": name})
    assert backends.select_host("HMM").name == "openmp"
    pycasp.configure({"HMM": {"backend": "numpy"}})
    assert backends.select_host("HMM").name == "numpy"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transitions": [[0.5, 0.5]]}, "square matrix"),
        ({"transitions": np.empty((0, 0))}, "square matrix"),
        ({"transitions": [[1, 0], [0.5, 0.4]]}, "Row 1 of transitions adds to 0.9"),
        ({"transitions": log(np.eye(2))}, "not their logarithms"),
        ({"transitions": [[np.nan, 1], [0, 1]]}, "must be finite"),
        ({"initial": [1]}, r"shape \(2,\)"),
        ({"initial": [1, 1]}, "initial adds to 2"),
        ({"min_duration": 0}, "whole number, 1 or more"),
        ({"min_duration": 2.5}, "whole number, 1 or more"),
        ({"min_duration": [1, True]}, "whole number, 1 or more"),
        ({"min_duration": [1, 2, 3]}, "one for each of the 2 states"),
    ],
)
def test_a_bad_model_is_refused_with_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        HMM(**{"transitions": sticky(2)} | arguments)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, np.nan], "NaN in row 30000, column 1"),
        ([np.inf, 0], r"\+inf in row 30000, column 0"),
        ([-np.inf, -np.inf], "row 30000 of log_likelihoods is -inf for every state"),
    ],
)
def test_a_bad_row_is_named(backend, row, message):
    x = np.zeros((30_100, 2), np.float32)
    x[30_000] = row
    with pytest.raises(ValueError, match=message):
        HMM(sticky(2), min_duration=200).decode(x)


def test_log_likelihoods_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"Pass log_likelihoods\.T"):
        HMM(sticky(2)).decode(np.zeros((2, 9)))
    with pytest.raises(ValueError, match=r"\(rows, 2\)"):
        HMM(sticky(2)).decode([0, 0])


# Forward-backward, and the last state


def every_path(x, transitions, initial, durations, final):
    paths = np.array(list(itertools.product(range(x.shape[1]), repeat=len(x))))
    scores = [score(path, x, transitions, initial, durations) for path in paths]
    return paths, scores + log(final)[paths[:, -1]]


@pytest.mark.parametrize("name", ["openmp", "numpy"])
@pytest.mark.parametrize("seed", range(12))
def test_the_score_and_the_posteriors_are_sums_over_every_path(name, seed):
    rng = np.random.default_rng(seed)
    x, transitions, initial, durations = problem(rng, 6, 3, 1 + seed % 3, barred=seed % 2 * 0.2)
    final = rng.permutation([0, 0.3, 1])
    paths, scores = every_path(x, transitions, initial, durations, final)
    hmm = HMM(transitions, initial=initial, final=final, min_duration=durations, backend=name)
    total = np.logaddexp.reduce(scores)
    assert hmm.score(x) == pytest.approx(total, rel=1e-12)
    if total == -np.inf:
        for method in (hmm.decode, hmm.posteriors):
            with pytest.raises(ValueError, match="No path"):
                method(x)
        return
    expected = np.einsum("p,ptk->tk", np.exp(scores - total), np.eye(3)[paths])
    assert_allclose(hmm.posteriors(x), expected, atol=1e-12)
    assert_array_equal(hmm.decode(x), paths[scores.argmax()])


def assert_sums_match_the_twin(backend):
    rng = np.random.default_rng(0)
    for n_rows, n_states, longest in [(1, 1, 1), (257, 8, 1), (600, 19, 1), (513, 4, 30)]:
        x, transitions, initial, durations = problem(rng, n_rows, n_states, longest, barred=0.1)
        hmm, found = HMM(transitions, initial=initial, min_duration=durations), []
        for each in (backend, backends.select("HMM", "numpy")):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(backends, "select_host", lambda *_, each=each: each)
                found.append((hmm.score(x), hmm.posteriors(x)))
        assert found[0][0] == pytest.approx(found[1][0], rel=1e-12)
        assert_allclose(found[0][1], found[1][1], atol=1e-9)


def test_long_sequences_and_many_states_match_the_twin():
    assert_sums_match_the_twin(backends.select("HMM", "openmp"))


@pytest.mark.widths
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_forward_backward_serves_every_vector_width(target):
    assert_sums_match_the_twin(built_for(target))


@pytest.mark.parametrize("name", ["openmp", "numpy"])
def test_a_path_that_is_far_behind_from_both_ends_can_still_win(name):
    """Scaling each row, in both directions, would lose it without a sign."""
    x = np.array([[0, -5000], [-20_000, 0], [0, -5000]])
    hmm = HMM(np.eye(2), backend=name)
    assert hmm.score(x) == pytest.approx(-10_000 + np.log(0.5))
    assert_allclose(hmm.posteriors(x), [[0, 1]] * 3, atol=1e-9)
    assert_allclose(hmm.posteriors(x - 1e15), [[0, 1]] * 3, atol=1e-9)


def test_forward_backward_checks_its_input_and_leaves_it_alone():
    hmm, x = HMM(sticky(2), final=[False, True]), np.zeros((4, 2))
    assert hmm.posteriors(x)[-1].tolist() == pytest.approx([0, 1])
    assert not x.any()
    assert (hmm.score(x[:0]), hmm.posteriors(x[:0]).shape) == (0, (0, 2))
    x[2, 1] = np.nan
    with pytest.raises(ValueError, match="NaN in row 2, column 1"):
        hmm.score(x)
    for final in ([0, 0], [1], [0, 2], 1):
        with pytest.raises(ValueError, match="final must have"):
            HMM(sticky(2), final=final)
