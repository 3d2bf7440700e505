"""How workloads, targets and times are spelt for people, and how a spelling finds its workload."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from tunefarm.records.lines import WorkloadInfo
from tunefarm.support import cpu
from tunefarm.support.errors import InputError

Target = str | dict[str, Any]
T = TypeVar("T")
_LIST_OPTIONS = {"keys", "libs", "mattr", "cl-opt"}


def parse_target(target: Target) -> dict[str, Any]:
    """A kind, an option string such as "llvm -mcpu=skylake", or JSON, as a dict."""
    if isinstance(target, dict):
        return target
    text = str(target).strip()
    if text.startswith("{"):
        try:
            return msgspec.json.decode(text, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"The target is not valid JSON: {error}. Give a kind, such as llvm.") from None
    return target_of_options(*re.split(r"\s+-{1,2}", text))


def target_of_options(kind: str, *options: str) -> dict[str, Any]:
    """Each option is "name=value", or a bare name for a switch."""
    parsed: dict[str, Any] = {"kind": kind or "unknown"}
    for option in options:
        name, equals, value = option.partition("=")
        name = "mtriple" if name == "target" else name
        parsed[name] = value.split(",") if name in _LIST_OPTIONS else value if equals else True
        if re.fullmatch(r"-?[0-9]{1,18}", value):
            parsed[name] = int(value)
    return parsed


def target_text(target: dict[str, Any]) -> str:
    options = (
        f"-{name}={value_text(value)}"
        for name, value in sorted(target.items())
        if name not in ("kind", "host") and value not in ("", [], None)
    )
    return " ".join([str(target.get("kind", "unknown")), *options])


def value_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(value_text, value))
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def label(workload: WorkloadInfo) -> str:
    """The name with its sizes, which tells apart the workloads of one kernel."""
    return f"{workload.name} {sizes_text(workload.sizes)}".rstrip() if workload.sizes else workload.name


def sizes_text(sizes: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value_text(size)}" for name, size in sizes.items())


def time_text(seconds: float) -> str:
    for unit, scale in (("h", 3600.0), ("min", 60.0), ("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale * (2 if scale > 1 else 1):
            return f"{seconds / scale:.4g} {unit}"
    return f"{seconds * 1e9:.4g} ns" if seconds else "0 s"


def unknown_workload(key: str) -> WorkloadInfo:
    """Stands in where a log has lost the line that describes a workload."""
    return WorkloadInfo(key=key, name=key, kind="unknown", target={"kind": "unknown"})


def matches(
    info: WorkloadInfo, workload: str | None, target: Target | None, farm_key: str | None = None
) -> bool:
    """`workload` is a key, a name, its first word or a label. Every option in `target` must agree."""
    names = (info.key, info.base, info.name, info.name.partition(" ")[0], label(info))
    if workload not in (None, *names) or farm_key not in (None, info.device and info.device.key):
        return False
    wanted = {} if target is None else parse_target(target)
    return all(_same(info.target.get(name, ""), value) for name, value in wanted.items())


def for_this_machine(entries: Sequence[T], info_of: Callable[[T], WorkloadInfo]) -> list[T]:
    """Of one workload's entries for several kinds of device, the one for the kind most like this machine."""

    def likeness(entry: T) -> tuple[bool, bool, int, bool]:
        info = info_of(entry)
        machine, needed = info.kernel.get("machine"), set(info.kernel.get("cpu_features", ()))
        runs = machine in (None, "", cpu.this_machine()) and needed <= set(cpu.here())
        is_same_model = bool(info.device and info.device.model == cpu.model())
        return runs, is_same_model, len(needed), bool(info.device and not info.device.key)

    groups: dict[str, list[T]] = {}
    for entry in entries:
        groups.setdefault(label(info_of(entry)), []).append(entry)
    chosen = []
    for group in groups.values():
        best = max(map(likeness, group))
        is_by_device = len({info_of(each).device for each in group}) == len(group)
        chosen += [each for each in group if not (is_by_device and best[0]) or likeness(each) == best]
    return chosen


def _same(recorded: Any, wanted: Any) -> bool:
    if isinstance(recorded, dict) and isinstance(wanted, dict):
        return all(_same(recorded.get(name, ""), value) for name, value in wanted.items())
    return bool(recorded == wanted) or value_text(recorded) == value_text(wanted)


def listing(workloads: Iterable[WorkloadInfo], limit: int = 20) -> str:
    rows = [
        f"\n  {info.key}  {label(info)}  ({target_text(info.target)})  {info.device or ''}".rstrip()
        for info in workloads
    ]
    return "".join(rows[:limit]) + (f"\n  and {len(rows) - limit} more" if len(rows) > limit else "")
