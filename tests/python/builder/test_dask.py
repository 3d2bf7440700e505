"""DaskBuilder against a real scheduler and real worker processes on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tunefarm import CKernel, InputError, LocalRunner, MeasureInput, SetupError, Space, Workload, load_task
from tunefarm.builder import dask
from tunefarm.builder.dask import DaskBuilder
from tunefarm.builder.dask_blame import Workers
from tunefarm.kernels.workload import Plan

distributed = pytest.importorskip("distributed", reason="needs the dask extra")

SOURCE = """
#if STEP == 0
#error a step of zero
#endif
void run(float *x, float *y) {
  for (int i = 0; i < 64; i += STEP) for (int j = i; j < i + STEP; j++) y[j] = 2 * x[j];
}
"""
# Programs rather than Dask's commands, so that every port, the health page's too, is on loopback.
SCHEDULER = """
import asyncio, sys, distributed
async def main():
    async with distributed.Scheduler(
        host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0", scheduler_file=sys.argv[1]
    ) as scheduler:
        await scheduler.finished()
asyncio.run(main())
"""
WORKER = """
import asyncio, sys, distributed
async def main():
    async with distributed.Worker(
        sys.argv[1], host="127.0.0.1", nthreads=1, dashboard=False, dashboard_address="127.0.0.1:0",
        local_directory=sys.argv[2],
    ) as worker:
        await worker.finished()
