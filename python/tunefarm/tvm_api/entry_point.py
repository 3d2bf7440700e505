"""The TVM-FFI function through which a device calls a C or CUDA kernel, like any other."""

import re
from collections.abc import Sequence

from tunefarm.checking.arguments import Argument
from tunefarm.support.errors import InputError
from tunefarm.tvm_api.runtime import NATIVE

SCALARS = {
    "bool": "uint8_t",
    "float32": "float",
    "float64": "double",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


_TYPE_CODES = {
    "float8_e4m3fn": 10,
    "float8_e5m2": 12,
    "float": 2,
    "int": 0,
    "uint": 1,
    "bfloat": 4,
    "complex": 5,
    "bool": 6,
}


def require_identifier(what: str, name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
        raise InputError(f"{what} must be a C identifier, not {name!r}.")


def c_string(text: str) -> str:
    """A C literal. Whatever could end it, or begin a trigraph, is escaped."""
    plain = set(range(32, 127)).difference(b'"\\?')
    return (
        '"'
        + "".join(chr(each) if each in plain else f"\\{each:03o}" for each in text.encode(errors="replace"))
        + '"'
    )


def type_code(dtype: str) -> int:
    """DLPack's. A struct is an opaque handle."""
    named = (code for name, code in _TYPE_CODES.items() if dtype.startswith(name))
    return next(named, 3)


def c_type(argument: Argument) -> str:
    if argument.role != "scalar":
        return "void *"
    if argument.dtype not in SCALARS:
        raise InputError(f"C has no scalar of type {argument.dtype}. Pass one of: {', '.join(SCALARS)}.")
    return SCALARS[argument.dtype]


def unpacked(arguments: Sequence[Argument]) -> list[str]:
    """A C expression for each argument."""

    def expression(index: int, argument: Argument) -> str:
        if argument.role != "scalar":
            return f"tunefarm_data(values + {index})"
        value = (
            f"tunefarm_real(values + {index})" if "float" in argument.dtype else f"values[{index}].as.integer"
        )
        return f"({c_type(argument)}){value}"

    return [expression(index, argument) for index, argument in enumerate(arguments)]


def entry_source(arguments: Sequence[Argument], declarations: str, body: str) -> str:
    checks = [f"count != {len(arguments)}"] + [
        f"{'' if argument.role == 'scalar' else '!'}tunefarm_is_tensor(values + {index})"
        for index, argument in enumerate(arguments)
    ]
    kinds = ", ".join(each.dtype if each.role == "scalar" else "an array" for each in arguments)
    return f"""{(NATIVE / "tunefarm_abi.h").read_text()}
{declarations}
#ifdef __cplusplus
extern "C"
#endif
__attribute__((visibility("default")))
int __tvm_ffi_main(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {{
  if ({" || ".join(checks)})
    return tunefarm_fail({c_string(f"The kernel takes ({kinds}).")});
  {body}
  return 0;
}}
"""
