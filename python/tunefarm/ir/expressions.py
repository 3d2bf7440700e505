"""Expressions as plain immutable data, and the one rewriter.

Every expression has an element type and a number of lanes. Indices are int64. A Python number or a `Size`
beside an expression takes its type, and a scalar beside a vector is broadcast.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from typing import Any, TypeAlias

from tunefarm.ir.sizes import Extent, Size, fold, larger, least, product, smaller

INDEX = "int64"
BITS = {"bool": 8, "bfloat16": 16, "float16": 16, "float32": 32, "float64": 64}
BITS |= {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)}
FORMULA = "formula"
HALF_FLOATS = ("float16", "bfloat16")

Operand: TypeAlias = "Expr | Extent | float"


class Op(StrEnum):
    """DIV and MOD truncate integers. SELECT evaluates both sides, and IF only the chosen one.

    A node's `detail` holds a SHUFFLE's lanes, an LLVM intrinsic's name, or a MATH function's, such as "exp".
    """

    CONST, SIZE, VAR, LOAD, READ = auto(), auto(), auto(), auto(), auto()
    ADD, SUB, MUL, DIV, MOD, FLOORDIV, FLOORMOD = auto(), auto(), auto(), auto(), auto(), auto(), auto()
    MIN, MAX, AND, OR, XOR, SHL, SHR, NOT = auto(), auto(), auto(), auto(), auto(), auto(), auto(), auto()
    EQ, NE, LT, LE, GT, GE = auto(), auto(), auto(), auto(), auto(), auto()
    SELECT, IF, CAST, REINTERPRET, FMA, MATH, LLVM = auto(), auto(), auto(), auto(), auto(), auto(), auto()
    BROADCAST, RAMP, SHUFFLE, ADDRESS = auto(), auto(), auto(), auto()


LEAVES = (Op.CONST, Op.SIZE, Op.VAR, Op.LOAD, Op.READ)
COMPARISONS = (Op.EQ, Op.NE, Op.LT, Op.LE, Op.GT, Op.GE)
DIVISIONS = (Op.DIV, Op.MOD, Op.FLOORDIV, Op.FLOORMOD)
INDEX_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, *DIVISIONS)
BINARY = (*INDEX_ARITHMETIC, *COMPARISONS, Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR)
CHOICES = (Op.SELECT, Op.IF)
FLOORED = (Op.FLOORDIV, Op.FLOORMOD)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def size_of(dtype: str) -> int:
    return BITS[dtype] // 8


def row_major(extents: Sequence[Extent], unit: Extent = 1) -> list[Extent]:
    """The stride of each dimension."""
    return [unit * product(extents[n + 1 :]) for n in range(len(extents))]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense row-major array. Two buffers are equal only if they are the same object."""

    name: str
    dtype: str
    shape: tuple[Extent, ...]

    @property
    def size(self) -> Extent:
        return product(self.shape)

    @property
    def strides(self) -> list[Extent]:
        return row_major(self.shape)


def _operator(op: Op, *, reflected: bool = False) -> Callable[["Expr", Operand], "Expr"]:
    return lambda self, other: binary(op, other, self) if reflected else binary(op, self, other)


