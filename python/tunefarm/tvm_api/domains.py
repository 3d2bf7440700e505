"""What values a TIR function's arguments may take, read from how it uses them."""

import math
from collections.abc import Iterator
from typing import Any

from tunefarm.checking.derived import Use, Uses
from tunefarm.tvm_api.functions import nodes
from tunefarm.tvm_api.modules import tvm

# Operators that are finite for every finite argument of ordinary size.
_TOTAL = (
    "exp",
    "exp2",
    "erf",
    "tanh",
    "sigmoid",
    "sin",
    "cos",
    "fabs",
    "floor",
    "ceil",
    "round",
    "if_then_else",
)


def uses_of(function: Any) -> Uses:
    flow, body, kinds = _Flow(function), function.body, tvm.tirx
    found: dict[int, Use] = {}

    def note(expression: Any, use: Use) -> None:
        for index in flow.arguments_in(expression):
            found[index] = found[index].combined(use) if index in found else use

    for access in (*nodes(body, tvm.ir.expr.TensorLoad), *nodes(body, kinds.BufferStore)):
        stores = isinstance(access, kinds.BufferStore)
        for index, extent in zip(
            access.indices, (access.buffer if stores else access.source).shape, strict=False
        ):
            if flow.arguments_in(index):
                note(index, Use(bound=flow.bound(index, _number(extent, 2)), distinct=stores))
    for loop in nodes(body, kinds.For):
        for limit in (loop.min, loop.extent):
            note(limit, Use(rising=True))
    for division in (
        each for kind in (kinds.Div, kinds.Mod, kinds.FloorDiv, kinds.FloorMod) for each in nodes(body, kind)
    ):
        if "int" in str(division.ty):
            note(division.b, Use(least=1, bound=12))
    for shift in (*nodes(body, kinds.LShift), *nodes(body, kinds.RShift)):
        note(shift.b, Use(bound=8))
    calls = {str(getattr(call.op, "name", "")).rpartition(".")[2] for call in nodes(body, tvm.ir.Call)}
    return Uses(
        integers={index: use for index, use in found.items() if "int" in str(function.params[index].dtype)},
        structural=tuple(sorted(found)),
        opaque=bool(
            nodes(body, kinds.While) or any(nodes(each, tvm.ir.Call) for each in nodes(body, kinds.Evaluate))
        ),
        partial=not calls.issubset(_TOTAL),
    )


def overwrites_outputs(function: Any, outputs: list[int]) -> bool:
    """Whether no output is read, other than as the running total of a sum that starts it afresh."""
    written = [function.params[index] for index in outputs]

    def reads(root: Any) -> int:
        return sum(any(map(load.source.same_as, written)) for load in nodes(root, tvm.ir.expr.TensorLoad))

    sums = [block for block in nodes(function.body, tvm.s_tir.SBlock) if block.init is not None]
    return reads(function.body) == sum(reads(block.body) for block in sums)


def sums_narrowly(function: Any, outputs: list[int]) -> bool:
    """Whether it keeps a running total in the 16-bit type of one of its outputs."""
    halves = {str(function.params[index].dtype) for index in outputs} & {"float16", "bfloat16"}
    return any(
        str(store.buffer.dtype) in halves and isinstance(store.value, tvm.tirx.Add)
        for block in nodes(function.body, tvm.s_tir.SBlock)
        if block.init is not None
        for store in nodes(block.body, tvm.tirx.BufferStore)
    )


class _Flow:
    """Which arguments' values reach an expression, through variables and intermediate buffers."""

    def __init__(self, function: Any) -> None:
        body = function.body
        self._parameters = list(function.params)
        self._sources = [(store.buffer, store.value) for store in nodes(body, tvm.tirx.BufferStore)]
        self._sources += [(each.var, each.value) for each in nodes(body, tvm.tirx.Bind)]
        self._extents = []
        for realize in nodes(body, tvm.s_tir.SBlockRealize):
            for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
                self._sources.append((axis.var, value))
                self._extents.append((axis.var, _number(axis.dom.extent, 1)))
        self._extents += [(loop.loop_var, _number(loop.extent, 1)) for loop in nodes(body, tvm.tirx.For)]
        self._reached: dict[Any, set[int]] = {}

    def arguments_in(self, expression: Any) -> set[int]:
        return {index for name in _names(expression) for index in self._arguments_of(name)}

    def bound(self, index: Any, extent: int) -> int:
        """A bound on the loaded values that keeps `index` below `extent`."""
        if isinstance(index, tvm.tirx.Cast):
            return self.bound(index.value, extent)
        if isinstance(index, tvm.tirx.Add | tvm.tirx.Mul):
            loaded, rest = (index.a, index.b) if self.arguments_in(index.a) else (index.b, index.a)
            most = extent // 2 if self.arguments_in(rest) else self._most(rest)
            left = extent - most if isinstance(index, tvm.tirx.Add) else (extent - 1) // max(most, 1) + 1
            return self.bound(loaded, max(left, 1))
        values = [value for name, value in self._sources if name.same_as(getattr(index, "source", index))]
        if isinstance(index, tvm.ir.Var | tvm.ir.expr.TensorLoad) and len(values) == 1:
            sources = self._sources
            self._sources = [each for each in sources if not each[1].same_as(values[0])]
            bound, self._sources = self.bound(values[0], extent), sources  # A sum is its own source.
            return bound
        return extent

    def _most(self, expression: Any) -> int:
        if isinstance(expression, tvm.tirx.Cast):
            return self._most(expression.value)
        if isinstance(expression, tvm.tirx.Add | tvm.tirx.Mul):
            parts = (self._most(expression.a), self._most(expression.b))
            return sum(parts) if isinstance(expression, tvm.tirx.Add) else math.prod(parts)
        named = nodes(expression, tvm.ir.Var)
        return _number(
            expression, sum(extent - 1 for name, extent in self._extents if any(map(name.same_as, named)))
        )

    def _arguments_of(self, name: Any) -> set[int]:
        if name not in self._reached:
            self._reached[name] = {at for at, each in enumerate(self._parameters) if each.same_as(name)}
            for each, value in self._sources:
                if each.same_as(name):
                    self._reached[name] |= self.arguments_in(value)
        return self._reached[name]


def _names(expression: Any) -> Iterator[Any]:
    """The variables and buffers whose values it takes. An index only chooses a value, so it is left out."""
    if isinstance(expression, tvm.ir.expr.TensorLoad):
        yield expression.source
    elif isinstance(expression, tvm.ir.Var):
        yield expression
    else:
        fields = ("a", "b", "value", "true_value", "false_value", "body", "base")
        parts = [getattr(expression, field, None) for field in fields] + list(getattr(expression, "args", ()))
        for part in parts:
            if isinstance(part, tvm.ir.Expr):
                yield from _names(part)


def _number(expression: Any, otherwise: int) -> int:
    return int(expression) if isinstance(expression, tvm.tirx.IntImm) else otherwise
