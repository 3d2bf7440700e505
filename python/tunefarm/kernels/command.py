"""Whole programs: a command that is built and run with knobs in its words."""

import inspect
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec
import numpy as np

from tunefarm.checking.arguments import Blobs
from tunefarm.kernels import depends as depending
from tunefarm.kernels.c_source import callers_folder
from tunefarm.kernels.input_recipe import code_hash
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Analysis, Kernel, Plan, Sizes, Spec, Target, Workload, call_with_known
from tunefarm.pool.private_copy import PrivateCopy, file_names, packed
from tunefarm.pool.programs import LimitPassed, run_program
from tunefarm.pool.scratch import remove_folder
from tunefarm.protocol.command import FORMAT, Command, filled, filled_words, names_in
from tunefarm.protocol.requests import Problem
from tunefarm.records.code import Code
from tunefarm.records.lines import digest, fingerprint
from tunefarm.records.results import Config
from tunefarm.support import cpu
from tunefarm.support.errors import InputError, InvalidConfig, SetupError, require_positive, unknown_name
from tunefarm.support.mistakes import users_code
from tunefarm.support.tools import CompileError

Word = str | os.PathLike[str]
_ARCHIVE = "depends"  # In a spec's files.
_BUILD_VARIABLES = ("PATH", "CC", "CXX", "FC", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "RUSTFLAGS")


