"""The sizes that the user gives to a model's dynamic dimensions."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

from tunefarm.ir.sizes import Size
from tunefarm.support.errors import InputError, unknown_name


def require_sizes(dynamic: Collection[str], sizes: Mapping[str, Any], derived: Collection[str] = ()) -> None:
    """Each dimension that is not `derived` from others needs one."""
    for name, size in sizes.items():
        if name not in dynamic:
            raise unknown_name("size", name, dynamic)
        if not (isinstance(size, Size) or (isinstance(size, numbers.Integral) and int(size) >= 0)):
            raise InputError(f"Size {name!r} takes a whole number that is not negative, not {size!r}.")
    if unbound := sorted(set(dynamic).difference(sizes, derived)):
        options = " ".join(f"--size {name}=1..{16 if 'batch' in name.lower() else 512}" for name in unbound)
        raise InputError(
            f"The model's inputs have dynamic dimensions: {', '.join(unbound)}. "
            f"Give each a range or one value, such as {options} (sizes= in Python)."
        )
