"""The winning knobs as a C header, for the user's own build."""

import re
from typing import Any

from tunefarm.apply.ranged import condition
from tunefarm.records.code import SOURCE
from tunefarm.records.dispatch import dispatch_in
from tunefarm.records.log import Best
from tunefarm.records.naming import label
from tunefarm.support.errors import InputError
from tunefarm.support.text import identifier

MARK = "/* The knobs that tunefarm chose"
_MACRO_KINDS = ("c", "cuda", "opencl")
# What a kernel can have used as a macro: a type, a number or a formula. Anything else becomes a string.
_CODE = re.compile(r"(?!.*(?:/[/*]|\*/))(?:\w|-?[\d.]|\()[\w .+*/%()<>&|^~!?:-]*", re.ASCII)


def knobs_header(name: str, best: Best) -> str:
    """For a range, each knob is a macro that takes the sizes, and NAME_KERNEL numbers the kernels."""
    info, dispatch = best.workload, dispatch_in(best.trial.recipe)
    configs = [each.trial.config for each in dispatch.kernels] if dispatch else [best.trial.config]
    if any(SOURCE in each for each in configs):
        raise InputError(f"The winner of {label(info)!r} is a source of its own, which no header can hold.")
    knobs = list(dict.fromkeys(knob for config in configs for knob in config if not knob.startswith("@")))

    def value(config: dict[str, Any], knob: str) -> str:
        return _spelt(config.get(knob, 0), info.kind in _MACRO_KINDS)

    lines = [f"#define {identifier(knob)} {value(configs[0], knob)}" for knob in knobs]
    if dispatch:
        words, sizes = {size: f"({size})" for size in info.ranges}, ", ".join(info.ranges)
        choice = "".join(f"{condition(rule, words)} ? {rule.kernel} : " for rule in dispatch.rules)
        lines = [
            f"#define {name}_KERNELS {len(configs)}",
            f"#define {name}_KERNEL({sizes}) ({choice}-1) /* -1 outside the range */",
        ]
        for knob in knobs:
            macro = identifier(knob)
            lines += [
                f"#define {macro}_{number} {value(config, knob)}" for number, config in enumerate(configs)
            ]
            chosen = "".join(
                f"{name}_KERNEL({sizes}) == {number} ? {macro}_{number} : "
                for number in range(1, len(configs))
            )
            lines.append(f"#define {macro}_FOR({sizes}) ({chosen}{macro}_0)")
    guard = f"TUNEFARM_{name}_KNOBS_H"
    return "\n".join([f"{MARK}. */", f"#ifndef {guard}", f"#define {guard}", *lines, "#endif", ""])


def _spelt(value: Any, is_macro: bool) -> str:
    if isinstance(value, list):
        return ",".join(_spelt(each, is_macro) for each in value)
    if isinstance(value, bool | int | float):
        return str(int(value) if isinstance(value, bool) else value)
    text = str(value)
    if is_macro and _CODE.fullmatch(text) and text.count("(") == text.count(")"):
        return text
    return (
        '"'
        + "".join(
            chr(byte) if re.match(rb"[ !#-=@-\[\]-~>]", bytes([byte])) else f"\\{byte:03o}"
            for byte in text.encode()
        )
        + '"'
    )
