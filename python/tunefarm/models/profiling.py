"""Where a whole model's time goes. In there, a kernel meets the caches as its neighbours leave them."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tunefarm.checking.check import Array, as_array
from tunefarm.device.cores import CoreLease, split_cores
from tunefarm.models.loaded import ModelLibrary
from tunefarm.models.parts import Network
from tunefarm.pool import Worker
from tunefarm.shipping.loading import open_library

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 100


def profiles(network: Network, libraries: Sequence[Path], seconds: float) -> list[dict[str, float]]:
    """For each library, the time of one call of each part, from alternating runs on this machine.

    Over a range it is a mean in which each timed size counts alike, scaled to the typical size.
    """
    threads = network.target["num-cores"]
    cores, spent = split_cores(threads)[1], []
    with CoreLease(cores, threads) as lease, Worker(cores=lease.cores or cores) as worker:
        for case in network.timed:
            arrays = [
                as_array(case.blobs[each.initial], each) for each in case.problem.arguments if each.initial
            ]
            spent.append(
                worker.call(_profiles, libraries, arrays, len(network.parts), seconds / len(network.timed))
            )
    mean = np.mean([each * spent[0][0].sum() / (each[0].sum() or 1) for each in spent], axis=0)
    return [
        {part.name: float(n) / part.weight for part, n in zip(network.parts, row, strict=True)}
        for row in mean
    ]


def _profiles(libraries: Sequence[Path], arrays: list[Array], parts: int, seconds: float) -> Array:
    loaded = [ModelLibrary(*open_library(each)) for each in libraries]
    rounds: list[list[list[float]]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.monotonic() < deadline):
        # The first call takes the caches back from the other library.
        rounds.append([[each.seconds_by_part(arrays, parts) for _ in range(2)][-1] for each in loaded])
    return np.asarray(np.median(rounds, axis=0))
