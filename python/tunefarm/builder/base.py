"""What every builder does: one result per input, whatever happens."""

import os
import sys
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future

from tunefarm.builder.worker import DEFAULT_MAX_BYTES, ArtifactCache, Order
from tunefarm.kernels.task import MeasureInput
from tunefarm.kernels.toolchain import BuildFunc, Toolchain
from tunefarm.records.results import BuildResult
from tunefarm.support.closing import Closable
from tunefarm.support.errors import InputError, require_positive

DEFAULT_TIMEOUT_SECONDS = 30.0


class Builder(Closable):
    n_parallel: int

    def __init__(
        self,
        timeout: float,
        build_func: BuildFunc,
        cross_compiler: str | None,
        cache_dir: str | os.PathLike[str] | None,
        cache_bytes: int = DEFAULT_MAX_BYTES,
    ) -> None:
        require_positive(timeout=timeout, cache_bytes=cache_bytes)
        if not (callable(build_func) or build_func in ("default", "ndk")):
            raise InputError(
                f'build_func is "default", "ndk" or a function f(output, objects), not {build_func!r}.'
            )
        self.timeout = timeout
        self.toolchain = Toolchain(build_func, cross_compiler)
        self._cache = ArtifactCache.at(cache_dir, cache_bytes)
        self._cache_hold: int | None = None

    def build(self, inputs: Sequence[MeasureInput], verbose: int = 0) -> list[BuildResult]:
        """One result per input, in order. Raises only for a broken set-up, such as a missing compiler."""
        futures = [self.submit(candidate.order) for candidate in inputs]
        results = []
        try:
            for index, future in enumerate(futures):
                results.append(result := future.result())
                if verbose:
                    print(f"build {index}: {result.filename or result.error_msg}", file=sys.stderr)
        finally:
            for future in futures:
                future.cancel()
        return results

    @abstractmethod
    def submit(self, order: Order, give_up_seconds: float | None = None) -> "Future[BuildResult]":
        """Starts one build. One that outlasts `give_up_seconds` is given up before the timeout."""

    def close(self) -> None:
        """Ends its processes and any build under way. It may be repeated."""
        hold, self._cache_hold = self._cache_hold, None
        if hold is not None:
            self._cache.leave(hold)
