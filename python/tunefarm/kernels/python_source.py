"""Python text that stands in for a PythonKernel's code."""

import ast
from collections.abc import Callable
from typing import Any

from tunefarm.kernels.workload import CODE_FOLDER
from tunefarm.records.results import Config
from tunefarm.support.tools import CompileError

FILENAME = f"{CODE_FOLDER}/candidate.py"


def maker_of(text: str, knobs: Config, own_name: str) -> Callable[..., Callable[..., Any]]:
    """A PythonKernel's `make` for the text. It travels by value, so it uses nothing of this module's."""
    entry, wanted = _entry(text, knobs, own_name)
    filename = FILENAME

    def make(**_: Any) -> Callable[..., Any]:
        import linecache
        import sys
        import types

        module = sys.modules["tunefarm_candidate"] = types.ModuleType("tunefarm_candidate")
        module.__file__ = filename
        linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
        exec(compile(text, filename, "exec"), vars(module))
        function: Callable[..., Any] = vars(module)[entry]
        return function if wanted is None else function(**wanted)

    return make


def parsed(text: str) -> ast.Module:
    try:
        compile(text, FILENAME, "exec")  # It finds mistakes that parsing alone does not.
        return ast.parse(text)
    except (SyntaxError, ValueError) as error:
        line, shown = getattr(error, "lineno", None) or 1, getattr(error, "text", None) or ""
        raise CompileError(f"{FILENAME}:{line}: error: {getattr(error, 'msg', error)}\n{shown}") from None


def _entry(text: str, knobs: Config, own_name: str) -> tuple[str, Config | None]:
    """The name to call, and the knobs to give it; None if it is the kernel itself and makes none."""
    body = parsed(text).body
    functions = {each.name: each.args for each in body if isinstance(each, ast.FunctionDef)}
    assigned = {
        name.id
        for each in body
        if isinstance(each, ast.Assign)
        for name in each.targets
        if isinstance(name, ast.Name)
    }
    usual = [name for name in ("make", own_name, "run", "kernel") if name in functions or name in assigned]
    public = [name for name in functions if not name.startswith("_")]
    if not usual and len(public) != 1:
        raise CompileError(
            f"{FILENAME}:1: error: Define run(...), which takes the inputs, or make(**knobs), which returns "
            "such a function."
        )
    entry = (usual or public)[0]
    if entry not in ("make", own_name):
        return entry, None
    if (arguments := functions.get(entry)) is None or arguments.kwarg:
        return entry, knobs
    names = [each.arg for each in (*arguments.args, *arguments.kwonlyargs)]
    return entry, {name: knobs[name] for name in names if name in knobs}
