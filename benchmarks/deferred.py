"""Plain loops inside `pycasp.deferred()` against the same loops outside it."""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import Table, best_times, milliseconds, print_machine

import pycasp

N_CALLS, N_FEATURES = 64, 19
MODELS = (2_000, 8), (6_000, 16), (30_000, 16)  # A speaker's frames, and the Gaussians.


@pycasp.elementwise
def gain(x: float) -> float:
    return 0.5 * x + 1


def speakers(n_rows: int, n_components: int) -> Callable[[], object]:
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 2, (N_CALLS, 32, N_FEATURES))
    own = [rng.normal(rng.choice(each, n_rows)).astype(np.float32) for each in centres]

    def loop() -> object:
        scores = []
        for frames in own:
            model = pycasp.GMM(n_components, N_FEATURES)
            model.train(frames)
            scores.append(model.score(frames).mean())
        return scores

    return loop


def recordings(files: list[Path]) -> Callable[[], object]:
    (model := pycasp.GMM(64, N_FEATURES)).train(pycasp.mfcc(files[0]))

    def loop() -> object:
        paths = itertools.islice(itertools.cycle(files), N_CALLS)
        # A rate of its own for each, or a file that comes twice would be decoded once.
        sounds = (
            pycasp.load_audio(path, 16000 + 50 * (k // len(files))) for k, path in enumerate(paths)
        )
        return [model.score(pycasp.mfcc(samples, 16000)).mean() for samples in sounds]

    return loop


def inside(loop: Callable[[], object]) -> Callable[[], object]:
    def run() -> object:
        with pycasp.deferred():
            return loop()

    return run


def main(files: list[Path]) -> None:
    print_machine()
    large = np.random.default_rng(0).standard_normal((1_000_000, N_FEATURES), np.float32)
    (model := pycasp.GMM(256, N_FEATURES)).train(large[:20_000])
    loops = {f"{N_CALLS} GMMs of {m} on {n:,} rows": speakers(n, m) for n, m in MODELS}
    loops[f"{N_CALLS} files"] = recordings(files)
    loops["one call on 1,000,000 rows"] = lambda: model.score(large)
    loops["one call on 100,000 rows"] = lambda: model.score(large[:100_000])
    loops["three compiled functions"] = lambda: gain(gain(gain(large)))
    table = Table("Loops", "work".ljust(32), "plain", "deferred", "speed-up")
    for name, loop in loops.items():
        plain, deferred = best_times(loop, inside(loop), seconds=2)
        table.row(name, milliseconds(plain), milliseconds(deferred), plain / deferred)
    nothing = pycasp.defer(abs, pure=True)
    (seconds,) = best_times(inside(lambda: [nothing(k) for k in range(1000)]), seconds=1)
    print(f"\nA task that does nothing takes {seconds:.3f} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    main(**vars(parser.parse_args()))
