import math
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig import write
from tunefarm.device import cores
from tunefarm.protocol.requests import Problem, mismatch
from tunefarm.support.errors import InputError


@given(st.sets(st.integers(0, 300), min_size=1))
def test_a_list_of_cores_reads_back(chosen):
    assert cores.parse_cores(", ".join(map(str, chosen))) == sorted(chosen)


@pytest.mark.parametrize("text", ["", "a", "3-1", "1,,2", "-1", "0-99999999999"])
def test_a_bad_list_of_cores_is_refused(text):
    with pytest.raises(InputError, match="0-3,8"):
        cores.parse_cores(text)


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/seen/from/the/host", {"cpu.max": "50000 100000"}, 0.5),
        (
            "4:cpuset:/x\n3:cpu,cpuacct:/x",
            {"cpu,cpuacct/x/cpu.cfs_quota_us": "300", "cpu,cpuacct/x/cpu.cfs_period_us": "100"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_quota(tmp_path, membership, files, quota):
    for name, text in files.items():
        write(tmp_path / name, text + "\n")
    assert cores.quota_cores(tmp_path, write(tmp_path / "membership", membership)) == quota


@pytest.fixture
def six_cores_with_smt(tmp_path, monkeypatch):
    for cpu in range(12):
        write(tmp_path / f"cpu{cpu}/topology/thread_siblings_list", f"{cpu % 6},{cpu % 6 + 6}\n")
    monkeypatch.setattr(cores, "CPU_ROOT", tmp_path)
    monkeypatch.setattr(cores, "quota_cores", lambda: math.inf)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))
    cores.siblings.cache_clear()
    yield
    cores.siblings.cache_clear()


def test_builds_keep_off_the_siblings_of_timing_cores(six_cores_with_smt):
    assert cores.split_cores(2) == ([0, 1, 2, 3, 6, 7, 8, 9], [4, 5])
    assert cores.split_cores(4) == (list(range(12)), list(range(12)))


def test_a_quota_is_spent_on_separate_physical_cores(six_cores_with_smt, monkeypatch):
    monkeypatch.setattr(cores, "quota_cores", lambda: 2.5)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 6, 7})
    assert cores.usable_cores() == [0, 7]


def test_a_lease_covers_the_sibling(six_cores_with_smt):
    with (
        cores.CoreLease([1]),
        cores.CoreLease([7], wait_seconds=0) as sibling,
        cores.CoreLease([7, 2], 1) as other,
    ):
        assert (sibling.granted, other.granted, other.cores) == (False, True, [2])
    with cores.CoreLease([0, 1, 6, 7], 3) as lease:
        assert lease.cores == [0, 1, 6]


def test_builds_share_a_core_and_shut_out_timing(monkeypatch, tmp_path):
    monkeypatch.setenv("TUNEFARM_LOCK_DIR", str(tmp_path / "not yet made"))
    with cores.CoreLease([0], shared=True), cores.CoreLease([0], shared=True, wait_seconds=0) as second:
        assert second.granted
        with cores.CoreLease([0], wait_seconds=0.01) as timing:
            assert (timing.granted, timing.cores) == (False, [0])


def test_a_lease_binds_other_processes_and_ends_with_its_holder():
    hold = "from tunefarm.device.cores import *; CoreLease([0]).__enter__(); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        with cores.CoreLease([0], wait_seconds=0.02) as lease:
            assert not lease.granted
        holder.kill()
    with cores.CoreLease([0], wait_seconds=0) as lease:
        assert lease.granted


def test_a_wrong_device_is_named():
    problem = Problem(key="", arguments=(), machine="x86_64", cpu_features=("avx2", "avx512f"))
    assert "aarch64-linux-gnu" in mismatch(problem, "pi", "aarch64", [])
    assert "avx512f, which old lacks" in mismatch(problem, "old", "x86_64", ["avx2"])
    assert mismatch(problem, "new", "x86_64", ["avx2", "avx512f", "fma"]) is None


@pytest.mark.parametrize(
    "files",
    [
        {"../../cpu_atom/cpus": "4-7"},
        {f"cpu{cpu}/cpu_capacity": "446" for cpu in range(4, 8)},
        {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu},{cpu + 8}" for cpu in range(4)},
    ],
    ids=["intel", "arm", "smt only"],
)
def test_timing_prefers_performance_cores(six_cores_with_smt, tmp_path, monkeypatch, files):
    (root := tmp_path / "devices/system/cpu").mkdir(parents=True)
    for name, text in files.items():
        write(root / name, text)
    monkeypatch.setattr(cores, "CPU_ROOT", root)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert cores.split_cores(2)[1] == [2, 3]


def test_runs_under_a_quota_spread_over_the_cores(six_cores_with_smt, monkeypatch):
    monkeypatch.setattr(cores, "quota_cores", lambda: 2.0)
    used = set()
    for seed in range(20):
        monkeypatch.setattr(cores, "_QUOTA_SEED", seed)
        used.update(cores.usable_cores())
    assert used == set(range(6))


@pytest.mark.skipif(len(cores.physical_cores(cores.usable_cores())) < 2, reason="needs two cores")
def test_builds_get_cores_that_are_never_all_free_at_once():
    first, second = cores.physical_cores(cores.usable_cores())[:2]
    build = cores.CoreLease([first, second], shared=True, wait_seconds=0)
    with cores.CoreLease([first]):
        assert not build._try()
    with cores.CoreLease([second], wait_seconds=0) as timing, build:
        assert build.granted and not timing.granted