asyncio.run(main())
"""


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.scheduler = self._start(SCHEDULER, folder / "scheduler.json")
        self.address = wait_for(self._announced)

    def _announced(self):
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self.folder / "scheduler.json").read_text())["address"]

    def _start(self, program, *arguments, **extra):
        own = self.folder / f"process{len(self.processes)}"  # No cache or scratch folder is shared.
        own.mkdir()
        variables = os.environ | {"TUNEFARM_CACHE_DIR": str(own), "TMPDIR": str(own)} | extra
        self.processes.append(subprocess.Popen([sys.executable, "-c", program, *arguments], env=variables))
        return self.processes[-1]

    def add_worker(self, **variables):
        return self._start(WORKER, self.address, self.folder, **variables)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def cluster(nothing_left_behind, tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.workers = [cluster.add_worker(), cluster.add_worker()]
        with distributed.Client(cluster.address, set_as_default=False) as cluster.client:
            cluster.client.wait_for_workers(2, timeout=60)
            yield cluster


def order_that(act, name):
    class Order:
        preload = ("tunefarm.builder.worker",)

        def plan(self, toolchain):
            def make(folder):
                act()
                (folder / "kernel.so").write_text(name)
                return folder / "kernel.so"

            return Plan(name, make)

    return Order()


def test_artifacts_come_back_and_run(cluster, tmp_path):
    (tmp_path / "double.c").write_text(SOURCE)
    task = load_task(
        Workload(
            "double",
            CKernel(tmp_path / "double.c"),
            Space({"STEP": [0, 1, 4]}),
            lambda rng: [rng.random(64, "float32"), np.empty(64, "float32")],
            reference=lambda x, y: [2 * x],
        )
    )
    inputs = [MeasureInput(task, {"STEP": step}) for step in (0, 1, 4)]
    with DaskBuilder(cluster.address, cache_dir=tmp_path) as builder, LocalRunner() as runner:
        assert builder.n_parallel == 2
        builds = builder.build(inputs)
        assert [Path(build.filename).is_relative_to(tmp_path) for build in builds[1:]] == [True, True]
        results = runner.run(inputs, builds)
    assert [(result.error_no, result.checked) for result in results] == [(2, False), (0, True), (0, True)]
    assert "a step of zero" in results[0].error_msg
    wait_for(lambda: not any(psutil.Process(worker.pid).children() for worker in cluster.workers))


def test_a_hang_and_a_crash_cost_no_worker(cluster):
    orders = [order_that(lambda: time.sleep(60), "hangs"), order_that(os.abort, "crashes")]
    with DaskBuilder(cluster.client, timeout=0.5) as builder:
        results = [future.result() for future in [builder.submit(order) for order in orders]]
    assert [(result.error_no, result.cause) for result in results] == [(6, "timeout"), (2, "signal")]
    assert len(cluster.client.nthreads()) == 2


def test_a_worker_of_another_release_is_named(cluster, monkeypatch):
    monkeypatch.setattr(dask, "software_here", lambda: "tunefarm 0.0.0")
    with (
        DaskBuilder(cluster.client) as builder,
        pytest.raises(SetupError, match=r"tuner has tunefarm 0\.0\.0"),
    ):
        builder.submit(order_that(int, "unused")).result()


@pytest.mark.parametrize("refuses", ["*", "*-DSTEP*"], ids=["everything", "only this workload"])
def test_one_broken_worker_of_three_is_set_aside_and_no_candidate_is_blamed(
    cluster, tmp_path, caplog, refuses
):
    (tmp_path / "double.c").write_text(SOURCE)
    compiler = tmp_path / "cc"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in {refuses}) echo "error: sick" >&2; exit 1;; esac\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    space = Space({"STEP": [0, 1, 2, 4, 8], "UNUSED": [0, 1]})
    task = load_task(
        Workload(
            "double", CKernel(tmp_path / "double.c"), space, lambda rng: [np.ones(64, "f"), np.empty(64, "f")]
        )
    )
    sick = cluster.add_worker(CC=str(compiler))
    try:
        cluster.client.wait_for_workers(3, timeout=60)
        with DaskBuilder(cluster.client, cache_dir=tmp_path) as builder:
            for _ in range(2):
                builds = builder.build([MeasureInput(task, config) for config in space])
                failed = [each.error_msg for each in builds if each.error_no]
                assert len(failed) == 2 and all("a step of zero" in each for each in failed)
    finally:
        sick.kill()
        wait_for(lambda: len(cluster.client.nthreads()) == 2)
    assert caplog.text.count("is set aside") == 1 and "sick" in caplog.text


def test_workers_are_waited_for_only_while_a_fault_may_pass():
    workers = Workers({"a": 1, "b": 1})
    assert workers.places() is None and workers.places(["a"]) == {"b"}
    assert not workers.stands(["a"], True, False) and workers.stands(["a"], True, True)
    workers.failed_control("a", "another release", 0, may_pass=False)
    assert workers.places(["b"]) == {"b"} and workers.lasting_fault(99) is None
    workers.failed_control("b", "a full disk", 0, may_pass=True)
    assert workers.places() == set() and (workers.due(1), workers.due(2)) == ([], ["a", "b"])
    assert workers.lasting_fault(1) is None and "another release" in workers.lasting_fault(99)
    workers.passed_control("b")
    assert workers.places() == {"b"} and workers.lasting_fault(99) is None


def test_a_worker_killed_mid_batch_loses_no_build(cluster, tmp_path):
    def slowly():
        (tmp_path / str(os.getpid())).touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.02)

    with DaskBuilder(cluster.client) as builder:
        futures = [builder.submit(order_that(slowly, f"build{number}")) for number in range(8)]
        wait_for(lambda: len(list(tmp_path.iterdir())) == 2)
        victim = cluster.workers.pop()
        its_pool = psutil.Process(victim.pid).children(recursive=True)
        victim.kill()
        (tmp_path / "go").touch()
        contents = [Path(future.result(60).filename).read_text() for future in futures]
    assert contents == [f"build{number}" for number in range(8)]
    _, alive = psutil.wait_procs(its_pool, timeout=5)
    assert its_pool and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_no_worker_and_no_scheduler_end_with_a_reason(tmp_path):
    with contextlib.closing(Cluster(tmp_path)) as empty:
        with (
            DaskBuilder(empty.address, worker_wait=0.5) as builder,
            pytest.raises(SetupError, match="no worker"),
        ):
            builder.submit(order_that(int, "unused")).result(60)
        with DaskBuilder(empty.address, worker_wait=3) as builder:
            future = builder.submit(order_that(int, "unused"))
            empty.scheduler.kill()
            with pytest.raises(SetupError, match="Lost the Dask scheduler"):
                future.result(60)


def test_wrong_addresses_are_refused(monkeypatch):
    monkeypatch.setattr(dask, "CONNECT_SECONDS", 0.3)
    for wrong in ("", None, "carrier-pigeon://127.0.0.1:1"):
        with pytest.raises(InputError, match="address"):
            DaskBuilder(wrong)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match="No Dask scheduler answers"):
            DaskBuilder(f"127.0.0.1:{deaf.getsockname()[1]}")
