"""Reads an ONNX file into our graph. This runs in a worker."""

import re
from collections.abc import Mapping
from typing import Any

import onnx

from tunefarm.ir.graph import Node, Unsupported
from tunefarm.ir.sizes import Extent, Size, least, symbol, symbols, value_at
from tunefarm.models.dimensions import require_sizes
from tunefarm.models.imported import Imported
from tunefarm.models.onnx_operators.table import type_name
from tunefarm.models.onnx_reference import opened, reference_of
from tunefarm.models.onnx_tensors import Tensors
from tunefarm.models.onnx_translating import Translator
from tunefarm.models.sources import Source
from tunefarm.support.errors import InputError

Declared = dict[str, tuple[str, list[int | str]]]  # For each input, its type and its dimensions.
_ANY_EXTENT = (1, 2**31)  # The range of a dimension while we look for what it must equal.


def read(source: Source) -> Imported:
    model = opened(source.path)
    declared = _declared(model.graph, source)
    tensors = Tensors(source.path)
    translator, inputs, results = _translated(model, tensors, declared, source)
    for each, result in zip(model.graph.output, results, strict=True):
        code = each.type.tensor_type.elem_type
        if not isinstance(result, Node):
            raise InputError(f"The output {each.name!r} is not a tensor. Make it one.")
        if code and _dtype(each.name, code) != result.dtype:
            raise InputError(
                f"The output {each.name!r} is not of its declared type, but {result.dtype}. Check the file."
            )
    names, graph = [each.name for each in model.graph.output], translator.faults.graph(inputs, results)
    named = translator.named
    del model, translator  # The reference reads the file again.
    return Imported(graph, names, reference_of(source.path, tensors), named=named)


def _translated(
    model: Any, tensors: Tensors, declared: Declared, source: Source
) -> tuple[Translator, list[Node], list[Any]]:
    """A dimension with no size is a symbol, until an operator needs it to equal some other extent."""
    sizes = _given_sizes(declared, source)
    dynamic = {each for _, shape in declared.values() for each in shape if isinstance(each, str)}
    require_sizes(dynamic, sizes, derived=dynamic if sizes else ())
    sizes = {name: each if isinstance(each, Size) else int(each) for name, each in sizes.items()}
    while True:
        unknown = {name: symbol(name, *_ANY_EXTENT) for name in dynamic.difference(sizes)}
        extents: dict[str, Extent] = sizes | unknown
        inputs = {
            name: Node(
                "input",
                (),
                tuple(extents[each] if isinstance(each, str) else each for each in shape),
                dtype,
                {"name": name},
            )
            for name, (dtype, shape) in declared.items()
        }
        translator = Translator(model, tensors)
        results = translator.results(inputs)
        solutions = (_solved(each.difference, unknown) for each in translator.refusals.mismatches)
        # The operators decide before a name does: exporters write "past + 1" for past + sequence too.
        formulas = {name: each for name in unknown if (each := _formula(name, sizes)) is not None}
        if not (found := next(filter(None, solutions), formulas)):
            break
        sizes = sizes | found
    require_sizes(dynamic, {}, derived=sizes)
    translator.refusals.require_none(source.name)
    return translator, list(inputs.values()), results


def _formula(name: str, sizes: Mapping[str, Extent]) -> Extent | None:
    """Exporters name a dimension by how it follows from others, as in "past_length + 1"."""
    total: Extent = 0
    for sign, term in re.findall(r"([+-]?)([^+-]+)", name):
        product: Extent = -1 if sign == "-" else 1
        for factor in map(str.strip, term.split("*")):
            if not factor.isdecimal() and factor not in sizes:
                return None
            product *= sizes[factor] if factor in sizes else int(factor)
        total += product
    return total


def _solved(difference: Extent, unknown: Mapping[str, Extent]) -> dict[str, Extent]:
    """The one unknown of an equation, where it stands as a term by itself."""
    names = [each.name for each in symbols(difference) if each.name in unknown]
    if len(names) == 1:
        rest = value_at(difference, {names[0]: 0})
        for sign in (1, -1):
            if difference - rest == sign * unknown[names[0]] and least(-sign * rest) >= 0:
                return {names[0]: -sign * rest}
    return {}


def _dtype(name: str, code: int) -> str:
    try:
        return type_name(code)
    except (Unsupported, KeyError):
        kind = onnx.TensorProto.DataType.Name(code).lower()
        raise InputError(
            f"{name!r} has the type {kind}, which no input or output may have. Cast it."
        ) from None


def _examples(names: list[str], source: Source) -> dict[str, Any]:
    given = source.examples or {}
    return dict(zip(names, given, strict=False)) if isinstance(given, list) else given


def _declared(graph: Any, source: Source) -> Declared:
    weights = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in weights]
    declared, examples = {}, _examples([each.name for each in inputs], source)
    for each in inputs:
        kind = each.type.tensor_type
        if not each.type.HasField("tensor_type") or kind.elem_type == onnx.TensorProto.STRING:
            raise InputError(f"The input {each.name!r} is not a tensor of numbers. Make it one.")
        shape = [
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else size.dim_param or f"{each.name}_{axis}"
            for axis, size in enumerate(kind.shape.dim)
        ]
        if not kind.HasField("shape"):
            if each.name not in examples:
                raise InputError(f"The input {each.name!r} has no shape. Give an example with --inputs.")
            shape = list(examples[each.name].shape)
        declared[each.name] = _dtype(each.name, kind.elem_type), shape
    return declared


def _given_sizes(declared: Declared, source: Source) -> dict[str, Extent]:
    """A dimension with no size takes that of the user's own inputs, unless it may follow from a range."""
    implied = {
        dimension: size
        for name, example in _examples(list(declared), source).items()
        if name in declared
        for dimension, size in zip(declared[name][1], example.shape, strict=False)
        if isinstance(dimension, str)
    }
    ranged = any(isinstance(size, Size) for size in source.sizes.values())
    follows = {name for name in implied if ranged and re.search(r"[+*]|total", name)}
    return {name: size for name, size in implied.items() if name not in follows} | source.sizes
