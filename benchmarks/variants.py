"""Ten EM steps, PyCASP against itself: each variant against V1, two threads against one, and the
rule's choice against the tuned one. It tunes in a cache of its own."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from common import SHAPES, Shape, Table, best_times, fit, print_machine, problem

import pycasp
from pycasp import experimental

VARIANTS = ("V1", "V2", "V3", "V4", "fused")
FEW_COMPONENTS = (100_000, 39, 1)  # Where the rule leaves the fused pass.


def compare(table: Table, shape: Shape, cvtype: str, folder: Path) -> None:
    x, start = problem(shape, cvtype)

    def side(variant: str | None = None, **settings: object) -> Callable[[], object]:
        def run() -> object:
            pycasp.configure({"cache_dir": folder / "untuned", **settings})
            return fit(x, start, variant=variant)

        run()  # It builds, and tunes if it is to.
        return run

    tuning = functools.partial(side, autotune=True, cache_dir=folder / "tuned")
    *variants, one, two, ruled, tuned = best_times(
        *map(side, VARIANTS), side(threads=1), side(threads=2), side(), tuning()
    )
    kind = experimental.gmm_shape(cvtype, "float32", *shape[1:])
    winner = experimental.choices([kind])[str(kind)].partition(" (")[0]
    pycasp.configure({"cache_dir": folder / "untuned"})
    if experimental.choices([kind])[str(kind)].startswith(winner):
        winner = "the rule's choice"  # So the ratio shows only the noise.
    against_v1 = (variants[0] / seconds for seconds in variants[1:])
    table.row(f"{cvtype} {shape}", *against_v1, one / two, ruled / tuned, winner)


def main() -> None:
    print_machine()
    for name in ("PYCASP_CACHE_DIR", "OMP_NUM_THREADS"):  # They would override the settings here.
        os.environ.pop(name, None)
    title = "Times as fast as V1, as one thread, and as the rule's choice"
    table = Table(
        title, "rows, D, M", *VARIANTS[1:], "2 threads", "tuned", "tuning chose".ljust(36)
    )
    with tempfile.TemporaryDirectory() as folder:
        for cvtype, shapes in SHAPES.items():
            for shape in shapes:
                compare(table, shape, cvtype, Path(folder))
        compare(table, FEW_COMPONENTS, "full", Path(folder))


if __name__ == "__main__":
    main()
