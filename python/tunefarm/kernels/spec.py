"""How a worker, on this machine or another, gets a workload back: from a snapshot, never from a live file."""

import ast
import io
import linecache
import os
import re
import sys
import tokenize
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec

from tunefarm.checking.arguments import Argument
from tunefarm.kernels.helpers import Helpers
from tunefarm.kernels.preload import COMPILER_PRELOAD as COMPILER_PRELOAD
from tunefarm.kernels.preload import PLAIN_PRELOAD as PLAIN_PRELOAD
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import CODE_FOLDER, Plan, Workload
from tunefarm.records.code import Code
from tunefarm.records.lines import digest, fingerprint
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError, InvalidConfig, unknown_name
from tunefarm.support.mistakes import is_the_users, users_code
from tunefarm.support.text import read_text
from tunefarm.support.tools import CompileError

MAX_WORKLOAD_FILE_BYTES = 4 << 20
BUILT_INS = ("matmul", "batch_matmul", "dense_bias_relu", "conv2d", "depthwise_conv2d", "softmax")
# One worker is one core's worth of load.
WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TVM_NUM_THREADS": "1", "TVM_BIND_THREADS": "0"}

WorkloadLike = Workload | str | os.PathLike[str]


class Source(msgspec.Struct, frozen=True, kw_only=True):
    """A built-in's name, a file's path with its text, or a pickled Workload."""

    name: str | None = None
    text: str | None = None
    pickled: bytes | None = None
    needs_compiler: bool = True  # Only a hint for what to preload.
    is_cuda: bool = False  # Only a hint for which device to ask about the target.
    files: tuple[tuple[str, bytes], ...] = ()  # The kernel's sources, if they come from a log.
    helpers: tuple[
        tuple[str, str], ...
    ] = ()  # The paths and digests of the user's modules, once it has loaded.
    folders: tuple[
        str, ...
    ] = ()  # Where a pickle's modules are, if this process may not have them on its path.

    @classmethod
    def of(cls, workload: "WorkloadLike | Source") -> "Source":
        if isinstance(workload, Source):
            return workload
        if isinstance(workload, Workload):
            with users_code("The workload cannot be sent to a worker"):
                kind = workload.kernel.kind
                return cls(
                    pickled=cloudpickle.dumps(workload), needs_compiler=kind == "tir", is_cuda=kind == "cuda"
                )
        if not isinstance(workload, str | os.PathLike):
            raise InputError(
                f"Give a Workload, a workload file or a built-in's name, not {type(workload).__name__}."
            )
        if workload in BUILT_INS:
            return cls(name=str(workload))
        path = Path(workload)
        if not path.suffix and len(path.parts) <= 1 and not path.is_file():
            raise InputError(f"{unknown_name('workload', str(workload), BUILT_INS)} Or give a workload file.")
        if path.suffix in (".c", ".cc", ".cpp", ".cu", ".cl"):
            raise InputError(
                f"{path} is a kernel's source. Give the Python file that defines its `workload`."
            )
        text = _read_python(path)
        if "\0" in text:
            line = text.count("\n", 0, text.index("\0")) + 1
            raise InputError(
                f"{path.absolute()}:{line}: There is a NUL character. Save the file as UTF-8 text."
            )
        return cls(
            name=str(path.absolute()),
            text=text,
            needs_compiler="TirKernel" in text,
            is_cuda="CudaKernel" in text or bool(re.search(r'"Language"\s*:\s*"CUDA"', text)),
        )

    @property
    def is_t1(self) -> bool:
        return self.text is not None and str(self.name).lower().endswith(".json")

    @property
    def preload(self) -> tuple[str, ...]:
        return COMPILER_PRELOAD if self.needs_compiler else PLAIN_PRELOAD

    def load(self) -> Workload:
        return _load(self)

    def siblings(self) -> list[types.ModuleType]:
        """The user's own modules that have been imported: for a workload file, from its folder."""
        if self.text is None and self.pickled is None:
            return []
        folder = os.path.join(os.path.dirname(self.name or ""), "")
        files = {
            file: module
            for name, module in sorted(
                sys.modules.copy().items(), key=lambda each: re.sub(r"^tunefarm_helpers_\w+\.", "", each[0])
            )
            if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
            and file.endswith(".py")
            if file != self.name
            and file.startswith(folder)
            and is_the_users(file)
            and module.__name__ == name != "__main__"
        }
        return list(files.values())


class BuildSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A workload at fixed sizes for one target: all that a worker needs to build its candidates."""

    source: Source
    sizes: dict[str, Any]
    target: dict[str, Any]
    arguments: tuple[Argument, ...] = ()
    files: dict[str, bytes] = {}
    ranges: dict[str, tuple[int, int, int]] = {}  # Of the sizes that its code takes at run time.


class CandidateOrder(msgspec.Struct, frozen=True):
    """What a builder is asked to make."""

    spec: BuildSpec
    config: Config
    refusal: str | None = None  # Why the workload's space does not hold it.
    code: Code | None = None  # In place of the kernel's own.
    name: str = ""  # Of that code, for the compiler's messages.

    @property
    def preload(self) -> tuple[str, ...]:
        return self.spec.source.preload

    def plan(self, toolchain: Toolchain) -> Plan:
        if self.refusal:
            raise InvalidConfig(self.refusal)
        kernel = self.spec.source.load().kernel
        if self.code is None:
            return kernel.plan(self.spec, self.config, toolchain)
        with self._blamed_on_code():
            plan = kernel.plan_code(self.spec, self.code, self.config, toolchain)
        return replace(plan, make=self._blamed_on_code()(plan.make))

    @contextmanager
    def _blamed_on_code(self) -> Iterator[None]:
        """Puts the code's name into messages, and keeps its mistakes from passing for the workload's."""
        try:
            yield
        except CompileError as error:
            raise CompileError(with_name(error.output, self.name)) from None
        except InputError as error:
            raise InvalidConfig(str(error)) from None


def with_name(message: str, name: str) -> str:
    """`message` with a candidate's name where it mentions the file of its code."""
    if name:
        message = re.sub(rf"{CODE_FOLDER}/candidate\.\w+", lambda _: " ".join(name.split()), message)
    return message.replace(f"{CODE_FOLDER}/", "")


def _read_python(path: Path) -> str:
    try:
        return read_text(path, MAX_WORKLOAD_FILE_BYTES)
    except InputError as error:
        try:  # Python lets a file declare another encoding.
            data = path.read_bytes() if path.stat().st_size <= MAX_WORKLOAD_FILE_BYTES else b"\xff"
            return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0])
        except (OSError, SyntaxError, UnicodeDecodeError):
            raise error from None


@lru_cache(maxsize=64)
def _load(source: Source) -> Workload:
    if source.pickled is not None:
        unpickle = (
            Helpers(fingerprint(source), source.folders).unpickle if source.folders else cloudpickle.loads
        )
        try:
            loaded: Workload = unpickle(source.pickled)
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"The workload needs a module that cannot be imported ({error}). "
                "Put its folder on PYTHONPATH."
            ) from None
        return loaded
    assert source.name is not None
    if source.text is None:
        from tunefarm.kernels.built_ins import WORKLOADS

        return WORKLOADS[source.name]
    if source.is_t1:
        from tunefarm.kernels.t1 import workload_of

        return workload_of(source.name, source.text)
    module = types.ModuleType("tunefarm_workload")
    module.__file__ = source.name
    sys.modules[module.__name__] = module
    cloudpickle.register_pickle_by_value(module)
    vars(module)["__builtins__"] = Helpers(
        fingerprint(source), [folder := os.path.dirname(source.name)]
    ).builtins
    sys.path.insert(0, folder)  # For importlib, which goes round those builtins.
    # TVMScript parses a function's source, and must find the snapshot's.
    linecache.cache[source.name] = (len(source.text), None, source.text.splitlines(True), source.name)
    with users_code("The workload file failed to load"):
        try:
            exec(compile(source.text, source.name, "exec"), module.__dict__)
        finally:
            sys.path.remove(folder)
    for sibling in source.siblings():  # The tuner cannot import them, yet it calls where=.
        cloudpickle.register_pickle_by_value(sibling)
    workload = module.__dict__.get("workload")
    if not isinstance(workload, Workload):
        found = "nothing" if workload is None else f"a {type(workload).__name__}"
        raise InputError(
            f"{source.name}:{len(source.text.splitlines()) or 1}: The file defines {found} as `workload`. "
            "End it with: workload = Workload(name=..., kernel=..., inputs=...)."
        )
    return workload


def python_digest(path: str, text: str | None = None) -> str | None:
    """The same for any comments and line ends. None for a file that is no longer Python, or is gone."""
    try:
        return digest(ast.dump(ast.parse(_read_python(Path(path)) if text is None else text)).encode())
    except (InputError, SyntaxError, ValueError, RecursionError):
        return None
