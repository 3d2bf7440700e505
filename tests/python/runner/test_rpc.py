import contextlib
import dataclasses
import functools
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest

from bare_jobs import measure_jobs as measure
from drill_kit import CRASH, GOOD, HANG, SLEEP, WRONG, build_jobs
from farm.peers import HOST, RawPeer, ours, states, status_of, stock_device, stock_tracker, until, unused_port
from tunefarm import InputError, MeasureErrorNo, MeasureResult, RPCRunner, SetupError, TunefarmError
from tunefarm.cli.local_farm import LocalFarm
from tunefarm.farm import wire
from tunefarm.farm.certs import make_certificates
from tunefarm.runner.blame import Failure, attempts_to_blame
from tunefarm.runner.rpc import client as rpc_client
from tunefarm.runner.rpc import dispatch as rpc_dispatch
from tunefarm.runner.rpc.doctor import round_trips
from tunefarm.runner.rpc.pending import PendingRequest, may_retry
from tunefarm.support import cpu, machine
from tunefarm.timing.subject import Timing
from tunefarm.tvm_api.targets import default_for


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return build_jobs(tmp_path_factory.mktemp("modes"))


@pytest.fixture(scope="module")
def farm():
    with LocalFarm(2) as farm:
        yield farm


def runner_on(farm, **options):
    return RPCRunner(farm.key, farm.host, farm.port, **options)


def for_another_cpu(job):
    return dataclasses.replace(job, problem=msgspec.structs.replace(job.problem, cpu_features=("warp9",)))


def busy_server(farm):
    """The device server whose session is running a candidate."""
    return until(
        lambda: next((d for d in farm.devices if len(psutil.Process(d.pid).children(True)) > 2), None)
    )


def test_each_fault_is_the_candidates_and_the_devices_stay(farm, jobs):
    with runner_on(farm, timeout=1) as runner:
        good, crash, hang, wrong, again = measure(runner, [*jobs[:4], jobs[GOOD]])
        assert [standing.index for standing in runner.confirm([jobs[WRONG], jobs[GOOD]]).standings] == [1]
    assert good.ok and good.checked and again.ok
    assert "SIGSEGV" in crash.error_msg and (crash.stage, crash.output) == ("run", "")
    assert (crash.signal, good.signal) == (signal.SIGSEGV, None)
    assert hang.error_no is MeasureErrorNo.RUN_TIMEOUT and "--run-timeout" in hang.error_msg
    assert wrong.error_no is MeasureErrorNo.WRONG_ANSWER
    until(lambda: states(farm.port) == ["free", "free"] and farm.status().measured_per_minute >= 5)


@pytest.mark.parametrize(
    ("number", "doubted"), [(signal.SIGKILL, True), (signal.SIGSEGV, False), (None, False)]
)
def test_only_a_signal_from_outside_earns_a_second_try(number, doubted):
    result = MeasureResult(error_msg="The kernel printed SIGKILL.", cause="signal", signal=number)
    assert (attempts_to_blame(Failure(None, None, result), Timing()) > 1) is doubted


def test_a_runner_describes_a_device_of_its_farm(farm):
    with runner_on(farm) as runner:
        assert runner.describe().cpu_features == cpu.here()


def test_a_lease_is_kept_across_candidates_and_given_up_to_another_client(farm, jobs, monkeypatch):
    for name, value in {"HOST": farm.host, "PORT": str(farm.port), "KEY": farm.key}.items():
        monkeypatch.setenv(f"TVM_TRACKER_{name}", value)
    before = farm.status().leases_per_minute
    with RPCRunner(number=1) as hog, RPCRunner(number=1) as other, ThreadPoolExecutor() as threads:
        assert all(result.ok for result in measure(hog, [jobs[GOOD]] * 20))
        assert farm.status().leases_per_minute - before <= 2
        endless = threads.submit(measure, hog, [jobs[SLEEP]] * 400)
        assert measure(other, [jobs[GOOD]])[0].ok and not endless.done()
        hog.close()
        assert isinstance(endless.exception(30), TunefarmError)


