"""Looking at a schedule without building it: whether it is valid, which program it is, and its features."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunefarm.builder.local import BuildPool
from tunefarm.kernels.space import config_key
from tunefarm.kernels.spec import BuildSpec
from tunefarm.kernels.task import Task
from tunefarm.kernels.tir.generated import is_generated
from tunefarm.kernels.tir.kernel import TirKernel
from tunefarm.pool import TaskTimeout, WorkerDied
from tunefarm.records.results import Config
from tunefarm.support.errors import InvalidConfig

FEATURE_COUNT = 2 * 164
_SECONDS_EACH = 5.0
_REMEMBERED = 1024


class Inspection(NamedTuple):
    program: int  # The scheduled module's structural hash.
    features: NDArray[np.float32]


def _inspect(spec: BuildSpec, configs: Sequence[Config]) -> list[Inspection | None]:
    from tunefarm.tvm_api.compiler import program_hash

    kernel = spec.source.load().kernel
    assert isinstance(kernel, TirKernel)
    scheduler = kernel.scheduler(spec)
    found: list[Inspection | None] = []
    for config in configs:
        if is_generated(config) and scheduler.is_automatic:  # Always valid, and TVM's features need blocks.
            found.append(Inspection(hash(config_key(config)), np.zeros(FEATURE_COUNT, np.float32)))
            continue
        try:
            schedule = scheduler.apply(config)
            found.append(Inspection(program_hash(schedule.mod), scheduler.features(schedule)))
        except (InvalidConfig, RuntimeError, ValueError):
            found.append(None)
    return found


class Inspector:
    def __init__(self, task: Task, build_pool: BuildPool | None) -> None:
        self._spec = task.spec
        self._build_pool = build_pool or BuildPool()
        self._owns_pool = build_pool is None
        self._seen: OrderedDict[bytes, Inspection | None] = OrderedDict()

    def inspect(self, configs: Sequence[Config]) -> list[Inspection | None]:
        """None for a configuration that gives no program."""
        keys = [config_key(config) for config in configs]
        new = {key: config for key, config in zip(keys, configs, strict=True) if key not in self._seen}
        pool, preload = self._build_pool, self._spec.source.preload
        shares = [list(new)[start :: pool.size] for start in range(min(pool.size, len(new)))]
        futures = []
        for share in shares:
            arguments = (self._spec, [new[key] for key in share])
            futures.append(pool.submit(preload, _inspect, arguments, _SECONDS_EACH * (len(share) + 4)))
        for share, future in zip(shares, futures, strict=True):
            try:
                found = future.result()
            except (TaskTimeout, WorkerDied):  # The search passes over these, at the cost of a few.
                found = [None] * len(share)
            self._seen.update(zip(share, found, strict=True))
        for key in keys:
            self._seen.move_to_end(key)
        inspections = [self._seen[key] for key in keys]
        while len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        return inspections

    def features(self, configs: Sequence[Config]) -> NDArray[np.float32]:
        nothing = np.zeros(FEATURE_COUNT, np.float32)
        return np.array([each.features if each else nothing for each in self.inspect(configs)])

    def close(self) -> None:
        if self._owns_pool:
            self._build_pool.close()
