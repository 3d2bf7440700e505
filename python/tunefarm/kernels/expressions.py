"""Expressions in Python's syntax and with its meaning, from untrusted text. They never reach eval."""

import ast
import functools
import math
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefarm.support.errors import InputError

MAX_CHARACTERS = 100_000
MAX_DEPTH = 100
MAX_ITEMS = 1_000_000  # In a list that an expression makes.
_MAX_BITS = 4096
_EXACT_IN_A_FLOAT = 2.0**53

Values = Mapping[str, Any]
Evaluator = Callable[[Values], Any]
Column = NDArray[np.float64]


def _listed(items: Any) -> Any:
    if len(items) > MAX_ITEMS:
        raise OverflowError(f"a list of more than {MAX_ITEMS:,} values")
    return items


def _add(left: Any, right: Any) -> Any:
    return _listed([*left, *right]) if isinstance(left, list) else left + right


def _arithmetic(
    function: Callable[[Any, Any], Any], bits: Callable[[int, int], int] = lambda a, b: 0
) -> Callable[[Any, Any], Any]:
    """For numbers alone, since text that is repeated or formatted can fill the memory."""

    def checked(left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if bits(left, right) > _MAX_BITS:
                raise OverflowError(f"a number of more than {_MAX_BITS} bits")
        elif not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise TypeError(f"{left!r:.40} and {right!r:.40} are not both numbers")
        return function(left, right)

    return checked


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: _add,
    ast.Sub: operator.sub,
    ast.Mult: _arithmetic(operator.mul, lambda a, b: a.bit_length() + b.bit_length()),
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: _arithmetic(operator.mod),
    ast.Pow: _arithmetic(operator.pow, lambda a, b: (max(abs(a), 1).bit_length() - 1) * b),
    ast.LShift: _arithmetic(operator.lshift, lambda a, b: a.bit_length() + b),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (abs, min, max, len, int, float, math.ceil, math.floor)},
    **{each.__name__: each for each in (math.sqrt, math.log2, math.gcd)},
    "range": lambda *bounds: _listed(range(*bounds)),
    "list": list,
}
_ARRAY_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Mult: np.multiply,
    ast.Add: np.add,
    ast.Mod: np.mod,
    **{kind: _OPERATORS[kind] for kind in (ast.Sub, ast.Div, ast.FloorDiv)},
}


class Expression:
    """Call it with the names' values. A mistake raises InputError, but for ZeroDivisionError."""

    def __init__(self, source: str | ast.expr) -> None:
        self.text = source.strip() if isinstance(source, str) else ast.unparse(source)
        try:
            if len(self.text) > MAX_CHARACTERS:
                raise SyntaxError(f"it has more than {MAX_CHARACTERS:,} characters")
            # The brackets let it run over several lines.
            self.tree = ast.parse(f"({self.text}\n)", mode="eval").body if isinstance(source, str) else source
            if not self.text:
                raise SyntaxError("it is empty")
            self._evaluate = _compiled(self.tree, 0)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            why = getattr(error, "msg", "it is nested too deeply, or holds a NUL")
            raise InputError(
                f"{self} cannot be read: {why}. Write it as in Python, with numbers, lists, arithmetic, "
                f"comparisons, and, or, not, if-else and {', '.join(_FUNCTIONS)}."
            ) from None
        self.names = names_in(self.tree)

    def __str__(self) -> str:
        return f"The expression {self.text[:200]!r}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.text,)

    def __call__(self, values: Values) -> Any:
        try:
            return self._evaluate(values)
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            given = {name: values[name] for name in sorted(self.names) if name in values}
            raise InputError(f"{self} fails for {given!s:.200}: {type(error).__name__}: {error}.") from None

    def holds(self, values: Values) -> bool:
        """As a constraint. One that divides by zero does not hold."""
        try:
            return bool(self(values))
        except ZeroDivisionError:
            return False

    def on_columns(self, columns: Mapping[str, Column]) -> Column:
        """Its values for many rows at once. They are NaN where floats cannot give Python's exact answer."""
        with np.errstate(all="ignore"):
            return np.asarray(_on_columns(self.tree, columns), np.float64)


def as_number(value: Any) -> float:
    """A value for `on_columns`."""
    return float(value) if isinstance(value, int | float) and abs(value) < _EXACT_IN_A_FLOAT else math.nan


def names_in(tree: ast.expr) -> frozenset[str]:
    nodes = list(ast.walk(tree))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in called]
    return frozenset(each.id for each in names) - {
        each.id for each in names if isinstance(each.ctx, ast.Store)
    }