def test_a_wrong_set_up_is_named_before_any_candidate_is_blamed(farm, jobs, monkeypatch):
    with pytest.raises(InputError, match="TVM_TRACKER_KEY"):
        RPCRunner()
    for runner, job, message in [
        (RPCRunner("locl", farm.host, farm.port, wait_timeout=0.1), jobs[GOOD], "Did you mean 'local'"),
        (RPCRunner("k", HOST, unused_port(), wait_timeout=0.1), jobs[GOOD], "nothing is listening"),
        (runner_on(farm), for_another_cpu(jobs[GOOD]), "warp9"),
    ]:
        with runner, pytest.raises(SetupError, match=message):
            measure(runner, [job])
    monkeypatch.setattr(machine, "package_version", lambda name: "0.21.0")
    with runner_on(farm) as runner, pytest.raises(SetupError, match=r"this host 0\.21\.0"):
        measure(runner, [jobs[GOOD]])


def test_the_doctor_names_the_hop(farm):
    nowhere = RawPeer(farm.port).offer("ghost", unused_port())
    trips = round_trips(farm.host, farm.port)
    nowhere.close()
    assert [(trip.key, trip.hop) for trip in trips] == [
        ("ghost", "network"),
        ("local", None),
        ("local", None),
    ]
    assert [trip.hop for trip in round_trips(farm.host, farm.port, "typo")] == ["registration"]
    assert [trip.hop for trip in round_trips(HOST, unused_port())] == ["tracker"]


def test_killed_frozen_and_drained_devices_and_a_new_tracker_lose_nothing(jobs):
    with LocalFarm(3, device_arguments=["--drain-timeout", "30"]) as farm:
        with (
            runner_on(farm, n_parallel=1, number=3, wait_timeout=60) as runner,
            ThreadPoolExecutor() as threads,
        ):
            measure(runner, [jobs[GOOD]])  # Else the slow one may lead, and need a device for its deep check.
            for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
                results = threads.submit(measure, runner, [jobs[SLEEP]])
                server = busy_server(farm)
                server.send_signal(number)
                if number == signal.SIGKILL:
                    farm.start_tracker()
                assert results.result()[0].ok
                farm.devices.remove(server)
                if number == signal.SIGSTOP:
                    until(lambda: "set_aside" in states(farm.port))
                    server.kill()
                assert server.wait() == (0 if number == signal.SIGTERM else -signal.SIGKILL)
        farm.add_device()
        with runner_on(farm, wait_timeout=2) as runner:
            assert measure(runner, [jobs[GOOD]])[0].ok
            farm.devices[0].terminate()
            farm.devices[0].wait()
            faults = measure(runner, [jobs[GOOD]] * 50)
            began = time.monotonic()
            faults += measure(runner, [jobs[GOOD]])
            assert time.monotonic() - began > 1.5, "a later batch was not given its own wait"
    assert {(result.stage, result.cause) for result in faults} == {("farm", "no_device")}


def test_the_runners_own_start_is_no_wait_for_a_device(farm, jobs, monkeypatch):
    monkeypatch.setattr(rpc_client, "ready", functools.partial(time.sleep, 4))
    with runner_on(farm, wait_timeout=2) as runner:
        assert measure(runner, [jobs[GOOD]])[0].ok


def test_a_device_that_stood_still_does_not_time_a_good_candidate_out(jobs):
    with LocalFarm(1) as farm, runner_on(farm, number=3, timeout=1.5) as runner:

        def freeze():
            server = psutil.Process(busy_server(farm).pid)
            family = [server, *server.children(True)]
            for process in family:
                process.suspend()
            time.sleep(2)
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()
                time.sleep(0.05)

        thread = threading.Thread(target=freeze)
        thread.start()
        assert measure(runner, [jobs[SLEEP]])[0].ok
        thread.join()


@pytest.mark.parametrize(
    ("losses", "left", "expected"), [(1, 1, True), (2, 2, True), (2, 1, False), (3, 9, False)]
)
def test_retries_are_bounded_and_spare_the_last_device(losses, left, expected):
    assert may_retry(PendingRequest(None, {}, lost_on=["device"] * losses), 2, left) is expected


def test_a_sick_device_is_set_aside_and_tried_again_and_the_last_one_ends_the_run(jobs):
    with LocalFarm(1) as farm, runner_on(farm, wait_timeout=3.5) as runner:
        server, unlimited = psutil.Process(farm.devices[0].pid), resource.getrlimit(resource.RLIMIT_FSIZE)
        server.rlimit(resource.RLIMIT_FSIZE, (4096, unlimited[1]))
        with pytest.raises(SetupError, match=r"fails its control.*ulimit -f.*No candidate was blamed"):
            measure(runner, [jobs[GOOD]])
        (device,) = farm.status().devices
        assert device.state == "set_aside" and "File too large" in device.reason
        server.rlimit(resource.RLIMIT_FSIZE, unlimited)
        until(lambda: states(farm.port) == ["free"])
        with runner_on(farm) as later:
            assert measure(later, [jobs[GOOD]])[0].ok


