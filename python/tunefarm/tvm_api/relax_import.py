"""From ONNX, PyTorch or Relax to Relax with fixed shapes. This runs in a worker."""

import contextlib
import io
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from tunefarm.support.errors import InputError, unknown_name
from tunefarm.tvm_api.modules import tvm

# isort: split
from tvm import relax  # After our own import of TVM, which is the quick one.


def with_sizes(module: Any, sizes: dict[str, Any]) -> Any:
    functions = {str(name.name_hint): function for name, function in module.functions_items()}
    if not isinstance(main := functions.get("main"), relax.Function):
        raise InputError("The module has no Relax function named main. Tune a PrimFunc with tune().")
    symbols = {str(symbol.name) for symbol in relax.analysis.defined_symbolic_vars(main)}
    used = [str(extent) for each in main.params for extent in _extents(each) or ()]
    # Symbols that no input has are set by the data, and are not the caller's to give.
    require_sizes({name for name in symbols if any(name in extent for extent in used)}, sizes)
    if sizes:
        bindings = {name: tvm.tirx.IntImm("int64", int(size)) for name, size in sizes.items()}
        module = relax.transform.BindSymbolicVars(bindings, "main")(module)
    return module


def input_tensors(module: Any) -> list[tuple[str, str, tuple[int, ...]]]:
    """The name, type and shape of each."""
    tensors = []
    for parameter in module["main"].params:
        extents = _extents(parameter)
        if extents is None or not all(isinstance(extent, tvm.tirx.IntImm) for extent in extents):
            raise InputError(f"The input {parameter.name!r} is not a tensor of fixed shape. Make it one.")
        tensors.append((str(parameter.name), str(parameter.ty.dtype.dtype), tuple(map(int, extents))))
    return tensors


def _extents(parameter: Any) -> list[Any] | None:
    extents = getattr(getattr(parameter.ty, "shape", None), "values", None)
    return None if extents is None else list(extents)


def require_sizes(dynamic: Collection[str], sizes: dict[str, Any]) -> None:
    for name, size in sizes.items():
        if name not in dynamic:
            raise unknown_name("size", name, dynamic)
        if not (isinstance(size, numbers.Integral) and int(size) >= 0):
            raise InputError(f"Size {name!r} takes a whole number that is not negative, not {size!r}.")
    if unbound := sorted(set(dynamic).difference(sizes)):
        raise InputError(
            f"The model's inputs have dynamic dimensions: {', '.join(unbound)}. "
            f"Give each a value, such as --size {unbound[0]}=1 (sizes= in Python)."
        )


def onnx_operators() -> set[str]:
    from tvm.relax.frontend.onnx import onnx_frontend

    return {*onnx_frontend._get_convert_map(), "If"}


def from_onnx(model: Any, shapes: dict[str, list[int]], path: str) -> Any:
    from tvm.relax.frontend.onnx import onnx_frontend

    # TVM would take the version of whichever domain comes first.
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 1)
    importer = onnx_frontend.ONNXGraphImporter(shapes, "float32", sanitize=False)
    convert = importer._convert_operator

    def converted(name: str, inputs: Any, attrs: dict[str, Any], version: int) -> Any:
        own = _as_operator(name, inputs, attrs)
        return convert(name, inputs, attrs, version) if own is None else importer.bb.normalize(own)

    importer._convert_operator = converted
    # When an operator fails to convert, TVM prints its name, and raises an error without it.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            return importer.from_onnx(model.graph, opset)
        except Exception as error:
            raise _refusal(
                path, printed.getvalue().partition(", with inputs")[0].strip()[-200:], error
            ) from None


def _as_operator(name: str, inputs: Any, attrs: dict[str, Any]) -> Any:
    """TVM imports Clip and Pad as finished TIR functions, which could neither be fused nor change layout."""
    if name not in ("Clip", "Pad"):
        return None
    x, others = inputs[0], [inputs[n] for n in (1, 2, 3)]
    if not all(each is None or isinstance(each, tvm.ir.GenericConst) for each in others):
        return None
    first, second, axes = (None if each is None else each.value.numpy() for each in others)
    if name == "Clip":
        limits = (relax.op.maximum, attrs.get("min", first)), (relax.op.minimum, attrs.get("max", second))
        for operator, limit in limits:
            if limit is not None and not np.isnan(limit):
                x = operator(x, relax.const(limit, str(inputs[0].ty.dtype.dtype)))
        return x
    pads = np.asarray(attrs.get("pads", () if first is None else first), int)
    if attrs.get("mode", b"constant") != b"constant" or axes is not None or not pads.size or pads.min() < 0:
        return None
    value = float(attrs.get("value", 0) if second is None else second.item())
    return relax.op.nn.pad(x, pads.reshape(2, -1).T.ravel().tolist(), "constant", value)


def from_torch(program: Any, name: str) -> Any:
    from tvm.relax.frontend.torch import from_exported_program

    try:
        return from_exported_program(program, unwrap_unit_return_tuple=True)
    except Exception as error:
        raise _refusal(name, "", error) from None


def _refusal(name: str, operator: str, error: Exception) -> InputError:
    cause = ": ".join(filter(None, [operator, str(error).strip()[:500] or type(error).__name__]))
    return InputError(
        f"TVM cannot import {name}. {cause.rstrip('.')}. Export the model without that operator."
    )
