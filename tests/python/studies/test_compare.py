import inspect
import shutil

import pytest

import tunefarm
from support import ROOT, cli_json, run_cli
from tunefarm.guest import standin
from tunefarm.records.lines import Run
from tunefarm.records.log import Log
from tunefarm.report.comparison import comparison_text
from tunefarm.studies.compare import compare, differences, verdict_of
from tunefarm.support.errors import InputError, TunefarmError
from tunefarm.timing.statistics import Estimate, median_estimate

EXAMPLES = ROOT / "configs" / "studies"


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(1.001, 1.02, "same"), (1.01, 1.1, "slower"), (0.8, 0.99, "faster"), (0.99, 1.03, "inconclusive")],
)
def test_verdicts(low, high, verdict):
    assert verdict_of(Estimate((low + high) / 2, low, high), 0.02) == verdict


def test_functions_that_differ_most_come_first():
    rows = differences({"same": 5, "gone": 9, "grew": 1}, {"same": 5, "grew": 3, "new": 4})
    assert [(row.function, row.difference) for row in rows] == [("gone", -9), ("new", 4), ("grew", 2)]


def test_each_pair_is_two_fresh_processes_in_the_log(python_workload, bare_python, tmp_path):
    note = f"open({str(tmp_path)!r} + '/pid' + str(os.getpid()), 'w').close()"
    quick = python_workload(f"{note}; time.sleep(0.001); return 2 * x", "a.py", "reference=lambda x: [x + x]")
    slow = python_workload(f"{note}; time.sleep(0.02)", "b.py")
    events, log = [], Log(tmp_path / "log.jsonl")
    found = compare(quick, slow, python_a=bare_python, python_b=bare_python, log=log, on_event=events.append)

    pairs = len(found.pair_ratios)
    assert (found.verdict, found.a.checked, found.b.checked) == ("slower", True, False)
    assert found.interval[0] <= found.ratio <= found.interval[1]
    assert "tunefarm" not in found.a.packages
    assert len(list(tmp_path.glob("pid*"))) == 2 * pairs >= 16
    assert [event["event"] for event in events] == ["start"] + ["pair"] * pairs
    assert [line.command for line in log.lines() if isinstance(line, Run)] == ["compare"]
    assert log.summary().records == 2 * pairs
    assert {(trial.run, trial.result.environment) for trial in log.trials()} == {
        (found.run, found.a.environment)
    }
    assert "B is slower than A" in comparison_text(found)


@pytest.fixture
def spin(write):
    write("spin.c", "void run(int *x) { for (volatile int i = 0; i < TURNS; i++) *x = 1; }")
    return write(
        "spin.py",
        """
        import numpy as np
        from tunefarm import CKernel, Space, Workload
        workload = Workload("spin", CKernel("spin.c"), Space({"TURNS": [50000, 500]}),
                            inputs=lambda rng: [np.zeros(1, "int32")], outputs=[0], reference=lambda x: [[1]])
        """,
    )


def test_two_configurations_of_a_c_kernel(spin):
    found = compare(spin, knobs_b={"TURNS": 500})
    assert (found.verdict, found.a.knobs, found.b.checked) == ("faster", {"TURNS": 50000}, True)
    with pytest.raises(InputError, match="Did you mean 'TURNS'"):
        compare(spin, knobs_b={"TURN": 1})


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind is not installed")
def test_a_logs_winner_runs_fewer_instructions(spin, tmp_path):
    log = tunefarm.tune(spin, strategy="grid", log=tmp_path / "log.jsonl").log
    found = compare(spin, tuned_b=log, instructions=True)
    assert found.b.knobs == {"TURNS": 500}
    assert found.a.instructions > 50 * found.b.instructions
    assert "run" in found.functions[0].function and found.functions[0].difference < 0


def test_the_example_compares_numpy_with_c(bare_python):
    sides = [EXAMPLES / "softmax.py", EXAMPLES / "softmax_c.py", "--python-a", bare_python]
    found = cli_json("compare", *sides, "--max-pairs", 8, "--size", "rows=512")
    assert found["interval"][0] <= found["ratio"] <= found["interval"][1]
    assert found["a"]["checked"] and found["b"]["checked"]


