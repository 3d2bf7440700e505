"""Turns low-level statements into a PrimFunc that needs no scheduling."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Load, Op, Read, Var
from tunefarm.ir.ranges import bounds
from tunefarm.ir.sizes import Extent, Size, larger, most, round_up, symbols, value_at
from tunefarm.ir.statements import (
    Allocate,
    Body,
    Branch,
    Let,
    Loop,
    Prefetch,
    Statement,
    Store,
    scattered_buffers,
)
from tunefarm.tvm_api.compiler import checked_target
from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.reading import BINARY_NODES
from tunefarm.tvm_api.sizes import is_scalar, size_variables, sizes_of, to_tir

tirx = tvm.tirx
_CPU = 1  # In DLPack's numbering.
_STACK_BYTES = 1024
_LARGEST_FIXED_BYTES = 2**16  # Smaller scratch gets room for the largest sizes, which saves working it out.


def emit_function(
    body: Body, parameters: Sequence[Buffer], original: Any, added: Sequence[Buffer | Var] = ()
) -> Any:
    """A PrimFunc with the attributes and the scalars of `original`. `parameters` stand for its tensors.

    It then takes those that are `added`.
    """
    emitter, views, buffers = _Emitter(body, original), [], iter(parameters)
    packed = [each.buffer for each in body.packings.values()]

    def tensor(buffer: Buffer, given: Any = None) -> Any:
        # The flat view has no offset, so the call must refuse a tensor that has one.
        if given is None or buffer in packed or not isinstance(given.ty.elem_offset, tirx.IntImm):
            shape = given.ty.shape if symbols(*buffer.shape) else list(map(emitter.extent, buffer.shape))
            given = tirx.decl_buffer(shape, buffer.dtype, buffer.name)
        flat = tirx.decl_buffer(
            (emitter.extent(buffer.size),), _stored(buffer.dtype), buffer.name, layout=None
        )
        emitter.buffers[buffer] = flat
        views.append(tirx.DeclBuffer(flat, data=given.data))
        return given

    declared = [given if is_scalar(given) else tensor(next(buffers), given) for given in original.params]
    declared += [emitter.declare(each) if isinstance(each, Var) else tensor(each) for each in added]
    statements = emitter.task(body.statements)
    made = tirx.PrimFunc(declared, _sequence([*views, *emitter.prologue, *statements]), attrs=original.attrs)
    return made.with_attr("tirx.is_scheduled", True).with_attr("tirx.noalias", True)


def as_converter(body: Body, source: Buffer, target: Buffer) -> Callable[[Any], Any]:
    """Compiles for this machine code that fills one buffer from another, and calls it on NumPy arrays."""
    nothing = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", "main")
    host = tvm.target.Target(checked_target({"kind": "llvm"}))
    function = tirx.build(emit_function(body, [], nothing, [source, target]), host)["main"]

    def convert(array: Any) -> Any:
        function(tvm.runtime.tensor(array), filled := tvm.runtime.empty(target.shape, target.dtype))
        return np.from_dlpack(filled)

    return convert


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


def _undoes_a_sum(node: Expr) -> bool:
    """Whether it has a form such as (a + b) - b."""
    sums = (Op.ADD, Op.SUB)
    return node.op in sums and any(a.op in sums and b in a.args for a, b in (node.args, node.args[::-1]))


def _sequence(statements: list[Any]) -> Any:
    if not statements or isinstance(statements[-1], tirx.Bind | tirx.AllocBuffer | tirx.DeclBuffer):
        statements.append(tirx.Evaluate(0))
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)


class _Emitter:
    def __init__(self, body: Body, original: Any) -> None:
        self.limits, self.is_ranged = body.limits, bool(body.limits or sizes_of(original))
        self.variables = {name: each.astype(ir.INDEX) for name, each in size_variables(original).items()}
        self.prologue: list[Any] = []
        self.buffers: dict[Buffer, Any] = {}
        self.registers: set[Buffer] = set()
        # TVM takes an index that is read from memory for a constant, and would shrink these to fit that.
        self.scattered = set(scattered_buffers(body.statements))
        self.workspace: Any = None
        self.workspace_bytes: list[Extent] = []
        self.scratch_bytes: set[int] = set()
        self.done: dict[Expr, Any] = {}

    def statements(self, statements: Sequence[Statement]) -> list[Any]:
        made = map(self.statement, statements)
        return [one for each in made for one in (each if isinstance(each, list) else [each])]

    def block(self, statements: Sequence[Statement]) -> Any:
        return _sequence(self.statements(statements))

    def task(self, statements: Sequence[Statement]) -> list[Any]:
        """What one thread runs, with one workspace for all its scratch of run-time size.

        Given such scratch, TVM would take minutes to bound its indices, and could let it overlap.
        """
        outer = self.workspace, self.workspace_bytes
        workspace = self.workspace = tirx.decl_buffer((_index(2**62),), "uint8", "workspace", layout=None)
        parts = self.workspace_bytes = []
        made = self.statements(statements)
        self.workspace, self.workspace_bytes = outer
        if not parts:
            return made
        size, memory = self.value(ir.as_index(sum(parts))), tirx.Var("memory", "handle")
        kind, message = map(tvm.ir.StringImm, ("MemoryError", "There is no memory for a kernel's scratch."))
        return [
            tirx.Bind(memory, tirx.TVMBackendAllocWorkspace(_CPU, 0, tirx.Cast("uint64", size), 1, 8)),
            tirx.AssertStmt(tirx.Not(tirx.isnullptr(memory)), kind, [message]),
            tirx.DeclBuffer(workspace, data=memory),
            *made,
            tirx.Evaluate(tirx.TVMBackendFreeWorkspace(_CPU, 0, memory)),
        ]

    def in_workspace(self, buffer: Buffer, size: Extent) -> Any:
        dtype, start = _stored(buffer.dtype), self.value(ir.as_index(sum(self.workspace_bytes)))
        size = size * ir.size_of(dtype)
        self.workspace_bytes.append(round_up(most(size) if most(size) <= _LARGEST_FIXED_BYTES else size, 64))
        self.buffers[buffer] = tirx.decl_buffer((_index(2**58),), dtype, buffer.name, layout=None)
        return tirx.DeclBuffer(
            self.buffers[buffer], data=tirx.address_of(tirx.BufferLoad(self.workspace, [start]))
        )

    def extent(self, extent: Extent) -> Any:
        return to_tir(extent, self.variables)

    def opaque(self, variable: Any, value: Any) -> list[Any]:
        """Binds a size by way of a register, so that TVM does not copy its formula into every index."""
        register = Buffer("size", ir.INDEX, (1,))
        made = self.allocate(Allocate(register, 1))
        stored = tirx.BufferStore(self.buffers[register], value, [_index(0)])
        return [made, stored, tirx.Bind(variable, self.read(Read(register, 0)))]

    def statement(self, node: Statement) -> Any:
        match node:
            case Let(Var() as name, value) if (name.dtype, name.lanes) != (ir.INDEX, 1):
                return self.hold(name, value)
            case Let(Var() as name, value) if not self.is_ranged:
                return tirx.Bind(self.declare(name), self.value(value))
            case Let(name, value):
                variable = self.declare(name) if isinstance(name, Var) else self.extent(name.detail)
                return self.opaque(variable, self.value(value))
            case Store():
                return self.store(node)
            case Allocate():
                return self.allocate(node)
            case Loop(index, extent, parallel, body):
                kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
                variable, count = self.declare(index), self.value(extent)
                inside = self.task(body) if parallel else self.statements(body)
                return tirx.For(variable, _index(0), count, kind, _sequence(inside))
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
            size = larger(value_at(buffer.size, self.limits), 1)
            is_large = isinstance(size, Size) or size * ir.size_of(dtype) > _STACK_BYTES
            if (self.is_ranged and is_large) or buffer in self.scattered:
                return self.in_workspace(buffer, size)
            # TVM puts up to 1 KiB on the stack, and takes the rest from a pool that keeps its pages.
            # It lets a loop overwrite an input of the same size, which is wrong where steps overlap.
            size = next(
                n for n in itertools.count(most(size)) if n * ir.size_of(dtype) not in self.scratch_bytes
            )
            self.scratch_bytes.add(size * ir.size_of(dtype))
            self.buffers[buffer] = tirx.decl_buffer((_index(size),), dtype, buffer.name, layout=None)
            return tirx.AllocBuffer(self.buffers[buffer])
        # TVM would let an allocation share an array's memory, and LLVM could not keep that in a register.
        made = tirx.decl_buffer((1,), _type(dtype, node.lanes), buffer.name, layout=None)
        self.buffers[buffer] = made
        self.registers.add(buffer)
        words = tirx.tvm_stack_alloca("shape", -(-node.lanes * ir.size_of(dtype) // 8))
        return tirx.DeclBuffer(made, data=words)

    def place(self, buffer: Buffer, offset: Expr, lanes: int) -> Any:
        start = self.value(offset)
        return start if lanes == 1 or buffer in self.registers else tirx.Ramp(start, _index(1), lanes)

    def store(self, node: Store) -> Any:
        buffer, lanes = self.buffers[node.buffer], node.value.lanes
        value, place = self.value(node.value), self.place(node.buffer, node.offset, lanes)
        if node.buffer.dtype == "bool":
            value = _as_number(value, "int8", lanes)
        elif (
            node.buffer.dtype == ir.INDEX
            and lanes > 1
            and not (isinstance(node.value, Const) and node.value.value < 0)
        ):
            # TVM may narrow a vector of indices to int32, and then stores it without widening it again.
            value = _call("reinterpret", _type(ir.INDEX, lanes), tirx.Cast(_type("uint64", lanes), value))
        if node.mask is None:
            return tirx.BufferStore(buffer, value, [place])
        if lanes == 1:
            return tirx.IfThenElse(self.value(node.mask), tirx.BufferStore(buffer, value, [place]), None)
        return tirx.Evaluate(tirx.op.masked_store(buffer, value, place, self.value(node.mask)))

    def read(self, node: Read) -> Any:
        buffer, place = self.buffers[node.buffer], self.place(node.buffer, node.offset, node.lanes)
        dtype = _type(_stored(node.dtype), node.lanes)
        if node.mask is None:
            value = tirx.BufferLoad(buffer, [place])
        elif node.lanes == 1:
            plain = tirx.BufferLoad(buffer, [place])
            value = _call("if_then_else", dtype, self.value(node.mask), plain, tirx.const(0, dtype))
        else:
            mask, zero = self.value(node.mask), _spread(tirx.const(0, _stored(node.dtype)), node.lanes)
            # TVM leaves the other lanes as LLVM's poison.
            value = _select_after(mask, tirx.op.masked_load(dtype, buffer, place, mask), zero)
        is_truth = node.dtype == "bool"
        return tirx.NE(value, _spread(tirx.const(0, "int8"), node.lanes)) if is_truth else value

    def value(self, node: Expr) -> Any:
        if node not in self.done:
            self.done[node] = self.convert(node)
            if node.detail is ir.FORMULA and not any(
                n.op is Op.SIZE and str(n) in self.limits for n in ir.nodes(node)
            ):
                self.prologue += self.opaque(variable := tirx.Var("size", ir.INDEX), self.done[node])
                self.done[node] = variable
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
        if node.op is Op.SIZE:
            formula = ir.as_formula(node.detail)
            return self.extent(node.detail) if formula == node else self.value(formula)
        if node.op is Op.ADDRESS:
            return tirx.address_of(self.value(node.args[0]))
        if node.op is Op.REINTERPRET and _stored(node.dtype) == _stored(node.args[0].dtype):
            return self.value(node.args[0])
        if node.op is Op.REINTERPRET and node.args[0] == Const(0, node.args[0].dtype):
            return self.value(Const(0, node.dtype, node.lanes))  # TVM would take it for a null pointer.
        args = [self.value(each) for each in node.args]
        if node.op in (Op.SELECT, Op.IF, Op.BROADCAST, Op.SHUFFLE, Op.REINTERPRET, Op.LLVM):
            return self.operation(node, node.dtype, args)
        args = [
            _from_bfloat16(arg, each.lanes) if each.dtype == "bfloat16" else arg
            for arg, each in zip(args, node.args, strict=True)
        ]
        if node.dtype == "bfloat16":
            return _to_bfloat16(self.operation(node, "float32", args), node.lanes)
        return self.operation(node, node.dtype, args)

    def operation(self, node: Expr, dtype: str, args: list[Any]) -> Any:
        op, full = node.op, _type(dtype, node.lanes)
        if dtype == "bool" and op in (Op.AND, Op.OR, Op.NOT, Op.XOR):
            return {Op.AND: tirx.And, Op.OR: tirx.Or, Op.NOT: tirx.Not, Op.XOR: tirx.NE}[op](*args)
        if (
            self.is_ranged
            and op in ir.FLOORED
            and dtype == ir.INDEX
            and min(bounds(n)[0] for n in node.args) >= 0
        ):
            return (tirx.Div if op is Op.FLOORDIV else tirx.Mod)(*args)  # TVM does not know the sizes' signs.
        if ir.is_float(dtype) and _undoes_a_sum(node):  # TVM would cancel it, whatever the rounding and NaN.
            a, b = (tirx.Var("term", each.ty) for each in args)
            return tirx.Let(a, args[0], tirx.Let(b, args[1], getattr(tirx, BINARY_NODES[op])(a, b)))
        if op in BINARY_NODES:
            return getattr(tirx, BINARY_NODES[op])(*args)
        match op:
            case Op.NOT:
                return tirx.BitwiseNot(args[0])
            case Op.CAST if node.args[0].dtype == "bool" and node.lanes > 1:
                return _as_number(args[0], dtype, node.lanes)
            case Op.CAST:
                return args[0] if str(args[0].ty.dtype) == full else tirx.Cast(full, args[0])
            case Op.BROADCAST:
                return tirx.Broadcast(args[0], node.lanes)
            case Op.RAMP:
                return tirx.Ramp(*args, node.lanes)
            case Op.SELECT if any(each.mask is not None for each in ir.reads(*node.args[1:])):
                return _select_after(*args)
            case Op.SELECT:
                return tirx.Select(*args)
            case Op.SHUFFLE:
                # TVM wants at least as many lanes to pick from as are picked.
                args *= -(-node.lanes // sum(each.lanes for each in node.args))
                return tirx.Shuffle(args, [tirx.IntImm("int32", lane) for lane in node.detail])
            case Op.FMA if ir.is_float(dtype):
                return _call("call_llvm_pure_intrin", full, _intrinsic("llvm.fmuladd"), *args)
            case Op.LLVM:
                return _call("call_llvm_pure_intrin", full, _intrinsic(node.detail), *args)
        return _call({Op.IF: "if_then_else", Op.MATH: node.detail}.get(op, op.value), full, *args)
