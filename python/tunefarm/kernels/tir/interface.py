"""A TIR function's arguments as plain data, with the layouts in which a schedule wants its weights."""

import dataclasses
import math
from pathlib import Path

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.checking.check import as_array
from tunefarm.protocol.job import Job
from tunefarm.protocol.requests import Problem, Repacking
from tunefarm.records.lines import digest
from tunefarm.tvm_api.layouts import Layout, Signature


class Interface(msgspec.Struct, frozen=True, kw_only=True):
    """How a scheduled function is called. `signature` is the unscheduled function's."""

    signature: Signature
    outputs: tuple[int, ...] | None = None
    layouts: tuple[Layout, ...] = ()
    likeness: str = ""  # The same for schedules of one function, and rarely for those of two.
    cpu_features: tuple[str, ...] = ()

    def job(self, problem: Problem, blobs: Blobs, artifact: str | Path, build_seconds: float = 0.0) -> Job:
        """The job for an artifact that was built without its layout rewrites, and so needs them done."""
        repackings, packed = [], {}
        for layout in self.layouts:
            argument = problem.arguments[layout.index]
            assert argument.initial is not None
            name = argument.initial
            # Where no answer is checked, the same numbers in any order will do.
            if problem.has_answers or math.prod(layout.shape) != math.prod(argument.shape):
                data = layout.repack(as_array(blobs[name], argument)).tobytes()
                packed[name := digest(data)] = data
            repackings.append(Repacking(index=layout.index, shape=layout.shape, blob=name))
        all_blobs = {**blobs, **packed}
        job = Job.of(problem, all_blobs, artifact, build_seconds, tuple(repackings), generated=True)
        return dataclasses.replace(job, layouts=self.layouts)
