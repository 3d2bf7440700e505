"""Kernels that are Python callables: NumPy, PyTorch or Triton code."""

import ast
import base64
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from tunefarm.kernels.input_recipe import code_hash, is_only_code, names_in
from tunefarm.kernels.python_source import maker_of
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Analysis, Kernel, Plan, Spec, Target
from tunefarm.records.code import Code
from tunefarm.records.lines import digest
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError

_CELL = re.compile(r"/ipykernel_\d+/|^<ipython-input-")


def code_identity(function: Callable[..., Any], spec: Spec) -> str:
    """Changes when the function may have. Its file stands for it, since it may call anything in there."""
    if spec.source.text is not None:
        siblings = (Path(str(module.__file__)).read_bytes() for module in spec.source.siblings())
        read = _results_of_calls(spec.source.text)
        return spec.source.text + "".join(map(digest, siblings)) + _settings(function, read)
    captured = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    captured += getattr(function, "__defaults__", None) or ()
    plain = [
        digest(value.tobytes()) if isinstance(value, np.ndarray) else value
        for value in captured
        if isinstance(value, int | float | str | tuple | list | dict | np.ndarray)
    ]
    if _CELL.search(getattr(getattr(function, "__code__", None), "co_filename", "")):
        return repr(code_hash(function))  # A cell's file name changes whenever the notebook restarts.
    try:
        return inspect.getsource(function) + re.sub(" at 0x[0-9a-f]+", "", repr(plain)) + _settings(function)
    except (OSError, TypeError):
        return digest(cloudpickle.dumps(function))


def _results_of_calls(text: str) -> set[str]:
    """Names whose values a file's text does not settle: they may come from a file or the environment."""
    names: set[str] = set()
    for statement in ast.parse(text).body:
        parts = [] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else list(ast.walk(statement))
        used = {each.id for each in parts if isinstance(each, ast.Name)}
        if used & names or any(isinstance(each, ast.Call | ast.Attribute) for each in parts):
            names |= {
                each.id for each in parts if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
            }
    return names


def _settings(function: Callable[..., Any], among: set[str] | None = None) -> str:
    """The plain global values that a function, or another of its file's that it calls, goes by."""
    found: dict[str, Any] = {}
    scope: dict[str, Any] = getattr(function, "__globals__", {})
    waiting = [function]
    while waiting:
        code = getattr(waiting.pop(), "__code__", None)
        for name in set(names_in(code) if code else ()).intersection(scope).difference(found):
            found[name] = scope[name]
            waiting += [scope[name]] if getattr(scope[name], "__globals__", None) is scope else []
    plain = [
        (name, value)
        for name, value in sorted(found.items())
        if isinstance(value, int | float | str | tuple | list | dict) and (among is None or name in among)
    ]
    return re.sub(" at 0x[0-9a-f]+", "", repr(plain)) if plain else ""


class PythonKernel(Kernel):
    """`make(**knobs)` gives the callable to time, which is called with the inputs."""

    kind = "python"
    default_target = "python"

    def __init__(self, make: Callable[..., Callable[..., Any]]) -> None:
        if not callable(make):
            raise InputError("PythonKernel takes a function make(**knobs) that returns the callable to time.")
        self.make = make

    def complete_target(self, target: Target) -> Target:
        return {"kind": "python", "num-cores": target["num-cores"]}

    def analyse(self, spec: Spec) -> Analysis:
        is_loggable = spec.source.text is None and is_only_code(self.make)
        record = {"make": base64.b64encode(cloudpickle.dumps(self.make)).decode()} if is_loggable else {}
        return Analysis(code_identity(self.make, spec), record=record)

    def plan(self, spec: Spec, config: Config, toolchain: Toolchain) -> Plan:
        text = spec.source.text
        name, data = (
            ("kernel.pickle", cloudpickle.dumps(self.make)) if text is None else ("kernel.py", text.encode())
        )
        return _plan_of(name, data)

    def plan_code(self, spec: Spec, code: Code, config: Config, toolchain: Toolchain) -> Plan:
        return _plan_of("kernel.pickle", cloudpickle.dumps(self.maker_of(code, config)))

    def maker_of(self, code: Code, config: Config) -> Callable[..., Callable[..., Any]]:
        return maker_of(code.text, config, getattr(self.make, "__name__", "make"))


def _plan_of(name: str, data: bytes) -> Plan:
    def make(folder: Path) -> Path:
        (folder / name).write_bytes(data)
        return folder / name

    return Plan(digest(data), make)
