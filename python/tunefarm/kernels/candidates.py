"""Candidates as a user gives them: knob values, a source or a scheduled module, each with a name."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.kernels.c_source import local_headers
from tunefarm.kernels.space import Space
from tunefarm.kernels.spec import CandidateOrder
from tunefarm.kernels.task import Job, MeasureInput, Task
from tunefarm.kernels.tir.space import ScheduleSpace
from tunefarm.records import codec
from tunefarm.records.code import MODULE, SOURCE, Code, code_in, has_code, knobs_of
from tunefarm.records.lines import Trial, fingerprint
from tunefarm.records.results import BuildResult, Config
from tunefarm.support.errors import InputError, unknown_name
from tunefarm.support.text import read_text
from tunefarm.tvm_api.values import is_ir

MAX_SOURCE_BYTES = 4 << 20
MAX_CONFIG_BYTES = 64 << 10
MAX_NAME_CHARACTERS = 255
_CXX_SUFFIXES = (".cc", ".cpp", ".cxx", ".C")
_LOOKS_LIKE_CXX = re.compile(r"#[ \t]*include[ \t]*<\w+>|\bstd::|\btemplate[ \t]*<")
_DECLARED = re.compile(r"\b(?:define|int|long|unsigned|size_t|float|double)[ \t]+(\w+)|\b(\w+)[ \t]*=(?!=)")
_DEFAULTED = re.compile(r"#[ \t]*ifndef[ \t]+(\w+)")


class Given(MeasureInput):
    """`config` holds the hash of `code`, if there is any."""

    def __init__(self, task: Task, config: Config, code: Code | None = None, name: str = "") -> None:
        super().__init__(task, config)
        self.code, self.name = code, name

    @property
    def recipe(self) -> dict[str, Any]:
        """What its trial holds, whether or not it builds."""
        knobs = self.order.config if self.code else {}  # With those that it inherits.
        entries = {"name": self.name, "code": msgspec.to_builtins(self.code), "knobs": knobs}
        return {key: value for key, value in entries.items() if value}

    @property
    def order(self) -> CandidateOrder:
        knobs, spec = knobs_of(self.config), self.task.spec
        if self.code is None:
            return CandidateOrder(spec, self.config, self._refusal())
        if self.code.is_module:
            return CandidateOrder(spec, {}, None, self.code)
        own = (self.task.baseline or {}) if isinstance(self.task.space, Space) else {}
        words = set(re.findall(r"\w+", "\n".join([self.code.text, *self.code.headers.values()])))
        unknown = [name for name in knobs if name not in own and name not in words]
        refusal = str(unknown_name("knob", unknown[0], own)) if unknown else None
        # An edited copy of the workload's source still uses its knobs, unless it has fixed them itself.
        fixed = {name for pair in _DECLARED.findall(self.code.text) for name in pair}
        fixed.difference_update(_DEFAULTED.findall(self.code.text))
        inherited = {
            name: value for name, value in own.items() if name not in fixed or self.info.kind == "command"
        }
        return CandidateOrder(spec, inherited | knobs, refusal, self.code, self.name)

    def job(self, build: BuildResult) -> Job:
        job = super().job(build)
        if SOURCE not in self.config:
            return dataclasses.replace(job, given_module=MODULE in self.config)
        # Written by hand, so it may never return, which only the timeout can tell from slowness.
        knobs = (
            self.order.config if job.problem.command else job.program.knobs
        )  # With those that it inherits.
        program = msgspec.structs.replace(job.program, generated=False, knobs=knobs)
        return Job(job.problem, program, job.blobs, job.build_seconds)

    def _refusal(self) -> str | None:
        space, config = self.task.space, self.config
        if has_code(config):
            return "The log does not hold this candidate's code. Submit its source or module again."
        if config == self.task.baseline:
            return None
        if isinstance(space, ScheduleSpace):
            parts = [*filter(None, [space.generated]), *space.sketches]
            known = dict.fromkeys(name for part in parts for name in part.knobs)
            return next(
                (str(unknown_name("knob", name, known)) for name in config if name not in known), None
            )
        assert isinstance(space, Space)
        if config and not space.knobs:
            return f"This workload has no knobs, so it does not take {next(iter(config))!r}."
        try:
            refusal = space.refusal(config)
        except InputError as error:
            return str(error)
        missing = [name for name in space.knobs if name not in config]
        return refusal or (f"It gives no value for the knob {missing[0]!r}." if missing else None)


def given(task: Task, config: Config | None, source: object, module: object, name: str | None) -> Given:
    """Raises InputError for what is no candidate at all. With nothing given, it is the workload's own."""
    if not (config is None or isinstance(config, dict)):
        raise InputError(
            f"Knob values come as a dict, not {type(config).__name__}. Give code as source= or module=."
        )
    _require_loggable(config or {})
    if source is not None and module is not None:
        raise InputError("Give either source= or module=, not both.")
    path = Path(source) if isinstance(source, os.PathLike) else None
    name = path.name if name is None and path else name
    if not (name is None or (isinstance(name, str) and len(name) <= MAX_NAME_CHARACTERS)):
        raise InputError(f"name= takes text of up to {MAX_NAME_CHARACTERS} characters.")
    name = (name or "").encode(errors="backslashreplace").decode()
    if module is not None:
        if task.info.kind != "tir" or config or not is_ir(module):
            raise InputError(
                "module= takes a PrimFunc, IRModule or Schedule, for a TirKernel, with no knobs."
            )
        from tunefarm.kernels.tir.given import code_of

        code, digest = code_of(module)
        return Given(task, {MODULE: digest}, code, name)
    if source is None:
        return Given(task, (task.baseline or {}) if config is None else config, None, name)
    code = _code_of(task.info.kind, read_text(path, MAX_SOURCE_BYTES) if path else source, path, name)
    return Given(task, {SOURCE: fingerprint(code), **knobs_of(config or {})}, code, name)


