"""Running a user's TVMScript."""

import linecache
import re
import sys
import types
from typing import Any

from tunefarm.tvm_api.modules import tvm

# What TVM's printer leaves as comments.
_PRELUDE = "import tvm\nfrom tvm.script import ir as I, tirx as T\nfrom tvm.tirx.layout import Axis"


def unwrapped(value: Any) -> Any:
    """A Schedule's module; anything else as it is."""
    return value.mod if isinstance(value, tvm.s_tir.Schedule) else value


def last_defined(text: str, filename: str, names: dict[str, Any]) -> Any:
    """The last PrimFunc or module that `text` names when it runs with `names` defined, or None."""
    module = sys.modules["tunefarm_candidate"] = types.ModuleType("tunefarm_candidate")
    module.__file__, scope = filename, vars(module)
    exec(_PRELUDE, scope)
    scope.update(names)
    # The parser reads a decorated function's source from its file.
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
    exec(compile(text, filename, "exec"), scope)
    kinds = (tvm.tirx.PrimFunc, tvm.IRModule)
    return next((each for each in map(unwrapped, reversed(scope.values())) if isinstance(each, kinds)), None)


def line_of(error: BaseException, filename: str) -> int | None:
    """The line that the parser's diagnostic points at, for showing."""
    found = re.search(rf"{re.escape(filename)}:(\d+)", str(error))
    return int(found[1]) if found else None


def complaint(error: BaseException) -> str:
    first = next(iter(str(error).strip().splitlines()), "")
    return first if first.startswith("error:") else f"error: {type(error).__name__}: {first}"
