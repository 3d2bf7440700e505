"""Where a whole model's time goes. In there, a kernel meets the caches as its neighbours leave them."""

import os
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tunefarm.checking.check import Array, as_array
from tunefarm.device.cores import CoreLease, split_cores
from tunefarm.kernels.spec import WORKER_ENVIRONMENT
from tunefarm.models.parts import Network
from tunefarm.pool import Worker

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 100


def profiles(network: Network, libraries: Sequence[Path], seconds: float) -> list[dict[str, float]]:
    """For each library, the time of one call of each part, from alternating runs on this machine."""
    problem, blobs = network.cases[0].problem, network.cases[0].blobs
    arrays = [as_array(blobs[each.initial], each) for each in problem.arguments if each.initial]
    cores = split_cores(problem.threads)[1]
    environment = WORKER_ENVIRONMENT | {"TVM_NUM_THREADS": str(problem.threads)}
    with (
        CoreLease(cores, problem.threads) as lease,
        Worker(env=environment, cores=lease.cores or cores) as worker,
    ):
        spent = worker.call(_profiles, libraries, arrays, seconds)
    return [{part.name: each.get(part.symbol, 0.0) / part.weight for part in network.parts} for each in spent]


def _profiles(libraries: Sequence[Path], arrays: list[Array], seconds: float) -> list[dict[str, float]]:
    from tunefarm.tvm_api.relax_machine import Machine

    machines = [Machine(os.fspath(each)) for each in libraries]
    rounds: list[list[Mapping[str, float]]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.monotonic() < deadline):
        # The first call takes the caches back from the other library.
        rounds.append([[each.seconds_by_function(arrays) for _ in range(2)][-1] for each in machines])
    return [
        {name: statistics.median(each[name] for each in runs) for name in runs[0]}
        for runs in zip(*rounds, strict=True)
    ]
