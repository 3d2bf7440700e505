"""What a device says of itself, and whether it can run a problem's artifacts."""

import platform
from collections.abc import Iterable, Sequence

from tunefarm.protocol.requests import Description, Problem
from tunefarm.records.lines import fingerprint
from tunefarm.support.machine import architecture, cpu_features, cpu_info, package_version


def describe(cores: Sequence[int]) -> Description:
    machine = architecture(platform.machine())
    cpu = cpu_info().get("model name") or cpu_info().get("CPU part", machine)
    tvm = package_version("apache-tvm")
    return Description(
        host=platform.node(),
        machine=machine,
        cpu=cpu,
        cpu_features=cpu_features(),
        cores=tuple(cores),
        tvm=tvm,
        fingerprint=fingerprint(
            machine, cpu, cpu_features(), tvm, platform.release(), platform.python_version()
        ),
    )


def mismatch(problem: Problem, host: str, machine: str, features: Iterable[str]) -> str | None:
    """Why a device cannot run what is built for `problem`, if it cannot."""
    if problem.machine and problem.machine != machine:
        return (
            f"Candidates are built for {problem.machine}, but {host} is {machine}. Give the device's "
            "triple in the target, such as "
            f"""--target '{{"kind": "llvm", "mtriple": "{machine}-linux-gnu"}}'."""
        )
    if missing := sorted(set(problem.cpu_features).difference(features)):
        return (
            f"Candidates are built for a CPU with {', '.join(missing)}, which {host} lacks. "
            """Name the device's CPU in the target, such as --target '{"kind": "llvm", "mcpu": "haswell"}'."""
        )
    return None
