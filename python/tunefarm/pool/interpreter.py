"""Finding another Python, and the variables under which it behaves as if activated."""

import os
import shutil
import sys
from pathlib import Path

from tunefarm.support.errors import InputError

_THREAD_VARIABLES = (
    "BLIS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TVM_NUM_THREADS",
)


def find_interpreter(python: str | os.PathLike[str] | None) -> str:
    """An absolute path. Links are not followed, since a venv's python is a link out of the venv."""
    if python is None:
        return sys.executable
    given = os.path.expanduser(python)
    if not given:
        raise InputError("The path of the Python interpreter is empty. Give one, or a venv or conda folder.")
    for inside in ("bin/python", "bin/python3"):
        if found := shutil.which(os.path.join(given, inside)):
            return os.path.abspath(found)
    if found := shutil.which(given):
        return os.path.abspath(found)
    if os.path.isdir(given):
        problem = "has no working bin/python"
    else:
        problem = "is not executable" if os.path.exists(given) else "does not exist and is not on PATH"
    raise InputError(
        f"{given} {problem}. Give a Python interpreter, or the folder of a venv or conda environment."
    )


def activation_variables(executable: str) -> dict[str, str | None]:
    """Keeps the caller's packages out of another interpreter. None unsets a variable."""
    if executable == sys.executable:
        return {}
    programs = Path(executable).parent
    root = programs.parent
    return {
        "PATH": os.pathsep.join([str(programs), os.environ.get("PATH", os.defpath)]),
        "PYTHONHOME": None,
        "PYTHONPATH": None,
        "VIRTUAL_ENV": str(root) if (root / "pyvenv.cfg").exists() else None,
        "CONDA_PREFIX": str(root) if (root / "conda-meta").exists() else None,
    }


def thread_variables(threads: int | None) -> dict[str, str]:
    if threads is None:
        return {}
    # Left to itself, TVM binds its threads to the first cores whatever the affinity mask says.
    return {**dict.fromkeys(_THREAD_VARIABLES, str(threads)), "TVM_BIND_THREADS": "0"}
