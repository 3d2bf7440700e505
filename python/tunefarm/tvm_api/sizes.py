"""Symbolic sizes in a PrimFunc. Each is a variable of the size's name, and an attribute holds the ranges."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tunefarm.ir.sizes import ARITHMETIC, Extent, Size, Symbol, fold, larger, least, smaller, symbols
from tunefarm.support.errors import InputError
from tunefarm.tvm_api.compiler import as_module
from tunefarm.tvm_api.functions import nodes
from tunefarm.tvm_api.modules import tvm

ATTRIBUTE = "tunefarm.sizes"
_FROM_TIR: dict[str, Callable[[Extent, Extent], Extent]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": smaller,
    "Max": larger,
}


def to_tir(extent: Extent, variables: dict[str, Any]) -> Any:
    """An int64 expression. A variable that `variables` lacks is added to it."""

    def variable(each: Symbol) -> Any:
        return variables.setdefault(each.name, tvm.tirx.Var(each.name, "int64"))

    def dividing(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """A size may be worked out where its divisor is 0, and then goes unused."""
        return lambda a, b: operation(a, b if isinstance(b, int) else tvm.tirx.max(b, 1))

    operations = {**ARITHMETIC, "min": tvm.tirx.min, "max": tvm.tirx.max}
    made = fold(extent, variable, operations | {sign: dividing(ARITHMETIC[sign]) for sign in ("//", "%")})
    return tvm.tirx.IntImm("int64", made) if isinstance(made, int) else made


def from_tir(expression: Any, extents: Mapping[str, Extent]) -> Extent:
    """Raises ValueError unless it is arithmetic on whole numbers and the named sizes."""
    kind = type(expression).__name__
    if kind in ("int", "IntImm"):
        return int(expression)
    if kind == "Var" and str(expression.name) in extents:
        return extents[str(expression.name)]
    if kind == "Cast" and str(expression.ty.dtype) in ("int32", "int64"):
        return from_tir(expression.value, extents)
    if kind in (*_FROM_TIR, "Div", "Mod"):
        a, b = from_tir(expression.a, extents), from_tir(expression.b, extents)
        is_division = kind.endswith(("Div", "Mod"))
        if not is_division or (least(b) >= 0 and b != 0 and (kind in _FROM_TIR or least(a) >= 0)):
            return _FROM_TIR[kind if kind in _FROM_TIR else f"Floor{kind}"](a, b)
    raise ValueError(f"{expression} does not follow from sizes with known ranges.")


def is_scalar(parameter: Any) -> bool:
    return not hasattr(parameter.ty, "shape")


def size_variables(function: Any) -> dict[str, Any]:
    """The scalar parameters, and the variables in the shapes of the others."""
    places = [n for each in function.params for n in ([each] if is_scalar(each) else each.ty.shape)]
    return {str(each.name): each for place in places for each in nodes(place, tvm.tirx.Var)}


def with_sizes(function: Any, sizes: Iterable[Symbol]) -> Any:
    """With the ranges of those sizes that it uses."""
    used = size_variables(function)
    ranges = {each.name: [each.least, each.most, each.typical] for each in sizes if each.name in used}
    return function.with_attr(ATTRIBUTE, dict(sorted(ranges.items()))) if ranges else function


def sizes_of(function: Any) -> list[Symbol]:
    ranges = function.attrs.get(ATTRIBUTE, {}) if function.attrs else {}
    return sorted((Symbol(str(name), *map(int, ends)) for name, ends in ranges.items()), key=str)


def shapes_of(function: Any) -> list[tuple[Extent, ...] | Extent]:
    """For each parameter its shape, or its value if it is a size."""
    extents = {each.name: each.extent for each in sizes_of(function)}
    return [
        from_tir(each, extents) if is_scalar(each) else tuple(from_tir(n, extents) for n in each.ty.shape)
        for each in function.params
    ]


def ranged(make: Callable[..., Any], sizes: Mapping[str, Any]) -> Any:
    """The PrimFunc that `make` gives when each `Size` among its keywords is a TIR expression.

    A size that is not a whole dimension of some tensor becomes a further, scalar parameter.
    """
    variables: dict[str, Any] = {}
    symbolic = {name: size for name, size in sizes.items() if isinstance(size, Size)}
    made = make(**{**sizes, **{name: to_tir(size, variables) for name, size in symbolic.items()}})
    if isinstance(made, list | tuple):
        given = [n for each in made for n in getattr(each, "shape", [each])]
        made = [*made, *(v for _, v in sorted(variables.items()) if not any(map(v.same_as, given)))]
    return with_sizes(as_module(made)["main"], symbols(*symbolic.values()))


def taking_sizes(function: Any, names: Sequence[str]) -> Any:
    """With these sizes as its last parameters, in this order, as a library's entry point passes them."""
    variables = size_variables(function)
    if unknown := sorted(set(variables).difference(names)):
        raise ValueError(f"it also takes {unknown[0]}")
    tensors = [each for each in function.params if not is_scalar(each)]
    scalars = [variables[name] if name in variables else tvm.tirx.Var(name, "int64") for name in names]
    return tvm.tirx.PrimFunc([*tensors, *scalars], function.body, attrs=function.attrs)


def specialised(function: Any, values: Mapping[str, int]) -> Any:
    """The function of fixed shapes for one value of each size. Its parameters are the tensors alone."""
    variables = size_variables(function)
    if missing := sorted(set(variables) - set(values)):
        raise InputError(f"The function needs a value for each of its sizes, and has none for {missing}.")
    tensors = [each for each in function.params if not is_scalar(each)]
    # TVM replaces only parameters.
    whole = tvm.tirx.PrimFunc([*tensors, *variables.values()], function.body, attrs=function.attrs)
    numbers = {each: tvm.tirx.IntImm(str(each.ty.dtype), values[name]) for name, each in variables.items()}
    return whole.specialize(numbers).without_attr(ATTRIBUTE)
