"""One PyTorch iteration by operator: each forward torch call, and the autograd nodes that it made."""

from __future__ import annotations

import os
import statistics
import sys
import time
from typing import Any

import torch

from .code import wait_for_gpu

_WARM_UP, _ITERATIONS = 2, 7
_BACKWARD_CALLS = ("backward", "grad")


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) and value.layout == torch.strided else []


def _now() -> float:
    wait_for_gpu()
    return time.perf_counter()


class _Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, folder: str) -> None:
        super().__init__()
        self.rows: list[dict[str, Any]] = []
        self._folder = os.path.join(folder, "")
        self._nodes: set[Any] = set()
        self._weights: set[int] = set()
        self._hooks: list[Any] = []
        self._past_forward = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", str(function))
        self._past_forward |= name in _BACKWARD_CALLS
        began = _now()
        result = function(*args, **(kwargs or {}))
        seconds = _now() - began
        if not self._past_forward and name != "__get__" and _tensors(result):
            self._record(name, seconds, _tensors([args, list((kwargs or {}).values())]), _tensors(result))
        return result

    def _record(self, name: str, seconds: float, inputs: list[Any], outputs: list[Any]) -> None:
        weights = {id(each): each for each in inputs if isinstance(each, torch.nn.Parameter)}
        # A view, or the result of an in-place operator, takes no memory of its own.
        input_storages = {each.untyped_storage().data_ptr() for each in inputs}
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in outputs}
        row = {
            "name": name,
            "place": self._place(),
            "forward_seconds": seconds,
            "backward_seconds": 0.0,
            "weight_bytes": sum(each.nbytes for key, each in weights.items() if key not in self._weights),
            "activation_bytes": sum(
                size for address, size in storages.items() if address not in input_storages
            ),
        }
        self._weights.update(weights)
        self.rows.append(row)
        waiting = [each.grad_fn for each in outputs]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._nodes:
                self._nodes.add(node)
                self._time_backward(node, row)
                waiting += [earlier for earlier, _ in node.next_functions]

    def _time_backward(self, node: Any, row: dict[str, Any]) -> None:
        def before(*_: Any) -> None:
            row["backward_seconds"] -= _now()

        def after(*_: Any) -> None:
            row["backward_seconds"] += _now()

        self._hooks += [node.register_prehook(before), node.register_hook(after)]

    def _place(self) -> str:
        frame: Any = sys._getframe()
        while frame:
            path = frame.f_code.co_filename
            if path.startswith(self._folder) and "site-packages" not in path and path != __file__:
                return f"{path[len(self._folder) :]}:{frame.f_lineno}"
            frame = frame.f_back
        return ""

    def unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._nodes.clear()


def break_down(iteration: Any, path: str) -> list[dict[str, Any]]:
    """The operators in the order of their calls, with median times."""
    seen: dict[tuple[int, str], list[dict[str, Any]]] = {}
    for _ in range(_WARM_UP):
        iteration()
    for _ in range(_ITERATIONS):
        recorder = _Recorder(os.path.dirname(path))
        with recorder:
            iteration()
        recorder.unhook()
        for position, row in enumerate(recorder.rows):
            seen.setdefault((position, row["name"]), []).append(row)
    times = ("forward_seconds", "backward_seconds")
    return [
        {**rows[0], **{key: statistics.median(row[key] for row in rows) for key in times}}
        for rows in seen.values()
    ]
