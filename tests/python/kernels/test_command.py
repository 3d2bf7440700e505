"""Whole programs, through the Session that every other kind of kernel has."""

import json
import os
import uuid
import zlib
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from service_kit import Service
from support import cli_json, run_cli
from tunefarm import (
    CommandKernel,
    InputError,
    LocalFarm,
    RPCRunner,
    Session,
    SetupError,
    Space,
    Workload,
    export,
    load_task,
    tune,
)
from tunefarm.checking.program_output import check_bytes
from tunefarm.protocol.command import filled_words
from tunefarm.records.failures import CandidateFailure
from tunefarm.session.runners import LocalRunner

QUICK = {"number": 1, "repeat": 1}
PROGRAM = r"""
#include <stdio.h>
int main(int count, char **words) {
  FILE *out = fopen("result.txt", "wx");  /* Fails if an earlier run's is still there. */
  fprintf(out, "%d\n", WAY == 3 ? 41 : 42);
  printf("%s\ntook %d us\n", words[1], 900 - 100 * WAY);
}"""
WORKLOAD = """
from tunefarm import CommandKernel, Space, Workload
workload = Workload(
    "program",
    CommandKernel(
        run=["./program", "{n}", "{UNUSED}"], build=["make", "CFLAGS=-DWAY={WAY}", "program"], depends=["."],
        files=["result.txt"], time=r"took (\\d+) us", time_unit=1e-6, sizes={"n": 7},
    ),
    Space({"WAY": [0, 1, 3], "UNUSED": ["a", "b"]}),
    metrics={"n": lambda outputs, expected: int(outputs[0].tobytes().split()[0]) + len(expected)},
)"""


def script(text, values, name="script", **options):
    """A shell script that gets its knob as $1."""
    workload = {
        key: options.pop(key) for key in ("reference", "rtol", "outputs", "metrics") if key in options
    }
    return Workload(
        name, CommandKernel(["sh", "-c", text, "sh", "{K}"], **options), Space({"K": values}), **workload
    )


def results_of(workload, **options):
    with LocalRunner(**QUICK, **options) as runner, Session(workload, runner=runner) as session:
        return [session.measure(each).result for each in workload.space]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "program.c").write_text(PROGRAM)
    (tmp_path / "program.py").write_text(WORKLOAD)
    (tmp_path / "program").write_bytes(Path("/bin/true").read_bytes())  # Stale, so make must not keep it.
    return tmp_path


def test_a_program_is_built_checked_timed_by_what_it_prints_and_resumed(project):
    first = cli_json("tune", "program.py", "--strategy", "grid", "--size", "n=9", "--trials", 3, cwd=project)
    summary = cli_json("tune", "program.py", "--strategy", "grid", "--size", "n=9", cwd=project)
    assert (first["key"], first["trials"], summary["errors"]) == (summary["key"], 3, {"0": 4, "5": 2})
    best = summary["best"]
    assert (best["config"]["WAY"], best["checked"], best["metrics"]["n"]) == (1, True, 11)
    assert best["seconds"] == pytest.approx(8e-4)
    assert "The file result.txt differs" in summary["failures"][0]["message"]
    assert {each.name for each in project.iterdir()} == {
        "program",
        "program.c",
        "program.py",
        "program.jsonl",
    }
    assert "fopen" not in (project / "program.jsonl").read_text()
    assert "no library" in run_cli("export", "program.jsonl", "-o", "p.so", cwd=project, expect=2).stderr
    export(project / "program.jsonl", project / "best.h")
    assert "#define WAY 1\n" in (project / "best.h").read_text()


def test_a_farm_runs_it(project):
    with LocalFarm(1) as farm, RPCRunner(farm.key, farm.host, farm.port) as runner:
        result = tune(project / "program.py", runner=runner, strategy="grid")
    assert (result.best.config["WAY"], result.best.checked, result.trials) == (1, True, 6)


