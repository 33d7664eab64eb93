"""Bytes moved with and without composition, and on a card the time too.

The argument is the back end: cuda-sim by default, or any GPU's. In the column "apart", the
memory map is emptied before every call, as if each component were a program of its own.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from common import Table, best_times, milliseconds

import pycasp
from pycasp import GMM, SVM, Pipeline, backends
from pycasp.backends.device import Device
from pycasp_apps.diarization import diarize, thesis

DEMO = Path(__file__).parent.parent / "demo" / "conversation.opus"
RATE = 16000


def forgetting(device: Device, call: Callable[..., object]) -> Callable[..., object]:
    def forget_and_call(*arguments: object, **keywords: object) -> object:
        while device.evict():
            pass
        return call(*arguments, **keywords)

    return forget_and_call


def one_by_one(stages: list[Callable[..., object]], value: object) -> None:
    for stage in stages:
        result = stage(value)
        value = value if isinstance(result, float) else result  # Training hands its input on.


@contextlib.contextmanager
def forgetful_diarizer(device: Device) -> Iterator[None]:
    calls = {
        name: forgetting(device, getattr(pycasp.gmm, name)) for name in ("train_many", "score_many")
    }
    with mock.patch.multiple(thesis.gmm, **calls):
        yield


def cases(device: Device) -> Iterator[tuple[str, list[Callable[[], object] | None]]]:
    """Each one's name, and how to run it apart, by plain calls, and composed."""
    samples, features = pycasp.load_audio(DEMO), partial(pycasp.mfcc, rate=RATE)
    (trained := GMM(64, 19, backend="openmp")).train(features(samples, backend="openmp"))
    background = GMM(64, 19, trained.params)

    def three_ways(
        make: Callable[[], list[Callable[..., object]]],
    ) -> list[Callable[[], object] | None]:
        return [
            lambda: one_by_one([forgetting(device, stage) for stage in make()], samples.copy()),
            lambda: one_by_one(make(), samples.copy()),
            lambda: Pipeline(*make())(samples.copy()),
        ]

    def train_and_score() -> list[Callable[..., object]]:
        model = GMM(64, 19, background.params)
        return [features, partial(model.train, min_em_iters=3, max_em_iters=3), model.score]

    def apart() -> None:
        with forgetful_diarizer(device):
            diarize(samples.copy(), rate=RATE, method="thesis")

    yield "MFCC, EM, scores", three_ways(train_and_score)
    if device.target.has_float64:
        rows = background.means.ravel() + np.random.default_rng(0).normal(size=(100, 64 * 19))
        (svm := SVM()).train(rows, np.arange(100) % 2)
        stages = [features, background.supervector, svm.classify]
        yield "MFCC, supervector, SVM", three_ways(lambda: stages)
    yield "diarization", [apart, None, lambda: diarize(samples.copy(), rate=RATE, method="thesis")]


def main() -> None:
    name = sys.argv[1] if sys.argv[1:] else "cuda-sim"
    pycasp.configure({"backend": name})
    sound = pycasp.load_audio(DEMO).nbytes
    title = f"kB up, besides {sound / 1e3:,.0f} of samples, and down, on {name}"
    table = Table(title, "work", *(way.ljust(30) for way in ("apart", "plain calls", "composed")))
    for case, ways in cases(backends.select("GMM").device):
        cells = []
        for way in ways:
            if way is None:
                cells.append("")
                continue
            way()
            with pycasp.transfers() as moved:
                way()
            cells.append(
                f"{(moved.bytes_uploaded - sound) / 1e3:,.0f} / {moved.bytes_downloaded / 1e3:,.0f}"
            )
            if name != "cuda-sim":
                cells[-1] += f" in {milliseconds(*best_times(way))}"
        table.row(case, *cells)


if __name__ == "__main__":
    main()
