"""Reading callgrind's profiles into instructions by function, under names that do not depend on paths."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tunefarm.support.errors import SetupError

Counts = dict[str, float]

_COMPRESSED = re.compile(r"\((\d+)\)(?: (.*))?")
_CLONE = re.compile(r"'\d+$|\.(?:isra|constprop|part|cold|lto_priv|localalias)(?:\.\d+)?|@.*")
_LIBRARY_BUILD = re.compile(r"(?:-[0-9a-f]{8}\b|\.cpython-[\w-]+|\.abi3|(?<=libpython)[\d.]+?(?=\.so))")
_LIBRARY_VERSION = re.compile(r"(?:-r\d[\w.-]*?|(?:\.\d+)+(?:\.dev)?)?\.so[.\d]*$")


def parse(lines: Iterable[str]) -> Counter[tuple[str, str]]:
    """Each function's own instructions, by object file and name."""
    counts: Counter[tuple[str, str]] = Counter()
    names: dict[tuple[str, str], str] = {}
    current = {"ob": "", "fn": ""}
    positions, event, after_call = 1, None, False
    for number, line in enumerate(lines, 1):
        line = line.rstrip("\r\n")
        key, _, value = line.partition("=")
        try:
            if line[:1].isdecimal() or line.startswith(("+", "-", "*")):
                if event is None:
                    raise ValueError("a cost before the events line")
                costs = line.split()[positions:]
                if not after_call and event < len(costs):  # A call's cost is the callee's, counted there.
                    counts[current["ob"], current["fn"]] += int(costs[event])
                after_call = False
            elif key == "calls":
                after_call = True
            elif key in ("ob", "cob", "fn", "cfn"):
                if short := _COMPRESSED.fullmatch(value):
                    entry = (key[-2:], short[1])
                    value = names[entry] = names[entry] if short[2] is None else short[2]
                current[key] = value
            elif line.startswith("positions:"):
                positions = len(line.split()) - 1
            elif line.startswith("events:"):
                event = line.split()[1:].index("Ir")
        except (KeyError, ValueError) as error:
            raise SetupError(f"Cannot read line {number} of callgrind's profile: {error}.") from None
    return counts


def function_name(library: str, function: str, prefixes: Sequence[str]) -> str:
    """Such as "FLOAT_add [numpy/core/_multiarray_umath.so]", the same in any environment or release."""
    prefix = next((each for each in prefixes if library.startswith(os.path.join(each, ""))), None)
    library = os.path.relpath(library, prefix) if prefix else os.path.basename(library)
    if library.startswith(("lib/", "bin/")):
        library = os.path.basename(library)
    library = _LIBRARY_VERSION.sub(".so", _LIBRARY_BUILD.sub("", library))
    library = library.replace("numpy/_core/", "numpy/core/")  # NumPy 2 moved it.
    unnamed = not function or function.startswith("0x") or function == "???"
    return f"{'(unnamed)' if unnamed else _CLONE.sub('', function)} [{library}]"


def per_call(
    counts: Mapping[tuple[str, str], int],
    overhead: Mapping[tuple[str, str], int],
    calls: int,
    prefixes: Sequence[str],
) -> Counts:
    """What one call adds to the `overhead` of the loop around it, the largest first."""
    net: Counter[str] = Counter()
    for (library, function), count in counts.items():
        net[function_name(library, function, prefixes)] += count - overhead.get((library, function), 0)
    return {name: count / calls for name, count in net.most_common() if count > 0}
