"""Turns low-level statements into a PrimFunc that needs no scheduling."""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

from tunefarm.ir.expressions import (
    INDEX,
    Buffer,
    Const,
    Expr,
    Load,
    Op,
    Read,
    Var,
    is_float,
    nodes,
    size_of,
)
from tunefarm.ir.statements import Allocate, Body, Branch, Let, Loop, Prefetch, Statement, Store
from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.reading import BINARY_NODES

tirx = tvm.tirx


def emit_function(body: Body, parameters: Sequence[Buffer], original: Any) -> Any:
    """A PrimFunc with the attributes of `original`, and its parameters where shape and type are the same."""
    emitter = _Emitter()
    declared, views = [], []
    for buffer, given in zip(parameters, original.params, strict=True):
        is_same = (str(given.dtype), tuple(map(int, given.shape))) == (buffer.dtype, buffer.shape)
        # The flat view has no offset, so the call must refuse a tensor that has one.
        if not is_same or not isinstance(given.ty.elem_offset, tirx.IntImm):
            given = tirx.decl_buffer([_index(n) for n in buffer.shape], buffer.dtype, buffer.name)
        declared.append(given)
        flat = tirx.decl_buffer((_index(buffer.size),), _stored(buffer.dtype), buffer.name, layout=None)
        emitter.buffers[buffer] = flat
        views.append(tirx.DeclBuffer(flat, data=given.data))
    made = tirx.PrimFunc(declared, emitter.block(body.statements, views), attrs=original.attrs)
    return made.with_attr("tirx.is_scheduled", True).with_attr("tirx.noalias", True)


def cpu_has(target: dict[str, Any], features: Sequence[str]) -> set[str]:
    """Those of LLVM's features that the target has, with its "mattr" applied."""
    checked = tvm.target.Target(target)
    return set(features) & {str(name) for name in tvm.target.codegen.llvm_get_cpu_features(checked)}


def _index(value: int) -> Any:
    return tirx.IntImm("int64", value)


def _stored(dtype: str) -> str:
    """TVM's passes widen every bfloat16 value that they see, so it gets only the bits."""
    return {"bfloat16": "uint16", "bool": "int8"}.get(dtype, dtype)


def _type(dtype: str, lanes: int) -> str:
    dtype = "uint16" if dtype == "bfloat16" else dtype
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


@cache
def _intrinsic(name: str) -> Any:
    number = tvm.target.codegen.llvm_lookup_intrinsic_id(name)
    if number == 0:
        raise ValueError(f"LLVM has no intrinsic {name!r}.")
    return tirx.IntImm("uint32", number)


@cache
def _operator(name: str) -> Any:
    known = tvm.ir.Op.list_op_names()
    return tvm.ir.Op.get(f"tirx.{name}" if f"tirx.{name}" in known else f"prim.{name}")


def _call(name: str, dtype: str, *args: Any) -> Any:
    return tvm.ir.Call(_operator(name), list(args), ret_ty=tvm.ir.PrimType(dtype))


def _spread(value: Any, lanes: int) -> Any:
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def _from_bfloat16(bits: Any, lanes: int) -> Any:
    wide = tirx.LShift(tirx.Cast(_type("uint32", lanes), bits), _spread(tirx.IntImm("uint32", 16), lanes))
    return _call("reinterpret", _type("float32", lanes), wide)


def _to_bfloat16(value: Any, lanes: int) -> Any:
    """Rounds to the nearest, and to even on a tie. A NaN stays one."""

    def number(n: int) -> Any:
        return _spread(tirx.IntImm("uint32", n), lanes)

    single = tirx.Var("single", _type("float32", lanes))
    bits = _call("reinterpret", _type("uint32", lanes), single)
    odd = tirx.BitwiseAnd(tirx.RShift(bits, number(16)), number(1))
    is_nan = tirx.GT(tirx.BitwiseAnd(bits, number(0x7FFFFFFF)), number(0x7F800000))
    rounded = tirx.Select(
        is_nan, tirx.BitwiseOr(bits, number(0x400000)), tirx.Add(tirx.Add(bits, odd), number(0x7FFF))
    )
    return tirx.Let(single, value, tirx.Cast(_type("uint16", lanes), tirx.RShift(rounded, number(16))))


def _as_number(truth: Any, dtype: str, lanes: int) -> Any:
    """TVM fails where it looks for the bounds of a vector of booleans, as it does under a Bind or a Cast."""
    return tirx.Select(truth, *(_spread(tirx.const(each, dtype), lanes) for each in (1, 0)))


