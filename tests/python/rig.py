"""A builder and a runner that a test module shares, so that their fork servers start once."""

import textwrap

from support import ROOT
from tunefarm import LocalBuilder, LocalRunner, MeasureInput, Task, load_task
from tunefarm.kernels.spec import COMPILER_PRELOAD, PLAIN_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.pool import ForkServer
from tunefarm.runner import local

EXAMPLES = ROOT / "configs" / "workloads"
FAULTY = ROOT / "tests" / "python" / "samples" / "faulty" / "faulty.py"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


class Rig:
    def __init__(self, with_tvm=False):
        self._servers = [
            ForkServer.shared(PLAIN_PRELOAD, WORKER_ENVIRONMENT),
            ForkServer.shared(local.PRELOAD, local.ENVIRONMENT),
            *([ForkServer.shared(COMPILER_PRELOAD, WORKER_ENVIRONMENT)] if with_tvm else []),
        ]
        self.builder = LocalBuilder(timeout=120)
        self.runner = LocalRunner(timeout=30)

    def measure(self, workload, configs=None, **options):
        """The results of `configs`, by default the whole space. Options make a runner of their own."""
        task = workload if isinstance(workload, Task) else load_task(workload)
        inputs = [MeasureInput(task, config) for config in configs or task.space]
        builds = self.builder.build(inputs)
        if not options:
            return self.runner.run(inputs, builds)
        with LocalRunner(**options) as runner:
            return runner.run(inputs, builds)

    def causes(self, workload, configs=None, **options):
        """Each result's cause, or "right" for a checked success."""
        results = self.measure(workload, configs, **options)
        print(*(result.error_msg + result.output for result in results), sep="\n")
        return [result.cause or ("right" if result.checked else "unchecked") for result in results]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (self.builder, self.runner, *self._servers):
            each.close()
