"""A suite's Python snippets and PyTorch models. Each has a set-up part, in which the sizes are variables."""

from __future__ import annotations

import ast
import importlib
import io
import random
from typing import Any

from .code import Code, UsersMistake, as_list, new_module

_PROFILING_CALLS = 3  # TorchScript optimises a graph only after it has run it.


class _WithSetUp(Code):
    def __init__(self, order: dict[str, Any]) -> None:
        self._order, self.name, self.size_defaults = order, order["name"], order["sizes"]
        self._path = f"{order['name']} (setup)"
        self._names = vars(new_module(order["setup"], self._path, order["folder"]))
        self._names.update(order["sizes"])
        self._body = ast.parse(order["setup"], self._path).body
        # The leading imports run now, so that no meter takes them for the benchmark's own cost.
        while self._body and isinstance(self._body[0], (ast.Import, ast.ImportFrom)):
            self._run([self._body.pop(0)], self._path)

    def _run(self, body: list[Any], path: str) -> None:
        module = ast.fix_missing_locations(ast.Module(body, []))
        exec(compile(module, path, "exec", dont_inherit=True), self._names)

    def set_up(self) -> None:
        random.seed(0)
        self._run(self._body, self._path)


class SnippetCode(_WithSetUp):
    """If the statement ends in an expression, its value is the output."""

    def set_up(self) -> None:
        super().set_up()
        path = f"{self.name} (statement)"
        tree = ast.parse(self._order["statement"], path)
        named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        shared = sorted(named.intersection(self._names))  # So that `x += 1` finds the set-up's x.
        if tree.body and isinstance(last := tree.body[-1], ast.Expr):
            tree.body[-1] = ast.copy_location(ast.Return(last.value), last)
        definition: Any = ast.parse("def _statement(): pass").body[0]
        definition.body = [*([ast.Global(shared)] if shared else []), *tree.body] or definition.body
        self._run([definition], path)
        self.function = self._names["_statement"]


class ModelCode(_WithSetUp):
    """A module, eager or from a saved TorchScript, forward without gradients or backward alone."""

    def __init__(self, order: dict[str, Any]) -> None:
        self._torch = importlib.import_module("torch")
        super().__init__(order)

    def _model(self) -> Any:
        self._torch.manual_seed(0)
        super().set_up()
        return eval(self._order["model"], self._names)

    def save_script(self, path: str) -> None:
        self._torch.jit.save(self._torch.jit.script(self._model()), path)

    def set_up(self) -> None:
        torch, order = self._torch, self._order
        model = self._model()
        inputs = eval(order["inputs"], self._names)
        self.arguments = tuple(inputs) if isinstance(inputs, (list, tuple)) else (inputs,)
        scripted = order["mode"] == "torchscript"
        if scripted:
            model = (
                torch.jit.load(io.BytesIO(order["script"])) if order["script"] else torch.jit.script(model)
            )
        torch.set_grad_enabled(order["direction"] == "backward")
        self.function = self._backward(model, scripted) if order["direction"] == "backward" else model

    def _backward(self, model: Any, scripted: bool) -> Any:
        torch = self._torch
        leaves = [each.requires_grad_() for each in self.arguments if _is_float(each)]
        leaves += [each for each in getattr(model, "parameters", list)() if each.requires_grad]
        for _ in range(_PROFILING_CALLS if scripted else 1):
            outputs = [each for each in as_list(model(*self.arguments)) if each.requires_grad]
        if not outputs:
            raise UsersMistake(
                f"{self.name}: no output depends on a weight or input. Drop the backward pass."
            )
        seeds = [torch.ones_like(each) for each in outputs]

        def backward(*_: Any) -> Any:
            gradients = torch.autograd.grad(outputs, leaves, seeds, retain_graph=True, allow_unused=True)
            return [each for each in gradients if each is not None]

        return backward


def _is_float(value: Any) -> bool:
    return hasattr(value, "is_floating_point") and bool(value.is_floating_point())
