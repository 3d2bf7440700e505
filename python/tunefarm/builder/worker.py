"""One build, inside a worker."""

import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, Protocol

from tunefarm.builder.cache import ArtifactCache
from tunefarm.kernels.toolchain import CompileError, Toolchain
from tunefarm.kernels.workload import Plan
from tunefarm.records.results import BuildResult
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.support.errors import InvalidConfig, TunefarmError

MESSAGE_CHARACTERS = 600
OUTPUT_CHARACTERS = 2000


class Order(Protocol):
    """Something that a worker can plan and build."""

    @property
    def preload(self) -> tuple[str, ...]: ...

    def plan(self, toolchain: Toolchain) -> Plan: ...


def failed_build(
    error_no: MeasureErrorNo,
    cause: Cause,
    message: str,
    output: str,
    seconds: float,
    recipe: dict[str, Any] | None = None,
) -> BuildResult:
    stage = Stage.INSTANTIATE if error_no is MeasureErrorNo.INSTANTIATION_ERROR else Stage.BUILD
    return BuildResult(
        error_no=error_no,
        error_msg=message[:MESSAGE_CHARACTERS],
        time_cost=seconds,
        stage=stage.value,
        cause=cause.value,
        output=output[-OUTPUT_CHARACTERS:],
        recipe=recipe or {},
    )


def build(order: Order, toolchain: Toolchain, cache: ArtifactCache) -> BuildResult:
    """Raises only for a broken set-up or workload, which no other candidate would escape."""
    began = time.monotonic()
    recipe: dict[str, Any] = {}
    try:
        plan = order.plan(toolchain)
        recipe = plan.recipe
        path = found = cache.find(plan.key)
        if path is None:
            with tempfile.TemporaryDirectory() as folder:
                path = cache.add(plan.key, plan.make(Path(folder)))
        return BuildResult(
            filename=str(path), time_cost=time.monotonic() - began, cached=bool(found), recipe=recipe
        )
    except TunefarmError:
        raise
    except InvalidConfig as error:
        failure = (MeasureErrorNo.INSTANTIATION_ERROR, Cause.INVALID_CONFIG, str(error), "")
    except CompileError as error:
        failure = (MeasureErrorNo.COMPILE_HOST, Cause.COMPILE_ERROR, str(error), error.output)
    except Exception as error:
        cause = Cause.OUT_OF_MEMORY if isinstance(error, MemoryError) else Cause.COMPILE_ERROR
        failure = (
            MeasureErrorNo.COMPILE_HOST,
            cause,
            f"{type(error).__name__}: {error}",
            traceback.format_exc(),
        )
    return failed_build(*failure, time.monotonic() - began, recipe)
