"""What the logs of earlier releases mean today."""

import base64
import zlib
from typing import Any

import msgspec

from tunefarm.records.lines import Run, WorkloadInfo
from tunefarm.records.results import MeasureResult
from tunefarm.support.errors import InputError

MAX_SNAPSHOT_BYTES = 16 << 20


def snapshot_of(info: WorkloadInfo) -> dict[str, Any]:
    """The workload that a line of version 2 holds: a file's `name` and `text`, or `pickled`, and `files`."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(info.snapshot or ""), MAX_SNAPSHOT_BYTES)
        return msgspec.msgpack.decode(data, type=dict[str, Any])
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise InputError(
            f"The log's copy of {info.name!r} is damaged ({error}). Name its file with --workload-file."
        ) from None


def without_private_data(info: WorkloadInfo) -> WorkloadInfo:
    """For a log that is passed on. A snapshot holds whatever the workload's functions refer to."""
    return msgspec.structs.replace(info, snapshot=None)


def was_measured_on(
    result: MeasureResult, run: Run | None, is_local: bool, host: str, cpu: str, fingerprint: str
) -> bool:
    """Whether a trial from before logs named a kind of device is from the kind that is described."""
    if not result.device:
        return True
    if is_local == (" (" in result.device or result.device.partition(":")[0].replace(".", "").isdecimal()):
        return False
    if is_local and run and run.environment.get("cpu"):
        return cpu.startswith(run.environment["cpu"])
    return result.environment == fingerprint or f"{host}:" in result.device
