"""What a TIR function tells of itself: its arguments, its outputs and its arithmetic."""

import math
import re
from collections import defaultdict
from typing import Any

import numpy as np

from tunefarm.checking.check import numpy_dtype
from tunefarm.records.lines import fingerprint
from tunefarm.support.errors import InputError
from tunefarm.tvm_api.compiler import as_module, plain, same_program
from tunefarm.tvm_api.layouts import OPERATORS, Layout, Signature
from tunefarm.tvm_api.modules import tvm, tvm_ffi
from tunefarm.tvm_api.threads import without_threads

_REWRITES_LAYOUT = "meta_schedule.layout_rewrite_preproc"
PACKS_ATTRIBUTE = "tunefarm.packs"  # The attribute that names those constants.
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Min", "Max")
_ADDRESSES = ("buffer_data", "address_of", "tvm_access_ptr")
_PROBES = 8  # A small output may by chance be written with what it held.


def nodes(root: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def written_arguments(function: Any) -> list[int]:
    written = [store.buffer for store in nodes(function.body, tvm.tirx.BufferStore)]
    written += [region.source for block in nodes(function.body, tvm.s_tir.SBlock) for region in block.writes]
    return [index for index, parameter in enumerate(function.params) if any(map(parameter.same_as, written))]


def lent_arguments(function: Any) -> list[int]:
    """Those whose address goes to an external function, which may or may not write to them."""
    calls = [call for call in nodes(function.body, tvm.ir.Call) if _operator_name(call) in _ADDRESSES]
    lent = [variable for call in calls for variable in nodes(call, tvm.tirx.Var)]
    return [index for index, parameter in enumerate(function.params) if any(map(parameter.same_as, lent))]


def _operator_name(call: Any) -> str:
    return str(getattr(call.op, "name", "")).rpartition(".")[2]


def output_arguments(module: Any) -> list[int]:
    """Those that `main` writes. Where it lends some out, it is run to see which change: use a worker."""
    function = module["main"]
    written = written_arguments(function)
    if not (unsure := [index for index in lent_arguments(function) if index not in written]):
        return written
    run, rng = tvm.tirx.build(without_threads(module), "llvm")["main"], np.random.default_rng(0)
    for _ in range(_PROBES):
        # Integers are 0 or 1, since they may be indices.
        arrays = [(2 * rng.random(shape)).astype(numpy_dtype(dtype)) for dtype, shape in tensors_of(function)]
        tensors = [tvm.runtime.tensor(np.asarray(array)) for array in arrays]
        run(*tensors)
        written += [index for index in unsure if tensors[index].numpy().tobytes() != arrays[index].tobytes()]
    return sorted(set(written))


def reduction_length(function: Any) -> int | None:
    """How many terms may be summed into one element, over all stages. None if no block declares a sum."""
    lengths: dict[int, int] = defaultdict(lambda: 1)
    for number, block in enumerate(nodes(function.body, tvm.s_tir.SBlock)):
        for axis in block.iter_vars:
            if axis.iter_type == axis.CommReduce and isinstance(axis.dom.extent, tvm.tirx.IntImm):
                lengths[number] *= int(axis.dom.extent)
    return sum(lengths.values()) or None


def tensors_of(function: Any) -> list[tuple[str, tuple[int, ...]]]:
    tensors = []
    for parameter in function.params:
        shape = getattr(parameter.ty, "shape", None)
        if shape is None:
            raise InputError(
                f"Parameter {parameter.name!r} is not a buffer. Make it a size of make_func instead."
            )
        if not all(isinstance(extent, tvm.tirx.IntImm) and int(extent) > 0 for extent in shape):
            raise InputError(
                f"Buffer {parameter.name!r} has the shape {list(shape)}. Give it fixed extents above zero."
            )
        tensors.append((str(parameter.dtype), tuple(map(int, shape))))
    return tensors


def estimate_flops(module: Any) -> float | None:
    loops = [loop for function in by_name(module).values() for loop in nodes(function.body, tvm.tirx.For)]
    if not all(isinstance(loop.extent, tvm.tirx.IntImm) for loop in loops):  # TVM's count would be absurd.
        return None
    try:
        flops = float(tvm.s_tir.analysis.estimate_tir_flops(module))
    except (RuntimeError, TypeError, ValueError):
        return None
    return flops if math.isfinite(flops) and flops > 0 else None


def by_name(module: Any) -> dict[str, Any]:
    """The module's TIR functions, in the order of their names."""
    named = {str(name.name_hint): function for name, function in module.functions_items()}
    return {name: named[name] for name in sorted(named) if is_function(named[name])}


def entry_function(module: Any) -> Any:
    functions = by_name(module)
    marked = (each for each in functions.values() if each.attrs.get("tirx.is_entry_func"))
    found = next(marked, functions.get("main", next(iter(functions.values()), None)))
    if found is None:
        raise ValueError("The module has no PrimFunc.")
    return found


def signature_of(function: Any) -> Signature:
    """Empty unless every parameter is a tensor of fixed shape."""
    shapes: list[Any] = [getattr(parameter.ty, "shape", None) for parameter in function.params]
    if any(shape is None or not all(isinstance(n, tvm.tirx.IntImm) for n in shape) for shape in shapes):
        return ()
    return tuple(
        (str(parameter.dtype), tuple(map(int, shape)))
        for parameter, shape in zip(function.params, shapes, strict=True)
    )


def packs_of(function: Any) -> list[tuple[int, str, tuple[int, ...]]]:
    """For each constant that it can pack: its position, and the type and shape of the packed form."""
    positions = list(map(int, function.attrs.get(PACKS_ATTRIBUTE, ())))
    forms = function.params[len(function.params) - 1 - len(positions) : -1] if positions else []
    return [
        (n, str(each.dtype), tuple(map(int, each.shape))) for n, each in zip(positions, forms, strict=True)
    ]


def likeness_of(function: Any) -> str:
    """What scheduling leaves alone: the parameters, and the kinds of arithmetic done on real numbers."""

    def on_reals(kind: type) -> list[Any]:
        return [node for node in nodes(function.body, kind) if "float" in str(node.ty)]

    arithmetic = [name for name in _ARITHMETIC if on_reals(getattr(tvm.tirx, name))]
    calls = sorted({str(getattr(call.op, "name", "")) for call in on_reals(tvm.ir.Call)})
    names = [str(parameter.name) for parameter in function.params]
    return fingerprint(names, signature_of(function), arithmetic, calls)


def as_text(module: Any) -> str:
    return str(plain(module.script()))


def normalised(function: Any) -> Any:
    return as_module(function.without_attr("op_pattern"))["main"]


def same_function(one: Any, other: Any) -> bool:
    return same_program(normalised(one), normalised(other))


def is_tvm_object(value: object) -> bool:
    return isinstance(value, tvm_ffi.Object)


def is_function(value: object) -> bool:
    return isinstance(value, tvm.tirx.PrimFunc)


def layouts_of(function: Any) -> tuple[Layout, ...]:
    """The layouts into which a schedule has the function rewrite its weights."""
    layouts = []
    for block in nodes(function.body, tvm.s_tir.SBlock):
        if _REWRITES_LAYOUT in block.annotations:
            store, load = block.body, block.body.value
            places = tuple(_place(index, list(load.indices)) for index in store.indices)
            layouts += [
                Layout(position, tuple(map(int, store.buffer.shape)), places)
                for position, parameter in enumerate(function.params)
                if parameter.same_as(load.source)
            ]
    return tuple(layouts)


def without_layout_rewrites(module: Any) -> Any:
    """The module that takes its weights already in those layouts."""
    return tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)


def _place(index: Any, axes: list[Any]) -> Any:
    kind = type(index).__name__
    if kind == "IntImm":
        return int(index)
    if kind == "Cast":
        return _place(index.value, axes)
    if kind in OPERATORS:
        return [kind, _place(index.a, axes), _place(index.b, axes)]
    for position, axis in enumerate(axes):
        if axis.same_as(index):
            return ["axis", position]
    raise ValueError(f"A weight's layout uses the index {index}, which cannot be followed.")


def calls_other_code(module: Any) -> bool:
    """Whether it names code outside itself. Loops over its own buffers, and LLVM's intrinsics, do not."""
    return bool(
        re.search(r'call_(pure_)?extern|_c?packed|import_llvm|import_c"|inline_asm', tvm.ir.save_json(module))
    )