def _select_after(condition: Any, then: Any, otherwise: Any) -> Any:
    """TVM simplifies each side of a Select as if its condition held, which would unmask a load there."""
    a, b = tirx.Var("then", then.ty), tirx.Var("otherwise", then.ty)
    return tirx.Let(a, then, tirx.Let(b, otherwise, tirx.Select(condition, a, b)))


class _Emitter:
    def __init__(self) -> None:
        self.buffers: dict[Buffer, Any] = {}
        self.registers: set[Buffer] = set()
        self.sizes: set[int] = set()
        self.done: dict[Expr, Any] = {}

    def block(self, statements: Sequence[Statement], first: Sequence[Any] = ()) -> Any:
        made = list(first)
        for each in map(self.statement, statements):
            made += each if isinstance(each, list) else [each]
        if not made or isinstance(made[-1], tirx.Bind | tirx.AllocBuffer | tirx.DeclBuffer):
            made.append(tirx.Evaluate(0))
        return made[0] if len(made) == 1 else tirx.SeqStmt(made)

    def statement(self, node: Statement) -> Any:
        match node:
            case Let(name, value) if (name.dtype, name.lanes) != (INDEX, 1):
                return self.hold(name, value)
            case Let(name, value):
                return tirx.Bind(self.declare(name), self.value(value))
            case Store():
                return self.store(node)
            case Allocate():
                return self.allocate(node)
            case Loop(index, extent, parallel, body):
                kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
                return tirx.For(self.declare(index), _index(0), self.value(extent), kind, self.block(body))
            case Branch(condition, then, otherwise):
                return tirx.IfThenElse(
                    self.value(condition), self.block(then), self.block(otherwise) if otherwise else None
                )
            case Prefetch(address, level):
                return tirx.Evaluate(_call("prefetch", "void", self.value(address), 0, 4 - level, 1))

    def hold(self, name: Var, value: Expr) -> list[Any]:
        """Keeps a value in a register. TVM would copy a Bind's value to each use, which takes exponential
        time, and then cancel floats as in (x + c) - c."""
        buffer = Buffer(name.name, name.dtype, (name.lanes,))
        made = [self.allocate(Allocate(buffer, name.lanes)), self.store(Store(buffer, Const(0), value))]
        self.done[name] = self.read(Read(buffer, 0, name.lanes))
        return made

    def declare(self, name: Var) -> Any:
        self.done[name] = tirx.Var(name.name, _type(name.dtype, name.lanes))
        return self.done[name]

    def allocate(self, node: Allocate) -> Any:
        buffer, dtype = node.buffer, _stored(node.buffer.dtype)
        if not node.lanes:
            # TVM puts up to 1 KiB on the stack, and takes the rest from a pool that keeps its pages.
            # It lets a loop overwrite an input of the same size, which is wrong where steps overlap.
            size = next(n for n in itertools.count(buffer.size) if n * size_of(dtype) not in self.sizes)
            self.sizes.add(size * size_of(dtype))
            self.buffers[buffer] = tirx.decl_buffer((_index(size),), dtype, buffer.name, layout=None)
            return tirx.AllocBuffer(self.buffers[buffer])
        # TVM would let an allocation share an array's memory, and LLVM could not keep that in a register.
        made = tirx.decl_buffer((1,), _type(dtype, node.lanes), buffer.name, layout=None)
        self.buffers[buffer] = made
        self.registers.add(buffer)
        words = tirx.tvm_stack_alloca("shape", -(-node.lanes * size_of(dtype) // 8))
        return tirx.DeclBuffer(made, data=words)

    def place(self, buffer: Buffer, offset: Expr, lanes: int) -> Any:
        start = self.value(offset)
        return start if lanes == 1 or buffer in self.registers else tirx.Ramp(start, _index(1), lanes)

    def store(self, node: Store) -> Any:
        buffer, lanes = self.buffers[node.buffer], node.value.lanes
        value, place = self.value(node.value), self.place(node.buffer, node.offset, lanes)
        if node.buffer.dtype == "bool":
            value = _as_number(value, "int8", lanes)
        elif node.buffer.dtype == INDEX and lanes > 1:
            # TVM may narrow a vector of indices to int32, and then stores it without widening it again.
            value = _call("reinterpret", _type(INDEX, lanes), tirx.Cast(_type("uint64", lanes), value))
        if node.mask is None:
            return tirx.BufferStore(buffer, value, [place])
        if lanes == 1:
            return tirx.IfThenElse(self.value(node.mask), tirx.BufferStore(buffer, value, [place]), None)
        return tirx.Evaluate(tirx.op.masked_store(buffer, value, place, self.value(node.mask)))

    def read(self, node: Read) -> Any:
        buffer, place = self.buffers[node.buffer], self.place(node.buffer, node.args[0], node.lanes)
        dtype = _type(_stored(node.dtype), node.lanes)
        if len(node.args) == 1:
            value = tirx.BufferLoad(buffer, [place])
        elif node.lanes == 1:
            plain = tirx.BufferLoad(buffer, [place])
            value = _call("if_then_else", dtype, self.value(node.args[1]), plain, tirx.const(0, dtype))
        else:
            mask, zero = self.value(node.args[1]), _spread(tirx.const(0, _stored(node.dtype)), node.lanes)
            # TVM leaves the other lanes as LLVM's poison.
            value = _select_after(mask, tirx.op.masked_load(dtype, buffer, place, mask), zero)
        is_truth = node.dtype == "bool"
        return tirx.NE(value, _spread(tirx.const(0, "int8"), node.lanes)) if is_truth else value

    def value(self, node: Expr) -> Any:
        if node not in self.done:
            self.done[node] = self.convert(node)
        return self.done[node]

    def convert(self, node: Expr) -> Any:
        if isinstance(node, Const):
            if node.dtype == "bfloat16":
                return _to_bfloat16(self.value(Const(node.value, "float32", node.lanes)), node.lanes)
            return _spread(tirx.const(node.value, node.dtype), node.lanes)
        if isinstance(node, Load):
            return self.read(Read(node.buffer, node.offset))
        if isinstance(node, Read):
            return self.read(node)
        if not isinstance(node, Op):
            raise ValueError(f"{node} is used where it has no value.")
        if node.name == "address":
            return tirx.address_of(self.value(node.args[0]))
        if node.name == "reinterpret" and _stored(node.dtype) == _stored(node.args[0].dtype):
            return self.value(node.args[0])
        if node.name == "reinterpret" and node.args[0] == Const(0, node.args[0].dtype):
            return self.value(Const(0, node.dtype, node.lanes))  # TVM would take it for a null pointer.
        args = [self.value(each) for each in node.args]
        if node.name in ("select", "if", "broadcast", "shuffle", "reinterpret", "llvm"):
            return self.operation(node, node.dtype, args)
        args = [
            _from_bfloat16(arg, each.lanes) if each.dtype == "bfloat16" else arg
            for arg, each in zip(args, node.args, strict=True)
        ]
        if node.dtype == "bfloat16":
            return _to_bfloat16(self.operation(node, "float32", args), node.lanes)
        return self.operation(node, node.dtype, args)

    def operation(self, node: Op, dtype: str, args: list[Any]) -> Any:
        name, full = node.name, _type(dtype, node.lanes)
        if dtype == "bool" and name in ("and", "or", "not", "xor"):
            return {"and": tirx.And, "or": tirx.Or, "not": tirx.Not, "xor": tirx.NE}[name](*args)
        if name in BINARY_NODES:
            return getattr(tirx, BINARY_NODES[name])(*args)
        match name:
            case "not":
                return tirx.BitwiseNot(args[0])
            case "cast" if node.args[0].dtype == "bool" and node.lanes > 1:
                return _as_number(args[0], dtype, node.lanes)
            case "cast":
                return args[0] if str(args[0].ty.dtype) == full else tirx.Cast(full, args[0])
            case "broadcast":
                return tirx.Broadcast(args[0], node.lanes)
            case "ramp":
                return tirx.Ramp(*args, node.lanes)
            case "select" if any(isinstance(each, Read) and each.args[1:] for each in nodes(*node.args[1:])):
                return _select_after(*args)
            case "select":
                return tirx.Select(*args)
            case "shuffle":
                # TVM wants at least as many lanes to pick from as are picked.
                args *= -(-node.lanes // sum(each.lanes for each in node.args))
                return tirx.Shuffle(args, [tirx.IntImm("int32", lane) for lane in node.detail])
            case "fma" if is_float(dtype):
                return _call("call_llvm_pure_intrin", full, _intrinsic("llvm.fmuladd"), *args)
            case "llvm":
                return _call("call_llvm_pure_intrin", full, _intrinsic(node.detail), *args)
        return _call({"if": "if_then_else", "math": node.detail}.get(name, name), full, *args)
