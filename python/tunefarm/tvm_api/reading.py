"""Reads an unscheduled PrimFunc into a `Program`, and refuses whatever it does not fully understand."""

from typing import Any

from tunefarm.ir import expressions as ir
from tunefarm.ir.assignments import Assignments, Loops, NotUnderstood, require
from tunefarm.ir.dataflow import Program
from tunefarm.ir.expressions import Buffer, Const, Expr, Load, Op, Var
from tunefarm.ir.ranges import simplify
from tunefarm.ir.scans import scan_stage
from tunefarm.ir.sizes import Extent, most
from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.sizes import is_scalar, size_variables, sizes_of

BINARY_NODES = {
    Op(name.lower()): name for name in ("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod")
}
BINARY_NODES |= {op: op.name for op in ir.COMPARISONS} | {Op.SHL: "LShift", Op.SHR: "RShift"}
BINARY_NODES |= {Op.MIN: "Min", Op.MAX: "Max", Op.AND: "BitwiseAnd", Op.OR: "BitwiseOr", Op.XOR: "BitwiseXor"}
_OPCODES = {node: op for op, node in BINARY_NODES.items()} | {"And": Op.AND, "Or": Op.OR}
_PURE = 1  # TVM's CallEffectKind.


def read_program(function: Any) -> Program | None:
    """None unless each assignment, in a block or not, fills a whole buffer, and each size has a range."""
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
    require(dtype in ir.BITS)
    return dtype


def _as_index(value: Expr) -> Expr | None:
    """The int64 form of an int32 or int64 value that is made from axes, sizes and constants alone."""
    if value.dtype not in ("int32", ir.INDEX):
        return None
    if isinstance(value, Const):
        return Const(value.value)
    inner = value.args[0] if value.op is Op.CAST else value
    is_plain = not ir.loads(inner) and all(each.extent != 0 for each in ir.variables(inner))
    return inner if inner.dtype == ir.INDEX and is_plain else None


def _from_index(index: Expr, dtype: str) -> Expr:
    return (
        Const(index.value, dtype)
        if isinstance(index, Const) and abs(index.value) < 2**31
        else ir.cast(index, dtype)
    )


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
        extents = {each.name: each.extent for each in sizes_of(function)}
        for name, variable in size_variables(function).items():
            require(name in extents and _dtype(variable) in ("int32", ir.INDEX))
            self.values[variable] = _from_index(ir.as_index(extents[name]), _dtype(variable))
        parameters = tuple(self.declare(each) for each in function.params if not is_scalar(each))
        self.statement(function.body, ())
        return self.assignments.program(parameters)

    def declare(self, buffer: Any) -> Buffer:
        layout = buffer.ty
        require(_kind(layout) == "BufferType" and not layout.strides)
        require(_kind(layout.elem_offset) == "Var" or _whole(layout.elem_offset) == 0)
        shape = tuple(map(self.extent, layout.shape))
        require(all(most(extent) > 0 for extent in shape) and str(buffer.dtype) in ir.BITS)
        self.buffers[buffer] = Buffer(str(buffer.name), str(buffer.dtype), shape)
        return self.buffers[buffer]

    def extent(self, node: Any) -> Extent:
        index = _as_index(self.expression(node))
        if index is None or (known := ir.as_extent(simplify(index))) is None:
            raise NotUnderstood
        return known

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
        """The loop's index, unless it has just one iteration."""
        start, extent, dtype = self.extent(loop.min), self.extent(loop.extent), _dtype(loop.loop_var)
        require(most(extent) > 0 and loop.thread_binding is None)
        require(loop.step is None or _whole(loop.step) == 1)
        index = Var(str(loop.loop_var.name), extent)
        self.values[loop.loop_var] = _from_index(ir.as_index(start) if extent == 1 else index + start, dtype)
        return (index,) if extent != 1 else ()

    def block(self, realize: Any, loops: Loops) -> None:
        block, reduced = realize.block, []
        require(_whole(realize.predicate) and not block.match_buffers)
        for each in block.alloc_buffers:
            self.declare(each)
        for axis, bound in zip(block.iter_vars, realize.iter_values, strict=True):
            index, dtype = _as_index(self.expression(bound)), _dtype(axis.var)
            require(index is not None and axis.iter_type in (axis.DataPar, axis.CommReduce))
            assert index is not None
            self.values[axis.var] = _from_index(index, dtype)
            if axis.iter_type == axis.CommReduce and block.init is not None:
                require(_whole(axis.dom.min) == 0 and (index in loops or index == Const(0)))
                reduced += ir.variables(index)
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
                require({load.buffer for load in ir.loads(value)}.isdisjoint(one.buffer for one in found))
            found[place] = value
        require(found)
        return found

    def store(self, node: Any) -> tuple[Load, Expr]:
        """The place and its new value. Under a condition that fails, that is its old value."""
        if _kind(node) == "IfThenElse":
            place, then = self.store(node.then_case)
            other, otherwise = (place, place) if node.else_case is None else self.store(node.else_case)
            require(other == place)
            return place, ir.select(self.expression(node.condition), then, otherwise, lazy=True)
        require(_kind(node) == "BufferStore")
        return self.element(node.buffer, node.indices), self.expression(node.value)

    def element(self, buffer: Any, indices: Any) -> Load:
        require(buffer in self.buffers)
        places = []
        for index in map(self.expression, indices):
            plain = _as_index(index)
            places.append(ir.cast(index, ir.INDEX) if plain is None else plain)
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
        if kind in _OPCODES:
            return self.arithmetic(_OPCODES[kind], self.expression(node.a), self.expression(node.b))
        if kind in ("Not", "BitwiseNot"):
            return ~self.expression(node.a)
        if kind == "Cast":
            value = self.expression(node.value)
            index = _as_index(value) if dtype == ir.INDEX else None
            return ir.cast(value, dtype) if index is None else index
        if kind == "Select":
            return ir.select(*map(self.expression, (node.condition, node.true_value, node.false_value)))
        if kind == "Let":
            self.values[node.var] = self.expression(node.value)
            return self.expression(node.body)
        require(kind == "Call" and _kind(node.op) == "Op")
        return self.call(node, dtype)

    def arithmetic(self, op: Op, a: Expr, b: Expr) -> Expr:
        require(a.dtype == b.dtype)
        x, y = _as_index(a), _as_index(b)
        if x is None or y is None or op not in (*ir.INDEX_ARITHMETIC, *ir.COMPARISONS):
            return ir.binary(op, a, b)
        return ir.binary(op, x, y) if op in ir.COMPARISONS else _from_index(ir.binary(op, x, y), a.dtype)

    def call(self, node: Any, dtype: str) -> Expr:
        family, _, name = str(node.op.name).rpartition(".")
        args = [self.expression(each) for each in node.args]
        if name == "if_then_else":
            return ir.select(*args, lazy=True)
        if name == "likely":
            return args[0]
        if name == "reinterpret":
            require(ir.BITS[dtype] == ir.BITS[args[0].dtype])
            return ir.reinterpret(args[0], dtype)
        effect = node.op.get_attr("TCallEffectKind")
        require(family in ("tirx", "prim") and args and effect is not None and int(effect) == _PURE)
        require("llvm" not in name)
        return Expr(Op.MATH, args, dtype, 1, name)
