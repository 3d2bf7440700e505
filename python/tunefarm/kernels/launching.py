"""What hand-written kernels for accelerators share: launch sizes, and knobs as macros in the source."""

from collections.abc import Callable, Sequence

import numpy as np

from tunefarm.kernels.c_source import CSource, defines
from tunefarm.kernels.workload import Analysis, Spec, call_with_known
from tunefarm.records.lines import digest
from tunefarm.records.results import Config
from tunefarm.support.errors import InvalidConfig
from tunefarm.support.mistakes import blamed_on_user

Extent = int | Sequence[int] | Callable[..., int | Sequence[int]]


def extents(option: str, extent: Extent, values: Config) -> tuple[int, ...]:
    """`extent` for these knobs and sizes. `option` is its name, for messages."""
    try:
        given = call_with_known(extent, values) if callable(extent) else extent
        listed = tuple(int(each) for each in np.atleast_1d(given))
    except Exception as error:
        raise InvalidConfig(str(blamed_on_user(error, f"{option}= failed", extent))) from None
    if not 1 <= len(listed) <= 3 or min(listed) < 1:
        raise InvalidConfig(f"{option}= takes one to three extents above zero, not {list(listed)}.")
    return listed


def macro_lines(config: Config) -> str:
    """Device compilers split an option at its commas or spaces, so knobs go in the source."""
    return "".join(
        "#define {} {}\n".format(*flag.removeprefix("-D").split("=", 1)) for flag in defines(config)
    )


def analyse(source: CSource, function: str, spec: Spec) -> Analysis:
    files = spec.files or source.snapshot()
    launch = spec.source.text or digest(spec.source.pickled or b"")
    contents = [digest(data) for data in files.values()]
    return Analysis(
        (contents, function, source.given_flags, launch),
        files=files,
        record={**source.record, "function": function},
    )
