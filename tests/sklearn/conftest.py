import pytest
import sklearn.cluster  # noqa: F401 (it loads the thread pools that are to be limited)
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="module", autouse=True)
def _scikit_learn_on_one_thread():
    """On such small data its threads only spin, for seconds if other tests share the cores."""
    with threadpool_limits(1):
        yield