def test_rival_sources_come_through_measure_and_serve(project):
    (project / "program.py").write_text(WORKLOAD.replace('["."]', '["program.c"]'))
    (project / "quick.c").write_text(PROGRAM.replace("900", "500"))
    (project / "wrong.c").write_text(PROGRAM.replace("42", "43"))
    found = cli_json("measure", "program.py", "quick.c", "wrong.c", cwd=project)
    assert ([each["error_no"] for each in found["trials"]], found["best"]["name"]) == ([0, 5], "quick.c")
    with Service(project / "program.py") as service:
        body = {"source": PROGRAM.replace("900", "300"), "config": {"WAY": 1}}
        status, trial = service.ask("/v1/workloads/program/candidates", body)[:2]
    assert (status, trial["checked"], trial["seconds"]) == (200, True, pytest.approx(2e-4))


def test_a_program_that_cannot_win_on_its_metric_runs_once(tmp_path):
    workload = script(
        f"echo $1 >> {tmp_path}/runs; sleep 0.02; echo $1",
        ["a", "bb"],
        check=False,
        metrics={"bytes": lambda outputs: len(outputs[0])},
    )
    assert tune(workload, objective="bytes", limits=["seconds<=5"], strategy="grid").best.config == {"K": "a"}
    assert (tmp_path / "runs").read_text().split().count("bb") == 1


def test_misbehaviour_becomes_a_record_and_leaves_nothing(tmp_path):
    mark = f"{1000 + uuid.uuid4().int % 10**6 / 10**6:f}"
    cases = {
        "true": "",
        f"sleep {mark}": "timeout",
        f"setsid sleep {mark} & (sleep {mark} &)": "",
        f"for i in $(seq 400); do sleep {mark} & done; wait": "over_limit",
        "yes": "over_limit",
        "yes >&2": "over_limit",
        "i=0; while :; do i=$((i+1)); head -c 200000 /dev/zero > $i; done": "over_limit",
        'head -c 3000000 /dev/zero > "$TMPDIR/a"; mkdir b; chmod 0 b': "over_limit",
        "kill -SEGV $$": "signal",
        "echo no such thing >&2; exit 3": "exit",
        "echo more": "mismatch",
        'rm -rf "$PWD"': "",
    }
    workload = script('eval "$1"; echo done', list(cases), disk_limit_bytes=1 << 20)
    with LocalRunner(**QUICK, timeout=3) as runner, Session(workload, runner=runner) as session:
        for text, cause in cases.items():
            result = session.measure({"K": text}).result
            assert (result.cause or "") == cause, (text, result.error_msg)
            assert not [
                each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", mark]
            ]
        assert "code 3. It said: no such thing" in session.measure({"K": list(cases)[9]}).result.error_msg
    assert not list(Path(os.environ["TMPDIR"]).rglob("program-*"))


def test_a_knobs_text_is_one_word(tmp_path):
    texts = ["two words", "'a' \"b\"", f"$(touch {tmp_path}/made); `id`", "{K} *", "", "é\n\\"]
    kernel = CommandKernel(
        ["printf", "%s|", "{K}", "<{K}>", "{{K}}"],
        check=lambda outputs, K: outputs[0].tobytes().decode() == f"{K}|<{K}>|{{K}}|",
    )
    assert all(each.checked for each in results_of(Workload("words", kernel, Space({"K": texts}))))
    assert not list(tmp_path.iterdir())


@given(st.text(), st.lists(st.text(), max_size=3))
def test_values_are_filled_in_once(text, items):
    words = filled_words(
        ["{A}", "x{A}{N}", "{L}", "${HOME}", "{print $1}"], {"A": text, "N": True, "L": items}
    )
    assert words == [text, f"x{text}1", *items, "${HOME}", "{print $1}"]