def logged(task: Task, trial: Trial) -> MeasureInput:
    """The candidate that `trial` records."""
    if has_code(trial.config):
        return Given(task, trial.config, code_in(trial.recipe), trial.name)
    return MeasureInput(task, trial.config)


def _require_loggable(config: Config) -> None:
    """Found later, on the way to a device or the log, this would fail other callers' candidates too."""
    try:
        stored = codec.as_stored(config)
        codec.check_nesting(b"[[%b]]" % msgspec.json.encode(stored))
        fits = len(msgspec.msgpack.encode(stored)) <= MAX_CONFIG_BYTES
    except (TypeError, ValueError, OverflowError, RecursionError, codec.BadRecord):
        fits = False
    if not fits:
        raise InputError(
            f"Knob values are 64-bit numbers, text or lists of them, up to {MAX_CONFIG_BYTES >> 10} KiB."
        )


def _code_of(kind: str, text: object, path: Path | None, name: str) -> Code:
    if not isinstance(text, str):
        raise InputError(f"source= takes the code as text, or a pathlib.Path, not {type(text).__name__}.")
    try:
        if len(text.encode()) > MAX_SOURCE_BYTES:
            raise InputError(f"The source is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB.")
    except UnicodeEncodeError as error:
        raise InputError(f"The source is not valid Unicode at character {error.start}.") from None
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    suffix = path.suffix if path else os.path.splitext(name)[1]
    # extern "C" proves nothing where the source asks which language it is being compiled as.
    by_text = _LOOKS_LIKE_CXX.search(text) or ('extern "C"' in text and "__cplusplus" not in text)
    is_cxx = kind == "c" and (suffix in _CXX_SUFFIXES or (suffix != ".c" and bool(by_text)))
    headers = local_headers(path) if path and kind not in ("python", "tir") else {}
    return Code(text=text, is_cxx=is_cxx, headers=headers)
