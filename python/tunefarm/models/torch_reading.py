"""Reads a program that torch.export made into our graph. This runs in a worker."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tunefarm.checking.check import Array
from tunefarm.ir.graph import Graph, Node, constant
from tunefarm.ir.sizes import Extent, Size, least, most, typical
from tunefarm.models.dimensions import require_sizes
from tunefarm.models.imported import Imported, Reference, Run
from tunefarm.models.sources import Source, as_numpy
from tunefarm.models.torch_translating import Translator, decomposed, dtype_of, extent_of
from tunefarm.support.errors import InputError


def read(source: Source) -> Imported:
    try:
        program = torch.export.load(source.path)
    except Exception as error:
        cause = str(error).strip()[:300]
        raise InputError(
            f"Cannot read {source.path}: {cause.rstrip('.')}. Write it with torch.export.save."
        ) from None
    if program.example_inputs is None:
        raise InputError(f"{source.path} holds no example inputs. Export it again, and keep them.")
    leaves, nesting = pytree.tree_flatten(program.example_inputs)
    examples = [as_numpy(each) for each in leaves if isinstance(each, torch.Tensor)]
    sizes, plain = _sizes(program, examples, source), decomposed(program)
    graph, named = _translated(plain, sizes, source.name)
    module = program.module(check_guards=False)  # Its guards refuse a size of 1, for which it is right.

    def arguments(arrays: Sequence[Array]) -> list[Any]:
        given = iter(arrays)
        return [_tensor(next(given), each) if isinstance(each, torch.Tensor) else each for each in leaves]

    def run(*arrays: Array) -> list[Array]:
        ordered, keywords = pytree.tree_unflatten(arguments(arrays), nesting)
        with torch.no_grad():
            results = pytree.tree_leaves(module(*ordered, **keywords))
        return [as_numpy(each).copy() for each in results if each is not None]

    def exposing(names: Sequence[str]) -> Run:
        def exposed(*arrays: Array) -> list[Array]:
            interpreter = torch.fx.Interpreter(plain.graph_module, garbage_collect_values=False)
            with torch.no_grad():
                interpreter.run(*_operands(plain, arguments(arrays)), enable_io_processing=False)
            values = {node.name: value for node, value in interpreter.env.items()}
            return [*run(*arrays), *(as_numpy(values[name]) for name in names)]

        return exposed

    fitted = _fitted(examples, [node.shape for node in graph.inputs])
    names = [f"output_{n}" for n in range(len(graph.results))]
    return Imported(graph, names, Reference("PyTorch", run, exposing), [fitted], named)


def _translated(
    program: Any, sizes: Mapping[str, Extent], name: str
) -> tuple[Graph, dict[str, tuple[str, Node]]]:
    specs = program.graph_signature.output_specs
    returned = {each.arg.name for each in specs if each.kind.name == "USER_OUTPUT"}
    if state := [
        each.target for each in specs if each.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION")
    ]:
        raise InputError(
            f"{name} keeps state between calls: it writes to the buffers {', '.join(state)}. A library keeps "
            "none. Pass each as an input, and return its new value."
        )
    changed = [
        each for each in specs if each.kind.name == "USER_INPUT_MUTATION" and each.arg.name not in returned
    ]
    if changed:
        raise InputError(
            f"{name} keeps state in its inputs: "
            f"it writes to {', '.join(each.target for each in changed)}. A library "
            "never does. Return the new value, or change a clone."
        )
    inputs, given = [], []
    for node in _user_inputs(program):
        if isinstance(value := node.meta["val"], torch.Tensor):
            shape = tuple(extent_of(each, sizes) for each in value.shape)
            inputs.append(Node("input", (), shape, dtype_of(value), {"name": node.name}))
        given.append(
            inputs[-1]
            if isinstance(value, torch.Tensor)
            else extent_of(value, sizes)
            if isinstance(value, torch.SymInt)
            else value
        )
    operands = [
        constant(as_numpy(each)) if isinstance(each, torch.Tensor) else each
        for each in _operands(program, given)
    ]
    translator = Translator(sizes)
    values = translator.results(program.graph_module, operands)
    translator.refusals.require_none(name)
    results = [
        each
        for each, spec in zip(values, specs, strict=True)
        if spec.kind.name == "USER_OUTPUT" and each is not None
    ]
    return translator.faults.graph(
        inputs, [each if isinstance(each, Node) else constant(each) for each in results]
    ), translator.named


def _user_inputs(program: Any) -> list[Any]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind.name == "USER_INPUT"]


def _operands(program: Any, given: Sequence[Any]) -> list[Any]:
    """What the program's graph takes: its weights, and the user's inputs."""
    stored, own = {**program.state_dict, **program.constants}, iter(given)
    specs = program.graph_signature.input_specs
    return [next(own) if each.kind.name == "USER_INPUT" else stored.get(each.target) for each in specs]


def _tensor(array: Array, like: Any) -> Any:
    return torch.tensor(array.astype("float32") if like.dtype == torch.bfloat16 else array).to(like.dtype)


def _fitted(examples: list[Array], shapes: Sequence[Sequence[Extent]]) -> list[Array]:
    """The examples themselves if the library takes their shapes, and else ones repeated or cut to fit."""
    pairs = list(zip(examples, shapes, strict=True))
    if all(least(n) <= own <= most(n) for x, shape in pairs for own, n in zip(x.shape, shape, strict=True)):
        return examples
    return [np.resize(x, tuple(map(typical, shape))) for x, shape in pairs]


def _sizes(program: Any, examples: list[Array], source: Source) -> dict[str, Extent]:
    """A dynamic dimension is named INPUT_AXIS. Unless it is given, it has the size of the examples."""
    tensors = [node for node in _user_inputs(program) if isinstance(node.meta["val"], torch.Tensor)]
    own = source.examples or {}
    own = dict(zip((node.name for node in tensors), own, strict=False)) if isinstance(own, list) else own
    dimensions = {
        f"{node.name}_{axis}": (extent.node.expr, size)
        for node, example in zip(tensors, examples, strict=True)
        for axis, (extent, size) in enumerate(
            zip(node.meta["val"].shape, own.get(node.name, example).shape, strict=False)
        )
        if isinstance(extent, torch.SymInt) and extent.node.expr.free_symbols
    }
    extents = {f"{n.name}_{axis}": size for n in tensors for axis, size in enumerate(n.meta["val"].shape)}
    if fixed := sorted(set(source.sizes).intersection(extents).difference(dimensions)):
        raise InputError(
            f"{fixed[0]} is fixed at {extents[fixed[0]]} in the exported program. Export it as dynamic, "
            "from an example in which it is 2 or more."
        )
    require_sizes(dimensions, source.sizes, derived=dimensions)
    sizes: dict[str, Extent] = {}
    for name in (*source.sizes, *dimensions):
        formula, size = dimensions[name]
        size = source.sizes.get(name, size)
        if len(unknown := [each for each in formula.free_symbols if str(each) not in sizes]) == 1:
            offset, step = (extent_of(formula, sizes | {str(unknown[0]): n}) for n in (0, 1))
            sizes[str(unknown[0])] = ((size if isinstance(size, Size) else int(size)) - offset) // (
                step - offset
            )
    for name, (formula, _) in dimensions.items():
        extent, limits = extent_of(formula, sizes), program.range_constraints.get(formula)
        if limits and (most(extent) > limits.upper or (least(extent) < limits.lower and limits.lower > 2)):
            raise InputError(
                f"The program was exported for {name} from {limits.lower} to {limits.upper}. "
                "Export it for more."
            )
    return sizes
