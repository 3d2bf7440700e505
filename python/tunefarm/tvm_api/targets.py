"""Targets, as the plain dicts that TVM takes."""

import platform
import re
import shlex
from collections.abc import Collection
from typing import Any

import msgspec

from tunefarm.protocol.requests import Description
from tunefarm.records.naming import target_of_options
from tunefarm.support import cpu
from tunefarm.support.errors import InputError
from tunefarm.support.machine import architecture

Target = dict[str, Any]
KINDS = ("llvm", "cuda", "opencl", "c", "python", "command")
ACCELERATORS = ("cuda", "opencl")


def buildable_target(given: str | Target) -> Target:
    """From a dict, JSON, a kind or "llvm -mcpu=...". Stricter than reading a log, where any kind goes."""
    target: Any = given
    if isinstance(given, str):
        try:
            target = msgspec.json.decode(given) if given.lstrip().startswith("{") else _from_options(given)
        except (ValueError, msgspec.DecodeError) as error:
            raise InputError(f"Cannot read the target {given!r}: {error}.") from None
    elif hasattr(given, "export"):
        target = msgspec.json.decode(str(given))
    if not isinstance(target, dict) or target.get("kind") not in KINDS:
        raise InputError(
            f"The target {given!r} needs a kind among {', '.join(KINDS)}, "
            """such as "llvm -mcpu=skylake" or {"kind": "cuda", "arch": "sm_80"}."""
        )
    return dict(target)


def machine_of(target: Target) -> str:
    """The architecture that runs the target's host code."""
    host = target.get("host")
    triple = target.get("mtriple") or (buildable_target(host).get("mtriple") if host else None)
    return architecture(triple or platform.machine())


def is_cross(target: Target) -> bool:
    return machine_of(target) != architecture(platform.machine())


def default_for(kind: str, device: Description | None) -> Target:
    """The target for a workload that names none: this machine's, unless `device` cannot run that."""
    here = architecture(platform.machine())
    if kind == "cuda" and device and (named := re.search(r"\((sm_\d+)\)", device.accelerator)):
        return {"kind": kind, "arch": named[1]}
    if device is None or kind not in ("llvm", "c") or not device.machine:
        return {"kind": kind}
    offered = cpu.llvm_names(device.machine, device.cpu_features)
    runs_ours = device.machine == here and set(cpu.llvm_names(here, cpu.here())) <= set(offered)
    if runs_ours or (name := cpu.generic_cpu(device.machine, device.cpu_features)) is None:
        return {"kind": kind}
    target: Target = {"kind": kind, "mcpu": name}
    if device.machine != here:
        target["mtriple"] = f"{device.machine}-linux-gnu"
    if kind == "llvm" and offered:
        target["mattr"] = [f"+{each}" for each in offered]
    return target


def older_than(target: Target, features: Collection[str]) -> list[Target]:
    """What a portable library has code for besides `target`, which needs `features`. The best is first."""
    levels: dict[str, list[str]] = {"generic": []} if machine_of(target) == "aarch64" else {}
    if machine_of(target) == "x86_64":
        levels = {name: cpu.of_level(name) for name in ("x86-64-v4", "x86-64-v3", "x86-64-v2")}
    plain = {key: value for key, value in target.items() if key != "mattr"}
    return [{**plain, "mcpu": name} for name, needed in levels.items() if set(needed) < set(features)]


def device_type_of(target: Target) -> str:
    return str(target["kind"]) if target["kind"] in ACCELERATORS else "cpu"


def requirements_of(target: Target) -> dict[str, Any]:
    """The fields of a Problem that say which devices can run what is built for `target`."""
    return {
        "device_type": device_type_of(target),
        "machine": "" if target["kind"] in ("python", "opencl") else machine_of(target),
        "architecture": str(target.get("arch", "")) if target["kind"] == "cuda" else "",
    }


def _from_options(text: str) -> Target:
    kind, *options = shlex.split(text) or [""]
    for option in options:
        if "=" not in option:
            raise ValueError(f"write {option!r} as -name=value")
    return target_of_options(kind, *(option.lstrip("-") for option in options))
