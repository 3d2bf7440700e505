"""Workloads that differ only in their C source, which a user's own loop means as rivals."""

from tunefarm.kernels.c import CKernel
from tunefarm.kernels.candidates import Given
from tunefarm.kernels.task import MeasureInput, Task
from tunefarm.records.code import SOURCE
from tunefarm.records.lines import fingerprint


class Rivals:
    """The first of one name, problem and build settings is the workload. The later ones are its sources."""

    def __init__(self) -> None:
        self._first: dict[str, Task] = {}

    def enter(self, candidate: MeasureInput) -> MeasureInput:
        """What `candidate` is timed and logged as. One with knobs, or made from a Task, stays itself."""
        task, kernel = candidate.task, candidate.workload and candidate.workload.kernel
        if (
            not isinstance(kernel, CKernel)
            or kernel.is_project
            or candidate.config
            or task.baseline
            or not task.problem.has_answers
        ):
            return candidate
        info, problem = task.info, task.problem
        key = fingerprint(
            info.name, info.sizes, info.target, info.arguments, problem.basis, problem.strict, kernel.settings
        )
        first = self._first.setdefault(key, task)
        code = kernel.as_code(task.spec.files)
        is_own = first.info.key == info.key
        return (
            MeasureInput(first)
            if is_own
            else Given(first, {SOURCE: fingerprint(code)}, code, kernel.filename)
        )
