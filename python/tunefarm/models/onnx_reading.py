"""Reads an ONNX file into Relax. This runs in a worker."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx
import onnx.inliner

from tunefarm.models.onnx_folding import with_static_parts_folded
from tunefarm.models.onnx_runtime import under_onnxruntime
from tunefarm.models.sources import Source
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import relax_import


def read(source: Source) -> tuple[Any, list[str], str, Callable[[], Any] | None]:
    try:
        model = onnx.load(source.path, format="protobuf")
    except Exception as error:
        raise InputError(f"Cannot read {source.path} as an ONNX model: {error}. Check the file.") from None
    if not model.graph.output:
        raise InputError(f"{source.path} holds no ONNX graph with an output. Check the file.")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    weights = {each.name for each in model.graph.initializer}
    shapes = _shapes([each for each in model.graph.input if each.name not in weights], source)
    module = relax_import.from_onnx(
        with_static_parts_folded(model, shapes, relax_import.onnx_operators()), shapes, source.path
    )
    is_installed = importlib.util.find_spec("onnxruntime") is not None
    reference = partial(under_onnxruntime, source.path, exact=True) if is_installed else None
    return module, list(shapes), "onnxruntime", reference


def _shapes(inputs: list[Any], source: Source) -> dict[str, list[int]]:
    """A dimension with no size takes that of the user's own inputs."""
    examples = source.examples or {}
    if isinstance(examples, list):
        examples = dict(zip((each.name for each in inputs), examples, strict=False))
    shapes: dict[str, list[Any]] = {}
    implied: dict[str, int] = {}
    for each in inputs:
        kind, example = each.type.tensor_type, examples.get(each.name)
        if not each.type.HasField("tensor_type") or kind.elem_type == onnx.TensorProto.STRING:
            raise InputError(f"The input {each.name!r} is not a tensor of numbers. Make it one.")
        if not kind.HasField("shape"):
            if example is None:
                raise InputError(f"The input {each.name!r} has no shape. Give an example with --inputs.")
            shapes[each.name] = list(example.shape)
            continue
        shapes[each.name] = [
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else size.dim_param or f"{each.name}_{axis}"
            for axis, size in enumerate(kind.shape.dim)
        ]
        pairs = zip(shapes[each.name], () if example is None else example.shape, strict=False)
        implied.update((name, size) for name, size in pairs if isinstance(name, str))
    sizes = implied | source.sizes
    relax_import.require_sizes({n for shape in shapes.values() for n in shape if isinstance(n, str)}, sizes)
    return {name: [int(sizes.get(n, n)) for n in shape] for name, shape in shapes.items()}
