import pytest

from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.pool import ForkServer


@pytest.fixture(scope="module")
def warm_compiler(nothing_left_behind):
    with ForkServer.shared(COMPILER_PRELOAD, WORKER_ENVIRONMENT):
        yield
