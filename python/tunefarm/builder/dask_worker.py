"""What a DaskBuilder runs inside Dask's workers."""

import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from tunefarm._version import __version__
from tunefarm.builder.local import LocalBuilder
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.support import cpu, machine, surroundings
from tunefarm.support.errors import SetupError

IDLE_POOL_SECONDS = 120.0  # A client that was killed never asks for its pools to be closed.


@dataclass(frozen=True)
class BuildSettings:
    name: str
    timeout: float
    toolchain: Toolchain
    software: str
    cpu_features: tuple[str, ...]


class _ImpatientBuilder(LocalBuilder):
    _patient = False  # The tuner has other workers to turn to, and waits only if it has none.


@dataclass
class _Pool:
    builder: LocalBuilder
    busy: int = 0
    expiry: threading.Timer | None = None


_pools: dict[str, _Pool] = {}
_pools_lock = threading.Lock()


def software_here() -> str:
    tvm = machine.package_version("apache-tvm")
    return f"tunefarm {__version__} and TVM {tvm} on {machine.architecture(platform.machine())}"


def build_here(threads: int, message: bytes) -> bytes:
    settings, order, give_up_seconds = cloudpickle.loads(message)
    with _builder(settings, threads) as builder:
        result = builder.submit(order, give_up_seconds).result()
        artifact = Path(result.filename).read_bytes() if result.filename else b""
    _require_same_cpu(settings, result.recipe)
    reply: bytes = cloudpickle.dumps((result, artifact))
    return reply


def control_here(threads: int, message: bytes) -> str | None:
    """What went wrong, if anything. Raises for a worker that is unlike the tuner."""
    settings, preload, known_good, recipe = cloudpickle.loads(message)
    with _builder(settings, threads) as builder:
        _require_same_cpu(settings, recipe)
        try:
            return builder.control_with(preload, known_good).result()
        except Exception as error:
            return surroundings.explained(error)


def _require_same_cpu(settings: BuildSettings, recipe: dict[str, Any]) -> None:
    cpus = [flag for flag in recipe.get("flags", ()) if flag.startswith(("-march=", "-mcpu="))]
    if cpus and cpus[-1].endswith("=native") and settings.cpu_features != cpu.here():
        raise SetupError(
            f"The kernel is built with {cpus[-1]}, but the Dask worker on {platform.node()} has another CPU "
            "than the tuner. Name the CPU in the target, such as --target 'c -mcpu=haswell'."
        )


@contextmanager
def _builder(settings: BuildSettings, threads: int) -> Iterator[LocalBuilder]:
    if settings.software != software_here():
        raise SetupError(
            f"The Dask worker on {platform.node()} has {software_here()}, and the tuner has "
            f"{settings.software}. Give them the same."
        )
    with _pools_lock:
        if settings.name not in _pools:
            tools = settings.toolchain
            builder = _ImpatientBuilder(
                settings.timeout, threads, tools.build_func, cross_compiler=tools.cross_compiler
            )
            _pools[settings.name] = _Pool(builder)
        pool = _pools[settings.name]
        pool.busy += 1
        if pool.expiry is not None:
            pool.expiry.cancel()
    try:
        yield pool.builder
    finally:
        with _pools_lock:
            pool.busy -= 1
            if not pool.busy and settings.name in _pools:
                pool.expiry = threading.Timer(IDLE_POOL_SECONDS, close_pool, (settings.name, True))
                pool.expiry.daemon = True
                pool.expiry.start()


def close_pool(name: str, only_if_idle: bool = False) -> None:
    with _pools_lock:
        pool = _pools.get(name)
        if pool is None or (only_if_idle and pool.busy):
            return
        del _pools[name]
    if pool.expiry is not None:
        pool.expiry.cancel()
    pool.builder.close()
