"""Reads an unscheduled PrimFunc into a `Program`, and refuses whatever it does not fully understand."""

from typing import Any

from tunefarm.ir.assignments import Assignments, Loops, NotUnderstood, require
from tunefarm.ir.dataflow import Program
from tunefarm.ir.expressions import (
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
    variables,
)
from tunefarm.ir.scans import scan_stage
from tunefarm.tvm_api.modules import tvm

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


def read_program(function: Any) -> Program | None:
    """None unless each assignment, in a block or not, fills a whole buffer of fixed shape."""
    try:
        return _Reader().program(function)
    except (NotUnderstood, RecursionError):
        return None


def _kind(node: Any) -> str:
    return type(node).__name__


def _whole(node: Any) -> int:
    require(_kind(node) == "IntImm")
    return int(node.value)


def _dtype(node: Any) -> str:
    dtype = str(getattr(node.ty, "dtype", ""))
    require(dtype in BITS)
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


def _is_scan(sequence: Any) -> bool:
    """Whether it is a store and then a loop that stores at moving places of the same buffer."""
    if [_kind(each) for each in sequence.seq] != ["BufferStore", "For"]:
        return False
    first, later, index = sequence.seq[0], sequence.seq[1].body, sequence.seq[1].loop_var
    if _kind(later) != "BufferStore" or not later.buffer.same_as(first.buffer):
        return False
    return any(
        index.same_as(used) for each in later.indices for used in tvm.tirx.analysis.undefined_vars(each)
    )


class _Reader:
    def __init__(self) -> None:
        self.buffers: dict[Any, Buffer] = {}
        self.values: dict[Any, Expr] = {}
        self.assignments = Assignments()

    def program(self, function: Any) -> Program:
        parameters = tuple(map(self.declare, function.params))
        self.statement(function.body, ())
        return self.assignments.program(parameters)

    def declare(self, buffer: Any) -> Buffer:
        layout = buffer.ty
        require(_kind(layout) == "BufferType" and not layout.strides)
        require(_kind(layout.elem_offset) == "Var" or _whole(layout.elem_offset) == 0)
        shape = tuple(map(_whole, layout.shape))
        require(all(extent > 0 for extent in shape) and str(buffer.dtype) in BITS)
        self.buffers[buffer] = Buffer(str(buffer.name), str(buffer.dtype), shape)
        return self.buffers[buffer]

    def statement(self, node: Any, loops: Loops) -> None:
        match _kind(node):
            case "SeqStmt" if _is_scan(node):
                first, loop = node.seq
                require(steps := self.open(loop))
                stage = scan_stage(self.store(first), self.store(loop.body), loops, *steps)
                self.assignments.scan(stage, loops)
            case "SeqStmt":
                for each in node.seq:
                    self.statement(each, loops)
            case "For":
                self.statement(node.body, (*loops, *self.open(node)))
            case "SBlockRealize":
                self.block(node, loops)
            case "AllocBuffer":
                self.declare(node.buffer)
            case "Bind":
                self.values[node.var] = self.assignments.current(self.expression(node.value), loops)
            case _:
                self.assignments.assign(*self.store(node), loops)

    def open(self, loop: Any) -> Loops:
        """The loop's index, unless it has just one turn."""
        start, extent, dtype = _whole(loop.min), _whole(loop.extent), _dtype(loop.loop_var)
        require(extent > 0 and loop.thread_binding is None and (loop.step is None or _whole(loop.step) == 1))
        index = Var(str(loop.loop_var.name), extent)
        self.values[loop.loop_var] = Const(start, dtype) if extent == 1 else cast(index + start, dtype)
        return (index,) if extent > 1 else ()

    def block(self, realize: Any, loops: Loops) -> None:
        block, reduced = realize.block, []
        require(_whole(realize.predicate) and not block.match_buffers)
        for each in block.alloc_buffers:
            self.declare(each)
        for axis, bound in zip(block.iter_vars, realize.iter_values, strict=True):
            index, dtype = _as_index(self.expression(bound)), _dtype(axis.var)
            require(index is not None and axis.iter_type in (axis.DataPar, axis.CommReduce))
            assert index is not None
            self.values[axis.var] = (
                Const(index.value, dtype) if isinstance(index, Const) else cast(index, dtype)
            )
            if axis.iter_type == axis.CommReduce and block.init is not None:
                require(_whole(axis.dom.min) == 0 and (index in loops or index == Const(0)))
                reduced += variables(index)
        if block.init is None:
            self.statement(block.body, loops)
            return
        in_order = tuple(loop for loop in loops if loop in reduced)
        self.assignments.reduce(self.stores(block.body), self.stores(block.init), loops, in_order)

    def stores(self, node: Any) -> dict[Load, Expr]:
        """Stores that can all be made at once, since none sees an earlier one."""
        found: dict[Load, Expr] = {}
        for each in node.seq if _kind(node) == "SeqStmt" else [node]:
            if _kind(each) == "Bind":
                require(not found)
                self.values[each.var] = self.expression(each.value)
                continue
            place, value = self.store(each)
            if _kind(each) != "BufferStore" or _kind(each.value) != "Var":
                require({load.buffer for load in loads(value)}.isdisjoint(one.buffer for one in found))
            found[place] = value
        require(found)
        return found

    def store(self, node: Any) -> tuple[Load, Expr]:
        """The place and its new value. Under a condition that fails, that is its old value."""
        if _kind(node) == "IfThenElse":
            place, then = self.store(node.then_case)
            other, otherwise = (place, place) if node.else_case is None else self.store(node.else_case)
            require(other == place)
            return place, select(self.expression(node.condition), then, otherwise, lazy=True)
        require(_kind(node) == "BufferStore")
        return self.element(node.buffer, node.indices), self.expression(node.value)

    def element(self, buffer: Any, indices: Any) -> Load:
        require(buffer in self.buffers)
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
            require(node in self.values)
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
        require(kind == "Call" and _kind(node.op) == "Op")
        return self.call(node, dtype)

    def arithmetic(self, name: str, a: Expr, b: Expr) -> Expr:
        require(a.dtype == b.dtype)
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
            require(BITS[dtype] == BITS[args[0].dtype])
            return reinterpret(args[0], dtype)
        effect = node.op.get_attr("TCallEffectKind")
        require(family in ("tirx", "prim") and args and effect is not None and int(effect) == _PURE)
        require("llvm" not in name)
        return Op("math", args, dtype, 1, name)
