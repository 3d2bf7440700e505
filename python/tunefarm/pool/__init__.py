"""Worker processes that can time out, crash or be killed without leaving anything behind.

What is imported here but is not in `__all__` is for tunefarm's own use.
"""

from tunefarm.guest.plain import Stored
from tunefarm.pool.executor import MapResult, PopenPoolExecutor
from tunefarm.pool.executor import TaskFuture as TaskFuture
from tunefarm.pool.failures import RemoteError, StateLost, TaskTimeout, WorkerDied
from tunefarm.pool.forkserver import ForkServer as ForkServer
from tunefarm.pool.popen_worker import PopenWorker
from tunefarm.pool.scratch import Scratch as Scratch
from tunefarm.pool.stateful import Environment, StatefulWorker
from tunefarm.pool.worker import Worker
from tunefarm.records.status import StatusKind

__all__ = [
    "Environment",
    "MapResult",
    "PopenPoolExecutor",
    "PopenWorker",
    "RemoteError",
    "StateLost",
    "StatefulWorker",
    "StatusKind",
    "Stored",
    "TaskTimeout",
    "Worker",
    "WorkerDied",
]
