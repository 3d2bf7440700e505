"""Expressions as plain immutable data. Nothing here loads TVM.

Every expression has an element type and a number of lanes. Indices are int64. A Python number beside an
expression takes its type, and a scalar beside a vector is broadcast.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

INDEX = "int64"
BITS = {"bool": 8, "bfloat16": 16, "float16": 16, "float32": 32, "float64": 64}
BITS |= {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

Operand: TypeAlias = "Expr | int | float"


def is_float(dtype: str) -> bool:
    return "float" in dtype


def size_of(dtype: str) -> int:
    return BITS[dtype] // 8


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense row-major array. Two buffers are equal only if they are the same object."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


class Expr:
    """`==` compares structure; `equal` builds a comparison. `&`, `|` and `~` are logical on booleans."""

    __slots__ = ("_hash", "_key", "args", "dtype", "lanes")

    def __init__(self, dtype: str, lanes: int, args: tuple["Expr", ...], detail: object) -> None:
        self.dtype, self.lanes, self.args = dtype, lanes, args
        self._key = (type(self), dtype, lanes, detail, args)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, Expr) and self._hash == other._hash and self._key == other._key

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value until it runs. Use `is None`, `&` or `|`.")

    def with_args(self, args: Sequence["Expr"]) -> "Expr":
        return self

    def __add__(self, other: Operand) -> "Expr":
        return binary("add", self, other)

    def __radd__(self, other: Operand) -> "Expr":
        return binary("add", other, self)

    def __sub__(self, other: Operand) -> "Expr":
        return binary("sub", self, other)

    def __rsub__(self, other: Operand) -> "Expr":
        return binary("sub", other, self)

    def __mul__(self, other: Operand) -> "Expr":
        return binary("mul", self, other)

    def __rmul__(self, other: Operand) -> "Expr":
        return binary("mul", other, self)

    def __truediv__(self, other: Operand) -> "Expr":
        return binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> "Expr":
        return binary("div", other, self)

    def __floordiv__(self, other: Operand) -> "Expr":
        return binary("floordiv", self, other)

    def __mod__(self, other: Operand) -> "Expr":
        return binary("floormod", self, other)

    def __neg__(self) -> "Expr":
        return binary("mul", self, -1)

    def __and__(self, other: Operand) -> "Expr":
        return binary("and", self, other)

    def __or__(self, other: Operand) -> "Expr":
        return binary("or", self, other)

    def __xor__(self, other: Operand) -> "Expr":
        return binary("xor", self, other)

    def __invert__(self) -> "Expr":
        return Op("not", (self,), self.dtype, self.lanes)

    def __lshift__(self, other: Operand) -> "Expr":
        return binary("shl", self, other)

    def __rshift__(self, other: Operand) -> "Expr":
        return binary("shr", self, other)

    def __lt__(self, other: Operand) -> "Expr":
        return binary("lt", self, other)

    def __le__(self, other: Operand) -> "Expr":
        return binary("le", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return binary("gt", self, other)

    def __ge__(self, other: Operand) -> "Expr":
        return binary("ge", self, other)


class Const(Expr):
    """The same number in every lane."""

    __slots__ = ("value",)

    def __init__(self, value: float, dtype: str = INDEX, lanes: int = 1) -> None:
        self.value: Any = float(value) if is_float(dtype) else int(value)
        super().__init__(dtype, lanes, (), repr(self.value))  # The text tells -0.0 from 0.0.

    def __repr__(self) -> str:
        return repr(self.value)


class Var(Expr):
    """A name, equal only to itself. An index with an `extent` lies in range(extent); 0 means unknown."""

    __slots__ = ("extent", "name")

    def __init__(self, name: str, extent: int = 0, dtype: str = INDEX, lanes: int = 1) -> None:
        self.name, self.extent = name, extent
        super().__init__(dtype, lanes, (), object())

    def __repr__(self) -> str:
        return self.name


class Load(Expr):
    """One element of a buffer, with an index for each dimension in `args`."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer, indices: Sequence[Operand]) -> None:
        self.buffer = buffer
        super().__init__(buffer.dtype, 1, tuple(map(as_index, indices)), buffer)

    @property
    def offset(self) -> Expr:
        return sum(map(operator.mul, self.args, self.buffer.strides), as_index(0))

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Load(self.buffer, args)

    def __repr__(self) -> str:
        return f"{self.buffer.name}{list(self.args)}"


