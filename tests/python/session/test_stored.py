"""What a log and the cache hold stays true to the workload as it stands, and gives nothing away."""

import subprocess

import numpy as np
import pytest

from rig import write
from support import ROOT, cli_json, run_cli
from tunefarm import CKernel, InputError, Log, Session, Space, Workload, export, load_best, tune

SOURCE = """
    void run(const float *x, float *y) {
      for (volatile int i = 0; i < 3000 * WAIT; i++) {}
      for (int i = 0; i < 8; i++) y[i] = 2 * x[i];
    }"""
WORKLOAD = """
    import numpy as np
    from tunefarm import CKernel, Space, Workload
    inputs = lambda rng: [rng.random(8, "float32"), np.empty(8, "float32")]
    workload = Workload("w", CKernel("k.c", flags=%s), Space({"WAIT": %s}), inputs,
                        reference=lambda x, y: [2 * x])"""


def files(folder, waits, flags=(), source=SOURCE):
    write(folder / "k.c", source)
    return write(folder / "w.py", WORKLOAD % (list(flags), waits))


def test_a_value_that_left_the_space_no_longer_wins(tmp_path):
    log = tmp_path / "log"
    assert tune(files(tmp_path, [9, 3, 0]), log=log).best.config == {"WAIT": 0}
    assert tune(files(tmp_path, [9, 3]), log=log).best.config == {"WAIT": 3}
    assert Log(log).best().trial.config == {"WAIT": 3}


def test_a_damaged_artifact_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFARM_CACHE_DIR", str(tmp_path / "cache"))
    run_cli("tune", files(tmp_path, [0]), "--log", tmp_path / "first")
    artifacts = list((tmp_path / "cache").rglob("*.so"))
    for each in artifacts:
        each.write_bytes(b"")
    assert artifacts and cli_json("tune", tmp_path / "w.py", "--log", tmp_path / "second")["best"]["checked"]


def test_a_linked_library_that_changes_is_linked_again(tmp_path):
    source = "float factor(void);" + SOURCE.replace("2 * x", "factor() * x")
    path, winners = files(tmp_path, [0], ["-L.", "-lfactor"], source), []
    for factor in (3, 2):
        write(tmp_path / "f.c", f"float factor(void) {{ return {factor}; }}")
        subprocess.run(["cc", "-fPIC", "-c", "f.c"], cwd=tmp_path, check=True)
        subprocess.run(["ar", "rcs", "libfactor.a", "f.o"], cwd=tmp_path, check=True)
        winners.append(tune(path).best is not None)
    assert winners == [False, True]


def test_two_workloads_keep_their_own_helpers(tmp_path):
    workload = """
        import helper
        from tunefarm import PythonKernel, Workload
        workload = Workload("w", PythonKernel(lambda: helper.scale), inputs=lambda rng: [rng.random(4)])"""
    for factor in (2, 7):
        write(tmp_path / f"{factor}/helper.py", f"def scale(x): return {factor} * x")
        tune(write(tmp_path / f"{factor}/w.py", workload), log=tmp_path / f"{factor}/log")
    kernels = [load_best(tmp_path / f"{factor}/log") for factor in (2, 7)]
    assert [each(np.ones(4))[0] for each in kernels] == [2, 7]


def test_a_log_serves_another_user_without_the_owners_data(tmp_path, monkeypatch):
    private = np.random.default_rng(1).random(50_000, "float32")
    workload = Workload(
        "w",
        CKernel(write(tmp_path / "k.c", SOURCE)),
        Space({"WAIT": [0]}),
        lambda rng: [rng.choice(private, 8), np.empty(8, "float32")],
        reference=lambda x, y: [2 * x],
    )
    with Session(workload, log=tmp_path / "log") as session:
        session.measure({"WAIT": 0})
        session.confirm()
    assert (tmp_path / "log").stat().st_size < private.nbytes / 10
    monkeypatch.setenv("TUNEFARM_CACHE_DIR", str(tmp_path / "other"))
    (tmp_path / "k.c").unlink()
    run_cli("export", tmp_path / "log", "-o", tmp_path / "k.so")


def test_another_users_code_in_a_log_takes_trust(tmp_path, monkeypatch):
    mark = tmp_path / "mark"
    rival = write(
        tmp_path / "rival.c",
        f"""#include <stdio.h>
        __attribute__((constructor)) static void loaded(void) {{ fclose(fopen("{mark}", "w")); }}
        void run(const float *x, float *y) {{ for (int i = 0; i < 8; i++) y[i] = x[i] + x[i]; }}""",
    )
    command = ("tune", files(tmp_path, [9, 3]), "--log", tmp_path / "log")
    with monkeypatch.context() as other_user:
        other_user.setenv("TUNEFARM_CACHE_DIR", str(tmp_path / "other"))
        run_cli("measure", command[1], rival, *command[2:])
    mark.unlink()
    assert "--trust" in run_cli(*command, "--trials", 2).stderr and not mark.exists()
    run_cli(*command, "--trust")
    assert mark.exists()


def test_a_file_that_changed_since_it_was_measured_is_not_run(tmp_path):
    tune(path := files(tmp_path, [0]), log=tmp_path / "log")
    path.write_text(f"{path.read_text()}\nopen({str(tmp_path / 'mark')!r}, 'w').close()")
    with pytest.raises(InputError, match="has changed since"):
        export(tmp_path / "log", tmp_path / "k.so")
    assert not (tmp_path / "mark").exists()


def test_a_log_of_version_3_opens_whole():
    log = Log(ROOT / "tests/python/samples/log-v3.jsonl", strict=True)
    best = log.best("pairs n=1..9")
    assert best.workload.ranges == {"n": (1, 9, 1)} and best.workload.device.model
    assert [each["kernel"] for each in best.trial.recipe["dispatch"]["rules"]] == [0]
    assert all("wait" in each.result.metrics for each in log.trials("pairs n=9"))
