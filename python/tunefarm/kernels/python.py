"""Kernels that are Python callables: NumPy, PyTorch or Triton code."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from tunefarm.checking.arguments import blob_name
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Analysis, Kernel, Plan, Spec, Target
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError


def code_identity(function: Callable[..., Any], spec: Spec) -> str:
    """Changes when the function may have. Its file stands for it, since it may call anything in there."""
    if spec.source.text is not None:
        siblings = (Path(str(module.__file__)).read_bytes() for module in spec.source.siblings())
        return spec.source.text + "".join(map(blob_name, siblings))
    captured = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    captured += getattr(function, "__defaults__", None) or ()
    plain = [
        blob_name(value.tobytes()) if isinstance(value, np.ndarray) else value
        for value in captured
        if isinstance(value, int | float | str | tuple | list | dict | np.ndarray)
    ]
    try:
        return inspect.getsource(function) + re.sub(" at 0x[0-9a-f]+", "", repr(plain))
    except (OSError, TypeError):
        return blob_name(cloudpickle.dumps(function))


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
        return Analysis(code_identity(self.make, spec))

    def plan(self, spec: Spec, config: Config, toolchain: Toolchain) -> Plan:
        text = spec.source.text
        name, data = (
            ("kernel.pickle", cloudpickle.dumps(self.make)) if text is None else ("kernel.py", text.encode())
        )

        def make(folder: Path) -> Path:
            (folder / name).write_bytes(data)
            return folder / name

        return Plan(blob_name(data), make)
