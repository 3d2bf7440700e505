"""Low-level statements as plain data, and the builder that writes them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Op, Operand, Point, Read, Var
from tunefarm.ir.sizes import Extent, Size, most, product, symbol, value_at


@dataclass
class Let:
    """`name` is a variable, or a size that is one symbol."""

    name: Expr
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


def expressions_of(statement: Statement) -> list[Expr]:
    """Those that it evaluates itself."""
    fields = vars(statement).items()
    return [value for name, value in fields if isinstance(value, Expr) and name not in ("name", "index")]


def scattered_buffers(statements: Sequence[Statement]) -> Iterator[Buffer]:
    """Those that are written at a place which is itself read from memory."""
    for each in statements:
        if isinstance(each, Loop | Branch):
            yield from scattered_buffers(each.body if isinstance(each, Loop) else each.then + each.otherwise)
        elif isinstance(each, Store) and ir.reads(each.offset):
            yield each.buffer


@dataclass(frozen=True)
class Packing:
    """The form in which a constant parameter is passed. `emit` writes the code that fills it.

    `convert`, if there is one, gives the same from a NumPy array, with nothing to compile.
    """

    buffer: Buffer
    emit: Callable[["Body"], None]
    convert: Callable[[Any], Any] | None = None


class Body:
    """Collects statements. A `Read` is evaluated where it is used: `let` it before overwriting its source."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.packings: dict[Buffer, Packing] = {}
        self.limits: dict[str, Extent] = {}  # For each local size, a bound in the function's own sizes.

    def take_packed(self, parameter: Buffer, packing: Packing) -> None:
        """The function takes the packed form in the parameter's place."""
        self.packings[parameter] = packing

    @contextlib.contextmanager
    def _inside(self, block: list[Statement]) -> Iterator[None]:
        outer, self.statements = self.statements, block
        try:
            yield
        finally:
            self.statements = outer

    @contextlib.contextmanager
    def loop(
        self, count: Operand, name: str = "i", *, parallel: bool = False, extent: Extent = 0
    ) -> Iterator[Expr]:
        """Gives the index, which is a constant if it runs once. `extent` bounds a count that is computed."""
        known = ir.as_extent(count := ir.as_index(count))
        if known == 1:
            yield Const(0)
            return
        is_empty = known is not None and most(known) <= 0
        loop = Loop(Var(name, extent if known is None or is_empty else known), count, parallel)
        if not is_empty:
            self.statements.append(loop)
        with self._inside(loop.body):
            yield loop.index

    @contextlib.contextmanager
    def loops(self, extents: Sequence[Extent], *, parallel: bool = False) -> Iterator[list[Expr]]:
        """A nest of loops. With `parallel` they are fused into one."""
        with contextlib.ExitStack() as stack:
            if not parallel:
                yield [stack.enter_context(self.loop(extent)) for extent in extents]
                return
            fused = stack.enter_context(self.loop(product(extents), parallel=True))
            yield [
                Const(0) if extent == 1 else self.let(fused // stride % extent, extent=extent)
                for extent, stride in zip(extents, ir.row_major(extents), strict=True)
            ]

    @contextlib.contextmanager
    def over(self, axes: Sequence[Var], *, parallel: bool = False) -> Iterator[Point]:
        """One point, inside the loops over all."""
        with self.loops([axis.extent for axis in axes], parallel=parallel) as indices:
            yield dict(zip(axes, indices, strict=True))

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

    def let(self, value: Expr, name: str = "t", extent: Extent = 0) -> Expr:
        """Evaluates `value` here. The result can be used to the end of the enclosing block."""
        if isinstance(value, Const | Var):
            return value
        self.statements.append(Let(bound := Var(name, extent, value.dtype, value.lanes), value))
        return bound

    def size(self, value: Operand, low: int, limit: Extent, usual: int) -> Extent:
        """A local size, which lasts as a `let` does. The value must be from `low` to `limit`."""
        name = f"n.{len(self.limits)}"
        size = symbol(name, low, max(most(limit), low), max(min(usual, most(limit)), low))
        if isinstance(size, Size):
            self.limits[name] = value_at(limit, self.limits)
            self.statements.append(Let(ir.as_index(size), ir.as_index(value)))
        return size

    def store(self, buffer: Buffer, offset: Operand, value: Expr, mask: Expr | None = None) -> None:
        """Writes the value's lanes to consecutive elements from a flat offset."""
        self.statements.append(Store(buffer, ir.as_index(offset), value, mask))

    def allocate(self, buffer: Buffer) -> Buffer:
        """Uninitialised and aligned to 64 bytes. Inside a parallel loop, each thread has its own.

        It gets room for the limits of the local sizes in its shape, so it must not shrink as they grow.
        """
        self.statements.append(Allocate(buffer))
        return buffer

    def scratch(self, dtype: str, *shape: Extent, name: str = "scratch") -> Buffer:
        return self.allocate(Buffer(name, dtype, shape))

    def register(self, initial: Expr, name: str = "r") -> Read:
        """A value that `assign` can change. It cannot be shared with a parallel loop."""
        buffer = Buffer(name, initial.dtype, (initial.lanes,))
        self.statements.append(Allocate(buffer, initial.lanes))
        self.store(buffer, 0, initial)
        return Read(buffer, 0, initial.lanes)

    def assign(self, register: Read, value: Expr) -> None:
        self.store(register.buffer, 0, ir.broadcast(value, register.lanes))

    def prefetch(self, buffer: Buffer, offset: Operand, level: int = 1) -> None:
        """Asks for a line in the cache of that level. It never faults, whatever the offset."""
        self.statements.append(Prefetch(Expr(Op.ADDRESS, (Read(buffer, offset),), "handle", 1), level))
