"""Reads an unscheduled PrimFunc into a `Program`, and refuses whatever it does not fully understand."""

from typing import Any

from tunefarm.tvm_api.dataflow import Program, Stage
from tunefarm.tvm_api.expressions import (
    BITS,
    COMPARISONS,
    INDEX,
    Buffer,
    Const,
    Expr,
    Load,
    Op,
    Var,
    binary,
    cast,
    is_op,
    loads,
    reinterpret,
    select,
    substitute,
    variables,
)

BINARY_NODES = {
    **{name.lower(): name for name in ("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod")},
    **{name: name.upper() for name in COMPARISONS},
    "min": "Min",
    "max": "Max",
    "shl": "LShift",
    "shr": "RShift",
    "and": "BitwiseAnd",
    "or": "BitwiseOr",
    "xor": "BitwiseXor",
}
_BINARY_NAMES = {node: name for name, node in BINARY_NODES.items()} | {"And": "and", "Or": "or"}
_INDEX_ARITHMETIC = ("add", "sub", "mul", "div", "mod", "floordiv", "floormod", "min", "max", *COMPARISONS)
_PURE = 1  # TVM's CallEffectKind.


class _NotUnderstood(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotUnderstood


def read_program(function: Any) -> Program | None:
    """None unless the function is a list of blocks, each filling whole buffers of fixed shape."""
    try:
        return _Reader().program(function)
    except (_NotUnderstood, RecursionError):
        return None


def _kind(node: Any) -> str:
    return type(node).__name__


def _whole(node: Any) -> int:
    _require(_kind(node) == "IntImm")
    return int(node.value)


def _dtype(node: Any) -> str:
    dtype = str(getattr(node.ty, "dtype", ""))
    _require(dtype in BITS)
    return dtype


def _as_index(value: Expr) -> Expr | None:
    """The int64 form of an int32 or int64 value that is made from axes and constants alone."""
    if value.dtype not in ("int32", INDEX):
        return None
    if isinstance(value, Const):
        return Const(value.value)
    inner = value.args[0] if is_op(value, "cast") else value
    return inner if inner.dtype == INDEX and not loads(inner) and _only_axes(inner) else None


def _only_axes(value: Expr) -> bool:
    return all(each.extent for each in variables(value))


class _Reader:
    def __init__(self) -> None:
        self.buffers: dict[Any, Buffer] = {}
        self.values: dict[Any, Expr] = {}
        self.stages: list[Stage] = []

    def program(self, function: Any) -> Program:
        parameters = tuple(map(self.declare, function.params))
        body = function.body
        if _kind(body) == "SBlockRealize" and not body.block.iter_vars and body.block.init is None:
            _require(not body.block.match_buffers and _whole(body.predicate))
            if _kind(body.block.body) != "BufferStore":
                for each in body.block.alloc_buffers:
                    self.declare(each)
                body = body.block.body
        self.nest(body, {})
        written = [each for stage in self.stages for each in stage.outputs]
        _require(written and len(set(written)) == len(written))
        ready = set(parameters) - set(written)
        for stage in self.stages:
            _require(ready.issuperset(stage.inputs))
            ready.update(stage.outputs)
        return Program(parameters, tuple(self.stages))

    def declare(self, buffer: Any) -> Buffer:
        layout = buffer.ty
        _require(_kind(layout) == "BufferType" and not layout.strides and _whole(layout.elem_offset) == 0)
        shape = tuple(map(_whole, layout.shape))
        _require(all(extent > 0 for extent in shape) and str(buffer.dtype) in BITS)
        self.buffers[buffer] = Buffer(str(buffer.name), str(buffer.dtype), shape)
        return self.buffers[buffer]

    def nest(self, node: Any, loops: dict[Any, int]) -> None:
        if _kind(node) == "SeqStmt" and not loops:
            for each in node.seq:
                self.nest(each, {})
        elif _kind(node) == "For":
            _require(_whole(node.min) == 0 and node.thread_binding is None)
            _require(node.step is None or _whole(node.step) == 1)
            self.nest(node.body, {**loops, node.loop_var: _whole(node.extent)})
        else:
            _require(_kind(node) == "SBlockRealize" and _whole(node.predicate))
            self.stages.append(self.stage(node, dict(loops)))

    def stage(self, realize: Any, loops: dict[Any, int]) -> Stage:
        block = realize.block
        _require(not block.alloc_buffers and not block.match_buffers)
        self.values = {}
        spatial: set[Expr] = set()
        reduced: list[Var] = []
        for axis, bound in zip(block.iter_vars, realize.iter_values, strict=True):
            extent = _whole(axis.dom.extent)
            _require(_whole(axis.dom.min) == 0 and axis.iter_type in (axis.DataPar, axis.CommReduce))
            _require(loops.pop(bound, None) == extent or (extent == 1 and _whole(bound) == 0))
            _require(extent > 0)
            index = Var(str(axis.var.name).removeprefix("v_"), extent)
            dtype = _dtype(axis.var)
            self.values[axis.var] = Const(0, dtype) if extent == 1 else cast(index, dtype)
            if extent > 1 and axis.iter_type == axis.DataPar:
                spatial.add(index)
            elif extent > 1:
                reduced.append(index)
        _require(all(extent == 1 for extent in loops.values()))

        stores = self.stores(block.body)
        places = [place for place, _ in stores]
        indices, shape = places[0].args, places[0].buffer.shape
        _require(all(place.args == indices and place.buffer.shape == shape for place in places))
        axes = tuple(index if isinstance(index, Var) else Var("unit", 1) for index in indices)
        _require(all(isinstance(index, Var) or index == Const(0) for index in indices))
        _require(tuple(axis.extent for axis in axes) == shape and len(set(axes)) == len(axes))
        _require({axis for axis in axes if axis.extent > 1} == spatial)
        outputs = tuple(place.buffer for place in places)
        if block.init is None:
            _require(not reduced)
            return Stage(outputs, axes, tuple(value for _, value in stores))

        initial = dict(self.stores(block.init))
        _require(set(initial) == set(places) and not set(variables(*initial.values())) - spatial)
        running = {place: Var("total", dtype=place.dtype) for place in places}
        values = tuple(substitute(value, running) for _, value in stores)
        starts = tuple(initial[place] for place in places)
        return Stage(outputs, axes, values, tuple(reduced), tuple(running.values()), starts)

    def stores(self, node: Any) -> list[tuple[Load, Expr]]:
        """Stores that can all be made at once, since none sees an earlier one."""
        found: list[tuple[Load, Expr]] = []
        for each in node.seq if _kind(node) == "SeqStmt" else [node]:
            if _kind(each) == "Bind":
                _require(not found)
                self.values[each.var] = self.expression(each.value)
                continue
            _require(_kind(each) == "BufferStore")
            value = self.expression(each.value)
            if _kind(each.value) != "Var":
                _require(not {load.buffer for load in loads(value)} & {place.buffer for place, _ in found})
            found.append((self.element(each.buffer, each.indices), value))
        _require(found)
        return found

    def element(self, buffer: Any, indices: Any) -> Load:
        _require(buffer in self.buffers)
        places = []
        for index in map(self.expression, indices):
            plain = _as_index(index)
            places.append(cast(index, INDEX) if plain is None else plain)
        return Load(self.buffers[buffer], places)

    def expression(self, node: Any) -> Expr:
        kind, dtype = _kind(node), _dtype(node)
        if kind in ("IntImm", "FloatImm"):
            return Const(node.value, dtype)
        if kind == "Var":
            _require(node in self.values)
            return self.values[node]
        if kind == "TensorLoad":
            return self.element(node.source, node.indices)
        if kind in _BINARY_NAMES:
            return self.arithmetic(_BINARY_NAMES[kind], self.expression(node.a), self.expression(node.b))
        if kind in ("Not", "BitwiseNot"):
            return ~self.expression(node.a)
        if kind == "Cast":
            value = self.expression(node.value)
            index = _as_index(value) if dtype == INDEX else None
            return cast(value, dtype) if index is None else index
        if kind == "Select":
            return select(*map(self.expression, (node.condition, node.true_value, node.false_value)))
        if kind == "Let":
            self.values[node.var] = self.expression(node.value)
            return self.expression(node.body)
        _require(kind == "Call" and _kind(node.op) == "Op")
        return self.call(node, dtype)

    def arithmetic(self, name: str, a: Expr, b: Expr) -> Expr:
        _require(a.dtype == b.dtype)
        x, y = _as_index(a), _as_index(b)
        if x is None or y is None or name not in _INDEX_ARITHMETIC:
            return binary(name, a, b)
        result = binary(name, x, y)
        if name in COMPARISONS:
            return result
        small = isinstance(result, Const) and abs(result.value) < 2**31
        return Const(result.value, a.dtype) if small and isinstance(result, Const) else cast(result, a.dtype)

    def call(self, node: Any, dtype: str) -> Expr:
        family, _, name = str(node.op.name).rpartition(".")
        args = [self.expression(each) for each in node.args]
        if name == "if_then_else":
            return select(*args, lazy=True)
        if name == "likely":
            return args[0]
        if name == "reinterpret":
            _require(BITS[dtype] == BITS[args[0].dtype])
            return reinterpret(args[0], dtype)
        effect = node.op.get_attr("TCallEffectKind")
        _require(family in ("tirx", "prim") and args and effect is not None and int(effect) == _PURE)
        _require("llvm" not in name)
        return Op("math", args, dtype, 1, name)