def test_over_tls(jobs, tmp_path):
    _, device, client = make_certificates(tmp_path / "ours")
    with LocalFarm(1, tls=device) as farm, runner_on(farm, tls=client, enable_cpu_cache_flush=True) as runner:
        [result] = measure(runner, [jobs[GOOD]])
    assert result.ok and result.flush


def test_with_a_stock_tracker_and_both_kinds_of_device(jobs):
    with stock_tracker() as tracker:
        port = tracker.ready["port"]
        with (
            stock_device(port, "stock"),
            ours("device", "--tracker", f"{HOST}:{port}", "--key", "ours", "--port", 0),
        ):
            until(lambda: states(port) == ["free", "free"])
            assert status_of(port).tracker == "stock"
            assert [trip.hop for trip in round_trips(HOST, port)] == [None, None]
            for key in ("ours", "stock"):
                with RPCRunner(key, HOST, port) as runner:
                    good, raced, wrong = measure(runner, [jobs[GOOD], jobs[GOOD], jobs[WRONG]])
                    assert runner.confirm([jobs[WRONG], jobs[GOOD]]).standings[0].index == 1
                assert good.checked and raced.incumbent_costs and wrong.cause == "mismatch"


def test_a_stock_device_on_our_tracker(farm, jobs):
    with stock_device(farm.port, "stock"):
        until(lambda: "stock" in farm.status().queues)
        with RPCRunner("stock", HOST, farm.port, timeout=0.5, enable_cpu_cache_flush=True) as runner:
            with pytest.raises(SetupError, match="warp9"):
                measure(runner, [for_another_cpu(jobs[GOOD])])
            hang, good, crash = measure(runner, [jobs[HANG], jobs[GOOD], jobs[CRASH]])
    assert hang.error_no is MeasureErrorNo.RUN_TIMEOUT
    assert good.ok and "first argument" in good.flush
    assert (crash.error_no, crash.stage) == (MeasureErrorNo.RUNTIME_DEVICE, "run")


def test_an_empty_farm_is_named_and_a_wait_for_a_device_is_announced_once(jobs, monkeypatch, caplog):
    monkeypatch.setattr(rpc_dispatch, "_SILENT_WAIT_SECONDS", 0.5)
    with LocalFarm(0) as farm:
        with runner_on(farm, wait_timeout=0.1) as runner, pytest.raises(SetupError, match="has no devices"):
            measure(runner, [jobs[GOOD]])
        assert round_trips(farm.host, farm.port, farm.key)[0].message.startswith("No devices.")
        farm.add_device()
        with runner_on(farm, wait_timeout=3) as runner:
            assert measure(runner, [jobs[GOOD]])[0].ok
            farm.devices[0].terminate()
            farm.devices[0].wait()
            caplog.clear()
            assert measure(runner, [jobs[GOOD]])[0].cause == "no_device"
    assert caplog.text.count("Waiting up to 3 s for a device with key 'local'") == 1


def test_a_device_of_an_older_release_is_told_to_upgrade(farm, jobs):
    with stock_device(farm.port, "old", offering=wire.OLD_DEVICES_FUNCTION):
        until(lambda: "old" in farm.status().queues)
        with RPCRunner("old", HOST, farm.port) as runner, pytest.raises(SetupError, match="Upgrade it"):
            measure(runner, [jobs[GOOD]])


@pytest.mark.skipif("avx2" not in cpu.here(), reason="needs an x86-64 CPU beyond level 2")
def test_a_device_can_stand_for_an_older_cpu():
    with LocalFarm(1, device_arguments=["--isa", "x86-64-v2"]) as farm, runner_on(farm) as runner:
        device = runner.describe()
    assert set(device.cpu_features) == set(cpu.of_level("x86-64-v2")) and device.model != cpu.model()
    assert default_for("c", device) == {"kind": "c", "mcpu": "x86-64-v2"}
    plain_arm = msgspec.structs.replace(device, machine="aarch64", cpu_features=())
    assert default_for("llvm", plain_arm)["mtriple"] == "aarch64-linux-gnu"