class Read(Expr):
    """Any number of consecutive elements from a flat offset. Lanes where `mask` is false are zero."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer, offset: Operand, lanes: int = 1, mask: Expr | None = None) -> None:
        self.buffer = buffer
        super().__init__(buffer.dtype, lanes, (as_index(offset), *(() if mask is None else (mask,))), buffer)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Read(self.buffer, args[0], self.lanes, *args[1:])

    def __repr__(self) -> str:
        return f"{self.buffer.name}.flat{list(self.args)}x{self.lanes}"


class Op(Expr):
    """An operation by name.

    Two operands: add sub mul div mod (both truncate integers) floordiv floormod min max and or xor shl shr,
    and COMPARISONS. Others: not, cast, reinterpret, broadcast, ramp, fma, select (evaluates both sides),
    if (evaluates one), address, shuffle (`detail` has the lanes), llvm (`detail` names the intrinsic) and
    math (`detail` names the function, such as "exp").
    """

    __slots__ = ("detail", "name")

    def __init__(self, name: str, args: Sequence[Expr], dtype: str, lanes: int, detail: Any = None) -> None:
        self.name, self.detail = name, detail
        super().__init__(dtype, lanes, tuple(args), (name, detail))

    def with_args(self, args: Sequence[Expr]) -> Expr:
        if self.name in _BINARY:
            return binary(self.name, *args)
        if self.name in ("select", "if"):
            return select(args[0], args[1], args[2], lazy=self.name == "if")
        return Op(self.name, args, self.dtype, self.lanes, self.detail)

    def __repr__(self) -> str:
        return f"{self.name}{'' if self.detail is None else f'<{self.detail}>'}{self.args}"


_FOLDS: dict[str, Callable[[int, int], int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", *COMPARISONS)},
    "floormod": operator.mod,
    "min": min,
    "max": max,
}
_BINARY = {*_FOLDS, "div", "mod", "and", "or", "xor", "shl", "shr"}


def is_op(expr: Expr, *names: str) -> bool:
    return isinstance(expr, Op) and expr.name in names


def as_index(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else Const(value)


def _alike(*operands: Operand) -> list[Expr]:
    given = [each for each in operands if isinstance(each, Expr)]
    dtype, lanes = (given[0].dtype, max(each.lanes for each in given)) if given else (INDEX, 1)
    if any(each.dtype != dtype for each in given):
        raise TypeError(f"Operands differ in type: {[each.dtype for each in given]}. Cast one.")
    return [broadcast(each if isinstance(each, Expr) else Const(each, dtype), lanes) for each in operands]


def binary(name: str, left: Operand, right: Operand) -> Expr:
    """Folds constant indices and conditions. Arithmetic on other types is kept as written."""
    a, b = _alike(left, right)
    dtype = "bool" if name in COMPARISONS else a.dtype
    x, y = (each.value if isinstance(each, Const) else None for each in (a, b))
    if a.dtype == INDEX:
        if x is not None and y is not None and name in _FOLDS and (y or not name.startswith("floor")):
            folded = _FOLDS[name](x, y)
            if abs(folded) < 2**63:
                return Const(folded, dtype, a.lanes)
        if (name, y) in (("add", 0), ("sub", 0), ("mul", 1), ("floordiv", 1)) or (name, x) == ("mul", 0):
            return a
        if (name, x) in (("add", 0), ("mul", 1)) or (name, y) == ("mul", 0):
            return b
    elif a.dtype == "bool" and name in ("and", "or") and (x, y) != (None, None):
        known, constant, other = (y, b, a) if x is None else (x, a, b)
        return other if bool(known) == (name == "and") else constant
    return Op(name, (a, b), dtype, a.lanes)


def equal(a: Operand, b: Operand) -> Expr:
    return binary("eq", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return binary("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return binary("max", a, b)


def select(condition: Expr, then: Operand, otherwise: Operand, *, lazy: bool = False) -> Expr:
    """With `lazy`, the condition is a scalar and only the chosen side is evaluated."""
    a, b = _alike(then, otherwise)
    lanes = max(a.lanes, condition.lanes)
    a, b = broadcast(a, lanes), broadcast(b, lanes)
    if isinstance(condition, Const):
        return a if condition.value else b
    return Op("if" if lazy else "select", (condition, a, b), a.dtype, lanes)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """a * b + c, rounded once where the CPU has an instruction for that."""
    x, y, z = _alike(a, b, c)
    return Op("fma", (x, y, z), x.dtype, x.lanes) if is_float(x.dtype) else x * y + z


def cast(value: Expr, dtype: str) -> Expr:
    return value if value.dtype == dtype else Op("cast", (value,), dtype, value.lanes)


def reinterpret(value: Expr, dtype: str) -> Expr:
    """The same bits. The number of lanes changes if the element size does."""
    lanes = value.lanes * BITS[value.dtype] // BITS[dtype]
    return value if value.dtype == dtype else Op("reinterpret", (value,), dtype, lanes)


def broadcast(value: Expr, lanes: int) -> Expr:
    if value.lanes == lanes:
        return value
    if value.lanes != 1:
        raise TypeError(f"Cannot broadcast {value.lanes} lanes to {lanes}.")
    if isinstance(value, Const):
        return Const(value.value, value.dtype, lanes)
    return Op("broadcast", (value,), value.dtype, lanes)


def ramp(start: Operand, step: Operand, lanes: int) -> Expr:
    first, stride = _alike(start, step)
    return first if lanes == 1 else Op("ramp", (first, stride), first.dtype, lanes)


def shuffle(vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
    """Lanes picked from the vectors (or scalars) laid end to end."""
    if len(vectors) == 1 and list(picks) == list(range(vectors[0].lanes)):
        return vectors[0]
    return Op("shuffle", vectors, vectors[0].dtype, len(picks), tuple(picks))


def concatenate(vectors: Sequence[Expr]) -> Expr:
    return shuffle(vectors, range(sum(each.lanes for each in vectors)))


def call_math(name: str, *args: Expr) -> Expr:
    """A function of the C library, such as "exp", as TVM would compute it."""
    return Op("math", args, "bool" if name == "isnan" else args[0].dtype, args[0].lanes, name)


def call_llvm(name: str, dtype: str, lanes: int, *args: Expr) -> Expr:
    """An LLVM intrinsic with no side effect, by its name without type suffixes, such as "llvm.sqrt"."""
    return Op("llvm", args, dtype, lanes, name)


def nodes(*roots: Expr) -> Iterator[Expr]:
    """Each distinct subexpression once, parents first."""
    seen: set[Expr] = set()
    waiting = list(reversed(roots))
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += reversed(node.args)


def loads(*roots: Expr) -> list[Load]:
    return [node for node in nodes(*roots) if isinstance(node, Load)]


def variables(*roots: Expr) -> list[Var]:
    return [node for node in nodes(*roots) if isinstance(node, Var)]


def rewrite(root: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """Applies `change` to each node after its operands. It returns None to keep the node."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            args = [visit(each) for each in node.args]
            rebuilt = node if all(map(operator.is_, args, node.args)) else node.with_args(args)
            changed = change(rebuilt)
            done[node] = rebuilt if changed is None else changed
        return done[node]

    return visit(root)


def substitute(root: Expr, values: Mapping[Any, Operand]) -> Expr:
    """Replaces subexpressions, all at once."""
    done = {old: new if isinstance(new, Expr) else Const(new, old.dtype) for old, new in values.items()}

    def visit(node: Expr) -> Expr:
        if node not in done:
            args = [visit(each) for each in node.args]
            done[node] = node if all(map(operator.is_, args, node.args)) else node.with_args(args)
        return done[node]

    return visit(root)
