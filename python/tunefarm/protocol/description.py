"""What a device says of itself."""

import platform
from collections.abc import Sequence

from tunefarm.protocol.requests import Description
from tunefarm.records.lines import fingerprint
from tunefarm.support import cpu
from tunefarm.support.machine import cpu_info, package_version


def describe(cores: Sequence[int] = ()) -> Description:
    machine, tvm, info = cpu.this_machine(), package_version("apache-tvm"), cpu_info()
    # Logs hold this fingerprint, so what goes into it stays as it is.
    listed = (
        info.get("model name") or info.get("CPU part", machine),
        sorted((info.get("flags") or info.get("Features", "")).split()),
    )
    return Description(
        host=platform.node(),
        machine=machine,
        cpu=cpu.model(),
        cpu_features=cpu.here(),
        cores=tuple(cores),
        tvm=tvm,
        fingerprint=fingerprint(machine, *listed, tvm, platform.release(), platform.python_version()),
    )
