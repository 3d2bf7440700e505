"""The one generated entry point of a shipped library, and its header. native/entry.h is the fixed part."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from tunefarm.checking.check import numpy_dtype
from tunefarm.checking.layout import span
from tunefarm.shipping.interface import ALIGNMENT, Interface, Parameter, names_in, range_text, substituted
from tunefarm.support import cpu
from tunefarm.support.errors import InputError
from tunefarm.support.text import identifier
from tunefarm.tvm_api.entry_point import SCALARS, c_string, type_code
from tunefarm.tvm_api.runtime import DEVICE_TYPES

HEADER_MARK = "/* Written by tunefarm"
FIRST_OWN_CODE = 5  # A kernel's own errors follow those that tables.h numbers.
_RESERVED = re.compile(
    r"alignas|alignof|and|asm|auto|bool|break|case|catch|char|class|const|continue|default|delete|do|double|else|"
    r"enum|explicit|export|extern|false|float|for|friend|goto|if|inline|int|linux|long|mutable|namespace|new|not|"
    r"operator|or|private|protected|public|register|restrict|return|short|signed|sizeof|static|struct|switch|"
    r"template|this|throw|true|try|typedef|typename|union|unix|unsigned|using|virtual|void|volatile|while|xor|"
    r"\w+_t|[A-Z_]{2,}"
)


@dataclass(frozen=True)
class Launch:
    """How the entry point reaches the code behind it.

    `body` is C that returns 0 or a code, given `level`, `sizes`, `extents` and `arguments`.
    """

    declarations: str = ""
    body: str = "return 0;"
    machine: str = ""
    levels: Sequence[Sequence[str]] = ((),)  # The CPU features of each level of code, the best first.
    alignment: int = 1  # Arrays with less go through a copy.
    threads: int = 1
    device_type: str = "cpu"
    takes_turns: bool = False
    uses_openmp: bool = False
    needs_tvm: bool = False
    errors: Sequence[str] = ()  # From FIRST_OWN_CODE on.


def size_words(interface: Interface) -> dict[str, str]:
    """What stands for each size in generated C."""
    return {name: f"sizes[{index}]" for index, name in enumerate(interface.sizes)}


def header(name: str, interface: Interface) -> str:
    names = _parameter_names(interface)
    sizes = dict(zip(interface.sizes, names, strict=False))
    notes = [
        f"{sizes[size]}: from {least} to {most}" + f" in steps of {step}" * (step != 1)
        for size, (least, most, step) in interface.sizes.items()
    ]
    for own, each in zip(names[len(sizes) :], interface.parameters, strict=True):
        shape = each.shape and tuple(substituted(extent, sizes) for extent in each.shape)
        note = f"{msgspec.structs.replace(each, shape=shape)}{', written' * each.written}"
        if each.same_as is not None:
            note = f"the same pointer as {names[len(sizes) + each.same_as]}"
        elif each.packed_from:
            note += f", as {name}_pack makes it from {each.packed_from}"
        elif each.shape is None:
            note = f"must be {substituted(each.value, sizes) if isinstance(each.value, str) else each.value}"
        notes.append(f"{own}: {note}")
    listed = "".join(f"\n     {note}" for note in notes)
    packing = (
        "\n/* Packs the constants once, for any number of calls to this build of the library. "
        "A packed form that is\n"
        f"   aligned to {ALIGNMENT} bytes is used where it lies. */\n{pack_prototype(name, interface)};\n"
    )
    return f"""{HEADER_MARK}. Any thread may call these. */
