"""Export, load, measure again and repro, on logs from real tuning runs."""

import hashlib
import json
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from support import ROOT, cli_json, run_cli
from tunefarm import InputError, LocalBuilder, LocalRunner, Log, TunefarmError
from tunefarm.apply.export import Export, export, load_best
from tunefarm.apply.remeasure import choose, remeasure
from tunefarm.apply.repro import find_record
from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.pool import Worker
from tunefarm.records.convert import convert
from tunefarm.search.tuning import tune
from tunefarm.support import cpu

C_SOURCE = """
#include <stdio.h>
#include <stdlib.h>
#if STEP == 3
#error the first complaint
#include "complaints.h"
#endif
void run(float *x, float *y, int n) {
  if (STEP == 5) { fprintf(stderr, "last words\\n"); abort(); }
  for (int i = 0; i < n; i += STEP) for (int j = i; j < i + STEP; j++) y[j] = 2 * x[j];
}
"""
C_WORKLOAD = """
import numpy as np
from tunefarm import CKernel, Space, Workload
def inputs(rng, n=256):
    return [rng.random(n, dtype="float32"), np.empty(n, "float32"), np.int32(n)]
space = Space({"STEP": [1, 3, 4, 5]})
workload = Workload("double", CKernel("double.c"), space, inputs, [1], lambda x, y, n: [2 * x])
"""
PYTHON_WORKLOAD = """
from tunefarm import PythonKernel, Space, Workload
kernel = PythonKernel(lambda times: lambda x: sum([x] * times) * (2 / times))
space = Space({"times": [1, 400]})
workload = Workload("twice", kernel, space, lambda rng: [rng.random(8)], reference=lambda x: [2 * x])
"""
WITHOUT_TUNEFARM = """
import ctypes, sys
sys.modules["tunefarm"] = sys.modules["torch"] = None
import numpy as np, tvm
from tvm.s_tir import meta_schedule as ms
a, b = np.random.default_rng(1).random((2, 32, 32), "float32")
tensors = [tvm.runtime.tensor(each) for each in (a, b, np.zeros_like(a))]
tvm.runtime.load_module("matmul.so")["main"](*tensors)
np.testing.assert_allclose(tensors[2].numpy(), a @ b, rtol=1e-4)

x, y = np.arange(256, dtype="float32"), np.zeros(256, "float32")
ctypes.CDLL("./double.so").run(ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data), 256)
assert (y == 2 * x).all()

database = ms.database.JSONDatabase(work_dir="database")
record = database.get_all_tuning_records()[0]
schedule = ms.tir_integration.compile_tir(database, record.workload.mod, record.target)
tensors[2] = tvm.runtime.tensor(np.zeros_like(a))
tvm.tirx.build(schedule.mod, record.target)["main"](*tensors)
np.testing.assert_allclose(tensors[2].numpy(), a @ b, rtol=1e-4)
print("\\n".join(schedule.trace.as_python()))
"""


@pytest.fixture(scope="module")
def matmul_log(nothing_left_behind, tmp_path_factory):
    log = tmp_path_factory.mktemp("matmul") / "log.jsonl"
    with Worker(preload=COMPILER_PRELOAD, env=WORKER_ENVIRONMENT) as keeps_tvm_loaded:
        keeps_tvm_loaded.start()
        tune("matmul", sizes={"n": 32}, trials=6, strategy="metaschedule", log=log)
        yield log


@pytest.fixture(scope="module")
def c_log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    (folder / "double.c").write_text(C_SOURCE)
    (folder / "complaints.h").write_text("".join(f"#error complaint {number}\n" for number in range(100)))
    (folder / "double.py").write_text(C_WORKLOAD)
    tune(folder / "double.py", trials=4, strategy="random", log=folder / "log.jsonl")
    return folder / "log.jsonl"


def edited(log, path, old, new):
    assert old in log.read_text()
    path.write_text(log.read_text().replace(old, new))
    return path


def id_of(log, step):
    return next(trial.id for trial in Log(log).trials() if trial.config == {"STEP": step})


