import csv
import json
import subprocess
import sys

import msgspec
import pytest

from support import ROOT, cli_json, run_cli
from tunefarm.records.convert import convert, merge
from tunefarm.records.lines import Confirmation, Finalist
from tunefarm.records.log import Log
from tunefarm.support.errors import InputError

SAMPLE = ROOT / "tests/python/samples/log-v1.jsonl"


def test_summary_from_a_file_and_from_standard_input(foreign):
    summary = cli_json("log", "summary", "-", input=foreign["autotvm_01"])
    assert (summary["format"], summary["records"], summary["skipped"]) == ("autotvm", 3, 0)
    assert summary["errors"] == {"0": 2, "4": 1}
    expected = {"name": "dense 8x16", "target": "cuda -model=x", "records": 3, "best_seconds": 0.002}
    assert expected.items() <= summary["workloads"][0].items()
    assert "2.1 ms" in run_cli("log", "summary", SAMPLE).stdout


def test_damage_goes_to_standard_error_and_fails_under_strict(foreign):
    text = foreign["autotvm_02"] + "\x1b[2Joops\n"
    assert "<stdin>:4: skipped" in run_cli("log", "summary", "-", input=text).stderr
    assert "<stdin>:4" in run_cli("log", "summary", "-", "--strict", input=text, expect=2).stderr


def test_the_log_commands_load_nothing_heavy():
    code = f"""
import sys
from tunefarm.cli.app import build_app
build_app("log")(["log", "summary", {str(SAMPLE)!r}], standalone_mode=False)
assert not {{"tvm", "xgboost", "numpy", "matplotlib", "scipy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_best_writes_a_log_that_gives_the_same_winner(tmp_path):
    (best,) = cli_json("log", "best", SAMPLE, "-o", tmp_path / "best.jsonl")["best"]
    assert (best["config"]["TILE"], best["seconds"], best["confirmed"]) == (16, 0.0021, True)
    small = Log(tmp_path / "best.jsonl")
    assert (small.summary().records, small.best().seconds, small.best().confirmed) == (1, 0.0021, True)
    assert "double n=4096" in run_cli("log", "best", SAMPLE, "--target", "cuda", expect=2).stderr


def test_best_without_a_success_exits_with_1(foreign):
    failed = foreign["autotvm_02"].splitlines()[1]
    assert "log failures" in run_cli("log", "best", "-", input=failed, expect=1).stderr


def test_failures_show_an_example():
    assert "k.c:3: error: too large" in run_cli("log", "failures", SAMPLE).stdout
    assert cli_json("log", "failures", SAMPLE)["failures"] == 2


def test_merge_keeps_each_record_once(tmp_path, foreign):
    other, output = tmp_path / "other.log", tmp_path / "all.jsonl.gz"
    other.write_text(foreign["auto_scheduler"] * 2)
    written = cli_json("log", "merge", SAMPLE, other, SAMPLE, other, "-o", output)
    assert (written["records"], written["left_out"]) == (12, 12)
    assert Log(output).summary().farm_faults == 1
    assert Log(output).best("double").confirmed


def test_conversion_to_our_format_loses_nothing(tmp_path, foreign):
    for name, text in foreign.items():
        (tmp_path / name).write_text(text)
        convert(Log(tmp_path / name), tmp_path / f"{name}.jsonl")
        assert Log(tmp_path / f"{name}.jsonl").new_lines() == list(Log(tmp_path / name).lines())


def test_csv_has_a_column_a_knob_and_no_formulas(tmp_path):
    (tmp_path / "log").write_text(SAMPLE.read_text().replace('"double"', '"=SUM(1,2)\\n"'))
    run_cli("log", "convert", tmp_path / "log", "-o", tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["seconds"] for row in rows] == ["0.0041", "0.002", "0.0022", "0.001", "", ""]
    assert (rows[2]["config.TILE"], rows[2]["confirmed_seconds"]) == ("16", "0.0021")
    assert rows[0]["workload"] == "'=SUM(1,2)\n n=4096"


def test_no_input_is_overwritten_and_no_half_file_left(tmp_path, foreign):
    path, link, output = tmp_path / "log", tmp_path / "link", tmp_path / "out"
    path.write_text(foreign["metaschedule"] + "oops\n")
    link.symlink_to(path)
    output.write_text("precious")
    with pytest.raises(InputError, match="also an input"):
        merge([Log(SAMPLE), Log(path)], link, force=True)
    with open(path) as stdin:
        assert "also an input" in run_cli("log", "convert", "-", "-o", path, stdin=stdin, expect=2).stderr
    with pytest.raises(InputError, match="--force"):
        convert(Log(path), output)
    with pytest.raises(InputError, match="log:5"):
        convert(Log(path, strict=True), output, force=True)
    with pytest.raises(InputError, match="older TVM"):
        convert(Log(path), tmp_path / "new/database", "metaschedule")
    with pytest.raises(InputError, match="no trial with both"):
        convert(Log(SAMPLE), tmp_path / "database", "metaschedule")
    assert sorted(tmp_path.iterdir()) == [link, path, output]
    assert output.read_text() == "precious"


def test_stock_tvm_loads_a_converted_database_and_picks_our_winner(tmp_path):
    import tvm
    from tvm import te
    from tvm.s_tir import Schedule
    from tvm.s_tir import meta_schedule as ms

    source = te.placeholder((64,), name="A")
    doubled = te.compute((64,), lambda i: source[i] * 2, name="B")
    module = tvm.IRModule({"main": te.create_prim_func([source, doubled])})
    target = tvm.target.Target({"kind": "llvm", "num-cores": 1})
    (tmp_path / "stock").mkdir()
    stock = ms.database.JSONDatabase(work_dir=str(tmp_path / "stock"))
    workload, schedules = stock.commit_workload(module), {}
    for inner, seconds in {2: 0.001, 4: 0.002, 8: 1e10}.items():
        schedule = schedules[inner] = Schedule(module)
        (loop,) = schedule.get_loops(schedule.get_sblock("B"))
        schedule.split(loop, schedule.sample_perfect_tile(loop, 2, decision=[64 // inner, inner]))
        arguments = ms.arg_info.ArgInfo.from_prim_func(module["main"])
        stock.commit_tuning_record(
            ms.database.TuningRecord(schedule.trace, workload, [seconds], target, arguments)
        )

    def records(folder):
        lines = (tmp_path / folder / "database_tuning_record.json").read_text().splitlines()
        return [json.loads(line) for line in lines]

    ours = Log(tmp_path / "ours.jsonl")
    convert(Log(tmp_path / "stock"), ours.path)
    convert(ours, tmp_path / "copy", "metaschedule")
    assert records("copy") == records("stock")

    second = ours.top(2)[1]
    finalist = Finalist(trial=second.trial.id, seconds=0.003, interval=(0.002, 0.004))
    ours.write(Confirmation(workload=second.workload.key, finalists=[finalist]))
    ours.write(msgspec.structs.replace(second.trial, id="untraced", recipe={}))
    written = cli_json("log", "convert", ours.path, "--to", "metaschedule", "-o", tmp_path / "converted")
    assert (written["records"], written["left_out"]) == (3, 1)
    loaded = ms.database.JSONDatabase(work_dir=str(tmp_path / "converted"), allow_missing=False)
    winner = loaded.query_schedule(module, target, "main")
    tvm.ir.assert_structural_equal(winner.mod, schedules[4].mod)
    assert tvm.compile(winner.mod, target=target) is not None