class Expr:
    """`==` compares structure; `equal` builds a comparison. `&`, `|` and `~` are logical on booleans."""

    __slots__ = ("_hash", "_key", "args", "detail", "dtype", "lanes", "op")

    def __init__(self, op: Op, args: Sequence["Expr"], dtype: str, lanes: int, detail: Any = None) -> None:
        self.op, self.args, self.dtype, self.lanes, self.detail = op, tuple(args), dtype, lanes, detail
        self._key = (op, dtype, lanes, detail, self.args)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Expr) and self._hash == other._hash and self._key == other._key
        )

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value until it runs. Use `is None`, `&` or `|`.")

    def __repr__(self) -> str:
        if self.op in _SIGNS:
            return f"({self.args[0]} {_SIGNS[self.op]} {self.args[1]})"
        if self.op in LEAVES:
            return str(self.detail)
        name = {Op.MATH: self.detail, Op.LLVM: self.detail, Op.CAST: self.dtype}.get(self.op, self.op)
        return f"{name}({', '.join(map(str, (*self.args, *[self.detail] * (self.op is Op.SHUFFLE))))})"

    def with_args(self, args: Sequence["Expr"]) -> "Expr":
        if self.op in BINARY:
            return binary(self.op, *args)
        if self.op in CHOICES:
            return select(args[0], args[1], args[2], lazy=self.op is Op.IF)
        return Expr(self.op, args, self.dtype, self.lanes, self.detail)

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, reflected=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, reflected=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, reflected=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, reflected=True)
    __floordiv__, __mod__ = _operator(Op.FLOORDIV), _operator(Op.FLOORMOD)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __lshift__, __rshift__ = _operator(Op.SHL), _operator(Op.SHR)
    __lt__, __le__, __gt__, __ge__ = _operator(Op.LT), _operator(Op.LE), _operator(Op.GT), _operator(Op.GE)

    def __neg__(self) -> "Expr":
        return self * -1

    def __invert__(self) -> "Expr":
        return Expr(Op.NOT, (self,), self.dtype, self.lanes)


class Const(Expr):
    """The same number in every lane."""

    __slots__ = ("value",)

    def __init__(self, value: float, dtype: str = INDEX, lanes: int = 1) -> None:
        self.value: Any = float(value) if is_float(dtype) else int(value)
        super().__init__(Op.CONST, (), dtype, lanes, repr(self.value))  # The text tells -0.0 from 0.0.


class Var(Expr):
    """A name, equal only to itself. An index with an `extent` lies in range(extent); 0 means unknown."""

    __slots__ = ("extent", "name")

    def __init__(self, name: str, extent: Extent = 0, dtype: str = INDEX, lanes: int = 1) -> None:
        self.name, self.extent = name, extent
        super().__init__(Op.VAR, (), dtype, lanes, object())

    def __repr__(self) -> str:
        return self.name


