"""The TVM releases that work."""

import re

from tunefarm.support.machine import package_version

TVM_REQUIREMENT = "apache-tvm>=0.27.0.post1,<0.28"
FFI_REQUIREMENT = "apache-tvm-ffi>=0.1.14.post0,<0.1.15"


def ffi_problem(version: str | None = None) -> str | None:
    """What is wrong with this release of apache-tvm-ffi (by default the installed one), and the fix."""
    version = package_version("apache-tvm-ffi") if version is None else version
    if not re.match(r"0\.1\.(15|16)(\D|$)", version):
        return None
    return (
        f"apache-tvm-ffi {version} crashes TVM 0.27 whenever a PrimFunc is pickled or saved. "
        f"Mend it with: pip install '{FFI_REQUIREMENT}'"
    )
