"""Several kinds of device in one run and one log."""

import pytest

from rig import write
from support import cli_json
from tunefarm import LocalFarm, Log, RPCRunner, export, tune
from tunefarm.report.html import write_report

SOURCE = """
    #include <stdlib.h>
    void run(const float *x, float *y) {
      int wait[2][3] = {{2, 3, 20}, {20, 3, 2}};
      for (volatile int i = 0, end = 3000 * wait[getenv("IS_OLD") != 0][KERNEL]; i < end; i++) {}
      for (int i = 0; i < 64; i++) y[i] = 2 * x[i];
    }"""
WORKLOAD = """
    import numpy as np
    from tunefarm import CKernel, Space, Workload
    inputs = lambda rng: [rng.random(64, "float32"), np.empty(64, "float32")]
    workload = Workload("w", CKernel("k.c"), Space({"KERNEL": [0, 1, 2]}), inputs,
                        reference=lambda x, y: [2 * x])"""


@pytest.fixture(scope="module")
def farm():
    with LocalFarm(1, "new") as farm, pytest.MonkeyPatch.context() as patch:
        patch.setenv("IS_OLD", "1")
        farm.key = "old"
        farm.add_device()
        patch.undo()
        yield farm


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "k.c", SOURCE)
    return write(tmp_path / "w.py", WORKLOAD)


def test_each_kind_gets_its_winner_and_all_get_a_compromise(farm, path, tmp_path):
    found = cli_json("tune", path, "--tracker", farm.address, "--key", "new,old", cwd=tmp_path)
    assert [(each["device"]["key"], each["best"]["config"]["KERNEL"]) for each in found["results"]] == [
        ("new", 0),
        ("old", 2),
    ]
    assert found["compromise"]["config"] == {"KERNEL": 1}
    log = Log(tmp_path / "w.jsonl")
    assert sum(1 for _ in log.trials()) == 6
    assert export(log, tmp_path / "k.so", key="old").config == {"KERNEL": 2}
    write_report(log, tmp_path / "r.html")
    assert "KERNEL=1" in (tmp_path / "r.html").read_text().partition("One for all")[2][:200]


def test_an_absent_kind_holds_up_no_other_and_the_same_call_resumes(farm, path, tmp_path):
    def tuned(*keys):
        runners = [RPCRunner(key, farm.host, farm.port, wait_timeout=0.5) for key in keys]
        with runners[0], runners[1]:
            return tune(path, runner=runners, log=tmp_path / "log").results

    absent, present = tuned("gone", "new")
    assert absent.best is None and "gone" in absent.diagnosis and present.best.confirmed
    first = [each.result.timestamp for each in Log(tmp_path / "log").trials()]
    assert [each.trials for each in tuned("old", "new")] == [3, 3]
    assert [each.result.timestamp for each in Log(tmp_path / "log").trials()][:3] == first