#ifndef TUNEFARM_{name}_H
#define TUNEFARM_{name}_H
#include <stdint.h>
#ifdef __cplusplus
extern "C" {{
#endif

/* Returns 0, or a code that {name}_error explains. Arrays are the caller's,
   and dense unless strides are given.{listed} */
{_prototype(name, interface)};
const char *{name}_error(int code);
{packing if interface.constants else ""}
#ifdef __cplusplus
}}
#endif
#endif
"""


def source(name: str, interface: Interface, launch: Launch) -> str:
    messages = [
        "No error.",
        f"It takes ({', '.join(map(str, interface.parameters))}).",
        "There is not enough memory for this call.",
        "This library uses OpenMP, whose threads were lost in a fork. "
        "Call it only before or only after forking.",
        "The kernel failed.",
        *launch.errors,
    ]

    def code(*texts: str) -> int:
        messages.extend(texts)
        return len(messages) - len(texts)

    known, finding = cpu.known(launch.machine), _finding(interface)
    features = [
        braced(
            braced(*known[each].word),
            *known[each][2:],
            sum(1 << level for level, needed in enumerate(launch.levels) if each in needed),
            code(
                f"This CPU lacks {each}, which the library was built for. Export it with --portable, "
                "or tune here."
            ),
        )
        for each in sorted({each for level in launch.levels for each in level if each in known}, key=_age)
    ]
    ranges = [
        braced(
            *limits,
            finding[size],
            code(f"The size is outside the range that was tuned, {range_text(size, limits)}."),
        )
        for size, limits in interface.sizes.items()
    ]
    firsts = list(itertools.accumulate((len(each.extents) for each in interface.parameters), initial=0))
    codes = [code(*_complaints(interface, index)) for index in range(len(interface.parameters))]
    rows = list(map(_row, interface.parameters, firsts, codes))
    scalars = [
        f"  if (*({SCALARS[each.dtype]} *)arguments[{index}] != "
        f"({SCALARS[each.dtype]}){_checked_value(each, firsts[index])}) "
        f"return {codes[index]} + WRONG_VALUE;\n"
        for index, each in enumerate(interface.parameters)
        if each.shape is None and each.value is not None and each.value == each.value
    ]
    extents = [
        f"  extents[{at}] = {substituted(each, size_words(interface))};\n"
        for at, each in enumerate(interface.extents)
    ]
    settings = {
        "SIZES": len(ranges),
        "ARGUMENTS": len(rows),
        "EXTENTS": len(extents),
        "LEVELS": len(launch.levels),
        "ALIGNMENT": launch.alignment,
        "THREADS": launch.threads,
        "DEVICE_TYPE": DEVICE_TYPES[launch.device_type],
        "TAKES_TURNS": launch.takes_turns,
        "USES_OPENMP": launch.uses_openmp,
        "NEEDS_TVM": launch.needs_tvm,
    }
    defined = "".join(f"#define {key} {int(value)}\n" for key, value in settings.items())
    names = [f"p{index}" for index in range(len(ranges) + len(rows))]
    pointers = [
        f"(void *){'&' * (each.shape is None)}{own}"
        for own, each in zip(names[len(ranges) :], interface.parameters, strict=True)
    ]
    return f"""#include "tables.h"
{defined}
static const struct Feature features[] = {braced(*features, "{0}")};
static const struct Size ranges[] = {braced(*ranges, "{0}")};
static const int finding_order[] = {braced(*map(list(interface.sizes).index, finding), 0)};
static const struct Parameter parameters[] = {braced(*rows, "{0}")};
static const char *messages[] = {braced(*map(c_string, messages))};
#include "entry.h"
EXPORT const char tunefarm_interface[] = {c_string(msgspec.json.encode(interface).decode())};
{launch.declarations}
static void extents_at(const int64_t *sizes, int64_t *extents) {{
{"".join(extents)}}}
static int scalars_match(const int64_t *extents, void *const *arguments) {{
{"".join(scalars)}  return 0;
}}
static int launch(int level, const int64_t *sizes, const int64_t *extents, void *const *arguments) {{
  {launch.body}
}}
EXPORT {_prototype(name, interface, names)} {{
  return tunefarm_enter((int64_t[]){braced(*names[: len(ranges)], 0)}, (void *[]){braced(*pointers, 0)});
}}
EXPORT const char *{name}_error(int code) {{ return tunefarm_error(code); }}
"""


def _age(feature: str) -> tuple[int, str]:
    """The message names the oldest feature that is missing."""
    return next((at for at, level in enumerate(cpu.X86_LEVELS) if feature in cpu.of_level(level)), 9), feature


def _finding(interface: Interface) -> dict[str, int]:
    """For each size, in the order in which they can be found, the place of an extent that tells it."""
    given = [extent for each in interface.parameters[: interface.inputs] for extent in each.extents]
    found: dict[str, int] = {}
    # An extent that divides may be the same for several sizes, so it is the last resort.
    by_merit = sorted(range(len(given)), key=lambda at: ("(" in str(given[at]), len(str(given[at]))))
    while place := next(((at,) for at in by_merit if len(names_in(given[at]).difference(found)) == 1), None):
        found[names_in(given[place[0]]).difference(found).pop()] = place[0]
    if missing := [size for size in interface.sizes if size not in found]:
        raise InputError(
            f"No argument tells the size {missing[0]!r}. Pass it as a scalar, or give it one value."
        )
    return found


def _complaints(interface: Interface, index: int) -> tuple[str, ...]:
    """In the order of tables.h."""
    label, each = interface.label(index), interface.parameters[index]
    value = f"be {each.value}, as when the kernel was checked. To serve other values, tune a range of sizes"
    if each.same_as is not None:
        value = f"be argument {each.same_as} again, as when it was checked"
    return (
        f"{label} must be {each}.",
        f"{label} is null, or not aligned as its type needs.",
        f"{label} overlaps another array, and one of them is written. Pass a copy.",
        f"{label} must {value}.",
    )


def _row(each: Parameter, first_extent: int, code: int) -> str:
    dtype, shape = numpy_dtype(each.dtype), each.shape
    count = span([int(extent) for extent in shape], each.strides)[1] if shape and each.strides else 0
    strides = f"(const int64_t[]){braced(*each.strides)}" if each.strides else "NULL"
    alignment = 1 if dtype.names else dtype.alignment
    rank, same_as = -1 if shape is None else len(shape), -1 if each.same_as is None else each.same_as
    return braced(
        rank,
        first_extent,
        type_code(each.dtype),
        dtype.itemsize,
        alignment,
        int(each.written),
        same_as,
        code,
        count,
        strides,
    )


def _checked_value(each: Parameter, place: int) -> str:
    if "float" not in each.dtype:
        return f"extents[{place}]"
    return float(each.value or 0).hex().replace("inf", "__builtin_inf()")


def pack_prototype(name: str, interface: Interface, names: Sequence[str] = ()) -> str:
    types = [
        each for given in interface.constants.values() for each in (f"const {_pointee(given)} *", "uint8_t *")
    ]
    own = [each for at in interface.constants for each in (f"constant{at}", _parameter_names(interface)[at])]
    return f"int {name}_pack({', '.join(map(str.__add__, types, names or own))})"


def _pointee(each: Parameter) -> str:
    return SCALARS.get(each.dtype, "uint16_t" if each.dtype.endswith("float16") else "void")


def _prototype(name: str, interface: Interface, names: Sequence[str] = ()) -> str:
    def declared(each: Parameter) -> str:
        if each.shape is None:
            return f"{SCALARS[each.dtype]} "
        written = each.written or (each.same_as is not None and interface.parameters[each.same_as].written)
        return f"{'' if written else 'const '}{_pointee(each)} *"

    types = ["int64_t "] * len(interface.sizes) + list(map(declared, interface.parameters))
    declarations = map(str.__add__, types, names or _parameter_names(interface))
    return f"int {name}_run({', '.join(declarations) or 'void'})"


def _parameter_names(interface: Interface) -> list[str]:
    names: list[str] = []
    for given in (
        *interface.sizes,
        *(each.name or f"argument{at}" for at, each in enumerate(interface.parameters)),
    ):
        name = identifier(given)
        name += "_1" * bool(_RESERVED.fullmatch(name))
        names.append(next(each for count in itertools.count() if (each := name + "_" * count) not in names))
    return names


def braced(*values: object) -> str:
    return f"{{{', '.join(map(str, values))}}}"
