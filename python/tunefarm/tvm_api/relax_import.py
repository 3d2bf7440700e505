"""From an ONNX file or a Relax module to Relax with fixed shapes. This runs in a worker."""

import contextlib
import io
import numbers
import pickle
from collections.abc import Collection
from typing import Any

from tunefarm.support.errors import InputError, unknown_name
from tunefarm.tvm_api.modules import tvm

# isort: split
from tvm import relax  # After our own import of TVM, which is the quick one.


def relax_module(model: str | bytes, sizes: dict[str, Any]) -> Any:
    if isinstance(model, str):
        return _from_onnx(model, sizes)
    module = pickle.loads(model)
    functions = {str(name.name_hint): function for name, function in module.functions_items()}
    if not isinstance(main := functions.get("main"), relax.Function):
        raise InputError("The module has no Relax function named main. Tune a PrimFunc with tune().")
    symbols = {str(symbol.name) for symbol in relax.analysis.defined_symbolic_vars(main)}
    used = [str(extent) for each in main.params for extent in _extents(each) or ()]
    # Symbols that no input has are set by the data, and are not the caller's to give.
    _require_sizes({name for name in symbols if any(name in extent for extent in used)}, sizes)
    if sizes:
        bindings = {name: tvm.tirx.IntImm("int64", int(size)) for name, size in sizes.items()}
        module = relax.transform.BindSymbolicVars(bindings, "main")(module)
    return module


def input_tensors(module: Any) -> list[tuple[str, tuple[int, ...]]]:
    tensors = []
    for parameter in module["main"].params:
        extents = _extents(parameter)
        if extents is None or not all(isinstance(extent, tvm.tirx.IntImm) for extent in extents):
            raise InputError(f"The input {parameter.name!r} is not a tensor of fixed shape. Make it one.")
        tensors.append((str(parameter.ty.dtype.dtype), tuple(map(int, extents))))
    return tensors


def _extents(parameter: Any) -> list[Any] | None:
    extents = getattr(getattr(parameter.ty, "shape", None), "values", None)
    return None if extents is None else list(extents)


def _require_sizes(dynamic: Collection[str], sizes: dict[str, Any]) -> None:
    for name, size in sizes.items():
        if name not in dynamic:
            raise unknown_name("size", name, dynamic)
        if not (isinstance(size, numbers.Integral) and int(size) > 0):
            raise InputError(f"Size {name!r} takes a whole number above zero, not {size!r}.")
    if unbound := sorted(set(dynamic).difference(sizes)):
        raise InputError(
            f"The model's inputs have dynamic dimensions: {', '.join(unbound)}. "
            f"Give each a value, such as --size {unbound[0]}=1 (sizes= in Python)."
        )


def _from_onnx(path: str, sizes: dict[str, Any]) -> Any:
    import onnx
    from tvm.relax.frontend.onnx import from_onnx

    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:
        raise InputError(f"Cannot read {path} as an ONNX model: {error}. Check the file.") from None
    if not model.graph.output:
        raise InputError(f"{path} holds no ONNX graph with an output. Check the file.")
    weights = {each.name for each in model.graph.initializer}
    shapes = {
        each.name: [
            dimension.dim_value if dimension.dim_value > 0 else dimension.dim_param or f"{each.name}_{axis}"
            for axis, dimension in enumerate(each.type.tensor_type.shape.dim)
        ]
        for each in model.graph.input
        if each.name not in weights and each.type.tensor_type.HasField("shape")
    }
    _require_sizes({n for shape in shapes.values() for n in shape if isinstance(n, str)}, sizes)
    fixed = {name: [int(sizes.get(n, n)) for n in shape] for name, shape in shapes.items()}
    # When an operator fails to convert, TVM prints its name, and raises an error without it.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            return from_onnx(model, shape_dict=fixed)
        except Exception as error:
            operator = printed.getvalue().partition(", with inputs")[0].strip()[-200:]
            cause = ": ".join(filter(None, [operator, str(error).strip()[:500] or type(error).__name__]))
            raise InputError(
                f"TVM cannot import {path}. {cause.rstrip('.')}. Export the model without that operator."
            ) from None
