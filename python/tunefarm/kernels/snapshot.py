"""A workload packed into its log line, so that the log serves when its files or its notebook are gone."""

import base64
import dataclasses
import zlib

import msgspec

from tunefarm.kernels.spec import Source
from tunefarm.kernels.task import Task, load_task
from tunefarm.records.lines import WorkloadInfo
from tunefarm.support.errors import InputError

MAX_SNAPSHOT_BYTES = 16 << 20  # Before packing. A workload that captures large arrays is left out.


def with_snapshot(task: Task) -> Task:
    source = msgspec.structs.replace(task.spec.source, files=tuple(task.spec.files.items()))
    data = msgspec.msgpack.encode(source)
    if len(data) > MAX_SNAPSHOT_BYTES or (source.text is None and source.pickled is None):
        return task
    info = msgspec.structs.replace(task.info, snapshot=base64.b64encode(zlib.compress(data)).decode())
    return dataclasses.replace(task, info=info)


def task_from_snapshot(info: WorkloadInfo) -> Task:
    """This runs the workload's code."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(info.snapshot or ""), MAX_SNAPSHOT_BYTES)
        source = msgspec.msgpack.decode(data, type=Source)
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise InputError(
            f"The log's copy of {info.name!r} is damaged ({error}). Name its file with --workload-file."
        ) from None
    task = load_task(source, sizes=info.sizes, target=info.target, cold=info.cold)
    # A pickled function's identity depends on whether its file can be read, so the key may differ.
    return dataclasses.replace(task, info=info, problem=msgspec.structs.replace(task.problem, key=info.key))
