"""MetaSchedule's builder, on our pool and artifact cache."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunefarm.builder.base import DEFAULT_TIMEOUT_SECONDS
from tunefarm.builder.local import LocalBuilder
from tunefarm.kernels.spec import COMPILER_PRELOAD
from tunefarm.kernels.toolchain import BuildFunc
from tunefarm.metaschedule.artifact import ModuleOrder, Note
from tunefarm.metaschedule.failed_builds import remember_failure
from tunefarm.pool import Scratch
from tunefarm.records.results import BuildResult
from tunefarm.support.errors import require_positive
from tunefarm.tvm_api import plug_ins
from tunefarm.tvm_api.compiler import to_json
from tunefarm.tvm_api.plug_ins import plain_target, plug_in, spare_unused_intrinsics
from tunefarm.tvm_api.targets import Target

# Folders whose Builder was dropped while its artifacts may still be wanted. They go at exit.
_outliving: list[Scratch] = []


@plug_in
class Builder(plug_ins.BuilderBase):  # type: ignore[misc]
    """Builds `max_workers` candidates at a time (by default one a core), each within `timeout_sec`."""

    def __init__(
        self,
        max_workers: int | None = None,
        timeout_sec: float = DEFAULT_TIMEOUT_SECONDS,
        *,
        build_func: BuildFunc = "default",
        cross_compiler: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        require_positive(max_workers=max_workers, timeout_sec=timeout_sec)
        self._builder = LocalBuilder(
            timeout_sec, max_workers, build_func, cross_compiler=cross_compiler, cache_dir=cache_dir
        )
        self.max_workers, self.timeout_sec = self._builder.n_parallel, timeout_sec
        self._scratches: list[Scratch] = []  # One while there are artifacts.
        weakref.finalize(self, _drop, self._builder, self._scratches)
        self._builder.build_pool.pool(
            COMPILER_PRELOAD
        )  # Loads TVM while the loop makes its first candidates.
        spare_unused_intrinsics()

    def build(self, build_inputs: Sequence[Any]) -> list[Any]:
        started = []
        try:
            for each in build_inputs:
                order = ModuleOrder(to_json(each.mod), plain_target(each.target))
                started.append((self._builder.submit(order), order.target))
            return [self._handed_over(future.result(), target) for future, target in started]
        finally:
            for future, _ in started:
                future.cancel()

    def close(self) -> None:
        """Ends the workers and removes any artifact that TVM has not."""
        self._builder.close()
        while self._scratches:
            self._scratches.pop().close()

    def _handed_over(self, build: BuildResult, target: Target) -> Any:
        if build.filename is None:
            message = build.error_msg.replace("--build-timeout", "the Builder's timeout_sec")
            return plug_ins.build_result(None, remember_failure(f"{message}\n{build.output}".strip(), build))
        if not self._scratches:
            self._scratches.append(Scratch())
        # TVM removes the whole folder of an artifact that it is done with.
        artifact = Path(tempfile.mkdtemp(dir=self._scratches[0].path), Path(build.filename).name)
        shutil.copyfile(build.filename, artifact)
        note = Note(target=target, interface=build.recipe["interface"], build_seconds=build.time_cost)
        note.leave_beside(artifact)
        return plug_ins.build_result(str(artifact), None)


def _drop(builder: LocalBuilder, scratches: list[Scratch]) -> None:
    builder.close()
    for scratch in scratches:
        if any(scratch.path.glob("*")):
            _outliving.append(scratch)
        else:
            scratch.close()