def _compiled(node: ast.expr, depth: int, in_loop: bool = False) -> Evaluator:
    if depth > MAX_DEPTH:
        raise RecursionError
    part = functools.partial(_compiled, depth=depth + 1, in_loop=in_loop)
    match node:
        case ast.Constant(int() | float() | str() | None as constant):
            return lambda values: constant
        case ast.Name(name):
            return operator.itemgetter(name)
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):  # A knob's tuple has become a list too.
            parts = list(map(part, items))
            return lambda values: [each(values) for each in parts]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], [part(operand)])
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], [part(left), part(right)])
        case ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], [part(left), part(right)])
        case ast.Compare(ops=[_, _, *_]):
            return part(ast.BoolOp(ast.And(), conjuncts(node)))
        case ast.Subscript(items, index):
            return _applied(operator.getitem, [part(items), part(index)])
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS and not (
            in_loop and name in ("range", "list")
        ):
            return _applied(_FUNCTIONS[name], list(map(part, arguments)))
        case ast.BoolOp(op, operands):
            return functools.partial(_first_that_is, isinstance(op, ast.Or), list(map(part, operands)))
        case ast.IfExp(test, body, otherwise):
            condition, yes, no = part(test), part(body), part(otherwise)
            return lambda values: yes(values) if condition(values) else no(values)
        # One loop at a time, so that the limit on a list is a limit on the work too.
        case ast.ListComp(item, [ast.comprehension(ast.Name(name), items, tests, 0)]) if not in_loop:
            source, (made, *wanted) = part(items), (part(each, in_loop=True) for each in (item, *tests))

            def comprehension(values: Values) -> list[Any]:
                scopes = (ChainMap({name: each}, values) for each in source(values))  # type: ignore[arg-type]
                return [made(scope) for scope in scopes if all(test(scope) for test in wanted)]

            return comprehension
    raise SyntaxError(f"{ast.unparse(node)[:80]} is not allowed")


def _applied(function: Callable[..., Any], parts: list[Evaluator]) -> Evaluator:
    if len(parts) == 2:
        left, right = parts
        return lambda values: function(left(values), right(values))
    return lambda values: function(*[each(values) for each in parts])


def _first_that_is(truth: bool, parts: list[Evaluator], values: Values) -> Any:
    for each in parts:
        if bool(value := each(values)) is truth:
            break
    return value


def conjuncts(node: ast.expr) -> list[ast.expr]:
    """Conditions that all hold just when `node` does: `a < b < c and d` gives three."""
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        return [each for operand in node.values for each in conjuncts(operand)]
    if isinstance(node, ast.Compare):
        lefts = [node.left, *node.comparators]
        return [
            ast.Compare(a, [op], [b]) for a, op, b in zip(lefts, node.ops, node.comparators, strict=False)
        ]
    return [node]


def _on_columns(node: ast.expr, columns: Mapping[str, Column]) -> Any:
    def part(child: ast.expr) -> Any:
        return _on_columns(child, columns)

    def choice(test: Any, yes: Any, no: Any) -> Any:
        return np.where(np.isnan(test), np.nan, np.where(test != 0, yes, no))

    match node:
        case ast.Name(name):
            return columns[name]
        case ast.BinOp(left, op, right) if type(op) in _ARRAY_OPERATORS:
            result = _ARRAY_OPERATORS[type(op)](part(left), part(right))
            is_exact = np.abs(result) < _EXACT_IN_A_FLOAT
            return result if is_exact.all() else np.where(is_exact, result, np.nan)
        case ast.Compare(left, [ast.In() | ast.NotIn() as op], [ast.List(items) | ast.Tuple(items)]) if items:
            found = ast.BoolOp(ast.Or(), [ast.Compare(left, [ast.Eq()], [each]) for each in items])
            return (part(found) if isinstance(op, ast.In) else 1 - part(found)) + 0 * sum(map(part, items))
        case ast.Compare(left, [op], [right]) if not isinstance(op, ast.In | ast.NotIn):
            first, second = part(left), part(right)
            return _OPERATORS[type(op)](first, second) + 0 * (first + second)  # Adding zero carries a NaN.
        case ast.Compare(ops=[_, _, *_]):
            return part(ast.BoolOp(ast.And(), conjuncts(node)))
        case ast.UnaryOp(ast.Not(), operand):
            return choice(part(operand), 0.0, 1.0)
        case ast.UnaryOp(ast.USub(), operand):
            return -part(operand)
        case ast.BoolOp(ast.And(), operands):
            return functools.reduce(lambda a, b: choice(a, b, a), map(part, operands))
        case ast.BoolOp(ast.Or(), operands):
            return functools.reduce(lambda a, b: choice(a, a, b), map(part, operands))
        case ast.IfExp(test, body, otherwise):
            return choice(part(test), part(body), part(otherwise))
        case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as arguments):
            return functools.reduce(np.minimum if name == "min" else np.maximum, map(part, arguments))
    try:
        return np.float64(math.nan if names_in(node) else as_number(_compiled(node, 0)({})))
    except (ArithmeticError, TypeError, ValueError, LookupError):
        return np.float64(math.nan)
