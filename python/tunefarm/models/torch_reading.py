"""Reads a program that torch.export saved into Relax. This runs in a worker."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tunefarm.checking.check import Array
from tunefarm.models.sources import Source, as_numpy
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import relax_import


def read(source: Source) -> tuple[Any, list[str], str, Callable[[], Any], list[list[Array]]]:
    try:
        program = torch.export.load(source.path)
    except Exception as error:
        cause = str(error).strip()[:300]
        raise InputError(
            f"Cannot read {source.path}: {cause.rstrip('.')}. Write it with torch.export.save."
        ) from None
    if program.example_inputs is None:
        raise InputError(f"{source.path} holds no example inputs. Export it again, and keep them.")
    module = program.module()
    leaves, nesting = pytree.tree_flatten(program.example_inputs)
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    places = [n for n, each in enumerate(leaves) if isinstance(each, torch.Tensor)]
    given = [each for each in program.graph_signature.input_specs if each.kind.name == "USER_INPUT"]
    names = [str(given[n].arg.name) for n in places]

    class OnTensors(torch.nn.Module):  # type: ignore[misc]
        """Takes and returns plain tensors, whatever the program nests them in."""

        def __init__(self) -> None:
            super().__init__()
            self.inner = module

        def forward(self, *tensors: Any) -> Any:
            by_place = dict(zip(places, tensors, strict=True))
            ordered, named = pytree.tree_unflatten(
                [by_place.get(n, each) for n, each in enumerate(leaves)], nesting
            )
            return tuple(
                each for each in pytree.tree_leaves(self.inner(*ordered, **named)) if each is not None
            )

    def run(*arrays: Array) -> list[Array]:
        with torch.no_grad():
            return [as_numpy(each) for each in flat(*map(_tensor, arrays, examples))]

    flat = OnTensors()
    examples = [leaves[n].detach() for n in places]
    shapes = _shapes([placeholders[n].meta["val"].shape for n in places], names, examples, source)
    sized = [
        _tensor(np.resize(as_numpy(each), shape), each) for each, shape in zip(examples, shapes, strict=True)
    ]
    fixed = torch.export.export(flat, tuple(sized))
    return (
        relax_import.from_torch(fixed, source.name),
        names,
        "PyTorch",
        lambda: run,
        [list(map(as_numpy, sized))],
    )


def _tensor(array: Array, like: Any) -> Any:
    return torch.tensor(array.astype("float32") if like.dtype == torch.bfloat16 else array).to(like.dtype)


def _shapes(declared: list[Any], names: list[str], examples: list[Any], source: Source) -> list[list[int]]:
    """A dynamic dimension is named INPUT_AXIS. Unless it is given, it has the size of the examples."""
    symbols = {
        f"{name}_{axis}": str(extent)
        for name, shape in zip(names, declared, strict=True)
        for axis, extent in enumerate(shape)
        if not isinstance(extent, int)
    }
    relax_import.require_sizes(symbols, dict.fromkeys(symbols, 1) | source.sizes)
    chosen = {symbols[name]: int(size) for name, size in source.sizes.items()}
    own = source.examples or {}
    own = dict(zip(names, own, strict=False)) if isinstance(own, list) else own
    return [
        [
            extent if isinstance(extent, int) else chosen.get(str(extent), size)
            for extent, size in zip(shape, own.get(name, example).shape, strict=False)
        ]
        for name, shape, example in zip(names, declared, examples, strict=True)
    ]
