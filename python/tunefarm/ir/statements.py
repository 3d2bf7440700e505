"""Low-level statements as plain data, and the builder that writes them. Nothing here loads TVM."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefarm.ir.expressions import Buffer, Const, Expr, Op, Operand, Read, Var, as_index, broadcast


@dataclass
class Let:
    name: Var
    value: Expr


@dataclass
class Store:
    buffer: Buffer
    offset: Expr
    value: Expr
    mask: Expr | None = None


@dataclass
class Allocate:
    """Lasts to the end of the enclosing block. With `lanes`, the buffer is one value kept in a register."""

    buffer: Buffer
    lanes: int = 0


@dataclass
class Prefetch:
    address: Expr
    level: int


@dataclass
class Loop:
    index: Var
    extent: Expr
    parallel: bool
    body: list["Statement"] = field(default_factory=list)


@dataclass
class Branch:
    condition: Expr
    then: list["Statement"] = field(default_factory=list)
    otherwise: list["Statement"] = field(default_factory=list)


Statement = Let | Store | Allocate | Prefetch | Loop | Branch


@dataclass(frozen=True)
class Packing:
    """The form in which a constant parameter is passed, and the function that gives it from a NumPy array."""

    buffer: Buffer
    convert: Callable[[Any], Any]


class Body:
    """Collects statements. A `Read` is evaluated where it is used: `let` it before overwriting its source."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.packings: dict[Buffer, Packing] = {}

    def take_packed(self, parameter: Buffer, packed: Buffer, convert: Callable[[Any], Any]) -> None:
        """The function takes `packed` in the parameter's place."""
        self.packings[parameter] = Packing(packed, convert)

    @contextlib.contextmanager
    def _inside(self, block: list[Statement]) -> Iterator[None]:
        outer, self.statements = self.statements, block
        try:
            yield
        finally:
            self.statements = outer

    @contextlib.contextmanager
    def loop(self, extent: Operand, name: str = "i", *, parallel: bool = False) -> Iterator[Expr]:
        """Gives the index, which is a constant if there is one turn. Parallel loops must not nest."""
        count = as_index(extent)
        known = count.value if isinstance(count, Const) else None
        if known == 1:
            yield Const(0)
            return
        loop = Loop(Var(name, max(known or 0, 0)), count, parallel)
        if known is None or known > 0:
            self.statements.append(loop)
        with self._inside(loop.body):
            yield loop.index

    @contextlib.contextmanager
    def loops(self, extents: Sequence[int], *, parallel: bool = False) -> Iterator[list[Expr]]:
        """A nest of loops. With `parallel` they are fused into one."""
        with contextlib.ExitStack() as stack:
            if not parallel:
                yield [stack.enter_context(self.loop(extent)) for extent in extents]
                return
            space = Buffer("", "", tuple(extents))
            fused = stack.enter_context(self.loop(space.size, parallel=True))
            yield [
                Const(0) if extent == 1 else self.let(fused // stride % extent, extent=extent)
                for extent, stride in zip(extents, space.strides, strict=True)
            ]

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self.statements.append(branch := Branch(condition))
        with self._inside(branch.then):
            yield

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when` directly."""
        branch = self.statements[-1]
        assert isinstance(branch, Branch)
        with self._inside(branch.otherwise):
            yield

    def let(self, value: Expr, name: str = "t", extent: int = 0) -> Expr:
        """Evaluates `value` here. The result can be used to the end of the enclosing block."""
        if isinstance(value, Const | Var):
            return value
        self.statements.append(Let(bound := Var(name, extent, value.dtype, value.lanes), value))
        return bound

    def store(self, buffer: Buffer, offset: Operand, value: Expr, mask: Expr | None = None) -> None:
        """Writes the value's lanes to consecutive elements from a flat offset."""
        if value.dtype != buffer.dtype:
            raise TypeError(f"Cannot store {value.dtype} in {buffer.name}, which holds {buffer.dtype}.")
        self.statements.append(Store(buffer, as_index(offset), value, mask))

    def allocate(self, buffer: Buffer) -> Buffer:
        """Uninitialised and aligned to 64 bytes. Inside a parallel loop, each thread has its own."""
        self.statements.append(Allocate(buffer))
        return buffer

    def scratch(self, dtype: str, *shape: int, name: str = "scratch") -> Buffer:
        return self.allocate(Buffer(name, dtype, shape))

    def register(self, initial: Expr, name: str = "r") -> Read:
        """A value that `assign` can change. It cannot be shared with a parallel loop."""
        buffer = Buffer(name, initial.dtype, (initial.lanes,))
        self.statements.append(Allocate(buffer, initial.lanes))
        self.store(buffer, 0, initial)
        return Read(buffer, 0, initial.lanes)

    def assign(self, register: Read, value: Expr) -> None:
        self.store(register.buffer, 0, broadcast(value, register.lanes))

    def prefetch(self, buffer: Buffer, offset: Operand, level: int = 1) -> None:
        """Asks for a line in the cache of that level. It never faults, whatever the offset."""
        self.statements.append(Prefetch(Op("address", (Read(buffer, offset),), "handle", 1), level))
