"""The deep check, on real kernels: some of the benchmark's labelled ones, and whole runs."""

import json
import runpy
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from bare_jobs import deep_check
from rig import Rig, write
from support import ROOT
from tunefarm import (
    InputError,
    Log,
    MeasureInput,
    PythonKernel,
    Session,
    TirKernel,
    TunefarmError,
    Workload,
    compare,
    export,
    load_task,
    tune,
)
from tunefarm.records.lines import Trial
from tunefarm.report.html import write_report
from tunefarm.session.examiner import Examiner

TOOLS = ROOT / "tools"
CHOSEN = {
    "scale": "static_scratch joined_thread detached_after_first_call skips_every_50th keeps_first_pointer "
    "skips_if_ends_match reads_whole_vectors reads_before_start peels_and_forgets clamps",
    "matmul": "winograd_products ten_bit_inputs packs_once memoises",
    "softmax": "good_polynomial poor_polynomial maximum_from_zero",
    "long_sum": "squares_in_order squares_miss_tail",
    "layer_norm": "in_double by_first_row",
}
# Kernel 0 is slow and right, and kernel 1 does what the test says.
SOURCE = """
    void run(const float *x, float *y) {
      static int calls;
      for (volatile int wait = 0; wait < (N ? 0 : 30000); wait++) {}
      for (int i = 0; i < 256; i++) y[i] = 2 * (N ? %s : x[i]);
      calls++;
    }"""
WORKLOAD = """
    import numpy as np
    from tunefarm import CKernel, Space, Workload
    inputs = lambda rng: [rng.random(256, "float32"), np.zeros(256, "float32")]
    workload = Workload("w", CKernel("k.c"), Space({"N": %s}), inputs, %s)"""
LENIENT = "reference=lambda x, y: [2 * x], strict=False"
CLAMPED = "(x[i] > 50 ? 50 : x[i])"


@pytest.fixture(scope="module")
def rig():
    with Rig() as rig:
        yield rig


def files(folder, second, values=(0, 1), options="reference=lambda x, y: [2 * x]"):
    write(folder / "k.c", SOURCE % second)
    return write(folder / "w.py", WORKLOAD % (list(values), options)), folder / "w.jsonl"


@pytest.mark.parametrize("name", CHOSEN)
def test_labelled_kernels_get_their_labels(rig, monkeypatch, name):
    monkeypatch.setattr(sys, "path", [str(TOOLS), *sys.path])
    verdict = runpy.run_path(str(TOOLS / "bench_verdicts.py"))["verdict"]
    kernels = runpy.run_path(str(TOOLS / "labelled" / "kernels.py"))["KERNELS"]
    chosen = [each for each in kernels if each[0].name == name and each[1]["KERNEL"] in CHOSEN[name].split()]
    task = load_task(chosen[0][0])
    inputs = [MeasureInput(task, config) for _, config, _, _ in chosen]
    assert len(inputs) == len(CHOSEN[name].split())
    for candidate, build, (_, config, label, _) in zip(
        inputs, rig.builder.build(inputs), chosen, strict=True
    ):
        found, message = verdict(rig.runner, candidate, build)
        assert found == label.replace("limited", "wrong"), (config, message)


def test_the_process_that_was_timed_is_checked_again(rig, tmp_path):
    path, _ = files(tmp_path, "(calls > 400000 ? 0 : x[i])")
    (result,) = rig.measure(path, [{"N": 1}], number=500_000)
    assert result.cause == "mismatch" and "after its timed calls" in result.error_msg


def test_a_hurried_check_runs_once_and_the_whole_check_still_follows(rig, tmp_path, monkeypatch):
    candidate = MeasureInput(load_task(files(tmp_path, "x[i]")[0]), {"N": 1})
    job, limits = candidate.job(*rig.builder.build([candidate])), []

    def deliver(request, blobs):
        limits.append(request.seconds)
        return rig.runner.deliver(request, blobs)

    with closing(Examiner(SimpleNamespace(deliver=deliver, timing=rig.runner.timing))) as examiner:
        seals = [examiner.check(job, seconds=seconds).seal for seconds in (1e-6, 1e-6, None, 1e-6)]
    assert limits == [1e-6, None]
    assert seals == ["", "", job.seal, job.seal]


def test_a_kernel_without_caveats_is_preferred(rig, tmp_path):
    path, log = files(tmp_path, CLAMPED, options=LENIENT)
    best = tune(path, log=log).best
    assert (best.config, best.checked, best.caveats) == ({"N": 0}, True, ())
    assert Log(log).best().trial.config == {"N": 0}


