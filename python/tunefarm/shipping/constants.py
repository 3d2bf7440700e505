"""A kernel whose constants are packed once: what its entry point takes, and the function that packs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from tunefarm.checking.check import numpy_dtype
from tunefarm.shipping.entry import Launch, braced, pack_prototype
from tunefarm.shipping.interface import Interface, Parameter
from tunefarm.tvm_api.entry_point import type_code

Packs = Sequence[tuple[int, str, Sequence[int]]]  # A constant's position, then its packed type and shape.


def with_constants(interface: Interface, constants: Sequence[int], packs: Packs) -> Interface:
    """A constant that the program reads as it is gets copied, so that every winner is called alike."""
    parameters, forms = list(interface.parameters), _forms(packs)
    for position in constants:
        size = _bytes(forms.get(position, given := parameters[position]))
        parameters[position] = Parameter(dtype="uint8", shape=(size,), written=False, packed_from=given)
    return msgspec.structs.replace(interface, parameters=tuple(parameters))


def with_packing(name: str, launch: Launch, interface: Interface, packs: Packs, function: str) -> Launch:
    """`function` takes the kernel's arguments and, if it packs any, those forms and whether to fill them."""
    constants, forms = interface.constants, _forms(packs)
    own = [each.packed_from or each for each in interface.parameters]
    rows = [
        braced(
            position,
            len(each.extents),
            type_code(each.dtype),
            numpy_dtype(each.dtype).itemsize,
            f"(int64_t[]){braced(*each.extents, 0)}",
        )
        for position, each in (*enumerate(own), *forms.items())
    ]
    sizes = [braced(n, int(n in forms), _bytes(own[n]), _bytes(interface.parameters[n])) for n in constants]
    names = [f"p{n}" for n in range(2 * len(constants))]
    declarations = f"""{launch.declarations}
#include "constants.h"
static const struct Passed passed[] = {braced(*rows)};
static const struct Constant constants[] = {braced(*sizes)};
EXPORT int tunefarm_pack(void *const *arrays) {{
  return pack({function}, passed, {len(rows)}, constants, {len(constants)}, arrays);
}}
EXPORT {pack_prototype(name, interface, names)} {{
  return tunefarm_pack((void *[]){braced(*(f"(void *){each}" for each in names))});
}}"""
    body = f"return call_with_packed({function}, passed, {len(rows)}, arguments, arguments, 0);"
    return replace(launch, declarations=declarations, body=body)


def _forms(packs: Packs) -> dict[int, Parameter]:
    return {
        position: Parameter(dtype=dtype, shape=tuple(shape), written=False)
        for position, dtype, shape in packs
    }


def _bytes(parameter: Parameter) -> int:
    return math.prod(map(int, parameter.extents)) * numpy_dtype(parameter.dtype).itemsize
