"""What a study measures: a compiled kernel, or Python code under some interpreter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tunefarm.kernels.spec import WorkloadLike
from tunefarm.kernels.task import Job, MeasureInput
from tunefarm.pool.stateful import EnvironmentInfo
from tunefarm.protocol.requests import Problem, Program
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.lines import WorkloadInfo, digest, fingerprint
from tunefarm.records.results import BuildResult, Config

_IDENTITY = ("name", "text", "pickled", "kind", "setup", "statement", "model", "inputs", "mode", "direction")


def code_job(order: dict[str, Any], threads: int) -> Job:
    data = msgspec.msgpack.encode(order)
    name = digest(data)
    return Job(
        Problem(key="", arguments=(), threads=threads), Program(blob=name, format="code"), {name: data}
    )


@dataclass(eq=False)
class StudyCandidate(ABC):
    threads: int
    environment: EnvironmentInfo  # Of the interpreter on the device.
    knobs: Config
    checked: bool = field(default=False, init=False)  # Its answer has been found to match its reference.
    # Its job for the deep check, until it has had that.
    to_examine: Callable[[], Job | None] | None = field(default=None, init=False)
    caveats: tuple[str, ...] = field(default=(), init=False)
    # What code has said of itself on the device. The host never imports its framework.
    description: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    @abstractmethod
    def info(self) -> WorkloadInfo: ...

    @abstractmethod
    def job(self, **extras: Any) -> Job:
        """`extras` add to the order of Python code. Raises CandidateFailure if it did not build."""

    def learn(self, description: dict[str, Any]) -> None:
        self.description |= description
        self.knobs = description.get("knobs", self.knobs)


@dataclass(eq=False)
class CodeCandidate(StudyCandidate):
    order: dict[str, Any]

    @property
    def info(self) -> WorkloadInfo:
        order, found = self.order, self.description
        identity = {key: order[key] for key in order if key in _IDENTITY}
        sizes = {**found.get("sizes", {}), **order["sizes"]}
        return WorkloadInfo(
            key=fingerprint("python", identity, sizes, self.threads, self.environment.fingerprint),
            name=found.get("name") or order["name"],
            kind="python",
            target={"kind": "python", "num-cores": self.threads},
            sizes=sizes,
            arguments=[(dtype, shape) for dtype, shape in found.get("arguments", [])],
            flops=found.get("flops"),
            source=order.get("path"),
        )

    def job(self, **extras: Any) -> Job:
        return code_job({**self.order, **extras}, self.threads)


@dataclass(eq=False)
class CompiledCandidate(StudyCandidate):
    source: WorkloadLike
    input: MeasureInput
    build: BuildResult

    @property
    def info(self) -> WorkloadInfo:
        return self.input.info

    def job(self, **extras: Any) -> Job:
        return self.input.job(successful(self.build))


def successful(build: BuildResult) -> BuildResult:
    if build.error_no:
        raise CandidateFailure.of(build)
    return build
