import pytest

from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.pool import Worker


@pytest.fixture(scope="module")
def warm_compiler(nothing_left_behind):
    """Holds the fork server, so that TVM is loaded once for all of a module's workers."""
    with Worker(preload=COMPILER_PRELOAD, env=WORKER_ENVIRONMENT) as worker:
        worker.start()
        yield