class Load(Expr):
    """One element of a buffer, with an index for each dimension in `args`."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer, indices: Sequence[Operand]) -> None:
        self.buffer = buffer
        super().__init__(Op.LOAD, [as_index(each) for each in indices], buffer.dtype, 1, buffer)

    @property
    def offset(self) -> Expr:
        return dot(self.args, self.buffer.strides)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Load(self.buffer, args)

    def __repr__(self) -> str:
        return f"{self.buffer.name}{list(self.args)}"


class Read(Expr):
    """Any number of consecutive elements from a flat offset. Lanes where `mask` is false are zero."""

    __slots__ = ("buffer", "mask", "offset")

    def __init__(self, buffer: Buffer, offset: Operand, lanes: int = 1, mask: Expr | None = None) -> None:
        self.buffer, self.offset, self.mask = buffer, as_index(offset), mask
        super().__init__(
            Op.READ, [self.offset] + ([] if mask is None else [mask]), buffer.dtype, lanes, buffer
        )

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Read(self.buffer, args[0], self.lanes, *args[1:])

    def __repr__(self) -> str:
        lanes, mask = f" +: {self.lanes}" * (self.lanes > 1), "" if self.mask is None else f" if {self.mask}"
        return f"{self.buffer.name}[{self.offset}{lanes}{mask}]"


Point = dict[Expr, Expr]  # A value for each of some variables.
Rules = Mapping[Op, Callable[[Any], Expr | None]]

_SIGNS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.FLOORDIV: "//", Op.FLOORMOD: "%"}
_SIGNS |= {Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<=", Op.GT: ">", Op.GE: ">="}
_SIGNS |= {Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>"}
_FOLDS = {op: getattr(operator, op) for op in (Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, *COMPARISONS)}
_FOLDS |= {Op.FLOORMOD: operator.mod, Op.MIN: smaller, Op.MAX: larger}
# For a type, an opcode and a constant on the right: whether the result is the left operand, or the constant.
_IDENTITIES: dict[tuple[str, Op, int], bool] = {
    (INDEX, Op.ADD, 0): True,  # x + 0 -> x
    (INDEX, Op.SUB, 0): True,  # x - 0 -> x
    (INDEX, Op.MUL, 1): True,  # x * 1 -> x
    (INDEX, Op.MUL, 0): False,  # x * 0 -> 0
    (INDEX, Op.FLOORDIV, 1): True,  # x // 1 -> x
    ("bool", Op.AND, 1): True,  # x & true -> x
    ("bool", Op.AND, 0): False,  # x & false -> false
    ("bool", Op.OR, 0): True,  # x | false -> x
    ("bool", Op.OR, 1): False,  # x | true -> true
}


def as_index(value: Operand) -> Expr:
    if isinstance(value, Size):
        return Expr(Op.SIZE, (), INDEX, 1, value)
    return value if isinstance(value, Expr) else Const(value)


def as_formula(size: Size) -> Expr:
    """Spelt out in its symbols, by steps that have `FORMULA` as their detail and never divide by 0."""

    def step(op: Op, a: Operand, b: Operand) -> Expr:
        b = step(Op.MAX, b, 1) if op in FLOORED and isinstance(b, Expr) else b
        return Expr(op, (as_index(a), as_index(b)), INDEX, 1, FORMULA)

    ops = (Op.ADD, Op.MUL, Op.FLOORDIV, Op.FLOORMOD, Op.MIN, Op.MAX)
    return as_index(
        fold(size, lambda each: as_index(each.extent), {_SIGNS.get(op, op): partial(step, op) for op in ops})
    )


def as_extent(index: Expr) -> Extent | None:
    """Its value, if it is a constant or a size."""
    return index.value if isinstance(index, Const) else index.detail if index.op is Op.SIZE else None


def _typed(value: Operand, dtype: str) -> Expr:
    if isinstance(value, Size):
        return cast(as_index(value), dtype)
    return value if isinstance(value, Expr) else Const(value, dtype)


def _alike(*operands: Operand) -> list[Expr]:
    given = [each for each in operands if isinstance(each, Expr)]
    dtype, lanes = (given[0].dtype, max(each.lanes for each in given)) if given else (INDEX, 1)
    if any(each.dtype != dtype for each in given):
        raise TypeError(f"Operands differ in type: {[each.dtype for each in given]}. Cast one.")
    return [broadcast(_typed(each, dtype), lanes) for each in operands]


def binary(op: Op, left: Operand, right: Operand) -> Expr:
    """Folds constant indices and conditions. Arithmetic on other types is kept as written."""
    a, b = _alike(left, right)
    dtype, x, y = "bool" if op in COMPARISONS else a.dtype, as_extent(a), as_extent(b)
    if a.dtype == INDEX and x is not None and y is not None and op in _FOLDS:
        if isinstance(x, int) and isinstance(y, int):
            if (y or op not in DIVISIONS) and abs(folded := _FOLDS[op](x, y)) < 2**63:
                return Const(folded, dtype, a.lanes)
        elif op not in COMPARISONS and (op not in DIVISIONS or (y != 0 and least(y) >= 0)):
            return as_index(_FOLDS[op](x, y))
    for other, constant in ((a, b), (b, a))[: 1 if op in (Op.SUB, Op.FLOORDIV) else 2]:
        if isinstance(constant, Const) and (rule := (a.dtype, op, constant.value)) in _IDENTITIES:
            return other if _IDENTITIES[rule] else constant
    return Expr(op, (a, b), dtype, a.lanes)


def equal(a: Operand, b: Operand) -> Expr:
    return binary(Op.EQ, a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return binary(Op.MIN, a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return binary(Op.MAX, a, b)


def dot(indices: Iterable[Expr], strides: Iterable[Extent], start: Operand = 0) -> Expr:
    return sum((index * each for index, each in zip(indices, strides, strict=True)), as_index(start))


def select(condition: Expr, then: Operand, otherwise: Operand, *, lazy: bool = False) -> Expr:
    """With `lazy`, the condition is a scalar and only the chosen side is evaluated."""
    a, b = _alike(then, otherwise)
    lanes = max(a.lanes, condition.lanes)
    a, b = broadcast(a, lanes), broadcast(b, lanes)
    if isinstance(condition, Const):
        return a if condition.value else b
    return Expr(Op.IF if lazy else Op.SELECT, (condition, a, b), a.dtype, lanes)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """a * b + c, rounded once where the CPU has an instruction for that."""
    x, y, z = _alike(a, b, c)
    return Expr(Op.FMA, (x, y, z), x.dtype, x.lanes) if is_float(x.dtype) else x * y + z


def cast(value: Expr, dtype: str) -> Expr:
    return value if value.dtype == dtype else Expr(Op.CAST, (value,), dtype, value.lanes)


def reinterpret(value: Expr, dtype: str) -> Expr:
    """The same bits. The number of lanes changes if the element size does."""
    lanes = value.lanes * BITS[value.dtype] // BITS[dtype]
    return value if value.dtype == dtype else Expr(Op.REINTERPRET, (value,), dtype, lanes)


def broadcast(value: Expr, lanes: int) -> Expr:
    if value.lanes == lanes:
        return value
    if value.lanes != 1:
        raise TypeError(f"Cannot broadcast {value.lanes} lanes to {lanes}.")
    if isinstance(value, Const):
        return Const(value.value, value.dtype, lanes)
    return Expr(Op.BROADCAST, (value,), value.dtype, lanes)


def ramp(lanes: int, dtype: str = INDEX) -> Expr:
    """Each lane's number."""
    return Const(0, dtype) if lanes == 1 else Expr(Op.RAMP, (Const(0, dtype), Const(1, dtype)), dtype, lanes)