def test_a_compressor_is_judged_by_a_function_and_ranked_by_its_size(tmp_path):
    (tmp_path / "data").write_text(data := json.dumps([n * n for n in range(3000)]))
    kernel = CommandKernel(
        ["gzip", "{LEVEL}"],
        depends=["data"],
        stdin="data",
        check=lambda outputs: zlib.decompress(outputs[0], 31) == Path("data").read_bytes(),
        home=tmp_path,
    )
    space, metrics = (
        Space({"LEVEL": ["-1", "-9", "--help"]}),
        {"share": lambda outputs: len(outputs[0]) / len(data)},
    )
    result = tune(
        Workload("gzip", kernel, space, metrics=metrics),
        objective="share",
        limits=["seconds<=5"],
        strategy="grid",
    )
    assert (result.best.config, result.best.checked) == ({"LEVEL": "-9"}, True)
    assert "check= raised" in result.failures[0].message


@pytest.mark.parametrize(
    ("text", "options", "verdicts"),
    [
        ("echo $1", {"check": False}, [(True, False), (True, False)]),
        ("echo $1; exit 1", {"outputs": [], "exit_code": 1}, [(True, False), (True, False)]),
        ("echo $1", {"reference": lambda: "1.001\n"}, [(False, False), (True, True)]),
        ("echo x = $1", {"rtol": 0.01}, [(True, True), (True, True)]),
        ("echo $$", {}, [(True, False), (True, False)]),  # It never repeats its output.
    ],
)
def test_ways_of_checking(text, options, verdicts):
    assert [(each.ok, each.checked) for each in results_of(script(text, [1.0, 1.001], **options))] == verdicts


def test_numbers_may_differ_by_the_tolerance_and_nothing_else_may():
    check_bytes("It", b"a  1.0e0\nb -2", b"a 1.001\nb -2\n", 0.01, None)
    for got, message in [(b"a 1\nb -3", "number on line 2"), (b"a nan\nb -2", "more than its numbers")]:
        with pytest.raises(CandidateFailure, match=message):
            check_bytes("It", got, b"a 1\nb -2", 0.01, None)


def test_every_run_has_its_files_afresh_and_the_users_stay(tmp_path):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "data").write_text("a")
    workload = script(
        "cat ../data; echo b >> ../data", [1, 2], depends=["../dat*"], home=home, reference=lambda: "a"
    )
    with Session(workload) as session:
        assert len(session.measure({"K": 1}).result.costs) > 2 and session.confirm().checked
    assert (tmp_path / "data").read_text() == "a"


def test_text_from_a_log_is_not_run_unless_it_is_trusted(tmp_path, monkeypatch):
    (tmp_path / "w.py").write_text(
        "from tunefarm import *\nworkload = Workload('w', CommandKernel(['sh', '-c', '{K}']), "
        "Space({'K': ['sleep 0.05']}))"
    )
    with Session(tmp_path / "w.py", tmp_path / "w.jsonl") as session:
        assert session.measure({"K": f"touch {tmp_path}/ran"}).result.ok
        assert not session.measure({"K": f"touch {tmp_path}/ran; false"}).result.ok
    (tmp_path / "ran").unlink()
    log = (tmp_path / "w.jsonl").read_text()
    assert '"unlisted":true' in log
    monkeypatch.setenv("TUNEFARM_CACHE_DIR", str(tmp_path / "another user's"))
    assert "--trust" in run_cli("remeasure", "w.jsonl", cwd=tmp_path, expect=2).stderr
    (tmp_path / "w.jsonl").write_text(log.replace('"unlisted":true', '"unlisted":false'))
    result = tune(tmp_path / "w.py", log=tmp_path / "w.jsonl", retry_failed=True, strategy="grid")
    assert result.best.config == {"K": "sleep 0.05"} and not (tmp_path / "ran").exists()


def test_mistakes_are_named(tmp_path):
    for options, message in [({"run": "xz -9"}, "no shell"), ({"run": ["a"], "time": "x"}, "one group")]:
        with pytest.raises(InputError, match=message):
            CommandKernel(**options)
    for options, message in [({"env": {"A": "{KK}"}}, "KK"), ({"depends": ["gone"]}, "There is no .*gone")]:
        with pytest.raises(InputError, match=message):
            load_task(script("true", [1], home=tmp_path, **options))
    with pytest.raises(SetupError, match="no-such-program"):
        results_of(Workload("missing", CommandKernel(["no-such-program"])))