def test_exports_and_a_converted_database_work_without_tunefarm(matmul_log, c_log, tmp_path):
    matmul = export(matmul_log, tmp_path / "matmul.so")
    double = cli_json("export", c_log, "-o", tmp_path / "double.so")
    assert double == json.loads((tmp_path / "double.so.json").read_text())
    assert double["sha256"] == hashlib.sha256((tmp_path / "double.so").read_bytes()).hexdigest()
    assert f"-DSTEP={Log(c_log).best().trial.config['STEP']}" in double["recipe"]["flags"]
    assert (matmul.id, matmul.confirmed, matmul.checked) == (Log(matmul_log).best().trial.id, True, True)
    convert(Log(matmul_log), tmp_path / "database", "metaschedule")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TUNEFARM], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == matmul.recipe["schedule"]


@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or "avx" not in cpu.here(), reason="it needs qemu-user and AVX"
)
def test_a_portable_export_serves_an_older_cpu(matmul_log, c_log, tmp_path):
    (tmp_path / "main.c").write_text("""#include <stdio.h>
        #include "matmul.h"
        #include "twice.h"
        float a[1024], b[1024], c[1024];
        int main(void) {
          for (int i = 0; i < 1024; i++) a[i] = 3;
          int code = twice_run(a, b, 256);
          for (int i = 256; i < 1024; i++) b[i] = b[i - 256];
          if (code) return puts(twice_error(code)), 0;
          if ((code = matmul_run(a, b, c))) return puts(matmul_error(code)), 0;
          printf("%g", c[1023]);
        }""")

    def printed(matmul, twice):
        export(matmul_log, tmp_path / "matmul.so", portable=matmul)
        export(c_log, tmp_path / "twice.so", portable=twice)
        subprocess.run(["cc", "main.c", "./matmul.so", "./twice.so"], cwd=tmp_path, check=True)
        return subprocess.check_output(["qemu-x86_64", "-cpu", "Nehalem", "./a.out"], cwd=tmp_path, text=True)

    assert "This CPU lacks a" in printed(False, False)
    assert printed(True, True) == "576" == subprocess.check_output(["./a.out"], cwd=tmp_path, text=True)


def test_the_sample_description_is_read():
    sample = msgspec.json.decode((ROOT / "tests/python/samples/export-v1.json").read_bytes(), type=Export)
    assert (sample.version, sample.arguments[2].shape) == (1, None)


def test_export_replaces_nothing_unasked_and_leaves_nothing_when_it_fails(c_log, tmp_path):
    with pytest.raises(InputError, match="also an input"):
        export(c_log, c_log, force=True)
    (tmp_path / "k.so").write_text("mine")
    with pytest.raises(InputError, match="--force"):
        export(c_log, tmp_path / "k.so")
    with pytest.raises(InputError, match="has no workload"):
        export(c_log, tmp_path / "k.so", target="cuda", force=True)
    with pytest.raises(TunefarmError, match="Cannot find"):
        export(c_log, tmp_path / "k.so", cross_compiler="no-such-cc", force=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("k.so", "mine")]


@pytest.mark.parametrize("name", ["double.py", "double.c", "complaints.h"])
def test_export_never_replaces_a_source_under_any_name(c_log, tmp_path, name):
    source = c_log.with_name(name)
    before = source.read_bytes()
    with pytest.raises(InputError, match="also an input" if ".h" in name else "writes a shared library"):
        export(c_log, source, force=True)
    for alias in ("a.so", "b.so.json"):
        (tmp_path / alias).symlink_to(source)
        with pytest.raises(InputError, match="also an input"):
            export(c_log, tmp_path / alias.removesuffix(".json"), force=True)
    assert source.read_bytes() == before


def test_a_workload_file_that_moved_or_changed_is_named(c_log, tmp_path):
    moved = edited(c_log, tmp_path / "log.jsonl", "double.py", "gone.py")
    assert export(moved, tmp_path / "from_the_log.so").checked
    copy = shutil.copytree(c_log.parent, tmp_path / "copy")
    assert export(moved, tmp_path / "k.so", workload_file=copy / "double.py").kind == "c"
    (copy / "double.c").write_text(C_SOURCE.replace("2 *", "3 *"))
    with pytest.raises(InputError, match="is not what was tuned"):
        load_best(moved, workload_file=copy / "double.py")


