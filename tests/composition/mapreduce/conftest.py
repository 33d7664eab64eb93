import contextlib
import functools
import os
import pickle
import queue

import cloudpickle
import pytest

from pycasp.composition.workers import Worker


@pytest.fixture
def reused_workers(_stand_in, monkeypatch):
    """Has the inline runner use two real processes that are already running."""
    monkeypatch.setattr("pycasp.composition.tasks.Worker", _stand_in)


@pytest.fixture(scope="session")
def _stand_in():
    """For `Worker`. Its processes are set up again for each job, as starting one takes longer."""

    def answer(request):
        if not callable(request):
            return current[0](request)
        current[:] = [request()]
        return None

    class Reused:
        is_open = True

        def __init__(self, _):
            self.ask = (worker := idle.get()).ask
            self.close, self.interrupt = functools.partial(idle.put, worker), lambda: None

    current, idle = [], queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(os.environ))) for _ in range(2)]
        for worker in workers:
            worker.ask(functools.partial(pickle.loads, cloudpickle.dumps(answer)))
            idle.put(worker)
        yield Reused
