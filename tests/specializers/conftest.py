import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="module", autouse=True)
def _twins_on_one_thread():
    """BLAS's threads only spin on their small products, for seconds if tests share the cores."""
    with threadpool_limits(1, "blas"):
        yield
