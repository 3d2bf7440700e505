"""What the user gave as a model and as its inputs, as plain data for a worker."""

import importlib.util
import os
import pickle
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.kernels.ranges import Ranges
from tunefarm.support.errors import InputError
from tunefarm.tvm_api.values import is_module


@dataclass(frozen=True)
class Source:
    """`examples` are by name, or by position."""

    name: str
    kind: Literal["onnx", "torch", "relax"]
    path: str
    sizes: dict[str, Any]
    examples: dict[str, Array] | list[Array] | None = field(repr=False)
    ranges: Ranges = field(default_factory=lambda: Ranges({}))  # Of the sizes that are symbols.


def source_of(model: Any, examples: Any, sizes: dict[str, Any], folder: Path) -> Source:
    """A model that is not a file yet is written in `folder`."""
    ranges = Ranges.of(sizes)
    extents = {name: ranges.extent(name) if isinstance(each, range) else each for name, each in sizes.items()}
    return replace(_source_of(model, examples, extents, folder), ranges=ranges)


def _source_of(model: Any, examples: Any, sizes: dict[str, Any], folder: Path) -> Source:
    torch = sys.modules.get("torch")
    if isinstance(model, str | os.PathLike):
        if not os.path.isfile(model):
            raise InputError(f"There is no file {model}. Check the path.")
        kind: Literal["onnx", "torch"] = "torch" if Path(model).suffix.lower() == ".pt2" else "onnx"
        if importlib.util.find_spec(kind) is None:
            raise InputError(f"Reading {model} needs the {kind} extra: pip install 'tunefarm[{kind}]'")
        return Source(Path(model).stem, kind, os.path.abspath(model), sizes, _examples(examples))
    if is_module(model):
        (path := folder / "model.pickle").write_bytes(pickle.dumps(model))
        return Source("model", "relax", str(path), sizes, _examples(examples))
    if torch and isinstance(model, torch.nn.Module):
        _save(torch, _exported(torch, model, examples, is_dynamic=bool(sizes)), path := folder / "model.pt2")
        return Source(type(model).__name__, "torch", str(path), sizes, None)  # The file holds the examples.
    if torch and isinstance(model, torch.export.ExportedProgram):
        _save(torch, model, path := folder / "model.pt2")
        return Source("model", "torch", str(path), sizes, _examples(examples))
    raise InputError(
        "Give the path of an .onnx or .pt2 file, a PyTorch module or ExportedProgram, or a Relax IRModule, "
        f"not {type(model).__name__}."
    )


def as_numpy(value: Any) -> Array:
    """An array, from one or from a PyTorch tensor."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    dtype = str(value.dtype).removeprefix("torch.")
    value = value.detach().cpu()
    return np.asarray((value.float() if dtype == "bfloat16" else value).numpy(), numpy_dtype(dtype))


def _examples(given: Any) -> dict[str, Array] | list[Array] | None:
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        try:
            with open(given, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
                return {name: archive[name] for name in archive.files}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(
                f"Cannot read the inputs in {given}: {error}. Write them with numpy.savez."
            ) from None
    if isinstance(given, Mapping):
        return {name: as_numpy(each) for name, each in given.items()}
    return [as_numpy(each) for each in (given if isinstance(given, list | tuple) else [given])]


def _save(torch: Any, program: Any, path: Path) -> None:
    """With its results as a plain tuple, since the worker does not know classes such as Hugging Face's."""
    signature = program.module_call_graph[0].signature
    nesting = signature.out_spec
    signature.out_spec = torch.utils._pytree.tree_structure(tuple(range(nesting.num_leaves)))
    try:
        torch.export.save(program, path)
    finally:
        signature.out_spec = nesting


def _exported(torch: Any, module: Any, examples: Any, *, is_dynamic: bool) -> Any:
    """With `is_dynamic`, every dimension stays symbolic that the module does not fix."""
    if examples is None:
        raise InputError(
            "A PyTorch module needs inputs to be traced with: tune_model(module, example_inputs=(x,))."
        )
    given = _examples(examples) if isinstance(examples, str | os.PathLike) else examples

    def tensor(value: Any) -> Any:
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    named = {name: tensor(each) for name, each in given.items()} if isinstance(given, Mapping) else {}
    ordered = () if named else tuple(map(tensor, given if isinstance(given, list | tuple) else [given]))
    modes = {each: each.training for each in module.modules()}
    shapes = torch.export.ShapesCollection()
    for each in torch.utils._pytree.tree_leaves((ordered, named)) if is_dynamic else ():
        if isinstance(each, torch.Tensor):
            shapes[each] = dict.fromkeys(range(each.ndim), torch.export.Dim.AUTO)
    try:
        return torch.export.export(
            module.eval(), ordered, named, dynamic_shapes=shapes if is_dynamic else None
        )
    except Exception as error:
        raise InputError(f"torch.export cannot trace the module: {str(error).strip()[:1000]}") from None
    finally:
        for each, training in modes.items():
            each.training = training