class CommandKernel(Kernel):
    """A whole program. `run` and `build` are lists of words, in which {KNOB} and {size} are filled in.

    Both run in a private copy of `depends`. Its outputs are what it prints, and then each of `files`.
    They must be the reference's, unless `check` is False, or a function that judges them.
    """

    kind = "command"
    default_target = "command"

    def __init__(
        self,
        run: Sequence[Word],
        build: Sequence[Word] | Sequence[Sequence[Word]] | None = None,
        depends: Sequence[Word] = (),
        *,
        files: Sequence[Word] = (),
        check: bool | Callable[..., object] = True,
        exit_code: int = 0,
        time: str | None = None,
        time_unit: float = 1.0,
        env: Mapping[str, str] | None = None,
        stdin: Word | None = None,
        sizes: Mapping[str, Any] | None = None,
        disk_limit_bytes: int = 1 << 30,
        home: Path | None = None,
    ) -> None:
        require_positive(time_unit=time_unit, disk_limit_bytes=disk_limit_bytes)
        is_nested = isinstance(build, list | tuple) and all(isinstance(each, list | tuple) for each in build)
        steps: Any = (build or []) if is_nested or build is None else [build]
        self._build = [_words("build", each) for each in steps]
        self._depends = _words("depends", depends)
        self._command = Command(
            words=_words("run", run),
            builds=bool(self._build),
            env=dict(
                zip(_words("env", list(env or {})), _words("env", list((env or {}).values())), strict=True)
            ),
            stdin=None if stdin is None else os.fspath(stdin),
            files=_words("files", files),
            depends="",
            disk_limit_bytes=int(disk_limit_bytes),
            time=time,
            time_unit=float(time_unit),
            exit_code=int(exit_code),
        )
        if not all([self._command.words, *self._build]):
            raise InputError("A command needs at least one word, which names the program.")
        if not (isinstance(check, bool) or callable(check)):
            raise InputError(f"check= takes True, False or a function of `outputs`, not {check!r}.")
        if time is not None and _groups_in(time) != 1:
            raise InputError(
                rf"time= takes a regular expression with one group, such as r'took (\S+)', not {time!r}."
            )
        self._check, self._sizes = check, dict(sizes or {})
        self._home = Path(os.path.abspath(home or callers_folder()))

    def own_sizes(self, given: Sizes) -> Sizes:
        return {name: given[name] for name in names_in(self._templates) if name in given} | self._sizes

    def complete_target(self, target: Target) -> Target:
        return {"kind": "command", "num-cores": target["num-cores"]}

    def analyse(self, spec: Spec) -> Analysis:
        command = self._command
        archive = spec.files.get(_ARCHIVE) or depending.archive(self._home, self._depends_at(spec.sizes))
        record = {"run": command.words, "build": self._build, "depends": self._depends}
        settings = (
            command.env,
            command.stdin,
            command.files,
            command.time,
            command.time_unit,
            command.exit_code,
        )
        identity = (command.words, self._build, settings, digest(archive))
        return Analysis(identity, files={_ARCHIVE: archive}, record=record, logs_files=False)

    def problem(
        self, problem: Problem, workload: Workload, spec: Spec, knobs: Collection[str]
    ) -> tuple[Problem, Blobs]:
        """`problem` as a command's, with the blobs that it names."""
        self._require_known([*knobs, *spec.sizes])
        if workload.inputs and call_with_known(workload.inputs, spec.sizes, np.random.default_rng(0)):
            raise InputError("A CommandKernel takes no arrays. Drop inputs=, and name its files in depends=.")
        count, check = 1 + len(self._command.files), self._check
        compared = range(count) if workload.outputs is None else workload.outputs
        if not set(compared) <= set(range(count)):
            raise InputError(f"outputs= takes positions below {count}: 0 for what is printed, then files=.")
        expected = _answers(workload.reference, spec.sizes, count) if workload.reference else []
        with users_code("check= cannot be sent to a device", check):
            pickled = [cloudpickle.dumps(check)] if callable(check) else []
        command = msgspec.structs.replace(
            self._command,
            sizes=spec.sizes,
            depends=digest(spec.files[_ARCHIVE]),
            folder=self._folder(spec),
            expected=tuple(map(digest, expected)),
            compared=tuple(compared) if check is True else (),
            rtol=workload.rtol,
            atol=workload.atol,
            check=digest(pickled[0]) if pickled else None,
        )
        basis = fingerprint(problem.basis, command.expected, command.compared, code_hash(check))
        machine = cpu.this_machine() if self._build else ""
        blobs = {digest(each): each for each in (spec.files[_ARCHIVE], *expected, *pickled)}
        return msgspec.structs.replace(
            problem, command=command, basis=basis, machine=machine, recipe=None
        ), blobs

    def plan(self, spec: Spec, config: Config, toolchain: Toolchain) -> Plan:
        return self._plan(spec, config, {})

    def plan_code(self, spec: Spec, code: Code, config: Config, toolchain: Toolchain) -> Plan:
        """The code stands in for the first of `depends`."""
        depends = self._depends_at(spec.sizes)
        first = Path(depending.place_of(self._home, depends, depends[0]) if depends else "")
        if first not in file_names(spec.files[_ARCHIVE]):
            raise InvalidConfig("A source stands in for the first of depends=, so make that a single file.")
        texts = {os.path.normpath(first.parent / name): text for name, text in code.headers.items()}
        if outside := [name for name in texts if name.startswith(("../", "/"))]:
            raise InvalidConfig(f"Its header {outside[0]} lies outside the program's files. Move it.")
        return self._plan(spec, config, texts | {str(first): code.text})

    def _plan(self, spec: Spec, config: Config, texts: dict[str, str]) -> Plan:
        values = spec.sizes | config
        run = filled_words(self._command.words, values)
        steps = [filled_words(each, values) for each in self._build]
        env = {name: filled(text, values) for name, text in self._command.env.items()}
        if missing := sorted(names_in(self._templates, needed=True).difference(values)):
            raise InvalidConfig(f"It gives no value for the knob {missing[0]!r}.")
        if not all([run, *steps]) or any(
            "\0" in word for each in (run, env.values(), *steps) for word in each
        ):
            raise InvalidConfig("Its values leave a command empty, or put a NUL character into one.")

        def make(folder: Path) -> Path:
            root = folder / uuid.uuid4().hex
            try:
                made = self._built(steps, env, texts, root, spec) if steps or texts else packed([])
            finally:
                remove_folder(root)
            (artifact := folder / f"kernel.{FORMAT}").write_bytes(made)
            return artifact

        # Knobs that only the run takes are no part of the key, so their candidates share one build.
        surroundings = ([os.environ.get(name) for name in _BUILD_VARIABLES], cpu.model(), cpu.here())
        inputs = (steps, env, texts, digest(spec.files[_ARCHIVE]), surroundings) if steps or texts else ()
        tools = [shutil.which(each[0]) or "" for each in steps]
        recipe = {"run": run, "build": steps, "env": env}
        return Plan(
            fingerprint(FORMAT, inputs),
            make,
            {name: each for name, each in recipe.items() if each},
            read=lambda _: filter(os.path.isabs, tools),
        )

    def _built(
        self, steps: list[list[str]], env: dict[str, str], texts: dict[str, str], root: Path, spec: Spec
    ) -> bytes:
        """An archive of what the steps make or change, and of the `texts` that they are given as files."""
        copy = PrivateCopy(root, [spec.files[_ARCHIVE]])
        for name, text in texts.items():
            (copy.files / name).parent.mkdir(parents=True, exist_ok=True)
            (copy.files / name).write_bytes(text.encode())
        for words, given in zip(steps, self._build, strict=True):
            try:
                done = run_program(
                    words, root, copy.files / self._folder(spec), env, self._command.disk_limit_bytes
                )
            except LimitPassed as limit:
                raise CompileError(f"error: The build {limit}") from None
            except (FileNotFoundError, PermissionError) as error:
                message = f"The build cannot run {words[0]}: {error.strerror}."
                if words[0] == given[0]:
                    raise SetupError(f"{message} Install it, or name it in depends=.") from None
                raise CompileError(f"error: {message}") from None
            if done.code:
                said = (done.stdout[-4000:] + done.stderr).decode(errors="replace")
                raise CompileError(f"{words[0]} {done.ending}.\n{said}")
        made = (each for each in copy.changed() if each.is_relative_to(copy.files))
        return packed(((str(each.relative_to(copy.files)), each) for each in made), keep_links=True)

    @property
    def _templates(self) -> list[str]:
        command, building = self._command, (word for each in self._build for word in each)
        return [
            *command.words,
            *building,
            *command.env.values(),
            *command.files,
            *self._depends,
            command.stdin or "",
        ]

    def _depends_at(self, sizes: Sizes) -> list[str]:
        return filled_words(self._depends, sizes)

    def _folder(self, spec: Spec) -> str:
        return str(depending.working_folder(self._home, self._depends_at(spec.sizes)))

    def _require_known(self, known: list[str]) -> None:
        if unknown := sorted(names_in(self._templates, needed=True).difference(known)):
            raise InputError(
                f"{unknown_name('knob or size', unknown[0], known)} Give a size its default in sizes=, "
                f"or write {{{{{unknown[0]}}}}} for the braces themselves."
            )
        known = [*known, "outputs", "expected"]
        for name, each in inspect.signature(self._check).parameters.items() if callable(self._check) else ():
            if each.default is each.empty and name not in known:
                raise InputError(f"check= takes its arguments by name. {unknown_name('name', name, known)}")


def _words(option: str, given: object) -> tuple[str, ...]:
    if isinstance(given, str):
        raise InputError(f"{option}= takes a list of words, such as {given.split()!r}. There is no shell.")
    if not (
        isinstance(given, Sequence)
        and all(isinstance(each, str | os.PathLike | int | float) for each in given)
    ):
        raise InputError(f"{option}= takes a list of words, not {given!r}.")
    return tuple(map(str, given))


def _groups_in(pattern: str) -> int:
    try:
        return re.compile(pattern.encode()).groups
    except (re.error, AttributeError):
        return 0


def _answers(reference: Callable[..., Any], sizes: Sizes, count: int) -> list[bytes]:
    with users_code("The reference failed", reference):
        given = call_with_known(reference, sizes)
    answers = list(given) if isinstance(given, list | tuple) else [given]
    if len(answers) != count or not all(isinstance(each, str | bytes | np.ndarray) for each in answers):
        raise InputError(
            f"The reference must return {count} text(s) or bytes: what is printed, then each of files=."
        )
    return [each.encode() if isinstance(each, str) else memoryview(each).tobytes() for each in answers]