def shuffle(vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
    """Lanes picked from the vectors (or scalars) laid end to end."""
    if len(vectors) == 1 and list(picks) == list(range(vectors[0].lanes)):
        return vectors[0]
    return Expr(Op.SHUFFLE, vectors, vectors[0].dtype, len(picks), tuple(picks))


def concatenate(vectors: Sequence[Expr]) -> Expr:
    return shuffle(vectors, range(sum(each.lanes for each in vectors)))


def call_math(name: str, *args: Expr) -> Expr:
    """A function of the C library, such as "exp", as TVM would compute it."""
    return Expr(Op.MATH, args, "bool" if name == "isnan" else args[0].dtype, args[0].lanes, name)


def call_llvm(name: str, dtype: str, lanes: int, *args: Expr) -> Expr:
    """An LLVM intrinsic with no side effect, by its name without type suffixes, such as "llvm.sqrt"."""
    return Expr(Op.LLVM, args, dtype, lanes, name)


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


def reads(*roots: Expr) -> list[Read]:
    return [node for node in nodes(*roots) if isinstance(node, Read)]


def variables(*roots: Expr) -> list[Var]:
    return [node for node in nodes(*roots) if isinstance(node, Var)]


def uses(value: Expr, *names: Expr) -> bool:
    return not set(variables(value)).isdisjoint(names)


def rewrite(root: Expr, rules: Rules, replacements: Mapping[Any, Operand] | None = None) -> Expr:
    """Applies the rule for each node's opcode, after its operands' rules. A rule gives None to keep the node.

    `replacements` take the place of subexpressions all at once, and are not rewritten themselves.
    """
    done = {old: _typed(new, old.dtype) for old, new in (replacements or {}).items()}

    def visit(node: Expr) -> Expr:
        if node not in done:
            args = [visit(each) for each in node.args]
            rebuilt = node if all(map(operator.is_, args, node.args)) else node.with_args(args)
            changed = rules[rebuilt.op](rebuilt) if rebuilt.op in rules else None
            done[node] = rebuilt if changed is None else changed
        return done[node]

    return visit(root)


def substitute(root: Expr, replacements: Mapping[Any, Operand]) -> Expr:
    return rewrite(root, {}, replacements)


def flatten(value: Expr) -> Expr:
    """With every `Load` as a `Read` at a flat offset."""
    return rewrite(value, {Op.LOAD: lambda load: Read(load.buffer, load.offset)})