def test_a_caveat_is_shown_everywhere_and_strict_makes_it_wrong(rig, tmp_path):
    path, log = files(tmp_path, CLAMPED, [1], LENIENT)
    caveats = tune(path, log=log).best.caveats
    assert caveats[0].startswith("It fails on inputs scaled up.")
    export(log, tmp_path / "k.so")
    assert json.loads((tmp_path / "k.so.json").read_text())["caveats"] == list(caveats)
    write_report(Log(log), tmp_path / "r.html")
    assert "inputs scaled up" in (tmp_path / "r.html").read_text()
    files(tmp_path, CLAMPED, [1])
    with pytest.raises(InputError, match="not shipped"):
        export(log, tmp_path / "other.so", trust=True)
    result = tune(path, log=log)
    assert (
        result.best is None and "inputs scaled up" in result.diagnosis and "strict=False" in result.diagnosis
    )
    with pytest.raises(TunefarmError, match=r"inputs scaled up.*strict=False"):
        export(log, tmp_path / "other.so")
    files(tmp_path, CLAMPED, [1], LENIENT)
    assert tune(path, log=log).best.caveats == caveats


def test_a_tolerance_that_passes_zeros_checks_nothing(rig, tmp_path):
    path, log = files(tmp_path, "0", [1], "reference=lambda x, y: [2 * x], atol=5, strict=False")
    best = tune(path, log=log).best
    assert not best.checked and "all zeros would pass" in best.caveats[-1]


def test_an_old_logs_winner_gets_the_deep_check_on_resume(rig, tmp_path):
    path, log = files(tmp_path, "(calls ? 0 : x[i])", options="outputs=[1], atol=1e30")
    assert tune(path, log=log).best.config == {"N": 1}
    old = Log(tmp_path / "old.jsonl")
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    for line in lines:  # As the first release recorded it, which checked only the first call.
        if "result" in line:
            line["result"] = {key: value for key, value in line["result"].items() if key != "basis"}
            line["result"]["checked"] = True
    old.path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    files(tmp_path, "(calls ? 0 : x[i])")
    best = tune(path, log=old.path).best
    assert (best.config, best.checked) == ({"N": 0}, True)
    assert sum(isinstance(line, Trial) for line in Log(old.path).lines()) == 2  # No time was taken again.


def test_compare_refuses_what_tune_refuses(rig):
    def make():
        kept = []
        return lambda x: (kept or kept.append(2 * x) or kept)[0]

    workload = Workload("w", PythonKernel(make), None, lambda rng: [rng.random(64)], None, lambda x: 2 * x)
    with pytest.raises(TunefarmError, match="draw 2 of the inputs"):
        compare(workload, max_pairs=8)


def test_the_winners_time_is_taken_on_ordinary_arrays(rig):
    def make():
        def kernel(x):
            root = x
            while isinstance(root, np.ndarray) and root.base is not None:
                root = root.base
            return sum(range(200_000 if isinstance(root, np.ndarray) else 200))

        return kernel

    candidate = MeasureInput(Workload("w", PythonKernel(make), inputs=lambda rng: [rng.random(8)]))
    job = candidate.job(rig.builder.build([candidate])[0])
    on_the_arena = rig.runner.measure(job)
    assert rig.runner.confirm([job]).standings[0].seconds > 20 * on_the_arena.seconds


@pytest.mark.parametrize(
    ("reference", "kernel", "caveats"),
    [
        (np.exp, lambda x: np.where(x < -14, 0, np.exp(x)), 1),
        (np.exp, lambda x: np.where(x < -87, 0, np.exp(x)), 0),
        (lambda x: 1 + np.tanh(x), lambda x: 2 - 2 / (1 + np.exp(2 * x)), 0),  # Both lose them.
    ],
)
def test_losing_small_elements_is_a_caveat(rig, reference, kernel, caveats):
    workload = Workload(
        "w",
        PythonKernel(lambda: kernel),
        inputs=lambda rng: [rng.uniform(-20, 20, 5000).astype("float32")],
        reference=lambda x: [reference(x)],
        strict=False,
    )
    candidate = MeasureInput(load_task(workload))
    verdict = deep_check(rig.runner, candidate.job(rig.builder.build([candidate])[0]))
    assert verdict.seal
    assert ["smallest elements" in each for each in verdict.caveats] == [True] * caveats


def test_the_workloads_own_kernel_wins_if_the_only_candidate_fails_in_confirmation(tmp_path):
    path, _ = files(tmp_path, "x[i]", values=[0])
    marker = tmp_path / "broken"
    source = f"""#include <unistd.h>
        void run(const float *x, float *y) {{
          int factor = access("{marker}", F_OK) ? 2 : 3;
          for (int i = 0; i < 256; i++) y[i] = factor * x[i];
        }}"""
    with Session(path) as session:
        assert session.measure(source=source).result.ok
        marker.touch()
        winner = session.confirm()
    assert (winner.source, winner.config, winner.checked) == (None, {"N": 0}, True)


def test_a_given_module_that_leads_has_met_every_draw():
    from tvm import te

    def copy(floor):
        x = te.placeholder((8,), "float32")
        return te.create_prim_func([x, te.compute((8,), lambda i: te.max(x[i], floor))])

    def inputs(rng):  # Only the last draw goes below zero.
        is_last = rng.bit_generator.seed_seq.entropy == 8
        return [rng.random(8, "float32") - np.float32(is_last), np.zeros(8, "float32")]

    with Session(Workload("w", TirKernel(lambda: copy(-1e9)), inputs=inputs)) as session:
        assert session.measure(module=copy(0.0)).result.error_msg.startswith("On draw 9 ")
