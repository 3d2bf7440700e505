import csv
import importlib.util
import io
import json

import pytest

from support import ROOT, cli_json, run_cli
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import MeasureErrorNo
from tunefarm.report.suite import suite_csv, suite_text
from tunefarm.studies import gate
from tunefarm.studies.suite import suite
from tunefarm.studies.suite_file import is_selected, read_suite
from tunefarm.support.errors import InputError

EXAMPLE = ROOT / "configs" / "studies" / "suite.toml"
SAMPLES = ROOT / "tests" / "python" / "samples"
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")


def snippets(**statements):
    return "".join(
        f"[[benchmark]]\nlabel = '{label}'\nsetup = 'import os, time'\nstatement = {json.dumps(text)}\n"
        for label, text in statements.items()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_suite_expands_over_its_axes(tmp_path, encoding):
    text = (SAMPLES / "suite-v1.toml").read_text().replace("\n", "\r\n")
    (tmp_path / "suite.toml").write_bytes(text.encode(encoding))
    ids = [case.id for case in read_suite(tmp_path / "suite.toml")]
    assert len(ids) == 6 + 3 + 4
    assert {"softmax/c/n=256", "perceptron/default/batch=32/torchscript/backward"} < set(ids)


def test_filters_match_whole_parts():
    assert is_selected("sum/c/n=10", ["sum/c"], []) and is_selected("sum/c/n=10", ["n=1*"], ["su"])
    assert not is_selected("sum/c/n=10", ["n=1"], []) and not is_selected("sum/c/n=10", [], ["c"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no benchmarks"),
        ("version = 2", "version 2"),
        ("[[benchmark]]\nstatement = '1'", "needs a label"),
        ("[[benchmark]]\nlabel = 'a'", "exactly one of"),
        (snippets(a="1") + "treads = 1", "Did you mean 'threads'"),
        (snippets(a="1") + "threads = 0", "threads"),
        (snippets(a="1") + "baseline = 'b'", "Unknown baseline"),
        (snippets(a="1") + "sizes = {n = []}", "empty list"),
        (snippets(a="1") * 2, "2 times"),
        (
            snippets(a="1") + "".join(f"sizes.{name} = {list(range(99))}\n" for name in "abcdef"),
            "10,000 cases",
        ),
    ],
)
def test_a_wrong_suite_file(write, text, message):
    with pytest.raises(InputError, match=message):
        read_suite(write("suite.toml", text))


def test_a_crash_and_a_hang_end_nothing_else(write, tmp_path):
    flaky = (
        f"os.path.exists({str(tmp_path / 'tried')!r}) or (os.mkdir({str(tmp_path / 'tried')!r}), os.abort())"
    )
    text = snippets(
        crash="os.abort()", hang="time.sleep(600)", fine="1", flaky=flaky, typo="1 +", **{"=x": "2"}
    )
    text += "[[benchmark]]\nlabel = 'absent'\nworkload = 'absent.py'\n"
    text += "[[benchmark]]\nlabel = 'c'\nlanguage = 'c'\nstatement = 'oops'\n"
    text += "[[benchmark]]\nlabel = 'off'\nenabled = false\n"
    found = suite(write("suite.toml", text), timeout=1.5, meters=["time"])

    assert {case.benchmark: (case.status, case.attempts) for case in found.cases} == {
        "crash": ("signal", 2),
        "hang": ("timeout", 2),
        "fine": ("ok", 1),
        "flaky": ("ok", 2),
        "typo": ("exception", 2),
        "=x": ("ok", 1),
        "absent": ("invalid_config", 1),
        "c": ("compile_error", 1),
    }
    text = suite_text(found)
    assert "SIGABRT" in text and "raise --timeout" in text and "c/default (statement):1" in text
    assert "'=x" in [row["benchmark"] for row in csv.DictReader(io.StringIO(suite_csv(found)))]


def test_cases_run_side_by_side_on_their_own_cores(write, tmp_path):
    note = "print(*os.sched_getaffinity(0), time.monotonic(), file=open({!r}, 'a')); time.sleep(0.1)"
    suite(write("suite.toml", snippets(**{n: note.format(str(tmp_path / n)) for n in "abc"})), meters=[])
    spans = []
    for name in "abc":
        calls = [line.split() for line in (tmp_path / name).read_text().splitlines()]
        ((core,),) = {tuple(call[:-1]) for call in calls}
        spans.append((core, float(calls[0][-1]), float(calls[-1][-1])))
    spans.sort()
    assert all(a[0] != b[0] or a[2] < b[1] for a, b in zip(spans, spans[1:], strict=False))  # noqa: RUF007


def test_the_example_without_pytorch(tmp_path):
    options = ["--skip", "perceptron", "--skip", "n=1024", "--csv", tmp_path / "table.csv"]
    cases = {case["case"]: case for case in cli_json("suite", EXAMPLE, *options)["cases"]}
    assert [case["status"] for case in cases.values()] == ["ok"] * 6
    compiled, base = cases["softmax/c/n=256"], cases["softmax/numpy/n=256"]
    assert compiled["speedup"] == pytest.approx(base["seconds"] / compiled["seconds"])
    assert 0 < compiled["relative_error"] < 1e-5 and compiled["checked"]
    assert compiled["gflops"] == pytest.approx(5 * 64 * 256 / compiled["seconds"] / 1e9)
    assert compiled["gigabytes_per_second"] == pytest.approx(8 * 64 * 256 / compiled["seconds"] / 1e9)
    assert compiled["peak_memory_bytes"] > 0 and cases["sum/numpy/n=10000"]["relative_error"] == 0
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 7
    assert "already exists" in run_cli("suite", EXAMPLE, *options, expect=2).stderr


@needs_torch
def test_the_example_model_is_scripted_once():
    events = []
    found = suite(EXAMPLE, only=["perceptron"], meters=[], on_event=events.append)
    assert [event["event"] for event in events].count("built") == 1
    assert [(case.mode, case.direction, case.status) for case in found.cases] == [
        (mode, direction, "ok") for mode in ("eager", "torchscript") for direction in ("forward", "backward")
    ]
    assert all(case.relative_error < 1e-5 for case in found.cases)


def test_the_gate_sets_the_exit_code(write, tmp_path):
    log, lenient = tmp_path / "base.jsonl", ["--meters", "time", "--retries", 0, "--time-tolerance", 4]
    nap = "time.sleep(0.002)"
    suite = write("suite.toml", snippets(slows=nap, breaks="1", goes="1", stays=nap))
    run_cli("suite", suite, "--log", log, *lenient)
    write("suite.toml", snippets(slows="time.sleep(0.1)", breaks="1 / 0", comes="1", stays=nap))

    found = cli_json("suite", suite, "--against", log, *lenient, expect=1)["gate"]
    worse = [(each["case"], each["meter"]) for each in found["regressions"]]
    assert worse == [("slows/default", "time"), ("breaks/default", "status")]
    assert (found["added"], found["missing"]) == (["comes/default"], ["goes/default"])
    assert "Gate passed" in run_cli("suite", suite, "--against", log, *lenient, "--only", "stays").stdout


def test_counted_instructions_stand_in_for_time():
    def result(seconds, instructions, memory=1e8):
        return MeasureResult(
            seconds=seconds, meters={"instructions": (instructions,), "peak_memory_bytes": (memory,)}
        )

    def worse(before, after):
        return [each.meter for each in gate.regressions("case", before, after, gate.Tolerances())]

    assert worse(result(1, 1000), result(3, 1005)) == []
    assert worse(result(1, 1000), result(0.5, 1030, 1.2e8)) == ["instructions", "memory"]
    assert worse(MeasureResult(error_no=MeasureErrorNo.RUN_TIMEOUT), result(1, 1)) == []
    for allowed in (True, False):
        assert gate.judge("run", {"gone": result(1, 1)}, {}, gate.Tolerances(), allowed).passed is allowed


def test_a_stored_run_is_the_latest_that_finished(tmp_path):
    lines = (SAMPLES / "suite-log-v1.jsonl").read_text().splitlines(True)
    run, results = gate.stored_run(SAMPLES / "suite-log-v1.jsonl")
    assert set(results) == {"first/default", "second/default"}
    (tmp_path / "cut.jsonl").write_text("".join([*lines, lines[0].replace(run, "later")]))
    assert gate.stored_run(tmp_path / "cut.jsonl")[0] == run
    (tmp_path / "cut.jsonl").write_text("".join(lines[:-1]))
    with pytest.raises(InputError, match="no finished suite"):
        gate.stored_run(tmp_path / "cut.jsonl")
