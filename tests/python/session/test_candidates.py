"""Sources and modules as a Session's candidates, and all that can be done with them from the log alone."""

import linecache
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rig import EXAMPLES, Rig, write
from service_kit import RIVALS, variant
from support import ROOT, cli_json, run_cli
from tunefarm import (
    CKernel,
    InputError,
    LocalRunner,
    Log,
    MeasureInput,
    PythonKernel,
    Session,
    Space,
    TirKernel,
    TunefarmError,
    Workload,
    export,
    load_best,
    load_task,
    tune,
)
from tunefarm.records.code import code_in

NAME = "<b>[red]fast\x1b[2J"
SCRIPT = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((%d,), "float32"), B: T.Buffer((64,), "float32")):
    for i in range(64):
        with T.sblock("B"):
            v = T.axis.spatial(64, i)
            B[v] = %s
"""
CELL = """
import time
def make(PAUSE):
    return lambda x: (time.sleep(PAUSE), 2 * x)[1]
"""


@pytest.fixture(scope="module")
def rig():
    with Rig(with_tvm=True) as rig:
        yield rig


def test_the_log_alone_serves_every_command_once_the_files_are_gone(rig, tmp_path):
    folder, log = shutil.copytree(RIVALS, tmp_path / "rivals"), tmp_path / "log.jsonl"
    write(folder / "mine/square.h", "#define SQUARE(x) ((x) * (x))")
    fast = (folder / "fast.c").read_text().replace("x[i] * x[i]", "SQUARE(x[i])")
    path = write(folder / "mine/fast.c", f'#include "square.h"\n{fast}')
    with Session(folder / "squares.py", log, builder=rig.builder) as session:
        first = session.measure(source=path, name=NAME)
        assert session.measure(source=path, name="again").result == first.result
        session.submit(source=folder / "typo.c")  # Leaving the block waits for it.
    with pytest.raises(TunefarmError, match="closed"):
        session.measure(source=folder / "crash.c")
    shutil.rmtree(folder / "mine")

    with Session(folder / "squares.py", log, builder=rig.builder) as session:
        assert session.measure(source=folder / "slow.c").result.incumbent_costs
        winner = session.confirm()
    assert (winner.id, winner.name, winner.checked) == (first.id, NAME, True)
    assert tune(folder / "squares.py", log=log, strategy="grid").best.id == first.id
    shutil.rmtree(folder)

    shown = run_cli("log", "best", log).stdout
    assert "[red]fast" in shown and "\x1b" not in shown
    run_cli("report", log, "-o", tmp_path / "report.html")
    assert "&lt;b&gt;[red]fast" in (tmp_path / "report.html").read_text()
    assert "SQUARE" in export(log, tmp_path / "k.so").recipe["code"]["headers"]["square.h"]
    (record,) = cli_json("remeasure", log, "--top", 1)["workloads"][0]["records"]
    assert (record["name"], record["checked"]) == (NAME, True)
    assert "typo.c:2:" in run_cli("repro", log, expect=1).stderr


def test_c_sources_share_the_workloads_knobs_unless_they_fix_them(rig):
    own = (EXAMPLES / "double.c").read_text()
    cxx = """#include <algorithm>
    extern "C" void run(float *x, float *y, int n) {
      std::transform(x, x + n, y, [](float v) { return 2 * v; });
    }"""
    with Session(EXAMPLES / "double.py", builder=rig.builder, runner=rig.runner) as session:
        plain = session.measure(source=own)
        assert "-DTILE=16" in plain.recipe["flags"]
        assert session.measure(source="\ufeff" + own.replace("\n", "\r\n")).id == plain.id
        assert "-DTILE=4" in session.measure({"TILE": 4}, source=own).recipe["flags"]
        assert session.measure({"TIEL": 4}, source=own).result.cause == "invalid_config"
        assert session.measure(source=f"enum {{ TILE = 8 }};\n{own}").result.checked
        assert session.measure(source=cxx).result.checked
        assert session.measure().config == {"TILE": 16}
        for mistake in ({"config": own}, {"source": b""}, {"module": own}, {"source": " " * (5 << 20)}):
            with pytest.raises(InputError):
                session.submit(**mistake)


def test_threads_that_measure_and_confirm_at_once_end_with_the_fastest(rig):
    def attempt(number):
        session.measure(source=variant("fast" if number == 3 else "slow", number), name=str(number))
        return session.confirm()

    with Session(RIVALS / "squares.py", builder=rig.builder, runner=rig.runner) as session:
        with ThreadPoolExecutor(2) as threads:
            assert all(threads.map(attempt, range(4)))
        winner = session.confirm()
    assert (winner.name, winner.confirmed) == ("3", True)


def in_a_cell(filename):
    """A workload as a notebook defines it: in no file, and under another name after each restart."""
    scope = {"__name__": "__main__"}
    linecache.cache[filename] = (len(CELL), None, CELL.splitlines(True), filename)
    exec(compile(CELL, filename, "exec"), scope)
    inputs, reference = (lambda rng: [rng.random(8)]), (lambda x: [2 * x])
    return Workload("cell", PythonKernel(scope["make"]), Space({"PAUSE": [0.002]}), inputs, None, reference)


def test_python_sources_in_a_notebook(rig, tmp_path):
    log, made = (
        tmp_path / "log.jsonl",
        "import time\ndef make(PAUSE):\n return lambda x: time.sleep(PAUSE) or x + x",
    )
    with Session(in_a_cell("/tmp/ipykernel_1/1.py"), log, builder=rig.builder, runner=rig.runner) as session:
        assert session.measure(source=made).result.checked
        assert session.measure(source="def twice(x):\n return x + x", name="fast").result.checked
        typo, raising = (
            session.measure(source=f"def run(x):\n {body}", name="mine.py").result
            for body in ("return (", "return y")
        )
        assert typo.error_msg.startswith("mine.py:2:") and typo.cause == "compile_error"
        assert "NameError" in raising.error_msg and 'mine.py", line 2' in raising.output
        assert session.confirm().name == "fast"
    assert load_task(in_a_cell("/tmp/ipykernel_2/7.py")).info.key == session.info.base
    kernel = load_best(log)
    assert (kernel.__name__, kernel(3)) == ("twice", 6)


def test_tvmscript_and_scheduled_modules(rig, tmp_path):
    import tvm

    function, log = tvm.script.from_source(SCRIPT % (64, "A[v] * 2")), tmp_path / "log.jsonl"
    schedule = tvm.s_tir.Schedule(function)
    schedule.vectorize(schedule.split(schedule.get_loops(schedule.get_sblock("B"))[0], [None, 8])[1])
    with Session(
        Workload("twice", TirKernel(function)), log, builder=rig.builder, runner=rig.runner
    ) as session:
        trial = session.measure(module=schedule)
        assert trial.result.checked
        assert {session.measure(module=each).id for each in (schedule.mod, schedule.mod["main"])} == {
            trial.id
        }
        wrong, typo, misshapen = (
            session.measure(source=SCRIPT % each, name="mine").result
            for each in [(64, "A[v] * 3"), (64, "C[v]"), (65, "A[v] * 2")]
        )
        assert wrong.cause == "mismatch" and typo.error_msg.startswith("mine:7:")
        assert "float32[65]" in misshapen.error_msg
        assert session.measure({"sketch": 0, "tiel": 1}).result.cause == "invalid_config"
        x, y = np.arange(64, dtype="float32"), np.zeros(64, "float32")
        load_best(log)(x, y)  # The module is the only success so far.
        np.testing.assert_array_equal(y, 2 * x)
        assert session.measure(source=schedule.mod.script()).result.checked


def test_workloads_that_differ_only_in_their_source_are_rivals_in_a_loop_of_ones_own(rig, tmp_path):
    def inputs(rng):
        return [rng.random(4099, "float32"), np.empty(4099, "float32"), np.int32(4099)]

    with LocalRunner() as runner, Log(tmp_path / "log.jsonl") as log:
        for name in ("slow.c", "fast.c"):
            workload = Workload("w", CKernel(RIVALS / name), None, inputs, None, lambda x, y, n: [x * x])
            batch = [MeasureInput(workload)]
            (result,) = runner.run(batch, builds := rig.builder.build(batch))
            log.append(batch[0], result, build=builds[0])
    assert result.incumbent_costs and log.best("w").trial.name == "fast.c"
    assert export(log, tmp_path / "k.so").checked


def test_a_library_named_in_the_flags_is_found_at_run_time(rig, tmp_path):
    helper = write(tmp_path / "lib, mine/help.c", "float one(void) { return 1; }")
    subprocess.run(["cc", "-shared", "-fPIC", helper, "-o", helper.with_name("libhelp.so")], check=True)
    source = write(tmp_path / "k.c", "float one(void); void run(float *y) { *y = one(); }")
    kernel = CKernel(source, flags=[f"-L{helper.parent}", "-lhelp"])
    workload = Workload("k", kernel, inputs=lambda rng: [np.empty(1, "f4")], reference=lambda y: [np.ones(1)])
    assert rig.causes(workload) == ["right"]


def test_the_stored_sample_of_code_still_rebuilds(rig):
    log = Log(ROOT / "tests/python/samples/log-v2-code.jsonl", strict=True)
    source, module = (log.best(name).trial for name in ("squares", "twice"))
    assert (source.version, source.name, code_in(module.recipe).is_module) == (2, "fast.c", True)
    if platform.machine() != "x86_64":
        pytest.skip("The sample was built for x86-64.")
    x, y = np.arange(4099, dtype="float32"), np.zeros(4099, "float32")
    load_best(log, "squares")(x, y, 4099)
    np.testing.assert_array_equal(y, x * x)
    load_best(log, "twice")(x[:64], y[:64])
    np.testing.assert_array_equal(y[:64], 2 * x[:64])