def test_a_loaded_kernel_takes_any_array_of_the_right_shape(matmul_log):
    kernel = load_best(matmul_log, "matmul", "llvm")
    a = np.random.default_rng(0).random(32 * 32 + 1, "float32")[1:].reshape(32, 32)
    b = np.broadcast_to(np.arange(32, dtype="float32"), (32, 32))
    c = np.zeros((32, 32), "float32").T
    kernel(a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-4)
    for wrong, message in [
        ((a, b), "takes 3"),
        ((a, b[:8], c), r"not float32\[8, 32\]"),
        ((a, a, b), "read-only"),
    ]:
        with pytest.raises(InputError, match=message):
            kernel(*wrong)


def test_c_and_python_winners_load(c_log, tmp_path):
    x, y = np.arange(256, dtype="float32"), np.zeros(256, "float32")
    load_best(c_log)(x, y, np.int32(256))
    assert (y == 2 * x).all()
    (tmp_path / "twice.py").write_text(PYTHON_WORKLOAD)
    tune(tmp_path / "twice.py", trials=2, strategy="random", log=tmp_path / "log.jsonl")
    np.testing.assert_allclose(load_best(tmp_path / "log.jsonl")(x), y)
    with pytest.raises(InputError, match="has no library"):
        export(tmp_path / "log.jsonl", tmp_path / "k.so")


def test_another_machines_winner_is_not_loaded(matmul_log, tmp_path):
    foreign = edited(
        matmul_log, tmp_path / "log.jsonl", '"kind":"llvm"', '"kind":"llvm","mtriple":"s390x-linux"'
    )
    with pytest.raises(InputError, match="tuned for s390x"):
        load_best(foreign)


def test_tir_is_measured_again_with_no_workload_file(matmul_log, tmp_path, caplog):
    log = edited(matmul_log, tmp_path / "log.jsonl", '"source":"matmul"', '"source":"/gone/matmul.py"')
    (records,) = choose(log, 3)
    with LocalBuilder() as builder, LocalRunner() as runner:
        rows = remeasure(records, builder, runner).records
    assert [(row.id, row.recorded_seconds) for row in rows] == [
        (each.trial.id, each.seconds) for each in records
    ]
    assert all(row.checked and row.interval[0] <= row.present_seconds <= row.interval[1] for row in rows)
    assert sum(row.winner for row in rows) == 1
    assert "checked against the program in the log" in caplog.text


def test_remeasure_shows_recorded_against_present(c_log):
    lines = run_cli("remeasure", c_log, "--top", 5).stdout.strip().splitlines()
    assert lines[1].split()[:4] == ["line", "recorded", "present", "ratio"]
    assert len(lines) == 4 and "fastest" in "".join(lines)
    assert "needs --key" in run_cli("remeasure", c_log, "--tracker", "127.0.0.1:1", expect=2).stderr


def test_logs_that_cannot_be_built_again_say_why(matmul_log, tmp_path):
    (info,) = Log(matmul_log).workloads()
    with pytest.raises(InputError, match="cannot load the program"):
        load_best(edited(matmul_log, tmp_path / "old.jsonl", info.module[1], "AAAA"))
    (tmp_path / "autotvm.log").write_text(
        '{"input": ["llvm", "dense", [], {}], "config": {"index": 1, "code_hash": null, "entity": []}, '
        '"result": [[0.001], 0, 1.0, 1.0], "version": 0.2}\n'
    )
    with pytest.raises(InputError, match="cannot be built again"):
        load_best(tmp_path / "autotvm.log")


def test_repro_shows_all_the_compilers_output(c_log):
    done = run_cli("repro", c_log, id_of(c_log, 3), "--json", expect=1)
    assert "complaint 0" in done.stderr and "complaint 99" in done.stderr
    assert json.loads(done.stdout)["reproduced"]


def test_repro_shows_the_kernels_last_words(c_log):
    done = run_cli("repro", c_log, find_record(Log(c_log), id_of(c_log, 5)[:10]).line, expect=1)
    assert "last words" in done.stderr and "-DSTEP=5" in done.stderr
    assert done.stdout.count("SIGABRT") == 2


def test_repro_runs_the_winner_where_nothing_failed(matmul_log):
    report = cli_json("repro", matmul_log)
    assert (report["id"], report["present"]["checked"]) == (Log(matmul_log).best().trial.id, True)


def test_records_are_found_or_the_error_says_how(c_log):
    assert not find_record(Log(c_log)).trial.result.ok
    for wrong in ("1", "999", "zz"):
        with pytest.raises(InputError, match="has no record"):
            find_record(Log(c_log), wrong)
