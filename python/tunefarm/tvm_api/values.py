"""TVM as the user's own process meets it. Importing this does not load TVM."""

import sys


def is_ir(value: object) -> bool:
    return type(value).__module__.startswith("tvm")


def import_as_user_would() -> None:
    """Loads TVM with PyTorch in sight, which our workers hide. For TVM in the user's own process."""
    import tvm  # noqa: F401


def is_module(value: object) -> bool:
    return "tvm" in sys.modules and isinstance(value, sys.modules["tvm"].IRModule)
