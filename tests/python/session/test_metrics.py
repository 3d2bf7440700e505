"""Metrics, objectives and limits, from a workload to the winner."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig import write
from support import cli_json, run_cli
from tunefarm import InputError, Log, MeasureResult, PythonKernel, Session, Workload, export, tune
from tunefarm.records.lines import Trial
from tunefarm.records.objective import Objective
from tunefarm.records.pareto import pareto_front
from tunefarm.report.html import write_report

SOURCE = """
    void run(const float *x, float *y) {
      for (volatile int wait = 0; wait < 60 << 4 * TERMS; wait++) {}
      for (int i = 0; i < 64; i++) y[i] = x[i] + 1.0f / (1 << 4 * TERMS);
    }"""
WORKLOAD = """
    import numpy as np
    from tunefarm import CKernel, Space, Workload
    workload = Workload(
        "w", CKernel("k.c"), Space({"TERMS": [4, 3, 2, 1]}),
        lambda rng: [rng.random(64, "float32"), np.empty(64, "float32")],
        reference=lambda x, y: [x], atol=0.1,
        metrics={
            "error": lambda outputs, expected: np.abs(outputs[0] - expected[0]).max(),
            "terms": lambda TERMS: TERMS%s,
            "rate": lambda seconds: 64 / seconds,
        },
    )"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    write(folder / "k.c", SOURCE)
    write(folder / "w.py", WORKLOAD % "")
    return folder


def test_the_fastest_within_a_limit_wins_and_the_log_can_be_asked_again(folder):
    found = cli_json("tune", "w.py", "--limit", "error<=1e-3", cwd=folder)
    assert found["best"]["config"] == {"TERMS": 3} and found["best"]["confirmed"] and found["best"]["checked"]
    assert found["best"]["metrics"]["error"] == pytest.approx(2**-12, rel=0.01)
    assert [(each["config"]["TERMS"], each["within_limits"]) for each in found["pareto"]] == [
        (1, False),
        (2, False),
        (3, True),
        (4, True),
    ]
    log = Log(folder / "w.jsonl")
    for choice, terms in [
        ({}, 3),
        ({"objective": "error"}, 4),
        ({"objective": "max:rate"}, 1),
        ({"limits": ["terms>=2"]}, 2),
    ]:
        assert log.best(**choice).trial.config == {"TERMS": terms}
    assert export(log, folder / "k.so", objective="max:terms").config == {"TERMS": 4}
    assert (
        "error is 1.5" in run_cli("log", "best", "w.jsonl", "--limit", "error<0", cwd=folder, expect=1).stderr
    )
    again = tune(folder / "w.py", log=log, objective="error")
    assert (again.best.config, again.trials) == ({"TERMS": 4}, 4)
    write_report(log, folder / "r.html")
    assert "Pareto front" in (folder / "r.html").read_text()


def test_a_limit_on_time_holds_for_the_whole_interval(folder):
    result = tune(folder / "w.py")
    bound = result.best.seconds * 64  # Four times from either neighbour, since the machine's speed drifts.
    best = tune(folder / "w.py", objective="error", limits=[f"seconds<={bound}"]).best
    assert best.config == {"TERMS": 2} and best.confirmed and best.interval[1] <= bound


def test_a_changed_metric_is_worked_out_again(folder, tmp_path):
    write(tmp_path / "k.c", SOURCE)
    for change, terms in (("", 1), (" * -1", 4)):
        path = write(tmp_path / "w.py", WORKLOAD % change)
        assert tune(path, log=tmp_path / "w.jsonl", objective="terms").best.config == {"TERMS": terms}


@pytest.mark.parametrize(
    ("metrics", "options", "message"),
    [
        ({"a": lambda second: 1}, {}, "seconds"),
        ({"a": lambda: 1}, {"objective": "b"}, "metric"),
        ({"a": lambda: 1 / 0}, {}, "ZeroDivisionError"),
        ({"a<b": lambda: 1}, {}, "cannot be called"),
        ({"a": lambda: 1}, {"limits": ["a=1"]}, "A limit is"),
    ],
)
def test_a_mistake_is_named(metrics, options, message):
    with pytest.raises(InputError, match=message):
        workload = Workload(
            "w",
            PythonKernel(lambda: np.sqrt),
            inputs=lambda rng: [rng.random(4)],
            outputs=[],
            metrics=metrics,
        )
        with Session(workload, **options) as session:
            session.measure()


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=1))
def test_the_front_is_what_nothing_dominates(points):
    trials = [
        Trial(
            id=str(at),
            workload="",
            config={},
            result=MeasureResult(seconds=float(a), metrics={"b": float(b)}),
        )
        for at, (a, b) in enumerate(points)
    ]
    front = [
        (each.metrics["seconds"], each.metrics["b"])
        for each in pareto_front(trials, Objective.parse("max:b"))
    ]
    free = {
        one
        for one in points
        if not any(other != one and other[0] <= one[0] and other[1] >= one[1] for other in points)
    }
    assert sorted(front) == sorted(free)
