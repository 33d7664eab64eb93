"""What else a user waits for: more rows, many small models, a start, a first build, and Ctrl-C."""

import copy
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from common import Table, best_times, fit, milliseconds, print_machine, problem

import pycasp
from pycasp import GMM, gmm
from pycasp.specializers.rows import Rows

FRAMES_IN_500_HOURS = 500 * 3600 * 100


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def ten_times_the_rows(table: Table, cvtype: str) -> None:
    x, start = problem((2_000_000, 19, 16), cvtype)
    few, many = best_times(lambda: fit(x[:200_000], start), lambda: fit(x, start))
    table.row(f"Time for 2M rows over that for 200k, {cvtype}", many / few)


def many_models(table: Table) -> None:
    """As in diarizing a minute or two: 16 models of 5 Gaussians, on 500 frames each."""
    x, start = problem((8000, 19, 5))
    model, shares = GMM(5, 19, start), [[(row, row + 500)] for row in range(0, len(x), 500)]
    models = [copy.copy(model) for _ in shares]
    rule: dict[str, Any] = {"min_em_iters": 3, "max_em_iters": 3}
    apart, together, scored_apart, scored_together = best_times(
        lambda: [copy.copy(model).train_on_subset(x, rows, **rule) for rows in shares],
        lambda: gmm.train_many([copy.copy(model) for _ in shares], x, shares, **rule),
        lambda: [each.score(x) for each in models],
        lambda: gmm.score_many(models, x),
    )
    table.row("train_many, times as fast as 16 calls", apart / together)
    table.row("score_many, times as fast as 16 calls", scored_apart / scored_together)


def start_on_500_hours(table: Table) -> None:
    """The collection is one array over and over, so no disk is timed."""
    x, _ = problem((100_000, 39, 512))
    corpus = [x] * (FRAMES_IN_500_HOURS // len(x))
    GMM(4, 39).train(x)
    taken = seconds(lambda: GMM(2048, 39)._start(Rows.check(corpus, 39)))
    table.row("Start of 2,048 components over 500 hours", milliseconds(taken))


def ctrl_c(table: Table) -> None:
    x, waits = problem((1_000_000, 39, 8))[0], []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for cvtype, variant in [("diag", None), ("full", None), ("full", "V1")]:
        model = GMM(2048, 39, means=x[:2048], cvtype=cvtype, variant=variant)
        model.train(x[:3000], min_em_iters=0, max_em_iters=0)
        for delay in (0.5, 0.9, 1.3):
            began = time.perf_counter()
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                model.train(x, tolerance=0)
            except KeyboardInterrupt:
                waits.append(time.perf_counter() - began - delay)
    table.row("Longest wait for Ctrl-C, 2,048 components", milliseconds(max(waits)))


def first_calls(table: Table) -> None:
    os.environ.pop("PYCASP_CACHE_DIR", None)
    with tempfile.TemporaryDirectory() as folder:
        pycasp.configure({"cache_dir": folder})
        for cvtype in ("diag", "full"):
            problems = [problem((100, D, 4), cvtype) for D in (4, 19, 39, 60, 200)]
            taken = [seconds(lambda each=each: fit(*each)) for each in problems]
            table.row(f"Slowest first call of five shapes, {cvtype}", milliseconds(max(taken)))
        taken = [seconds(lambda D=D: GMM(4, D).train(np.eye(D, dtype="f4"))) for D in (13, 20, 40)]
        table.row("The same with a k-means start, of three", milliseconds(max(taken)))
        pycasp.configure(None)


def main() -> None:
    print_machine()
    table = Table("Other costs", "measure".ljust(44), "result    ")
    for cvtype in ("diag", "full"):
        ten_times_the_rows(table, cvtype)
    for measure in (many_models, start_on_500_hours, ctrl_c, first_calls):
        measure(table)


if __name__ == "__main__":
    main()
