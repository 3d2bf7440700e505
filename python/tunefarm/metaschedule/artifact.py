"""What the Builder asks of a worker, and the note that it leaves for the Runner beside an artifact."""

from pathlib import Path
from typing import Any

import msgspec

from tunefarm.kernels.spec import COMPILER_PRELOAD
from tunefarm.kernels.tir import standalone
from tunefarm.kernels.tir.interface import Interface
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Plan
from tunefarm.tvm_api.compiler import from_json
from tunefarm.tvm_api.targets import Target

NOTE_VERSION = 1
_NOTE_NAME = "tunefarm.json"
_KEPT_NOTES = 4096
_kept: dict[Path, "Note"] = {}


class ModuleOrder(msgspec.Struct, frozen=True):
    """A scheduled module, as TVM saves it."""

    module: str
    target: Target

    @property
    def preload(self) -> tuple[str, ...]:
        return COMPILER_PRELOAD

    def plan(self, toolchain: Toolchain) -> Plan:
        return standalone.plan(from_json(self.module), self.target, toolchain, prepacked=True)


class Note(msgspec.Struct, frozen=True, kw_only=True):
    version: int = NOTE_VERSION
    target: dict[str, Any]
    interface: Interface
    build_seconds: float = 0.0

    def leave_beside(self, artifact: Path) -> None:
        artifact.with_name(_NOTE_NAME).write_bytes(msgspec.json.encode(self))

    def keep_for(self, artifact: Path) -> None:
        """For an artifact that must be alone in its folder. Only this process will find the note."""
        _kept[artifact] = self
        if len(_kept) > _KEPT_NOTES:
            del _kept[next(iter(_kept))]

    @classmethod
    def found_beside(cls, artifact: Path) -> "Note | None":
        if artifact in _kept:
            return _kept[artifact]
        try:
            note = msgspec.json.decode((artifact.parent / _NOTE_NAME).read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError):
            return None
        return note if note.version == NOTE_VERSION else None
