"""Takes jobs that have no workload through the Sessions of a LocalRunner or an RPCRunner."""

import itertools
from dataclasses import dataclass

from tunefarm.protocol.job import Job
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.results import BuildResult
from tunefarm.session.session import Session

_numbers = itertools.count()


@dataclass
class _Bare:
    given: Job
    config: dict
    order = BuildResult(filename="given")

    @property
    def case(self):
        return self.given.problem, self.given.blobs

    def job(self, build):
        return self.given


def session_of(runner, problem):
    sessions = vars(runner.sessions).setdefault("bare", {})
    if problem.key not in sessions:
        info = WorkloadInfo(key=problem.key, name="bare", kind="c", target={"kind": "c"})
        sessions[problem.key] = Session.on(runner.sessions.pipeline, info)
    return sessions[problem.key]


def measure_trials(runner, jobs):
    futures = [
        session_of(runner, job.problem).measuring.submit(
            _Bare(job, {"number": next(_numbers)}), built=_Bare.order
        )
        for job in jobs
    ]
    return [future.result() for future in futures]


def measure_jobs(runner, jobs):
    """Their results, in order. Each is measured, even if it has been before."""
    return [trial.result for trial in measure_trials(runner, jobs)]


def deep_check(runner, job):
    return runner.sessions.pipeline.examiner.check(job)
