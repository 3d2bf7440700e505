"""Where a stateful worker runs: an interpreter, variables, a thread count and cores."""

import functools
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefarm.pool import checks, interpreter
from tunefarm.pool.failures import RemoteError, StateLost, TaskTimeout
from tunefarm.support.errors import SetupError

KEY_PACKAGES = ("apache-tvm", "jax", "mkl", "numba", "numpy", "scipy", "torch", "triton", "tunefarm")
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class EnvironmentInfo:
    """What a probe found.

    `packages` has the versions of those KEY_PACKAGES that are installed. `prefixes` are the environment's
    folders, longest first, for taking out of paths. `fingerprint` covers the interpreter's build, every
    installed package, the variables, the thread count and the number of cores, but no location.
    """

    executable: str
    python_version: str
    packages: dict[str, str]
    prefixes: tuple[str, ...]
    fingerprint: str


@dataclass(frozen=True)
class Environment:
    """`python` is an interpreter, a name on PATH, or a venv or conda folder; by default, the caller's own."""

    python: str | os.PathLike[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    threads: int | None = None
    cores: Sequence[int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "python", interpreter.find_interpreter(self.python))
        object.__setattr__(self, "env", checks.variables(self.env))
        object.__setattr__(self, "threads", checks.count("threads", self.threads))
        object.__setattr__(self, "cores", checks.cores(self.cores))

    @property
    def executable(self) -> str:
        return str(self.python)

    def variable_changes(self) -> dict[str, str | None]:
        """What a worker sets, or with None unsets, among the variables that it inherits."""
        return {
            **interpreter.activation_variables(self.executable),
            **interpreter.thread_variables(self.threads),
            **self.env,
        }

    def probe(self) -> EnvironmentInfo:
        """Runs the interpreter the first time, to see what it has. Raises SetupError if it is unfit."""
        variables = tuple(sorted(self.env.items()))
        found = _describe(self.executable, variables)
        packages = found["packages"]
        identity = [found["build"], sorted(packages.items()), variables, self.threads, len(self.cores or ())]
        prefixes = {form for prefix in found["prefixes"] for form in (prefix, os.path.realpath(prefix))}
        return EnvironmentInfo(
            executable=self.executable,
            python_version=found["python_version"],
            packages={name: packages[name] for name in KEY_PACKAGES if name in packages},
            prefixes=tuple(sorted(prefixes, key=lambda prefix: (-len(prefix), prefix))),
            fingerprint=hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16],
        )


@functools.cache
def _describe(executable: str, variables: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    from tunefarm.pool.stateful import StatefulWorker  # Which itself takes an Environment.

    environment = Environment(executable, dict(variables))
    try:
        with StatefulWorker(environment, timeout=_PROBE_SECONDS, startup_timeout=_PROBE_SECONDS) as worker:
            return worker.describe()
    except (RemoteError, StateLost, TaskTimeout) as error:
        raise SetupError(f"Cannot probe {executable}; repair that environment. {error}") from error
