"""MetaSchedule's LocalBuilder, with the arguments, results and messages that a stock script relies on."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from tunefarm.builder import local
from tunefarm.metaschedule.artifact import ModuleOrder, Note
from tunefarm.metaschedule.failed_builds import remember_failure
from tunefarm.metaschedule.hooks import Initializer, hook_pool
from tunefarm.pool import PopenPoolExecutor
from tunefarm.records.results import BuildResult
from tunefarm.records.status import StatusKind
from tunefarm.support.errors import require_positive
from tunefarm.tvm_api import plug_ins, stock_hooks
from tunefarm.tvm_api.compiler import to_json
from tunefarm.tvm_api.plug_ins import plain_target, plug_in, spare_unused_intrinsics
from tunefarm.tvm_api.stock_hooks import Hook


@plug_in
class LocalBuilder(plug_ins.BuilderBase):  # type: ignore[misc]
    """CPU kernels go through our builder and cache. Hooks and other targets get TVM's steps on our pool."""

    def __init__(
        self,
        *,
        max_workers: int | None = None,
        timeout_sec: float = 30.0,
        f_build: Hook = None,
        f_export: Hook = None,
        initializer: Initializer = None,
    ) -> None:
        require_positive(max_workers=max_workers, timeout_sec=timeout_sec)
        self.max_workers = max_workers or len(os.sched_getaffinity(0))
        self.timeout_sec, self.initializer = timeout_sec, initializer
        self.f_build, self.f_export = f_build, f_export
        self._pool = hook_pool(self.max_workers, timeout_sec, initializer, f_build, f_export)
        self._builder = local.LocalBuilder(timeout_sec, max_workers)
        self._finalize = weakref.finalize(self, _close, self._pool, self._builder)
        spare_unused_intrinsics()

    def build(self, build_inputs: Sequence[Any]) -> list[Any]:
        started: list[Future[Any]] = []
        try:
            started.extend(map(self._start, build_inputs))
            return [self._result(*each) for each in zip(started, build_inputs, strict=True)]
        finally:
            for future in started:
                future.cancel()

    def close(self) -> None:
        """Ends the workers. As with TVM's builder, the artifacts are the caller's to remove."""
        self._finalize()

    def _is_ours(self, given: Any) -> bool:
        if self.f_build or self.f_export or self.initializer:
            return False
        return given.target.kind.name == "llvm" and stock_hooks.is_one_tensor_function(given.mod)

    def _start(self, given: Any) -> Future[Any]:
        if self._is_ours(given):
            return self._builder.submit(ModuleOrder(to_json(given.mod), plain_target(given.target)))
        arguments = stock_hooks.build_arguments(given)
        return self._pool.submit(stock_hooks.build, self.f_build, self.f_export, *arguments)

    def _result(self, future: Future[Any], given: Any) -> Any:
        if not self._is_ours(given):
            if (error := future.exception()) is None:
                return plug_ins.build_result(future.result(), None)
            return plug_ins.build_result(None, self._message(isinstance(error, TimeoutError), str(error)))
        build: BuildResult = future.result()
        if build.filename is None:
            text = self._message(build.status is StatusKind.TIMEOUT, f"{build.error_msg}\n{build.output}")
            return plug_ins.build_result(None, remember_failure(text.strip(), build))
        # A script removes the artifact and then its folder, so nothing else may be in there.
        artifact = Path(shutil.copy(build.filename, tempfile.mkdtemp()))
        target, interface = plain_target(given.target), build.recipe["interface"]
        Note(target=target, interface=interface, build_seconds=build.time_cost).keep_for(artifact)
        return plug_ins.build_result(str(artifact), None)

    def _message(self, timed_out: bool, cause: str) -> str:
        if timed_out:
            return f"{plug_ins.BUILD_TIMEOUT_OPENING}, killed after {self.timeout_sec} seconds"
        return f"LocalBuilder: An exception occurred\n{cause}"


def _close(pool: PopenPoolExecutor, builder: local.LocalBuilder) -> None:
    pool.kill()
    builder.close()