def test_the_example_settings(bare_python):
    pythons = ["--python-a", bare_python, "--python-b", bare_python, "--max-pairs", 8]
    done = run_cli("compare", "--config", EXAMPLES / "compare.toml", EXAMPLES / "softmax.py", *pythons)
    assert "n=1024 in_place=false" in done.stdout and "n=1024 in_place=true" in done.stdout


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("return 3 * x", "reference=lambda x: [2 * x]", r"is wrong at \[0\]"),
        ("1 / 0", "", r"work\.py:5: ZeroDivisionError"),
        ("os.abort()", "", "SIGABRT"),
    ],
)
def test_a_failing_side_is_named_and_logged(python_workload, bare_python, tmp_path, body, options, message):
    good, bad = python_workload("pass", "good.py"), python_workload(body, options=options)
    with pytest.raises(TunefarmError, match=f"Side B .*{message}"):
        compare(good, bad, python_a=bare_python, python_b=bare_python, log=tmp_path / "log.jsonl")
    assert [trial.result.ok for trial in Log(tmp_path / "log.jsonl").trials()] == [False]


@pytest.mark.parametrize(
    ("size", "body", "cause"),
    [
        (1 << 21, "y[:1] = 2 * x[:1]; y[2:] = 2 * x[2:]", "unwritten_output"),
        (64, "y[:] = 2 * x; x[0] = 0", "altered_input"),
        (64, "y += 2 * x", "unwritten_output"),
    ],
)
def test_a_python_kernel_is_judged_as_in_tuning(write, tmp_path, size, body, cause):
    text = f"""
        import numpy as np
        from tunefarm import PythonKernel, Workload
        def run(x, y): {body}
        workload = Workload("w", PythonKernel(lambda: run), outputs=[1], reference=lambda x, y: [2 * x],
                            inputs=lambda rng: [rng.random({size}) + 1, np.zeros({size})])
        """
    with pytest.raises(TunefarmError, match=r"Side . \(w\) failed"):
        compare(write("w.py", text), log=tmp_path / "log.jsonl")
    assert [trial.result.cause for trial in Log(tmp_path / "log.jsonl").trials()] == [cause]


@pytest.mark.parametrize("max_pairs", [8, 9, 21, 60])
def test_equal_sides_get_a_false_verdict_at_most_once_in_a_hundred(max_pairs):
    # Exact: a verdict depends only on how many ratios lie above 1, and each does so half the time.
    chances, wrong = {0: 1.0}, 0.0
    for pairs in range(1, max_pairs + 1):
        chances = {n: (chances.get(n, 0) + chances.get(n - 1, 0)) / 2 for n in range(pairs + 1)}
        for above in range(pairs + 1):
            ratio = median_estimate([1.5] * above + [0.5] * (pairs - above))
            if verdict_of(ratio, 0.02, max_pairs) != "inconclusive":
                wrong += chances.pop(above)
    assert 0.003 < wrong <= 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {"m": 1}}, "Unknown size 'm'"),
        ({"max_pairs": 3}, "at least 8"),
        ({"margin": 2}, "fraction"),
        ({"python_b": "/no/such/python"}, "does not exist"),
    ],
)
def test_wrong_input(python_workload, options, message):
    with pytest.raises(InputError, match=message):
        compare(python_workload("pass"), **options)


@pytest.mark.parametrize("name", ["Workload", "Space", "PythonKernel", "TirKernel"])
def test_the_stand_in_takes_the_real_arguments(name):
    def parameters(kind):
        return [(each.name, each.kind, each.default) for each in inspect.signature(kind).parameters.values()]

    assert parameters(getattr(standin, name)) == parameters(getattr(tunefarm, name))


def test_the_stand_in_has_the_real_sizes_and_configurations():
    def seen(names):
        space = names.Space({"a": [1, 2], "b": [3, 4]}, where=lambda c: c != {"a": 1, "b": 3})
        workload = names.Workload("w", names.PythonKernel(print), space, lambda rng, n=4, flag=None: [])
        return workload.sizes, list(workload.space), workload.kernel.kind, names.CKernel(path="k.c").kind

    assert seen(standin) == seen(tunefarm)
